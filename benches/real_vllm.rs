//! servetune against `vllm bench serve`, on real vLLM on the CPU and on paced vLLM. `SERVETUNE_TEST_VLLM` and
//! `SERVETUNE_TEST_PACED` name the installations.

#[path = "../tests/suite/support/mod.rs"]
mod harness;
mod support;

use harness::stand_in::{Reply, Request, StandIn};
use harness::{BINARY, Scratch, number, paced, vllm};
use serde_json::{Value, json};
use servetune::domain::{Fit, Ratios, Shape, Trial};
use servetune::performance::{Forecast, Precision};
use servetune::store::{Folder, Run};

use support::{expect, is_chosen, median};

const RATES: [&str; 4] = [
    "max_rate",
    "max_rate_low",
    "max_rate_high",
    "recommended_rate",
];
const BUDGET_MS: f64 = 600.0;

const RANDOM: &str = "--dataset-name random --random-input-len 128 --random-output-len 16";
const TEXT: &str = "--dataset-name custom --dataset-path text.jsonl --custom-output-len 16 \
     --skip-chat-template --ignore-eos";

/// One load run by either client. `command` includes the dataset's flags.
fn load(
    scratch: &Scratch,
    (url, model): (&str, &str),
    (program, command): (&str, &str),
    rate: f64,
    requests: usize,
    seed: usize,
) -> Value {
    let line = format!(
        "{command} --base-url {url} --model {model} --temperature 0 --disable-tqdm \
         --request-rate {rate} --num-prompts {requests} --seed {seed} --percentile-metrics ttft,tpot,e2el --metric-percentiles 90 --save-result --result-filename load.json"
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
        (&url, &vllm::model()),
        (BINARY, &format!("bench {RANDOM}")),
        50.0,
        200,
        0,
    );
    (server, url)
}

const PROMPTS: usize = 150;

/// Those that a sweep sends to a server that only records them, as a dataset.
fn recorded_prompts(scratch: &Scratch, model: &str, input: u32) -> String {
    let tokenizer = tokenizers::Tokenizer::from_file(format!("{model}/tokenizer.json")).unwrap();
    let recorder = StandIn::new(move |request| {
        let counted = tokenizer.encode(request.text(), true).unwrap().len();
        request
            .generates()
            .then(|| Reply::counted(counted, request.wanted(), 1))
    });
    let workload = format!("input-len: {input}, output-len: 16, tokenizer: '{model}'");
    scratch.write("recorded.yaml", recorder.sweep(&workload));
    scratch
        .run("run recorded.yaml --set search.max-trial-time=3s")
        .exits(0);
    let requests = recorder.generations();
    let row = |request: &Request| json!({"prompt": request.text()}).to_string() + "\n";
    requests.iter().rev().take(PROMPTS).map(row).collect()
}

/// A sweep's own text prompts, sent in turns by a sweep and by `vllm bench serve`.
fn agreement(scratch: &Scratch, program: &str, (url, model): (&str, &str), input: u32) {
    let run = |out: &str, workload: &str| {
        scratch.write("sweep.yaml", format!(
            "model: {model}\nserver: {{url: '{url}', reset-cache: true}}\n\
             workload: {{input-len: {input}, output-len: 16, temperature: 0, {workload}}}\nsearch: {{rates: [10], max-trial-time: 10s}}"));
        sweep(scratch, out, "").0.remove(0)
    };
    println!("| API | Prompt tokens: asked, counted | Hits: asked, measured |\n|---|---|---|");
    for api in ["completions", "chat"] {
        let row = run(api, &format!("api: {api}, cache-hit-pct: 50"));
        let [counted, hits] = ["mean_input_tokens", "cache_hit_pct"].map(|it| number(&row, it));
        println!("| {api} | {input}, {counted} | 50%, {hits:.1}% |");
        expect(
            counted == f64::from(input) && (hits - 50.0).abs() <= 1.0,
            format!("{api}: lengths and hits"),
        );
    }
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for turn in 1..=5 {
        ours.push(number(
            &run(&turn.to_string(), "api: completions"),
            "median_ttft_ms",
        ));
        scratch.write("text.jsonl", recorded_prompts(scratch, model, input));
        let result = load(
            scratch,
            (url, model),
            (program, &format!("bench serve {TEXT}")),
            10.0,
            PROMPTS,
            turn,
        );
        expect(
            result["total_input_tokens"] == PROMPTS * input as usize,
            "vLLM's client counts the same tokens",
        );
        theirs.push(result["median_ttft_ms"].as_f64().unwrap());
    }
    println!("\nMedian TTFT in ms: servetune {ours:.1?}, vllm bench serve {theirs:.1?}");
    let spread = |runs: &[f64]| {
        runs.iter().fold(f64::MIN, |a, b| a.max(*b)) - runs.iter().fold(f64::MAX, |a, b| a.min(*b))
    };
    let within = spread(&ours).max(spread(&theirs));
    expect(
        (median(ours) - median(theirs)).abs() <= within,
        "TTFT agrees within the spread of repeats",
    );
}

