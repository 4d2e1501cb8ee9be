//! Models are sized rightly or not at all, and what vLLM would refuse costs no start.

use serde_json::Value;

use crate::support::{LLAMA_8B, Scratch};

fn planned(case: &str) -> Vec<Value> {
    let plan = Scratch::case(&format!("model/{case}")).run("plan sweep.yaml --json");
    plan.json()["candidates"].as_array().unwrap().clone()
}

fn valid(candidates: &[Value]) -> Vec<bool> {
    candidates
        .iter()
        .map(|it| it["invalid"].is_null())
        .collect()
}

#[test]
fn layouts_that_vllm_refuses_are_invalid() {
    assert_eq!(valid(&planned("awq-group-split")), [true, false, false]);
    assert_eq!(
        valid(&planned("block-fp8-split")),
        [true, true, false, true]
    );
    assert_eq!(
        valid(&planned("context-parallel-limit")),
        [true, false, false, true, true, false]
    );
}

#[test]
fn weights_are_counted_whatever_the_config_has_beside_them() {
    for (case, fits, gib_on_the_last) in [
        ("gemma-4-no-shared-layers", &[false, true][..], 58.0 / 2.0),
        ("infinity-in-config", &[false, true], 105.0 / 2.0),
        ("minimax-all-full-attention", &[false, true], 214.0 / 4.0),
        ("quantisation-beside-config", &[true], 63.0),
    ] {
        let candidates = planned(case);
        assert_eq!(valid(&candidates), fits, "{case}");
        let weights = candidates.last().unwrap()["expected"]["weights_gib"]
            .as_f64()
            .unwrap();
        assert!(
            (weights / gib_on_the_last - 1.0).abs() < 0.03,
            "{case}: {weights}"
        );
    }
    Scratch::case("model/uneven-pipeline")
        .run("plan sweep.yaml")
        .exits(2)
        .says("its weights take 26");
}

#[test]
fn a_structure_that_is_not_known_gives_no_figures() {
    assert!(planned("deepseek-v4")[0]["expected"]["kv_tokens"].is_null());
    let scratch = Scratch::with(
        "model: ./m\nserver: {hardware: {gpu: H100}}\nworkload: {input-len: 9, output-len: 9}",
    );
    let unfamiliar = LLAMA_8B.replace("llama", "novel");
    scratch.write("m/config.json", &unfamiliar);
    scratch
        .run("plan sweep.yaml")
        .exits(0)
        .says("of weights on each GPU");
    scratch.write(
        "m/config.json",
        unfamiliar.replace('}', ", \"memory_slots\": 4096}"),
    );
    scratch
        .run("plan sweep.yaml")
        .exits(0)
        .says("`memory_slots`")
        .omits("of weights on each GPU");
    scratch.write("m/config.json", "[".repeat(1 << 20));
    scratch
        .run("plan sweep.yaml")
        .exits(0)
        .says("cannot be sized");
}

#[test]
fn a_gpu_is_known_by_its_whole_name() {
    let scratch = Scratch::with("model: ./m\nsweep: auto\nworkload: {input-len: 9, output-len: 9}");
    scratch.write("m/config.json", LLAMA_8B);
    let plan = |hardware: &str| {
        scratch
            .run(&format!(
                "plan sweep.yaml --json --set 'server.hardware={{{hardware}}}'"
            ))
            .exits(0)
    };
    let kv_gib = |gpu: &str| {
        plan(&format!("gpu: {gpu}")).json()["candidates"][0]["expected"]["kv_gib"]
            .as_f64()
            .unwrap()
    };
    assert!((14.0..17.0).contains(&(kv_gib("NVIDIA GH200 480GB") - kv_gib("H100"))));
    assert!((13.0..15.0).contains(&(kv_gib("NVIDIA H100 NVL") - kv_gib("H100"))));
    plan("gpu: Z9, memory: 96GiB").says("the speed of the Z9 is not known");
    plan("gpu: Z9, memory: 96GiB, memory-bandwidth: 2TB/s, tflops: 400").omits("not known");
}

#[test]
fn a_model_is_found_in_the_cache_beside_a_download_folder_and_under_a_tilde() {
    let scratch = Scratch::with(
        "model: org/m\nserver: {hardware: {gpu: H100}, args: {download-dir: /models}}\nworkload: {input-len: 9, output-len: 9}",
    );
    scratch.write("hf/hub/models--org--m/refs/main", "abc");
    scratch.write("hf/hub/models--org--m/snapshots/abc/params.json", r#"{"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "hidden_dim": 14336, "vocab_size": 128256}"#);
    let home = scratch.path("");
    let scratch = scratch
        .set("HOME", home.display())
        .set("HF_HOME", "~/hf")
        .set("HF_HUB_CACHE", "");
    scratch
        .run("plan sweep.yaml")
        .exits(0)
        .says("about 15 GiB of weights");
}

fn starts(scratch: &Scratch) -> Vec<u32> {
    scratch
        .read("starts.txt")
        .lines()
        .map(|line| line.parse().unwrap())
        .collect()
}

#[test]
fn auto_starts_again_within_the_state_slots_that_vllm_names() {
    let scratch = Scratch::case("runs/mamba-state-slots");
    scratch.sweep("").exits(0);
    let starts = starts(&scratch);
    assert!(
        starts[0] == 1024 && starts[1..].iter().all(|cap| *cap <= 300),
        "{starts:?}"
    );
}

#[test]
fn no_start_and_no_rank_goes_below_the_tokens_of_one_image() {
    let scratch = Scratch::case("runs/multimodal-budget-floor");
    let grid = "--set 'sweep={max-num-seqs: 64, max-num-batched-tokens: [384, 512, 1024, 4096]}' --set auto=null --set search.strategy=guided";
    // Whether the largest meets this budget is a matter of luck, and not the point.
    scratch.sweep(grid).says("raise max-num-batched-tokens");
    assert_eq!(
        starts(&scratch)
            .iter()
            .filter(|tokens| **tokens < 2496)
            .count(),
        1
    );
    assert_eq!(scratch.column("out", "status")[1..], ["invalid"; 3]);
}
