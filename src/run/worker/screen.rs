//! Takes a launch through its variants, and gives it up when it cannot stand in for them.

use anyhow::Result;

use super::{Halt, Worker};
use crate::domain::{
    Cause, Entry, Event, Fault, FaultKind, Launch, Server, ServerInfo, Sharing, SharingFailure,
    Task,
};
use crate::policy::{Policy, Timetable};
use crate::run::Update;
use crate::store::{CandidateJournal, Run};

/// Chosen: below this utilisation a launch would lack more than a few percent of its variants' own KV cache.
const LEAST_SHARED_MEMORY: f64 = 0.95;

impl<S: Server> Worker<'_, S> {
    pub(super) async fn screen(
        &mut self,
        launch: Launch,
        info: &ServerInfo,
        startup_s: f64,
    ) -> Result<(), Halt> {
        let (workspace, mut warmed) = (self.workspace, Vec::new());
        let policy = Policy::new(&Run::read(workspace.folder.clone())?, &workspace.demands);
        let timetable = Timetable::of(&self.job);
        loop {
            let limits = match launch.sharing {
                Sharing::Start => self.server.set_limits(self.job.candidate.variant()).await,
                Sharing::CompileCache => Ok(()),
            };
            match limits {
                // The server goes on as it was, and can still screen the others.
                Err(fault) if fault.states_limit() => drop(self.recover(fault)?),
                limits => {
                    limits?;
                    let served = self.job.candidate.served_on(launch, info);
                    self.note_ready(&served, startup_s)?;
                    // The job was timed before anyone knew how long a start takes, or who leads.
                    if let Some(timetable) = &timetable {
                        let run = Run::read(workspace.folder.clone())?;
                        self.job.search_until = Some(timetable.screen_until(
                            workspace.clock.now(),
                            run.sweep(),
                            &run.states,
                        ));
                    }
                    self.measure(&served, startup_s, &mut warmed).await?;
                }
            }
            let Some((index, tasks)) = self.next_variant(&policy).await? else {
                return Ok(());
            };
            self.move_on(index, tasks)?;
        }
    }

    async fn next_variant(&self, policy: &Policy) -> Result<Option<(usize, Vec<Task>)>> {
        let workspace = self.workspace;
        if self.job.variants.is_empty() {
            return Ok(None);
        }
        // Other jobs may have found a better leader meanwhile.
        let (policy, run) = (policy.clone(), Run::read(workspace.folder.clone())?);
        let (job, now) = (self.job.clone(), workspace.clock.now());
        let choosing = tokio::task::spawn_blocking(move || policy.next_variant(&run, &job, now));
        // Planning a large sweep takes a minute, which must not come out of the finalist's time.
        tokio::select! {
            chosen = choosing => Ok(chosen?),
            () = workspace.clock.reach(self.job.search_until) => Ok(None),
        }
    }

    /// Hands the running server to another variant.
    fn move_on(&mut self, index: usize, tasks: Vec<Task>) -> Result<()> {
        let (candidate, memory_utilization) = (
            self.workspace.candidates()?[index].clone(),
            self.memory_utilization(),
        );
        let journal = CandidateJournal::open(&self.workspace.folder, &candidate.id)?;
        self.record(Event::Stopped {
            gpu_use: self.server.gpu_use(),
            interrupted: false,
        })?;
        self.screened.push(self.job.candidate.id.clone());
        self.job.variants.retain(|other| *other != index);
        (self.job.candidate, self.job.tasks, self.journal) = (candidate, tasks, journal);
        self.record(Event::Starting {
            memory_utilization,
            launch: self.job.launch,
            joins: Some(self.lead.clone()),
            confirms: false,
        })
    }

    /// Only the variants with the launch's own token budget go on here.
    pub(super) fn leave_cramped_launch(&mut self) -> Result<()> {
        let (candidates, budget) = (
            self.workspace.candidates()?,
            self.job.launch.and_then(|launch| launch.tokens),
        );
        self.job
            .variants
            .retain(|index| candidates[*index].variant().tokens == budget);
        self.workspace.tell(Update::Note(&format!(
            "{}: the shared server leaves too little KV cache for it, so it gets a smaller one",
            self.job.candidate.id
        )));
        self.record(Event::Withdrawn {
            setback: SharingFailure::Oversized,
            fault: None,
        })
    }

    /// `None` if the candidate's dedicated server would meet this fault too, or another try of the launch may not.
    pub(super) fn setback(
        &self,
        fault: &Fault,
        lower_memory: Option<f64>,
    ) -> Option<SharingFailure> {
        self.job.launch?;
        match (fault.kind, &fault.cause) {
            (_, Cause::Plugin) => Some(SharingFailure::Unsupported),
            (FaultKind::Changed | FaultKind::PortTaken, _) => None,
            (FaultKind::OutOfMemory, _) if lower_memory >= Some(LEAST_SHARED_MEMORY) => None,
            (
                FaultKind::OutOfMemory | FaultKind::Refused,
                Cause::Unknown | Cause::NotReady | Cause::MostSequences(_),
            ) => Some(SharingFailure::Oversized),
            (_, Cause::Unknown) => Some(SharingFailure::Broken),
            _ => None,
        }
    }

    pub(super) fn leave_launch(&mut self, setback: SharingFailure, fault: &Fault) -> Result<()> {
        match setback {
            SharingFailure::Oversized => self.workspace.tell(Update::Note(&format!(
                "{}: the shared server is too large, so it is split: {fault}",
                self.lead
            ))),
            SharingFailure::Broken => self.warn(format!(
                "a shared server broke down, so its candidates get their own: {fault}"
            ))?,
            SharingFailure::Unsupported => {
                self.warn(format!(
                    "servers cannot be shared, so each candidate gets its own: {fault}"
                ))?;
                // A server that has misled us once may have done so before.
                for id in &self.screened {
                    let (at, event) = (
                        self.workspace.clock.now(),
                        Event::Withdrawn {
                            setback,
                            fault: None,
                        },
                    );
                    CandidateJournal::open(&self.workspace.folder, id)?
                        .append(Entry { at, event })?;
                }
            }
        }
        self.record(Event::Withdrawn {
            setback,
            fault: Some(fault.clone()),
        })
    }
}
