//! A copy of the run on which one decision is worked out, and what starts and time it has left.

use std::collections::BTreeSet;
use std::ops::Range;

use super::decision::{Action, Decision, Room};
use super::planner::Planner;
use super::time_left::has_unfinished_search;
use crate::conclude::standings;
use crate::config::Sweep;
use crate::domain::{Candidate, Entry, Event, JobKind};
use crate::store::{Run, RunEvent};

pub(super) struct Situation {
    pub run: Run,
    pub planner: Planner,
    pub room: Room,
    /// Whether something worth doing was passed over for want of time.
    pub lacks_time: bool,
    run_events: Vec<RunEvent>,
    events: Vec<(usize, Event)>,
}

impl Situation {
    pub fn new(planner: &Planner, run: Run, room: Room) -> Situation {
        Situation {
            planner: planner.with_candidates(&run.sweep().candidates),
            run,
            room,
            lacks_time: false,
            run_events: Vec::new(),
            events: Vec::new(),
        }
    }

    pub fn decide(self, action: Action) -> Decision {
        Decision {
            run_events: self.run_events,
            events: self.events,
            action,
        }
    }

    fn record(&mut self, event: RunEvent) {
        self.run_events.push(event.clone());
        let at = self.room.now;
        self.run.apply(Entry { at, event });
    }

    /// For a candidate that no job holds.
    pub fn append(&mut self, index: usize, event: Event) {
        self.events.push((index, event.clone()));
        let at = self.room.now;
        self.run.states[index].apply(Entry { at, event });
    }

    pub fn warn_once(&mut self, text: String) {
        if !self.run.warnings.contains(&text) {
            self.record(RunEvent::Warning { text });
        }
    }

    /// Returns its index, which it may have already.
    pub fn add(&mut self, candidate: Candidate) -> usize {
        let mut known = self.candidates().iter();
        if let Some(index) = known.position(|other| other.is_same(&candidate)) {
            return index;
        }
        let candidate = Box::new(candidate);
        self.record(RunEvent::Added { candidate });
        self.planner = self.planner.with_candidates(self.candidates());
        self.run.states.len() - 1
    }

    pub fn sweep(&self) -> &Sweep {
        self.run.sweep()
    }

    pub fn candidates(&self) -> &[Candidate] {
        &self.sweep().candidates
    }

    pub fn candidate(&self, index: usize) -> &Candidate {
        &self.candidates()[index]
    }

    pub fn indices(&self) -> Range<usize> {
        0..self.run.states.len()
    }

    pub fn workloads(&self) -> Range<usize> {
        0..self.sweep().workloads.len()
    }

    pub fn leader(&self, workload: usize) -> Option<usize> {
        let order = standings(&self.run, workload);
        order.first().copied()
    }

    pub fn has_had(&self, index: usize, kind: JobKind) -> bool {
        self.run.jobs_of(index).any(|had| had == kind)
    }

    /// The candidates that are in a running job, or have had their search.
    pub fn taken(&self) -> BTreeSet<usize> {
        let is_taken =
            |index: &usize| self.room.holds(*index) || self.has_had(*index, JobKind::Search);
        self.indices().filter(is_taken).collect()
    }

    pub fn open_workloads(&self, index: usize) -> Vec<usize> {
        self.planner.open_workloads(index, &self.run.states[index])
    }

    /// A running job's starts are read only when it ends, and it has made at least one.
    pub fn starts_left(&self) -> usize {
        let most = self.run.most_starts().unwrap_or(usize::MAX);
        most.saturating_sub(self.run.chosen_starts() + self.room.running.len())
    }

    /// Those that are not kept for finalists.
    pub fn spare_starts(&self) -> usize {
        let (auto, workloads) = (self.sweep().auto.as_ref(), self.workloads().len());
        let reserved = auto.map_or(0, |auto| auto.reserved_starts(workloads));
        self.starts_left()
            .saturating_sub(reserved + usize::from(self.sweep().profile))
    }

    pub fn is_added(&self, index: usize) -> bool {
        let auto = self.sweep().auto.as_ref();
        auto.is_some_and(|auto| index >= auto.first)
    }

    /// A candidate that the run began with may take a finalist's start.
    pub fn has_start_for(&self, index: usize) -> bool {
        let kept = if self.is_added(index) {
            self.workloads().len()
        } else {
            0
        };
        self.starts_left() > kept
    }

    pub fn has_time_to_search(&self) -> bool {
        let (Some(timetable), states) = (&self.room.timetable, &self.run.states) else {
            return true;
        };
        let until = if self.leader(0).is_some() || !self.room.running.is_empty() {
            timetable.search_until(self.sweep(), states)
        } else {
            timetable.deadline
        };
        timetable.is_worth_starting(self.room.now, until, states)
    }

    pub fn has_time_to_start(&self, index: usize) -> bool {
        let ready_at = self.room.now + self.run.states[index].startup_s().unwrap_or(0.0);
        let timetable = self.room.timetable.as_ref();
        timetable.is_none_or(|timetable| ready_at + 1.0 < timetable.deadline)
    }

    pub fn is_out_of_time(&self) -> bool {
        self.room.timetable.is_some() && (self.lacks_time || has_unfinished_search(&self.run))
    }
}