fn text_on_the_cpu() {
    let scratch = vllm::scratch().set("VLLM_SERVER_DEV_MODE", 1);
    let (_server, url) = warm_server(&scratch);
    agreement(&scratch, &vllm::program(), (&url, &vllm::model()), 256);
}

fn text_paced() {
    let (scratch, model) = (
        paced::scratch().set("VLLM_SERVER_DEV_MODE", 1),
        paced::model(),
    );
    let (_server, url) = vllm::serve_with(
        paced::PROGRAM,
        &scratch,
        &format!("{model} --max-model-len 2048"),
    );
    agreement(&scratch, paced::PROGRAM, (&url, &model), 1024);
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
    println!("| `max_rate` | Interval | `recommended_rate` | p90 there, ms |\n|---|---|---|---|");
    let mut estimates = Vec::new();
    for seed in 1..=support::setting("SWEEPS", 5) {
        eprint!(
            "{}",
            scratch
                .run(&format!(
                    "run sweep.yaml --out {seed} --set search.seed={seed} --set search.max-trial-time=1m"
                ))
                .exits(0)
                .stderr
        );
        let row = &scratch.table(&format!("{seed}/results.csv"))[0];
        let [rate, low, high, recommended] = RATES.map(|column| number(row, column));
        let command = format!("bench serve {RANDOM}");
        let p90 = load(
            &scratch,
            (&url, &vllm::model()),
            (&program, &command),
            recommended,
            1000,
            10 + seed,
        )["p90_e2el_ms"]
            .as_f64()
            .unwrap();
        println!("| {rate:.1} | {low:.1} to {high:.1} | {recommended} | {p90:.0} |");
        expect(
            p90 <= BUDGET_MS,
            format!("sweep {seed}: the recommended rate holds"),
        );
        estimates.push((rate, low..=high));
    }
    let middle = median(estimates.iter().map(|(rate, _)| *rate));
    let apart = estimates
        .iter()
        .filter(|(_, interval)| !interval.contains(&middle));
    expect(
        apart.count() <= 1,
        "all intervals but one contain the median",
    );
}

/// Our keys, the same traffic in vLLM's flags, and the limits in milliseconds under vLLM's names.
type PacedCase = (&'static str, &'static str, &'static [(&'static str, f64)]);
const PACED: [PacedCase; 3] = [
    (
        "input-len: 700, output-len: 16",
        "--random-input-len 700 --random-output-len 16",
        &[("p99_e2el", 600.0)],
    ),
    (
        "input-len: 300-900, output-len: 12-36",
        "--random-input-len 600 --random-output-len 24 --random-range-ratio 0.5",
        &[("p95_ttft", 200.0), ("p95_tpot", 30.0)],
    ),
    (
        "input-len: 1600, output-len: 10, cache-hit-pct: 60",
        "--random-prefix-len 960 --random-input-len 640 --random-output-len 10",
        &[("p90_e2el", 300.0)],
    ),
];

