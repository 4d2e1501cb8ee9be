//! The order in which one server's steps are considered.

use super::decision::{Action, Decision, Room};
use super::planner::Planner;
use super::situation::Situation;
use crate::domain::{Ending, JobKind};
use crate::store::{Run, RunEvent};

pub fn next(planner: &Planner, run: Run, room: Room) -> Decision {
    let mut situation = Situation::new(planner, run, room);
    let action = loop {
        situation.record_what_follows();
        if situation
            .room
            .all_jobs()
            .any(|kind| kind != JobKind::Search)
        {
            // All that follows the search has the machine to itself.
            break Action::Wait;
        } else if let Some(assignment) = situation.interrupted_confirmation() {
            break Action::Start(Box::new(assignment));
        } else if let Some(action) = situation.search() {
            break action;
        } else if situation.room.all_jobs().count() > 0 || !situation.room.occupied.is_empty() {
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

pub fn settle(planner: &Planner, run: Run, ending: Ending) -> Decision {
    let mut situation = Situation::new(planner, run, Room::default());
    situation.record_what_follows();
    situation.decide(Action::End(ending))
}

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
