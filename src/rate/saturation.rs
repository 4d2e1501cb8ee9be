//! The saturated steady throughput: the capacity when there is no budget, and what the rate `inf` measures.

use super::context::{Context, too_short};
use super::gauges;
use super::step::Step;
use crate::domain::{Estimate, Finding, Load, Purpose, Status, Trial, TrialPlan, Verdict};
use crate::stats::sample::mean;

/// Chosen: eight times vLLM's largest default for `max-num-seqs`.
pub const MOST_IN_FLIGHT: u32 = 8192;
/// Student's t at 90% for the four parts from which a trial's error is taken.
const T90: f64 = 2.35;
/// Assumed: what a trial cannot see in itself, such as drift from one minute to the next.
const UNSEEN_ERROR: f64 = 0.008;

fn saturating<'a>(trials: &[&'a Trial]) -> Vec<&'a Trial> {
    trials
        .iter()
        .copied()
        .filter(|trial| matches!(trial.plan.load, Load::Saturate(_)))
        .collect()
}

/// Enough requests in flight to fill the server and leave a queue, where its limits are known.
pub fn filling(context: &Context) -> Option<u32> {
    let limits = context.limits?;
    let shapes = context.demand.traffic.shapes.iter().take(1000);
    let held = mean(shapes.map(|shape| {
        f64::from(shape.input - shape.shared.min(shape.input)) + f64::from(shape.output) / 2.0
    }))?;
    let fitting = limits
        .kv_tokens
        .map_or(f64::MAX, |tokens| tokens as f64 / held.max(1.0));
    Some(((1.25 * fitting.min(limits.max_seqs.into())) as u32 + 2).min(MOST_IN_FLIGHT))
}

/// The longest trial of those with the most requests in flight that the server still answered without errors.
pub fn best<'a>(trials: &[&'a Trial]) -> Option<&'a Trial> {
    let usable = saturating(trials)
        .into_iter()
        .filter(|trial| !trial.judgement.erring && trial.judgement.judged > 0);
    fullest(usable)
}

/// A trial that time cut short may have seen only its first wave of requests, which all start together.
fn is_settled(trial: &Trial) -> bool {
    trial.judgement.judged >= 2 * trial.plan.load.in_flight().unwrap_or(1) as usize
}

/// The longest of the closed-loop trials with the most in flight. One that did not settle is no evidence of a lower
/// rate than another had.
pub fn fullest<'a>(trials: impl Iterator<Item = &'a Trial> + Clone) -> Option<&'a Trial> {
    let others = trials.clone();
    let is_beaten = |trial: &Trial| {
        others
            .clone()
            .any(|other| other.judgement.throughput > trial.judgement.throughput)
    };
    let telling = trials.filter(|trial| is_settled(trial) || !is_beaten(trial));
    telling.max_by_key(|trial| (trial.plan.load.in_flight(), trial.judgement.judged))
}

pub fn next_plan(context: &Context, trials: &[&Trial]) -> Option<TrialPlan> {
    let plan = |in_flight: u32, length: usize| {
        let requests = (3 * in_flight as usize).max(100) * length;
        Some(context.plan(
            Purpose::Decide,
            Load::Saturate(in_flight),
            (requests, requests),
            trials,
        ))
    };
    let done = saturating(trials);
    let Some(last) = done.last() else {
        return plan(filling(context).unwrap_or(16), 1);
    };
    let in_flight = last.plan.load.in_flight()?;
    if last.judgement.erring {
        // A server that turns requests away when its queue is full is saturated by fewer of them.
        return (in_flight > 1 && best(trials).is_none())
            .then(|| plan(in_flight / 2, 1))
            .flatten();
    } else if last.judgement.verdict == Verdict::Fail
        || done.iter().any(|trial| trial.judgement.erring)
    {
        return None;
    }
    let fewer = done
        .iter()
        .rfind(|trial| trial.plan.load.in_flight() < Some(in_flight));
    let still_rising =
        fewer.is_none_or(|fewer| last.judgement.throughput > 1.05 * fewer.judgement.throughput);
    if context.limits.is_none()
        && still_rising
        && in_flight < MOST_IN_FLIGHT
        && last.judgement.judged > 0
    {
        return plan((3 * in_flight).min(MOST_IN_FLIGHT), 1);
    }
    let margin = T90 * last.judgement.throughput_error.hypot(UNSEEN_ERROR);
    let repeats = done
        .iter()
        .filter(|trial| trial.plan.load == last.plan.load)
        .count();
    let capped_by_time = last.judgement.judged < last.plan.max_requests;
    let settled = margin <= context.settings.tolerance
        || context.loses(last.judgement.throughput * (1.0 + margin));
    (!settled && repeats < 3 && !capped_by_time)
        .then(|| plan(in_flight, 1 << (repeats + 1)))
        .flatten()
}

pub fn conclude(context: &Context, trials: &[&Trial]) -> Finding {
    let Some(trial) = best(trials) else {
        return match saturating(trials)
            .last()
            .filter(|trial| trial.judgement.erring)
        {
            Some(trial) => Finding::without_rate(
                Status::Failed,
                format!(
                    "requests fail at any load: {}",
                    trial.note.as_deref().unwrap_or_default()
                ),
            ),
            None => too_short(),
        };
    };
    let mut estimate = from_throughput(context, trial);
    // An open loop that could not be carried overrules a closed one that could. One alone may have met a burst.
    let overloaded = trials
        .iter()
        .filter(|trial| trial.plan.purpose == Purpose::Confirm && trial.judgement.growing);
    if let Some(ceiling) = overloaded
        .skip(1)
        .map(|trial| trial.judgement.throughput)
        .reduce(f64::min)
        .filter(|rate| *rate < estimate.rate)
    {
        (estimate.rate, estimate.low) = (
            ceiling,
            estimate.low.map(|low| low * ceiling / estimate.rate),
        );
    }
    Finding::capacity(estimate, vec!["saturated throughput".to_owned()])
}

/// A closed-loop trial's throughput as a capacity.
pub fn from_throughput(context: &Context, trial: &Trial) -> Estimate {
    let judgement = &trial.judgement;

    let error = judgement
        .throughput_error
        .hypot(UNSEEN_ERROR)
        .hypot(if is_settled(trial) { 0.0 } else { 0.2 });
    Estimate {
        rate: judgement.throughput,
        low: Some(judgement.throughput * (-T90 * error).exp()),
        high: Some(judgement.throughput * (T90 * error).exp()),
        own_error: error,
        limited_by: gauges::bottleneck(trial, context.limits),
        ..Estimate::default()
    }
}

pub fn step(context: &Context, trials: &[&Trial]) -> Step {
    next_plan(context, trials).map_or_else(|| Step::Found(conclude(context, trials)), Step::Trial)
}
