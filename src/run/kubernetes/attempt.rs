//! One Job, from its submission until nothing is left of it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::kubectl::Failure;
use super::link::Link;
use super::manifest::Order;
use super::namespace::Namespace;
use super::phase::{self, Phase};
use super::protocol::Status;
use crate::domain::{Clock, Event, Job, text};
use crate::run::cluster::{Journals, is_over};
use crate::run::{Update, Workspace};

/// A pull that failed is tried again after 10 s and after 20 s more.
const STUCK_PATIENCE: Duration = Duration::from_secs(35);
/// A pod's grace period, and the time that the cluster takes to clear it away.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(45);

pub struct Submission {
    pub name: String,
    /// By the wall clock, which goes on while a laptop sleeps.
    pub at: f64,
    pub exists: bool,
}

pub enum End {
    /// The work is done, or the run has no more use for it.
    Done,
    NoRoom(String),
    OutOfMemory(String),
    Lost(String),
}

/// How long a run's Jobs have waited for others. While one of our own has GPUs, the rest may be waiting for that.
#[derive(Default)]
pub struct Queue {
    /// By the number of GPUs.
    waiting_since: RefCell<HashMap<u32, Instant>>,
}

impl Queue {
    fn note_progress(&self) {
        self.waiting_since.borrow_mut().clear();
    }

    fn waited(&self, gpus: u32) -> Duration {
        let mut since = self.waiting_since.borrow_mut();
        since.entry(gpus).or_insert_with(Instant::now).elapsed()
    }
}

pub struct Attempt<'a> {
    pub workspace: &'a Workspace,
    pub namespace: &'a Namespace,
    pub run: &'a str,
    pub datasets: &'a Path,
    pub queue: &'a Queue,
    pub job: &'a Job,
    pub submission: Submission,
}

/// What has been seen of a Job so far.
struct Watch<'a> {
    journals: Journals<'a>,
    exists: bool,
    installed_in: Option<String>,
    /// The latest line about it.
    said: String,
    /// The kind of its phase, and since when it has had that kind without a word from its pod.
    phase: Option<std::mem::Discriminant<Phase>>,
    since: Instant,
}

