//! The search against the truth and against `auto_tune.sh`, on the virtual clock. All figures are simulated.
//!
//! `SEEDS` (40), `FIRST_SEED` (0) and `CASE` (an index; 9 for the extras alone) change the run; `VERBOSE=1` prints every sweep.

mod script;
#[path = "../support/mod.rs"]
mod support;

use std::time::Instant;

use servetune::domain::{Basis, mix};
use servetune::stats::sample::mean;
use support::cases::{CASES, Case, TIMED, chosen_cases, server_s, winner};
use support::{in_parallel, median, percent, setting};

const TRUTH_REQUESTS: usize = 200_000;

struct Score {
    /// Of the winner's rate, against that candidate's true capacity.
    error: f64,
    covered: bool,
    half_width: f64,
    /// The winner's true capacity over the best one's.
    share_of_best: f64,
    safe: bool,
    recommended_share: f64,
    calibrated: bool,
    server_s: f64,
    starts: f64,
    computing_s: f64,
}

/// Kept in the build folder, because the truth takes longer than the search.
fn truth(case: &Case, sets: &[&str]) -> Vec<f64> {
    let sweep = case.sweep(sets);
    let sources = [
        include_str!("../support/gpu.rs"),
        include_str!("../support/cases.rs"),
        include_str!("../../src/twin/scheduler.rs"),
        case.name,
        &sets.concat(),
    ];
    let key = sources
        .iter()
        .flat_map(|text| text.bytes())
        .filter(u8::is_ascii_alphanumeric)
        .fold(0, |hash, byte| mix(hash, byte.into()));
    let path = format!("{}/truth-{key:016x}.json", env!("CARGO_TARGET_TMPDIR"));
    std::fs::read(&path)
        .ok()
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .unwrap_or_else(|| {
            let rates = in_parallel(sweep.candidates.len(), |index| {
                case.true_capacity(
                    &sweep.candidates[index],
                    &sweep.workloads[0].slo,
                    TRUTH_REQUESTS,
                )
            });
            std::fs::write(&path, serde_json::to_vec(&rates).unwrap()).unwrap();
            rates
        })
}

fn score(case: &Case, truth: &[f64], seed: u64, sets: &[&str]) -> Score {
    let began = Instant::now();
    let (run, _dir) = case.run(seed, sets);
    // This includes running the simulated GPU, so it overstates our own share.
    let computing_s = began.elapsed().as_secs_f64();
    let (index, estimate) = winner(&run).expect("every case has a winner");
    let (low, high, actual) = (
        estimate.low.unwrap_or(0.0),
        estimate.high.unwrap_or(f64::INFINITY),
        truth[index],
    );
    let recommended = run.states[index]
        .confirmed(0)
        .expect("the winner is confirmed");
    if setting("VERBOSE", 0) > 0 {
        let mut text = format!("seed {seed}, won by {}\n", run.sweep().candidates[index].id);
        for ((candidate, state), actual) in run
            .sweep()
            .candidates
            .iter()
            .zip(&run.states)
            .zip(truth)
            .filter(|((_, state), _)| state.starts > 0)
        {
            let trials = state.trials.iter().map(|t| {
                format!(
                    "{:.3}:{}:{:.2}",
                    t.judgement.arrival_rate,
                    t.judgement.judged,
                    t.judgement.budget_share.unwrap_or(0.0)
                )
            });
            let finding = state.finding(0).unwrap();
            let found = finding.estimate.as_ref().map(|e| {
                format!(
                    "{:+.1}% ±{:.1}% {}",
                    100.0 * (e.rate / actual - 1.0),
                    164.5 * e.own_error,
                    e.basis.name()
                )
            });
            let (id, status, trials) = (
                &candidate.id,
                finding.status.name(),
                trials.skip(1).collect::<Vec<_>>().join(" "),
            );
            text += &format!(
                "  {id:22} {actual:7.3} {status:6} {} {:.0} s | {trials} | {}\n",
                found.unwrap_or_default(),
                state.server_s,
                finding.notes.last().unwrap()
            );
        }
        eprint!("{text}");
    }
    Score {
        error: estimate.rate / actual - 1.0,
        covered: (low..=high).contains(&actual),
        half_width: (high - low) / (2.0 * estimate.rate),
        share_of_best: actual / truth.iter().copied().fold(0.0, f64::max),
        safe: recommended <= actual,
        recommended_share: recommended / actual,
        calibrated: estimate.basis == Basis::Calibrated,
        server_s: server_s(&run),
        starts: run.states.iter().filter(|state| state.starts > 0).count() as f64,
        computing_s,
    }
}

fn row(name: &str, scores: &[Score], time: &str) {
    let (share, middle) = (
        |test: fn(&Score) -> bool| percent(scores.iter().map(test)),
        |value: fn(&Score) -> f64| median(scores.iter().map(value)),
    );
    println!(
        "| {name} | {:.1}% | {:.0}% | {:.0}% | ±{:.1}% | {:.0}% | {:.0}% | {:.2} | \
         {:.0}% | {time} |",
        middle(|s| 100.0 * s.error.abs()),
        share(|s| s.error.abs() <= 0.05),
        share(|s| s.covered),
        middle(|s| 100.0 * s.half_width),
        share(|s| s.share_of_best >= 0.97),
        share(|s| s.safe),
        middle(|s| s.recommended_share),
        share(|s| s.calibrated),
    );
}

