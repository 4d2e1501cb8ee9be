//! Real SGLang on the CPU. Run these one at a time; those named `long_` do not fit the time of CI.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use procfs::process::{FDTarget, Process};

use crate::support::{Scratch, number, page, sglang, vllm};

fn listening(scratch: &Scratch) -> Vec<SocketAddr> {
    let files = |(pid, _)| Process::new(pid).and_then(|it| it.fd()).ok();
    let files = scratch.processes().into_iter().filter_map(files);
    let sockets: BTreeSet<u64> = (files.flatten().flatten())
        .filter_map(|file| match file.target {
            FDTarget::Socket(inode) => Some(inode),
            _ => None,
        })
        .collect();
    let all = [procfs::net::tcp(), procfs::net::tcp6()];
    (all.into_iter().flatten().flatten())
        .filter(|it| it.state == procfs::net::TcpState::Listen && sockets.contains(&it.inode))
        .map(|it| it.local_address)
        .collect()
}

fn alone(more: &str) -> Scratch {
    let scratch = sglang::scratch();
    scratch.write("sweep.yaml", format!(
        "model: {}\nserver: {{engine: sglang, args: '{}'}}\nworkload: {{input-len: 256, output-len: 16, cache-hit-pct: 50, temperature: 0}}\n\
         slo: {{p90-e2el: 1500ms}}\nsearch: {{max-trial-time: 8s, tolerance: 20%}}\n{more}",
        vllm::model(), sglang::FLAGS));
    scratch
}

#[test]
#[ignore = "needs real SGLang"]
fn a_sweep_confirms_its_winner_counts_exactly_and_listens_on_loopback() {
    let scratch = alone("sweep: {max-num-seqs: [1, 16], max-num-batched-tokens: [512]}");
    let mut run = scratch.start("run sweep.yaml --out out");
    run.wait_for("ready after");
    let addresses = listening(&scratch);
    let is_local = |it: &SocketAddr| it.ip().to_canonical().is_loopback();
    assert!(
        !addresses.is_empty() && addresses.iter().all(is_local),
        "{addresses:?}"
    );
    let ended = run.wait().exits(0);
    println!("{}{}", ended.stderr, ended.stdout);
    ended
        .says("on a CPU")
        .says("--max-running-requests 16")
        .omits("prompt tokens where");
    scratch.assert_clean();
    let rows = scratch.table("out/results.csv");
    assert!(
        rows[0]["max_num_seqs"] == "16" && number(&rows[0], "recommended_rate") > 0.0,
        "{rows:?}"
    );
    for row in &rows {
        let lengths = ["mean_input_tokens", "mean_output_tokens"].map(|it| number(row, it));
        assert!(
            lengths == [256.0, 16.0]
                && (number(row, "cache_hit_pct") - 50.0).abs() < 1.0
                && row["kv_cache_tokens"] == "16384",
            "{row:?}"
        );
    }
    for trial in scratch.table("out/trials.csv") {
        let counted = number(&trial, "server_prompt_tokens") / 256.0;
        let completed = number(&trial, "completed");
        assert!(
            counted.fract() == 0.0
                && (completed..=completed + number(&trial, "cancelled") + 5.0).contains(&counted),
            "{trial:?}"
        );
    }
}

#[test]
#[ignore = "needs real SGLang"]
fn long_the_winners_file_starts_a_server_that_is_recognised_by_url_and_imported() {
    let scratch = alone("");
    scratch.sweep("--set 'search.rates=[3]'").exits(0);
    let model = vllm::model();
    let line = format!("--model-path {model} --config out/best.yaml --load-format dummy");
    let (server, url) = sglang::serve(&scratch, &line);
    scratch.write("before", page(&url, "/metrics").unwrap());
    let by_url = format!("--set 'server={{url: \"{url}\", reset-cache: true}}'");
    scratch
        .run(&format!(
            "run sweep.yaml --out url {by_url} --set 'search.rates=[3]'"
        ))
        .exits(0)
        .says("SGLang 1.0");
    let row = scratch.table("url/results.csv").remove(0);
    assert!(
        (number(&row, "cache_hit_pct") - 50.0).abs() < 1.0,
        "{row:?}"
    );
    scratch.write("after", page(&url, "/metrics").unwrap());
    let imported = scratch.run("import before after").exits(0);
    println!("{}", imported.stdout);
    let file: serde_json::Value = serde_saphyr::from_str(&imported.stdout).unwrap();
    let hits = file["workload"]["cache-hit-pct"].as_str().unwrap();
    let hits: f64 = hits.trim_end_matches('%').parse().unwrap();
    assert!((35.0..=50.0).contains(&hits));
    drop(server);
    scratch.assert_clean_soon();
}

#[test]
#[ignore = "needs real SGLang"]
fn long_a_wrong_flag_and_a_context_beyond_the_model_are_named() {
    let scratch = alone("");
    scratch
        .run("doctor sweep.yaml --set 'sweep={shedule-policy: [lpm]}'")
        .exits(1)
        .says("did you mean `schedule-policy`?");
    scratch
        .sweep("--set 'sweep={max-model-len: [100000]}'")
        .exits(1)
        .says("lower max-model-len");
    scratch.assert_clean();
}

#[track_caller]
fn assert_each_server_is_confirmed(scratch: &Scratch, sets: &str, releases: [&str; 2]) {
    let ended = scratch
        .sweep(&format!(
            "--set search.max-trial-time=15s --set search.tolerance=10% {sets}"
        ))
        .exits(0);
    println!("{}{}", ended.stderr, ended.stdout);
    ended.says(releases[0]).says(releases[1]);
    scratch.assert_clean();
    let servers = &scratch.json("out/result.json")["workloads"][0]["servers"];
    for server in [&servers[0], &servers[1]] {
        assert!(
            server["best"].as_str().unwrap().ends_with("seqs-16")
                && server["recommended_rate"].as_f64() > Some(0.0),
            "{servers}"
        );
    }
    assert!(servers[1]["change"].is_object());
}

#[test]
#[ignore = "needs real SGLang and real vLLM"]
fn long_one_sweep_ranks_vllm_and_sglang() {
    assert_each_server_is_confirmed(&sglang::scratch(), "", ["vLLM 0.32", "SGLang 1.0"]);
}

#[test]
#[ignore = "needs vLLM 0.31 in the folder that SERVETUNE_TEST_OLDER_VLLM names"]
fn long_one_sweep_ranks_two_versions_of_vllm() {
    let older = std::env::var("SERVETUNE_TEST_OLDER_VLLM").unwrap();
    let sets = format!(
        "--set 'servers={{old: {{command: {older}/bin/vllm serve}}, new: {{command: vllm serve}}}}' \
         --set 'sweep={{max-num-seqs: [1, 16]}}'"
    );
    assert_each_server_is_confirmed(&vllm::scratch(), &sets, ["vLLM 0.31", "vLLM 0.32"]);
}
