//! The loop of a run: ask the policy, write what it says, and act.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::earlier::carry_over;
use super::executor::{Admission, Executor, Outcome};
use super::workspace::{Update, Workspace};
use crate::domain::{Cause, Ending, Entry, Event, Fault, FaultKind, JobKind, text};
use crate::policy::time_left::is_done;
use crate::policy::{Action, Assignment, Decision, Outlook, Policy, Room, Timetable};
use crate::store::{Journal, Run, RunEvent};

/// How often GPUs that someone else holds are looked at.
const OCCUPIED_POLL: Duration = Duration::from_millis(500);

/// What the policy may still take at the time limit, for the predictions in the results.
const LATE_ANSWER_S: f64 = 1.0;

/// Someone else's work that keeps candidates from starting.
#[derive(Default)]
struct Obstacle {
    reason: String,
    gpu_counts: BTreeSet<u32>,
    waiting: Vec<usize>,
}

struct Coordinator<'a, E> {
    workspace: &'a Workspace,
    executor: &'a E,
    run: &'a mut Run,
    journal: &'a mut Journal<RunEvent>,
    policy: Policy,
    timetable: Option<Timetable>,
    running: FuturesUnordered<LocalBoxFuture<'a, (usize, Result<Outcome>)>>,
    /// As in `Room::running`.
    assigned: BTreeMap<usize, (JobKind, Vec<usize>)>,
    obstacle: Option<Obstacle>,
    /// Since when an obstacle has kept everything from running.
    idle_since: Option<f64>,
    ending: Option<Ending>,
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
    for (index, demand) in workspace.demands.iter().enumerate() {
        run.keep_traffic(index, &demand.traffic)?;
    }
    carry_over(run, &workspace.demands)?;
    let limit_s = workspace.sweep.time_limit_s;
    let mut coordinator = Coordinator {
        workspace,
        executor,
        policy: Policy::new(run, &workspace.demands),
        run,
        journal,
        timetable: limit_s.map(|limit_s| Timetable::new(deadline_from, limit_s)),
        running: FuturesUnordered::new(),
        assigned: BTreeMap::new(),
        obstacle: None,
        idle_since: None,
        ending: None,
    };
    let outcome = coordinator.dispatch().await;
    workspace.halt.request(0);
    while let Some((index, _)) = coordinator.running.next().await {
        coordinator.finished(index, Ok(Outcome::Ended))?;
    }
    outcome?;
    coordinator.conclude().await
}

impl<'a, E: Executor> Coordinator<'a, E> {
    async fn dispatch(&mut self) -> Result<()> {
        let outlook = Outlook::of(&self.workspace.sweep, &self.workspace.folder.path, 1);
        if let Some(text) = outlook.warning.filter(|it| !self.run.warnings.contains(it)) {
            self.record(RunEvent::Warning { text })?;
        }
        for (index, mut job) in self.executor.orphans() {
            // It may have to be submitted again, and then this invocation's time limit counts.
            job.deadline = self.timetable.map(|it| it.deadline);
            job.time_limit_s = self.timetable.map(|it| it.limit_s);
            let until = self
                .timetable
                .map(|it| it.search_until(self.run.sweep(), &self.run.states));
            job.search_until = until
                .filter(|at| *at > self.now() && !job.confirms() && job.kind != JobKind::Profile);
            let waiting = vec![index];
            self.launch(Assignment {
                index,
                job,
                waiting,
            });
        }
        while !self.workspace.is_interrupted() && self.ending.is_none() {
            let Some(decision) = self.ask(Policy::next).await? else {
                // Every job has the same deadline, and is ending by itself.
                while !self.running.is_empty() && !self.workspace.is_interrupted() {
                    self.wait().await?;
                }
                self.ending.get_or_insert(Ending::TimeLimit);
                break;
            };
            match self.write(decision)? {
                _ if self.ending.is_some() => {}
                // The answer took the time that was left for this search.
                Action::Start(it) if it.job.search_until.is_some_and(|at| at < self.now()) => {}
                Action::Start(assignment) => self.start(*assignment),
                Action::Wait => self.wait().await?,
                Action::End(ending) => self.ending = Some(ending),
            }
        }
        Ok(())
    }

    fn now(&self) -> f64 {
        self.workspace.clock.now()
    }