fn paced() {
    let (scratch, model) = (
        paced::scratch().set("VLLM_SERVER_DEV_MODE", 1),
        paced::model(),
    );
    let flags = "--max-model-len 2048 --max-num-seqs 128 --max-num-batched-tokens 2048";
    let (_server, url) = vllm::serve_with(paced::PROGRAM, &scratch, &format!("{model} {flags}"));
    println!(
        "| Workload | Budget | `max_rate` | Interval | `recommended_rate` | Budget used there | At 1.1 × the high end |\n|---|---|---|---|---|---|---|"
    );
    for (index, (workload, flags, limits)) in PACED
        .into_iter()
        .enumerate()
        .filter(|(index, _)| is_chosen(*index))
    {
        let slo: Vec<String> = limits
            .iter()
            .map(|(name, ms)| format!("{}: {ms}ms", name.replace('_', "-")))
            .collect();
        let slo = slo.join(", ");
        scratch.write("sweep.yaml", format!("model: {model}\nserver: {{url: '{url}', reset-cache: true}}\nworkload: {{{workload}}}\nslo: {{{slo}}}"));
        eprint!(
            "{}",
            scratch
                .run(&format!("run sweep.yaml --out {index}"))
                .exits(0)
                .stderr
        );
        let row = &scratch.table(&format!("{index}/results.csv"))[0];
        let [rate, low, high, recommended] = RATES.map(|column| number(row, column));
        let [safe, beyond] = [(recommended, 1), (1.1 * high, 2)].map(|(rate, seed)| {
            let line = format!(
                "bench serve --base-url {url} --model {model} --dataset-name random {flags} --ignore-eos --num-prompts 4000 \
                 --request-rate {rate} --seed {} --percentile-metrics ttft,tpot,e2el --metric-percentiles 90,95,99 \
                 --disable-tqdm --save-result --result-filename load.json", 10 * index + seed);
            scratch.launch(paced::PROGRAM, &shlex::split(&line).unwrap()).wait().exits(0);
            let result = scratch.json("load.json");
            assert_eq!(result["completed"], 4000);
            limits.iter().map(|(name, ms)| result[format!("{name}_ms")].as_f64().unwrap() / ms).fold(0.0, f64::max)
        });
        println!(
            "| {workload} | {slo} | {rate:.1} | {low:.1} to {high:.1} | {recommended} | {:.0}% | {:.0}% |",
            100.0 * safe,
            100.0 * beyond
        );
        expect(safe <= 1.0 && beyond > 1.0, format!("paced: {workload}"));
    }
}

/// A grid of 3 x 4, screened on shared servers and then with a start for each candidate.
fn shared_starts() {
    let scratch = paced::scratch();
    scratch.write("sweep.yaml", format!(
        "model: {}\nserver: {{command: '{} serve', args: {{max-model-len: 2048}}}}\n\
         workload: {{input-len: 1000, output-len: 16}}\nslo: {{p90-e2el: 800ms}}\n\
         sweep: {{max-num-seqs: [4, 8, 64], max-num-batched-tokens: [256, 512, 1024, 2048]}}\nsearch: {{max-trial-time: 30s}}",
        paced::model(), paced::PROGRAM));
    let [(shared, starts), (own, _)] = [true, false].map(|reuse| {
        sweep(
            &scratch,
            &reuse.to_string(),
            &format!("--set search.reuse-server={reuse}"),
        )
    });
    let own_rate = |row: &harness::Row| {
        number(
            own.iter()
                .find(|it| it["candidate"] == row["candidate"])
                .unwrap(),
            "max_rate",
        )
    };
    println!(
        "| Candidate | Measured on | Its rate | On a dedicated server | Difference |\n|---|---|---|---|---|"
    );
    for row in &shared {
        let (id, rate) = (&row["candidate"], number(row, "max_rate"));
        let difference = 100.0 * (rate / own_rate(row) - 1.0);
        println!(
            "| {id} | {} | {rate:.1} | {:.1} | {difference:+.1}% |",
            row["measured_on"],
            own_rate(row)
        );
        expect(
            difference.abs() <= 5.0,
            format!("{id}: within 5% of a dedicated server"),
        );
    }
    let share = own_rate(&shared[0]) / number(&own[0], "max_rate");
    println!(
        "\n{starts} starts, and a winner with {:.0}% of the full grid's rate",
        100.0 * share
    );
    expect(starts <= 3 && share >= 0.97, "starts and winner");
}

/// Runs sweep.yaml, and returns its rows and its starts.
fn sweep(scratch: &Scratch, out: &str, sets: &str) -> (Vec<harness::Row>, usize) {
    let ended = scratch
        .run(&format!("run sweep.yaml --out {out} {sets}"))
        .exits(0);
    eprint!("{}{}", ended.stderr, ended.stdout);
    (scratch.table(&format!("{out}/results.csv")), ended.starts())
}

