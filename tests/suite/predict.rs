//! `predict`, through the binary. Its accuracy on real GPUs is the benchmark `predict`.

use serde_json::Value;

use crate::support::{LLAMA_8B, LLAMA_70B, Scratch, number};

const EXPERTS: &str = r#"{"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48, "head_dim": 128,
    "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "vocab_size": 151936, "max_position_embeddings": 32768}"#;
const CHAT: &str =
    "workload: {input-len: 500-1500, output-len: 50-150}\nslo: {p95-ttft: 2s, p95-tpot: 60ms}\n";

fn with_model(config: &str, rest: &str) -> Scratch {
    let scratch = Scratch::with(&format!("model: m\n{rest}"));
    scratch.write("m/config.json", config);
    scratch
}

fn predicted(scratch: &Scratch, options: &str) -> Vec<Value> {
    let all = scratch
        .run(&format!("predict sweep.yaml --json --out p {options}"))
        .exits(0)
        .json();
    assert_eq!(all["basis"], "predicted");
    all["candidates"].as_array().unwrap().clone()
}

fn figure(of: &Value, key: &str) -> f64 {
    of[key]
        .as_f64()
        .unwrap_or_else(|| panic!("no {key} in {of}"))
}

#[test]
fn the_cheapest_fleet_comes_first_and_every_figure_has_its_interval() {
    let capacity = "capacity: {target-rate: 20, spare-replicas: 1, gpu-hour-cost: {h100: 2.5 EUR, B200: 50, L40S: 0.9}}";
    let scratch = with_model(LLAMA_70B, &format!("sweep: auto\n{CHAT}{capacity}"));
    let options = "--gpu H100 --gpu B200 --gpu 'H100 NVL' --gpu T4";
    let all = predicted(&scratch, options);
    assert_eq!(
        (&all[0]["gpu"], &all[all.len() - 1]["gpu"]),
        (&"H100".into(), &"H100 NVL".into())
    );
    let priced: Vec<&Value> = all
        .iter()
        .filter(|it| !it["cost_per_hour"].is_null())
        .collect();
    assert!(
        priced.is_sorted_by_key(|it| figure(it, "cost_per_hour"))
            && priced.iter().all(|it| it["gpu"] != "H100 NVL")
    );
    for it in priced {
        let [rate, replicas, gpus] = ["max_rate", "replicas", "gpus"].map(|key| figure(it, key));
        assert_eq!(replicas, (20.0 / rate).ceil() + 1.0, "{it}");
        assert_eq!(
            gpus,
            it["args"]["tensor-parallel-size"].as_f64().unwrap_or(1.0)
        );
        assert!(
            figure(it, "max_rate_low") < rate && rate < figure(it, "max_rate_high"),
            "{it}"
        );
        assert!(
            figure(it, "replicas_low") <= replicas
                && it["replicas_high"]
                    .as_f64()
                    .is_none_or(|most| most >= replicas)
        );
        let tokens = 20.0 * 3600.0 * 1100.0 / 1e6;
        assert!(
            (figure(it, "cost_per_million_tokens") * tokens / figure(it, "cost_per_hour") - 1.0)
                .abs()
                < 0.01,
            "{it}"
        );
    }
    scratch
        .run(&format!("predict sweep.yaml --out p {options}"))
        .exits(0)
        .says("PREDICTED")
        .says("€")
        .says("Nothing can run on: T4");
    assert_eq!(scratch.table("p/predictions.csv").len(), all.len());
    assert!(
        scratch.read("p/charts/frontier.svg").contains("PREDICTED")
            && scratch.path("p/charts/frontier.png").exists()
    );
}

