//! Time and memory of the binary, against the simulator.
//!
//! `client` also needs `PEER`, the path of vLLM's `vllm-rs`, and `TOKENIZER`, a folder that holds a tokenizer.

#[path = "../tests/suite/support/mod.rs"]
mod harness;
mod support;

use std::io::Write;
use std::time::{Duration, Instant};

use harness::stand_in::StandIn;
use harness::{BINARY, Ended, QUICK, Scratch, number};
use nix::sys::resource::{UsageWho, getrusage};
use support::cases::{CASES, Case};
use support::{expect, median};

struct Cost {
    ended: Ended,
    wall_s: f64,
    /// Of the process and the children that it waited for.
    cpu_s: f64,
    /// Of the process alone.
    peak_mb: f64,
}

fn cost(scratch: &Scratch, program: &str, line: &str) -> Cost {
    let cpu_s = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
        [usage.user_time(), usage.system_time()]
            .iter()
            .map(|time| time.tv_sec() as f64 + time.tv_usec() as f64 / 1e6)
            .sum::<f64>()
    };
    let (before_s, began, mut peak_kb) = (cpu_s(), Instant::now(), 0);
    let mut running = scratch.launch(program, &shlex::split(line).unwrap());
    while running.is_alive() {
        let status =
            procfs::process::Process::new(running.pid()).and_then(|process| process.status());
        peak_kb = status
            .ok()
            .and_then(|status| status.vmhwm)
            .unwrap_or(peak_kb);
        std::thread::sleep(Duration::from_millis(20));
    }
    Cost {
        ended: running.wait().exits(0),
        wall_s: began.elapsed().as_secs_f64(),
        cpu_s: cpu_s() - before_s,
        peak_mb: peak_kb as f64 * 1024.0 / 1e6,
    }
}

fn requests(scratch: &Scratch, run: &str) -> f64 {
    scratch
        .table(&format!("{run}/trials.csv"))
        .iter()
        .map(|trial| number(trial, "completed"))
        .sum()
}

fn slots() {
    let sets = "--set 'sweep={max-num-seqs: [1, 2, 3, 4], max-num-batched-tokens: [64, 128, 256, \
         512]}' --set server.args.sim-start-time=2";
    let [one, four] = ["0", "0, 1, 2, 3"].map(|gpus| {
        cost(
            &Scratch::with(QUICK),
            BINARY,
            &format!("run sweep.yaml {sets} --set 'server.gpus=[{gpus}]'"),
        )
        .wall_s
    });
    println!(
        "16 candidates: {one:.0} s on 1 slot, {four:.0} s on 4: {:.2} times as fast",
        one / four
    );
}

fn memory() {
    for candidates in [2, 8] {
        let scratch = Scratch::with(&format!(
            "model: m\nserver: {{simulate: h100-8b, args: {{sim-speed: 20}}}}\nsweep: \
             {{seed: {:?}}}\nworkload: {{input-len: 16, output-len: 1}}\nsearch: \
             {{concurrency: {:?}}}",
            (0..candidates).collect::<Vec<_>>(),
            (1000..1030).collect::<Vec<_>>()
        ));
        let peak_mb = cost(&scratch, BINARY, "run sweep.yaml --out out").peak_mb;
        println!(
            "{candidates} candidates, {} requests: {peak_mb:.0} MB",
            requests(&scratch, "out")
        );
    }
}

fn report() {
    let case = Case {
        workload: "input-len: 16, output-len: 128",
        slo: "p99-e2el: 3s",
        seqs: "160, 192, 256, 384, 512",
        tokens: "512, 1024, 2048, 4096, 8192",
        ..CASES[0]
    };
    let others = [
        "sweep.kv-cache-dtype=[null, fp8]",
        "sweep.block-size=[16, 64]",
        "sweep.async-scheduling=[true, false]",
    ];
    let (_, dir) = case.run(
        0,
        &[
            &others[..],
            &["search.rates=[60, 80, 100, 120, 130, 140, 180]"],
        ]
        .concat(),
    );
    let (scratch, dir) = (Scratch::new(), dir.path().display().to_string());
    let out = std::env::var("KEEP").unwrap_or("out".to_owned());
    let [plain, what_if] = [
        format!("--out {out}"),
        "--slo p99-e2el=2s --out what-if".to_owned(),
    ]
    .map(|options| cost(&scratch, BINARY, &format!("report {dir} {options}")).wall_s);
    println!(
        "200 candidates, {} requests: {plain:.2} s, and {what_if:.2} s under another budget",
        requests(&scratch, &out)
    );
    let page_mb = scratch.read(format!("{out}/report.html")).len() as f64 / 1e6;
    println!("The page takes {page_mb:.2} MB");
    expect(
        page_mb < 2.0 && plain < 1.0,
        "a page of under 2 MB in under a second",
    );
}

