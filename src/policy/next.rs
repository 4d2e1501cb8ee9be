//! The order in which a run's steps are considered.

use super::decision::{Action, Decision, Room};
use super::planner::Planner;
use super::situation::Situation;
use crate::domain::{Ending, JobKind};
use crate::store::{Run, RunEvent};

/// The next step. It depends on nothing but its arguments, so a resumed run decides as an unbroken one does. A large
/// sweep can keep it busy for a minute.
pub fn next(planner: &Planner, run: Run, room: Room) -> Decision {
    let mut situation = Situation::new(planner, run, room);
    let action = loop {
        situation.record_what_follows();
        let mut kinds = situation.room.running.values().map(|(kind, _)| kind);
        if let Some(reason) = mixed_gpus(&situation.run) {
            break Action::End(Ending::Refused(reason));
        } else if kinds.any(|kind| *kind != JobKind::Search) {
            // All that follows the search has the machine to itself.
            break Action::Wait;
        } else if let Some(assignment) = situation.interrupted_confirmation() {
            break Action::Start(Box::new(assignment));
        } else if let Some(action) = situation.search() {
            break action;
        } else if !situation.room.running.is_empty() || !situation.room.occupied.is_empty() {
            break Action::Wait;
        } else if !situation.recheck() {
            break match situation.closing_job() {
                Some(assignment) => Action::Start(Box::new(assignment)),
                None if situation.is_out_of_time() => Action::End(Ending::TimeLimit),
                None => Action::End(Ending::Complete),
            };
        }
    };
    situation.decide(action)
}

/// A cluster may give each job another model of GPU, and then the ranking would be one of the nodes.
fn mixed_gpus(run: &Run) -> Option<String> {
    let infos = run.states.iter().flat_map(|state| state.own_infos());
    let mut models = infos.filter_map(|info| info.gpu_model.as_ref());
    let first = models.next()?;
    let other = models.find(|model| *model != first)?;
    Some(format!(
        "candidates ran on {first} and on {other}, so their rates cannot be ranked together; \
         begin a new run on one model, with a --constraint in slurm.sbatch-args or a nodeSelector in the pod"
    ))
}

/// The last entries of a run that ends, once no job is running.
pub fn settle(planner: &Planner, run: Run, ending: Ending) -> Decision {
    let mut situation = Situation::new(planner, run, Room::default());
    situation.record_what_follows();
    situation.decide(Action::End(ending))
}

/// What is expected of the listed candidates that were never started.
pub fn predictions(planner: &Planner, run: &Run) -> Vec<RunEvent> {
    let (sweep, mut events) = (run.sweep(), Vec::new());
    let planner = planner.with_candidates(&sweep.candidates);
    for (candidate, it) in sweep.candidates.iter().enumerate() {
        if run.states[candidate].starts == 0 && it.invalid.is_none() && it.origin.is_none() {
            events.extend((0..sweep.workloads.len()).filter_map(|workload| {
                Some(RunEvent::Predicted {
                    candidate,
                    workload,
                    rate: planner.predict(&run.states, candidate, workload)?,
                })
            }));
        }
    }
    events
}
