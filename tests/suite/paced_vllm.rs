//! vLLM's own scheduler and front end, with a clock for a GPU.

use crate::support::{Scratch, number, paced};

#[test]
#[ignore = "needs paced vLLM"]
fn long_a_short_sweep_finds_the_cap_that_binds_and_a_rate_near_the_roofline() {
    let scratch = paced::scratch();
    scratch.write("sweep.yaml", format!(
        "model: {}\nserver: {{command: '{} serve', args: {{max-model-len: 2048}}}}\n\
         workload: {{input-len: 1000, output-len: 16}}\nslo: {{p90-e2el: 800ms}}\n\
         sweep: {{max-num-seqs: [2, 64], max-num-batched-tokens: [2048]}}\nsearch: {{max-trial-time: 20s, tolerance: 10%, reuse-server: true}}",
        paced::model(), paced::PROGRAM));
    let ended = scratch.sweep("").exits(0);
    println!("{}{}", ended.stderr, ended.stdout);
    scratch.assert_clean();
    let rows = scratch.table("out/results.csv");
    assert_eq!(
        (&*rows[0]["max_num_seqs"], &*rows[1]["limited_by"]),
        ("64", "max_num_seqs")
    );
    // The roofline takes 21 ms for a prompt alone, which bounds the rate at 47 req/s.
    let rate = number(&rows[0], "max_rate");
    assert!(
        (22.0..47.0).contains(&rate) && number(&rows[0], "recommended_rate") < rate,
        "{rows:?}"
    );
    assert!(rows.iter().all(|row| row["basis"] == "calibrated"));
    scratch.assert_shared("AsyncScheduler");
}

#[test]
#[ignore = "needs paced vLLM"]
fn auto_sizes_a_70b_model_as_vllm_does_and_lifts_a_cap_that_binds() {
    let scratch = paced::scratch();
    scratch.write("sweep.yaml", format!(
        "model: {}/models/llama-70b\nserver: {{command: '{} serve', hardware: {{gpu: H100, count: 4}}}}\n\
         workload: {{input-len: 200, output-len: 8}}\nslo: {{p90-e2el: 800ms}}\nbaseline: -tp 4 --max-num-seqs 2\n\
         sweep: auto\nauto: {{max-starts: 3}}\nsearch: {{max-trial-time: 10s, tolerance: 20%}}",
        paced::installation(), paced::PROGRAM));
    let plan = scratch.run("plan sweep.yaml --json").exits(0).json();
    let ended = scratch.sweep("").exits(0);
    println!("{}{}", ended.stderr, ended.stdout);
    ended.says("Change: max-num-seqs from 2 to");
    scratch.assert_clean();
    let rows = scratch.table("out/results.csv");
    // Without a cap it carries about five times as much, and with a cap of 4 not twice.
    assert!(number(&rows[0], "gain_over_baseline_pct") > 150.0);
    assert!(number(&rows[0], "recommended_rate") > 0.0);
    let told = number(
        rows.iter()
            .find(|row| row["candidate"] == "baseline")
            .unwrap(),
        "kv_cache_tokens",
    );
    let expected = plan["candidates"][0]["expected"]["kv_tokens"]
        .as_f64()
        .unwrap();
    assert!(
        (expected / told - 1.0).abs() < 0.1,
        "{expected} against {told}"
    );
}

fn sweep_of(model: &str, sweep: &str) -> Scratch {
    let scratch = paced::scratch();
    scratch.write("sweep.yaml", format!(
        "model: {}/models/{model}\nserver: {{command: '{} serve', args: {{max-model-len: 2048, gpu-memory-utilization: auto}}}}\n\
         workload: {{input-len: 100, output-len: 16}}\nsweep: {sweep}",
        paced::installation(), paced::PROGRAM));
    scratch
}

#[test]
#[ignore = "needs paced vLLM"]
fn a_70b_model_on_one_gpu_costs_one_start() {
    let scratch = sweep_of("llama-70b", "{max-num-seqs: [16, 64]}");
    let ended = scratch
        .sweep("")
        .exits(1)
        .says("the model needs more GPUs or quantisation");
    assert_eq!(ended.starts(), 1);
    scratch.assert_clean();
}

#[test]
#[ignore = "needs paced vLLM"]
fn doctor_finds_a_mistyped_flag_and_an_impossible_value() {
    let scratch = sweep_of(
        "llama-8b",
        "[{kv-cache-dtype: [auto, fp9]}, {enforce-eagre: true}]",
    );
    // On a busy machine an import can outlast doctor's patience.
    let doctor = |sets: &str, answer: &str| {
        let mut tries = (0..4).map(|_| scratch.run(&format!("doctor sweep.yaml {sets}")));
        tries
            .find(|ended| ended.stdout.contains(answer))
            .expect(answer)
            .exits(1)
    };
    doctor("", "no flag `enforce-eagre`; did you mean `enforce-eager`?")
        .says("no kv-cache-dtype `fp9`");
    doctor(
        "--set 'sweep={dtype: [half, float17]}'",
        "dtype-float17: vLLM refuses a value of `dtype`",
    );
    scratch.assert_clean();
}