    fn room(&self) -> Room {
        let sweep = self.run.sweep();
        let proposable = sweep
            .auto
            .as_ref()
            .map_or(1, |auto| auto.gpus.max(1) as u32);
        let listed = sweep.candidates.iter().map(|candidate| candidate.gpus());
        let counts: BTreeSet<u32> = listed.chain(1..=proposable).collect();
        let counts = || counts.iter().copied();
        Room {
            now: self.now(),
            timetable: self.timetable,
            running: self.assigned.clone(),
            others: None,
            slots: counts().map(|it| (it, self.executor.slots(it))).collect(),
            full: counts().filter(|it| !self.executor.has_room(*it)).collect(),
            occupied: self
                .obstacle
                .iter()
                .flat_map(|it| it.gpu_counts.clone())
                .collect(),
        }
    }

    /// Asks on another thread, and lets the jobs go on meanwhile. Asks again if one ends. `None` if a signal or the time
    /// limit comes first.
    async fn ask<T: Send + 'static>(
        &mut self,
        question: fn(&Policy, Run, Room) -> T,
    ) -> Result<Option<T>> {
        while self.workspace.stop.signal().is_none() {
            let (policy, run, room) = (self.policy.clone(), self.run.clone(), self.room());
            let latest = self
                .timetable
                .map(|it| it.deadline.max(room.now + LATE_ANSWER_S));
            let answer = tokio::task::spawn_blocking(move || question(&policy, run, room));
            tokio::select! {
                biased;
                () = self.workspace.stop.requested() => {}
                answer = answer => return Ok(Some(answer?)),
                Some((index, outcome)) = self.running.next() => {
                    self.finished(index, outcome)?;
                }
                () = self.workspace.clock.reach(latest) => break,
            }
        }
        Ok(None)
    }

    fn record(&mut self, event: RunEvent) -> Result<()> {
        if let RunEvent::Warning { text } = &event {
            let warning = Event::Warning { text: text.clone() };
            self.workspace.tell(Update::Event("", &warning));
        }
        let entry = Entry {
            at: self.now(),
            event,
        };
        self.journal.append(&entry)?;
        self.run.apply(entry);
        Ok(())
    }

    fn append(&mut self, index: usize, event: Event) -> Result<()> {
        let id = &self.run.sweep().candidates[index].id;
        self.workspace.tell(Update::Event(id, &event));
        self.run.append(
            index,
            Entry {
                at: self.now(),
                event,
            },
        )
    }

    fn write(&mut self, decision: Decision) -> Result<Action> {
        for event in decision.run_events {
            self.record(event)?;
        }
        for (index, event) in decision.events {
            self.append(index, event)?;
        }
        Ok(decision.action)
    }

    fn start(&mut self, assignment: Assignment) {
        let (candidate, kind) = (&assignment.job.candidate, assignment.job.kind);
        let why = candidate.origin.as_ref().map_or("", |origin| &origin.why);
        let note = (kind == JobKind::Search && !why.is_empty())
            .then(|| format!("{}: chosen because {why}", candidate.id));
        if self.launch(assignment)
            && let Some(note) = note
        {
            self.workspace.tell(Update::Note(&note));
        }
    }

    /// Returns whether the job has started.
    fn launch(
        &mut self,
        Assignment {
            index,
            job,
            waiting,
        }: Assignment,
    ) -> bool {
        let (kind, variants, gpus) = (job.kind, job.variants.clone(), job.candidate.gpus());
        let reason = match self.executor.launch(job) {
            Admission::Started(job) => {
                self.running
                    .push(Box::pin(async move { (index, job.await) }));
                self.assigned.insert(index, (kind, variants));
                return true;
            }
            // A run begins by making misfits invalid, so this one fitted before `resume`.
            Admission::Impossible(reason) => {
                let id = &self.run.sweep().candidates[index].id;
                self.ending = Some(Ending::Refused(format!(
                    "{id}: {reason}; resume with the GPUs that the run began with"
                )));
                return false;
            }
            Admission::Occupied(reason) => reason,
            Admission::Full => "every slot is taken".to_owned(),
        };
        let obstacle = self.obstacle.get_or_insert(Obstacle {
            reason,
            ..Obstacle::default()
        });
        obstacle.gpu_counts.insert(gpus);
        obstacle.waiting.extend(waiting);
        false
    }

    async fn wait(&mut self) -> Result<()> {
        let (obstacle, is_idle) = (self.obstacle.take(), self.running.is_empty());
        match &obstacle {
            Some(obstacle) if is_idle => {
                if self.is_out_of_patience(obstacle) {
                    let reason = format!(
                        "{}; set server.share-gpus to use busy ones",
                        obstacle.reason
                    );
                    return self.give_up(&reason, &obstacle.waiting);
                }
            }
            _ => self.idle_since = None,
        }
        let deadline = self.timetable.map(|timetable| timetable.deadline);
        tokio::select! {
            Some((index, outcome)) = self.running.next() => self.finished(index, outcome)?,
            () = tokio::time::sleep(OCCUPIED_POLL), if obstacle.is_some() => {}
            () = self.workspace.clock.reach(deadline), if is_idle => {
                self.ending = Some(Ending::TimeLimit);
            }
            () = self.workspace.interrupted() => {}
        }
        Ok(())
    }

    fn is_out_of_patience(&mut self, obstacle: &Obstacle) -> bool {
        let (now, patience_s) = (self.now(), self.workspace.sweep.wait_for_gpus_s);
        if self.idle_since.is_none() {
            let note = format!(
                "waiting up to {}: {}",
                text::duration(patience_s),
                obstacle.reason
            );
            self.workspace.tell(Update::Note(&note));
        }
        now - *self.idle_since.get_or_insert(now) >= patience_s
    }

    fn give_up(&mut self, reason: &str, waiting: &[usize]) -> Result<()> {
        let message = format!(
            "no GPU came free within {}: {reason}; raise server.wait-for-gpus to wait longer",
            text::duration(self.workspace.sweep.wait_for_gpus_s),
        );
        self.idle_since = None;
        // A measured leader keeps its rank, and is confirmed by `resume`.
        let is_measured = |index: &usize| self.run.states[*index].finding(0).is_some();
        if waiting.iter().any(is_measured) {
            self.ending = Some(Ending::Abandoned(message));
            return Ok(());
        }
        for index in waiting {
            let fault = Fault::new(FaultKind::Refused, &message).because(Cause::GpusBusy);
            self.append(*index, Event::Failed { fault })?;
        }
        Ok(())
    }

    /// Reads what a job has written, and notes which candidates have had their turn.
    fn finished(&mut self, first: usize, outcome: Result<Outcome>) -> Result<()> {
        let Some((kind, variants)) = self.assigned.remove(&first) else {
            return Ok(());
        };
        // Its GPUs are free now, whoever holds the others.
        (self.obstacle, self.idle_since) = (None, None);
        let before = &self.run.states[first];
        let (faults, sharing_failures) = (before.faults.len(), before.sharing_failures.len());
        for index in variants.into_iter().chain([first]) {
            self.run.reload(index)?;
            let state = &self.run.states[index];
            let is_open = !is_done(self.run, state);
            // A variant that the job did not get to, or withdrew, waits for another.
            let waits = is_open
                && !state.was_cut_short()
                && (index != first || state.sharing_failures.len() > sharing_failures);
            if !waits && matches!(outcome, Ok(Outcome::Ended)) && !self.workspace.is_interrupted() {
                let (candidate, entries) = (index, state.entries);
                self.record(RunEvent::JobEnded {
                    candidate,
                    kind,
                    entries,
                })?;
            }
        }
        let mut faults = self.run.states[first].faults.iter().skip(faults);
        if let Some(fault) = faults.find(|fault| fault.kind == FaultKind::Changed) {
            self.ending
                .get_or_insert(Ending::Refused(fault.message.clone()));
        }
        match outcome? {
            Outcome::Ended => Ok(()),
            Outcome::NoRoom(reason) => self.give_up(&reason, &[first]),
        }
    }

    async fn conclude(mut self) -> Result<Ending> {
        let ending = self.ending.take().unwrap_or(Ending::Complete);
        self.write(self.policy.settle(self.run, &ending))?;
        let predicted = self.ask(|policy, run, _| policy.predictions(&run)).await?;
        for event in predicted.into_iter().flatten() {
            self.record(event)?;
        }
        let ending = self.workspace.stop.signal().map_or(ending, Ending::Signal);
        self.record(RunEvent::Ended {
            ending: ending.clone(),
        })?;
        Ok(ending)
    }
}
