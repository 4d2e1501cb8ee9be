//! The errors on what a fit has not seen: each model left out in turn, and then each GPU.

use std::collections::{BTreeMap, BTreeSet};

use servetune::conclude::predicted::served;
use servetune::domain::{Load, Slo};
use servetune::model::{Constants, FITTED};
use servetune::rate::Demand;

use crate::data::{self, Case, Kind};
use crate::fit::{Priors, Slopes, fitted};
use crate::support::{expect, in_parallel, median, percent};

/// What is left out together.
type Key = fn(&Case) -> String;

/// Errors are logarithms of predicted over measured.
#[derive(Clone)]
struct Judged<'a> {
    case: &'a Case,
    measured: f64,
    error: f64,
    /// Of `mean_ttft_ms` and `median_ttft_ms`, against the source's TTFT, which is a benchmark's mean.
    ttft: [f64; 2],
    is_within: bool,
}

fn typical(errors: impl Iterator<Item = f64>) -> f64 {
    median(errors.map(|it| 100.0 * it.exp_m1().abs()))
}

pub fn summary(errors: impl Iterator<Item = f64> + Clone) -> String {
    let worst = errors
        .clone()
        .map(f64::exp_m1)
        .max_by(|a, b| a.abs().total_cmp(&b.abs()));
    format!(
        "{:.0}%, {:+.0}%, {:+.0}%",
        typical(errors.clone()),
        100.0 * median(errors).exp_m1(),
        100.0 * worst.unwrap_or(f64::NAN)
    )
}

fn judge<'a>(case: &'a Case, constants: &Constants) -> Option<Judged<'a>> {
    let (measured, predicted, ttft) = match case.kind {
        Kind::Closed {
            is_vllm: true,
            users,
            ttft,
            tpot,
            ..
        } => {
            let demand = Demand {
                slo: Slo::default(),
                traffic: case.traffic.clone(),
                fleet: None,
            };
            let it = served(
                &case.prediction(constants),
                &demand,
                Load::Users(users as u32),
            )?;
            (
                tpot,
                it.median_tpot?,
                [it.mean_ttft, it.median_ttft].map(|it| (it / ttft).ln()),
            )
        }
        Kind::Closed { tpot, .. } => (tpot, tpot * case.errors(constants)[0].exp(), [0.0; 2]),
        Kind::Saturated { cap, itl, .. } => (
            itl,
            case.served(constants, cap, (6 * cap).max(600), true)
                .median_itl?,
            [0.0; 2],
        ),
        Kind::Step { .. } => return None,
    };
    let error = (predicted / measured).ln();
    Some(Judged {
        case,
        measured,
        error,
        ttft,
        is_within: error.abs() <= case.speed(constants).error(),
    })
}

fn is_vllm(it: &&Judged) -> bool {
    matches!(it.case.kind, Kind::Closed { is_vllm: true, .. })
}

/// Returns the median errors of TPOT and of the mean TTFT, and how often the interval holds.
fn print_row(name: &str, all: &[Judged]) -> [f64; 3] {
    let closed = || all.iter().filter(is_vllm);
    let others = |is_saturated: bool| {
        let own = all.iter().filter(|it| {
            !is_vllm(it) && matches!(it.case.kind, Kind::Saturated { .. }) == is_saturated
        });
        summary(own.map(|it| it.error))
    };
    let ttft = [0, 1].map(|place| typical(closed().map(|it| it.ttft[place])));
    let holds = percent(closed().map(|it| it.is_within));
    let row = format!(
        "| {name} | {} | {} | {holds:.0}% | {:.0}% | {:.0}% | {} | {} |",
        closed().count(),
        summary(closed().map(|it| it.error)),
        ttft[0],
        ttft[1],
        others(true),
        others(false)
    );
    println!(
        "{}",
        row.replace("NaN%, NaN%, NaN%", "").replace("NaN%", "")
    );
    [typical(closed().map(|it| it.error)), ttft[0], holds]
}

/// The closed loops of vLLM by what they have in common apart from the layout, and by that too if `by_layout`.
fn grouped<'a, 'b>(all: &'b [Judged<'a>], by_layout: bool) -> Vec<Vec<&'b Judged<'a>>> {
    let mut groups = BTreeMap::<String, Vec<_>>::new();
    for it in all.iter().filter(is_vllm) {
        let Kind::Closed { users, lengths, .. } = it.case.kind else {
            continue;
        };
        let flags = by_layout.then_some(&it.case.candidate.flags);
        groups
            .entry(format!(
                "{} {} {users} {lengths:?} {flags:?}",
                it.case.checkpoint, it.case.device.name
            ))
            .or_default()
            .push(it);
    }
    groups.into_values().collect()
}

