//! Runs jobs as tasks of this process.

use std::rc::Rc;

use super::executor::{Admission, Executor, Outcome};
use super::replicas::Replicas;
use super::worker::work;
use super::workspace::Workspace;
use crate::domain::{Candidate, Job, Server};
use crate::server::{Claim, LiveServer, Pool, Site};
use crate::store::Folder;

/// Makes a server for a slot. Dropping the server gives the slot back.
pub trait Fleet {
    type Server: Server;

    /// `replica` is 0 for the server that is measured.
    fn server(
        &self,
        candidate: &Candidate,
        lease: crate::server::Lease,
        replica: usize,
    ) -> Self::Server;
}

pub struct LiveFleet {
    pub site: Rc<Site>,
    pub folder: Folder,
}

impl Fleet for LiveFleet {
    type Server = LiveServer;

    fn server(
        &self,
        candidate: &Candidate,
        lease: crate::server::Lease,
        replica: usize,
    ) -> LiveServer {
        let log = if replica == 0 {
            "server.log".to_owned()
        } else {
            format!("replica-{replica}.log")
        };
        LiveServer::new(
            Rc::clone(&self.site),
            lease,
            self.folder.candidate_dir(&candidate.id).join(log),
        )
    }
}

pub struct Local<'a, F> {
    pub workspace: &'a Workspace,
    pub pool: Pool,
    pub fleet: F,
}

impl<F: Fleet> Executor for Local<'_, F> {
    fn launch(&self, job: Job) -> Admission<'_> {
        let gpus = job.candidate.gpus();
        let mut servers = match self.pool.claim(gpus) {
            Claim::Granted(lease) => vec![self.fleet.server(&job.candidate, lease, 0)],
            Claim::Full => return Admission::Full,
            Claim::Occupied(reason) => return Admission::Occupied(reason),
            Claim::Impossible(reason) => return Admission::Impossible(reason),
        };
        while self.workspace.sweep.confirm_full_node
            && job.confirms()
            && let Claim::Granted(lease) = self.pool.claim(gpus)
        {
            servers.push(self.fleet.server(&job.candidate, lease, servers.len()));
        }
        Admission::Started(Box::pin(async move {
            work(self.workspace, &job, &mut Replicas(servers)).await?;
            Ok(Outcome::Ended)
        }))
    }

    fn has_room(&self, gpus: u32) -> bool {
        self.pool.has_room(gpus)
    }

    fn slots(&self, gpus: u32) -> usize {
        self.pool.slots(gpus)
    }
}
