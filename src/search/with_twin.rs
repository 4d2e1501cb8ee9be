//! The rate search with a twin: it proposes each rate, and each trial checks and corrects it.

use super::bracket::Bracket;
use super::calibration::{Answer, Calibration, MISS, NEAR};
use super::candidate::Step;
use super::context::{Context, latency_s, rated};
use crate::domain::{Load, Purpose, Status, Trial, Verdict, text};

/// A twin that has not settled after this many trials is not going to.
const MOST_TRIALS: usize = 7;
/// Trials aim a little under the capacity, so that most of them also show the budget being met.
const AIM: f64 = 0.95;

/// `None` hands the search over to plain measurement.
pub fn step(context: &Context, twin: &mut Calibration, trials: &[&Trial]) -> Option<Step> {
    let loaded = rated(trials);
    let answer = twin.answer.clone().filter(|_| twin.abandoned.is_none())?;
    let Some(&(last_rate, last)) = loaded.last() else {
        return Some(trial(
            context,
            first_rate(context, &answer, trials),
            &loaded,
            trials,
        ));
    };
    if answer.rate <= 0.0 {
        twin.abandon("it finds no rate within the budget".to_owned());
        return None;
    }
    let high = |answer: &Answer| answer.rate * answer.margin().exp();
    // A close call is not left to a quick forecast.
    let close = context.task.may_prune
        && context
            .task
            .rate_to_beat
            .is_some_and(|best| (0.95 * best..best).contains(&answer.rate));
    if close {
        twin.sharpen(context);
    }
    let answer = twin.answer.clone()?;
    // More precision is not worth its time where it could at most turn a tie one way or the other.
    let at_best_tied = context.task.rate_to_beat.is_some_and(|best| {
        answer.rate < best && answer.rate * answer.own_error.exp() < 1.03 * best
    });
    let losing = context.loses(high(&answer)) && answer.distance <= 2.0 * NEAR;

    if let Some(best) = context.task.rate_to_beat.filter(|_| context.task.may_prune) {
        let failed_there = last.judgement.verdict == Verdict::Fail
            && last_rate <= 1.01 * best
            && answer.rate < 0.99 * best;
        if failed_there || (high(&answer) < best && !last.judgement.within_budget()) {
            let mut finding = twin.finding(context)?;
            finding.status = Status::Pruned;
            finding.notes.insert(
                0,
                format!(
                    "over budget at {} req/s, where the best so far carries {}",
                    text::figure(last_rate),
                    text::figure(best)
                ),
            );
            return Some(Step::Found(finding));
        }
    }

    let seen_within_budget = Bracket::new(trials).has_pass();
    let checked = twin.surprise.is_some_and(|surprise| surprise <= MISS / 2.0)
        || (loaded.len() >= 3 && twin.surprise.is_some_and(|s| s <= MISS));
    let narrow = answer.margin() <= context.settings.tolerance && answer.distance <= NEAR / 2.0;
    // Where time caps the trials, more of them would be no longer, and the interval stays as wide as it is.
    let spent =
        loaded.len() >= 4 && checked && answer.distance <= NEAR / 2.0 && answer.margin() <= 0.12;
    if seen_within_budget
        && (losing
            || (at_best_tied && answer.distance <= NEAR / 2.0)
            || (checked && narrow)
            || spent)
    {
        if !losing {
            twin.sharpen(context);
        }
        return twin.finding(context).map(Step::Found);
    }
    let near_trials = loaded
        .iter()
        .filter(|(rate, _)| (rate / answer.rate).ln().abs() <= NEAR)
        .count();
    if loaded.len() >= MOST_TRIALS || (near_trials >= 3 && answer.margin() > 0.12) {
        twin.abandon(format!(
            "its interval stayed at {}% after {}",
            text::figure(100.0 * answer.margin()),
            text::count(loaded.len(), "trial")
        ));
        return None;
    }
    let overshoots = loaded
        .iter()
        .filter(|(rate, trial)| *rate <= 1.05 * answer.rate && !trial.judgement.within_budget())
        .count();
    let aim = if seen_within_budget {
        AIM
    } else {
        AIM - 0.07 * (overshoots + usize::from(losing)) as f64
    };
    // One trial at a light load is no ground for a leap.
    Some(trial(
        context,
        (aim * answer.rate).min(4.0 * last_rate),
        &loaded,
        trials,
    ))
}

fn first_rate(context: &Context, answer: &Answer, trials: &[&Trial]) -> f64 {
    let predicted = context
        .task
        .start_rate
        .or(Some(answer.rate).filter(|rate| *rate > 0.0))
        .unwrap_or(0.3 / latency_s(trials));
    match context.task.rate_to_beat.filter(|_| context.task.may_prune) {
        Some(best) => best.max(AIM * predicted),
        None if context.task.prior.is_none() && context.task.start_rate.is_none() => {
            0.7 * predicted
        }
        None if context.loses(predicted) => 0.88 * predicted,
        None => AIM * predicted,
    }
}

fn trial(context: &Context, rate: f64, loaded: &[(f64, &Trial)], trials: &[&Trial]) -> Step {
    // The twin learns from every step, so a few turnovers of the queue are enough. Where requests are cheap next to
    // the start that they follow, more of them buy precision for little.
    let turnovers = 4.0 * rate * latency_s(trials);
    let cheap = (0.15 * context.startup_s * rate).min(600.0);
    let near = loaded
        .iter()
        .filter(|(tried, _)| (tried / rate).ln().abs() <= NEAR)
        .count();
    // A guess from one lone request only has to be corrected.
    let fewest =
        if loaded.is_empty() && context.task.prior.is_none() && context.task.start_rate.is_none() {
            20.0
        } else {
            50.0
        };
    let requests = (turnovers.max(cheap).max(fewest) * 1.6f64.powi(near as i32)) as usize;
    Step::Trial(context.plan(
        Purpose::Calibrate,
        Load::Rate(text::significant(rate, 3)),
        (requests, requests),
        trials,
    ))
}
