//! What Slurm and Kubernetes have in common: a limit on jobs, adoption, and answers that come through the journals.

use std::cell::Cell;
use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};

use super::executor::{Admission, Executor, Outcome};
use super::workspace::{Update, Workspace};
use crate::domain::{Entry, Event, Fault, FaultKind, Job, SharingFailure, mix};
use crate::store::{CandidateJournal, Run, Tail, write_atomically};

const JOB_FILE: &str = "job.json";

#[allow(async_fn_in_trait)]
pub trait Scheduler {
    /// Submits or adopts the job, and submits it again if it is lost. Nothing of it is left when this returns.
    async fn see_through(&self, job: Job) -> Result<Outcome>;
}

pub struct Cluster<S> {
    scheduler: S,
    max_jobs: usize,
    running: Cell<usize>,
    orphans: Vec<(usize, Job)>,
}

impl<S> Cluster<S> {
    /// `is_submitted` says whether the scheduler still has a job of the candidate with this id.
    pub(super) fn new(
        workspace: &Workspace,
        max_jobs: usize,
        is_submitted: impl Fn(&S, &str) -> bool,
        scheduler: S,
    ) -> Result<Cluster<S>> {
        let mut orphans = Vec::new();
        for (index, candidate) in workspace.sweep.candidates.iter().enumerate() {
            if is_submitted(&scheduler, &candidate.id) {
                let dir = workspace.folder.candidate_dir(&candidate.id);
                orphans.push((index, read_job(&dir)?));
            }
        }
        Ok(Cluster {
            scheduler,
            max_jobs,
            running: Cell::new(0),
            orphans,
        })
    }
}

impl<S: Scheduler> Executor for Cluster<S> {
    fn launch(&self, job: Job) -> Admission<'_> {
        self.running.set(self.running.get() + 1);
        Admission::Started(Box::pin(async move {
            let outcome = self.scheduler.see_through(job).await;
            self.running.set(self.running.get() - 1);
            outcome
        }))
    }

    fn has_room(&self, _gpus: u32) -> bool {
        self.running.get() < self.max_jobs
    }

    fn slots(&self, _gpus: u32) -> usize {
        self.max_jobs
    }

    fn orphans(&self) -> Vec<(usize, Job)> {
        self.orphans.clone()
    }
}

/// Tells this run's jobs from all others, also from those of a copy of its folder.
pub fn identity(run: &Run) -> Result<u64> {
    let dir = run.folder.path.canonicalize()?;
    let bytes = dir.as_os_str().as_encoded_bytes().iter();
    Ok(bytes.fold(run.created_at.to_bits(), |hash, byte| {
        mix(hash, (*byte).into())
    }))
}

pub fn write_job(dir: &Path, job: &Job) -> Result<()> {
    write_atomically(&dir.join(JOB_FILE), true, |file| {
        Ok(serde_json::to_writer(file, job)?)
    })
}

pub fn read_job(dir: &Path) -> Result<Job> {
    let unreadable = || format!("cannot read the job in {}", dir.display());
    serde_json::from_slice(&std::fs::read(dir.join(JOB_FILE)).with_context(unreadable)?)
        .with_context(unreadable)
}

/// Shows what a job on another machine adds to its candidates' journals.
pub struct Journals<'a> {
    workspace: &'a Workspace,
    tails: Vec<(String, Tail<Event>)>,
}

impl<'a> Journals<'a> {
    /// What they hold already is not shown.
    pub fn of(workspace: &'a Workspace, job: &Job) -> Result<Journals<'a>> {
        let candidates = workspace.candidates()?;
        let variants = job.variants.iter().map(|index| &candidates[*index]);
        let all = [&job.candidate].into_iter().chain(variants);
        let tails = all.map(|it| (it.id.clone(), workspace.folder.tail(&it.id)));
        let mut journals = Journals {
            workspace,
            tails: tails.collect(),
        };
        journals.read()?;
        Ok(journals)
    }

    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.tails.iter().map(|(id, _)| id.as_str())
    }

    fn read(&mut self) -> Result<Vec<(String, Entry<Event>)>> {
        // One listing spares a shared file system a look for each variant that has not begun.
        let listing = std::fs::read_dir(self.workspace.folder.path.join("candidates"))?.flatten();
        let begun: HashSet<String> = listing
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        let mut entries = Vec::new();
        for (id, tail) in self.tails.iter_mut().filter(|(id, _)| begun.contains(id)) {
            entries.extend(tail.read()?.into_iter().map(|entry| (id.clone(), entry)));
        }
        entries.sort_by(|a, b| a.1.at.total_cmp(&b.1.at));
        Ok(entries)
    }

    /// Also returns the new events.
    pub fn show(&mut self) -> Result<Vec<Event>> {
        let entries = self.read()?;
        for (id, entry) in &entries {
            self.workspace.tell(Update::Event(id, &entry.event));
        }
        Ok(entries.into_iter().map(|(_, entry)| entry.event).collect())
    }
}

/// Whether the run has no more use for a job. A search that has not started when its time is over would only hold up
/// the confirmation.
pub fn is_over(workspace: &Workspace, job: &Job, has_started: bool) -> bool {
    let end = job.search_until.filter(|_| !has_started).or(job.deadline);
    workspace.is_interrupted() || end.is_some_and(|end| workspace.clock.now() > end)
}

/// Once a shared server's first candidate is done, the coordinator makes a new job of the rest.
fn is_lead_done(workspace: &Workspace, job: &Job) -> Result<bool> {
    let lead = workspace.folder.state(&job.candidate.id)?;
    let mut findings = job.tasks.iter().map(|task| lead.finding(task.workload));
    Ok(job.launch.is_some() && findings.all(|finding| finding.is_some()))
}

/// For a job that ended early.
pub fn is_worth_repeating(workspace: &Workspace, job: &Job) -> Result<bool> {
    Ok(!is_lead_done(workspace, job)? && !is_over(workspace, job, false))
}

/// Call only when the job has ended, so that its journal has no other writer.
pub fn give_up(workspace: &Workspace, job: &Job, fault: Fault) -> Result<Outcome> {
    let event = if job.profile_rate.is_some() {
        Event::Warning {
            text: format!("no profiler trace was saved: {fault}"),
        }
    } else if job.launch.is_none() || fault.kind == FaultKind::SetUp {
        Event::Failed { fault }
    } else if is_lead_done(workspace, job)? {
        return Ok(Outcome::Ended);
    } else {
        // A shared server is larger than its candidates, so its end is no verdict on them.
        Event::Withdrawn {
            setback: SharingFailure::Oversized,
            fault: Some(fault),
        }
    };
    workspace.tell(Update::Event(&job.candidate.id, &event));
    CandidateJournal::open(&workspace.folder, &job.candidate.id)?.append(Entry {
        at: workspace.clock.now(),
        event,
    })?;
    Ok(Outcome::Ended)
}
