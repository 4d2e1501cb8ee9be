//! Hands out jobs until there is a confirmed winner, time is up, or the user says stop.

mod carried;
mod growth;
mod jobs;
mod launches;
mod quality;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::alike::{common_failure, shares_cause};
use super::executor::{Admission, Executor};
use super::extension::carry_over;
use super::sharing::Outlook;
use super::timetable::Timetable;
use super::workspace::{Update, Workspace};
use crate::domain::{
    Candidate, CandidateState, Cause, Ending, Entry, Event, Fault, FaultKind, Goal, Job, text,
};
use crate::space::{Planner, StatedLimits};
use crate::store::{CandidateJournal, Journal, Run, RunEvent};

/// How often GPUs that someone else holds are looked at.
const OCCUPIED_POLL: Duration = Duration::from_millis(500);

/// What the planner may still take at the time limit, for the predictions in the results.
const LATE_PLAN_S: f64 = 1.0;

struct Coordinator<'a, E> {
    workspace: &'a Workspace,
    executor: &'a E,
    run: &'a mut Run,
    journal: &'a mut Journal<RunEvent>,
    planner: Planner,
    most_starts: usize,
    /// Jobs that have ended in this invocation.
    ended: usize,
    timetable: Option<Timetable>,
    running: FuturesUnordered<LocalBoxFuture<'a, (usize, Result<()>)>>,
    /// For each running job's candidate, the variants that go with it.
    variants: HashMap<usize, Vec<usize>>,
    /// Candidates that are in a running job, or have had their search in this invocation.
    taken: BTreeSet<usize>,
    /// How many trials a candidate had when it was last sent to be confirmed.
    confirming: HashMap<usize, usize>,
    /// Candidates that were pruned or only screened, and have had their second turn.
    revived: BTreeSet<usize>,
    has_tried_lossless: bool,
    occupied_since: Option<f64>,
    out_of_time: bool,
    abandoned: Option<Ending>,
}

/// `deadline_from` is when this invocation began. Fails only if the run folder cannot be written or a job cannot be
/// submitted, and no job is left running even then.
pub async fn coordinate<E: Executor>(
    workspace: &Workspace,
    executor: &E,
    run: &mut Run,
    journal: &mut Journal<RunEvent>,
    deadline_from: f64,
) -> Result<Ending> {
    workspace
        .demands
        .iter()
        .enumerate()
        .try_for_each(|(index, demand)| run.keep_traffic(index, &demand.traffic))?;
    carry_over(run, &workspace.demands)?;
    let planner = run.header.planner(&workspace.demands);
    // A start that a kill has wasted must not leave a resumed run without its winner.
    let most_starts = workspace.sweep.auto.as_ref().map_or(usize::MAX, |auto| {
        auto.max_starts.max(growth::chosen_starts(run) + 1)
    });
    let mut coordinator = Coordinator {
        workspace,
        executor,
        run,
        journal,
        planner,
        most_starts,
        ended: 0,
        timetable: workspace
            .sweep
            .time_limit_s
            .map(|limit_s| Timetable::new(deadline_from, limit_s)),
        running: FuturesUnordered::new(),
        variants: HashMap::new(),
        taken: BTreeSet::new(),
        confirming: HashMap::new(),
        revived: BTreeSet::new(),
        has_tried_lossless: false,
        occupied_since: None,
        out_of_time: false,
        abandoned: None,
    };
    let outcome = coordinator.dispatch().await;
    workspace.halt.request(0);
    while let Some((index, _)) = coordinator.running.next().await {
        coordinator.reload(index)?;
    }
    outcome?;
    coordinator.conclude().await
}

impl<'a, E: Executor> Coordinator<'a, E> {
    fn record(&mut self, event: RunEvent) -> Result<()> {
        let entry = Entry {
            at: self.workspace.clock.now(),
            event,
        };
        self.journal.append(&entry)?;
        self.run.apply(entry);
        Ok(())
    }

    fn warn_once(&mut self, text: String) -> Result<()> {
        if self.run.warnings.contains(&text) {
            return Ok(());
        }
        self.workspace
            .tell(Update::Event("", &Event::Warning { text: text.clone() }));
        self.record(RunEvent::Warning { text })
    }

    fn candidates(&self) -> &[Candidate] {
        &self.run.sweep().candidates
    }

    fn candidate(&self, index: usize) -> &Candidate {
        &self.candidates()[index]
    }

