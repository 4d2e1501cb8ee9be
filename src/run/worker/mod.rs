//! Does one job on one server, and answers by appending to its candidates' journals.

mod measure;
mod screen;

use anyhow::Result;

use super::workspace::{Update, Workspace};
use crate::domain::{
    Entry, Event, Fault, FaultKind, Goal, Job, Server, ServerInfo, Sharing, mask, text,
};
use crate::store::CandidateJournal;

const MOST_PORT_CLASHES: usize = 3;

/// Why work on a server ended early.
enum Halt {
    Fault(Fault),
    Store(anyhow::Error),
}

impl From<Fault> for Halt {
    fn from(fault: Fault) -> Halt {
        Halt::Fault(fault)
    }
}

impl From<anyhow::Error> for Halt {
    fn from(error: anyhow::Error) -> Halt {
        Halt::Store(error)
    }
}

struct Worker<'a, S> {
    workspace: &'a Workspace,
    /// On a shared server, it and the journal move on from one variant to the next.
    job: Job,
    server: &'a mut S,
    journal: CandidateJournal,
    /// The candidate that the job began with, and those that it has moved on from.
    lead: String,
    screened: Vec<String>,
}

/// Fails only if the run folder cannot be written. The server is gone when this returns.
pub async fn work<S: Server>(workspace: &Workspace, job: &Job, server: &mut S) -> Result<()> {
    let mut worker = Worker {
        workspace,
        job: job.clone(),
        lead: job.candidate.id.clone(),
        screened: Vec::new(),
        server,
        journal: CandidateJournal::open(&workspace.folder, &job.candidate.id)?,
    };
    // A job that a scheduler runs again may find that its candidate has failed in the meantime.
    let mut again = worker.journal.state.failure.is_none();
    while again && !workspace.is_interrupted() {
        let outcome = tokio::select! {
            biased;
            () = workspace.interrupted() => Ok(()),
            () = workspace.clock.reach(job.deadline) => Ok(()),
            outcome = worker.serve() => outcome,
        };
        let gpu_use = worker.server.stop().await;
        again = match outcome {
            Err(Halt::Store(error)) => return Err(error),
            // Whoever signalled us may have signalled the server too, and then its end is no fault.
            Err(Halt::Fault(fault)) if !workspace.is_interrupted() => worker.recover(fault)?,
            _ => false,
        };
        worker.pass_on_warnings()?;
        let interrupted = workspace.is_interrupted()
            || job.deadline.is_some_and(|at| workspace.clock.now() >= at);
        worker.record(Event::Stopped {
            gpu_use,
            interrupted,
        })?;
    }
    Ok(())
}

