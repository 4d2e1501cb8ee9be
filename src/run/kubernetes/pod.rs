//! What runs in a pod: the worker, on a copy of its part of the run folder, and the pod's end of the link.

use std::cell::{Cell, RefCell};
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::BufReader;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::timeout;

use super::inputs::{RUN_FOLDER, unpack_datasets};
use super::manifest::{HOME, NODE_VARIABLE};
use super::mirror::{self, Mirror, Stretch, files_in};
use super::protocol::{Assignment, Reply, Request, Status, receive, send};
use crate::domain::{Clock, Stop, mask};
use crate::run::prepare::restore_from;
use crate::run::worker::work;
use crate::run::{Update, Workspace};
use crate::server::{Lease, LiveServer, ModelTokenizers, Site, check_program};
use crate::store::Folder;

/// A poll is answered after this long, even if nothing has happened.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);
/// How long a pod that is being ended waits for the submitter to take its last entries. Its server has had 5 s of the 30.
const LAST_WORDS: Duration = Duration::from_secs(22);

fn socket() -> PathBuf {
    Path::new(HOME).join("link")
}

fn run_folder() -> PathBuf {
    Path::new(HOME).join(RUN_FOLDER)
}

struct Pod {
    /// Taken when the job comes.
    begin: Cell<Option<oneshot::Sender<Box<Assignment>>>>,
    status: RefCell<Status>,
    notes: RefCell<Vec<String>>,
    is_delivered: watch::Sender<bool>,
    /// The submitter has been told how the work ended.
    has_reported: Notify,
}

impl Pod {
    async fn work(self: &Rc<Pod>, assignment: Assignment, stop: &Stop) -> Result<()> {
        let Assignment {
            mut sweep,
            job,
            variables,
            now,
        } = assignment;
        let clock = Clock::set_to(now);
        sweep.secrets.receive(variables);
        // Relative paths in production's flags start at the image's working folder.
        sweep.dir = std::env::current_dir()?;
        check_program(&sweep.of_server(&job.candidate.server)).context("in the pod's image")?;
        let workloads = restore_from(&sweep, unpack_datasets()?)?;
        let (observing, noting) = (Rc::clone(self), Rc::clone(self));
        let observer = move |update: Update| match update {
            Update::Event(..) => drop(observing.is_delivered.send_replace(false)),
            Update::Note(text) => observing.notes.borrow_mut().push(text.to_owned()),
            _ => {}
        };
        let folder = Folder::at(run_folder());
        let log = folder.candidate_dir(&job.candidate.id).join("server.log");
        let workspace = Workspace {
            clock,
            is_delivered: self.is_delivered.clone(),
            ..Workspace::new(
                sweep.clone(),
                &workloads,
                folder,
                stop.clone(),
                Box::new(observer),
            )
        };
        let lease = Lease::inherited(sweep.hardware.as_ref(), NODE_VARIABLE);
        let (seen, given) = (lease.gpu_count(), job.candidate.gpus() as usize);
        ensure!(
            seen <= given,
            "it sees {seen} GPUs and was given {given}, so it would measure on those of others; \
             give `kubernetes.pod-from` a template that is not privileged"
        );
        let site = Rc::new(Site {
            sweep,
            workloads,
            model_tokenizers: ModelTokenizers::default(),
            stop: stop.clone(),
            note: Box::new(move |text| noting.notes.borrow_mut().push(text.to_owned())),
        });
        work(&workspace, &job, &mut LiveServer::new(site, lease, log)).await
    }

    /// What the submitter lacks, as soon as there is an entry among it.
    async fn news(&self, mirror: &mut Mirror, folders: &[String]) -> (Vec<Stretch>, Status) {
        let root = run_folder();
        let mut news = mirror.news(files_in(&root, folders));
        let is_working = *self.status.borrow() == Status::Working;
        if is_working && !news.iter().any(Stretch::is_of_journal) {
            self.is_delivered.send_replace(true);
            let mut changes = self.is_delivered.subscribe();
            let _ = timeout(LONGEST_SILENCE, changes.wait_for(|it| !it)).await;
            news.extend(mirror.news(files_in(&root, folders)));
        }
        (news, self.status.borrow().clone())
    }

