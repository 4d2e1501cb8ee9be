//! Whether one workload has regressed.

use super::capacity::{needs_models, ratio, speed_ratio, start_error};
use crate::conclude::ranking::Ranking;
use crate::conclude::row::Row;
use crate::domain::{Cause, Status, text};
use crate::estimate::{Change, Outcome};
use crate::stats::sample::mean;

pub struct Verdict {
    pub outcome: Outcome,
    pub sentence: String,
    /// The one that it rests on.
    pub change: Option<Change>,
}

impl Verdict {
    fn with(self, more: &str) -> Verdict {
        Verdict {
            sentence: format!("{}. {more}", self.sentence),
            ..self
        }
    }
}

fn none(reason: String) -> Verdict {
    Verdict {
        outcome: Outcome::Inconclusive,
        sentence: format!("No verdict: {reason}"),
        change: None,
    }
}

fn lost(what: String) -> Verdict {
    Verdict {
        outcome: Outcome::Regression,
        sentence: format!("REGRESSION: {what}"),
        change: None,
    }
}

/// A screened rate will do only once a finalist has checked it, and if the launch's graphs did not overrate it.
fn is_doubtful(ranking: &Ranking, row: &Row) -> bool {
    let is_unchecked = ranking
        .winner()
        .is_some_and(|winner| winner.found_on.is_some());
    row.found_on.is_some() && (is_unchecked || row.interval().is_none())
}

/// `was` is a row of the old run that it is about, and `cure` what would narrow the interval.
fn weigh(
    (subject, was): (&str, &Row),
    (ratio, error): (f64, f64),
    threshold: f64,
    cure: &str,
) -> Verdict {
    let change = Change::new(ratio, error);
    let (mut outcome, limit) = (change.outcome(threshold), text::figure(100.0 * threshold));
    let sentence = match outcome {
        Outcome::Regression if Change::new(ratio, error.hypot(start_error(was))).high >= 0.0 => {
            outcome = Outcome::Inconclusive;
            format!(
                "Inconclusive: {subject} changed by {change}, as much as two starts of one server can differ under this budget. If the next night agrees, it is real"
            )
        }
        Outcome::Regression => format!(
            "REGRESSION: {subject} changed by {change}, beyond noise and the threshold of {limit}%"
        ),
        Outcome::NoRegression => {
            format!("No regression: {subject} changed by {change}; the threshold is {limit}%")
        }
        Outcome::Inconclusive => format!(
            "Inconclusive: {subject} changed by {change}, which neither shows nor rules out a drop of {limit}%. \
             To settle it, use {cure}, or a threshold of {:.0}%",
            (-100.0 * change.low).ceil()
        ),
    };
    Verdict {
        outcome,
        sentence,
        change: Some(change),
    }
}

/// The worse of what the candidates in common say, and best against best. An unfinished run may lack its best.
fn without_old_winner(
    old: &Ranking,
    new: &Ranking,
    is_complete: bool,
    threshold: f64,
) -> Option<Verdict> {
    const CURE: &str = "`run --compare-to`";
    let sound = |(was, now): (&Row, &Row)| {
        ratio([was, now]).filter(|_| !is_doubtful(old, was) && !is_doubtful(new, now))
    };
    let pairs = || {
        old.rows
            .iter()
            .filter_map(|was| Some((was, new.row(&was.candidate.id)?)))
    };
    let ratios: Vec<(f64, f64)> = pairs().filter_map(sound).collect();
    // They share the night's luck, so more of them do not narrow the interval.
    let pooled = mean(ratios.iter().map(|it| it.0.ln())).zip(mean(ratios.iter().map(|it| it.1)));
    let in_common = pooled.map(|(log, error)| {
        weigh(
            (
                &format!("the {} in common", text::count(ratios.len(), "candidate")),
                &old.rows[0],
            ),
            (log.exp(), error),
            threshold,
            CURE,
        )
    });
    let best = match old.winner().zip(new.winner()) {
        _ if !is_complete => None,
        Some(pair) => {
            sound(pair).map(|ratio| weigh(("the best rate", pair.0), ratio, threshold, CURE))
        }
        None => new
            .rows
            .iter()
            .any(|row| row.status == Status::OverBudget)
            .then(|| lost("no candidate meets the budget any more".to_owned())),
    };
    in_common
        .into_iter()
        .chain(best)
        .max_by_key(|verdict| verdict.outcome)
}

pub fn verdict(old: &Ranking, new: &Ranking, is_complete: bool, threshold: f64) -> Verdict {
    let Some(was) = old.winner() else {
        return none("the old run has no winner".to_owned());
    };
    let subject = format!("the old winner {}", was.candidate.id);
    let otherwise = |lack: &str| match without_old_winner(old, new, is_complete, threshold) {
        Some(verdict) => verdict.with(&format!("The old winner {} {lack}", was.candidate.id)),
        None => none(format!(
            "{subject} {lack}, and there is nothing else to judge by; `run --compare-to` measures it"
        )),
    };
    let Some(now) = new.row(&was.candidate.id) else {
        return otherwise("is not in the new sweep");
    };
    if is_doubtful(old, was) || (is_doubtful(new, now) && now.status != Status::OverBudget) {
        return none(format!(
            "{subject} was measured only on a shared server; use `run --compare-to`"
        ));
    } else if now
        .state
        .failure
        .as_ref()
        .is_some_and(|fault| fault.cause == Cause::GpusBusy)
    {
        return none(format!("{subject} was not measured: {}", now.note));
    }
    let is_over = now
        .state
        .finding(new.index)
        .is_some_and(|finding| finding.status == Status::OverBudget);
    match (now.status, ratio([was, now])) {
        (Status::Failed | Status::Invalid, _) if now.candidate.only_compared => {
            otherwise("is no longer listed, and no longer runs")
        }
        (Status::Failed | Status::Invalid, _) => {
            lost(format!("{subject} no longer runs: {}", now.note))
        }
        _ if is_over => lost(format!(
            "{subject} no longer meets the budget: {}",
            now.note
        )),
        (_, Some(ratio)) => {
            let error = |row: &Row| row.estimate.as_ref().map(|estimate| estimate.own_error);
            let is_listed = needs_models([was, now]);
            let cure = if is_listed {
                "`rates: auto`, or listed rates on both sides of the capacity"
            } else if error(was) > error(now) {
                "a reference run with a lower search.tolerance"
            } else {
                "a quieter machine, or a longer search.max-trial-time under `run --compare-to`"
            };
            let verdict = weigh((&subject, was), ratio, threshold, cure);
            let [old_rate, new_rate] =
                [was, now].map(|row| row.rate().map(text::figure).unwrap_or_default());
            if !is_listed {
                return verdict.with(&format!("It carried {old_rate} req/s, and now {new_rate}"));
            }
            // Loads far below the capacity leave it uncertain, but it falls at least as much as the speed.
            let by_speed = (verdict.outcome == Outcome::Inconclusive)
                .then(|| speed_ratio([was, now]))
                .flatten()
                .map(|ratio| {
                    weigh(
                        (&format!("the speed of {subject}"), was),
                        ratio,
                        threshold,
                        cure,
                    )
                });
            let lower = by_speed.filter(|verdict| verdict.outcome == Outcome::Regression);
            lower.unwrap_or(verdict).with(&format!(
                "That is by the models fitted to the listed loads, of which it passed {old_rate} req/s, and now {new_rate}"
            ))
        }
        (status, None) => otherwise(&format!("is {} in the new run", status.name())),
    }
}
