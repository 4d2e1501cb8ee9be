//! Why a server failed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    /// The process ended, or its engine did.
    Crash,
    /// No token came for the stall time-out.
    Hang,
    OutOfMemory,
    PortTaken,
    /// Another try would end the same way, because of this candidate's limits or sizes.
    Refused,
    /// Another try would end the same way, and other candidates may well share the cause.
    SetUp,
    /// The server is not the release that the run began with. That is no fault of the candidate.
    Changed,
}

/// What is to blame for a fault, where that is known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    #[default]
    Unknown,
    /// The server's program cannot be run.
    Program,
    /// The model is missing or gated, or does not allow the context.
    Model,
    /// These flags do not exist.
    UnknownFlags(Vec<String>),
    /// These flags do not take their values.
    FlagValues(Vec<String>),
    NotReady,
    /// The weights alone do not fit the GPUs.
    Weights,
    /// Someone else held the GPUs, so nothing is known of the candidate.
    GpusBusy,
    /// The plugin did not load, or the server did not take the limits that it was given.
    Plugin,
    /// A hybrid model has only this many slots for its state.
    MostSequences(u64),
    /// One image or sound has this many tokens, and cannot be split over steps.
    LeastTokens(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub kind: FaultKind,
    #[serde(default)]
    pub cause: Cause,
    pub message: String,
    /// The lines of the server's log around the cause.
    pub log_excerpt: Option<String>,
}

impl Fault {
    pub fn new(kind: FaultKind, message: impl Into<String>) -> Fault {
        Fault {
            kind,
            cause: Cause::Unknown,
            message: super::mask::masked(&message.into()),
            log_excerpt: None,
        }
    }

    /// Whether vLLM has named a limit that the flags were beyond.
    pub fn states_limit(&self) -> bool {
        matches!(self.cause, Cause::MostSequences(_) | Cause::LeastTokens(_))
    }

    pub fn because(self, cause: Cause) -> Fault {
        Fault { cause, ..self }
    }
}
