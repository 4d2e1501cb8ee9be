//! What one simulated server predicts, against four of them behind a real vllm-router, in real time.

use crate::simulated::{expect, is_chosen, setting};
use crate::support::router::routed;
use crate::support::{Scratch, number};

/// A slow server with a small cache, so that two cores can run four, and 60 prefixes do not all fit in one.
const FLAGS: &str = "--sim-speed 0.5 --num-gpu-blocks-override 1200";
const CONVERSATIONS: &str = "input-len: 1000-2000, output-len: 20-40, conversations: {turns: 2-8, turn-len: 50-200, think-time: 1s}";
const PREFIXES: &str = "input-len: 2000, output-len: 30, cache-hit-pct: 80, prefix-groups: 60";

pub fn router() {
    println!(
        "| Traffic | Policy | Advised replicas | Fleet's rate | Predicted hits | Hits | Busiest replica | Budget used |\n|---|---|---|---|---|---|---|---|"
    );
    // Each target is about what four replicas carry.
    let cases = [
        ("conversations", CONVERSATIONS, "random", 32),
        ("conversations", CONVERSATIONS, "sticky", 44),
        ("prefixes", PREFIXES, "random", 44),
        ("prefixes", PREFIXES, "sticky", 100),
    ];
    for (_, (name, workload, routing, target)) in cases
        .into_iter()
        .enumerate()
        .filter(|(index, _)| is_chosen(*index))
    {
        let seed = setting("FIRST_SEED", 0);
        let scratch = Scratch::with(&format!(
            "model: m\nserver: {{simulate: h100-8b, args: {FLAGS} --max-model-len 8192}}\nworkload: {{{workload}}}\nslo: {{p95-ttft: 600ms}}\n\
             search: {{seed: {seed}, max-trial-time: 45s}}\ncapacity: {{target-rate: {target}, routing: {routing}}}\n"
        )).set("VLLM_SERVER_DEV_MODE", 1);
        scratch.sweep("").exits(0);
        let (alone, manifest) = (
            scratch.table("out/results.csv").remove(0),
            scratch.read("out/deploy/kubernetes.yaml"),
        );
        let options = match manifest.lines().find(|line| line.contains("--policy")) {
            Some(line) => line.replace(',', " "),
            None => "--policy round_robin".to_owned(),
        };
        let flags = format!("{FLAGS} --max-model-len 8192");
        let fleet = routed(&scratch, &[flags.as_str(); 4], &options);
        let rate = 4.0 * number(&alone, "recommended_rate");
        let ended = scratch.run(&format!(
            "run sweep.yaml --out fleet --set \"server={}\" --set search.rates=[{rate}]",
            fleet.server.replace('"', "'")
        ));
        let trial = scratch.events("fleet", "default", "trial").pop().unwrap()["trial"].take();
        let (predicted, hits) = (
            number(&alone, "cache_hit_pct"),
            trial["metrics"]["cache_hit_pct"].as_f64().unwrap(),
        );
        let balance =
            &scratch.json("fleet/result.json")["workloads"][0]["backends"]["busiest_over_mean"];
        let used = 100.0 * trial["judgement"]["budget_share"].as_f64().unwrap();
        println!(
            "| {name} | {} | {} | {rate:.1} | {predicted:.1}% | {hits:.1}% | {balance} | {used:.0}% |",
            options.split_whitespace().nth(1).unwrap(),
            alone["fleet_gpus"]
        );
        expect(
            (hits - predicted).abs() <= 5.0,
            format!("{name}, {routing}: cache hits"),
        );
        expect(
            ended.code == Some(0) && used <= 100.0,
            format!(
                "{name}, {routing}: the budget\n{}{}",
                ended.stdout, ended.stderr
            ),
        );
    }
}
