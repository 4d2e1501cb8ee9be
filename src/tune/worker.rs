//! Measures one candidate on one server, and answers by appending to the candidate's journal.

use anyhow::Result;

use super::workspace::{Update, Workspace};
use crate::domain::{
    Entry, Event, Fault, FaultKind, Job, Load, Purpose, Server, ServerInfo, Task, TrialPlan,
    TrialRun, mask, mix, text,
};
use crate::rate::{CandidateSearch, Context, Step, Stopper};
use crate::stats::summarize;
use crate::store::CandidateJournal;
use crate::vllm::memory_steps;

const MOST_PORT_CLASHES: usize = 3;
const PROFILED_REQUESTS: usize = 20;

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
    job: &'a Job,
    server: &'a mut S,
    journal: CandidateJournal,
}

/// Fails only if the run folder cannot be written. The server is gone when this returns.
pub async fn work<S: Server>(workspace: &Workspace, job: &Job, server: &mut S) -> Result<()> {
    let mut worker = Worker {
        workspace,
        job,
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
        worker.record(Event::Stopped { gpu_use })?;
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
        memory_steps(self.job.version.as_deref())
    }

    fn memory_utilization(&self) -> Option<f64> {
        let first = self.job.memory_ceiling.unwrap_or(self.memory_steps()[0]);
        self.job
            .candidate
            .finds_memory()
            .then(|| self.journal.state.memory_utilization.unwrap_or(first))
    }

    /// Records a fault, and returns whether another start is worth its time.
    fn recover(&mut self, fault: Fault) -> Result<bool> {
        if self.job.profile_rate.is_some() {
            self.warn(format!("no profiler trace was saved: {fault}"))?;
            return self
                .record(Event::Profiled { saved: false })
                .map(|()| false);
        }
        self.record(Event::Fault {
            fault: fault.clone(),
        })?;
        let state = &self.journal.state;
        let lower = self.memory_utilization().and_then(|now| {
            self.memory_steps()
                .iter()
                .copied()
                .find(|step| *step < now - 1e-9)
        });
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
        let (job, clock) = (self.job, self.workspace.clock);
        let (memory_utilization, began) = (self.memory_utilization(), clock.now());
        self.record(Event::Starting { memory_utilization })?;
        let candidate = job.candidate.with_memory(memory_utilization);
        // A challenger that is still starting must not use up the time kept for the leader's confirmation.
        let is_challenger = job.tasks.iter().any(|task| task.rate_to_beat.is_some());
        let too_late = if is_challenger {
            job.search_until
        } else {
            None
        };
        let info = tokio::select! {
            info = self.server.start(&candidate) => info?,
            () = clock.reach(too_late) => return Ok(()),
        };
        if let Some((before, now)) = job
            .version
            .as_ref()
            .zip(info.version.as_ref())
            .filter(|(before, now)| before != now)
        {
            let message = format!(
                "the run began with vLLM {before}, and the server is now {now}; their \
                 rates cannot be ranked together, so begin a new run"
            );
            return Err(Fault::new(FaultKind::Changed, message).into());
        }
        let earlier_kv = self.journal.state.info().and_then(|info| info.kv_tokens);
        let has_trials = self.journal.state.superseded < self.journal.state.trials.len();
        // The next start will find the model on disk.
        let startup_s = clock.now() - began - info.download_s;
        self.record(Event::Ready {
            info: info.clone(),
            startup_s,
        })?;
        if let Some((before, now)) = earlier_kv.zip(info.kv_tokens)
            && has_trials
            && before.abs_diff(now) * 100 > before
        {
            self.warn(format!(
                "the KV cache had {before} tokens at one start of {} and {now} at the next",
                job.candidate.id
            ))?;
        }
        for task in &job.tasks {
            self.server.probe(task.workload).await?;
            self.pass_on_warnings()?;
            self.warm_up(task.workload, &info, startup_s).await?;
            match job.profile_rate {
                Some(rate) => self.trace(task.workload, rate).await?,
                None => self.search(task, &info, startup_s).await?,
            }
        }
        Ok(())
    }

    /// A fresh server compiles a kernel for each new batch shape, so rounds of growing size come first. They go on until
    /// they stop getting quicker, within a time that is small next to the start.
    async fn warm_up(
        &mut self,
        workload: usize,
        info: &ServerInfo,
        startup_s: f64,
    ) -> Result<(), Fault> {
        let (began, largest) = (
            self.workspace.clock.now(),
            info.max_seqs.unwrap_or(4).min(32),
        );
        let (mut users, mut previous_s) = (largest.min(2), f64::INFINITY);
        for round in 0..12 {
            let plan = TrialPlan::counted(
                workload,
                Purpose::WarmUp,
                Load::Users(users),
                mix(round, 0),
                2 * users as usize,
            );
            let round_s = self.server.run(&plan, &mut |_| false).await?.elapsed_s;
            let (spent_s, speeding_up) = (
                self.workspace.clock.now() - began,
                round_s < 0.85 * previous_s,
            );
            if (users == largest && !speeding_up)
                || spent_s + 2.0 * round_s > (0.04 * startup_s).max(0.5)
            {
                break;
            }
            previous_s = if users == largest {
                round_s
            } else {
                f64::INFINITY
            };
            users = (2 * users).min(largest);
        }
        Ok(())
    }

    async fn trace(&mut self, workload: usize, rate: f64) -> Result<(), Halt> {
        let requests = PROFILED_REQUESTS.min((60.0 * rate).ceil() as usize);
        self.server.profile(true).await?;
        self.server
            .run(
                &TrialPlan::counted(workload, Purpose::WarmUp, Load::Rate(rate), 0, requests),
                &mut |_| false,
            )
            .await?;
        self.server.profile(false).await?;
        Ok(self.record(Event::Profiled { saved: true })?)
    }

    async fn search(&mut self, task: &Task, info: &ServerInfo, startup_s: f64) -> Result<(), Halt> {
        let (workspace, job, workload) = (self.workspace, self.job, task.workload);
        if self.journal.state.confirmed(workload).is_some()
            && self
                .journal
                .state
                .finding(workload)
                .is_some_and(|finding| !finding.cut_short)
        {
            return Ok(());
        }
        let (settings, demand) = (
            workspace.sweep.search.clone(),
            workspace.demands[workload].clone(),
        );
        let context = Context {
            settings,
            demand,
            task: task.clone(),
            limits: info.limits(),
            startup_s,
            time_left_s: f64::MAX,
        };
        let runs = workspace
            .folder
            .load_runs(&job.candidate.id, &self.journal.state, workload)?;
        let mut search =
            CandidateSearch::new(context, runs, self.journal.state.finding(workload).cloned());
        if let Some(plan) = search.stress_plan()
            && job.candidate.finds_memory()
        {
            workspace.tell(Update::TrialBegan(&job.candidate.id, &plan));
            self.server.run(&plan, &mut |_| false).await?;
        }
        loop {
            let left =
                |until: Option<f64>| until.map_or(f64::MAX, |until| until - workspace.clock.now());
            let (search_left_s, confirm_left_s) =
                (left(job.search_until.or(job.deadline)), left(job.deadline));
            // Fitting the twin takes long enough to hold up the other slots.
            let thinking = tokio::task::spawn_blocking(move || {
                (search.next(search_left_s, confirm_left_s), search)
            });
            let step;
            (step, search) = thinking.await.map_err(anyhow::Error::from)?;
            match step {
                Step::Trial(plan) => search.record(self.trial(plan).await?),
                Step::Found(finding) => self.record(Event::Found {
                    workload,
                    finding: Box::new(finding),
                })?,
                Step::Confirmed(rate) => self.record(Event::Confirmed { workload, rate })?,
                Step::Done => return Ok(()),
            }
        }
    }

    async fn trial(&mut self, plan: TrialPlan) -> Result<TrialRun, Halt> {
        let (workspace, id) = (self.workspace, &self.job.candidate.id);
        let slo = &workspace.demands[plan.workload].slo;
        self.server.reset().await?;
        workspace.tell(Update::TrialBegan(id, &plan));
        let mut stopper = Stopper::new(plan, slo);
        let mut watch = |measurement: &crate::domain::Measurement| {
            workspace.tell(Update::Completed(id, measurement.completed));
            stopper.should_stop(measurement)
        };
        let measurement = self.server.run(&plan, &mut watch).await?;
        let trial = summarize(self.journal.state.trials.len() + 1, plan, &measurement, slo);
        workspace
            .folder
            .save_measurement(id, trial.number, &measurement)?;
        self.record(Event::Trial {
            trial: Box::new(trial.clone()),
        })?;
        self.pass_on_warnings()?;
        // The journal has given it its time and its start.
        let trial = self.journal.state.trials.last().cloned().unwrap_or(trial);
        Ok(TrialRun { trial, measurement })
    }
}