    async fn answer(&self, mut link: UnixStream) -> io::Result<()> {
        let (from, mut to) = link.split();
        let (mut from, mut mirror, mut folders) = (BufReader::new(from), None, Vec::new());
        let begin = self.begin.take();
        let has_job = begin.is_none();
        self.begin.set(begin);
        send(&mut to, &Reply::Greeting { has_job }).await?;
        loop {
            match receive(&mut from).await? {
                // Any of them may be a script.
                Request::Put(chunk) => mirror::put(Path::new(HOME), &chunk)?
                    .set_permissions(Permissions::from_mode(0o755))?,
                Request::Begin(it) => drop(self.begin.take().map(|begin| begin.send(it))),
                Request::Follow(wanted, listing) => {
                    (folders, mirror) = (wanted, Mirror::new(run_folder(), &listing))
                }
                Request::Poll => {
                    let (news, status) = match &mut mirror {
                        Some(mirror) => self.news(mirror, &folders).await,
                        None => (Vec::new(), Status::Diverged),
                    };
                    for chunk in news.iter().flat_map(Stretch::chunks) {
                        send(&mut to, &Reply::Put(chunk?)).await?;
                    }
                    for note in self.notes.take() {
                        send(&mut to, &Reply::Note(note)).await?;
                    }
                    send(&mut to, &Reply::Status(status.clone())).await?;
                    if status != Status::Working {
                        // The submitter hangs up once it has read all of that.
                        let _ = receive::<Request>(&mut from).await;
                        self.has_reported.notify_one();
                        return Ok(());
                    }
                }
            }
        }
    }

    /// A new link replaces the one before it, which may be dead without having been closed.
    async fn serve(&self, listener: UnixListener) -> io::Result<()> {
        let mut link = listener.accept().await?.0;
        loop {
            link = tokio::select! {
                next = listener.accept() => next?.0,
                _ = self.answer(link) => listener.accept().await?.0,
            };
        }
    }
}

/// The body of the hidden `pod` command, which is the container's first process. It ends when the Job is deleted.
pub async fn run_pod(stop: Stop) -> Result<()> {
    let (begin, assigned) = oneshot::channel();
    let pod = Rc::new(Pod {
        begin: Cell::new(Some(begin)),
        status: RefCell::new(Status::Working),
        notes: RefCell::default(),
        is_delivered: watch::Sender::new(true),
        has_reported: Notify::new(),
    });
    let life = async {
        let assignment = tokio::select! {
            assignment = assigned => assignment?,
            () = stop.requested() => return Ok(()),
        };
        pod.status
            .replace(match pod.work(*assignment, &stop).await {
                Err(error) => Status::Failed(mask::masked(&format!("{error:#}"))),
                Ok(()) if stop.signal().is_some() => Status::Stopped,
                Ok(()) => Status::Done,
            });
        pod.is_delivered.send_replace(false);
        stop.requested().await;
        let _ = timeout(LAST_WORDS, pod.has_reported.notified()).await;
        Ok(())
    };
    tokio::select! {
        outcome = life => outcome,
        outcome = pod.serve(UnixListener::bind(socket())?) => Ok(outcome?),
    }
}

/// The body of the hidden `pod-link` command, which joins the streams of `kubectl exec` to the first process.
pub async fn relay() -> Result<()> {
    let connect = async {
        loop {
            match UnixStream::connect(socket()).await {
                Ok(link) => return link,
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    };
    let link = timeout(Duration::from_secs(15), connect).await;
    let mut link = link.context("the pod's first process does not answer")?;
    let ((mut from, mut to), mut input, mut output) =
        (link.split(), tokio::io::stdin(), tokio::io::stdout());
    tokio::select! {
        copied = tokio::io::copy(&mut input, &mut to) => copied?,
        copied = tokio::io::copy(&mut from, &mut output) => copied?,
    };
    Ok(())
}