fn header(title: &str) {
    println!(
        "\n{title}\n\n| Workload | Median error | Within 5% | Interval holds | Width \
         | 97% of best | Safe | Recommended / truth | Twin kept | Server time |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|");
}

fn main() {
    if !support::is_benchmarking() {
        return;
    }
    let (seeds, first_seed) = (setting("SEEDS", 40), setting("FIRST_SEED", 0) as u64);
    let cases = chosen_cases();
    let truths: Vec<Vec<f64>> = cases.iter().map(|(_, case)| truth(case, &[])).collect();

    println!(
        "| Workload | True best | Script: median error | Script: no answer | Script: \
         97% of best | Script: server time |\n|---|---|---|---|---|---|"
    );
    let mut script_s = Vec::new();
    for ((index, case), truth) in cases.iter().zip(&truths) {
        let (place, best) = truth
            .iter()
            .copied()
            .enumerate()
            .rev()
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .unwrap();
        print!(
            "| {} | {best:.3} req/s, {} |",
            case.name,
            case.sweep(&[]).candidates[place].id
        );
        if *index >= TIMED {
            println!(" | | | |");
            continue;
        }
        let outcomes = in_parallel(seeds, |seed| script::run(case, first_seed + seed as u64));
        let winners = || outcomes.iter().filter_map(|outcome| outcome.winner);
        script_s.push(mean(outcomes.iter().map(|outcome| outcome.server_s)).unwrap());
        println!(
            " {:+.0}% | {:.0}% | {:.0}% | {:.0} min |",
            median(winners().map(|(index, rate)| 100.0 * (rate / truth[index] - 1.0))),
            percent(outcomes.iter().map(|outcome| outcome.winner.is_none())),
            percent(outcomes.iter().map(|outcome| {
                outcome
                    .winner
                    .is_some_and(|(index, _)| truth[index] >= 0.97 * best)
            })),
            script_s[script_s.len() - 1] / 60.0
        );
    }

    for strategy in ["guided", "grid"].into_iter().filter(|_| !cases.is_empty()) {
        header(&format!("strategy: {strategy}"));
        let (mut all, mut ratios) = (Vec::new(), Vec::new());
        for (place, ((_, case), truth)) in cases.iter().zip(&truths).enumerate() {
            let scores = in_parallel(seeds, |seed| {
                score(
                    case,
                    truth,
                    first_seed + seed as u64,
                    &[&format!("search.strategy={strategy}")],
                )
            });
            let seconds = mean(scores.iter().map(|score| score.server_s)).unwrap();
            let ratio = script_s.get(place).map(|script| seconds / script);
            ratios.extend(ratio);
            row(
                case.name,
                &scores,
                &format!(
                    "{:.0} min{}",
                    seconds / 60.0,
                    ratio.map_or(String::new(), |ratio| format!(" ({ratio:.2})"))
                ),
            );
            all.extend(scores);
        }
        row(
            "**All**",
            &all,
            &format!(
                "({:.3})",
                mean(ratios.iter().map(|ratio| ratio.ln()))
                    .unwrap_or(f64::NAN)
                    .exp()
            ),
        );
        println!(
            "\nOwn computing, at most: {:.2}% of server time",
            all.iter()
                .map(|score| 100.0 * score.computing_s / score.server_s)
                .fold(0.0, f64::max)
        );
    }

    if cases.len() != 1 && setting("EXTRAS", 1) > 0 {
        header("Without a twin (a server that hides its limits), and on a large space");
        for index in [0, 2, 3, 4] {
            let hidden = Case {
                model: support::gpu::Model {
                    transparent: false,
                    ..CASES[index].model
                },
                ..CASES[index]
            };
            let truth = truth(&CASES[index], &[]);
            let scores = in_parallel(seeds, |seed| {
                score(&hidden, &truth, first_seed + seed as u64, &[])
            });
            row(
                &format!("{}, measured", hidden.name),
                &scores,
                &format!(
                    "{:.0} min",
                    median(scores.iter().map(|score| score.server_s)) / 60.0
                ),
            );
        }
        let wide = Case {
            name: "8B 512/256, 110 candidates",
            seqs: "16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256",
            tokens: "256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192",
            ..CASES[2]
        };
        let truth = truth(&wide, &[]);
        let scores = in_parallel(seeds, |seed| {
            score(
                &wide,
                &truth,
                first_seed + seed as u64,
                &["search.strategy=guided"],
            )
        });
        let most = scores.iter().map(|score| score.starts).fold(0.0, f64::max);
        row(
            wide.name,
            &scores,
            &format!(
                "{} started, at most {most}",
                median(scores.iter().map(|score| score.starts))
            ),
        );
    }
}