fn trace() {
    let scratch = Scratch::with("model: m\nworkload: {dataset: trace.csv}");
    let mut file =
        std::io::BufWriter::new(std::fs::File::create(scratch.path("trace.csv")).unwrap());
    writeln!(
        file,
        "Timestamp,Model,Request tokens,Response tokens,Log Type"
    )
    .unwrap();
    for row in 0..24_000_000 {
        writeln!(
            file,
            "{row},ChatGPT,{},50,Conversation log entry",
            100 + row % 900
        )
        .unwrap();
    }
    file.flush().unwrap();
    let Cost {
        ended,
        wall_s,
        peak_mb,
        ..
    } = cost(&scratch, BINARY, "plan sweep.yaml");
    let gigabytes = scratch.path("trace.csv").metadata().unwrap().len() as f64 / 1e9;
    println!(
        "{gigabytes:.2} GB: {wall_s:.1} s, {peak_mb:.0} MB; {}",
        ended
            .stdout
            .lines()
            .find(|line| line.contains("dataset"))
            .unwrap()
            .trim()
    );
}

fn client() {
    let (scratch, [peer, tokenizer]) = (
        Scratch::new(),
        ["PEER", "TOKENIZER"]
            .map(|name| std::env::var(name).unwrap_or_else(|_| panic!("set {name}"))),
    );
    let (_server, url) = scratch.simulator("--max-num-seqs 1024 --sim-speed 1.5");
    let common = format!(
        "--backend openai --model {tokenizer} --served-model-name m --dataset-name \
         random --disable-tqdm --random-input-len 64"
    );
    let load = format!(
        "{common} --base-url {url} --random-output-len 256 --num-prompts 2048 \
         --max-concurrency 1024"
    );
    let turn = |program: &str, command: &str| {
        let Cost {
            ended,
            cpu_s,
            peak_mb,
            ..
        } = cost(&scratch, program, &format!("{command} {load}"));
        ended.says("524288");
        (cpu_s, peak_mb)
    };
    let turns: Vec<_> = (0..3)
        .map(|_| [turn(BINARY, "bench"), turn(&peer, "bench serve")])
        .collect();
    let [ours, theirs] = [0, 1].map(|side| {
        (
            median(turns.iter().map(|turn| turn[side].0)),
            median(turns.iter().map(|turn| turn[side].1)),
        )
    });
    println!(
        "1,024 streams: {:.2} s of CPU and {:.0} MB, against vllm-rs's {:.2} s and \
         {:.0} MB: {:.2} and {:.2}",
        ours.0,
        ours.1,
        theirs.0,
        theirs.1,
        ours.0 / theirs.0,
        ours.1 / theirs.1
    );

    let paced = cost(
        &scratch,
        BINARY,
        &format!(
            "bench --json --base-url {url} --random-input-len 16 --random-output-len \
             4 --num-prompts 10000 --request-rate 1000"
        ),
    );
    println!(
        "send lag at 1,000 req/s: p99 {:.2} ms",
        paced.ended.json()["p99_send_lag_ms"].as_f64().unwrap()
    );
    let (stand_in, began) = (StandIn::new(|_| None), Instant::now());
    scratch
        .run(&format!(
            "bench {common} --base-url {} --num-prompts 1000 --max-concurrency 4",
            stand_in.url
        ))
        .exits(0);
    println!(
        "first measured request after {:.2} s",
        (stand_in.generations()[1].at - began).as_secs_f64()
    );
    let (_server, url) = scratch.simulator(
        "--max-num-seqs 10000 --max-num-batched-tokens 65536 --num-gpu-blocks-override 100000",
    );
    let many = cost(
        &scratch,
        BINARY,
        &format!("bench {common} --base-url {url} --random-output-len 64 --num-prompts 10000"),
    );
    println!(
        "10,000 streams: {:.1} µs of CPU a token, {:.0} MB",
        many.cpu_s / 0.64,
        many.peak_mb
    );
}

/// The client's memory with a thousand live conversations of about 30,000 tokens.
fn conversations() {
    let scratch = Scratch::new();
    let (_server, url) = scratch
        .simulator("--sim-speed 200 --num-gpu-blocks-override 4000000 --max-model-len 40000");
    scratch.write("sweep.yaml", format!(
        "model: m\nserver: {{url: '{url}'}}\nslo: {{p90-e2el: 60s}}\nsearch: {{rates: [20], max-trial-time: 40s}}\n\
         workload: {{input-len: 24000, output-len: 300, conversations: {{turns: 30, turn-len: 100, think-time: 55s}}}}"));
    let run = cost(&scratch, BINARY, "run sweep.yaml --out out");
    let row = &scratch.table("out/results.csv")[0];

    let [live, tokens] =
        ["mean_conversations", "mean_input_tokens"].map(|column| number(row, column));
    println!(
        "{live:.0} conversations of {tokens:.0} tokens: {:.0} MB",
        run.peak_mb
    );
    expect(
        live > 950.0 && tokens > 29_000.0 && run.peak_mb < 300.0,
        "a thousand conversations in 300 MB",
    );
}

fn main() {
    support::run_parts(&[
        ("slots", slots),
        ("memory", memory),
        ("report", report),
        ("trace", trace),
        ("client", client),
        ("conversations", conversations),
    ]);
}
