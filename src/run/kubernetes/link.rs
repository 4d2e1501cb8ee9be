//! The submitter's end of the link to a pod.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::BufReader;
use tokio::process::{Child, ChildStdin, ChildStdout};
use tokio::time::timeout;

use super::inputs::{self, RUN_FOLDER};
use super::kubectl::Failure;
use super::manifest::BINARY;
use super::mirror::{self, Mirror, Stretch};
use super::namespace::Namespace;
use super::protocol::{self, Reply, Request, Status};
use crate::domain::{Job, text};
use crate::run::{Update, Workspace};
use crate::store::Folder;

/// For one line. A pod answers every two seconds, and a chunk takes this long at 0.4 Mbit/s.
const PATIENCE: Duration = Duration::from_secs(30);

/// Errors of the type `Failure` are the connection's, and any other is this machine's.
pub struct Link<'a> {
    workspace: &'a Workspace,
    /// Those of the run folder into which the pod may write.
    folders: Vec<String>,
    /// The rest of the run, by which a shared server chooses its next variant.
    others: Option<Mirror>,
    kubectl: Option<Child>,
    to: ChildStdin,
    from: BufReader<ChildStdout>,
}

impl<'a> Link<'a> {
    /// Gives the pod its job unless it has it. `ids` are the job's candidates.
    pub async fn open(
        workspace: &'a Workspace,
        namespace: &Namespace,
        pod: &str,
        (job, ids): (&Job, impl Iterator<Item = &str>),
        datasets: &Path,
    ) -> Result<Link<'a>> {
        let mut kubectl = namespace
            .exec(pod, &[BINARY, "pod-link"])
            .spawn()
            .map_err(Failure::from)?;
        let streams = kubectl.stdin.take().zip(kubectl.stdout.take());
        let (to, from) = streams.context("kubectl has no streams")?;
        let folders = ids.map(|id| format!("candidates/{id}"));
        let mut link = Link {
            workspace,
            folders: folders
                .chain(job.profile_rate.map(|_| "profile".to_owned()))
                .collect(),
            others: job
                .launch
                .map(|_| Mirror::empty(workspace.folder.path.clone())),
            kubectl: Some(kubectl),
            to,
            from: BufReader::new(from),
        };
        if let Reply::Greeting { has_job: false } = link.receive().await? {
            let (files, mut assignment) = inputs::for_pod(workspace, job, datasets, &link.folders)?;
            for chunk in files.iter().flat_map(Stretch::chunks) {
                link.send(&Request::Put(chunk?)).await?;
            }
            link.send_others().await?;
            assignment.now = workspace.clock.now();
            link.send(&Request::Begin(Box::new(assignment))).await?;
        }
        let listing = mirror::listing(&workspace.folder.path, &link.folders)?;
        link.send(&Request::Follow(link.folders.clone(), listing))
            .await?;
        Ok(link)
    }

    /// What kubectl says as it ends.
    async fn failure(&mut self) -> Failure {
        if let Some(kubectl) = self.kubectl.take()
            && let Ok(Ok(output)) =
                timeout(Duration::from_secs(2), kubectl.wait_with_output()).await
        {
            return Failure::of(&output.stderr);
        }
        Failure::Unanswered("the pod does not answer".to_owned())
    }

    async fn send(&mut self, request: &Request) -> Result<(), Failure> {
        match timeout(PATIENCE, protocol::send(&mut self.to, request)).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(self.failure().await),
        }
    }

    async fn receive(&mut self) -> Result<Reply, Failure> {
        match timeout(PATIENCE, protocol::receive(&mut self.from)).await {
            Ok(Ok(reply)) => Ok(reply),
            _ => Err(self.failure().await),
        }
    }

    async fn send_others(&mut self) -> Result<()> {
        let (Some(others), root) = (&mut self.others, &self.workspace.folder.path) else {
            return Ok(());
        };
        let all = root
            .join("candidates")
            .read_dir()?
            .flatten()
            .map(|it| it.path());
        let foreign = all.filter(|dir| !self.folders.iter().any(|own| dir.ends_with(own)));
        let journals = foreign.map(|dir| dir.join(Folder::CANDIDATE_JOURNAL));
        let news = others.news(journals.chain([root.join(Folder::RUN_JOURNAL)]));
        for chunk in news.iter().flat_map(Stretch::chunks) {
            let mut chunk = chunk?;
            chunk.path.insert_str(0, &format!("{RUN_FOLDER}/"));
            self.send(&Request::Put(chunk)).await?;
        }
        Ok(())
    }

    /// Writes what is new in the pod into the run folder.
    pub async fn poll(&mut self) -> Result<Status> {
        self.send_others().await?;
        self.send(&Request::Poll).await?;
        let root = &self.workspace.folder.path;
        loop {
            match self.receive().await? {
                Reply::Put(chunk) => {
                    let path = Path::new(&chunk.path);
                    ensure!(
                        self.folders.iter().any(|folder| path.starts_with(folder)),
                        "the pod sent {}, which is not its job's",
                        text::excerpt(&chunk.path, 200)
                    );
                    let unwritable = || format!("cannot write {}", root.join(path).display());
                    mirror::put(root, &chunk).with_context(unwritable)?;
                }
                Reply::Note(note) => self
                    .workspace
                    .tell(Update::Note(&text::excerpt(&note, 400))),
                Reply::Status(status) => return Ok(status),
                Reply::Greeting { .. } => {}
            }
        }
    }
}