#[test]
fn without_prices_all_known_gpus_rank_by_their_number_and_unseen_ones_are_less_certain() {
    let scratch = with_model(
        LLAMA_8B,
        "workload: {input-len: 500, output-len: 50}\ncapacity: {target-rate: 500}\nsearch: {concurrency: [8]}",
    );
    let all = predicted(&scratch, "");
    assert!(
        all.is_sorted_by_key(|it| figure(it, "fleet_gpus"))
            && all.iter().all(|it| it["cost_per_million_tokens"].is_null())
    );
    let help = scratch
        .run("predict --help")
        .exits(0)
        .stdout
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    let load = |gpu: &str| &all.iter().find(|it| it["gpu"] == gpu).unwrap()["loads"][0];
    let width = |gpu: &str| {
        figure(load(gpu), "median_tpot_ms_high") / figure(load(gpu), "median_tpot_ms_low")
    };
    for gpu in [
        "GH200",
        "GB200",
        "H100 NVL",
        "H100 PCIe",
        "A100 40GB",
        "RTX PRO 6000",
        "RTX A6000",
        "MI355X",
    ] {
        assert!(help.contains(gpu) && width(gpu) > 1.2, "{gpu}");
    }
    assert!(width("H200") < 0.9 * width("A100") && width("A100") < 0.9 * width("MI355X"));
    assert_eq!(
        predicted(&scratch, "--gpu 'a100 40 GB'")[0]["loads"][0],
        *load("A100 40GB")
    );
}

#[test]
fn listed_loads_are_answered_in_order() {
    let scratch = with_model(
        LLAMA_8B,
        "server: {hardware: {gpu: H100}}\nworkload: {input-len: 1000, output-len: 200}",
    );
    let users = &predicted(&scratch, "--set search.concurrency=[1,16,128]")[0]["loads"];
    let tpot = [0, 1, 2].map(|place| figure(&users[place], "median_tpot_ms"));
    // Its 15 GB of weights take 4.5 ms at the data sheet's bandwidth.
    assert!(
        tpot.is_sorted() && (5.0..9.0).contains(&tpot[0]) && tpot[2] > 2.0 * tpot[0],
        "{users}"
    );
    for (load, count) in users.as_array().unwrap().iter().zip([1.0, 16.0, 128.0]) {
        let latency_s =
            (figure(load, "median_ttft_ms") + 199.0 * figure(load, "median_tpot_ms")) / 1e3;
        assert_eq!(load["concurrency"], count as u64);
        assert!(
            (figure(load, "request_throughput") * latency_s / count - 1.0).abs() < 0.1,
            "{load}"
        );
    }
    assert!(figure(&users[2], "mean_ttft_ms") > 1.5 * figure(&users[2], "median_ttft_ms"));
    let rates = &predicted(&scratch, "--set search.rates=[2,500,inf]")[0]["loads"];
    assert!(
        rates[0]["request_rate"] == 2 && figure(&rates[0], "median_ttft_ms") < 100.0,
        "{rates}"
    );
    assert!(
        rates[1]["is_overloaded"] == true
            && rates[1]["median_ttft_ms"].is_null()
            && rates[2]["request_rate"] == "inf"
    );
}

#[test]
fn experts_are_tried_in_parallel_and_the_frontier_changes_hands() {
    let scratch = with_model(
        EXPERTS,
        "sweep: auto\nworkload: {input-len: 1000, output-len: 300}\nserver: {hardware: {gpu: H100, count: 4}}",
    );
    let all = predicted(&scratch, "");
    assert!(
        all.iter().any(|it| it["args"]["data-parallel-size"] == 4
            && it["args"]["enable-expert-parallel"] == true)
    );
    let mut best = scratch.table("p/frontier.csv");
    best.retain(|row| row["is_best"] == "true");
    best.sort_by(|a, b| {
        number(a, "output_tokens_per_s_per_user")
            .total_cmp(&number(b, "output_tokens_per_s_per_user"))
    });
    assert!(
        best.is_sorted_by_key(|row| -number(row, "output_tokens_per_s_per_gpu")),
        "{best:?}"
    );
    assert_ne!(best[0]["candidate"], best[best.len() - 1]["candidate"]);
}

#[test]
fn routing_and_a_limit_on_itl_count() {
    let talk = "workload: {input-len: 3000, output-len: 30, conversations: {turns: 8, turn-len: 100, think-time: 1s}}";
    let scratch = with_model(
        LLAMA_8B,
        &format!("{talk}\nslo: {{p95-ttft: 1s}}\ncapacity: {{target-rate: 400}}"),
    );
    let replicas = |routing| {
        figure(
            &predicted(
                &scratch,
                &format!("--gpu H100 --set capacity.routing={routing}"),
            )[0],
            "replicas",
        )
    };
    assert!(replicas("random") > 1.5 * replicas("sticky"));
    let best = &predicted(
        &scratch,
        "--gpu H100 --set sweep=auto --set slo.p99-itl=35ms",
    )[0];
    assert!(
        figure(&best["args"], "max-num-batched-tokens") <= 1024.0,
        "{best}"
    );
}