/// The model, its GPUs, the traffic with its budget, and a grid over what matters for them.
const AUTO: [(&str, u32, &str, &str); 2] = [
    (
        "llama-8b",
        1,
        "workload: {input-len: 1800, output-len: 20}\nslo: {p99-e2el: 500ms}",
        "{max-num-seqs: [4, 6, 8, 12, 256], max-num-batched-tokens: [512, 2048, 8192]}",
    ),
    (
        "llama-70b",
        8,
        "workload: {input-len: 1000, output-len: 30}\nslo: {p90-e2el: 1500ms}",
        "{tensor-parallel-size: [1, 2, 4, 8], max-num-batched-tokens: [512, 8192]}",
    ),
];

fn auto() {
    println!(
        "| Model | Search | Starts | Winner | req/s per GPU | vLLM's defaults |\n|---|---|---|---|---|---|"
    );
    for (_, (model, gpus, demand, grid)) in AUTO
        .into_iter()
        .enumerate()
        .filter(|(index, _)| is_chosen(*index))
    {
        let scratch = paced::scratch();
        scratch.write("sweep.yaml", format!(
            "model: {}/models/{model}\nserver: {{command: '{} serve', hardware: {{gpu: H100, count: {gpus}}}, parallel: 1}}\n\
             {demand}\nsweep: auto\nsearch: {{max-trial-time: 90s}}", paced::installation(), paced::PROGRAM));
        let searches = [
            ("auto", String::new()),
            (
                "grid",
                format!("--set 'sweep={grid}' --set search.reuse-server=true"),
            ),
        ];
        let [auto, grid] = searches.map(|(name, sets)| {
            let (rows, starts) = sweep(&scratch, name, &sets);
            let baseline = rows.iter().find(|row| row["candidate"] == "baseline");
            let usual = baseline.map_or("", |row| &row["rate_per_gpu"]);
            println!(
                "| {model} | {name} | {starts} | {} | {} | {usual} |",
                rows[0]["candidate"], rows[0]["rate_per_gpu"]
            );
            expect(
                rows.iter().all(|row| row["status"] != "failed"),
                format!("{model}, {name}: no start fails"),
            );
            (number(&rows[0], "rate_per_gpu"), number(&rows[0], "gpus"))
        });
        expect(
            auto.0 >= 0.95 * grid.0 && auto.1 == grid.1,
            format!("{model}: the grid's layout, and 95% of its rate"),
        );
    }
}

/// `init` and `run`, with no edit but the traffic and the budget.
fn first_run() {
    let (scratch, model) = (
        vllm::scratch(),
        vllm::download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "generation_config.json",
        ),
    );
    let starter = scratch.run(&format!("init {model}")).exits(0).stdout;
    let edits = [
        ("input-len: 1024", "input-len: 64"),
        ("output-len: 128", "output-len: 4"),
        ("p95-ttft: 10s\n  p95-tpot: 500ms", "median-e2el: 3s"),
    ];
    scratch.write(
        "sweep.yaml",
        edits
            .into_iter()
            .fold(starter, |file, (old, new)| file.replace(old, new)),
    );
    let (rows, starts) = sweep(&scratch, "out", "");
    let [rate, recommended] = ["max_rate", "recommended_rate"].map(|column| &rows[0][column]);
    println!(
        "{} wins after {starts} starts: {rate} req/s, confirmed at {recommended}",
        rows[0]["candidate"]
    );
    expect(!recommended.is_empty(), "a confirmed winner");
}

