//! Hands out jobs until there is a confirmed winner, time is up, or the user says stop.

mod jobs;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::alike::{common_failure, shares_cause};
use super::executor::{Executor, Launch};
use super::timetable::Timetable;
use super::workspace::{Update, Workspace};
use crate::domain::{
    Candidate, CandidateState, Cause, Ending, Entry, Event, Fault, FaultKind, Goal, Job, text,
};
use crate::space::Planner;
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
    timetable: Option<Timetable>,
    running: FuturesUnordered<LocalBoxFuture<'a, (usize, Result<()>)>>,
    /// Candidates that have had their search job in this invocation.
    taken: BTreeSet<usize>,
    /// How many trials a candidate had when it was last sent to be confirmed.
    confirming: HashMap<usize, usize>,
    /// Pruned candidates that have had their second turn.
    revived: BTreeSet<usize>,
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
    let hints = run.header.hints.clone();
    let mut coordinator = Coordinator {
        workspace,
        executor,
        run,
        journal,
        planner: Planner::new(
            &workspace.sweep.candidates,
            &workspace.demands,
            workspace.sweep.search.strategy,
            &hints,
        ),
        timetable: workspace
            .sweep
            .time_limit_s
            .map(|limit_s| Timetable::new(deadline_from, limit_s)),
        running: FuturesUnordered::new(),
        taken: BTreeSet::new(),
        confirming: HashMap::new(),
        revived: BTreeSet::new(),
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

    fn candidate(&self, index: usize) -> &'a Candidate {
        &self.workspace.sweep.candidates[index]
    }

    fn reload(&mut self, index: usize) -> Result<()> {
        self.run.states[index] = self.workspace.folder.state(&self.candidate(index).id)?;
        self.run.settle(index)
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

    fn fail(&mut self, index: usize, fault: Fault) -> Result<()> {
        let (id, event) = (&self.candidate(index).id, Event::Failed { fault });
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

    async fn dispatch(&mut self) -> Result<()> {
        for index in self.executor.orphans() {
            let goal = if self
                .planner
                .open_workloads(index, &self.run.states[index])
                .is_empty()
            {
                Goal::Confirm
            } else {
                Goal::Search
            };
            let job = self.job(index, (0..self.workspace.demands.len()).collect(), goal);
            self.launch(index, job);
            self.taken.insert(index);
        }
        let mut profiled = !self.workspace.sweep.profile;
        while !self.workspace.is_interrupted() && self.abandoned.is_none() {
            let mut obstacle = self.launch_searches().await?;
            if self.workspace.is_interrupted() {
                break;
            } else if self.running.is_empty() && obstacle.is_none() && self.abandoned.is_none() {
                let next = self.revival().or_else(|| self.confirmation());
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
            let Some(queue) = self
                .plan(move |planner, states| planner.queue(states, &taken))
                .await?
            else {
                self.out_of_time = self.timetable.is_some();
                break;
            };
            self.workspace.tell(Update::Overall(
                self.taken.len().saturating_sub(self.running.len()),
                self.taken.len() + queue.len(),
            ));
            if let Some(cause) =
                common_failure(&self.workspace.sweep.candidates, &self.run.states, &queue)
            {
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
                self.fail(index, fault)?;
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
                None => drop(self.taken.insert(index)),
            }
        }
        Ok(obstacle)
    }

    /// Returns why the job could not start now, if someone else is in the way.
    fn launch(&mut self, index: usize, job: Job) -> Option<String> {
        match self.executor.launch(job) {
            Launch::Started(job) => self
                .running
                .push(Box::pin(async move { (index, job.await) })),
            // A run begins by making misfits invalid, so this one fitted before `resume`.
            Launch::Impossible(reason) => {
                let id = &self.candidate(index).id;
                self.abandoned = Some(Ending::Refused(format!(
                    "{id}: {reason}; resume with the GPUs that the run began with"
                )));
            }
            Launch::Occupied(reason) => return Some(reason),
            Launch::Full => return Some("every slot is taken".to_owned()),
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
                self.fail(
                    index,
                    Fault::new(FaultKind::Refused, &message).because(Cause::GpusBusy),
                )?;
            }
        }
        Ok(())
    }

    fn finished(&mut self, index: usize) -> Result<()> {
        let faults_before = self.run.states[index].faults.len();
        self.reload(index)?;
        let state = &self.run.states[index];
        if let Some(fault) = state
            .faults
            .iter()
            .skip(faults_before)
            .find(|fault| fault.kind == FaultKind::Changed)
        {
            self.abandoned = Some(Ending::Refused(fault.message.clone()));
        }
        self.out_of_time |=
            self.timetable.is_some() && !self.planner.open_workloads(index, state).is_empty();
        Ok(())
    }

    async fn conclude(mut self) -> Result<Ending> {
        let unstarted = (0..self.run.states.len()).filter(|index| {
            self.run.states[*index].starts == 0 && self.candidate(*index).invalid.is_none()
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
