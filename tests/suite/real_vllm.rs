//! Real vLLM on the CPU. Run these one at a time; those named `long_` do not fit the time of CI.

use nix::sys::signal::Signal;

use crate::support::{Scratch, number, signal, vllm, wait_until};

fn bench_is_exact(scratch: &Scratch, url: &str, flags: &str) {
    let line = format!(
        "bench --json --base-url {url} --model {} --num-prompts 10 --random-input-len \
         200 --random-output-len 8 {flags}",
        vllm::model()
    );
    let result = scratch.run(&line).exits(0).omits("warning").json();
    assert_eq!(
        (
            &result["total_input_tokens"],
            &result["total_output_tokens"]
        ),
        (&2000.into(), &80.into()),
        "{flags}"
    );
}

#[test]
#[ignore = "needs real vLLM"]
fn a_2x2_sweep_ranks_counts_and_deploys() {
    let scratch = vllm::scratch();
    let ended = scratch
        .sweep("--set search.max-trial-time=8s --set search.tolerance=20% --set search.reuse-server=true ")
        .exits(0)
        .says("on a CPU")
        .omits("SIMULATED");
    println!("{}{}", ended.stderr, ended.stdout);
    scratch.assert_clean();
    scratch.assert_shared("Scheduler");
    let rows = scratch.table("out/results.csv");
    // Batching is worth several times the rate. The token budgets are closer than a shared host can always tell.
    assert_eq!(scratch.column("out", "max_num_seqs")[0], "16");
    assert!(rows.iter().all(|row| row["status"] == "ok"
        && (row["max_num_seqs"] == "16"
            || 1.5 * number(row, "max_rate") < number(&rows[0], "max_rate"))));
    for row in &rows {
        assert!(
            number(row, "mean_input_tokens") == 256.0
                && (number(row, "cache_hit_pct") - 50.0).abs() < 1.0,
            "{row:?}"
        );
    }
    for trial in scratch.table("out/trials.csv") {
        let (counted, completed) = (
            number(&trial, "server_prompt_tokens") / 256.0,
            number(&trial, "completed"),
        );
        assert!(
            counted.fract() == 0.0
                && (completed..=completed + number(&trial, "cancelled") + 5.0).contains(&counted),
            "{trial:?}"
        );
    }
    let (server, url) = vllm::serve(&scratch, "--config out/best.yaml --load-format dummy");
    bench_is_exact(&scratch, &url, "--backend openai-chat");
    bench_is_exact(
        &scratch,
        &url,
        "--backend openai-chat --skip-tokenizer-init",
    );
    scratch.write("prompts.jsonl", "{\"prompt\": \"Why is the sky blue?\"}\n");
    scratch
        .run(&format!(
            "bench --base-url {url} --num-prompts 4 --dataset-name custom \
             --dataset-path prompts.jsonl --output-len 4"
        ))
        .exits(0)
        .omits("failed;");
    drop(server);
    scratch.assert_clean_soon();
}

#[test]
#[ignore = "needs real vLLM"]
fn a_killed_engine_a_frozen_one_and_a_killed_servetune_leave_nothing() {
    let scratch = vllm::scratch();
    let run = scratch.start(
        "run sweep.yaml --out out --set sweep=null --set search.stall-timeout=15s --set \
         server.args.skip-tokenizer-init=true",
    );
    let count = |event: &str| scratch.events("out", "default", event).len();
    for (start, how) in [(1, Signal::SIGKILL), (2, Signal::SIGSTOP)] {
        wait_until("a server", || count("ready") == start);
        wait_until("a trial", || count("trial") >= start);
        std::thread::sleep(std::time::Duration::from_millis(700));
        signal(scratch.process("EngineCore").unwrap(), how);
    }
    run.wait()
        .exits(1)
        .says("the server crashed")
        .says("the server hung");
    assert_eq!(scratch.column("out", "status"), ["failed"]);
    assert!(
        scratch
            .table("out/trials.csv")
            .iter()
            .all(|trial| trial["failed"] == "0" && trial["mean_output_tokens"] == "32")
    );
    scratch.assert_clean();

    let mut resumed = scratch.start("resume out --retry-failed");
    resumed.wait_for("ready after");
    resumed.end_with(Signal::SIGKILL);
    scratch.assert_clean_soon();
    scratch.run("report out").exits(1);
    assert_eq!(scratch.column("out", "status"), ["unfinished"]);
}
