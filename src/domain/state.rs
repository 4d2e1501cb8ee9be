//! A candidate's journal, folded into where it stands.

use std::collections::BTreeMap;

use super::{
    Entry, Estimate, Event, Fault, FaultKind, Finding, Fit, GpuUse, Launch, ServerInfo,
    SharingFailure, Status, Trial,
};

/// What was found on a launch. It is kept when the candidate gets its dedicated server, to compare the two.
#[derive(Clone, Debug)]
pub struct Screening {
    pub launch: Launch,
    pub estimate: Estimate,
    pub fit: Option<Fit>,
    pub correction: f64,
}

#[derive(Clone, Debug, Default)]
pub struct WorkloadState {
    pub finding: Option<Finding>,
    /// Absent if the finding comes from a start with the candidate's own flags.
    pub found_on: Option<Launch>,
    pub screening: Option<Screening>,
    /// The rate at which it passed its confirmation.
    pub confirmed: Option<f64>,
    pub had_won: bool,
}

#[derive(Clone, Debug, Default)]
pub struct CandidateState {
    /// The lines of its journal.
    pub entries: usize,
    /// How often it was put on a server, and how many of those were up already.
    pub starts: usize,
    pub joined: usize,
    /// How often its server was stopped or lost before its work was done.
    interruptions: usize,
    /// What the latest start was for, and what the trials that count ran on.
    pub launch: Option<Launch>,
    trials_launch: Option<Launch>,
    /// Whether it has ever been started with its own flags.
    pub had_dedicated_server: bool,
    /// Whether it has ever been started for a confirmation.
    pub was_finalist: bool,
    pub sharing_failures: Vec<(Launch, SharingFailure)>,
    /// Each start that became ready, with the seconds it took.
    pub ready: Vec<(ServerInfo, f64)>,
    pub memory_utilization: Option<f64>,
    pub trials: Vec<Trial>,
    /// How many of the first trials no longer count: they ran on another kind of server, or were retried.
    pub superseded: usize,
    pub workloads: BTreeMap<usize, WorkloadState>,
    pub warnings: Vec<String>,
    pub faults: Vec<Fault>,
    /// Crashes and hangs since the last retry.
    pub breakdowns: usize,
    pub failure: Option<Fault>,
    /// The latest refusal that named a limit, of its dedicated server or of a launch.
    pub stated_limit: Option<Fault>,
    /// Whether `quality.command` has run, and its answer if it gave one.
    pub scored: Option<Option<f64>>,
    pub scoring_s: f64,
    pub set_aside: Option<(Status, String)>,
    pub profiled: Option<bool>,
    /// The line of its journal from which it was last measured anew, so that the jobs before it no longer count.
    pub renewed_at_entry: usize,
    pub gpu_use: Option<GpuUse>,
    /// Seconds for which it held a server, and how many of them went on starting one.
    pub server_s: f64,
    pub starting_s: f64,
    /// The folder of the run that measured it, until this one does.
    pub carried_from: Option<String>,
    /// The starts of earlier runs, and how many of `ready` and of `trials` are theirs.
    carried_launches: usize,
    pub carried_ready: usize,
    pub carried_trials: usize,
    /// By workload, what it had before a recheck.
    pub before_recheck: BTreeMap<usize, Estimate>,
    /// When it was last put on a server.
    pub held_since: f64,
    /// When the last entry was written, if a server was up then, and whether that one was still starting.
    holding: Option<(f64, bool)>,
}

