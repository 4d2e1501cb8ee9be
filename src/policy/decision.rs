//! What the policy is told beyond the journals, and what it answers.

use std::collections::{BTreeMap, BTreeSet};

use super::timetable::Timetable;
use crate::domain::{Ending, Event, Job, JobKind};
use crate::store::RunEvent;

/// What the rest of a run means for one of its servers.
#[derive(Clone, Default)]
pub struct OtherServers {
    pub jobs: Vec<JobKind>,
    pub have_winner: bool,
    /// Whether one has a rate that owes nothing to an earlier run.
    pub have_new_rate: bool,
    /// The best of all for all workloads together, if it is this server's.
    pub shared_setting: Option<usize>,
}

/// The present state of the executor and the clock.
#[derive(Clone, Default)]
pub struct Room {
    /// Seconds since the Unix epoch.
    pub now: f64,
    pub timetable: Option<Timetable>,
    /// The running jobs by their first candidate, each with the variants that may follow it.
    pub running: BTreeMap<usize, (JobKind, Vec<usize>)>,
    /// Where only one of several `servers` is looked at.
    pub others: Option<OtherServers>,
    /// By a server's number of GPUs, how many can run at a time.
    pub slots: BTreeMap<u32, usize>,
    /// The numbers of GPUs for which our own jobs leave no room, and those for which someone else leaves none.
    pub full: BTreeSet<u32>,
    pub occupied: BTreeSet<u32>,
}

impl Room {
    pub(super) fn all_jobs(&self) -> impl Iterator<Item = JobKind> {
        let own = self.running.values().map(|(kind, _)| *kind);
        own.chain(self.others.iter().flat_map(|it| it.jobs.iter().copied()))
    }

    pub(super) fn slots(&self, gpus: u32) -> usize {
        self.slots.get(&gpus).copied().unwrap_or(1)
    }

    /// Whether a running job may write this candidate's journal.
    pub(super) fn holds(&self, index: usize) -> bool {
        let mut jobs = self.running.iter();
        jobs.any(|(first, (_, variants))| *first == index || variants.contains(&index))
    }
}

#[derive(Debug, PartialEq)]
pub struct Assignment {
    pub index: usize,
    pub job: Job,
    /// The candidates that cannot start while this one cannot, itself among them.
    pub waiting: Vec<usize>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Start(Box<Assignment>),
    /// Until a job ends or a GPU comes free.
    Wait,
    End(Ending),
}

/// The entries go into the journals first, and then the action is taken.
#[derive(Debug)]
pub struct Decision {
    pub run_events: Vec<RunEvent>,
    pub events: Vec<(usize, Event)>,
    pub action: Action,
}

impl Decision {
    pub(super) fn to(action: Action) -> Decision {
        Decision {
            run_events: Vec::new(),
            events: Vec::new(),
            action,
        }
    }
}
