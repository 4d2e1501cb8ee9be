//! Where jobs run: here, or on a cluster.

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use crate::domain::Job;

pub enum Launch<'a> {
    /// Ends once the worker has, and its server is gone. The answer is in the candidate's journal.
    Started(LocalBoxFuture<'a, Result<()>>),
    /// Our own jobs take up the room.
    Full,
    /// Someone else does, as described.
    Occupied(String),
    Impossible(String),
}

pub trait Executor {
    fn launch(&self, job: Job) -> Launch<'_>;

    /// Whether a server of this many GPUs could start, were nobody else in the way.
    fn has_room(&self, gpus: u32) -> bool;

    /// Whether at most one job runs at a time.
    fn is_serial(&self) -> bool;

    /// The candidates, by index, whose jobs from an earlier invocation are still running. Launching one adopts it.
    fn orphans(&self) -> Vec<usize> {
        Vec::new()
    }
}
