//! `server.engine` and `servers`, with the simulator in the place of each engine.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{LLAMA_8B, ONE, QUICK, SERVE, Scratch, number};

/// The second is twice as fast.
pub const SERVERS: &str = "servers: {old: {}, new: {engine: sglang, args: {sim-speed: 2}}}\n";

fn commands(scratch: &Scratch, sets: &str) -> String {
    let plan = scratch.run(&format!("plan sweep.yaml --json {sets}"));
    plan.exits(0).json()["candidates"].to_string()
}

#[test]
fn each_server_gets_its_own_best_flags_and_a_difference_with_an_interval() {
    let scratch = Scratch::with(&format!("{QUICK}{SERVERS}"));
    let mut run = scratch.start("run sweep.yaml --out out --set search.strategy=grid");
    run.wait_for("new_seqs-4: ready");
    run.end_with(Signal::SIGKILL);
    scratch.assert_clean_soon();
    let ended = scratch.run("resume out").exits(0);
    println!("{}{}", ended.stderr, ended.stdout);
    ended.says("old (vLLM) carries").says("against old");
    scratch.assert_clean();
    let rows = scratch.table("out/results.csv");
    assert_eq!((rows.len(), &*rows[0]["server"]), (4, "new"));
    let servers = &scratch.json("out/result.json")["workloads"][0]["servers"];
    for (server, name) in servers.as_array().unwrap().iter().zip(["old", "new"]) {
        assert_eq!(server["best"], format!("{name}_seqs-4"));
        assert!(server["recommended_rate"].as_f64() > Some(0.0), "{server}");
    }
    let old = rows.iter().find(|row| row["server"] == "old").unwrap();
    let gain = number(&rows[0], "max_rate") / number(old, "max_rate") - 1.0;
    let [share, low, high] = ["share", "low", "high"].map(|it| servers[1]["change"][it].as_f64());
    assert!(
        low < share && share < high && (share.unwrap() - gain).abs() < 0.01,
        "{servers}"
    );
    let command = servers[1]["command"].as_str().unwrap();
    assert!(command.starts_with("sglang serve --model-path m --max-running-requests 4"));
    assert!(scratch.read("out/report.html").contains("against old"));
}

#[test]
fn a_server_that_cannot_start_leaves_the_other_its_result() {
    let scratch = Scratch::with(&format!(
        "{}servers: {{bad: {{command: ./missing-module}}, good: {{command: ./serve}}}}",
        QUICK.replace("server: {simulate: h100-8b}\n", "")
    ));
    scratch.script("serve", SERVE);
    scratch.script(
        "missing-module",
        "echo 'error: unrecognized arguments: --x' >&2; exit 2",
    );
    let ended = scratch.sweep("").exits(0);
    ended.says("bad (vLLM) has no rate").says("good (vLLM");
    assert_eq!(scratch.column("out", "candidate")[0], "good_seqs-4");
    scratch.assert_clean();
}

#[test]
fn one_file_serves_both_engines_and_a_flag_that_does_not_carry_over_is_refused() {
    let scratch = Scratch::with(
        "model: m\nserver: {args: {max-model-len: 4096, tensor-parallel-size: 2}}\n\
         servers: {v: {args: {gpu-memory-utilization: 0.9}}, s: {engine: sglang}}\n\
         sweep: [{max-num-seqs: [8], max-num-batched-tokens: [512]}, {server: s, schedule-policy: [lpm]}]\n\
         workload: {input-len: 100, output-len: 4}",
    );
    let planned = commands(&scratch, "");
    for words in [
        "--max-model-len 4096 --tensor-parallel-size 2 --gpu-memory-utilization 0.9 --max-num-seqs 8",
        "--context-length 4096 --tp-size 2 --max-running-requests 8 --chunked-prefill-size 512",
        "--schedule-policy lpm",
    ] {
        assert_eq!(planned.matches(words).count(), 1, "{words} in {planned}");
    }
    for (set, cause) in [
        (
            "server.args.gpu-memory-utilization=0.9",
            "mem-fraction-static",
        ),
        (
            "servers.s.args.kv-cache-memory-bytes=1G",
            "max-total-tokens",
        ),
        ("servers.s.engine=trt", "sglang"),
        ("'servers.s.command=vllm serve'", "`command` starts vLLM"),
        ("'servers.s.gpus=[0]'", "move it under `server`"),
        ("servers.s.image=x", "only under `kubernetes`"),
        ("'sweep=[{server: t, max-num-seqs: [1]}]'", "v, s"),
        ("'servers={a b: {}}'", "a name of its own"),
        ("'servers={}'", "1 to 16 servers"),
    ] {
        scratch
            .run(&format!("plan sweep.yaml --set {set}"))
            .exits(2)
            .says(cause);
    }
}

