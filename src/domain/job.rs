//! The seam between the coordinator and a worker: plain data, so that it can cross to another machine.

use serde::{Deserialize, Serialize};

use super::{Background, Candidate, Fit, Launch};

/// Which loads a search may try.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loads {
    #[default]
    AnyRate,
    /// These rates in rising order, and then full load if `saturate`.
    Rates {
        rates: Vec<f64>,
        saturate: bool,
    },
    AnyUsers,
    Users(Vec<u32>),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    #[default]
    Search,
    Confirm,
}

/// A reference run's capacity with its relative standard error, and the drop from it that counts, as a share.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gate {
    pub rate: f64,
    pub error: f64,
    pub threshold: f64,
}

/// When a candidate that has no score gets one from `quality.command`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scoring {
    #[default]
    Never,
    AtOnce,
    /// Before anything is built on it.
    IfLeading,
    BeforeConfirming,
}

/// What to do for one workload. Rates are per replica of the job's candidate.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    pub workload: usize,
    pub goal: Goal,
    /// A search that ends in the lead confirms at once, to save a start, if that takes less than this many seconds.
    pub confirm_within_s: f64,
    pub start_rate: Option<f64>,
    /// By the roofline alone. A search begins there for want of the other, but takes no comfort from agreeing with it.
    pub predicted_rate: Option<f64>,
    /// The best other candidate's capacity.
    pub rate_to_beat: Option<f64>,
    /// Whether a candidate that is shown to lose may be dropped at once.
    pub may_prune: bool,
    /// Whether the rate only has to put the candidate in order, since a finalist is measured again.
    pub screens: bool,
    /// Whether it won the run that this one began from, on another start.
    pub won_before: bool,
    /// The fit of the most similar candidate so far.
    pub prior: Option<Fit>,
    /// Pooled over the other candidates.
    pub background: Background,
    /// With a value, measuring goes on until the comparison with it is decided.
    pub gate: Option<Gate>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    pub candidate: Candidate,
    pub kind: JobKind,
    pub tasks: Vec<Task>,
    /// With a value the candidate is only screened, on this launch.
    pub launch: Option<Launch>,
    /// The other candidates, by index, that may follow it on the same server. No other job writes their journals.
    pub variants: Vec<usize>,
    /// Where `gpu-memory-utilization: auto` may begin, given what smaller candidates needed.
    pub memory_ceiling: Option<f64>,
    /// The vLLM release that the run's earlier results came from.
    pub version: Option<String>,
    /// Seconds since the Unix epoch. Searching ends earlier than the job, to leave time for a confirmation.
    pub search_until: Option<f64>,
    pub deadline: Option<f64>,
    pub time_limit_s: Option<f64>,
    /// Whether to record a profiler trace at this rate in place of measuring.
    pub profile_rate: Option<f64>,
    pub scoring: Scoring,
    /// Below this score, nothing more is worth measuring.
    pub least_score: Option<f64>,
}

impl Job {
    /// Whether the machine should be otherwise quiet.
    pub fn confirms(&self) -> bool {
        self.tasks.iter().any(|task| task.goal == Goal::Confirm)
    }
}

/// What an earlier run found for a candidate under a workload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hint {
    pub candidate: usize,
    pub workload: usize,
    pub rate: f64,
    pub fit: Option<Fit>,
    pub won: bool,
    /// Whether the rate is for the same flags, traffic, budget and GPU. Otherwise it is only a first rate to try.
    #[serde(default)]
    pub still_holds: bool,
    /// Present if this run is to be judged against that rate.
    pub gate: Option<Gate>,
}

/// Why a job was started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobKind {
    #[default]
    Search,
    /// For a pruned candidate that may win after all, or a simpler one that may tie with the leader.
    SecondChance,
    Confirmation {
        after_trials: usize,
    },
    /// Confirms the best candidate that cannot change the model's answers.
    Lossless,
    Profile,
}
