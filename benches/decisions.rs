//! The nightly gate, its causes, other budgets, the time left and many slots, on the virtual clock. All figures are simulated.

mod support;

use std::sync::OnceLock;

use servetune::conclude::gate::compare;
use servetune::conclude::what_if;
use servetune::domain::{text, uniform};
use servetune::estimate::Outcome;
use servetune::policy::time_left::seconds_left;
use servetune::report::Report;
use servetune::store::{Folder, Run};
use support::cases::{BOUND_BY, CASES, Case, chosen_cases, server_s, winner};
use support::deployments::DEPLOYMENTS;
use support::gpu::Model;
use support::{expect, in_parallel, is_chosen, median, percent, setting};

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
    println!(
        "| Workload | Rates | Unchanged: regression | Inconclusive | 15% less capacity: regression | Inconclusive |\n|---|---|---|---|---|---|"
    );
    for (index, (case, worse)) in cases
        .into_iter()
        .zip(worse)
        .enumerate()
        .filter(|it| is_chosen(it.0))
    {
        let sweep = case.sweep(&[]);
        let capacity = case.true_capacity(&sweep.candidates[0], &sweep.workloads[0].slo, 20_000);
        for rates in ["auto", "listed"] {
            let pairs = in_parallel(setting("SEEDS", 40), |place| {
                // The highest listed rate is from 0.3 to 1.5 times the capacity.
                let highest = capacity * (0.3 + 1.2 * uniform(seed(place), 0));
                let listed = [1.0 / 9.0, 1.0 / 3.0, 2.0 / 3.0, 1.0]
                    .map(|share| text::significant(share * highest, 2));
                let set = format!(
                    "search.rates={}",
                    if rates == "auto" {
                        rates.to_owned()
                    } else {
                        format!("{listed:?}")
                    }
                );
                let (old, dir) = case.run(seed(place), &[&set]);
                [(case, 1), (worse, 2)].map(|(case, night)| {
                    let (new, _records) =
                        case.run_against(seed(place) + night, &[&set], dir.path());
                    let comparison = compare(&Report::of(&old), &Report::of(&new), 0.05).unwrap();
                    if setting("VERBOSE", 0) > 0 {
                        eprintln!(
                            "{index} {rates} {night} {:.2}: {}",
                            highest / capacity,
                            comparison.verdicts[0]
                        );
                    }
                    comparison.outcome
                })
            });
            let share = |night: usize, outcome: Outcome| {
                percent(pairs.iter().map(|pair| pair[night] == outcome))
            };
            let [alarms, caught] = [0, 1].map(|night| share(night, Outcome::Regression));
            let [unsure, missed] = [0, 1].map(|night| share(night, Outcome::Inconclusive));
            println!(
                "| {} | {rates} | {alarms:.1}% | {unsure:.1}% | {caught:.1}% | {missed:.1}% |",
                case.name
            );
            expect(
                alarms <= 5.0 && caught >= 95.0,
                format!("gate: {}, {rates} rates", case.name),
            );
        }
    }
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

fn seed(place: usize) -> u64 {
    10 * (setting("FIRST_SEED", 0) + place) as u64
}

fn causes() {
    println!(
        "| 15% lost in | Named first | Another named too | Its interval holds | Unchanged nights with a regression or a cause |\n|---|---|---|---|---|"
    );
    let everywhere = [("prefill_and_decode", 0), ("prefill_and_decode", 2)];
    for (_, (part, index)) in BOUND_BY
        .into_iter()
        .chain(everywhere)
        .enumerate()
        .filter(|it| is_chosen(it.0))
    {
        let case = Case {
            model: Model {
                start_noise: 0.01,
                ..CASES[index].model
            },
            seqs: "128",
            tokens: ["512", "2048"][index.min(1)],
            ..CASES[index]
        };
        let nights = in_parallel(setting("SEEDS", 40), |place| {
            let (old, dir) = case.run(seed(place), &[]);
            [(case, 1), (case.weakened(part), 2)].map(|(case, night)| {
                let (new, _records) = case.run_against(seed(place) + night, &[], dir.path());
                let comparison = compare(&Report::of(&old), &Report::of(&new), 0.05).unwrap();
                if setting("VERBOSE", 0) > 0 {
                    eprintln!(
                        "{part} {night}: {} {:?}",
                        comparison.verdicts[0],
                        comparison.reasons()
                    );
                }
                (comparison.outcome, comparison.causes)
            })
        });
        let slowed = || nights.iter().map(|[_, (_, causes)]| causes);
        let named =
            percent(slowed().map(|causes| causes.first().is_some_and(|it| it.part == part)));
        let others = percent(slowed().map(|causes| causes.iter().any(|it| it.part != part)));
        // A smaller cache is counted, and has no interval.
        let timed = slowed().flatten().filter(|cause| part.contains(cause.part));
        let held = percent(timed.map(|it| {
            it.part == "kv_cache" || (it.change_pct_low..=it.change_pct_high).contains(&15.0)
        }));
        let alarms =
            percent(nights.iter().map(|[(outcome, causes), _]| {
                *outcome == Outcome::Regression || !causes.is_empty()
            }));
        println!(
            "| {part}, {} | {named:.0}% | {others:.0}% | {held:.0}% | {alarms:.0}% |",
            case.name
        );
        expect(
            named >= 90.0 && held >= 85.0 && alarms <= 5.0,
            format!("causes: {part}, {}", case.name),
        );
    }
}

