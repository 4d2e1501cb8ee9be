//! The load that one candidate gets on a server that is up.

use super::{Halt, Worker};
use crate::domain::{
    Cause, Event, Fault, FaultKind, Load, Measurement, Purpose, Scoring, Server, ServerInfo,
    Status, Task, TrialPlan, TrialRun, mix,
};
use crate::model::displaced_kv_tokens;
use crate::policy::Timetable;
use crate::rate::{CandidateSearch, Context, Step, Stopper};
use crate::run::Update;
use crate::share::{Cramped, as_on_dedicated_server};
use crate::stats::summarize;

const PROFILED_REQUESTS: usize = 20;

/// A floor under the most requests that ran at once: the gauge's peak, or the mean of those that were streaming.
fn most_running(measurement: &Measurement) -> f64 {
    let answered = measurement.records.iter().filter(|record| record.is_ok());
    let streaming_s: f64 = answered
        .map(|record| f64::from(record.e2el_s - record.ttft_s))
        .sum();
    (streaming_s / measurement.elapsed_s.max(1e-9))
        .max(measurement.counts.peak_running.unwrap_or(0.0))
}

impl<S: Server> Worker<'_, S> {
    /// `warmed` are the workloads that this server has had already.
    pub(super) async fn measure(
        &mut self,
        info: &ServerInfo,
        startup_s: f64,
        warmed: &mut Vec<usize>,
    ) -> Result<(), Halt> {
        let tasks = self.job.tasks.clone();
        for (done, task) in tasks.iter().enumerate() {
            if !warmed.contains(&task.workload) {
                warmed.push(task.workload);
                self.server.probe(task.workload).await?;
                self.pass_on_warnings()?;
                self.warm_up(task.workload, info, startup_s).await?;
            }
            if self.job.scoring == Scoring::AtOnce && !self.passes_quality().await? {
                return Ok(());
            }
            if let Some(timetable) = Timetable::of(&self.job)
                && self.job.confirms()
                && self.is_finalist(task.workload)
            {
                let until =
                    timetable.finalist_until(self.workspace.clock.now(), tasks.len() - done);
                self.job.search_until = Some(until);
            }
            if let Some(rate) = self.job.profile_rate {
                self.trace(task.workload, rate).await?;
            } else if let Some(Cramped) = self.search(task, info, startup_s).await? {
                return Ok(self.leave_cramped_launch()?);
            }
        }
        Ok(())
    }

    /// Gets a score if the job wants one. False if that rules the candidate out, and with it the variants beside it.
    async fn passes_quality(&mut self) -> Result<bool, Halt> {
        if self.job.scoring == Scoring::Never {
            return Ok(true);
        } else if self.journal.state.scored.is_none() {
            let id = &self.job.candidate.id;
            self.workspace
                .tell(Update::Note(&format!("{id}: running quality.command")));
            let score = self.server.score().await?;
            if let Err(reason) = &score {
                self.warn(format!("quality.command gave no score for {id}: {reason}"))?;
            }
            self.record(Event::Scored { score: score.ok() })?;
        }
        let score = self.journal.state.scored.flatten();
        let passes =
            !self.job.candidate.needs_score() || (score.is_some() && score >= self.job.least_score);
        self.job.scoring = Scoring::BeforeConfirming;
        if !passes {
            self.job.variants.clear();
        }
        Ok(passes)
    }

    /// Whether this is the dedicated server of a candidate that has only been screened so far.
    fn is_finalist(&self, workload: usize) -> bool {
        self.job.launch.is_none() && self.journal.state.found_on(workload).is_some()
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

    /// From where the journal leaves off.
    fn begin_search(
        &self,
        task: &Task,
        info: &ServerInfo,
        startup_s: f64,
    ) -> anyhow::Result<CandidateSearch> {
        let (workspace, state, workload) = (self.workspace, &self.journal.state, task.workload);
        let (mut limits, mut classes) = (
            info.limits(),
            workspace.sweep.workloads[workload].spec.classes(),
        );
        if let Some(limits) = &mut limits
            && classes.all(|class| !class.ignore_eos)
        {
            limits.scheduling = limits.scheduling.with_open_answers();
        }
        let context = Context {
            settings: workspace.sweep.search.clone(),
            demand: workspace.demands[workload].clone(),
            task: task.clone(),
            limits,
            startup_s,
            time_left_s: f64::MAX,
        };
        let runs = workspace
            .folder
            .load_runs(&self.job.candidate.id, state, workload)?;
        let earlier = state
            .finding(workload)
            .filter(|_| state.found_on(workload) == self.job.launch);
        Ok(CandidateSearch::new(context, runs, earlier.cloned()))
    }

    async fn search(
        &mut self,
        task: &Task,
        info: &ServerInfo,
        startup_s: f64,
    ) -> Result<Option<Cramped>, Halt> {
        let (workspace, job, workload) = (self.workspace, self.job.clone(), task.workload);
        if self.journal.state.confirmed(workload).is_some()
            && self
                .journal
                .state
                .finding(workload)
                .is_some_and(|finding| !finding.cut_short)
        {
            return Ok(None);
        }
        let mut search = self.begin_search(task, info, startup_s)?;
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
            // Fitting the performance model takes long enough to hold up the other slots.
            let candidate = job.candidate.clone();
            let sizes = workspace.sweep.sizes.as_ref();
            let launch = (job.launch).map(|it| (it, displaced_kv_tokens(sizes, &candidate, it)));
            let thinking = tokio::task::spawn_blocking(move || {
                let step = match (search.next(search_left_s, confirm_left_s), launch) {
                    (Step::Found(finding), Some(launch)) => {
                        as_on_dedicated_server(finding, search.context(), &candidate, launch)
                            .map(Step::Found)
                    }
                    (step, _) => Ok(step),
                };
                (step, search)
            });
            let step;
            (step, search) = thinking.await.map_err(anyhow::Error::from)?;
            let Ok(step) = step else {
                return Ok(Some(Cramped));
            };
            match step {
                Step::Trial(plan)
                    if plan.purpose == Purpose::Confirm && !self.passes_quality().await? =>
                {
                    return Ok(None);
                }
                Step::Trial(plan) => search.record(self.trial(plan, info).await?),
                // The screening says more than a search that had no time.
                Step::Found(finding)
                    if finding.status == Status::Unfinished && self.is_finalist(workload) =>
                {
                    return Ok(None);
                }
                Step::Found(finding) => {
                    let leads = finding
                        .ranked()
                        .is_some_and(|estimate| task.rate_to_beat < Some(estimate.rate));
                    self.record(Event::Found {
                        workload,
                        finding: Box::new(finding),
                    })?;
                    if leads
                        && self.job.scoring == Scoring::IfLeading
                        && !self.passes_quality().await?
                    {
                        return Ok(None);
                    }
                }
                Step::Confirmed(rate) => self.record(Event::Confirmed {
                    workload,
                    rate,
                    had_won: false,
                })?,
                Step::Done => return Ok(None),
            }
        }
    }

    async fn trial(&mut self, plan: TrialPlan, info: &ServerInfo) -> Result<TrialRun, Halt> {
        let (workspace, id) = (self.workspace, &self.job.candidate.id);
        let slo = &workspace.demands[plan.workload].slo;
        self.server.reset().await?;
        workspace.tell(Update::TrialBegan(id, &plan));
        let mut stopper = Stopper::new(plan, slo);
        let mut watch = |measurement: &Measurement| {
            workspace.tell(Update::Completed(id, measurement.completed));
            stopper.should_stop(measurement)
        };
        let measurement = self.server.run(&plan, &mut watch).await?;
        if let Some(cap) = self.job.launch.and(info.max_seqs)
            && most_running(&measurement) > f64::from(cap)
        {
            let message =
                format!("the server acknowledged a cap of {cap}, and ran more requests at once");
            return Err(Fault::new(FaultKind::SetUp, message)
                .because(Cause::Plugin)
                .into());
        }
        let trial = summarize(self.journal.state.trials.len() + 1, plan, &measurement, slo);
        workspace
            .folder
            .save_measurement(id, trial.number, &measurement)?;
        self.record(Event::Trial {
            trial: Box::new(trial.clone()),
        })?;
        self.pass_on_warnings()?;
        workspace.delivered().await;
        // The journal has given it its time and its start.
        let trial = self.journal.state.trials.last().cloned().unwrap_or(trial);
        Ok(TrialRun { trial, measurement })
    }
}