/// Replays the Weka traces on a cache that holds every history, and on one that does not.
fn agents() {
    let traces = format!("{}/weka", std::env::var("SERVETUNE_TEST_DATA").unwrap());
    println!(
        "| KV tokens | Requests | Implied by the trace | The performance model at 0.8 req/s | At the trials' rates | Measured |\n|---|---|---|---|---|---|"
    );
    let caches = [(400_000, true), (6_000, false)].into_iter().enumerate();
    for (_, (blocks, is_large)) in caches.filter(|(index, _)| is_chosen(*index)) {
        let scratch = paced::scratch().set("PACED_GPU", r#"{"slowdown": 0.5}"#);
        scratch.write("sweep.yaml", format!(
            "model: {}\nserver: {{command: '{} serve', args: {{num-gpu-blocks-override: {blocks}}}}}\n\
             workload: {{dataset: '{traces}', output-len: 16}}\nslo: {{p99-e2el: 100s}}\nsearch: {{rates: [0.8], max-trial-time: 250s}}", paced::model(), paced::PROGRAM));
        sweep(&scratch, "out", "");
        let run = Run::read(Folder::at(scratch.path("out"))).unwrap();
        let (traffic, state) = (run.traffic(0).unwrap(), &run.states[0]);
        let total = |tokens: fn(&Shape) -> u32| {
            traffic
                .shapes
                .iter()
                .map(|shape| f64::from(tokens(shape)))
                .sum::<f64>()
        };
        let implied = 100.0 * total(|shape| shape.history) / total(|shape| shape.input);
        // Without the ratio of hits that it took from these very trials.
        let fit = Fit {
            ratios: Ratios::default(),
            ..state.finding(0).unwrap().fit.clone().unwrap()
        };
        let slo = &run.sweep().workloads[0].slo;
        let forecast = Forecast::new(slo, &traffic, &fit, Precision::Coarse);
        let loaded = || {
            state
                .trials
                .iter()
                .filter(|trial| trial.plan.load.rate().is_some())
        };
        let measured = 100.0
            * loaded()
                .filter_map(|trial| trial.counts.cache_hits)
                .sum::<f64>()
            / loaded()
                .filter_map(|trial| trial.counts.cache_queries)
                .sum::<f64>();
        // A few dozen conversations arrive well above or below the rate that was asked for, and the hits follow.
        let requests: usize = loaded().map(|trial| trial.completed).sum();
        let hits = |trial: &Trial| {
            trial.completed as f64 * forecast.hit_share(&fit, trial.judgement.arrival_rate)
        };
        let as_arrived = 100.0 * loaded().map(hits).sum::<f64>() / requests as f64;
        let modelled = 100.0 * forecast.hit_share(&fit, 0.8);
        println!(
            "| {} | {requests} | {implied:.1}% | {modelled:.1}% | {as_arrived:.1}% | {measured:.1}% |",
            fit.limits.kv_tokens.unwrap()
        );
        if is_large {
            expect(
                (measured - implied).abs() <= 3.0,
                "a large cache hits as the trace implies",
            );
        } else {
            expect(
                measured < implied - 5.0 && (measured - modelled).abs() <= 5.0,
                "a small cache hits less, as the performance model predicts",
            );
        }
    }
}

/// Sends known traffic, imports the server's metrics, and sends the imported workload to the same server.
fn imported() {
    let scratch = paced::scratch();
    let (_server, url) = vllm::serve_with(paced::PROGRAM, &scratch, &paced::model());
    let search = "--set 'search={rates: [20], max-trial-time: 30s}'";
    scratch.write("sweep.yaml", format!("model: m\nserver: {{url: '{url}'}}\nworkload: {{input-len: {{300-900: 70%, 2100-2600: 30%}}, output-len: 8-30, cache-hit-pct: 40}}"));
    scratch.write("before", harness::page(&url, "/metrics").unwrap());
    let known = sweep(&scratch, "known", search).0.remove(0);
    scratch.write("after", harness::page(&url, "/metrics").unwrap());
    scratch.write(
        "sweep.yaml",
        scratch.run("import before after").exits(0).stdout,
    );
    let again = sweep(
        &scratch,
        "again",
        &format!("{search} --set server.url={url} --set search.seed=1"),
    )
    .0
    .remove(0);
    println!(
        "{}\n| | Known | Imported |\n|---|---|---|",
        scratch.read("sweep.yaml")
    );
    for column in ["mean_input_tokens", "mean_output_tokens", "cache_hit_pct"] {
        let (known, again) = (number(&known, column), number(&again, column));
        println!("| {column} | {known:.1} | {again:.1} |");
        expect(
            (again - known).abs()
                <= if column == "cache_hit_pct" {
                    3.0
                } else {
                    0.05 * known
                },
            column,
        );
    }
}

fn main() {
    support::run_parts(&[
        ("text", text_on_the_cpu),
        ("paced-text", text_paced),
        ("validation", validation),
        ("paced", paced),
        ("shared", shared_starts),
        ("auto", auto),
        ("init", first_run),
        ("agents", agents),
        ("import", imported),
    ]);
}
