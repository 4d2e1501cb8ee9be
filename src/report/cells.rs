//! The columns of `results.csv` and `changes.csv`.

use indexmap::IndexMap;
use serde_json::Value;

use crate::conclude::{Row, Step};
use crate::domain::text;
use crate::domain::{Candidate, Sharing};

/// Values by column. What was not measured is null.
pub type Cells = IndexMap<String, Value>;

/// A swept key as a column's name. A variable keeps its spelling.
pub fn column(key: &str) -> String {
    if key.starts_with("env.") {
        key.to_owned()
    } else {
        key.replace('-', "_")
    }
}

pub fn swept_cells(keys: &[&str], candidate: &Candidate) -> Cells {
    let cell = |key: &str| match candidate.swept.get(key).or(candidate.flags.get(key)) {
        None | Some(Value::Null) if key == "label" => Value::Null,
        None | Some(Value::Null) if key == "model" => candidate.model.as_str().into(),
        None => key
            .strip_prefix("env.")
            .and_then(|name| candidate.env.get(name))
            .map_or("default", String::as_str)
            .into(),
        Some(Value::Null) => "default".into(),
        Some(value) => value.clone(),
    };
    keys.iter().map(|key| (column(key), cell(key))).collect()
}

/// Six digits are more than any measurement here has.
pub fn number(value: Option<f64>) -> Value {
    match value.map(|value| crate::domain::text::significant(value, 6)) {
        Some(whole) if whole.fract() == 0.0 && whole.abs() < 1e15 => (whole as i64).into(),
        other => other.into(),
    }
}

impl Row<'_> {
    /// Short enough for a chart: the id, or else the swept values in the order of the columns.
    pub fn label(&self) -> String {
        let values = || {
            self.candidate
                .swept
                .values()
                .map(text::word)
                .collect::<Vec<_>>()
                .join(" · ")
        };
        if self.candidate.id.len() <= 32 || self.candidate.origin.is_some() {
            self.candidate.id.clone()
        } else {
            self.candidate.with_server_in(&values())
        }
    }

    fn measured_on(&self) -> Option<&'static str> {
        if self
            .found_on
            .is_some_and(|launch| launch.sharing == Sharing::Start)
        {
            Some("shared_start")
        } else if self
            .state
            .launch
            .is_some_and(|launch| launch.sharing == Sharing::Start)
        {
            (self.state.superseded < self.state.trials.len()).then_some("shared_start")
        } else {
            (self.state.starts > 0).then_some("own_start")
        }
    }

    pub fn cells(&self, workload: &str, keys: &[&str], metric_names: &[String]) -> Cells {
        let (estimate, info, gpu_use) = (
            self.estimate.as_ref(),
            self.state.info(),
            self.state.gpu_use.as_ref(),
        );
        let named = |(name, value): (&str, Value)| (name.to_owned(), value);
        let leading = [
            ("rank", self.rank.into()),
            ("status", self.status.name().into()),
            ("candidate", self.candidate.id.as_str().into()),
            ("workload", workload.into()),
        ];
        let rates = [
            ("gpus", number(Some(self.gpus()))),
            ("recommended_rate", number(self.recommended)),
            ("max_rate", number(self.rate())),
            (
                "max_rate_low",
                number(estimate.and_then(|estimate| estimate.low)),
            ),
            (
                "max_rate_high",
                number(estimate.and_then(|estimate| estimate.high)),
            ),
            ("rate_per_gpu", number(self.rate_per_gpu())),
            ("output_tokens_per_s_per_gpu", number(self.tokens_per_gpu())),
            ("tied_with_best", self.tied.into()),
            (
                "limited_by",
                estimate
                    .and_then(|estimate| Some(estimate.limited_by?.name()))
                    .into(),
            ),
            (
                "basis",
                estimate.map(|estimate| estimate.basis.name()).into(),
            ),
        ];
        let closing = [
            ("mean_concurrency", number(self.metric("mean_concurrency"))),
            (
                "max_concurrency",
                estimate.and_then(|estimate| estimate.users).into(),
            ),
            ("cache_hit_pct", number(self.metric("cache_hit_pct"))),
            (
                "kv_cache_tokens",
                info.and_then(|info| info.kv_tokens).into(),
            ),
            ("startup_s", number(self.state.startup_s())),
            (
                "note",
                Some(self.note.as_str())
                    .filter(|note| !note.is_empty())
                    .into(),
            ),
            (
                "gpu_model",
                info.and_then(|info| info.gpu_model.as_deref()).into(),
            ),
            (
                "peak_memory_mib",
                number(gpu_use.and_then(|seen| seen.peak_memory_mib)),
            ),
            (
                "peak_power_w",
                number(gpu_use.and_then(|seen| seen.peak_power_w)),
            ),
            (
                "throttled_pct",
                number(gpu_use.and_then(|seen| Some(100.0 * seen.throttled_share?))),
            ),
            ("measured_on", self.measured_on().into()),
            ("gain_over_baseline_pct", number(self.gain_over_baseline)),
            ("lossy", self.candidate.is_lossy().into()),
            ("quality", self.state.scored.flatten().into()),
            ("mean_conversations", number(self.conversations())),
            ("measured_in", self.measured_in.as_deref().into()),
            ("fleet_gpus", self.fleet_gpus.into()),
            ("server", self.candidate.server.as_deref().into()),
        ];
        let metrics = metric_names
            .iter()
            .filter(|name| closing.iter().all(|(late, _)| late != name));
        let metrics: Cells = metrics
            .map(|name| (name.clone(), number(self.metric(name))))
            .collect();
        let cells = leading
            .map(named)
            .into_iter()
            .chain(swept_cells(keys, self.candidate))
            .chain(rates.map(named));
        cells.chain(metrics).chain(closing.map(named)).collect()
    }
}

const COLUMNS: [&str; 7] = [
    "step",
    "change",
    "candidate",
    "rate_per_gpu",
    "gain_pct",
    "why",
    "workload",
];

impl Step {
    pub fn cells(&self, place: usize, workload: &str) -> Cells {
        let values = [
            place.into(),
            self.change.as_str().into(),
            self.candidate.as_str().into(),
            number(self.rate_per_gpu),
            number(self.gain_pct),
            self.why.as_str().into(),
            workload.into(),
        ];
        COLUMNS.map(str::to_owned).into_iter().zip(values).collect()
    }
}
