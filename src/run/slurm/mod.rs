//! Runs each job through Slurm. The job is this same binary, and answers in its journal on the shared file system.

mod commands;
mod node;

use std::cell::Cell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::executor::{Admission, Executor};
use super::workspace::{Update, Workspace};
use crate::config::Slurm;
use crate::domain::{Entry, Event, Fault, FaultKind, Job, mix, text};
use crate::store::{CandidateJournal, Run, write_atomically};
use commands::{Queue, cancel, cpus_for, is_about_size, names_cpus, read_queue, slurm, with_gpus};
pub use node::run_submitted_job;

/// How often one job is submitted before its candidate is given up.
const MOST_SUBMISSIONS: usize = 4;
const JOB_FILE: &str = "job.json";
/// Written by a job that did all that it was asked, which one that was cancelled did not.
const DONE_FILE: &str = "job.done";
const JOURNAL_POLL: Duration = Duration::from_millis(250);

fn read_job(dir: &Path) -> Result<Job> {
    let unreadable = || format!("cannot read the job in {}", dir.display());
    serde_json::from_slice(&std::fs::read(dir.join(JOB_FILE)).with_context(unreadable)?)
        .with_context(unreadable)
}

pub struct Cluster<'a> {
    workspace: &'a Workspace,
    settings: &'a Slurm,
    dir: PathBuf,
    /// Begins the name of each of this run's jobs, and of no other's.
    prefix: String,
    orphans: Vec<(usize, Job)>,
    running: Cell<usize>,
    /// One look at the queue serves all jobs, to spare the controller.
    queue: Mutex<Option<(Instant, Queue)>>,
    began: Instant,
}

impl<'a> Cluster<'a> {
    /// Fails if Slurm cannot be reached.
    pub async fn check(settings: &Slurm) -> Result<()> {
        read_queue(&settings.sbatch_args, "").await.map(drop)
    }

    /// Fails if a job of this many GPUs would be refused. Submits nothing.
    pub async fn check_job(settings: &Slurm, gpus: u32) -> Result<()> {
        let mut arguments = with_gpus(&settings.sbatch_args, gpus);
        arguments.extend(["--nodes=1", "--test-only", "--wrap=true"].map(str::to_owned));
        slurm("sbatch", arguments, Vec::new()).await.map(drop)
    }

