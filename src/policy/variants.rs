//! Which candidate a shared server measures next.

use std::collections::BTreeSet;

use super::planner::Planner;
use super::timetable::Timetable;
use crate::domain::{Goal, Job, Task};
use crate::space::StatedLimits;
use crate::store::Run;

/// One of the job's variants, if any is still worth its time. `now` is in seconds since the Unix epoch.
pub fn next_variant(
    planner: &Planner,
    run: &Run,
    job: &Job,
    now: f64,
) -> Option<(usize, Vec<Task>)> {
    let (sweep, states) = (run.sweep(), &run.states);
    if Timetable::of(job).is_some_and(|it| !it.is_worth_screening(now, sweep, states)) {
        return None;
    }
    let planner = planner.with_candidates(&sweep.candidates).screening();
    let stated = StatedLimits::of(&sweep.candidates, states);
    let is_taken = |index: &usize| {
        !job.variants.contains(index) || stated.refusal(&sweep.candidates[*index]).is_some()
    };
    let taken: BTreeSet<usize> = (0..states.len()).filter(is_taken).collect();
    let index = *planner.queue(states, &taken).first()?;
    let workloads = planner.open_workloads(index, &states[index]).into_iter();
    let tasks = workloads.map(|workload| planner.task(states, index, workload, Goal::Search));
    Some((index, tasks.collect()))
}