#[test]
fn auto_searches_each_server_with_the_flags_that_it_has() {
    let scratch = Scratch::with(&format!(
        "model: ./model\nserver: {{simulate: auto, hardware: {{gpu: H100, count: 1}}}}\n{SERVERS}\
         baseline: {{max-num-seqs: 1, max-model-len: 4096}}\nsweep: auto\nauto: {{max-starts: 3}}\nworkload: {{input-len: 1000, output-len: 4}}\n\
         slo: {{p90-e2el: 400ms}}\nsearch: {{max-trial-time: 1s, tolerance: 20%}}"
    ));
    scratch.write("model/config.json", LLAMA_8B);
    let ended = scratch.sweep("").exits(0);
    println!("{}{}", ended.stderr, ended.stdout);
    ended.says("SGLang does not get these settings of the baseline");
    let servers = &scratch.json("out/result.json")["workloads"][0]["servers"];
    let rows = scratch.table("out/results.csv");
    let baseline = rows.iter().find(|row| row["candidate"] == "baseline");
    // Today's server is tuned before it is compared.
    assert!(servers[0]["max_rate"].as_f64() > Some(2.0 * number(baseline.unwrap(), "max_rate")));
    let command = servers[1]["command"].as_str().unwrap();
    assert!(
        command.contains("--context-length 4096") && !command.contains("--max-running-requests 1 ")
    );
    assert!(rows.iter().filter(|row| row["server"] == "new").count() > 1);
}

/// `./serve` notes the variable `WHOSE` of each start.
fn wrapped(servers: &str) -> Scratch {
    let sweep = QUICK.replace("simulate: h100-8b", "command: ./serve");
    let scratch = Scratch::with(&format!("{sweep}{servers}"));
    scratch.script("serve", &format!("echo \"<$WHOSE>\" >> whose\n{SERVE}"));
    scratch
}

#[test]
fn a_variable_in_one_servers_command_reaches_no_other() {
    let scratch = wrapped(
        "servers: {a: {command: env WHOSE=/opt/first ./serve}, b: {command: env WHOSE=/opt/second ./serve}, c: {}}",
    );
    scratch.sweep(ONE).exits(0);
    let starts = scratch.read("whose");
    assert_eq!(
        BTreeSet::from_iter(starts.lines()),
        ["</opt/first>", "</opt/second>", "<>"].into()
    );
    // With equal rates, the first server stays.
    assert_eq!(scratch.column("out", "server")[0], "a");
}

#[test]
fn another_server_has_to_answer_as_well_as_todays() {
    let scratch = wrapped(
        "servers: {old: {}, new: {env: {WHOSE: broken}, args: {sim-speed: 2}}}\nquality: {command: ./score}",
    );
    scratch.script(
        "score",
        "tail -1 whose | grep -q broken && echo 0.5 || echo 0.8",
    );
    scratch.sweep("--set 'sweep={max-num-seqs: [4]}'").exits(0);
    let rows = scratch.table("out/results.csv");
    assert!(rows[0]["server"] == "old", "{rows:?}");
    let mut others = rows.iter().filter(|row| row["server"] == "new");
    assert!(others.all(|row| row["status"] == "low_quality"), "{rows:?}");
}

#[test]
fn a_server_that_is_added_later_is_compared_with_a_new_measurement_of_the_old() {
    let scratch = Scratch::with(QUICK);
    let sets = "--set 'sweep={max-num-seqs: [4]}' --set 'servers={old: {}}'";
    scratch.sweep(sets).exits(0);
    scratch
        .run(&format!(
            "run sweep.yaml --extend out --out more {sets} --set servers.new.args.sim-speed=0.5"
        ))
        .exits(0)
        .says("old_seqs-4: starting")
        .says("against old");
}

