//! Runs each job through Slurm. The job is this same binary, and answers in its journal on the shared file system.

mod commands;
mod node;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::cluster::{self, Cluster, Journals, Scheduler};
use super::executor::Outcome;
use super::workspace::{Update, Workspace};
use crate::config;
use crate::domain::{Event, Fault, FaultKind, Job, text};
use crate::store::{Run, write_atomically};
use commands::{Queue, cancel, cpus_for, is_about_size, names_cpus, read_queue, slurm, with_gpus};
pub use node::run_submitted_job;

/// How often one job is submitted before its candidate is given up.
const MOST_SUBMISSIONS: usize = 4;
/// Written by a job that did all that it was asked, which one that was cancelled did not.
const DONE_FILE: &str = "job.done";
const JOURNAL_POLL: Duration = Duration::from_millis(250);

pub struct Slurm<'a> {
    workspace: &'a Workspace,
    settings: &'a config::Slurm,
    dir: PathBuf,
    /// Begins the name of each of this run's jobs, and of no other's.
    prefix: String,
    /// One look at the queue serves all jobs, to spare the controller.
    queue: Mutex<Option<(Instant, Queue)>>,
    began: Instant,
}

impl<'a> Slurm<'a> {
    /// Fails if Slurm cannot be reached.
    pub async fn check(settings: &config::Slurm) -> Result<()> {
        read_queue(&settings.sbatch_args, "").await.map(drop)
    }

    /// Fails if a job of this many GPUs would be refused. Submits nothing.
    pub async fn check_job(settings: &config::Slurm, gpus: u32) -> Result<()> {
        let mut arguments = with_gpus(&settings.sbatch_args, gpus);
        arguments.extend(["--nodes=1", "--test-only", "--wrap=true"].map(str::to_owned));
        slurm("sbatch", arguments, Vec::new()).await.map(drop)
    }

    pub async fn cluster(
        workspace: &'a Workspace,
        settings: &'a config::Slurm,
        run: &Run,
    ) -> Result<Cluster<Slurm<'a>>> {
        let prefix = format!("servetune-{:08x}-", cluster::identity(run)? as u32);
        let queue = read_queue(&settings.sbatch_args, &prefix).await?;
        let slurm = Slurm {
            workspace,
            settings,
            dir: workspace.folder.path.canonicalize()?,
            prefix,
            queue: Mutex::new(None),
            began: Instant::now(),
        };
        let is_queued = |slurm: &Slurm, id: &str| queue.contains_key(&slurm.name(id));
        Cluster::new(workspace, settings.max_jobs, is_queued, slurm)
    }

    fn name(&self, id: &str) -> String {
        format!("{}{id}", self.prefix)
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
        cluster::write_job(dir, job)?;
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
        let mut journals = Journals::of(self.workspace, job)?;
        let (mut last_look, mut cancelled_at, mut stopped, mut started) =
            (Instant::now(), None, false, false);
        loop {
            tokio::time::sleep(JOURNAL_POLL).await;
            for event in journals.show()? {
                (stopped, started) = (matches!(event, Event::Stopped { .. }), true);
            }
            if cancelled_at.is_none() && cluster::is_over(self.workspace, job, started) {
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
                return journals.show().map(drop);
            }
        }
    }
}

impl Scheduler for Slurm<'_> {
    async fn see_through(&self, job: Job) -> Result<Outcome> {
        let (workspace, id) = (self.workspace, &job.candidate.id);
        let (name, dir) = (
            self.name(id),
            workspace.folder.create_candidate_dir(id)?.canonicalize()?,
        );
        let give_up = |why| cluster::give_up(workspace, &job, Fault::new(FaultKind::SetUp, why));
        let mut adopted = self.queued(&name, Instant::now()).await?;
        for submission in 1..=MOST_SUBMISSIONS {
            let (slurm_id, how) = match adopted.take() {
                Some(slurm_id) => (slurm_id, "adopted"),
                None => {
                    std::fs::remove_file(dir.join(DONE_FILE)).unwrap_or_default();
                    match self.submit(&job, &name, &dir).await {
                        Ok(slurm_id) if submission == 1 => (slurm_id, "submitted as"),
                        Ok(slurm_id) => (slurm_id, "ended early, and was submitted again as"),
                        Err(refusal) => return give_up(format!("{refusal:#}")),
                    }
                }
            };
            workspace.tell(Update::Note(&format!("{id}: {how} Slurm job {slurm_id}")));
            self.follow(&job, &name, &slurm_id).await?;
            if dir.join(DONE_FILE).exists() || !cluster::is_worth_repeating(workspace, &job)? {
                return Ok(Outcome::Ended);
            }
        }
        let log = std::fs::read_to_string(dir.join("slurm.log")).unwrap_or_default();
        let last_words = text::excerpt(log.lines().last().unwrap_or_default(), 300);
        give_up(format!(
            "its Slurm job ended early {MOST_SUBMISSIONS} times: {last_words}"
        ))
    }
}
