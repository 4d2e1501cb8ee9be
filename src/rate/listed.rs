//! A fixed list of rates: each is measured, and the highest that passed is the answer.

use super::context::Context;
use super::step::Step;
use super::{gauges, saturation};
use crate::domain::{Estimate, Finding, Load, Purpose, Status, Trial, Verdict, text};

fn at<'a>(trials: &[&'a Trial], rate: f64) -> Vec<&'a Trial> {
    trials
        .iter()
        .copied()
        .filter(|trial| trial.plan.load == Load::Rate(rate))
        .collect()
}

fn passed(trial: &Trial) -> bool {
    trial.judgement.verdict == Verdict::Pass
}

/// A confirmation that did not pass counts against its rate.
fn failed(trial: &Trial) -> bool {
    matches!(trial.judgement.verdict, Verdict::Fail | Verdict::Error)
        || (trial.plan.purpose == Purpose::Confirm && !passed(trial) && !trial.was_cut_short())
}

pub fn step(context: &Context, rates: &[f64], saturate: bool, trials: &[&Trial]) -> Step {
    if let Some(rate) = rates.iter().find(|rate| at(trials, **rate).is_empty()) {
        return Step::Trial(context.deciding(Load::Rate(*rate), trials));
    }
    if saturate && let Some(plan) = saturation::next_plan(context, trials) {
        return Step::Trial(plan);
    }
    let once = |rate: &f64| at(trials, *rate).len() == 1;
    match contradiction(rates, trials, 0)
        .and_then(|(fail, pass)| [fail, pass].into_iter().find(once))
    {
        Some(rate) => Step::Trial(context.deciding(Load::Rate(rate), trials)),
        None => Step::Found(conclude(context, rates, trials)),
    }
}

/// The lowest rate that failed and the highest that passed, if they are in the wrong order. `attempt` 0 looks at each
/// rate's first trial, and `usize::MAX` at its latest.
fn contradiction(rates: &[f64], trials: &[&Trial], attempt: usize) -> Option<(f64, f64)> {
    let is = |rate: f64, verdict: fn(&Trial) -> bool| {
        let tried = at(trials, rate);
        tried
            .get(attempt)
            .or(tried.last())
            .is_some_and(|trial| verdict(trial))
    };
    let (fail, pass) = (
        *rates.iter().find(|rate| is(**rate, failed))?,
        *rates.iter().rfind(|rate| is(**rate, passed))?,
    );
    (fail < pass).then_some((fail, pass))
}

pub fn conclude(context: &Context, rates: &[f64], trials: &[&Trial]) -> Finding {
    if saturation::best(trials).is_some_and(|trial| trial.judgement.within_budget()) {
        let mut finding = saturation::conclude(context, trials);
        finding
            .estimate
            .iter_mut()
            .for_each(|estimate| (estimate.low, estimate.high) = (None, None));
        return finding;
    }
    let latest: Vec<(f64, &Trial)> = rates
        .iter()
        .filter_map(|rate| Some((*rate, *at(trials, *rate).last()?)))
        .collect();
    let lowest_fail = latest.iter().find(|(_, trial)| failed(trial));
    let below = || {
        latest
            .iter()
            .filter(|(rate, _)| lowest_fail.is_none_or(|(fail, _)| rate < fail))
    };
    let clear = below().rfind(|(_, trial)| passed(trial));
    let Some(&(rate, _)) =
        clear.or_else(|| below().rfind(|(_, trial)| trial.judgement.within_budget()))
    else {
        let erring = latest
            .first()
            .filter(|(_, trial)| trial.completed == 0 && trial.failed > 0);
        return match erring {
            Some((_, trial)) => Finding::without_rate(
                Status::Failed,
                format!(
                    "every request failed: {}",
                    trial.note.as_deref().unwrap_or_default()
                ),
            ),
            None => Finding::without_rate(
                Status::OverBudget,
                "none of the listed rates passed; list lower ones, or use `rates: auto`".to_owned(),
            ),
        };
    };
    let mut estimate = Estimate {
        rate,
        ..Estimate::default()
    };
    let mut notes = Vec::new();
    match lowest_fail {
        Some((_, trial)) => {
            estimate.limited_by = gauges::bottleneck(trial, context.limits);
            notes.extend(gauges::binding_note(trial));
        }
        None => notes.push("no listed rate failed, so the capacity may be higher".to_owned()),
    }
    if clear.is_none() {
        notes.push("within the budget, but no trial passed clearly".to_owned());
    }
    if let Some((fail, pass)) = contradiction(rates, trials, 0) {
        let safe = rates
            .iter()
            .rfind(|rate| **rate < fail)
            .copied()
            .unwrap_or(fail);
        (estimate.low, estimate.high) = (Some(safe.min(rate)), Some(pass.max(rate)));
        notes.push(format!(
            "it failed at {} req/s and passed at {}, so both were measured again",
            text::figure(fail),
            text::figure(pass)
        ));
    }
    Finding {
        binding: lowest_fail.and_then(|(_, trial)| gauges::binding(trial)),
        ..Finding::capacity(estimate, notes)
    }
}
