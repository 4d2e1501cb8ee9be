//! Embeddings, reranking, images and adapters.

use std::collections::HashSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::support::stand_in::{Reply, StandIn};
use crate::support::{Scratch, number};

fn simulated(workload: &str) -> Scratch {
    Scratch::with(&format!(
        "model: m\nserver: {{simulate: h100-8b, args: {{lora-modules: [sql=a, support=b]}}}}\nworkload: {{{workload}}}\nslo: {{p90-e2el: 400ms}}\n\
        capacity: {{gpu-hour-cost: 2}}\nsearch: {{max-trial-time: 1s, tolerance: 20%}}"
    ))
}

#[test]
fn embeddings_and_scores_have_only_an_e2el() {
    for (workload, tokens) in [
        ("api: embeddings, input-len: 600", 600.0),
        ("api: rerank, input-len: 101, documents: 7", 707.0),
    ] {
        let scratch = simulated(workload);
        scratch
            .sweep("")
            .exits(0)
            .omits("prompt tokens where")
            .omits("estimate")
            .omits("output tokens")
            .omits("inf ");
        let best = &scratch.table("out/results.csv")[0];
        assert_eq!(number(best, "mean_input_tokens"), tokens);
        assert!(number(best, "recommended_rate") > 10.0 && number(best, "p90_e2el_ms") <= 400.0);
        assert_eq!(
            [
                &best["mean_output_tokens"],
                &best["p90_ttft_ms"],
                &best["p90_tpot_ms"]
            ],
            ["0", "", ""]
        );
        scratch
            .run("plan sweep.yaml --set slo.p95-ttft=1s")
            .exits(2)
            .says("limit e2el instead");
        scratch
            .run("report out --slo p95-tpot=1s --out other")
            .exits(2)
            .says("limit e2el instead");
    }
}

#[test]
fn an_answer_without_results_is_a_failure() {
    let server = StandIn::new(|request| {
        (request.path == "/v1/embeddings")
            .then(|| Reply::json(200, json!({"error": {"message": "no such task"}})))
    });
    Scratch::with(&server.sweep("api: embeddings, input-len: 20"))
        .sweep("")
        .exits(1)
        .says("no such task");
}

#[test]
fn no_two_images_have_the_same_pixels_and_none_is_stored() {
    let server = StandIn::new(|request| request.generates().then(|| Reply::counted(900, 2, 1)));
    let scratch = Scratch::with(
        &server.sweep("input-len: 20, output-len: 2, images: {count: 2, size: 48x16}"),
    );
    scratch.sweep("").exits(0).omits("prompt tokens where");
    let (sent, mut pixels) = (server.generations(), Vec::new());
    for parts in sent
        .iter()
        .filter_map(|request| request.body["messages"][0]["content"].as_array())
    {
        assert_eq!(parts.len(), 3);
        for part in &parts[1..] {
            let encoded = part["image_url"]["url"]
                .as_str()
                .unwrap()
                .strip_prefix("data:image/jpeg;base64,")
                .unwrap();
            let image = image::load_from_memory(&BASE64_STANDARD.decode(encoded).unwrap()).unwrap();
            assert_eq!((image.width(), image.height()), (48, 16));
            pixels.push(image.into_bytes());
        }
    }
    assert!(pixels.len() > 100 && pixels.iter().collect::<HashSet<_>>().len() == pixels.len());
    assert_eq!(scratch.column("out", "mean_input_tokens"), ["900"]);
    assert_eq!(scratch.files_holding("out", "base64"), "");
}

#[test]
fn adapters_come_in_their_shares_and_each_has_its_prefix_cached() {
    let server = StandIn::new(|_| None);
    Scratch::with(
        &server.sweep("input-len: 20, output-len: 2, adapters: {sql: 80%, support: 20%}"),
    )
    .sweep("--set search.max-trial-time=2s")
    .exits(0);
    let count = |name: &str| {
        server
            .generations()
            .iter()
            .filter(|request| request.body["model"] == name)
            .count() as f64
    };
    assert!((2.5..6.5).contains(&(count("sql") / count("support"))) && count("m") == 0.0);

    let scratch =
        simulated("input-len: 640, output-len: 2, cache-hit-pct: 50, adapters: [sql, support]");
    scratch.sweep("").exits(0);
    assert_eq!(scratch.column("out", "cache_hit_pct"), ["50"]);
    scratch
        .run("run sweep.yaml --out typo --set workload.adapters=sql,suport")
        .exits(1)
        .says("`suport` does not exist");
}

#[test]
fn bench_takes_vllms_flags_for_them() {
    let scratch = Scratch::new();
    let (_server, url) = scratch.simulator("--sim-speed 10 --lora-modules a=x b=y");
    for (flags, requests, tokens) in [
        (
            "--backend openai-embeddings --endpoint /v1/embeddings --random-batch-size 4",
            3,
            600,
        ),
        (
            "--backend vllm-rerank --endpoint /v1/rerank --dataset-name random-rerank --random-batch-size 6",
            2,
            600,
        ),
        (
            "--backend openai-chat --dataset-name random-mm --random-mm-base-items-per-request 2 --random-mm-bucket-config '{(32, 64, 1): 1.0, (32, 64, 8): 0}'",
            12,
            12 * (50 + 512),
        ),
        ("--lora-modules a b --lora-assignment round-robin", 12, 600),
    ] {
        let result = scratch.run(&format!("bench --json --base-url {url} --model m --num-prompts 12 --random-input-len 50 --random-output-len 2 {flags}")).exits(0).json();
        assert_eq!(
            (&result["completed"], &result["total_input_tokens"]),
            (&requests.into(), &tokens.into()),
            "{flags}"
        );
    }
    scratch.run("bench --backend openai-chat --dataset-name random-mm --random-mm-bucket-config '{(32, 64, 8): 1}'").exits(2).says("video is not supported");
    scratch
        .run("bench --dataset-name random-rerank")
        .exits(2)
        .says("--backend vllm-rerank");
}

#[test]
fn a_request_that_cannot_be_made_names_its_cure() {
    for (workload, cure) in [
        (
            "api: embeddings, input-len: 5, output-len: 5",
            "remove `output-len`",
        ),
        (
            "input-len: 5, output-len: 5, documents: 3",
            "needs `api: embeddings`",
        ),
        (
            "input-len: 5, output-len: 5, images: {size: 99999x2}",
            "each from 16 to 8192",
        ),
        (
            "input-len: 5, output-len: 5, images: {count: 1}",
            "`size` is missing",
        ),
        (
            "input-len: 5, output-len: 5, api: completions, images: {size: 64}",
            "needs `api: chat`",
        ),
        (
            "input-len: 5, output-len: 5, adapters: {a: 1, b: 1}",
            "add up to 200%",
        ),
    ] {
        simulated(workload)
            .run("plan sweep.yaml")
            .exits(2)
            .says(cure);
    }
}
