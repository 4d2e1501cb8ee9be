//! The search against the truth and against `auto_tune.sh`, on the virtual clock. All figures are simulated.
//!
//! `SEEDS` (40), `FIRST_SEED` (0) and `CASE` (the index of a family or workload) change the run, and `VERBOSE=1` prints
//! every sweep. Seeds below 7,000 are for development. It exits 1 if a target is missed.

mod families;
mod score;
mod script;
#[path = "../support/mod.rs"]
mod support;
mod truth;

use families::FAMILIES;
use score::{Score, Tally};
use servetune::domain::EngineName;
use servetune::stats::sample::mean;
use support::cases::{CASES, Case, TIMED, chosen_cases};
use support::{expect, in_parallel, is_chosen, median, percent, setting};

/// What `guided` may not exceed on the nine workloads.
const MOST_ERROR: f64 = 0.0115;
const MOST_STARTS: f64 = 3.0;
/// Of the script's server time, with each workload's own time for a start and with `COLD_START_S`.
const MOST_TIME: (f64, f64) = (1.0 / 7.0, 1.0 / 8.0);
const COLD_START_S: f64 = 150.0;

fn for_each_seed<T: Send>(work: impl Fn(u64) -> T + Sync) -> Vec<T> {
    in_parallel(setting("SEEDS", 40), |place| {
        work((setting("FIRST_SEED", 0) + place) as u64)
    })
}

fn families(engine: EngineName) {
    Tally::print_header();
    for (_, (family, name)) in FAMILIES
        .into_iter()
        .enumerate()
        .filter(|(index, _)| is_chosen(*index))
    {
        expect(
            family.can_run(),
            format!("{name}: not run, as SERVETUNE_TEST_DATA names no folder"),
        );
        if family.can_run() {
            let scores =
                for_each_seed(|seed| Score::of(&family.draw(engine, seed), seed, "guided"));
            let (tally, minutes) = (
                Tally::of(&scores),
                median(scores.iter().map(|score| score.server_s)) / 60.0,
            );
            tally.print(name, &format!("{minutes:.0} min"));
            let misses = tally.misses(family.allowed_error());
            expect(misses.is_empty(), format!("{name}: {}", misses.join(", ")));
        }
    }
}

fn script() {
    println!(
        "| Workload | Median error | No answer | 97% of best | Server time |\n|---|---|---|---|---|"
    );
    for (_, case) in chosen_cases()
        .into_iter()
        .filter(|(index, _)| *index < TIMED)
    {
        let outcomes = for_each_seed(|seed| script::run(case, seed));
        let winners = || outcomes.iter().map(|outcome| outcome.winner);
        println!(
            "| {} | {:+.0}% | {:.0}% | {:.0}% | {:.0} min |",
            case.name,
            median(winners().flatten().map(|(index, rate)| 100.0 * (rate / truth::capacity(case, index) - 1.0))),
            percent(winners().map(|winner| winner.is_none())),
            percent(winners().map(|winner| winner.is_some_and(|(index, _)| truth::is_near_best(case, index)))),
            mean(outcomes.iter().map(|outcome| outcome.server_s)).unwrap() / 60.0
        );
    }
}

/// Returns the median error, the median number of starts, and the geometric mean of the server time over the script's.
fn workloads(strategy: &str, start_s: Option<f64>) -> (f64, f64, f64) {
    Tally::print_header();
    let (mut all, mut log_ratios) = (Vec::new(), Vec::new());
    for (index, case) in chosen_cases() {
        let mut timed = *case;
        timed.model.start_s = start_s.unwrap_or(case.model.start_s);
        let scores = for_each_seed(|seed| Score::of(&timed, seed, strategy));
        let seconds = mean(scores.iter().map(|score| score.server_s)).unwrap();
        if index < TIMED {
            let script_s = mean(for_each_seed(|seed| script::run(&timed, seed).server_s)).unwrap();
            log_ratios.push((seconds / script_s).ln());
        }
        Tally::of(&scores).print(case.name, &format!("{:.1} min", seconds / 60.0));
        all.extend(scores);
    }
    let (tally, time) = (Tally::of(&all), mean(log_ratios).map_or(0.0, f64::exp));
    tally.print("**All**", &format!("{time:.3} of the script's"));
    let computing = all
        .iter()
        .map(|score| 100.0 * score.computing_s / score.server_s);
    println!(
        "\nOwn computing, at most: {:.2}% of server time",
        computing.fold(0.0, f64::max)
    );
    (tally.median_error, tally.starts, time)
}

fn guided() {
    let (error, starts, time) = workloads("guided", None);
    expect(error <= MOST_ERROR, "guided: median error");
    expect(starts <= MOST_STARTS, "guided: starts");
    expect(time <= MOST_TIME.0, "guided: server time");
}

fn cold_starts() {
    let (.., time) = workloads("guided", Some(COLD_START_S));
    expect(time <= MOST_TIME.1, "cold: server time");
}

fn large_space() {
    let wide = Case {
        name: "8B 512/256, 110 candidates",
        seqs: "16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256",
        tokens: "256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192",
        ..CASES[2]
    };
    let scores = for_each_seed(|seed| Score::of(&wide, seed, "guided"));
    Tally::print_header();
    let minutes = median(scores.iter().map(|score| score.server_s)) / 60.0;
    Tally::of(&scores).print(wide.name, &format!("{minutes:.0} min"));
}

fn main() {
    support::run_parts(&[
        ("families", || families(EngineName::Vllm)),
        ("sglang", || families(EngineName::Sglang)),
        ("guided", guided),
        ("cold", cold_starts),
        ("grid", || {
            workloads("grid", None);
        }),
        ("script", script),
        ("large", large_space),
    ]);
}
