//! The nightly gate, what-if budgets and many slots, on the virtual clock. All figures are simulated.

mod support;

use std::sync::OnceLock;

use servetune::estimate::Outcome;
use servetune::report::{Summary, compare, what_if};
use servetune::store::{Folder, Run};
use support::cases::{CASES, Case, chosen_cases, winner};
use support::gpu::Model;
use support::{expect, in_parallel, median, percent, setting};

/// The same machine, slowed until its true capacity is 15% lower.
fn degraded(case: Case) -> Case {
    let sweep = case.sweep(&[]);
    let slowed = |slowdown| Case {
        model: Model {
            slowdown,
            ..case.model
        },
        ..case
    };
    let capacity = |slowdown| {
        slowed(slowdown).true_capacity(&sweep.candidates[0], &sweep.workloads[0].slo, 100_000)
    };
    let full = capacity(1.0).ln();
    let step = |slowdown: f64| slowdown.powf(0.85f64.ln() / (capacity(slowdown).ln() - full));
    slowed(step(step(1.08)))
}

fn gate() {
    // Each night's machine is itself a little faster or slower.
    let nightly = |index: usize, seqs, tokens| Case {
        model: Model {
            start_noise: 0.01,
            ..CASES[index].model
        },
        seqs,
        tokens,
        ..CASES[index]
    };
    let cases = [
        nightly(0, "256", "512"),
        nightly(2, "256", "512"),
        nightly(4, "64", "4096"),
        nightly(8, "128", "256"),
    ];
    let worse = in_parallel(cases.len(), |index| degraded(cases[index]));
    let alarms = in_parallel(setting("PAIRS", 200), |pair| {
        let (index, seed) = (pair % cases.len(), 3 * pair as u64);
        let (old, dir) = cases[index].run(seed, &[]);
        let alarm = |case: &Case, seed| {
            compare(
                &Summary::of(&old),
                &Summary::of(&case.run_against(seed, dir.path()).0),
                0.05,
            )
            .unwrap()
            .outcome
        };
        (
            alarm(&cases[index], seed + 1),
            alarm(&worse[index], seed + 2),
        )
    });
    println!(
        "| {} pairs | Regression | Inconclusive | No regression |\n|---|---|---|---|",
        alarms.len()
    );
    let row = |name: &str, side: fn(&(Outcome, Outcome)) -> Outcome| {
        let shares = [
            Outcome::Regression,
            Outcome::Inconclusive,
            Outcome::NoRegression,
        ]
        .map(|outcome| percent(alarms.iter().map(|pair| side(pair) == outcome)));
        println!(
            "| {name} | {:.1}% | {:.1}% | {:.1}% |",
            shares[0], shares[1], shares[2]
        );
        shares
    };
    expect(
        row("The same machine", |pair| pair.0)[0] <= 5.0,
        "gate: false alarms",
    );
    expect(
        row("15% less capacity", |pair| pair.1)[0] >= 95.0,
        "gate: drops caught",
    );
}

/// How far apart two rates are, in percent. Two runs that both find no rate agree.
fn gap(rate: f64, reference: f64) -> f64 {
    if rate == reference {
        0.0
    } else {
        100.0 * (rate / reference - 1.0).abs()
    }
}

fn tighter_budget() {
    println!(
        "| Workload | Fresh run, req/s | What-if against it: median, worst | What-if \
         against the truth | Fresh run against the truth | What-if's interval holds | \
         Fresh run's interval holds |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (_, case) in chosen_cases() {
        let mut sweep = case.sweep(&[]);
        let mut slo = sweep.workloads.remove(0).slo;
        slo.limits.iter_mut().for_each(|limit| limit.max_ms *= 0.7);
        let sets: Vec<String> = slo
            .limits
            .iter()
            .map(|limit| format!("slo.{}={}", limit.key(), limit.max_ms))
            .collect();
        let truths: Vec<OnceLock<f64>> = sweep.candidates.iter().map(|_| OnceLock::new()).collect();
        // The winner's rate, its true capacity, and whether its interval holds that.
        let judged = |run: &Run| {
            winner(run).map_or((0.0, 0.0, true), |(index, estimate)| {
                let truth = *truths[index]
                    .get_or_init(|| case.true_capacity(&sweep.candidates[index], &slo, 100_000));
                let interval = estimate.low.unwrap_or(0.0)..=estimate.high.unwrap_or(f64::INFINITY);
                (estimate.rate, truth, interval.contains(&truth))
            })
        };
        let pairs = in_parallel(setting("SEEDS", 4), |seed| {
            let (run, dir) = case.run(seed as u64, &[]);
            let derived = what_if(
                &run,
                vec![slo.clone()],
                Folder::at(dir.path().join("what-if")),
            )
            .unwrap();
            let fresh = case
                .run(
                    100 + seed as u64,
                    &sets.iter().map(String::as_str).collect::<Vec<_>>(),
                )
                .0;
            (judged(&derived), judged(&fresh))
        });
        let apart = || pairs.iter().map(|(derived, fresh)| gap(derived.0, fresh.0));
        println!(
            "| {} | {:.3} | {:.1}%, {:.1}% | {:.1}% | {:.1}% | {:.0}% | {:.0}% |",
            case.name,
            median(pairs.iter().map(|(_, fresh)| fresh.0)),
            median(apart()),
            apart().fold(0.0, f64::max),
            median(pairs.iter().map(|(derived, _)| gap(derived.0, derived.1))),
            median(pairs.iter().map(|(_, fresh)| gap(fresh.0, fresh.1))),
            percent(pairs.iter().map(|(derived, _)| derived.2)),
            percent(pairs.iter().map(|(_, fresh)| fresh.2)),
        );
    }
}

fn slots() {
    let list = |values: Vec<u32>| {
        &*values
            .iter()
            .map(u32::to_string)
            .collect::<Vec<_>>()
            .join(", ")
            .leak()
    };
    let wide = Case {
        seqs: list((1..=25).map(|step| 10 * step).collect()),
        tokens: list((1..=20).map(|step| 256 * step).collect()),
        ..CASES[2]
    };
    let settings: Vec<(&str, usize)> = ["grid", "guided"]
        .into_iter()
        .flat_map(|strategy| [1, 8, 64].map(|slots| (strategy, slots)))
        .collect();
    println!("| Strategy | Slots | Wall time | Started | Winner, req/s |\n|---|---|---|---|---|");
    let rows = in_parallel(settings.len(), |index| {
        let (strategy, slots) = settings[index];
        let (run, _dir) = wide.run(
            0,
            &[
                &format!("search.strategy={strategy}"),
                &format!("server.gpus={:?}", (0..slots).collect::<Vec<_>>()),
            ],
        );
        let started = run.states.iter().filter(|state| state.starts > 0).count();
        format!(
            "| {strategy} | {slots} | {:.0} min | {started} | {:.1} |",
            run.wall_s / 60.0,
            winner(&run).unwrap().1.rate
        )
    });
    println!("{}", rows.join("\n"));
}

fn main() {
    support::run_parts(&[
        ("gate", gate),
        ("what-if", tighter_budget),
        ("slots", slots),
    ]);
}
