//! vLLM's `/metrics`.

use std::collections::{HashMap, HashSet};

use super::samples::Sample;

use crate::domain::ServerCounts;

/// One reading, with each metric summed over its engines.
#[derive(Clone, Debug, Default)]
pub struct Gauges {
    /// The sum and the largest value, by name without the `vllm:` in front.
    values: HashMap<String, (f64, f64)>,
    pub block_size: Option<u32>,
    pub kv_tokens: Option<u64>,
}

impl Gauges {
    pub fn parse(text: &str) -> Gauges {
        let (mut gauges, mut seen) = (Gauges::default(), HashSet::new());
        // Buckets are most of the page, and this runs beside the load.
        let lines = text.lines().filter(|line| !line.contains("_bucket{"));
        for sample in lines.filter_map(Sample::parse) {
            // A release that renames a series exports it under both names.
            let is_new = seen.insert((sample.name, sample.label_text));
            let Some(value) = sample.value.parse::<f64>().ok().filter(|_| is_new) else {
                continue;
            };
            let entry = gauges.values.entry(sample.name.to_owned());
            let (sum, largest) = entry.or_insert((0.0, value));
            (*sum, *largest) = (*sum + value, largest.max(value));
            if let Some(cache) = sample.cache() {
                gauges.block_size = cache.block_size.filter(|size| *size > 0);
                gauges.kv_tokens = cache
                    .tokens
                    .map(|tokens| tokens.saturating_add(gauges.kv_tokens.unwrap_or(0)))
                    .filter(|tokens| *tokens > 0);
            }
        }
        gauges
    }

    fn sum(&self, name: &str) -> Option<f64> {
        self.values.get(name).map(|(sum, _)| *sum)
    }

    /// Requests running or waiting.
    pub fn busy(&self) -> Option<f64> {
        Some(self.sum("num_requests_running")? + self.sum("num_requests_waiting")?)
    }

    pub fn cache_hits(&self) -> Option<f64> {
        self.sum("prefix_cache_hits_total")
    }

    /// Raises the peaks of a trial under way.
    pub fn note_peaks(&self, counts: &mut ServerCounts) {
        let usage = ["kv_cache_usage_perc", "cache_usage_perc"]
            .iter()
            .find_map(|name| self.values.get(*name))
            .map(|(_, largest)| *largest);
        let peaks = [
            (&mut counts.peak_running, self.sum("num_requests_running")),
            (&mut counts.peak_waiting, self.sum("num_requests_waiting")),
            (&mut counts.peak_kv_usage, usage),
        ];
        for (peak, value) in peaks {
            *peak = peak.iter().copied().chain(value).reduce(f64::max);
        }
    }

    /// Fills in what the counters gained since `before`.
    pub fn note_gains(&self, before: &Gauges, counts: &mut ServerCounts) {
        let gain =
            |name: &str| Some(self.sum(name)? - before.sum(name)?).filter(|gain| *gain >= 0.0);
        let ratio = |a: &str, b: &str| Some(gain(a)? / gain(b)?).filter(|ratio| ratio.is_finite());
        counts.prompt_tokens = gain("prompt_tokens_total");
        counts.cache_queries = gain("prefix_cache_queries_total");
        counts.cache_hits = gain("prefix_cache_hits_total");
        counts.preemptions = gain("num_preemptions_total");
        counts.engine_s = gain("request_queue_time_seconds_sum")
            .zip(gain("request_inference_time_seconds_sum"))
            .map(|(waiting, running)| waiting + running);
        counts.mean_step_tokens =
            ratio("iteration_tokens_total_sum", "iteration_tokens_total_count");
        counts.acceptance_length = ratio(
            "spec_decode_num_accepted_tokens_total",
            "spec_decode_num_drafts_total",
        )
        .map(|accepted| 1.0 + accepted);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn engines_add_up_and_drafts_give_the_acceptance_length() {
        let reading = |drafts: u32, accepted: u32| {
            Gauges::parse(&format!(
                "vllm:num_requests_running{{engine=\"0\",model_name=\"a }} b\"}} 2.0\nvllm:num_requests_running{{engine=\"1\"}} 3.0\n\
                 vllm:num_requests_waiting 1\nvllm:cache_config_info{{mamba_block_size=\"None\",hash_block_size=\"7\",block_size=\"16\",num_gpu_blocks=\"100\"}} 1.0\n\
                 vllm:spec_decode_num_drafts_total {drafts}\nvllm:spec_decode_num_accepted_tokens_total {accepted}\n"
            ))
        };
        let (after, mut counts) = (reading(110, 170), ServerCounts::default());
        after.note_gains(&reading(10, 20), &mut counts);
        assert_eq!(
            (after.busy(), after.kv_tokens, counts.acceptance_length),
            (Some(6.0), Some(1600), Some(2.5))
        );
    }
}
