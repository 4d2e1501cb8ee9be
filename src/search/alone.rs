//! Requests sent one at a time. They give the workload's time scale, and show cheaply when no rate can pass.

use super::candidate::Step;
use super::context::Context;
use crate::domain::{Finding, Load, Purpose, Status, Trial, TrialPlan, TrialRun, Verdict, text};

/// Enough to show that a good part of a mixed workload misses the budget even on an idle server.
const MANY: usize = 40;

fn plan(context: &Context, requests: usize, trials: &[&Trial]) -> Step {
    let seed = context.seed(Purpose::Alone, trials);
    Step::Trial(TrialPlan::counted(
        context.task.workload,
        Purpose::Alone,
        Load::Users(1),
        seed,
        requests,
    ))
}

/// The first steps of every search. `None` once the search proper may begin.
pub fn opening(context: &Context, runs: &[&TrialRun]) -> Option<Step> {
    let trials: Vec<&Trial> = runs.iter().map(|run| &run.trial).collect();
    let alone: Vec<&TrialRun> = runs
        .iter()
        .copied()
        .filter(|run| run.trial.plan.purpose == Purpose::Alone)
        .collect();
    let shapes = &context.demand.traffic.shapes;
    let equal_lengths = shapes
        .windows(2)
        .take(1000)
        .all(|pair| (pair[0].input, pair[0].output) == (pair[1].input, pair[1].output));
    match alone[..] {
        [] => Some(plan(context, 1, &trials)),
        [first] if first.trial.judgement.within_budget() => None,
        [_] => Some(plan(context, if equal_lengths { 4 } else { 12 }, &trials)),
        [_, second, ..] if second.trial.completed == 0 => {
            let cause = second
                .measurement
                .first_error
                .as_deref()
                .unwrap_or("no answer");
            Some(Step::Found(Finding::without_rate(
                Status::Failed,
                format!("every request failed: {cause}"),
            )))
        }
        // One slow answer may be the host's doing, so every one of them has to miss.
        [_, second, ..] => best_miss(context, second).map(|_| hopeless(context, second)),
    }
}

/// For a search that is heading for an idle server without a pass. `None` if an idle server does meet the budget.
pub fn last_resort(context: &Context, runs: &[&TrialRun]) -> Option<Step> {
    let trials: Vec<&Trial> = runs.iter().map(|run| &run.trial).collect();
    match runs
        .iter()
        .find(|run| run.trial.plan.purpose == Purpose::Alone && run.trial.plan.max_requests == MANY)
    {
        None if MANY as f64 * super::context::latency_s(&trials) > context.settings.max_trial_s => {
            None
        }
        None => Some(plan(context, MANY, &trials)),
        Some(run) => (run.trial.judgement.verdict == Verdict::Fail || run.trial.judgement.erring)
            .then(|| hopeless(context, run)),
    }
}

/// A limit that even the quickest request missed, with that request's latency.
pub fn best_miss(context: &Context, run: &TrialRun) -> Option<(String, f64)> {
    context.slo().limits.iter().find_map(|limit| {
        let values = run
            .measurement
            .records
            .iter()
            .filter_map(|record| record.value(limit.metric));
        let best = values
            .map(f64::from)
            .reduce(f64::min)
            .or_else(|| Some(run.trial.metrics.get(&limit.column())? / 1e3))?;
        (best > limit.max_s()).then(|| (limit.to_string(), best))
    })
}

fn hopeless(context: &Context, run: &TrialRun) -> Step {
    let trial = &run.trial;
    if trial.judgement.erring {
        let cause = run.measurement.first_error.as_deref().unwrap_or_default();
        let note = format!(
            "{} of {} requests failed on an idle server: {cause}",
            trial.failed,
            trial.failed + trial.completed
        );
        return Step::Found(Finding::without_rate(Status::Failed, note));
    }
    let tightest = || {
        let limit = context
            .slo()
            .limits
            .iter()
            .find(|limit| Some(limit.key()) == trial.judgement.binding)?;
        Some((limit.to_string(), trial.metrics.get(&limit.column())? / 1e3))
    };
    let note = match best_miss(context, run).or_else(tightest) {
        Some((limit, best_s)) => {
            format!(
                "one request at a time already misses {limit}; the best seen was {}",
                text::duration(best_s)
            )
        }
        None => "one request at a time already misses the budget".to_owned(),
    };
    Step::Found(Finding::without_rate(Status::OverBudget, note))
}