impl Attempt<'_> {
    pub async fn run(&self, journals: Journals<'_>) -> Result<End> {
        let (name, has_started) = (&self.submission.name, Cell::new(false));
        let mut follow = std::pin::pin!(self.follow(journals, &has_started));
        let over = async {
            while !is_over(self.workspace, self.job, has_started.get()) {
                sleep(Duration::from_millis(100)).await;
            }
        };
        let end = tokio::select! {
            end = &mut follow => Some(end),
            never = self.renew_lease() => match never {},
            () = over => None,
        };
        let remove = async {
            // Its last entries come while it is being deleted.
            if end.is_none() {
                let kubectl = self.namespace.kubectl();
                let _ = tokio::join!(follow, kubectl.delete_job(name));
            }
            self.namespace.remove(name).await;
        };
        let is_gone = tokio::select! {
            removed = timeout(REMOVAL_PATIENCE, remove) => removed.is_ok(),
            () = self.workspace.stop.hurried() => {
                let kubectl = self.namespace.kubectl();
                timeout(Duration::from_secs(3), kubectl.delete_job(name)).await.is_ok_and(|it| it.is_ok())
            }
        };
        if !is_gone {
            let lease = text::duration(self.namespace.settings.lease_s);
            let text =
                format!("the Job {name} may still be there; it ends by itself within {lease}");
            self.workspace
                .tell(Update::Event("", &Event::Warning { text }));
        }
        end.unwrap_or(Ok(End::Done))
    }

    /// The cluster itself ends a Job at its deadline, in whatever phase, so the deadline is kept one lease ahead.
    async fn renew_lease(&self) -> Infallible {
        let (lease, name) = (self.namespace.lease(), &self.submission.name);
        let mut pause = if self.submission.exists {
            Duration::ZERO
        } else {
            lease / 4
        };
        let mut counted_from = self.submission.at;
        loop {
            sleep(pause).await;
            let now = Clock::default().now();
            let seconds = ((now - counted_from).max(0.0) + lease.as_secs_f64()).ceil() as u64;
            let patch = json!({"spec": {"activeDeadlineSeconds": seconds}}).to_string();
            let shown = "--output=jsonpath={.spec.suspend}";
            let arguments = [
                "patch",
                "job",
                name,
                "--type=merge",
                "--patch",
                &patch,
                shown,
            ];
            let renewed = self.namespace.kubectl().text(&arguments, "").await;
            // The time that a queue holds it back does not count towards its deadline.
            if renewed.as_deref().is_ok_and(|it| it.trim() == "true") {
                counted_from = now;
            }
            pause = lease / if renewed.is_ok() { 4 } else { 16 };
        }
    }

    fn image(&self) -> Option<&str> {
        self.workspace.sweep.image_of(&self.job.candidate)
    }

    /// A state that lasts is told once.
    fn say(&self, watch: &mut Watch, line: String) {
        if text::gist(&line) != text::gist(&watch.said) {
            let id = &self.job.candidate.id;
            self.workspace.tell(Update::Note(&format!("{id}: {line}")));
        }
        watch.said = line;
    }

    /// Submits the Job unless that has been done. A submission whose answer was lost shows at the next look.
    async fn look(&self, watch: &mut Watch<'_>) -> Result<Phase, Failure> {
        let name = &self.submission.name;
        let phase = self.namespace.phase(name).await?;
        if watch.exists || phase != Phase::Absent {
            watch.exists = true;
            return Ok(phase);
        }
        let order = Order {
            name,
            run: self.run,
            candidate: &self.job.candidate.id,
            submitted_at: self.submission.at,
            image: self.image(),
            gpus: Some(self.job.candidate.gpus()),
        };
        match self.namespace.submit(&order).await {
            Err(Failure::Refused(cause)) => return Ok(phase::of_refusal(&cause)),
            outcome => outcome?,
        }
        watch.exists = true;
        self.say(watch, format!("submitted as Job {name}"));
        Ok(Phase::Starting(None))
    }

    async fn follow(&self, journals: Journals<'_>, has_started: &Cell<bool>) -> Result<End> {
        let mut watch = Watch {
            journals,
            exists: self.submission.exists,
            installed_in: None,
            said: String::new(),
            phase: None,
            since: Instant::now(),
        };
        if watch.exists {
            self.say(&mut watch, format!("adopted Job {}", self.submission.name));
        }
        let (sweep, mut answered_at) = (&self.workspace.sweep, Instant::now());
        let patience = self.namespace.settings.lease_s.max(sweep.wait_for_gpus_s);
        while !is_over(self.workspace, self.job, has_started.get()) {
            match self.look(&mut watch).await {
                Ok(phase) => {
                    if let Some(end) = self.act_on(phase, &mut watch, has_started).await? {
                        return Ok(end);
                    }
                    answered_at = Instant::now();
                }
                Err(Failure::Unanswered(why)) if answered_at.elapsed().as_secs_f64() < patience => {
                    self.say(&mut watch, format!("the cluster does not answer ({why})"));
                }
                Err(failure) => bail!("the cluster cannot be used any more: {failure}"),
            }
            let pause = watch.since.elapsed() / 8;
            let pause = pause.clamp(Duration::from_millis(700), Duration::from_secs(5));
            let _ = timeout(pause, self.workspace.interrupted()).await;
        }
        Ok(End::Done)
    }

    async fn act_on(
        &self,
        phase: Phase,
        watch: &mut Watch<'_>,
        has_started: &Cell<bool>,
    ) -> Result<Option<End>> {
        let (sweep, kind) = (&self.workspace.sweep, Some(std::mem::discriminant(&phase)));
        if std::mem::replace(&mut watch.phase, kind) != kind {
            watch.since = Instant::now();
        }
        let lasted = watch.since.elapsed();
        match phase {
            Phase::Absent => return Ok(Some(End::Lost("its Job was deleted".to_owned()))),
            Phase::Lost(reason) => return Ok(Some(End::Lost(reason))),
            Phase::OutOfMemory(reason) => return Ok(Some(End::OutOfMemory(reason))),
            Phase::Pending(reason) => {
                self.say(watch, format!("waiting for room in the cluster: {reason}"));
                let waited = self.queue.waited(self.job.candidate.gpus());
                // Our own pods are heard from every few seconds, and one that has just ended frees its GPUs.
                if waited.as_secs_f64() >= sweep.wait_for_gpus_s.max(10.0) {
                    return Ok(Some(End::NoRoom(reason)));
                }
            }
            Phase::Stuck(reason) => {
                ensure!(lasted < STUCK_PATIENCE, "{reason}");
                self.say(watch, reason);
            }
            Phase::Starting(cause) => {
                ensure!(
                    lasted.as_secs_f64() < sweep.startup_timeout_s,
                    "the pod of Job {} did not start within {} ({}); raise server.startup-timeout",
                    self.submission.name,
                    text::duration(sweep.startup_timeout_s),
                    cause
                        .as_deref()
                        .unwrap_or("its image or an init container may be slow")
                );
                if lasted > Duration::from_secs(5) {
                    self.queue.note_progress();
                    let cause = cause.map(|it| format!(" ({it})")).unwrap_or_default();
                    self.say(watch, format!("its pod is being prepared{cause}"));
                }
            }
            Phase::Running(_) if lasted > self.namespace.lease() => {
                return Ok(Some(End::Lost(format!(
                    "its pod was silent for a whole lease ({})",
                    watch.said
                ))));
            }
            Phase::Running(pod) => {
                has_started.set(true);
                match self
                    .attend(&pod, watch)
                    .await
                    .map_err(anyhow::Error::downcast)
                {
                    Ok(end) => return Ok(Some(end)),
                    Err(Ok(Failure::Unanswered(why))) => {
                        self.say(watch, format!("the link to its pod broke ({why})"));
                    }
                    Err(Ok(refusal)) => return Err(refusal.into()),
                    Err(Err(error)) => return Err(error),
                }
            }
        }
        Ok(None)
    }

    /// Stays linked to the pod until its work ends.
    async fn attend(&self, pod: &str, watch: &mut Watch<'_>) -> Result<End> {
        self.queue.note_progress();
        if watch.installed_in.as_deref() != Some(pod) {
            self.namespace.install(pod, self.image()).await??;
            watch.installed_in = Some(pod.to_owned());
        }
        let job = (self.job, watch.journals.ids());
        let mut link = Link::open(self.workspace, self.namespace, pod, job, self.datasets).await?;
        loop {
            let status = link.poll().await?;
            (watch.since, watch.said) = (Instant::now(), String::new());
            self.queue.note_progress();
            watch.journals.show()?;
            return match status {
                Status::Working => continue,
                Status::Done => Ok(End::Done),
                Status::Stopped => Ok(End::Lost(
                    "its pod was evicted, deleted or out of lease".to_owned(),
                )),
                Status::Diverged => Ok(End::Lost("its journal was changed meanwhile".to_owned())),
                Status::Failed(reason) => bail!("the pod {pod} cannot do its work: {reason}"),
            };
        }
    }
}
