//! Reads a candidate's symptoms from its trials.

use super::surrogate::Surrogate;
use super::symptoms::Symptoms;
use crate::domain::largest_graph;
use crate::domain::{Bottleneck, Metric, Purpose, Trial};
use crate::stats::sample::quantile;

impl Symptoms {
    pub fn of(surrogate: &Surrogate, index: usize) -> Symptoms {
        let (candidate, state) = (&surrogate.candidates[index], &surrogate.states[index]);
        let (demand, workload) = (surrogate.demand(), surrogate.workload);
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
            can_grow: 2 * candidate.gpus() as usize <= surrogate.auto.gpus,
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
                    info.max_seqs
                        .map_or(u64::MAX, |seqs| (seqs / info.ranks.max(1)).into()),
                    info.drafts,
                    info.unusual_graph,
                )
            }),
            binding,
        }
    }
}
