//! What the submitter and a pod say to each other through `kubectl exec`, as lines of JSON.
//!
//! The submitter asks and the pod answers. Each new link begins from what the submitter has on its disk, so a link may
//! break at any moment.

use std::collections::BTreeMap;
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::config::Sweep;
use crate::domain::Job;

/// The longest line is a sweep with all of its candidates.
const MOST_LINE_BYTES: u64 = 256 << 20;

/// A part of a file that is `length` bytes long once all have come.
#[derive(Serialize, Deserialize)]
pub struct Chunk {
    pub path: String,
    pub offset: u64,
    pub length: u64,
    pub base64: String,
}

/// The length and the digest of each file, by its path in the run folder.
pub type Listing = BTreeMap<String, (u64, u64)>;

#[derive(Serialize, Deserialize)]
pub struct Assignment {
    pub sweep: Sweep,
    pub job: Job,
    /// Secrets among them. They stay in the pod's memory.
    pub variables: Vec<(String, String)>,
    /// The job's deadlines are by the submitter's clock.
    pub now: f64,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Put(Chunk),
    Begin(Box<Assignment>),
    /// The folders that the submitter wants to be sent, and what it has of them already.
    Follow(Vec<String>, Listing),
    /// Asks for what is new, and confirms that all earlier answers are on disk.
    Poll,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The first line of each link.
    Greeting {
        has_job: bool,
    },
    Put(Chunk),
    Note(String),
    /// Ends the answer to a poll.
    Status(Status),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Status {
    Working,
    Done,
    /// A signal has ended the work.
    Stopped,
    /// The submitter's journal has entries that the pod's lacks.
    Diverged,
    Failed(String),
}

pub async fn send(to: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line).await
}

pub async fn receive<T: DeserializeOwned>(from: &mut (impl AsyncBufRead + Unpin)) -> io::Result<T> {
    let mut line = Vec::new();
    from.take(MOST_LINE_BYTES)
        .read_until(b'\n', &mut line)
        .await?;
    if !line.ends_with(b"\n") {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(serde_json::from_slice(&line)?)
}
