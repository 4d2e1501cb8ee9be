//! The winner's long trial on a fresh seed, which turns an estimate into a recommendation.

use super::context::{Context, latency_s};
use crate::domain::FEWEST_TO_PASS;
use crate::domain::{
    Estimate, Limit, Load, Loads, Purpose, Statistic, Trial, TrialPlan, TrialRun, Verdict, text,
};

use crate::performance::LONG_PAUSE_S;

/// Ten beyond a p99.
pub const CONFIRM_REQUESTS: usize = 1000;
/// The chance that a confirmation should pass. Chosen: a second attempt costs more than a few percent of rate.
const ODDS: f64 = 0.9;
/// A first confirmation is at no less than this share of the interval's lower end.
const LOWEST_SHARE: f64 = 0.85;
/// The retreats of this many misses halve the rate, and the candidate is given up.
pub const MOST_ATTEMPTS: usize = 6;

pub fn attempts<'a>(trials: &[&'a Trial]) -> impl Iterator<Item = &'a Trial> + Clone {
    trials
        .iter()
        .copied()
        .filter(|trial| trial.plan.purpose == Purpose::Confirm)
}

/// The highest rate that may be recommended.
fn ceiling(estimate: &Estimate) -> f64 {
    estimate.through_spells.unwrap_or(low(estimate))
}

/// The highest rate to confirm. A trial near the capacity tells most about it, even where less will be recommended.
fn low(estimate: &Estimate) -> f64 {
    estimate.low.unwrap_or(estimate.rate)
}

/// The rate to recommend, if a confirmation has passed: its rate, or less where the estimate has fallen since.
pub fn passed(context: &Context, estimate: &Estimate, trials: &[&Trial]) -> Option<f64> {
    let listed = matches!(context.settings.loads, Loads::Rates { .. });
    let passes = attempts(trials).filter(|trial| trial.judgement.verdict == Verdict::Pass);
    let rates = passes.filter_map(|trial| match trial.plan.load {
        Load::Rate(rate) if rate <= ceiling(estimate) => Some(rate),
        Load::Rate(_) => (!listed).then(|| round_down(ceiling(estimate))),
        load => (load.in_flight() == estimate.users)
            .then(|| round_down(trial.judgement.throughput.min(ceiling(estimate)))),
    });
    rates.reduce(f64::max)
}

/// To three digits, so that the number printed is the number tested.
fn round_down(rate: f64) -> f64 {
    let rounded = text::significant(rate, 3);
    if rounded <= rate {
        rounded
    } else {
        text::significant(
            rounded - 10f64.powi(rate.log10().floor().min(2.0) as i32 - 2),
            3,
        )
    }
}

/// How long a confirmation near `rate` would take.
pub fn duration_s(context: &Context, rate: f64, trials: &[&Trial]) -> f64 {
    (requests(context, rate, trials) as f64 / rate + 3.0 * latency_s(trials))
        .min(2.0 * context.settings.max_trial_s)
}

/// A class with a limit of its own needs as many beyond its percentile as all requests do beyond a p99.
fn requests(context: &Context, rate: f64, trials: &[&Trial]) -> usize {
    let for_class = |limit: &Limit| {
        let beyond_pct = match limit.statistic {
            Statistic::Percentile(percent) => (100.0 - percent).clamp(1.0, 10.0),
            Statistic::Mean => 10.0,
        };
        let share = context.demand.traffic.share_of(limit.class?.index);
        Some((CONFIRM_REQUESTS as f64 / beyond_pct / share) as usize)
    };
    // A longer trial tells a backlog that grows from a burst.
    let has_grown = attempts(trials).any(|trial| trial.judgement.growing);
    let usual = CONFIRM_REQUESTS.max(settling(context, rate, trials)) << u8::from(has_grown);
    context
        .slo()
        .limits
        .iter()
        .filter_map(for_class)
        .fold(usual, usize::max)
}