impl<S: Server> Worker<'_, S> {
    fn record(&mut self, event: Event) -> Result<()> {
        self.journal.append(Entry {
            at: self.workspace.clock.now(),
            event: event.clone(),
        })?;
        self.workspace
            .tell(Update::Event(&self.job.candidate.id, &event));
        Ok(())
    }

    fn warn(&mut self, text: String) -> Result<()> {
        let repeated = self
            .journal
            .state
            .warnings
            .iter()
            .any(|earlier| text::gist(earlier) == text::gist(&text));
        if repeated {
            Ok(())
        } else {
            self.record(Event::Warning {
                text: mask::masked(&text),
            })
        }
    }

    fn pass_on_warnings(&mut self) -> Result<()> {
        self.server
            .take_warnings()
            .into_iter()
            .try_for_each(|text| self.warn(text))
    }

    fn memory_steps(&self) -> &'static [f64] {
        self.job
            .candidate
            .engine()
            .memory_steps(self.job.version.as_deref())
    }

    fn memory_utilization(&self) -> Option<f64> {
        let first = self.job.memory_ceiling.unwrap_or(self.memory_steps()[0]);
        let state = &self.journal.state;
        // What a launch needed says little about a smaller server.
        let earlier = if state.launch == self.job.launch {
            state.memory_utilization
        } else {
            None
        };
        self.job
            .candidate
            .finds_memory()
            .then(|| earlier.unwrap_or(first))
    }

    /// Records a fault, and returns whether another start is worth its time.
    fn recover(&mut self, fault: Fault) -> Result<bool> {
        if self.job.profile_rate.is_some() {
            self.warn(format!("no profiler trace was saved: {fault}"))?;
            return self
                .record(Event::Profiled { saved: false })
                .map(|()| false);
        }
        let lower = self.memory_utilization().and_then(|now| {
            self.memory_steps()
                .iter()
                .copied()
                .find(|step| *step < now - 1e-9)
        });
        if let Some(setback) = self.setback(&fault, lower) {
            return self.leave_launch(setback, &fault).map(|()| false);
        }
        self.record(Event::Fault {
            fault: fault.clone(),
        })?;
        let state = &self.journal.state;
        let again = match (fault.kind, lower) {
            (FaultKind::Changed, _) => return Ok(false),
            (FaultKind::OutOfMemory, Some(memory_utilization)) => {
                return self
                    .record(Event::MemoryLowered { memory_utilization })
                    .map(|()| true);
            }
            // Running out under load may be chance, but a start needs the same memory every time.
            (FaultKind::OutOfMemory, None) => {
                state.ready.len() == state.starts && state.breakdowns < 2
            }
            (FaultKind::Crash | FaultKind::Hang, _) => state.breakdowns < 2,
            (FaultKind::PortTaken, _) => {
                state
                    .faults
                    .iter()
                    .filter(|fault| fault.kind == FaultKind::PortTaken)
                    .count()
                    < MOST_PORT_CLASHES
            }
            (FaultKind::Refused | FaultKind::SetUp, _) => false,
        };
        if !again {
            self.record(Event::Failed { fault })?;
        }
        Ok(again)
    }

    async fn serve(&mut self) -> Result<(), Halt> {
        let (launch, memory_utilization) = (self.job.launch, self.memory_utilization());
        self.record(Event::Starting {
            memory_utilization,
            launch,
            joins: None,
            confirms: self.job.tasks.iter().any(|it| it.goal == Goal::Confirm),
        })?;
        let (clock, job) = (self.workspace.clock, &self.job);
        // A challenger that is still starting must not use up the time kept for the leader's confirmation.
        let is_challenger = job.tasks.iter().any(|task| task.rate_to_beat.is_some());
        let too_late = if is_challenger {
            job.search_until
        } else {
            None
        };
        let began = clock.now();
        let info = tokio::select! {
            info = self.start(memory_utilization) => info?,
            () = clock.reach(too_late) => return Ok(()),
        };
        // The next start will find the model on disk.
        let startup_s = clock.now() - began - info.download_s;
        match launch {
            Some(launch) => self.screen(launch, &info, startup_s).await,
            None => {
                self.note_ready(&info, startup_s)?;
                self.measure(&info, startup_s, &mut Vec::new()).await
            }
        }
    }

    async fn start(&mut self, memory_utilization: Option<f64>) -> Result<ServerInfo, Fault> {
        let (job, candidate) = (
            &self.job,
            self.job.candidate.with_memory(memory_utilization),
        );
        let info = match job.launch {
            Some(launch) if launch.sharing == Sharing::Start => {
                self.server
                    .start_shared(&candidate.launched_as(launch))
                    .await?
            }
            Some(launch) => self.server.start(&candidate.launched_as(launch)).await?,
            None => self.server.start(&candidate).await?,
        };
        if let Some((before, now)) = job
            .version
            .as_ref()
            .zip(info.version.as_ref())
            .filter(|(before, now)| before != now)
        {
            let engine = info.engine;
            let message = format!(
                "the run began with {engine} {before}, and the server is now {now}; their \
                 rates cannot be ranked together, so begin a new run"
            );
            return Err(Fault::new(FaultKind::Changed, message));
        }
        Ok(info)
    }

    fn note_ready(&mut self, info: &ServerInfo, startup_s: f64) -> Result<()> {
        let earlier_kv = self.journal.state.info().and_then(|info| info.kv_tokens);
        self.record(Event::Ready {
            info: Box::new(info.clone()),
            startup_s,
        })?;
        let has_trials = self.journal.state.superseded < self.journal.state.trials.len();
        if let Some((before, now)) = earlier_kv.zip(info.kv_tokens)
            && has_trials
            && before.abs_diff(now) * 100 > before
        {
            self.warn(format!(
                "the KV cache had {before} tokens at one start of {} and {now} at the next",
                self.job.candidate.id
            ))?;
        }
        Ok(())
    }
}