#[test]
fn the_sweep_that_settles_it_runs_from_its_own_folder_and_holds_no_secret() {
    let server = "server: {simulate: auto, args: {sim-speed: 1, api-key: sk-made-up-1234}, env: {MY_URL: 'db://u:made-up@h/x'}}";
    let rest = "workload: {dataset: log.csv}\nslo: {p90-e2el: 400ms}\nsearch: {max-trial-time: 4s, tolerance: 20%}\ncapacity: {gpu-hour-cost: {H100: 2}}";
    let scratch = with_model(
        LLAMA_8B,
        &format!("{server}\nsweep: {{max-num-seqs: [1, 64]}}\n{rest}"),
    )
    .set("VLLM_API_KEY", "sk-made-up-1234")
    .set("MY_URL", "made-up");
    scratch.write(
        "log.csv",
        "input_tokens,output_tokens\n".to_owned() + &"600,8\n700,10\n".repeat(50),
    );
    let all = predicted(&scratch, "");
    assert!(all[0]["too_close_to_call"] == true && all[1]["too_close_to_call"] == false);
    assert_eq!(scratch.files_holding("p", "made-up"), "");
    scratch
        .run("run p/settle-h100.yaml --out out")
        .exits(0)
        .says("Predicted");
    assert_eq!(scratch.column("out", "max_num_seqs"), ["64"]);

    let result = &scratch.json("out/result.json")["workloads"][0];
    let (stated, measured) = (&result["predicted_rate"], figure(result, "max_rate"));
    assert!(
        (figure(stated, "value") / figure(&all[0], "max_rate") - 1.0).abs() < 0.01,
        "{stated}"
    );
    assert!(
        (0.6..1.4).contains(&(measured / figure(stated, "value"))),
        "{measured} {stated}"
    );
    let trial = scratch.table("out/trials.csv").pop().unwrap();
    let near = |column: &str, expected: f64| (number(&trial, column) / expected - 1.0).abs() < 1e-3;
    assert!(near(
        "output_tokens_per_s_per_user",
        1e3 / number(&trial, "median_tpot_ms")
    ));
    assert!(near(
        "cost_per_million_tokens",
        2e6 / 3600.0 / number(&trial, "total_token_throughput")
    ));
    assert!(scratch.table("out/frontier.csv").len() > 3);
    scratch
        .run("predict sweep.yaml --out out")
        .exits(2)
        .says("holds a run");
}

#[test]
fn what_cannot_be_predicted_is_named() {
    let scratch = with_model(LLAMA_70B, &format!("sweep: auto\n{CHAT}"));
    let fails = |options: &str, code, says: &str| {
        drop(
            scratch
                .run(&format!("predict sweep.yaml {options}"))
                .exits(code)
                .says(says),
        )
    };
    fails("--gpu H1000", 2, "Did you mean H100?");
    fails("--gpu T4", 2, "no set-up can run");
    fails(
        "--gpu H100 --set slo.p95-tpot=1ms",
        3,
        "No set-up is predicted to meet the budget",
    );
    fails(
        "--set 'server.hardware={gpu: X9, memory: 400GiB}'",
        2,
        "memory-bandwidth",
    );
    fails(
        "--set 'server.hardware={gpu: X9, memory: 400GiB, memory-bandwidth: 9000, tflops: 900}'",
        0,
        "this family of GPUs",
    );
    fails(
        "--gpu H100 --set 'capacity.gpu-hour-cost={H100: 2 EUR, L4: $1}'",
        2,
        "one currency",
    );
    fails(
        "--gpu H100 --set 'capacity.gpu-hour-cost={H10O: 2}'",
        0,
        "no known GPU",
    );
    scratch.write("m/config.json", "{}");
    fails("", 2, "cannot be predicted");
}
