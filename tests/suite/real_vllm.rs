//! Real vLLM on the CPU. Run these one at a time; those named `long_` do not fit the time of CI.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{Row, Scratch, number, page, signal, vllm, wait_until};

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

/// One candidate, within a budget that a slow and noisy host can meet. Returns the winner's row.
fn sweep_with_exact_counts(scratch: &Scratch, model: &str, flags: &str, workload: &str) -> Row {
    scratch.write("sweep.yaml", format!(
        "model: {model}\nserver: {{args: '--dtype float32 --enforce-eager --kv-cache-memory-bytes 512M --distributed-executor-backend uni {flags}'}}\n\
         workload: {{{workload}}}\nslo: {{median-e2el: 15s}}\nsearch: {{max-trial-time: 12s, tolerance: 30%, concurrency: [2]}}"));
    let ended = scratch
        .sweep("")
        .exits(0)
        .says("on a CPU")
        .omits("prompt tokens where")
        .omits("estimates");
    println!("{}{}", ended.stderr, ended.stdout);
    scratch.assert_clean();
    for trial in scratch.table("out/trials.csv") {
        let records = scratch.table(&format!(
            "out/candidates/default/trial-{:0>3}.csv",
            trial["trial"]
        ));
        let answered: f64 = records
            .iter()
            .filter(|record| record["outcome"] == "ok")
            .map(|record| number(record, "input_tokens"))
            .sum();
        // The server has counted some of those that the trial's end cancelled, and perhaps one that was just leaving.
        let longest = records
            .iter()
            .map(|record| number(record, "input_tokens"))
            .fold(0.0, f64::max);
        let open = if trial["purpose"] == "alone" {
            0.0
        } else {
            longest * (number(&trial, "cancelled") + 1.0)
        };
        assert!(
            trial["failed"] == "0"
                && (0.99 * answered..=1.01 * answered + open)
                    .contains(&number(&trial, "server_prompt_tokens")),
            "{answered}: {trial:?}"
        );
    }
    scratch.table("out/results.csv").remove(0)
}

#[test]
#[ignore = "needs real vLLM and the model hub"]
fn conversations_hit_the_cache() {
    let workload = "input-len: 260, output-len: 4, temperature: 0, conversations: {turns: 4, turn-len: 30, think-time: 200ms}";
    let best = sweep_with_exact_counts(
        &vllm::scratch(),
        &vllm::download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "generation_config.json",
        ),
        "--max-model-len 1024",
        workload,
    );
    // Each later turn finds two blocks of 128 tokens: 768 of a conversation's 1,244.
    assert!(
        number(&best, "cache_hit_pct") > 45.0 && number(&best, "mean_conversations") > 1.0,
        "{best:?}"
    );
}

#[test]
#[ignore = "needs real vLLM and the model hub"]
fn embeddings_are_counted_exactly() {
    let best = sweep_with_exact_counts(
        &vllm::scratch(),
        &vllm::download(
            "sentence-transformers/all-MiniLM-L6-v2",
            "modules.json sentence_bert_config.json 1_Pooling/config.json",
        ),
        "",
        "api: embeddings, input-len: 100",
    );
    assert_eq!(best["mean_input_tokens"], "100");
}

#[test]
#[ignore = "needs real vLLM and the model hub"]
fn long_reranking_is_counted_exactly() {
    let best = sweep_with_exact_counts(
        &vllm::scratch(),
        &vllm::download("cross-encoder/ms-marco-MiniLM-L6-v2", ""),
        "",
        "api: rerank, input-len: 61, documents: 5",
    );
    assert_eq!(best["mean_input_tokens"], "305");
}

#[test]
#[ignore = "needs real vLLM and the model hub"]
fn long_images_never_hit_the_media_cache() {
    let scratch = vllm::scratch();
    let model = &vllm::download(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "preprocessor_config.json processor_config.json chat_template.json generation_config.json",
    );
    let small = r#"--max-model-len 1024 --limit-mm-per-prompt.image 1 --mm-processor-kwargs.size.longest_edge 512"#;
    let best = sweep_with_exact_counts(
        &scratch,
        model,
        small,
        "input-len: 40, output-len: 2, images: {size: 320x240}",
    );
    assert!(number(&best, "mean_input_tokens") >= 104.0, "{best:?}");
    let (_server, url) = vllm::serve(&scratch, "--config out/best.yaml");
    scratch.run(&format!("bench --base-url {url} --backend openai-chat --dataset-name random-mm --num-prompts 5 --input-len 40 --output-len 2 --random-mm-bucket-config '{{(240, 320, 1): 1}}'")).exits(0);
    let metrics = page(&url, "/metrics").unwrap();
    let total = |name: &str| {
        metrics
            .lines()
            .find(|line| line.starts_with(name))
            .unwrap()
            .rsplit(' ')
            .next()
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    assert!(
        total("vllm:mm_cache_queries_total") >= 5.0 && total("vllm:mm_cache_hits_total") == 0.0
    );
}

/// An adapter of rank 8 for the tiny model's first query projection, all zeros.
fn write_adapter(scratch: &Scratch, name: &str) {
    const BYTES: usize = 8 * 256 * 4;
    let tensor = |matrix: &str, shape: [usize; 2], start: usize| {
        (
            format!("base_model.model.model.layers.0.self_attn.q_proj.lora_{matrix}.weight"),
            json!({"dtype": "F32", "shape": shape, "data_offsets": [start, start + BYTES]}),
        )
    };
    let header =
        Value::from_iter([tensor("A", [8, 256], 0), tensor("B", [256, 8], BYTES)]).to_string();
    scratch.write(
        &format!("{name}/adapter_model.safetensors"),
        [
            &header.len().to_le_bytes(),
            header.as_bytes(),
            &[0; 2 * BYTES],
        ]
        .concat(),
    );
    scratch.write(
        &format!("{name}/adapter_config.json"),
        json!({"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}).to_string(),
    );
}

#[test]
#[ignore = "needs real vLLM"]
fn long_two_adapters_each_find_their_prefix() {
    let scratch = vllm::scratch();
    ["sql", "support"]
        .iter()
        .for_each(|name| write_adapter(&scratch, name));
    let flags = "--load-format dummy --max-model-len 1024 --enable-lora --max-loras 2 --lora-modules sql=./sql support=./support";
    let best = sweep_with_exact_counts(
        &scratch,
        &vllm::model(),
        flags,
        "input-len: 256, output-len: 4, cache-hit-pct: 50, adapters: [sql, support]",
    );
    assert!(
        (number(&best, "cache_hit_pct") - 50.0).abs() < 1.0,
        "{best:?}"
    );
}
