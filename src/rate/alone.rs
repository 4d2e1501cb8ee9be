//! Requests sent one at a time. They give the workload's time scale, and show cheaply when no rate can pass.

use super::context::Context;
use super::step::Step;
use crate::domain::{Finding, Flaw, Load, Purpose, Status, Trial, TrialPlan, TrialRun, text};

/// Chosen: enough lone requests to tell a slow or short answer from a slow or short server.
const SEVERAL: usize = 12;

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
    // Shorter answers under load may be chance, until several lone ones show their usual length.
    let lone_answer = alone
        .first()
        .and_then(|run| run.trial.judgement.answer_share);
    let (_, share) = lone_answer.unwrap_or_default();
    let is_known = !context.task.background.answers.is_empty()
        || alone
            .iter()
            .any(|run| run.trial.plan.max_requests == SEVERAL);
    let is_shorter = |trial: &&Trial| trial.judgement.falls_short_of(share);
    if !is_known && trials[alone.len()..].iter().any(is_shorter) {
        return Some(plan(context, SEVERAL, &trials));
    }
    let failed = |note| Some(Step::Found(Finding::without_rate(Status::Failed, note)));
    match alone[..] {
        [] => Some(plan(context, 1, &trials)),
        [first, ..] if first.trial.judgement.within_budget() => None,
        [_] => Some(plan(
            context,
            if equal_lengths { 4 } else { SEVERAL },
            &trials,
        )),
        [_, second, ..] if second.trial.completed == 0 => {
            let cause = second.measurement.first_error.as_deref();
            failed(format!(
                "every request failed: {}",
                cause.unwrap_or("no answer")
            ))
        }
        [_, second, ..] if second.trial.judgement.flaw == Some(Flaw::Buffered) => {
            failed(Flaw::Buffered.to_string())
        }
        // One slow answer may be the host's doing, so every one of them has to miss.
        [_, second, ..] => hopeless(context, second).map(Step::Found),
    }
}

/// The finding if even the quickest of these lone requests missed a limit.
pub fn hopeless(context: &Context, run: &TrialRun) -> Option<Finding> {
    context.slo().limits.iter().find_map(|limit| {
        let covered = run
            .measurement
            .records
            .iter()
            .filter(|record| limit.covers(record.class));
        // A rare class may have had only one of them.
        covered.clone().nth(usize::from(limit.class.is_some()))?;
        let best = covered
            .filter_map(|record| record.value(limit.metric))
            .map(f64::from)
            .reduce(f64::min)
            .or_else(|| Some(run.trial.metrics.get(&limit.column())? / 1e3))?;
        let seen = text::duration(best);
        let note =
            format!("one request at a time already misses {limit}; the best seen was {seen}");
        (best > limit.max_s()).then(|| Finding::over_budget(limit, note))
    })
}
