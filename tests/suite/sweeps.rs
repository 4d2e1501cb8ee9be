//! Whole runs against the simulator as a child process.

use crate::support::{QUICK, Scratch, number};

#[test]
fn a_sweep_ranks_confirms_and_writes_every_output() {
    let scratch = Scratch::with(QUICK);
    let sets = "--set 'server.args={load-format: dummy, enable-chunked-prefill: true, enforce-eager: false}' --set 'sweep.env.VLLM_X=[1]' --set 'sweep.max-num-seqs=[1, 4, 9000]' \
                --set sweep.max-num-batched-tokens=512 --set 'capacity={target-rate: 400, headroom: 20%, gpu-hour-cost: 3.6}'";
    let ended = scratch
        .run(&format!("run sweep.yaml {sets}"))
        .exits(0)
        .says("SIMULATED")
        .says("add 8 and 16");
    scratch.assert_clean();
    assert!(ended.stdout.starts_with("Recommended: "));
    assert!(ended.stdout.ends_with(
        "VLLM_X=1 vllm serve m --enable-chunked-prefill --no-enforce-eager --max-num-seqs \
         4 --max-num-batched-tokens 512\n"
    ));
    let file = |name: &str| format!("results/sweep/latest/{name}");
    assert!(scratch.read(file("results.csv")).starts_with(
        "rank,status,candidate,workload,max_num_seqs,env.VLLM_X,max_num_batched_tokens,gpus,recommended_rate,max_rate,max_rate_low,\
         max_rate_high,rate_per_gpu,output_tokens_per_s_per_gpu,tied_with_best,limited_by,basis,request_throughput,"
    ));
    let rows = scratch.table(&file("results.csv"));
    let cells = |column: &str| {
        rows.iter()
            .map(|row| row[column].as_str())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        (cells("rank"), cells("status"), cells("max_num_seqs")),
        (
            vec!["1", "2", ""],
            vec!["ok", "ok", "invalid"],
            vec!["4", "1", "9000"]
        )
    );
    assert_eq!(
        (
            cells("recommended_rate")[1],
            cells("max_rate")[2],
            cells("startup_s")[2]
        ),
        ("", "", "")
    );
    let (best, recommended) = (&rows[0], number(&rows[0], "recommended_rate"));
    assert!(
        recommended <= number(best, "max_rate_low")
            && number(best, "max_rate_low") <= number(best, "max_rate")
    );
    let confirms = |trial: &crate::support::Row| {
        trial["purpose"] == "confirm"
            && trial["verdict"] == "pass"
            && number(trial, "request_rate") == recommended
    };
    assert!(scratch.table(&file("trials.csv")).iter().any(confirms));
    assert!(scratch.read(file("best.yaml")).ends_with(
        "model: m\nenable-chunked-prefill: true\nno-enforce-eager: \
         true\nmax-num-seqs: 4\nmax-num-batched-tokens: 512\n"
    ));
    assert_eq!(scratch.read(file("best.env")), "VLLM_X=1\n");
    let result = scratch.json(&file("result.json"));
    let (sizing, replicas) = (
        &result["workloads"][0]["sizing"],
        (480.0 / recommended).ceil(),
    );
    assert_eq!(
        (&result["simulated"], sizing["replicas"].as_f64()),
        (&true.into(), Some(replicas))
    );
    assert!(
        (sizing["cost_per_thousand_requests"].as_f64().unwrap() - replicas / 400.0).abs() < 1e-9
    );
    assert!(scratch.read(file("metrics.prom")).contains(&format!(
        "servetune_recommended_rate{{sweep=\"sweep\",workload=\"default\"}} {recommended}\n"
    )));
    for chart in ["latency", "heatmap", "ranking", "throughput", "frontier"] {
        assert!(
            scratch
                .read(file(&format!("charts/{chart}.svg")))
                .contains("SIMULATED")
        );
        assert!(
            std::fs::read(scratch.path(file(&format!("charts/{chart}.png"))))
                .unwrap()
                .starts_with(b"\x89PNG")
        );
    }
    assert_eq!(
        scratch.json(&file(&format!(
            "candidates/{}/summary.json",
            best["candidate"]
        )))[0]["max_num_seqs"],
        4
    );
    drop(scratch.simulator(&format!("--config {}", file("best.yaml"))));
}

#[test]
fn an_impossible_budget_costs_a_few_requests() {
    let scratch = Scratch::with(QUICK);
    scratch
        .sweep("--set slo.p90-e2el=5ms")
        .exits(3)
        .says("No candidate meets the budget")
        .says("the best seen was");
    assert_eq!(scratch.column("out", "status"), ["over_budget"; 2]);
    assert!(
        scratch
            .table("out/trials.csv")
            .iter()
            .map(|trial| number(trial, "completed"))
            .sum::<f64>()
            <= 10.0
    );
    assert!(!scratch.path("out/best.yaml").exists());
}

#[test]
fn without_a_budget_tokens_lead() {
    let scratch = Scratch::with(QUICK);
    let ended = scratch.sweep("--set slo=null").exits(0);
    assert!(
        ended
            .stdout
            .lines()
            .next()
            .unwrap()
            .contains("output tokens/s per GPU at full load")
    );
    assert_eq!(scratch.column("out", "max_num_seqs"), ["4", "1"]);
}