impl CandidateState {
    pub fn apply(&mut self, entry: Entry<Event>) {
        self.entries += 1;
        let previous_at = self.holding.map(|(at, _)| at);
        self.charge_time(&entry);
        match entry.event {
            Event::Starting {
                memory_utilization,
                launch,
                joins,
                confirms,
            } => {
                self.starts += 1;
                self.was_finalist |= confirms;
                self.interruptions += usize::from(self.holding.is_some());
                self.held_since = entry.at;
                self.joined += usize::from(joins.is_some());
                self.had_dedicated_server |= launch.is_none();
                (self.memory_utilization, self.launch) = (memory_utilization, launch);
                self.holding = Some((entry.at, joins.is_none()));
            }
            Event::Ready { info, startup_s } => {
                if std::mem::replace(&mut self.trials_launch, self.launch) != self.launch {
                    self.superseded = self.trials.len();
                }
                self.ready.push((*info, startup_s));
                self.holding = Some((entry.at, false));
            }
            Event::Trial { trial } => {
                self.carried_from = None;
                self.trials.push(Trial {
                    ended_at: entry.at,
                    start: self.starts,
                    ..*trial
                })
            }
            Event::Found { workload, finding } => {
                let state = self.workloads.entry(workload).or_default();
                if let Some(launch) = self.trials_launch {
                    state.screening = finding.estimate.clone().map(|estimate| Screening {
                        fit: finding.fit.clone(),
                        launch,
                        estimate,
                        correction: 1.0,
                    });
                }
                (state.finding, state.found_on, state.confirmed) =
                    (Some(*finding), self.trials_launch, None);
            }
            Event::Corrected { workload, factor } => {
                if let Some(WorkloadState {
                    finding: Some(finding),
                    screening: Some(screening),
                    ..
                }) = self.workloads.get_mut(&workload)
                {
                    screening.correction = factor;
                    finding.estimate = Some(screening.estimate.scaled(factor));
                }
            }
            Event::Withdrawn { setback, fault } => {
                self.stated_limit = fault
                    .filter(Fault::states_limit)
                    .or(self.stated_limit.take());
                self.sharing_failures
                    .extend(self.launch.map(|launch| (launch, setback)));
                self.superseded = self.trials.len();
                self.workloads.clear();
            }
            Event::Confirmed {
                workload,
                rate,
                had_won,
            } => {
                let state = self.workloads.entry(workload).or_default();
                (state.confirmed, state.had_won) = (Some(rate), had_won);
            }
            Event::Scored { score } => {
                (self.scored, self.scoring_s) =
                    (Some(score), previous_at.map_or(0.0, |at| entry.at - at))
            }
            Event::Reinstated => self.set_aside = None,
            Event::SetAside { status, reason } => self.set_aside = Some((status, reason)),
            Event::Warning { text } => self.warnings.push(text),
            Event::Fault { fault } => {
                self.breakdowns += usize::from(!matches!(
                    fault.kind,
                    FaultKind::PortTaken | FaultKind::Changed
                ));
                self.stated_limit = Some(fault.clone())
                    .filter(Fault::states_limit)
                    .or(self.stated_limit.take());
                self.faults.push(fault);
            }
            Event::MemoryLowered { memory_utilization } => self.lower_memory(memory_utilization),
            Event::Failed { fault } => self.failure = Some(fault),
            Event::Retry => self.retry(),
            Event::Carried { from } => {
                self.carried_from.get_or_insert(from);
                self.carried_launches = self.starts - self.joined;
                (self.carried_ready, self.carried_trials) = (self.ready.len(), self.trials.len());
                (self.server_s, self.starting_s, self.holding) = (0.0, 0.0, None);
                self.before_recheck.clear();
                self.interruptions = 0;
                self.profiled = None;
            }
            Event::Recheck => {
                self.renewed_at_entry = self.entries;
                let workloads = std::mem::take(&mut self.workloads).into_iter();
                self.before_recheck = workloads
                    .filter_map(|(workload, state)| Some((workload, state.finding?.estimate?)))
                    .collect();
                (self.superseded, self.carried_from) = (self.trials.len(), None);
            }
            Event::Outdated => {
                *self = CandidateState {
                    entries: self.entries,
                    renewed_at_entry: self.entries,
                    superseded: self.trials.len(),
                    trials: std::mem::take(&mut self.trials),
                    carried_trials: self.carried_trials,
                    server_s: self.server_s,
                    starting_s: self.starting_s,
                    starts: self.launches(),
                    ..CandidateState::default()
                }
            }
            Event::Profiled { saved } => self.profiled = Some(saved),
            Event::Stopped {
                gpu_use,
                interrupted,
            } => {
                self.interruptions += usize::from(interrupted);
                self.gpu_use = gpu_use
                    .into_iter()
                    .chain(self.gpu_use.take())
                    .reduce(GpuUse::worse);
                self.holding = None;
            }
        }
    }

    fn charge_time(&mut self, entry: &Entry<Event>) {
        // A start that follows no stop follows a kill, and the time in between was not spent on a server.
        if let Some((since, starting)) = self.holding
            && !matches!(
                entry.event,
                Event::Starting { .. }
                    | Event::Retry
                    | Event::Corrected { .. }
                    | Event::SetAside { .. }
                    | Event::Reinstated
                    | Event::Carried { .. }
                    | Event::Recheck
                    | Event::Outdated
            )
        {
            self.server_s += entry.at - since;
            self.starting_s += if starting { entry.at - since } else { 0.0 };
            self.holding = Some((entry.at, starting));
        }
    }

