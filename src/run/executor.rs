//! Where jobs run: here, or on a cluster.

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use crate::domain::Job;

/// How a job that was admitted has ended.
pub enum Outcome {
    /// The answer is in the candidate's journal.
    Ended,
    /// It waited in a cluster for as long as it may, for this reason, and never started.
    NoRoom(String),
}

pub enum Admission<'a> {
    /// Ends once the worker has, and its server is gone.
    Started(LocalBoxFuture<'a, Result<Outcome>>),
    /// Our own jobs take up the room.
    Full,
    /// Someone else does, as described.
    Occupied(String),
    Impossible(String),
}

pub trait Executor {
    fn launch(&self, job: Job) -> Admission<'_>;

    /// Whether a server of this many GPUs could start, were nobody else in the way.
    fn has_room(&self, gpus: u32) -> bool;

    /// How many servers of this many GPUs can run at a time.
    fn slots(&self, gpus: u32) -> usize;

    /// The jobs from an earlier invocation that are still running, by their candidate's index. Launching one adopts it.
    fn orphans(&self) -> Vec<(usize, Job)> {
        Vec::new()
    }
}
