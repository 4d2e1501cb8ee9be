//! vLLM's `/metrics`.

use std::collections::{HashMap, HashSet};

use crate::engine::Gauges;
use crate::engine::samples::Sample;

/// From a line of the HTTP server's own count, which has statuses by their first digit.
fn errors(line: &str) -> Option<f64> {
    let (labels, count) = line.strip_prefix("http_requests_total{")?.split_once('}')?;
    let is_error = labels.contains("status=\"5") || labels.contains("status=\"4");
    let is_generation = labels.contains("method=\"POST\"")
        && labels.contains("handler=\"/v1/")
        && !labels.contains("/render");
    count
        .trim()
        .parse()
        .ok()
        .filter(|_| is_error && is_generation)
}

pub fn read(page: &str) -> Gauges {
    let (mut gauges, mut seen) = (Gauges::default(), HashSet::new());
    let mut values = HashMap::<&str, Vec<f64>>::new();
    // Buckets are most of the page, and this runs beside the load.
    let lines = page.lines().filter(|line| !line.contains("_bucket{"));
    for sample in lines.filter_map(Sample::parse) {
        // A release that renames a series exports it under both names.
        let is_new = seen.insert((sample.name, sample.label_text));
        let Some(value) = sample.value.parse::<f64>().ok().filter(|_| is_new) else {
            continue;
        };
        values.entry(sample.name).or_default().push(value);
        if let Some(cache) = sample.cache() {
            gauges.block_size = cache.block_size.filter(|size| *size > 0);
            gauges.kv_tokens = cache
                .tokens
                .map(|tokens| tokens.saturating_add(gauges.kv_tokens.unwrap_or(0)))
                .filter(|tokens| *tokens > 0);
        }
    }
    let sum = |name: &str| Some(values.get(name)?.iter().sum::<f64>());
    let largest = |name: &str| values.get(name)?.iter().copied().reduce(f64::max);
    Gauges {
        running: sum("num_requests_running"),
        waiting: sum("num_requests_waiting"),
        kv_usage: largest("kv_cache_usage_perc").or(largest("cache_usage_perc")),
        requests: sum("request_success_total"),
        errors: Some(page.lines().filter_map(errors).sum()),
        prompt_tokens: sum("prompt_tokens_total"),
        cache_queries: sum("prefix_cache_queries_total"),
        cache_hits: sum("prefix_cache_hits_total")
            .map(|own| own + sum("external_prefix_cache_hits_total").unwrap_or(0.0)),
        preemptions: sum("num_preemptions_total"),
        engine_s: sum("request_queue_time_seconds_sum")
            .zip(sum("request_inference_time_seconds_sum"))
            .map(|(waiting, running)| waiting + running),
        steps: sum("iteration_tokens_total_count"),
        step_tokens: sum("iteration_tokens_total_sum"),
        drafts: sum("spec_decode_num_drafts_total"),
        accepted_tokens: sum("spec_decode_num_accepted_tokens_total"),
        ..gauges
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::ServerCounts;

    #[test]
    fn engines_add_up_and_drafts_give_the_acceptance_length() {
        let reading = |drafts: u32, accepted: u32| {
            read(&format!(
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
