//! `predict` against public runs on real GPUs, in the folder that `SERVETUNE_TEST_DATA` names. It exits 1 if a target is missed.

mod accuracy;
mod data;
mod fit;
#[path = "../support/mod.rs"]
mod support;

use std::time::Instant;

use servetune::conclude::predicted::served;
use servetune::domain::{EngineName, Load, Slo};
use servetune::engine::Knob;
use servetune::model::{Constants, FITTED};
use servetune::rate::Demand;
use support::{expect, median};

use data::{Case, Kind, number};
use fit::{Priors, Slopes};

fn fit(engine: EngineName, priors: Priors, all: Vec<Case>) {
    let cases: Vec<&Case> = all.iter().collect();
    let found = fit::fitted(&priors, &cases, &Slopes::near(&priors, &cases), |_| true);
    let [found, shipped] =
        [&found, Constants::of(engine)].map(|it| serde_json::to_value(it).unwrap());
    for (name, value) in found.as_object().unwrap() {
        let [value, shipped] = [value, &shipped[name]].map(|it| it.as_f64().unwrap());
        println!(
            "    {name}: {:?},",
            format!("{value:.2e}").parse::<f64>().unwrap()
        );
        expect(
            (value / shipped).ln().abs() < 0.03,
            format!("{name} is shipped as {shipped}"),
        );
    }
}

/// Open loops with true medians, of which the fit saw none. Their requests are evenly spaced.
fn open_loops() {
    let show = |name: &str, errors: &[[f64; 2]]| {
        let [tpot, ttft] = [0, 1].map(|it| accuracy::summary(errors.iter().map(|both| both[it])));
        let overloaded = errors.iter().filter(|it| it[0].is_infinite()).count();
        println!(
            "| {name} | {} | {overloaded} | {tpot} | {ttft} |",
            errors.len()
        );
    };
    let errors = |case: &Case, rate: f64, tpot_s: f64, ttft_s: f64| {
        let demand = Demand {
            slo: Slo::default(),
            traffic: case.traffic.clone(),
            fleet: None,
        };
        let it = served(&case.prediction(&FITTED), &demand, Load::Rate(rate));
        it.map_or([f64::INFINITY; 2], |it| {
            [
                (it.median_tpot.unwrap() / tpot_s).ln(),
                (it.median_ttft / ttft_s).ln(),
            ]
        })
    };
    let unused = Kind::Saturated {
        cap: 0,
        itl: 0.0,
        tpot: 0.0,
    };
    println!(
        "| Runs | Count | Wrongly called overloaded | Median TPOT: median error, bias, worst | Median TTFT |\n|---|---|---|---|---|"
    );
    let llama = data::case("Llama-3.1-8B", "H100", &[], unused.clone());
    let mut rows = data::rows("guidellm_llama8b_rate_sweeps.csv");
    rows.retain(|it| it["mode"] == "constant" && number(it, "out_nominal") < 4096.0);
    let one = |row: &data::Row| {
        let drawn = |index, stream, mean| {
            number(row, mean) * (0.5 + servetune::domain::uniform(stream, index))
        };
        let case = Case {
            traffic: data::traffic(4000, |it| {
                (drawn(it, 1, "in_mean"), drawn(it, 2, "out_mean"))
            }),
            ..llama.clone()
        };
        errors(
            &case,
            number(row, "offered_rps"),
            number(row, "tpot_p50_ms") / 1e3,
            number(row, "ttft_p50_ms") / 1e3,
        )
    };
    show(
        "Llama 3.1 8B, probably on an H100",
        &rows.iter().map(one).collect::<Vec<_>>(),
    );

    let flags = [
        (Knob::TensorParallel, 2.into()),
        (Knob::Memory, 0.95.into()),
    ];
    let (llama, rows) = (
        data::case("Llama-3.1-70B-Instruct", "A100", &flags, unused),
        data::rows("requests_2xA100_Llama-3.1-70B.csv"),
    );
    let one = |own: &[data::Row]| {
        let lengths = |index: usize| {
            ["input_tokens", "output_tokens"]
                .map(|it| number(&own[index % own.len()], it))
                .into()
        };
        let each = |of: fn(&data::Row) -> f64| median(own.iter().map(of));
        let tpot_s = each(|it| {
            (number(it, "e2e_s") - number(it, "ttft_s"))
                / (number(it, "output_tokens") - 1.0).max(1.0)
        });
        errors(
            &Case {
                traffic: data::traffic(4000, lengths),
                ..llama.clone()
            },
            number(&own[0], "target_qps"),
            tpot_s,
            each(|it| number(it, "ttft_s")),
        )
    };
    let steady = rows
        .chunk_by(|a, b| a["target_qps"] == b["target_qps"])
        .filter(|own| number(&own[0], "target_qps") < 0.84);
    show(
        "Llama 3.1 70B on two A100s, below queueing",
        &steady.map(one).collect::<Vec<_>>(),
    );
}

/// All known GPUs for one model, through the binary.
fn speed() {
    for (model, workload) in [
        ("Qwen3-32B", "input-len: 500-4000, output-len: 100-600"),
        (
            "gpt-oss-120b",
            "input-len: 2000, output-len: 300, conversations: {turns: 2-8, turn-len: 100}",
        ),
    ] {
        let (dir, config) = (
            tempfile::tempdir().unwrap(),
            data::folder().join("gpu-runs/models").join(model),
        );
        let sweep = format!(
            "model: {}\nsweep: auto\nworkload: {{{workload}}}\nslo: {{p95-ttft: 2s, p95-tpot: 50ms}}\ncapacity: {{target-rate: 20}}",
            config.display()
        );
        std::fs::write(dir.path().join("sweep.yaml"), sweep).unwrap();
        let began = Instant::now();
        let output = std::process::Command::new(env!("CARGO_BIN_EXE_servetune"))
            .args(["predict", "sweep.yaml"])
            .current_dir(&dir)
            .output()
            .unwrap();
        println!(
            "{model}, {workload}: {:.1} s",
            began.elapsed().as_secs_f64()
        );
        expect(
            output.status.success() && began.elapsed().as_secs() < 10,
            format!("{model} within ten seconds"),
        );
    }
}

fn main() {
    support::run_parts(&[
        ("fit", || {
            fit(EngineName::Vllm, Priors::before_any_data(), data::all())
        }),
        ("fit-sglang", || {
            fit(
                EngineName::Sglang,
                Priors::for_another_engine(&FITTED),
                data::sglang(),
            )
        }),
        ("sglang", accuracy::sglang),
        ("accuracy", accuracy::accuracy),
        ("open-loops", open_loops),
        ("speed", speed),
    ]);
}