#[test]
fn a_running_server_answers_how_many_users() {
    let scratch = Scratch::new();
    let (_server, url) = scratch.simulator("--max-num-seqs 2");
    scratch.write(
        "sweep.yaml",
        format!(
            "model: m\nserver: {{url: '{url}'}}\nworkload: {{input-len: 50, output-len: \
         4}}\nslo: {{median-e2el: 300ms}}\n"
        ),
    );
    scratch
        .sweep("--set 'search={concurrency: [2, 4, 64], max-trial-time: 1.5s}'")
        .exits(0)
        .says("4 simultaneous users")
        .says("SIMULATED");
    assert_eq!(scratch.column("out", "max_concurrency"), ["4"]);
}

#[test]
fn candidates_get_disjoint_gpus_and_the_winner_is_confirmed_on_a_full_node() {
    let scratch = Scratch::with(QUICK);
    scratch
        .sweep(
            "--set 'server.gpus=[0, 1, 2]' --set 'sweep={max-num-seqs: 2, \
         tensor-parallel-size: [1, 2, 4]}' --set search.confirm=full-node",
        )
        .exits(0);
    assert_eq!(scratch.column("out", "gpus"), ["1", "2", "4"]);
    assert_eq!(scratch.column("out", "status"), ["ok", "ok", "invalid"]);
    let gpus = |id: &str| {
        scratch.events("out", id, "ready")[0]["info"]["gpus"]
            .as_array()
            .unwrap()
            .clone()
    };
    let mut used: Vec<String> = [gpus("seqs-2_tp-1"), gpus("seqs-2_tp-2")]
        .concat()
        .iter()
        .map(|gpu| gpu.as_str().unwrap().to_owned())
        .collect();
    used.sort();
    assert_eq!(used, ["0", "1", "2"]);
    assert!(
        scratch
            .read("out/candidates/seqs-2_tp-1/replica-2.log")
            .contains("Starting vLLM server")
    );
}

#[test]
fn the_time_limit_ends_a_run_with_a_ranking_and_resume_goes_on() {
    let scratch = Scratch::with(QUICK);
    scratch
        .sweep(
            "--set search.time-limit=12s --set server.args.sim-start-time=2 --set \
             'sweep.max-num-seqs=[1, 2, 3, 4, 5]'",
        )
        .exits(5)
        .says("servetune resume out");
    let statuses = scratch.column("out", "status");
    assert!(
        statuses[0] == "ok" && statuses.contains(&"skipped".to_owned()),
        "{statuses:?}"
    );
    scratch.assert_clean();
    scratch.run("resume out --time-limit none").exits(0);
    assert_eq!(scratch.column("out", "status"), ["ok"; 5]);
}

#[test]
fn a_secret_in_a_command_is_passed_on_and_a_reference_is_left_to_the_shell() {
    let scratch = Scratch::with(QUICK)
        .set("HF_TOKEN", "hf_inherited_secret")
        .set("PLACE", "/a b");
    scratch.script(
        "serve",
        "echo $1 $2 >passed; shift 2; exec $SERVETUNE sim serve \"$@\"",
    );
    let server = r#"server={command: "./serve HF_TOKEN=${HF_TOKEN} --env=MY_KEY=typed_secret", env: {HF_HOME:  "${PLACE}/c", HTTPS_PROXY: "http://me:proxy_secret@127.0.0.1:9"}}"#;
    scratch
        .sweep(&format!("--set sweep=null --set '{server}'"))
        .exits(0)
        .omits("_secret");
    assert_eq!(
        scratch.read("passed"),
        "HF_TOKEN=hf_inherited_secret --env=MY_KEY=typed_secret\n"
    );
    assert_eq!(scratch.files_holding("out", "_secret"), "");
    scratch
        .launch(
            "sh",
            &[
                "-c",
                "HTTPS_PROXY=given MY_KEY=given;  . out/best.env; echo $HF_HOME",
            ],
        )
        .wait()
        .says("/a b/c");
    for stored in [
        "slurm.setup=export HF_TOKEN=hf_secret",
        "server={command: vllm serve --api_key sk_secret}",
        "server.args.model-loader-extra-config={aws_secret_access_key: k_secret1}",
    ] {
        scratch
            .run(&format!("plan sweep.yaml --set '{stored}'"))
            .exits(2)
            .says("stored with the results")
            .omits("f_secret")
            .omits("k_secret");
    }
    scratch
        .run("plan sweep.yaml --set 'sweep={env.VLLM_STREAM_TOKEN_THRESHOLD: [1, 2]}'")
        .exits(0);
}

#[test]
fn secrets_reach_the_server_and_no_file() {
    let scratch = Scratch::with(QUICK).set("HF_TOKEN", "hf_inherited_secret");
    scratch.script(
        "serve",
        "echo \"key $VLLM_API_KEY token $HF_TOKEN\"; exec $SERVETUNE sim serve \"$@\"",
    );
    scratch
        .sweep(
            "--set sweep=null --set 'server={command: ./serve}' --set \
             server.args.api-key=typed_secret",
        )
        .exits(0)
        .omits("_secret");
    assert!(
        scratch
            .read("out/candidates/default/server.log")
            .contains("key [secret] token [secret]")
    );
    assert_eq!(scratch.files_holding("out", "_secret"), "");
    scratch
        .run("resume out")
        .exits(2)
        .says("VLLM_API_KEY is not set");
}
