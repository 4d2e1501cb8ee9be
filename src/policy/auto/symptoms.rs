//! What a candidate's trials show of what limits it.

use super::prospect::Prospects;
use crate::domain::{Bottleneck, Metric, Purpose, Trial, text};

use crate::stats::sample::quantile;
use crate::vllm::{Version, largest_graph};

/// Assumed: the gauge is read once a second, so a cache that shows this much has been full.
const FULL_KV: f64 = 0.9;

pub struct Symptoms {
    /// Why it carries nothing at all, if so.
    pub hopeless: Option<String>,
    /// Whether that is because it did not start.
    pub has_failed: bool,
    /// Whether there are GPUs for a larger layout.
    pub can_grow: bool,
    /// vLLM's minor version, where it is known.
    pub version: Option<u32>,
    pub kv_usage: f64,
    pub preemptions: f64,
    is_kv_bound: bool,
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
    pub fn of(prospects: &Prospects, index: usize) -> Symptoms {
        let (candidate, state) = (&prospects.candidates[index], &prospects.states[index]);
        let (demand, workload) = (prospects.demand, prospects.workload);
        let (finding, info) = (state.finding(workload), state.info());
        let estimate = finding.and_then(|finding| finding.estimate.as_ref());
        let loaded = || {
            state
                .trials_of(workload)
                .filter(|trial| trial.plan.purpose != Purpose::Alone)
        };
        let rate = estimate.map_or(0.0, |estimate| estimate.rate);
        let distance = |trial: &&Trial| (trial.judgement.throughput - rate).abs();
        let nearest = loaded().min_by(|a, b| distance(a).total_cmp(&distance(b)));
        let metric = |name: &str| {
            nearest
                .and_then(|trial| trial.metrics.get(name).copied())
                .unwrap_or(0.0)
        };
        let shapes = demand.traffic.shapes.iter().take(4000);
        let mut prompts: Vec<f32> = shapes
            .map(|shape| shape.input.saturating_sub(shape.shared.max(shape.history)) as f32)
            .collect();
        let limited_by = estimate.and_then(|estimate| estimate.limited_by);
        let binding = finding
            .and_then(|finding| finding.notes.first().cloned())
            .unwrap_or_default();
        let graphs = info.filter(|info| !info.graphless && !candidate.is_eager());
        Symptoms {
            hopeless: match &state.failure {
                Some(_) => Some("the model did not fit".to_owned()),
                None => estimate.is_none().then(|| binding.clone()),
            },
            has_failed: state.failure.is_some(),
            can_grow: 2 * candidate.gpus() as usize <= prospects.auto.gpus,
            version: info.and_then(|info| Version::of(info.version.as_deref()).minor()),
            kv_usage: loaded()
                .filter_map(|trial| trial.counts.peak_kv_usage)
                .fold(0.0, f64::max),
            preemptions: loaded().filter_map(|trial| trial.counts.preemptions).sum(),
            is_kv_bound: limited_by == Some(Bottleneck::KvCache),
            is_client_bound: limited_by == Some(Bottleneck::Client),
            rate,
            running: metric("mean_concurrency"),
            step_tokens: nearest
                .and_then(|trial| trial.counts.mean_step_tokens)
                .unwrap_or(0.0),
            output_tokens: metric("mean_output_tokens"),
            prompt_tokens: [0.5, 0.99]
                .map(|share| quantile(&mut prompts, share).unwrap_or(0.0))
                .into(),
            limits_itl: demand.slo.bounds(Metric::Itl),
            limits_ttft: demand.slo.bounds(Metric::Ttft),
            largest_graph: graphs.map(|info| {
                largest_graph(
                    info.max_seqs.map_or(u64::MAX, u64::from),
                    info.drafts,
                    info.unusual_graph,
                )
            }),
            binding,
        }
    }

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
