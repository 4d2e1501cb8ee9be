//! What is kept of one request.

use serde::{Deserialize, Serialize};

use super::{Metric, Shape};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// Still in flight, or cancelled when its trial ended.
    #[default]
    Open,
    Ok,
    Failed,
}

/// Latencies count from the scheduled time, so that a late client cannot hide a queue. Those of an open request run
/// to its first and its latest token so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// From the start of the trial.
    pub scheduled_s: f64,
    /// Spent waiting under a concurrency cap.
    pub held_s: f32,
    /// The client's own lateness in sending.
    pub lag_s: f32,
    pub ttft_s: f32,
    pub e2el_s: f32,
    pub input_tokens: u32,
    pub output_tokens: u32,
    /// Leading prompt tokens that an earlier request also had.
    pub shared_tokens: u32,
    /// Stream events that carried tokens.
    pub chunks: u32,
    pub outcome: Outcome,
    /// The output length in the request, or 0 if it has none.
    #[serde(default)]
    pub asked_tokens: u32,
    #[serde(default)]
    pub prefix_group: u32,
    /// Answers beyond the first that were streamed side by side. `output_tokens` counts them all.
    #[serde(default)]
    pub extra_choices: u16,
    /// These five are as in `Shape`.
    #[serde(default)]
    pub class: u8,
    #[serde(default)]
    pub priority: u8,
    #[serde(default)]
    pub conversation: u32,
    #[serde(default)]
    pub history_tokens: u32,
    #[serde(default)]
    pub pause_s: f32,
}

impl Record {
    /// A request just sent; its lengths are those asked for until the server gives its own.
    pub fn open(scheduled_s: f64, shape: Shape) -> Record {
        Record {
            scheduled_s,
            input_tokens: shape.input,
            output_tokens: shape.output,
            shared_tokens: shape.shared,
            asked_tokens: shape.output,
            prefix_group: shape.group,
            class: shape.class,
            priority: shape.priority,
            conversation: shape.conversation,
            history_tokens: shape.history,
            pause_s: shape.pause_s,
            ..Record::default()
        }
    }

    pub fn is_ok(&self) -> bool {
        self.outcome == Outcome::Ok
    }

    pub fn finished_s(&self) -> f64 {
        self.scheduled_s + f64::from(self.e2el_s)
    }

    /// The metric's value, for a request that succeeded. An embedding has no first token.
    pub fn value(&self, metric: Metric) -> Option<f32> {
        if !self.is_ok() || (metric == Metric::Ttft && self.output_tokens == 0) {
            return None;
        }
        metric.of(self.ttft_s, self.e2el_s, self.answer_tokens())
    }

    /// The tokens of one choice.
    pub fn answer_tokens(&self) -> u32 {
        self.output_tokens
            .div_ceil(1 + u32::from(self.extra_choices))
    }

    /// The share of the tokens asked for that came.
    pub fn answer_share(&self) -> Option<f64> {
        (self.is_ok() && self.asked_tokens > 0)
            .then(|| f64::from(self.answer_tokens()) / f64::from(self.asked_tokens))
    }
}
