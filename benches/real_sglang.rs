//! servetune against real SGLang on the CPU. `SERVETUNE_TEST_SGLANG` names its installation, and `SERVETUNE_TEST_VLLM` the
//! one that has the tiny model.

#[path = "../tests/suite/support/mod.rs"]
mod harness;
mod support;

use harness::{Running, Scratch, number, sglang, vllm};
use serde_json::Value;
use servetune::domain::{
    EngineLimits, Load, Measurement, Outcome, Purpose, Record, Scheduling, Slo, Traffic, TrialPlan,
    TrialRun,
};
use servetune::performance::{self, Observed, PrefixCache};
use servetune::stats::{sample::quantile, summarize};
use servetune::store::{Folder, Run};

use support::{expect, is_chosen, median, setting};

const BUDGET_MS: f64 = 1000.0;

fn server(scratch: &Scratch, flags: &str) -> (Running, String) {
    let (model, usual) = (vllm::model(), sglang::FLAGS);
    let arguments = format!("--model-path {model} {usual} --enable-metrics {flags}");
    sglang::serve(scratch, &arguments)
}

fn sweep(scratch: &Scratch, url: &str, out: &str, rest: &str) -> harness::Row {
    let model = vllm::model();
    let file = format!("model: {model}\nserver: {{url: '{url}', reset-cache: true}}\n{rest}");
    scratch.write("sweep.yaml", file);
    let ended = scratch.run(&format!("run sweep.yaml --out {out}")).exits(0);
    eprint!("{}", ended.stderr);
    scratch.table(&format!("{out}/results.csv")).remove(0)
}

/// The 90th percentile of E2EL that SGLang's own client finds, in milliseconds.
fn own_client(scratch: &Scratch, url: &str, rate: f64, seed: usize) -> f64 {
    const REQUESTS: usize = 600;
    let line = format!(
        "-m sglang.benchmark.server_traffic --backend sglang --base-url {url} --model {} --dataset-name random-ids \
         --tokenize-prompt --random-input-len 128 --random-output-len 16 --random-range-ratio 1 --num-prompts {REQUESTS} \
         --request-rate {rate} --seed {seed} --disable-tqdm --output-file {seed}.jsonl",
        vllm::model()
    );
    let client = scratch.launch("sglang-python", &shlex::split(&line).unwrap());
    client.wait().exits(0);
    let result: Value = scratch.json(&format!("{seed}.jsonl"));
    assert!(result["completed"] == REQUESTS && result["total_input_tokens"] == 128 * REQUESTS);
    result["p90_e2e_latency_ms"].as_f64().unwrap()
}

fn validation() {
    let scratch = sglang::scratch();
    let (_server, url) = server(&scratch, "--max-running-requests 16");
    println!(
        "| `max_rate` | Interval | `recommended_rate` | p90 there, ms | At 1.2 × the high end |\n|---|---|---|---|---|"
    );
    for seed in 1..=setting("SWEEPS", 3) {
        let rest = format!(
            "workload: {{input-len: 128, output-len: 16, temperature: 0}}\nslo: {{p90-e2el: {BUDGET_MS}}}\n\
             search: {{seed: {seed}, max-trial-time: 40s}}"
        );
        let row = sweep(&scratch, &url, &seed.to_string(), &rest);
        let [rate, low, high, recommended] = [
            "max_rate",
            "max_rate_low",
            "max_rate_high",
            "recommended_rate",
        ]
        .map(|it| number(&row, it));
        let [safe, beyond] = [(recommended, 10), (1.2 * high, 20)]
            .map(|(rate, first)| own_client(&scratch, &url, rate, first + seed));
        println!("| {rate:.1} | {low:.1} to {high:.1} | {recommended} | {safe:.0} | {beyond:.0} |");
        expect(
            safe <= BUDGET_MS,
            format!("sweep {seed}: the recommended rate holds"),
        );
        expect(
            beyond > BUDGET_MS,
            format!("sweep {seed}: the budget is the limit"),
        );
    }
}

