//! The latency budget.

use std::fmt;

use arrayvec::ArrayString;
use serde::{Deserialize, Serialize};

use super::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    Ttft,
    Tpot,
    Itl,
    E2el,
}

impl Metric {
    pub const ALL: [Metric; 4] = [Metric::Ttft, Metric::Tpot, Metric::Itl, Metric::E2el];

    pub fn name(self) -> &'static str {
        ["ttft", "tpot", "itl", "e2el"][self as usize]
    }

    pub fn parse(name: &str) -> Option<Metric> {
        Metric::ALL.into_iter().find(|metric| metric.name() == name)
    }

    /// One request's value. Gaps between chunks are pooled, so a request has no ITL of its own.
    pub fn of(self, ttft_s: f32, e2el_s: f32, output_tokens: u32) -> Option<f32> {
        match self {
            Metric::Ttft => Some(ttft_s),
            Metric::E2el => Some(e2el_s),
            Metric::Tpot if output_tokens > 1 => {
                Some((e2el_s - ttft_s) / (output_tokens - 1) as f32)
            }
            Metric::Tpot | Metric::Itl => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Statistic {
    Mean,
    /// Between 0 and 100.
    Percentile(f64),
}

impl Statistic {
    pub fn parse(name: &str) -> Option<Statistic> {
        match name {
            "mean" => Some(Statistic::Mean),
            "median" => Some(Statistic::Percentile(50.0)),
            _ => name
                .strip_prefix('p')?
                .parse()
                .ok()
                .filter(|p| *p > 0.0 && *p < 100.0)
                .map(Statistic::Percentile),
        }
    }

    pub fn name(self) -> String {
        match self {
            Statistic::Mean => "mean".to_owned(),
            Statistic::Percentile(50.0) => "median".to_owned(),
            Statistic::Percentile(p) => format!("p{p}"),
        }
    }
}

/// One class of a mix.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Class {
    pub index: u8,
    pub name: ArrayString<32>,
}

impl Class {
    /// The name of a limit or a figure for this class alone.
    pub fn qualify(&self, name: &str) -> String {
        format!("{}.{name}", self.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub statistic: Statistic,
    pub metric: Metric,
    pub max_ms: f64,
    /// Absent if it is on all requests together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<Class>,
}

impl Limit {
    pub fn max_s(&self) -> f64 {
        self.max_ms / 1e3
    }

    pub fn covers(&self, class: u8) -> bool {
        self.class.is_none_or(|own| own.index == class)
    }

    /// The same limit on all requests together.
    pub fn pooled(self) -> Limit {
        Limit {
            class: None,
            ..self
        }
    }

    fn qualify(&self, name: String) -> String {
        self.class.map(|class| class.qualify(&name)).unwrap_or(name)
    }

    /// As in a sweep file: `p99-e2el`, or `chat.p99-e2el`.
    pub fn key(&self) -> String {
        self.qualify(format!("{}-{}", self.statistic.name(), self.metric.name()))
    }

    /// As among a trial's figures: `p99_e2el_ms`, or `chat.p99_e2el_ms`.
    pub fn column(&self) -> String {
        self.qualify(format!(
            "{}_{}_ms",
            self.statistic.name(),
            self.metric.name()
        ))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} <= {}", self.key(), text::duration(self.max_s()))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slo {
    /// All must hold. With none, throughput is maximised.
    pub limits: Vec<Limit>,
    /// The share of a trial's requests that may fail, from 0 to 1.
    pub error_rate: f64,
    /// Those of a mix, with or without limits of their own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<Class>,
}

impl Default for Slo {
    fn default() -> Self {
        Slo {
            limits: Vec::new(),
            error_rate: 0.001,
            classes: Vec::new(),
        }
    }
}

impl Slo {
    /// Adds a limit, in place of any on the same statistic. Limits are kept in one order, so that equal budgets compare equal.
    pub fn set(&mut self, limit: Limit) {
        self.limits.retain(|old| old.key() != limit.key());
        self.limits.push(limit);
        self.limits
            .sort_by_key(|limit| (std::cmp::Reverse(limit.metric as u8), limit.key()));
    }

    pub fn bounds(&self, metric: Metric) -> bool {
        self.limits.iter().any(|limit| limit.metric == metric)
    }
}

impl fmt::Display for Slo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.limits.is_empty() {
            return f.write_str("no latency budget");
        }
        f.write_str(
            &self
                .limits
                .iter()
                .map(Limit::to_string)
                .collect::<Vec<_>>()
                .join(" and "),
        )
    }
}
