//! servetune against `vllm bench serve`, on real vLLM on the CPU. `SERVETUNE_TEST_VLLM` names the installation.

#[path = "../tests/suite/support/mod.rs"]
mod harness;
mod support;

use harness::{BINARY, Scratch, number, vllm};
use serde_json::Value;
use servetune::domain::mix;
use servetune::workload::COMMON_WORDS;

const BUDGET_MS: f64 = 600.0;

const RANDOM: &str = "--dataset-name random --random-input-len 128 --random-output-len 16";
const TEXT: &str = "--dataset-name custom --dataset-path text.jsonl --custom-output-len 16 \
     --skip-chat-template --ignore-eos";

/// One load run by either client. `command` includes the dataset's flags.
fn load(
    scratch: &Scratch,
    url: &str,
    (program, command): (&str, &str),
    rate: f64,
    requests: usize,
    seed: usize,
) -> Value {
    let line = format!(
        "{command} --base-url {url} --model {} --temperature 0 --disable-tqdm \
         --request-rate {rate} --num-prompts {requests} --seed {seed} --percentile-metrics ttft,tpot,e2el --metric-percentiles 90 --save-result --result-filename load.json",
        vllm::model()
    );
    scratch
        .launch(program, &shlex::split(&line).unwrap())
        .wait()
        .exits(0);
    let result = scratch.json("load.json");
    assert_eq!(result["completed"], requests);
    result
}

fn warm_server(scratch: &Scratch) -> (harness::Running, String) {
    let (server, url) = vllm::serve(
        scratch,
        &format!(
            "{} {} --max-num-seqs 16 --max-num-batched-tokens 512",
            vllm::model(),
            vllm::FLAGS
        ),
    );
    load(
        scratch,
        &url,
        (BINARY, &format!("bench {RANDOM}")),
        50.0,
        200,
        0,
    );
    (server, url)
}

/// Prompts of about 128 tokens that no earlier seed has put in the cache.
fn text_prompts(seed: usize) -> String {
    let words: Vec<&str> = COMMON_WORDS.split_whitespace().collect();
    let prompt = |row: usize| {
        let word = |place| words[mix(mix(seed as u64, row as u64), place) as usize % words.len()];
        format!(
            "{{\"prompt\": \"{}\"}}\n",
            (0..124).map(word).collect::<Vec<_>>().join(" ")
        )
    };
    (0..150).map(prompt).collect()
}

fn agreement(dataset: &str) {
    let (scratch, program) = (vllm::scratch(), vllm::program());
    let (_server, url) = warm_server(&scratch);
    let turns: Vec<[Value; 2]> = (1..=4)
        .map(|seed| {
            scratch.write("text.jsonl", text_prompts(seed));
            [(BINARY, "bench"), (&program, "bench serve")].map(|(program, command)| {
                load(
                    &scratch,
                    &url,
                    (program, &format!("{command} {dataset}")),
                    10.0,
                    150,
                    seed,
                )
            })
        })
        .collect();
    println!("| Median, ms | servetune, 4 runs | `vllm bench serve`, 4 runs |\n|---|---|---|");
    for metric in ["ttft", "tpot", "e2el"] {
        let side = |side: usize| {
            turns
                .iter()
                .map(|turn| {
                    format!(
                        "{:.1}",
                        turn[side][format!("median_{metric}_ms")].as_f64().unwrap()
                    )
                })
                .collect::<Vec<_>>()
                .join(", ")
        };
        println!("| {} | {} | {} |", metric.to_uppercase(), side(0), side(1));
    }
}

fn validation() {
    let (scratch, program) = (
        vllm::scratch().set("VLLM_SERVER_DEV_MODE", 1),
        vllm::program(),
    );
    let (_server, url) = warm_server(&scratch);
    let workload = "input-len: 128, output-len: 16, temperature: 0";
    scratch.write(
        "sweep.yaml",
        format!(
            "model: {}\nserver: {{url: '{url}', reset-cache: true}}\nworkload: \
         {{{workload}}}\nslo: {{p90-e2el: {BUDGET_MS}}}",
            vllm::model()
        ),
    );
    println!(
        "| Sweep | Basis | `max_rate` | `recommended_rate` | p90 there, ms | p90 at \
         1.25 × `max_rate`, ms |\n|---|---|---|---|---|---|"
    );
    for seed in 1..=support::setting("SWEEPS", 5) {
        eprint!(
            "{}",
            scratch
                .run(&format!(
                    "run sweep.yaml --out {seed} --set search.seed={seed}"
                ))
                .exits(0)
                .stderr
        );
        let row = &scratch.table(&format!("{seed}/results.csv"))[0];
        let (recommended, capacity) = (number(row, "recommended_rate"), number(row, "max_rate"));
        let p90 = |rate: f64, seed| {
            load(
                &scratch,
                &url,
                (&program, &format!("bench serve {RANDOM}")),
                rate,
                2000,
                seed,
            )["p90_e2el_ms"]
                .as_f64()
                .unwrap()
        };
        println!(
            "| {seed} | {} | {capacity:.1} | {recommended} | {:.0} | {:.0} |",
            row["basis"],
            p90(recommended, 10 + seed),
            p90(1.25 * capacity, 20 + seed)
        );
    }
}

fn main() {
    support::run_parts(&[
        ("random", || agreement(RANDOM)),
        ("text", || agreement(TEXT)),
        ("validation", validation),
    ]);
}
