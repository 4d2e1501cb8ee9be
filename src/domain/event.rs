//! What a worker appends to its candidate's journal.

use serde::{Deserialize, Serialize};

use super::GpuUse;
use super::{Fault, Finding, Launch, ServerInfo, SharingFailure, Status, Trial};

/// One line of a journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry<E> {
    /// Seconds since the Unix epoch.
    pub at: f64,
    #[serde(flatten)]
    pub event: E,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Starting {
        memory_utilization: Option<f64>,
        /// Absent for a start with the candidate's own flags.
        #[serde(skip_serializing_if = "Option::is_none")]
        launch: Option<Launch>,
        /// The candidate for which the server was started, if it is up already. Its folder has the log.
        #[serde(skip_serializing_if = "Option::is_none")]
        joins: Option<String>,
        /// Whether the server is started for a confirmation.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        confirms: bool,
    },
    Ready {
        info: Box<ServerInfo>,
        startup_s: f64,
    },
    Trial {
        trial: Box<Trial>,
    },
    /// Replaces any earlier finding for the workload.
    Found {
        workload: usize,
        finding: Box<Finding>,
    },
    /// What finalists showed on dedicated servers scales the rate that was screened. Replaces any earlier factor.
    Corrected {
        workload: usize,
        factor: f64,
    },
    /// Whatever was measured on the launch no longer counts.
    Withdrawn {
        setback: SharingFailure,
        #[serde(skip_serializing_if = "Option::is_none")]
        fault: Option<Fault>,
    },
    Confirmed {
        workload: usize,
        rate: f64,
        /// In a what-if: whether it won under the budget that was searched.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        had_won: bool,
    },
    /// What `quality.command` said of its answers. Absent if the command failed.
    Scored {
        score: Option<f64>,
    },
    /// It cannot win, whatever its rate.
    SetAside {
        status: Status,
        reason: String,
    },
    /// `resume` judges it anew.
    Reinstated,
    Warning {
        text: String,
    },
    Fault {
        fault: Fault,
    },
    /// The server ran out of memory and will be given less, which makes it another server: earlier trials no longer count.
    MemoryLowered {
        memory_utilization: f64,
    },
    Failed {
        fault: Fault,
    },
    /// The user asked for a failed candidate to be tried again.
    Retry,
    /// All that stands before this was measured by the run in that folder.
    Carried {
        from: String,
    },
    /// It is measured again, to see whether the machine is as fast as in the run that it was carried from.
    Recheck,
    /// The server or the machine is no longer what it was, so nothing before this counts.
    Outdated,
    Profiled {
        saved: bool,
    },
    Stopped {
        gpu_use: Option<GpuUse>,
        /// Whether a signal or the time limit ended its work.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        interrupted: bool,
    },
}

/// Why one invocation of `run` or `resume` ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Complete,
    TimeLimit,
    Signal(i32),
    /// Going on would have been pointless, for this reason.
    Abandoned(String),
    /// Going on would have mixed results that cannot be compared.
    Refused(String),
}