fn pairs<T>(groups: &[Vec<T>]) -> impl Iterator<Item = (&T, &T)> + Clone {
    groups.iter().flat_map(|all| {
        all.iter()
            .enumerate()
            .flat_map(|(place, one)| all[..place].iter().map(move |other| (one, other)))
    })
}

fn layouts(all: &[Judged]) {
    let apart = |(a, b): (&&Judged, &&Judged)| (a.measured / b.measured).ln();
    let (repeats, loads) = (grouped(all, true), grouped(all, false));
    println!(
        "\nRepeats of one set-up, {} pairs, differ in TPOT by: {}",
        pairs(&repeats).count(),
        summary(pairs(&repeats).map(|it| apart(it).abs()))
    );
    let clear = pairs(&loads).filter(|it| {
        it.0.case.candidate.flags != it.1.case.candidate.flags && apart(*it).abs() > 1.1f64.ln()
    });
    let right = percent(
        clear
            .clone()
            .map(|it| apart(it) * (apart(it) + it.0.error - it.1.error) > 0.0),
    );
    println!(
        "Of {} pairs of layouts that differ by over 10%, the faster is named in {right:.1}%",
        clear.count()
    );
    expect(right >= 90.0, "the faster layout");
}

/// A sweep is one model, GPU and pair of lengths on three layouts or more, under a limit on TPOT that a quarter, half or all of its runs meet.
fn sweeps(all: &[Judged]) {
    let mut groups = BTreeMap::<String, Vec<(String, f64, &Judged)>>::new();
    for it in all.iter().filter(is_vllm) {
        let Kind::Closed { users, lengths, .. } = it.case.kind else {
            continue;
        };
        let run = (
            format!("{:?}", it.case.candidate.flags),
            users as f64 / f64::from(it.case.candidate.gpus()),
            it,
        );
        groups
            .entry(format!(
                "{} {} {lengths:?}",
                it.case.checkpoint, it.case.device.name
            ))
            .or_default()
            .push(run);
    }
    let mut places = Vec::new();
    for runs in groups
        .values()
        .filter(|runs| runs.iter().map(|it| &it.0).collect::<BTreeSet<_>>().len() >= 3)
    {
        let mut tpots: Vec<f64> = runs.iter().map(|it| it.2.measured).collect();
        tpots.sort_by(f64::total_cmp);
        for limit in [tpots[tpots.len() / 4], tpots[tpots.len() / 2], f64::MAX] {
            // The layouts by their most requests for each GPU within the limit, as measured or as predicted.
            let order = |is_predicted: bool| {
                let mut rates: Vec<(f64, &String)> = runs
                    .iter()
                    .filter_map(|(layout, users, it)| {
                        let Kind::Closed { lengths, ttft, .. } = it.case.kind else {
                            return None;
                        };
                        let [tpot, ttft] = if is_predicted {
                            [it.measured * it.error.exp(), ttft * it.ttft[0].exp()]
                        } else {
                            [it.measured, ttft]
                        };
                        (tpot <= limit)
                            .then(|| (users / (ttft + tpot * f64::from(lengths.1)), layout))
                    })
                    .collect();
                rates.sort_by(|a, b| b.0.total_cmp(&a.0));
                rates
                    .into_iter()
                    .map(|it| it.1)
                    .collect::<indexmap::IndexSet<_>>()
            };
            places.push(
                order(true)
                    .get_index_of(order(false)[0])
                    .unwrap_or(usize::MAX),
            );
        }
    }
    let [first, second] = [1, 2].map(|count| percent(places.iter().map(|place| *place < count)));
    println!(
        "In {} sweeps of layouts, the best is our first in {first:.0}%, and among our first two in {second:.0}%",
        places.len()
    );
    expect(second >= 90.0, "the best layout among the first two");
}

/// Each curve of ITL against the cap is first moved by its own median error, so that only its shape is judged.
fn shapes(all: &[Judged]) {
    let saturated: Vec<&Judged> = all
        .iter()
        .filter(|it| matches!(it.case.kind, Kind::Saturated { .. }))
        .collect();
    let curve = |it: &Judged| {
        (
            it.case.checkpoint.clone(),
            it.case.device.name.clone(),
            it.case.candidate.gpus(),
        )
    };
    let mut errors = Vec::new();
    for points in saturated.chunk_by(|a, b| curve(a) == curve(b)) {
        let level = median(points.iter().map(|it| it.error));
        errors.extend(points.iter().map(|it| it.error - level));
    }
    println!(
        "The shape of ITL against the cap, over {} runs: {}",
        errors.len(),
        summary(errors.iter().copied())
    );
}

