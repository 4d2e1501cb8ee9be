//! What a search concludes about one candidate under one workload.

use serde::{Deserialize, Serialize};

use super::{Fit, Limit};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    Pruned,
    LowQuality,
    OverBudget,
    Unfinished,
    Skipped,
    Failed,
    Invalid,
}

impl Status {
    pub fn name(self) -> &'static str {
        [
            "ok",
            "pruned",
            "low_quality",
            "over_budget",
            "unfinished",
            "skipped",
            "failed",
            "invalid",
        ][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    #[default]
    Measured,
    Calibrated,
    Predicted,
}

impl Basis {
    pub fn name(self) -> &'static str {
        ["measured", "calibrated", "predicted"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bottleneck {
    MaxNumSeqs,
    MaxNumBatchedTokens,
    KvCache,
    Compute,
    Client,
}

impl Bottleneck {
    pub fn name(self) -> &'static str {
        [
            "max_num_seqs",
            "max_num_batched_tokens",
            "kv_cache",
            "compute",
            "client",
        ][self as usize]
    }
}

/// A capacity in requests a second, per replica.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub rate: f64,
    /// The ends of the 90% interval. An end that no trial bounds is absent.
    pub low: Option<f64>,
    pub high: Option<f64>,
    /// The rate that still meets the budget if the server has slow spells too rare for a trial to meet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub through_spells: Option<f64>,
    /// The relative standard error that is not common to all candidates, for paired comparisons.
    pub own_error: f64,
    pub basis: Basis,
    pub limited_by: Option<Bottleneck>,
    /// The most simultaneous users, in a concurrency search.
    pub users: Option<u32>,
}

impl Estimate {
    pub fn scaled(&self, factor: f64) -> Estimate {
        Estimate {
            rate: factor * self.rate,
            low: self.low.map(|low| factor * low),
            high: self.high.map(|high| factor * high),
            through_spells: self.through_spells.map(|rate| factor * rate),
            ..self.clone()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub status: Status,
    pub estimate: Option<Estimate>,
    /// The key of the limit that gives way first, or is missed at any rate.
    pub binding: Option<String>,
    pub notes: Vec<String>,
    pub fit: Option<Fit>,
    /// Whether the time limit ended the search, so that `resume` should take it up again.
    pub cut_short: bool,
    /// How long a confirmation at its rate would take.
    pub confirm_s: Option<f64>,
}

impl Finding {
    pub fn without_rate(status: Status, note: String) -> Finding {
        Finding {
            status,
            estimate: None,
            notes: vec![note],
            confirm_s: None,
            binding: None,
            fit: None,
            cut_short: false,
        }
    }

    pub fn capacity(estimate: Estimate, notes: Vec<String>) -> Finding {
        Finding {
            status: Status::Ok,
            estimate: Some(estimate),
            confirm_s: None,
            binding: None,
            notes,
            fit: None,
            cut_short: false,
        }
    }

    /// For a candidate that misses this limit at any rate.
    pub fn over_budget(limit: &Limit, note: String) -> Finding {
        Finding {
            binding: Some(limit.key()),
            ..Finding::without_rate(Status::OverBudget, note)
        }
    }

    /// The estimate, if it may be ranked.
    pub fn ranked(&self) -> Option<&Estimate> {
        match self.status {
            Status::Ok => self.estimate.as_ref(),
            _ => None,
        }
    }
}
