//! The Jobs of one run: which are adopted, and what follows when one ends.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::{Result, bail};
use tempfile::NamedTempFile;

use super::attempt::{Attempt, End, Queue, Submission};
use super::inputs::pack_datasets;
use super::manifest::{CANDIDATE_NOTE, RUN_LABEL, SUBMITTED_NOTE};
use super::namespace::Namespace;
use crate::domain::{Clock, Fault, FaultKind, Job, text};
use crate::run::cluster::{self, Cluster, Journals, Scheduler};
use crate::run::executor::Outcome;
use crate::run::{Update, Workspace};
use crate::store::{Run, write_atomically};
use crate::workload::Workload;

/// After so many Jobs in a row have been lost before they finished a trial, the cluster is of no use for now.
const MOST_LOSSES: usize = 5;
/// In a candidate's folder, the name of the Job that is at work on the job beside it.
const NAME_FILE: &str = "job.name";

pub struct Jobs<'a> {
    workspace: &'a Workspace,
    namespace: Namespace,
    /// The value of `RUN_LABEL` on this run's Jobs, and on no other's.
    run: String,
    datasets: NamedTempFile,
    /// By candidate.
    adopted: RefCell<HashMap<String, Submission>>,
    queue: Queue,
}

impl<'a> Jobs<'a> {
    pub async fn cluster(
        workspace: &'a Workspace,
        namespace: Namespace,
        workloads: &[Workload],
        run: &Run,
    ) -> Result<Cluster<Jobs<'a>>> {
        let (run, mut adopted) = (format!("{:016x}", cluster::identity(run)?), HashMap::new());
        let found = namespace.labelled(RUN_LABEL, &run).await?;
        for job in found.iter().filter(|it| it["kind"] == "Job") {
            let note = |key: &str| text::word(&job["metadata"]["annotations"][key]);
            let (name, id) = (text::word(&job["metadata"]["name"]), note(CANDIDATE_NOTE));
            let current =
                std::fs::read_to_string(workspace.folder.candidate_dir(&id).join(NAME_FILE));
            match note(SUBMITTED_NOTE).parse() {
                Ok(at) if current.is_ok_and(|current| current == name) => {
                    adopted.insert(
                        id,
                        Submission {
                            name,
                            at,
                            exists: true,
                        },
                    );
                }
                // An earlier invocation was done with it, and could not delete it.
                _ => namespace.kubectl().delete_job(&name).await?,
            }
        }
        let max_jobs = namespace.settings.max_jobs;
        let jobs = Jobs {
            workspace,
            namespace,
            run,
            datasets: pack_datasets(workloads)?,
            adopted: RefCell::new(adopted),
            queue: Queue::default(),
        };
        let is_submitted = |jobs: &Jobs, id: &str| jobs.adopted.borrow().contains_key(id);
        Cluster::new(workspace, max_jobs, is_submitted, jobs)
    }

    /// The name is on disk before the Job exists, so that no kill leaves one that `resume` does not know.
    fn name_next(&self, job: &Job) -> Result<Submission> {
        let dir = self
            .workspace
            .folder
            .create_candidate_dir(&job.candidate.id)?;
        let name = format!("servetune-{}-{:08x}", &self.run[..8], rand::random::<u32>());
        cluster::write_job(&dir, job)?;
        write_atomically(&dir.join(NAME_FILE), true, |file| {
            Ok(file.write_all(name.as_bytes())?)
        })?;
        Ok(Submission {
            name,
            at: Clock::default().now(),
            exists: false,
        })
    }
}

impl Scheduler for Jobs<'_> {
    async fn see_through(&self, job: Job) -> Result<Outcome> {
        let (workspace, id, mut losses) = (self.workspace, &job.candidate.id, 0);
        let trials = || anyhow::Ok(workspace.folder.state(id)?.trials.len());
        loop {
            let adopted = self.adopted.borrow_mut().remove(id);
            let (submission, before) =
                (adopted.map_or_else(|| self.name_next(&job), Ok)?, trials()?);
            let attempt = Attempt {
                workspace,
                namespace: &self.namespace,
                run: &self.run,
                datasets: self.datasets.path(),
                queue: &self.queue,
                job: &job,
                submission,
            };
            let end = attempt.run(Journals::of(workspace, &job)?).await;
            let _ = std::fs::remove_file(workspace.folder.candidate_dir(id).join(NAME_FILE));
            let reason = match end? {
                End::Done => return Ok(Outcome::Ended),
                End::NoRoom(reason) => return Ok(Outcome::NoRoom(reason)),
                End::OutOfMemory(reason) => {
                    return cluster::give_up(
                        workspace,
                        &job,
                        Fault::new(FaultKind::Refused, reason),
                    );
                }
                End::Lost(reason) => reason,
            };
            losses = if trials()? > before { 0 } else { losses + 1 };
            if !cluster::is_worth_repeating(workspace, &job)? {
                return Ok(Outcome::Ended);
            } else if losses == MOST_LOSSES {
                bail!(
                    "{id}: {MOST_LOSSES} Jobs in a row were lost, the last because {reason}; that is no fault of the candidate"
                );
            }
            workspace.tell(Update::Note(&format!(
                "{id}: {reason}, so it is submitted again"
            )));
        }
    }
}
