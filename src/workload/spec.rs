//! A workload as its author described it.

use std::fmt;
use std::path::PathBuf;

use crate::vllm::routes;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Length {
    /// Uniform, with both ends included. A fixed length has equal ends.
    Between(u32, u32),
    /// All the room that the output leaves in the context.
    Max,
}

impl fmt::Display for Length {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Length::Between(low, high) if low == high => write!(f, "{low}"),
            Length::Between(low, high) => write!(f, "{low}-{high}"),
            Length::Max => f.write_str("max"),
        }
    }
}

/// The leading part of each prompt that its group shares. It is part of the input length.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prefix {
    Percent(f64),
    Tokens(u32),
}

impl Prefix {
    pub fn of(self, input: u32) -> u32 {
        match self {
            // The nudge keeps a product that is whole on paper from being rounded down.
            Prefix::Percent(percent) => (f64::from(input) * percent / 100.0 + 1e-9) as u32,
            Prefix::Tokens(tokens) => tokens.min(input),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Api {
    Completions,
    Chat,
}

impl Api {
    pub fn route(self) -> &'static str {
        match self {
            Api::Completions => routes::COMPLETIONS,
            Api::Chat => routes::CHAT,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Arrivals {
    /// Gaps of this shape; 1 is a Poisson process, and less is burstier.
    Gamma(f64),
    Constant,
    /// The dataset's own gaps.
    Trace,
}

impl fmt::Display for Arrivals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Arrivals::Gamma(1.0) => f.write_str("Poisson"),
            Arrivals::Gamma(shape) => write!(f, "Gamma, burstiness {shape}"),
            Arrivals::Constant => f.write_str("constant"),
            Arrivals::Trace => f.write_str("the trace's own timing"),
        }
    }
}

/// The names of a dataset's columns, where they are not among the usual ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Columns {
    pub input: Option<String>,
    pub output: Option<String>,
    pub time: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkloadSpec {
    pub input: Option<Length>,
    pub output: Option<Length>,
    pub prefix: Prefix,
    pub prefix_groups: u32,
    pub dataset: Option<PathBuf>,
    pub columns: Columns,
    /// Absent to follow the dataset.
    pub api: Option<Api>,
    pub arrivals: Arrivals,
    pub ignore_eos: bool,
    /// More fields for each request, `temperature` among them.
    pub extra_body: Map<String, Value>,
    pub tokenizer: Option<String>,
}

impl WorkloadSpec {
    pub fn asked_hit_pct(&self) -> f64 {
        if let Prefix::Percent(percent) = self.prefix {
            percent
        } else {
            0.0
        }
    }
}

impl fmt::Display for WorkloadSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.dataset
                .as_ref()
                .and_then(|path| path.file_name())
                .map(|name| name.to_string_lossy().into_owned()),
            self.input.map(|length| format!("{length} in")),
            self.output.map(|length| format!("{length} out")),
            (self.asked_hit_pct() > 0.0)
                .then(|| format!("{}% shared prefix", self.asked_hit_pct())),
            (self.api == Some(Api::Chat)).then(|| "chat".to_owned()),
            (self.arrivals != Arrivals::Gamma(1.0)).then(|| format!("arrivals: {}", self.arrivals)),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

impl Default for WorkloadSpec {
    fn default() -> WorkloadSpec {
        WorkloadSpec {
            input: None,
            output: None,
            prefix: Prefix::Percent(0.0),
            prefix_groups: 1,
            dataset: None,
            columns: Columns::default(),
            api: None,
            arrivals: Arrivals::Gamma(1.0),
            ignore_eos: true,
            extra_body: Map::new(),
            tokenizer: None,
        }
    }
}