/// A budget of 0.8 times the case's.
fn extend() {
    println!(
        "| Strategy | Server time against a fresh sweep's: median, worst | Confirmed | Rates apart: median, worst | Intervals overlap |\n|---|---|---|---|---|"
    );
    for strategy in ["grid", "guided"] {
        let cases = chosen_cases();
        let pairs = in_parallel(cases.len() * setting("SEEDS", 2), |place| {
            let (case, searched) = (
                cases[place % cases.len()].1,
                format!("search.strategy={strategy}"),
            );
            let limits = case.sweep(&[]).workloads.remove(0).slo.limits;
            let tighter: Vec<String> = limits
                .iter()
                .map(|limit| format!("slo.{}={}ms", limit.key(), 0.8 * limit.max_ms))
                .collect();
            let sets: Vec<&str> = tighter
                .iter()
                .chain([&searched])
                .map(String::as_str)
                .collect();
            let (_, dir) = case.run(seed(place), &[&searched]);
            let (extended, fresh) = (
                case.run_extending(seed(place) + 1, &sets, dir.path()).0,
                case.run(seed(place) + 2, &sets).0,
            );
            if setting("VERBOSE", 0) > 0 {
                eprintln!(
                    "{strategy} {}: {:.0} s in {} starts against {:.0} s",
                    case.name,
                    server_s(&extended),
                    extended.starts(),
                    server_s(&fresh)
                );
            }
            let whole = winner(&fresh)?.1;
            let own = winner(&extended);
            Some((
                server_s(&extended) / server_s(&fresh),
                own.is_some_and(|(index, _)| extended.states[index].confirmed(0).is_some()),
                gap(own.map_or(0.0, |(_, own)| own.rate), whole.rate),
                own.is_some_and(|(_, own)| own.low <= whole.high && whole.low <= own.high),
            ))
        });
        let pairs = || pairs.iter().flatten();
        let (times, gaps) = (|| pairs().map(|it| it.0), || pairs().map(|it| it.2));
        println!(
            "| {strategy} | {:.2}, {:.2} | {:.0}% | {:.1}%, {:.1}% | {:.0}% |",
            median(times()),
            times().fold(0.0, f64::max),
            percent(pairs().map(|it| it.1)),
            median(gaps()),
            gaps().fold(0.0, f64::max),
            percent(pairs().map(|it| it.3))
        );
        expect(
            median(times()) <= 0.5 && pairs().all(|it| it.1),
            format!("extend: {strategy}"),
        );
    }
}

/// The error of the time left, in percent, at twelve moments past the first third of a finished run.
fn errors_of_time_left(run: &Run) -> Vec<f64> {
    let error = |moment: i32| {
        let left_s = run.wall_s * (f64::from(moment) + 0.5) / 18.0;
        let (mut then, now) = (
            Run::read(run.folder.clone()).unwrap(),
            run.created_at + run.wall_s - left_s,
        );
        then.ending = None;
        for (candidate, state) in run.sweep().candidates.iter().zip(&mut then.states) {
            *state = Default::default();
            let entries = run.folder.tail(&candidate.id).read().unwrap().into_iter();
            entries
                .filter(|entry| entry.at <= now)
                .for_each(|entry| state.apply(entry));
        }
        if setting("VERBOSE", 0) > 0 {
            eprintln!(
                "{left_s:.0} s of {:.0} left after {} starts, and {:.0?} expected",
                run.wall_s,
                then.starts(),
                seconds_left(&then, now)
            );
        }
        gap(seconds_left(&then, now).unwrap_or(0.0), left_s)
    };
    (0..12).map(error).collect()
}

fn time_left() {
    println!("| Search | Median error | Median of the worst run |\n|---|---|---|");
    let cases = chosen_cases();
    for (name, set) in [
        ("grid", "search.strategy=grid"),
        ("grid on 4 GPUs", "server.gpus=[0, 1, 2, 3]"),
        ("guided", "search.strategy=guided"),
        ("auto", ""),
    ] {
        let runs = in_parallel(cases.len() * setting("SEEDS", 2), |place| {
            let (run, _dir) = match set {
                "" => DEPLOYMENTS[place % DEPLOYMENTS.len()]
                    .draw(seed(place))
                    .run(&[]),
                set => cases[place % cases.len()].1.run(seed(place), &[set]),
            };
            errors_of_time_left(&run)
        });
        let usual = median(runs.concat());
        println!(
            "| {name} | {usual:.0}% | {:.0}% |",
            runs.into_iter().map(median).fold(0.0, f64::max)
        );
        expect(usual <= 30.0, format!("time left: {name}"));
    }
}

fn main() {
    support::run_parts(&[
        ("gate", gate),
        ("what-if", tighter_budget),
        ("slots", slots),
        ("causes", causes),
        ("extend", extend),
        ("time-left", time_left),
    ]);
}