/// The requests that this server has carried within the budget at this rate or more. After any miss there, none count.
fn shown_already(rate: f64, trials: &[&Trial]) -> usize {
    let start = trials.last().map(|trial| trial.start);
    let own = trials
        .iter()
        .filter(|it| Some(it.start) == start && it.plan.load.rate() >= Some(rate));
    match attempts(trials).next().is_none() && own.clone().all(|it| it.judgement.within_budget()) {
        true => own.map(|it| it.judgement.judged).sum(),
        false => 0,
    }
}

/// Only after several pauses does the cache hold what the load left there, and not what was primed.
fn settling(context: &Context, rate: f64, trials: &[&Trial]) -> usize {
    let turn_s = latency_s(trials) + context.demand.traffic.mean_pause_s(LONG_PAUSE_S);
    (6.0 * rate * turn_s) as usize
}

pub fn plan(context: &Context, estimate: &Estimate, runs: &[&TrialRun]) -> TrialPlan {
    let trials: Vec<&Trial> = runs.iter().map(|run| &run.trial).collect();
    let context = &context.with(context.demand.at(low(estimate), latency_s(&trials)));
    let requests = requests(context, estimate.rate, &trials);
    let Some(users) = estimate.users else {
        let rate = rate(context, estimate, runs, requests);
        // The load of conversations swings for minutes, so a short stretch of them is never clear.
        let least = if context.demand.traffic.has_conversations() {
            requests
        } else {
            requests / 2
        };
        let fewest = least.max(settling(context, rate, &trials)).min(requests);
        let most = requests
            .saturating_sub(shown_already(rate, &trials))
            .max(fewest);
        return context.plan(Purpose::Confirm, Load::Rate(rate), (fewest, most), &trials);
    };
    context.plan(
        Purpose::Confirm,
        Load::Users(users),
        (requests, requests),
        &trials,
    )
}

fn rate(context: &Context, estimate: &Estimate, runs: &[&TrialRun], requests: usize) -> f64 {
    let at_most = low(estimate);
    let saturated = runs.iter().any(|run| {
        matches!(run.trial.plan.load, Load::Saturate(_)) && run.trial.judgement.within_budget()
    });
    let first_choice = match &context.settings.loads {
        // A queue offered its full throughput at random never settles.
        _ if saturated => 0.9 * at_most,
        Loads::Rates { .. } => return at_most,
        _ => context.calibrate(runs).map_or(at_most, |calibration| {
            let affordable =
                (2.0 * context.settings.max_trial_s).min(context.time_left_s) * at_most;
            // Where chance decides a trial at any rate, a far lower one is no safer.
            calibration
                .dependable_rate(
                    at_most,
                    requests.min(affordable as usize).max(FEWEST_TO_PASS),
                    ODDS,
                )
                .max(LOWEST_SHARE * at_most)
        }),
    };
    // Too slow a trial would end before it could pass, and what is recommended stays below `low` either way.
    let least = 1.5 * FEWEST_TO_PASS as f64 / (2.0 * context.settings.max_trial_s);
    let first_choice = first_choice.max(least.min(estimate.rate));
    let trials: Vec<&Trial> = runs.iter().map(|run| &run.trial).collect();
    round_down(retreated(first_choice, &trials))
}

/// The estimate learns from a miss too. These steps, each larger than the last, are for what it cannot explain.
fn retreated(rate: f64, trials: &[&Trial]) -> f64 {
    attempts(trials)
        .filter(|trial| trial.judgement.verdict != Verdict::Pass && !trial.was_cut_short())
        .filter_map(|trial| trial.plan.load.rate())
        .zip(1..)
        .map(|(rate, misses)| rate * 0.96f64.powi(misses))
        .fold(rate, f64::min)
}

/// Whether later trials have raised the estimate so far above a confirmed rate that another confirmation is due.
pub fn is_outgrown(confirmed: f64, estimate: &Estimate, trials: &[&Trial]) -> bool {
    let possible = retreated(ceiling(estimate), trials);
    estimate.users.is_none()
        && confirmed < LOWEST_SHARE.powi(2) * possible
        && attempts(trials).count() < MOST_ATTEMPTS
}