    pub async fn new(
        workspace: &'a Workspace,
        settings: &'a Slurm,
        run: &Run,
    ) -> Result<Cluster<'a>> {
        let dir = workspace.folder.path.canonicalize()?;
        let identity = dir
            .as_os_str()
            .as_encoded_bytes()
            .iter()
            .fold(run.created_at.to_bits(), |hash, byte| {
                mix(hash, (*byte).into())
            });
        let prefix = format!("servetune-{:08x}-", identity as u32);
        let queued: HashSet<String> = read_queue(&settings.sbatch_args, &prefix)
            .await?
            .into_keys()
            .collect();
        let mut orphans = Vec::new();
        for (index, candidate) in workspace.sweep.candidates.iter().enumerate() {
            if queued.contains(&format!("{prefix}{}", candidate.id)) {
                orphans.push((
                    index,
                    read_job(&workspace.folder.candidate_dir(&candidate.id))?,
                ));
            }
        }
        Ok(Cluster {
            workspace,
            settings,
            dir,
            prefix,
            orphans,
            running: Cell::new(0),
            queue: Mutex::new(None),
            began: Instant::now(),
        })
    }

    /// The job's id, if it was in the queue at some time after `since`.
    async fn queued(&self, name: &str, since: Instant) -> Result<Option<String>> {
        let mut latest = self.queue.lock().await;
        if latest.as_ref().is_none_or(|(at, _)| *at < since) {
            *latest = Some((
                Instant::now(),
                read_queue(&self.settings.sbatch_args, &self.prefix).await?,
            ));
        }
        Ok(latest
            .as_ref()
            .and_then(|(_, queue)| queue.get(name).cloned()))
    }

    /// Slurm's default is one CPU for the server and the load together. Small nodes get as many as they have.
    async fn sbatch(&self, arguments: Vec<String>, gpus: u32) -> Result<String> {
        let secrets = &self.workspace.sweep.secrets;
        let variables = || secrets.variables();
        let arguments: Vec<String> = arguments.iter().map(|word| secrets.expand(word)).collect();
        if names_cpus(&self.settings.sbatch_args) {
            return slurm("sbatch", arguments, variables()).await;
        }
        let mut cpus = cpus_for(gpus);
        loop {
            let asking = [vec![format!("--cpus-per-task={cpus}")], arguments.clone()].concat();
            match slurm("sbatch", asking, variables()).await {
                Err(refusal) if cpus > 1 && is_about_size(&refusal.to_string()) => cpus -= 1,
                Ok(answer) if cpus < cpus_for(gpus) => {
                    let text = format!(
                        "Slurm grants a job {cpus} CPUs of the {} that server and load need, so the rates may be too low",
                        cpus_for(gpus)
                    );
                    self.workspace
                        .tell(Update::Event("", &Event::Warning { text }));
                    return Ok(answer);
                }
                outcome => return outcome,
            }
        }
    }

    async fn submit(&self, job: &Job, name: &str, dir: &Path) -> Result<String> {
        write_atomically(&dir.join(JOB_FILE), true, |file| {
            Ok(serde_json::to_writer(file, job)?)
        })?;
        let program = std::env::current_exe()?;
        let command = text::shell_line([
            &*program.to_string_lossy(),
            "work",
            &self.dir.to_string_lossy(),
            &job.candidate.id,
        ]);
        // A login shell, because that is where `module` is defined; the submitter's PATH is put back after it.
        let path = text::shell_line([std::env::var("PATH").unwrap_or_default().as_str()]);
        let script = format!(
            "#!/bin/bash -l\nexport PATH={path}\nset -e\n{}\nexec {command}\n",
            self.settings.setup.join("\n")
        );
        write_atomically(&dir.join("job.sh"), true, |file| {
            Ok(file.write_all(script.as_bytes())?)
        })?;

        let mut arguments = vec!["--nodes=1".to_owned(), "--ntasks=1".to_owned()];
        arguments.extend(with_gpus(&self.settings.sbatch_args, job.candidate.gpus()));
        // Slurm would read a % in the path as a pattern.
        let output = format!("--output={}", dir.join("slurm.log").display()).replace('%', "%%");
        arguments.extend(
            [
                "--parsable",
                "--no-requeue",
                "--open-mode=append",
                &format!("--job-name={name}"),
                &output,
            ]
            .map(str::to_owned),
        );
        arguments.push(dir.join("job.sh").display().to_string());
        let answer = self.sbatch(arguments, job.candidate.gpus()).await?;
        Ok(answer
            .trim()
            .split(';')
            .next()
            .unwrap_or_default()
            .to_owned())
    }

    /// Shows the job's progress until it has left the queue. Cancels it if the run ends first.
    async fn follow(&self, job: &Job, name: &str, id: &str) -> Result<()> {
        let workspace = self.workspace;
        let candidates = workspace.candidates()?;
        let variants = job.variants.iter().map(|index| &candidates[*index]);
        let mut journals: Vec<_> = [&job.candidate]
            .into_iter()
            .chain(variants)
            .map(|it| (&it.id, workspace.folder.tail(&it.id)))
            .collect();
        let mut news = || {
            let mut entries = Vec::new();
            // One listing spares a shared file system a look for each variant that has not begun.
            let listing = std::fs::read_dir(self.dir.join("candidates"))?.flatten();
            let begun: HashSet<String> = listing
                .filter_map(|entry| entry.file_name().into_string().ok())
                .collect();
            for (id, journal) in journals.iter_mut().filter(|(id, _)| begun.contains(*id)) {
                entries.extend(journal.read()?.into_iter().map(|entry| (*id, entry)));
            }
            entries.sort_by(|a, b| a.1.at.total_cmp(&b.1.at));
            anyhow::Ok(entries)
        };
        news()?;
        let (mut last_look, mut cancelled_at, mut stopped, mut started) =
            (Instant::now(), None, false, false);
        loop {
            tokio::time::sleep(JOURNAL_POLL).await;
            for (id, entry) in news()? {
                (stopped, started) = (matches!(entry.event, Event::Stopped { .. }), true);
                workspace.tell(Update::Event(id, &entry.event));
            }
            // A search that is still in the queue when its time is over would only hold up the confirmation.
            let end = if started {
                job.deadline
            } else {
                job.search_until.or(job.deadline)
            };
            if cancelled_at.is_none()
                && (workspace.is_interrupted()
                    || end.is_some_and(|end| workspace.clock.now() > end))
            {
                cancel(&self.settings.sbatch_args, name, id).await;
                cancelled_at = Some(Instant::now());
            }
            let pause = if stopped || cancelled_at.is_some() {
                JOURNAL_POLL
            } else {
                (self.began.elapsed() / 60).clamp(Duration::from_secs(1), Duration::from_secs(15))
            };
            if last_look.elapsed() < pause {
                continue;
            }
            // A controller that does not answer says nothing about the job.
            let gone = self
                .queued(name, last_look)
                .await
                .is_ok_and(|found| found.is_none());
            last_look = Instant::now();
            if gone || cancelled_at.is_some_and(|at| at.elapsed() > Duration::from_secs(45)) {
                for (id, entry) in news()? {
                    workspace.tell(Update::Event(id, &entry.event));
                }
                return Ok(());
            }
        }
    }

    async fn see_through(&self, job: Job) -> Result<()> {
        let (workspace, id) = (self.workspace, &job.candidate.id);
        let (name, dir) = (
            format!("{}{id}", self.prefix),
            workspace.folder.create_candidate_dir(id)?.canonicalize()?,
        );
        let mut adopted = self.queued(&name, Instant::now()).await?;
        for submission in 1..=MOST_SUBMISSIONS {
            let (slurm_id, how) = match adopted.take() {
                Some(slurm_id) => (slurm_id, "adopted"),
                None => {
                    std::fs::remove_file(dir.join(DONE_FILE)).unwrap_or_default();
                    match self.submit(&job, &name, &dir).await {
                        Ok(slurm_id) => (
                            slurm_id,
                            if submission == 1 {
                                "submitted as"
                            } else {
                                "ended early, and was submitted again as"
                            },
                        ),
                        Err(refusal) => {
                            return self.give_up(
                                &job,
                                Fault::new(FaultKind::SetUp, format!("{refusal:#}")),
                            );
                        }
                    }
                }
            };
            workspace.tell(Update::Note(&format!("{id}: {how} Slurm job {slurm_id}")));
            self.follow(&job, &name, &slurm_id).await?;
            let late = job
                .search_until
                .or(job.deadline)
                .is_some_and(|end| workspace.clock.now() > end);
            // The coordinator makes a new job of the variants that are left.
            let lead = workspace.folder.state(id)?;
            let is_lead_done = job.launch.is_some()
                && job
                    .tasks
                    .iter()
                    .all(|task| lead.finding(task.workload).is_some());
            if dir.join(DONE_FILE).exists() || workspace.is_interrupted() || late || is_lead_done {
                return Ok(());
            }
        }
        let log = std::fs::read_to_string(dir.join("slurm.log")).unwrap_or_default();
        let last_words = text::excerpt(log.lines().last().unwrap_or_default(), 300);
        self.give_up(
            &job,
            Fault::new(
                FaultKind::SetUp,
                format!("its Slurm job ended early {MOST_SUBMISSIONS} times: {last_words}"),
            ),
        )
    }

    /// No job of the candidate is in the queue, so its journal has no other writer.
    fn give_up(&self, job: &Job, fault: Fault) -> Result<()> {
        let event = if job.profile_rate.is_some() {
            Event::Warning {
                text: format!("no profiler trace was saved: {fault}"),
            }
        } else {
            Event::Failed { fault }
        };
        self.workspace
            .tell(Update::Event(&job.candidate.id, &event));
        CandidateJournal::open(&self.workspace.folder, &job.candidate.id)?.append(Entry {
            at: self.workspace.clock.now(),
            event,
        })
    }
}

impl Executor for Cluster<'_> {
    fn launch(&self, job: Job) -> Admission<'_> {
        self.running.set(self.running.get() + 1);
        Admission::Started(Box::pin(async move {
            let outcome = self.see_through(job).await;
            self.running.set(self.running.get() - 1);
            outcome
        }))
    }

    fn has_room(&self, _gpus: u32) -> bool {
        self.running.get() < self.settings.max_jobs
    }

    fn slots(&self, _gpus: u32) -> usize {
        self.settings.max_jobs
    }

    fn orphans(&self) -> Vec<(usize, Job)> {
        self.orphans.clone()
    }
}
