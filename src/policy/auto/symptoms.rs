//! What a candidate's trials show of what limits it.

use crate::domain::text;

/// Assumed: the gauge is read once a second, so a cache that shows this much has been full.
const FULL_KV: f64 = 0.9;

pub struct Symptoms {
    /// Why it carries nothing at all, if so.
    pub hopeless: Option<String>,
    /// Whether that is because it did not start.
    pub has_failed: bool,
    /// Whether there are GPUs for a larger layout.
    pub can_grow: bool,
    pub kv_usage: f64,
    pub preemptions: f64,
    pub is_kv_bound: bool,
    pub is_client_bound: bool,
    /// At its capacity, for the replica.
    pub rate: f64,
    pub running: f64,
    pub step_tokens: f64,
    pub output_tokens: f64,
    /// The median and the p99 of the tokens to prefill.
    pub prompt_tokens: (f64, f64),
    pub limits_itl: bool,
    pub limits_ttft: bool,
    /// Absent if it has no CUDA graphs.
    pub largest_graph: Option<u64>,
    /// The part of the budget that gives way.
    pub binding: String,
}

impl Symptoms {
    /// The evidence, if the KV cache is full.
    pub fn full_kv(&self) -> Option<String> {
        if self.preemptions > 0.0 {
            Some(format!(
                "KV cache full, {}",
                text::count(self.preemptions as usize, "preemption")
            ))
        } else {
            (self.is_kv_bound || self.kv_usage > FULL_KV)
                .then(|| format!("KV cache full, {}% in use at the peak", self.kv_percent()))
        }
    }

    /// About how many tokens a step with a prefill has, where the budget allows.
    pub fn prefill_step(&self) -> u64 {
        (self.prompt_tokens.0 + self.running).max(2.0 * self.step_tokens) as u64
    }

    pub fn kv_percent(&self) -> f64 {
        (100.0 * self.kv_usage).round()
    }

    /// The evidence for a change that makes every step quicker.
    pub fn slow_steps(&self) -> String {
        self.hopeless.clone().unwrap_or_else(|| {
            format!(
                "{}, with {} requests in flight and {:.0} tokens in a mean step",
                self.binding,
                text::significant(self.running, 2),
                self.step_tokens
            )
        })
    }
}