    /// Reads what a job has written, and returns its candidates.
    fn reload(&mut self, lead: usize) -> Result<Vec<usize>> {
        let mut members = self.variants.remove(&lead).unwrap_or_default();
        members.push(lead);
        for &index in &members {
            let state = self.workspace.folder.state(&self.candidate(index).id)?;
            if state.entries > self.run.states[index].entries || index == lead {
                self.run.states[index] = state;
                self.run.settle(index)?;
            }
        }
        Ok(members)
    }

    /// Asks the planner on another thread, since a large sweep keeps it busy for a minute, and lets the jobs go on
    /// meanwhile. Asks again if one ends. `None` if a signal or the time limit comes first.
    async fn plan<T: Send + 'static>(
        &mut self,
        question: impl Fn(&Planner, &[CandidateState]) -> T + Clone + Send + 'static,
    ) -> Result<Option<T>> {
        loop {
            let (planner, states, question) = (
                self.planner.clone(),
                self.run.states.clone(),
                question.clone(),
            );
            let answer = tokio::task::spawn_blocking(move || question(&planner, &states));
            let deadline = self.timetable.as_ref().map(|timetable| timetable.deadline);
            tokio::select! {
                biased;
                () = self.workspace.stop.requested() => return Ok(None),
                answer = answer => return Ok(Some(answer?)),
                Some((index, outcome)) = self.running.next() => {
                    outcome?;
                    self.finished(index)?;
                }
                () = self.workspace.clock.reach(deadline.map(|at| at.max(self.workspace.clock.now() + LATE_PLAN_S))) => {
                    return Ok(None);
                }
            }
        }
    }

    /// For a candidate that no job holds.
    fn append(&mut self, index: usize, event: Event) -> Result<()> {
        let id = &self.candidate(index).id;
        self.workspace.tell(Update::Event(id, &event));
        let at = self.workspace.clock.now();
        let mut journal = CandidateJournal::open(&self.workspace.folder, id)?;
        journal.append(Entry { at, event })?;
        self.run.states[index] = journal.state;
        Ok(())
    }

    /// The fault that a start of this candidate would only repeat.
    fn doom(&self, index: usize) -> Option<Fault> {
        self.run
            .states
            .iter()
            .enumerate()
            .find_map(|(other, state)| {
                let (failed, fault) = (self.candidate(other), state.failure.as_ref()?);
                let is_doomed = fault.cause == Cause::Weights
                    && state.starts > 0
                    && shares_cause(failed, fault, self.candidate(index));
                is_doomed.then(|| Fault {
                    message: format!("not started, because of {}: {fault}", failed.id),
                    ..fault.clone()
                })
            })
    }

    /// Rules out the candidates that are beyond a limit which vLLM has stated, also those that a launch has screened.
    fn heed_stated_limits(&mut self) -> Result<()> {
        let stated = StatedLimits::of(self.candidates(), &self.run.states);
        let is_open = |index: &usize| {
            let state = &self.run.states[*index];
            let has_run = state.had_own_start && !state.ready.is_empty() && state.launch.is_none();
            state.failure.is_none()
                && !has_run
                && self.candidate(*index).invalid.is_none()
                && !self.is_held(*index)
        };
        let refused = (0..self.run.states.len())
            .filter(is_open)
            .filter_map(|index| Some((index, stated.refusal(self.candidate(index))?)));
        for (index, fault) in refused.collect::<Vec<_>>() {
            self.append(index, Event::Failed { fault })?;
        }
        Ok(())
    }

    /// Whether a running job may write its journal.
    fn is_held(&self, index: usize) -> bool {
        self.variants
            .iter()
            .any(|(lead, others)| *lead == index || others.contains(&index))
    }

    async fn dispatch(&mut self) -> Result<()> {
        let outlook = Outlook::of(&self.workspace.sweep, &self.workspace.folder.path, 1);
        if let Some(text) = outlook.warning {
            self.warn_once(text)?;
        }
        for (index, submitted) in self.executor.orphans() {
            let goal = if submitted.confirms() {
                Goal::Confirm
            } else {
                Goal::Search
            };
            let job = Job {
                launch: submitted.launch,
                variants: submitted.variants,
                tasks: submitted.tasks,
                ..self.job(index, Vec::new(), goal)
            };
            self.launch(index, job);
            self.taken.insert(index);
        }
        let mut profiled = !self.workspace.sweep.profile;
        while !self.workspace.is_interrupted() && self.abandoned.is_none() {
            if self.running.is_empty() {
                self.drop_outdated()?;
                self.correct_screened()?;
            }
            self.heed_stated_limits()?;
            self.enforce_quality()?;
            self.set_aside_compared()?;
            let ended = self.ended;
            let mut obstacle = self.launch_searches().await?;
            if self.workspace.is_interrupted() {
                break;
            } else if self.ended > ended {
                // The planner was asked before that job's results were in.
                continue;
            } else if self.running.is_empty() && obstacle.is_none() && self.abandoned.is_none() {
                if self.recheck()? {
                    continue;
                }
                let next = self.closing_job().await?;
                let Some((index, job)) = next.or_else(|| self.profiling(&mut profiled)) else {
                    break;
                };
                let profiling = job.profile_rate.is_some();
                obstacle = self.launch(index, job).map(|reason| (vec![index], reason));
                if obstacle.is_some() {
                    self.confirming.remove(&index);
                    self.revived.remove(&index);
                    profiled &= !profiling;
                }
            }
            self.note_obstacle(obstacle)?;
            let (waiting, deadline) = (
                self.occupied_since.is_some(),
                self.timetable.as_ref().map(|timetable| timetable.deadline),
            );
            let idle = self.running.is_empty();
            tokio::select! {
                Some((index, outcome)) = self.running.next() => {
                    outcome?;
                    self.finished(index)?;
                }
                () = tokio::time::sleep(OCCUPIED_POLL), if waiting => {}
                () = self.workspace.clock.reach(deadline), if waiting && idle => {
                    self.out_of_time = true;
                    break;
                }
                () = std::future::ready(()), if idle && !waiting => {}
                () = self.workspace.interrupted() => {}
            }
        }
        Ok(())
    }

    /// Starts every wanted candidate that has room. Returns those that someone else is in the way of, and why.
    async fn launch_searches(&mut self) -> Result<Option<(Vec<usize>, String)>> {
        let mut obstacle: Option<(Vec<usize>, String)> = None;
        let mut blocked_sizes = BTreeSet::new();
        // The order depends on what is under way, so it is made anew after each launch.
        while self.executor.has_room(1) && self.abandoned.is_none() {
            let taken = self.taken.clone();
            let Some(mut queue) = self
                .plan(move |planner, states| planner.queue(states, &taken))
                .await?
            else {
                self.out_of_time = self.timetable.is_some();
                break;
            };
            queue.retain(|index| self.has_start_for(*index));
            let proposed = if queue.is_empty() {
                self.grow().await?
            } else {
                Vec::new()
            };
            queue.extend(&proposed);
            if let Some(cause) = common_failure(self.candidates(), &self.run.states, &queue) {
                self.abandoned = Some(Ending::Abandoned(format!(
                    "every candidate would fail alike: {cause}"
                )));
                break;
            } else if self.abandoned.is_some() {
                break;
            } else if !queue.is_empty() && !self.has_time_to_search() {
                self.out_of_time = true;
                break;
            }
            let fits = |index: &&usize| {
                self.executor.has_room(self.candidate(**index).gpus())
                    && !blocked_sizes.contains(&self.candidate(**index).gpus())
            };
            let Some(&index) = queue.iter().find(fits) else {
                break;
            };
            if let Some(fault) = self.doom(index) {
                self.append(index, Event::Failed { fault })?;
                continue;
            }
            let mut job = self.job(
                index,
                self.planner.open_workloads(index, &self.run.states[index]),
                Goal::Search,
            );
            let confirm_within_s = self.confirm_within_s(index, queue.len());
            job.tasks
                .iter_mut()
                .for_each(|task| task.confirm_within_s = confirm_within_s);
            self.share(index, &mut job, &proposed);
            match self.launch(index, job) {
                Some(reason) => {
                    let gpus = self.candidate(index).gpus();
                    blocked_sizes.insert(gpus);
                    obstacle.get_or_insert((Vec::new(), reason)).0.extend(
                        queue
                            .iter()
                            .filter(|other| self.candidate(**other).gpus() == gpus),
                    );
                }
                None => {
                    self.announce(index);
                    self.taken.insert(index);
                }
            }
        }
        Ok(obstacle)
    }

    /// Returns why the job could not start now, if someone else is in the way.
    fn launch(&mut self, index: usize, job: Job) -> Option<String> {
        let variants = job.variants.clone();
        match self.executor.launch(job) {
            Admission::Started(job) => {
                self.running
                    .push(Box::pin(async move { (index, job.await) }));
                self.taken.extend(&variants);
                self.variants.insert(index, variants);
            }
            // A run begins by making misfits invalid, so this one fitted before `resume`.
            Admission::Impossible(reason) => {
                let id = &self.candidate(index).id;
                self.abandoned = Some(Ending::Refused(format!(
                    "{id}: {reason}; resume with the GPUs that the run began with"
                )));
            }
            Admission::Occupied(reason) => return Some(reason),
            Admission::Full => return Some("every slot is taken".to_owned()),
        }
        None
    }

    /// Keeps the time for which others have been in the way while nothing of ours could run.
    fn note_obstacle(&mut self, obstacle: Option<(Vec<usize>, String)>) -> Result<()> {
        let Some((waiting, reason)) = obstacle else {
            self.occupied_since = None;
            return Ok(());
        };
        let (now, patience_s) = (
            self.workspace.clock.now(),
            self.workspace.sweep.wait_for_gpus_s,
        );
        if self.occupied_since.is_none() && self.running.is_empty() {
            self.workspace.tell(Update::Note(&format!(
                "waiting up to {}: {reason}",
                text::duration(patience_s)
            )));
        }
        let since = match self.occupied_since {
            Some(since) if self.running.is_empty() => since,
            _ => now,
        };
        self.occupied_since = Some(since);
        if self.running.is_empty() && now - since >= patience_s {
            let message = format!(
                "no GPU came free within {}: {reason}; raise server.wait-for-gpus, or set server.share-gpus",
                text::duration(patience_s)
            );
            self.occupied_since = None;
            // A measured leader keeps its rank, and is confirmed by `resume`.
            if waiting
                .iter()
                .any(|index| self.run.states[*index].finding(0).is_some())
            {
                self.abandoned = Some(Ending::Abandoned(message));
                return Ok(());
            }
            for index in waiting {
                let fault = Fault::new(FaultKind::Refused, &message).because(Cause::GpusBusy);
                self.append(index, Event::Failed { fault })?;
            }
        }
        Ok(())
    }

    fn finished(&mut self, lead: usize) -> Result<()> {
        self.ended += 1;
        let before = &self.run.states[lead];
        let (faults_before, setbacks_before) = (before.faults.len(), before.setbacks.len());
        for index in self.reload(lead)? {
            let state = &self.run.states[index];
            let is_open = !self.planner.open_workloads(index, state).is_empty();
            let was_cut_short = state
                .workloads
                .values()
                .flat_map(|it| &it.finding)
                .any(|finding| finding.cut_short);
            // A variant that the job did not get to, or withdrew, waits for another.
            if is_open
                && !was_cut_short
                && (index != lead || state.setbacks.len() > setbacks_before)
            {
                self.taken.remove(&index);
            } else {
                self.out_of_time |= self.timetable.is_some() && is_open;
            }
        }
        let mut faults = self.run.states[lead].faults.iter().skip(faults_before);
        if let Some(fault) = faults.find(|fault| fault.kind == FaultKind::Changed) {
            self.abandoned = Some(Ending::Refused(fault.message.clone()));
        }
        Ok(())
    }

    async fn conclude(mut self) -> Result<Ending> {
        self.drop_outdated()?;
        self.correct_screened()?;
        self.heed_stated_limits()?;
        self.set_aside_compared()?;
        self.enforce_quality()?;
        let unstarted = (0..self.run.states.len()).filter(|index| {
            self.run.states[*index].starts == 0
                && self.candidate(*index).invalid.is_none()
                && self.candidate(*index).origin.is_none()
        });
        let workloads = 0..self.workspace.demands.len();
        let places: Vec<(usize, usize)> = unstarted
            .flat_map(|index| workloads.clone().map(move |workload| (index, workload)))
            .collect();
        let predict = move |planner: &Planner, states: &[CandidateState]| {
            let predicted = places.iter().filter_map(|&(candidate, workload)| {
                Some(RunEvent::Predicted {
                    candidate,
                    workload,
                    rate: planner.predict(states, candidate, workload)?,
                })
            });
            predicted.collect::<Vec<_>>()
        };
        for event in self.plan(predict).await?.into_iter().flatten() {
            self.record(event)?;
        }
        let in_order = if self.out_of_time {
            Ending::TimeLimit
        } else {
            Ending::Complete
        };
        let ending = self
            .workspace
            .stop
            .signal()
            .map(Ending::Signal)
            .or(self.abandoned.take())
            .unwrap_or(in_order);
        self.record(RunEvent::Ended {
            ending: ending.clone(),
        })?;
        Ok(ending)
    }
}