/// Neither vLLM's constants, where each fit begins, nor SGLang's have seen the model that is judged.
pub fn sglang() {
    let (all, own) = (data::all(), data::sglang());
    let [all, cases] = [&all, &own].map(|cases| cases.iter().collect::<Vec<_>>());
    let priors = Priors::before_any_data();
    let slopes = Slopes::near(&priors, &all);
    let own_slopes = Slopes::near(&Priors::for_another_engine(&FITTED), &cases);
    let names = Vec::from_iter(own.iter().map(|it| &it.family).collect::<BTreeSet<_>>());
    let judged = in_parallel(names.len(), |place| {
        let is_other = |it: &Case| it.family != *names[place];
        let vllms = fitted(&priors, &all, &slopes, is_other);
        let priors = Priors::for_another_engine(&vllms);
        let constants = fitted(&priors, &cases, &own_slopes, is_other);
        let left_out = own.iter().filter(|it| !is_other(it));
        left_out
            .filter_map(|it| judge(it, &constants))
            .collect::<Vec<_>>()
    });
    println!(
        "| Model left out | Runs | E2EL: median error, bias, worst | Interval holds | Nine in ten are within |\n|---|---|---|---|---|"
    );
    let row = |name: &str, own: &[Judged]| {
        let (errors, holds) = (
            own.iter().map(|it| it.error),
            percent(own.iter().map(|it| it.is_within)),
        );
        let mut sizes: Vec<f32> = errors.clone().map(|it| it.abs() as f32).collect();
        let most = servetune::stats::sample::quantile(&mut sizes, 0.9).unwrap();
        println!(
            "| {name} | {} | {} | {holds:.0}% | {most:.2} |",
            own.len(),
            summary(errors.clone())
        );
        (typical(errors), holds)
    };
    for (name, own) in names.iter().zip(&judged) {
        row(name, own);
    }
    let (error, holds) = row("**All**", &judged.concat());
    expect(error <= 12.0, "SGLang: the median error");
    expect((85.0..=95.0).contains(&holds), "SGLang: the interval");
}

pub fn accuracy() {
    let all = data::all();
    let cases: Vec<&Case> = all.iter().collect();
    let priors = Priors::before_any_data();
    let slopes = Slopes::near(&priors, &cases);
    // The B300's tables would tell a fit all about the B200.
    let keys: [(&str, Key); 2] = [
        ("Model", |it| it.family.clone()),
        ("GPU", |it| it.device.name.replace("B300", "B200")),
    ];
    for (what, key) in keys {
        println!(
            "\n| {what} left out | Closed loops | TPOT: median error, bias, worst | Interval holds | Mean TTFT | Median TTFT | Saturated: ITL | SGLang: E2EL |\n{}|",
            "|---".repeat(8)
        );
        let served = all
            .iter()
            .filter(|it| !matches!(it.kind, Kind::Step { .. }));
        let names: Vec<String> = served
            .map(key)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        let judged = in_parallel(names.len(), |place| {
            let constants = fitted(&priors, &cases, &slopes, |it| key(it) != names[place]);
            all.iter()
                .filter(|it| key(it) == names[place])
                .filter_map(|it| judge(it, &constants))
                .collect::<Vec<_>>()
        });
        for (name, own) in names.iter().zip(&judged) {
            print_row(name, own);
        }
        let judged = judged.concat();
        let [tpot, ttft, holds] = print_row("**All**", &judged);
        expect(
            tpot <= 12.0 && ttft <= 25.0,
            format!("{what}: the median errors"),
        );
        expect(
            (85.0..=95.0).contains(&holds),
            format!("{what}: the interval"),
        );
        for has_experts in [false, true] {
            let mut own: Vec<f32> = judged
                .iter()
                .filter(|it| is_vllm(it) && it.case.model.has_experts() == has_experts)
                .map(|it| it.error.abs() as f32)
                .collect();
            println!(
                "With{} experts, nine in ten are within a logarithm of {:.2}",
                if has_experts { "" } else { "out" },
                servetune::stats::sample::quantile(&mut own, 0.9).unwrap()
            );
        }
        layouts(&judged);
        sweeps(&judged);
        shapes(&judged);
    }
}
