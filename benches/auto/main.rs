//! `sweep: auto` against the best of all candidates, random search and Optuna's TPE, on the virtual clock. All figures
//! are simulated.
//!
//! `SEEDS` (10), `FIRST_SEED` (0) and `CASE` (a deployment's index) change the run, and `VERBOSE=1` prints every sweep.
//! `SERVETUNE_TEST_OPTUNA` names a Python that has Optuna. Seeds below 7,000 are for development.

mod rivals;
#[path = "../support/mod.rs"]
mod support;
mod truth;

use servetune::report::Report;
use support::cases::{server_s, winner};
use support::deployments::{DEPLOYMENTS, Deployment, Drawn};
use support::{expect, in_parallel, is_chosen, median, percent, setting};
use truth::Truth;

const GOAL: f64 = 0.95;
const MOST_STARTS: usize = 10;

/// Rates are true ones, as shares of the best.
struct Outcome {
    share: f64,
    baseline: f64,
    /// Whether it carries its `recommended_rate`, if it has one.
    is_safe: Option<bool>,
    starts: usize,
    server_s: f64,
}

/// By deployment.
fn for_each_draw<T: Send>(work: impl Fn(&Drawn, u64) -> T + Sync) -> Vec<Vec<T>> {
    let (all, seeds): (Vec<&Deployment>, usize) = (chosen().collect(), setting("SEEDS", 10));
    let mut done = in_parallel(all.len() * seeds, |place| {
        let seed = (setting("FIRST_SEED", 0) + place % seeds) as u64;
        work(&all[place / seeds].draw(seed).with_errors(), seed)
    })
    .into_iter();
    all.iter()
        .map(|_| done.by_ref().take(seeds).collect())
        .collect()
}

fn chosen() -> impl Iterator<Item = &'static Deployment> {
    DEPLOYMENTS
        .iter()
        .enumerate()
        .filter(|(index, _)| is_chosen(*index))
        .map(|(_, deployment)| deployment)
}

fn outcome(drawn: &Drawn, seed: u64) -> Outcome {
    let (truth, (run, _dir)) = (Truth::of(drawn), drawn.run(&[]));
    let (best, won) = (truth.best(), winner(&run).map(|(index, _)| index));
    let share = |index: usize| {
        truth.rate(
            &run.sweep().candidates[index],
            (0.002 * best, 1.3 * best),
            0.005,
        ) / best
    };
    if setting("VERBOSE", 0) > 0 {
        let summary = Report::of(&run);
        let mut lines = vec![format!(
            "\n{}, seed {seed}: the best is {best:.3}, {} starts",
            drawn.deployment.name,
            run.starts()
        )];
        for (index, state) in run
            .states
            .iter()
            .enumerate()
            .filter(|(_, state)| state.starts > 0)
        {
            let row = summary.rankings[0]
                .row(&run.sweep().candidates[index].id)
                .unwrap();
            let stated = row.rate_per_gpu().unwrap_or(0.0) / best;
            lines.push(format!(
                "  {} starts, stated {stated:.3}, true {:.3}, {:?} {:?} {}",
                state.launches(),
                share(index),
                row.status,
                row.rank,
                row.candidate.id
            ));
        }
        eprintln!("{}", lines.join("\n"));
    }
    Outcome {
        share: won.map_or(0.0, share),
        baseline: share(0),
        is_safe: won.and_then(|index| {
            let candidate = &run.sweep().candidates[index];
            Some(truth.carries_for_long(
                candidate,
                run.states[index].confirmed(0)? / f64::from(candidate.gpus()),
            ))
        }),
        starts: run.starts(),
        server_s: server_s(&run),
    }
}

fn print_row(name: &str, candidates: &str, outcomes: &[Outcome]) {
    let each = |figure: fn(&Outcome) -> f64| outcomes.iter().map(figure);
    println!(
        "| {name} | {candidates} | {:.0}% | {:.0}% | {:.0}% | {:.0}% | {:.0}% | {:.0}, {} | {:.0} min |",
        100.0 * median(each(|it| it.baseline)),
        100.0 * median(each(|it| it.share)),
        100.0 * each(|it| it.share).fold(f64::MAX, f64::min),
        percent(outcomes.iter().map(|it| it.share >= GOAL)),
        percent(outcomes.iter().map(|it| it.is_safe == Some(true))),
        median(each(|it| it.starts as f64)),
        each(|it| it.starts as f64).fold(0.0, f64::max),
        median(each(|it| it.server_s)) / 60.0,
    );
}

fn auto() {
    println!(
        "| Deployment | Candidates | Baseline | Median | Worst | Runs at 95% | Safe | Starts: median, most | Server time |\n{}|",
        "|---".repeat(9)
    );
    let mut all = Vec::new();
    for (deployment, outcomes) in chosen().zip(for_each_draw(outcome)) {
        let count = Truth::of(&deployment.draw(0)).count();
        print_row(deployment.name, &count.to_string(), &outcomes);
        expect(
            count > 2000,
            format!("{}: over 2,000 candidates", deployment.name),
        );
        all.extend(outcomes);
    }
    print_row("All", "", &all);
    expect(
        percent(all.iter().map(|it| it.share >= GOAL)) >= 90.0,
        "95% of the best in 90% of runs",
    );
    expect(
        all.iter().all(|it| it.share >= 0.85),
        "85% of the best in all runs",
    );
    expect(
        median(all.iter().map(|it| it.starts as f64)) <= 6.0,
        "a median of 6 starts",
    );
    expect(
        all.iter().all(|it| it.starts <= MOST_STARTS),
        "at most 10 starts",
    );
    expect(
        all.iter().all(|it| it.share >= it.baseline),
        "never below the baseline",
    );
    expect(
        all.iter().all(|it| it.is_safe.is_some()),
        "a confirmed winner",
    );
}

fn rivals() {
    let Ok(python) = std::env::var("SERVETUNE_TEST_OPTUNA") else {
        return expect(
            false,
            "rivals: not run, as SERVETUNE_TEST_OPTUNA names no Python",
        );
    };
    let compete = |drawn: &Drawn, seed: u64| {
        let truth = Truth::of(drawn);
        let best = truth.best();
        [
            rivals::random(&truth, best, seed),
            rivals::tpe(&truth, best, seed, &python),
        ]
    };
    let all = for_each_draw(compete).concat();
    println!(
        "| Search | Starts | Median | Worst | Runs at 95% |\n{}|",
        "|---".repeat(5)
    );
    for (rival, name) in ["Random", "TPE"].into_iter().enumerate() {
        for (budget, starts) in rivals::STARTS.into_iter().enumerate() {
            let shares = || all.iter().map(|shares| shares[rival][budget]);
            println!(
                "| {name} | {starts} | {:.0}% | {:.0}% | {:.0}% |",
                100.0 * median(shares()),
                100.0 * shares().fold(f64::MAX, f64::min),
                percent(shares().map(|share| share >= GOAL))
            );
        }
    }
}

fn main() {
    support::run_parts(&[("auto", auto), ("rivals", rivals)]);
}