#[test]
fn a_servers_own_entry_wins_over_the_baseline_and_its_key_stays_out_of_files() {
    const KEY: &str = "made-up-admin-51c2";
    let scratch = Scratch::with(&format!(
        "{QUICK}baseline: {{seed: 4, max-logprobs: 7}}\nservers: {{old: {{}}, new: {{args: {{seed: null}}}}, s: {{engine: sglang}}}}"
    ));
    let sets = format!("{ONE} --set server.args.admin-api-key={KEY}");
    let planned = commands(&scratch, &sets);
    assert_eq!(
        ["--seed 4", "--max-logprobs 7", KEY].map(|it| planned.matches(it).count()),
        [1, 2, 0]
    );
    scratch.sweep(&sets).exits(0).omits(KEY);
    assert_eq!(scratch.files_holding("out", KEY), "");
}

#[test]
fn a_deployment_of_sglang_becomes_a_sweep_and_is_patched_in_its_own_words() {
    let scratch = Scratch::new();
    scratch.write("serve.sh", "#!/bin/sh\npython3 -m sglang.launch_server --model-path org/m --tp 1 \\\n  --max-running-requests 1 --disable-radix-cache --mem-fraction-static 0.8 --port 30000\n");
    let starter = scratch.run("init --baseline serve.sh").exits(0).stdout;
    let file: Value = serde_saphyr::from_str(&starter).unwrap();
    assert_eq!(
        (&file["model"], &file["server"]["engine"]),
        (&json!("org/m"), &json!("sglang"))
    );
    scratch.write("sweep.yaml", starter);
    let sets = "--set 'server={engine: sglang, simulate: h100-8b}' --set auto=null --set 'sweep={max-num-seqs: [16], mem-fraction-static: [0.8]}' \
        --set 'workload={input-len: 100, output-len: 16}' --set 'slo={p90-e2el: 600ms}' --set 'search={rates: [50], max-trial-time: 1s}'";
    scratch.sweep(sets).exits(0);
    scratch
        .launch("git", &["apply", "out/deploy/baseline.patch"])
        .wait()
        .exits(0);
    let script = scratch.read("serve.sh");
    assert!(
        script.contains("--max-running-requests 16 ")
            && !script.contains("radix")
            && script.contains("--port 30000"),
        "{script}"
    );
    let manifest = scratch.read("out/deploy/kubernetes.yaml");
    assert!(manifest.contains("lmsysorg/sglang") && manifest.contains("containerPort: 30000"));
    assert!(
        scratch
            .read("out/best.yaml")
            .contains("max-running-requests: 16")
    );
}

#[test]
fn a_port_that_cannot_be_kept_on_loopback_is_announced_before_the_first_start() {
    let scratch =
        Scratch::with(&QUICK.replace("simulate: h100-8b", "engine: sglang, command: ./serve"));
    scratch.script("serve", "exit 1");
    scratch.sweep(ONE).omits("all interfaces");
    let said = scratch
        .run(&format!(
            "run sweep.yaml {ONE} --set server.args.dp=2 --set 'server.gpus=[0, 1]'"
        ))
        .says("all interfaces")
        .stderr;
    assert!(said.find("all interfaces") < said.find(": starting"));
}

#[test]
fn the_metrics_of_sglang_give_its_traffic() {
    let scrape = |requests: u32| {
        let line = |name: &str, label: &str, value: u32| {
            format!("sglang:{name}{{engine_type=\"unified\",{label}model_name=\"m\"}} {value}.0\n")
        };
        let histogram = |name: &str, [below, above]: [u32; 2], each: u32| {
            let bucket = format!("{name}_tokens_histogram_bucket");
            line(&bucket, &format!("le=\"{below}.0\","), 0)
                + &line(&bucket, &format!("le=\"{above}.0\","), requests)
                + &line(&bucket, "le=\"+Inf\",", requests)
                + &line(&format!("{name}_tokens_histogram_sum"), "", each * requests)
        };
        histogram("prompt", [300, 500], 400)
            + &histogram("generation", [100, 300], 200)
            + &line("prompt_tokens_total", "", 400 * requests)
            + &line("max_total_num_tokens", "", 50_000)
            + &line(
                "cached_tokens_total",
                "cache_source=\"device\",",
                100 * (requests - 100),
            )
    };
    let scratch = Scratch::new();
    // It has no series for hits until the first one.
    scratch.write("a", scrape(100).split("sglang:cached").next().unwrap());
    scratch.write("b", scrape(1300));
    let imported = scratch.run("import a b --interval 10m").exits(0);
    imported
        .says("25.0% hit")
        .says("KV cache of 50000 tokens")
        .says("target-rate: 2")
        .says("mean 400");
}
