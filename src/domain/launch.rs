//! One start for many candidates: the limits that can change on a running server, and the start that they share.

use serde::{Deserialize, Serialize};

/// A candidate's batching limits, for each data-parallel rank. One that is absent is left to vLLM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variant {
    pub seqs: Option<u64>,
    pub tokens: Option<u64>,
    pub long_prefill: Option<u64>,
}

/// A server with the buffers, graphs and KV cache of these limits, on which candidates with lower ones are screened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub seqs: Option<u64>,
    pub tokens: Option<u64>,
    pub sharing: Sharing,
}

/// What the variants of a launch have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sharing {
    /// One process, whose limits the plugin changes.
    Start,
    /// Each has a process of its own, which finds the launch's compiled model in vLLM's cache.
    CompileCache,
}

/// Why a launch could not stand in for a candidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SharingFailure {
    /// It needs too much memory, or leaves too little for the KV cache. A smaller one may do.
    Oversized,
    /// It broke down, and nothing tells whether the candidate itself would.
    Broken,
    /// The server does not take other limits, whatever the launch.
    Unsupported,
}