    fn lower_memory(&mut self, memory_utilization: f64) {
        self.memory_utilization = Some(memory_utilization);
        self.superseded = self.trials.len();
        // What another server showed still holds.
        let launch = self.launch;
        self.workloads.retain(|_, state| {
            state
                .screening
                .as_ref()
                .is_some_and(|it| Some(it.launch) != launch)
        });
        for state in self
            .workloads
            .values_mut()
            .filter(|state| state.found_on == launch)
        {
            (state.finding, state.confirmed) = (None, None);
        }
        self.breakdowns = self.breakdowns.saturating_sub(1);
    }

    fn retry(&mut self) {
        let ran_out = self
            .failure
            .as_ref()
            .map(|fault| fault.kind == FaultKind::OutOfMemory);
        self.memory_utilization.take_if(|_| ran_out == Some(true));
        // Trials whose requests failed would only lead to the same finding again.
        if ran_out != Some(false) {
            (self.superseded, self.workloads) = (self.trials.len(), BTreeMap::new());
        }
        (self.failure, self.breakdowns, self.holding) = (None, 0, None);
        self.stated_limit = None;
        self.scored.take_if(|score| score.is_none());
    }

    /// Whether it ended in a fault, in errors that do not depend on the load, or without a score that was due.
    pub fn has_failed(&self) -> bool {
        let mut findings = self
            .workloads
            .values()
            .flat_map(|workload| &workload.finding);
        self.failure.is_some()
            || self.scored == Some(None)
            || findings.any(|finding| finding.status == Status::Failed)
    }

    /// Of this many workloads, those for which it can still get a final finding and has none.
    pub fn open_workloads(&self, workloads: usize) -> impl Iterator<Item = usize> {
        let is_possible = self.failure.is_none() && self.set_aside.is_none();
        (0..workloads).filter(move |workload| {
            is_possible && self.finding(*workload).is_none_or(|it| it.cut_short)
        })
    }

    /// Whether the time limit ended one of its searches.
    pub fn was_cut_short(&self) -> bool {
        let mut findings = self.workloads.values().flat_map(|it| &it.finding);
        findings.any(|finding| finding.cut_short)
    }

    /// How often this run started a server for it.
    pub fn launches(&self) -> usize {
        self.starts - self.joined - self.carried_launches
    }

    /// Its starts that a signal, a kill, the time limit or a fault made it repeat. One that is still up counts as lost.
    pub fn lost_starts(&self) -> usize {
        let restarts = self
            .faults
            .len()
            .saturating_sub(self.failure.iter().count());
        restarts + self.interruptions + usize::from(self.is_holding())
    }

    /// What this run's dedicated servers said.
    pub fn own_infos(&self) -> impl Iterator<Item = &ServerInfo> {
        self.ready[self.carried_ready..]
            .iter()
            .map(|(info, _)| info)
    }

    /// Whether its journal ends while a server is starting.
    pub fn is_starting(&self) -> bool {
        self.holding.is_some_and(|(_, starting)| starting)
    }

    /// Whether its journal ends while a server is up.
    pub fn is_holding(&self) -> bool {
        self.holding.is_some()
    }

    pub fn finding(&self, workload: usize) -> Option<&Finding> {
        self.workloads.get(&workload)?.finding.as_ref()
    }

    /// The launch that its finding comes from, if that was not its dedicated server.
    pub fn found_on(&self, workload: usize) -> Option<Launch> {
        self.workloads.get(&workload)?.found_on
    }

    pub fn screening(&self, workload: usize) -> Option<&Screening> {
        self.workloads.get(&workload)?.screening.as_ref()
    }

    /// Its estimate, if it may be ranked.
    pub fn ranked(&self, workload: usize) -> Option<&Estimate> {
        let may_win = self.failure.is_none() && self.set_aside.is_none();
        self.finding(workload)?.ranked().filter(|_| may_win)
    }

    /// Whether it won before a what-if, and its confirmation still holds.
    pub fn had_won(&self, workload: usize) -> bool {
        self.workloads
            .get(&workload)
            .is_some_and(|state| state.had_won && state.confirmed.is_some())
    }

    pub fn confirmed(&self, workload: usize) -> Option<f64> {
        self.workloads.get(&workload)?.confirmed
    }

    /// The trials that count for a workload.
    pub fn trials_of(&self, workload: usize) -> impl DoubleEndedIterator<Item = &Trial> + Clone {
        self.trials[self.superseded..]
            .iter()
            .filter(move |trial| trial.plan.workload == workload)
    }

    /// What the latest start said.
    pub fn info(&self) -> Option<&ServerInfo> {
        self.ready.last().map(|(info, _)| info)
    }

    pub fn startup_s(&self) -> Option<f64> {
        self.ready.last().map(|(_, seconds)| *seconds)
    }
}
