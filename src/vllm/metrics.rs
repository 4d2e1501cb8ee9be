//! vLLM's `/metrics`.

use std::collections::HashMap;

use crate::domain::ServerCounts;

/// One reading, with each metric summed over its engines.
#[derive(Clone, Debug, Default)]
pub struct Gauges {
    /// The sum and the largest value, by name without the `vllm:` in front.
    values: HashMap<String, (f64, f64)>,
    pub block_size: Option<u32>,
    pub kv_tokens: Option<u64>,
}

/// One engine's KV cache, from the labels of `cache_config_info`.
pub(super) fn cache_tokens(label: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let is_uniform = label("sliding_window")
        .or(label("mamba_block_size"))
        .is_none();
    let in_blocks = || label("num_gpu_blocks")?.checked_mul(label("block_size")?);
    label("kv_cache_size_tokens").or(in_blocks().filter(|_| is_uniform))
}

impl Gauges {
    pub fn parse(text: &str) -> Gauges {
        let mut gauges = Gauges::default();
        for line in text
            .lines()
            .filter_map(|line| line.strip_prefix("vllm:"))
            .filter(|line| !line.contains("_bucket{"))
        {
            let name = &line[..line.find(['{', ' ']).unwrap_or(0)];
            let after_labels = &line[line.rfind('}').map_or(name.len(), |end| end + 1)..];
            let Some(value) = after_labels
                .split_whitespace()
                .next()
                .and_then(|value| value.parse::<f64>().ok())
            else {
                continue;
            };
            let (sum, largest) = gauges.values.entry(name.to_owned()).or_insert((0.0, value));
            (*sum, *largest) = (*sum + value, largest.max(value));
            if name == "cache_config_info" {
                let label = |key: &str| {
                    line.split(['{', ',']).find_map(|pair| {
                        pair.strip_prefix(key)?
                            .strip_prefix("=\"")?
                            .split('"')
                            .next()?
                            .parse::<u64>()
                            .ok()
                    })
                };
                let tokens = cache_tokens(label);
                gauges.block_size = label("block_size")
                    .and_then(|size| size.try_into().ok())
                    .filter(|size| *size > 0);
                gauges.kv_tokens = tokens
                    .map(|tokens| tokens.saturating_add(gauges.kv_tokens.unwrap_or(0)))
                    .filter(|tokens| *tokens > 0);
            }
        }
        gauges
    }

    /// vLLM 0.10 has `gpu_` in front of some names.
    fn sum(&self, name: &str) -> Option<f64> {
        self.values
            .get(name)
            .or_else(|| self.values.get(&format!("gpu_{name}")))
            .map(|(sum, _)| *sum)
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
        let usage = ["kv_cache_usage_perc", "gpu_cache_usage_perc"]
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