/// The relative errors of the median and the 99th percentile of E2EL, in the half of a trial that the fit has not seen.
fn errors(mut records: Vec<Record>, limits: EngineLimits) -> [f64; 2] {
    let half = records.len() / 2;
    let mut seen: Vec<f32> = records[half..].iter().map(|it| it.e2el_s).collect();
    for record in &mut records[half..] {
        (record.outcome, record.ttft_s, record.e2el_s) = (Outcome::Open, 0.0, 0.0);
    }
    let measurement = Measurement {
        records,
        completed: half,
        ..Measurement::default()
    };
    let plan = TrialPlan::counted(0, Purpose::Decide, Load::Rate(1.0), 0, half);
    let trial = summarize(1, plan, &measurement, &Slo::default());
    let cache = PrefixCache::primed(&Traffic::default(), limits);
    let mut observed = Observed::new(&TrialRun { trial, measurement }, 0..half, cache);
    let guess = performance::first_guess(&observed, limits).unwrap();
    let fit = performance::fit(&guess, &mut [&mut observed]);
    let mut predicted = observed.predicted_e2el(&fit).split_off(half);
    [0.5, 0.99].map(|share| {
        quantile(&mut predicted, share).unwrap() / quantile(&mut seen, share).unwrap() - 1.0
    })
}

/// The flags, and rates from a light load to one near the most that the server carries.
const TWINS: [(&str, &str); 3] = [
    ("--max-running-requests 16", "6, 10, 14"),
    (
        "--max-running-requests 2 --chunked-prefill-size 128",
        "3, 5, 6.5",
    ),
    ("--max-total-tokens 1200", "4, 6, 8"),
];

fn twin() {
    println!(
        "| Flags | req/s | Requests | Error: p50, p99 | Under vLLM's scheduler |\n|---|---|---|---|---|"
    );
    let mut all = Vec::new();
    for (_, (flags, rates)) in TWINS.into_iter().enumerate().filter(|it| is_chosen(it.0)) {
        let scratch = sglang::scratch();
        let (_server, url) = server(&scratch, flags);
        sweep(
            &scratch,
            &url,
            "out",
            &format!(
                "workload: {{input-len: 100-500, output-len: 8-32, temperature: 0}}\nslo: {{p99-e2el: 60s}}\nsearch: {{rates: [{rates}], max-trial-time: 40s}}"
            ),
        );
        let run = Run::read(Folder::at(scratch.path("out"))).unwrap();
        let limits = run.states[0]
            .finding(0)
            .unwrap()
            .fit
            .as_ref()
            .unwrap()
            .limits;
        for trial in &run.states[0].trials {
            let Some(rate) = trial.plan.load.rate() else {
                continue;
            };
            let mut records = run
                .folder
                .load_run("default", trial)
                .unwrap()
                .measurement
                .records;
            records.truncate(
                records
                    .iter()
                    .take_while(|it| it.outcome == Outcome::Ok)
                    .count(),
            );
            if records.len() < 80 {
                continue;
            }
            let as_vllm = EngineLimits {
                scheduling: Scheduling::MIXED,
                ..limits
            };
            let [own, other] = [limits, as_vllm].map(|it| errors(records.clone(), it));
            let shown =
                |both: [f64; 2]| format!("{:+.1}%, {:+.1}%", 100.0 * both[0], 100.0 * both[1]);
            println!(
                "| {flags} | {rate} | {} | {} | {} |",
                records.len(),
                shown(own),
                shown(other)
            );
            all.push([own, other].concat());
        }
    }
    let typical = [0, 1, 2, 3].map(|place| 100.0 * median(all.iter().map(|it| it[place].abs())));
    println!("\nMedian sizes, in the same order: {typical:.1?}");
    expect(
        typical[0] <= 10.0 && typical[1] <= 20.0,
        "the typical errors",
    );
}

fn main() {
    support::run_parts(&[("validation", validation), ("twin", twin)]);
}
