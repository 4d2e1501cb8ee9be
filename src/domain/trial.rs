//! One load run: what was planned, what was seen and how it was judged.

use std::fmt;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{FleetShare, Measurement, ServerCounts, text};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Load {
    /// Open loop, in requests a second.
    Rate(f64),
    /// Closed loop: this many users, each sending again as soon as it is answered.
    Users(u32),
    /// The rate `inf`: a closed loop of enough requests to keep a queue at the server.
    Saturate(u32),
}

impl Load {
    pub fn rate(self) -> Option<f64> {
        if let Load::Rate(rate) = self {
            Some(rate)
        } else {
            None
        }
    }

    /// How many requests a closed loop keeps in flight.
    pub fn in_flight(self) -> Option<u32> {
        match self {
            Load::Rate(_) => None,
            Load::Users(users) | Load::Saturate(users) => Some(users),
        }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Load::Rate(rate) => write!(f, "{} req/s", text::figure(*rate)),
            Load::Users(users) => f.write_str(&text::count(*users as usize, "user")),
            Load::Saturate(_) => f.write_str("full load"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// Short requests that let the server compile and allocate. Never recorded.
    WarmUp,
    /// One request at a time: the best latency there can be.
    Alone,
    /// Evidence for the performance model.
    Calibrate,
    /// Runs until its own verdict is clear.
    Decide,
    /// The winner's long trial on a fresh seed.
    Confirm,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrialPlan {
    /// Index into the sweep's workloads.
    pub workload: usize,
    pub purpose: Purpose,
    pub load: Load,
    pub seed: u64,
    /// The trial may pass once this many requests have been judged.
    pub min_requests: usize,
    /// It ends, whatever the verdict, once this many have been.
    pub max_requests: usize,
    /// With a value, exactly this many requests are sent and all are awaited.
    pub send_exactly: Option<usize>,
    pub max_s: f64,
    /// The expected ramp, during which gaps between chunks are not counted.
    pub ramp_s: f64,
    /// The share of the tokens asked for that answers surely reached in earlier trials. 0 if that is not known.
    #[serde(default)]
    pub usual_answer: f64,
    /// Whether the run's time limit has made `max_s` shorter than the settings allow.
    #[serde(default)]
    pub hurried: bool,
    /// Present if the server gets only its part of a fleet's traffic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fleet: Option<FleetShare>,
}

/// The queue starts empty, and takes about this many mean latencies to fill.
pub const RAMP_LATENCIES: f64 = 1.5;

impl TrialPlan {
    /// The mean E2EL that it expects.
    pub fn latency_s(&self) -> f64 {
        self.ramp_s / RAMP_LATENCIES
    }

    /// A run of exactly `requests` requests.
    pub fn counted(
        workload: usize,
        purpose: Purpose,
        load: Load,
        seed: u64,
        requests: usize,
    ) -> TrialPlan {
        TrialPlan {
            workload,
            purpose,
            load,
            seed,
            min_requests: requests,
            max_requests: requests,
            send_exactly: Some(requests),
            max_s: f64::MAX,
            ramp_s: 0.0,
            usual_answer: 0.0,
            hurried: false,
            fleet: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    Fail,
    #[default]
    Undecided,
    /// The trial says nothing about the budget: no request succeeded, or the server or the client broke down.
    Error,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        ["pass", "fail", "undecided", "error"][self as usize]
    }
}

/// Why a trial's latencies cannot be taken at their word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Flaw {
    /// The budget limits the time between tokens, and they all came at once.
    Buffered,
    /// The server did less work than in earlier trials.
    Shortened,
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Flaw::Buffered => "the stream is buffered, so a limit on TPOT or ITL cannot be checked; turn the proxy's buffering off, or limit E2EL",
            Flaw::Shortened => "answers got shorter under load",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Judgement {
    pub verdict: Verdict,
    /// Whether chance cannot explain that it was within the budget. A confirmation can pass without that, at its full length.
    #[serde(skip)]
    pub is_clear: bool,
    /// Requests in the steady window.
    pub judged: usize,
    /// The largest ratio of an observed latency to its limit: 1 is exactly on budget.
    pub budget_share: Option<f64>,
    /// The key of the limit with that ratio, or `error-rate`.
    pub binding: Option<String>,
    /// Whether the backlog grew by more than chance explains.
    pub growing: bool,
    /// Whether more requests failed than the budget allows.
    pub erring: bool,
    /// Whether a percentile of the budget rests on fewer than one request beyond it.
    pub under_sampled: bool,
    /// Arrivals a second in the steady window.
    pub arrival_rate: f64,
    /// Completions a second in the steady window, and that figure's relative standard error.
    pub throughput: f64,
    pub throughput_error: f64,
    pub mean_e2el_s: f64,
    /// Sure bounds on the mean share of the tokens asked for that an answer has.
    pub answer_share: Option<(f64, f64)>,
    pub flaw: Option<Flaw>,
}

/// Fewer requests than this say nothing about a tail.
pub const FEWEST_TO_PASS: usize = 20;

impl Judgement {
    /// Whether it rests on enough requests for a recommendation. Only the user may choose to under-sample a percentile.
    pub fn can_confirm(&self, plan: &TrialPlan) -> bool {
        self.judged >= FEWEST_TO_PASS && !(plan.hurried && self.under_sampled)
    }

    /// Whether its answers were clearly shorter than `usual`, and by more than a context's end would cut them.
    pub fn falls_short_of(&self, usual: f64) -> bool {
        self.answer_share
            .is_some_and(|(_, high)| high < 0.95 * usual)
    }

    /// Whether what was observed is within the budget, however uncertain.
    pub fn within_budget(&self) -> bool {
        self.judged > 0
            && self.verdict != Verdict::Error
            && !self.growing
            && !self.erring
            && self.flaw.is_none()
            && self
                .budget_share
                .is_none_or(|budget_share| budget_share <= 1.0)
    }
}

/// Figures under `vllm bench serve`'s names. What was not measured is absent.
pub type Metrics = IndexMap<String, f64>;

/// A finished trial, as the journal holds it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    /// Counts from 1 within the candidate, and names the file of records.
    pub number: usize,
    pub plan: TrialPlan,
    pub judgement: Judgement,
    pub duration_s: f64,
    pub completed: usize,
    pub failed: usize,
    pub cancelled: usize,
    /// Whether the client could not keep to the schedule.
    pub client_limited: bool,
    pub metrics: Metrics,
    pub counts: ServerCounts,
    pub note: Option<String>,
    /// When it ended, in seconds since the Unix epoch, and on which start. Both follow from its place in the journal.
    #[serde(skip)]
    pub ended_at: f64,
    #[serde(skip)]
    pub start: usize,
}

impl Trial {
    /// Whether it is a confirmation that time ended before it had the requests to pass or fail on.
    pub fn was_cut_short(&self) -> bool {
        self.plan.purpose == Purpose::Confirm
            && self.judgement.verdict == Verdict::Undecided
            && self.duration_s >= self.plan.max_s
            && !self.judgement.can_confirm(&self.plan)
    }
}

/// A trial with its records.
#[derive(Clone, Debug)]
pub struct TrialRun {
    pub trial: Trial,
    pub measurement: Measurement,
}
