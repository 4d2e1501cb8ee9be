//! One reading of a server's metrics, summed over its ranks.

use crate::domain::{ReplicaCounts, ServerCounts};

#[derive(Clone, Debug, Default)]
pub struct Gauges {
    pub running: Option<f64>,
    pub waiting: Option<f64>,
    /// Of the fullest rank, from 0 to 1.
    pub kv_usage: Option<f64>,
    pub block_size: Option<u32>,
    pub kv_tokens: Option<u64>,
    // The rest are counted from the server's start.
    pub requests: Option<f64>,
    /// Requests that it answered with an error.
    pub errors: Option<f64>,
    pub prompt_tokens: Option<f64>,
    pub cache_queries: Option<f64>,
    pub cache_hits: Option<f64>,
    pub preemptions: Option<f64>,
    /// The time that requests waited and ran.
    pub engine_s: Option<f64>,
    pub steps: Option<f64>,
    pub step_tokens: Option<f64>,
    pub drafts: Option<f64>,
    pub accepted_tokens: Option<f64>,
    /// The readings of which this is the sum, if it is a fleet's.
    pub replicas: Vec<Gauges>,
}

type Counter = fn(&Gauges) -> Option<f64>;

impl Gauges {
    pub fn of_fleet(replicas: Vec<Gauges>) -> Gauges {
        let sum = |of: Counter| replicas.iter().map(of).sum();
        Gauges {
            running: sum(|it| it.running),
            waiting: sum(|it| it.waiting),
            kv_usage: replicas
                .iter()
                .filter_map(|it| it.kv_usage)
                .reduce(f64::max),
            block_size: replicas.first().and_then(|it| it.block_size),
            kv_tokens: replicas.iter().map(|it| it.kv_tokens).sum(),
            requests: sum(|it| it.requests),
            errors: sum(|it| it.errors),
            prompt_tokens: sum(|it| it.prompt_tokens),
            cache_queries: sum(|it| it.cache_queries),
            cache_hits: sum(|it| it.cache_hits),
            preemptions: sum(|it| it.preemptions),
            engine_s: sum(|it| it.engine_s),
            steps: sum(|it| it.steps),
            step_tokens: sum(|it| it.step_tokens),
            drafts: sum(|it| it.drafts),
            accepted_tokens: sum(|it| it.accepted_tokens),
            replicas,
        }
    }

    /// Requests running or waiting.
    pub fn busy(&self) -> Option<f64> {
        Some(self.running? + self.waiting?)
    }

    /// Raises the peaks of a trial under way.
    pub fn note_peaks(&self, counts: &mut ServerCounts) {
        let peaks = [
            (&mut counts.peak_running, self.running),
            (&mut counts.peak_waiting, self.waiting),
            (&mut counts.peak_kv_usage, self.kv_usage),
        ];
        for (peak, value) in peaks {
            *peak = peak.iter().copied().chain(value).reduce(f64::max);
        }
    }

    /// Fills in what the counters gained since `before`.
    pub fn note_gains(&self, before: &Gauges, counts: &mut ServerCounts) {
        let gain = |of: Counter| Some(of(self)? - of(before)?).filter(|gain| *gain >= 0.0);
        let ratio = |a, b| Some(gain(a)? / gain(b)?).filter(|ratio| ratio.is_finite());
        counts.prompt_tokens = gain(|it| it.prompt_tokens);
        counts.cache_queries = gain(|it| it.cache_queries);
        counts.cache_hits = gain(|it| it.cache_hits);
        counts.replicas = self
            .replicas
            .iter()
            .zip(&before.replicas)
            .map(|(now, before)| {
                let gain = |of: Counter| {
                    of(now)
                        .zip(of(before))
                        .map_or(0.0, |(now, before)| (now - before).max(0.0))
                };
                ReplicaCounts {
                    requests: gain(|it| it.requests),
                    errors: gain(|it| it.errors),
                    cache_queries: gain(|it| it.cache_queries),
                    cache_hits: gain(|it| it.cache_hits),
                }
            })
            .collect();
        counts.preemptions = gain(|it| it.preemptions);
        counts.engine_s = gain(|it| it.engine_s);
        counts.mean_step_tokens = ratio(|it| it.step_tokens, |it| it.steps);
        counts.acceptance_length =
            ratio(|it| it.accepted_tokens, |it| it.drafts).map(|accepted| 1.0 + accepted);
    }
}
