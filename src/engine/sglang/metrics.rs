//! SGLang's `/metrics`.

use std::collections::HashMap;

use crate::engine::Gauges;
use crate::engine::samples::{OUTPUTS, PROMPTS, Sample};

/// Every series that is read, so that they can be checked against its source.
pub const SERIES: [&str; 17] = [
    "num_running_reqs",
    "num_queue_reqs",
    "token_usage",
    "page_size",
    "max_total_num_tokens",
    "num_requests_total",
    "http_responses_total",
    "prompt_tokens_total",
    "generation_tokens_total",
    "cached_tokens_total",
    "num_retracted_requests_total",
    "e2e_request_latency_seconds",
    "cuda_graph_passes_total",
    "realtime_tokens_total",
    "spec_verify_calls_total",
    "prompt_tokens_histogram",
    "generation_tokens_histogram",
];

/// The name under which vLLM counts the same traffic.
pub fn in_vllms_words(name: &str) -> Option<String> {
    let renamed = [
        ("prompt_tokens_histogram", PROMPTS),
        ("generation_tokens_histogram", OUTPUTS),
        ("prompt_tokens_total", "prefix_cache_queries_total"),
        ("cached_tokens_total", "prefix_cache_hits_total"),
    ];
    renamed
        .into_iter()
        .find_map(|(own, other)| Some(format!("{other}{}", name.strip_prefix(own)?)))
}

/// Whether it repeats another series: that of a rank's first GPU, or a total over the priorities.
fn is_repeated(sample: &Sample) -> bool {
    let labels = sample.labels();
    let label = |name: &str| labels.get(name).map_or("", String::as_str);
    let is_later = |name: &str| !["", "0"].contains(&label(name));
    let is_gauge = !sample.name.ends_with("_total") && !sample.name.ends_with("_sum");
    is_later("pp_rank")
        || (is_later("tp_rank") && label("dp_rank").is_empty())
        || (is_gauge && !label("priority").is_empty())
}

fn counts(sample: &Sample) -> bool {
    let has = |text: &str| sample.label_text.contains(text);
    match sample.name {
        "realtime_tokens_total" => !has("prefill_cache"),
        "http_responses_total" => has("endpoint=\"/v1/") && has("POST") && !has("status_code=\"2"),
        name => SERIES.contains(&name.trim_end_matches("_sum")),
    }
}

pub fn read(page: &str) -> Gauges {
    let mut values = HashMap::<&str, Vec<f64>>::new();
    // Buckets are most of the page, and this runs beside the load.
    let lines = page.lines().filter(|line| !line.contains("_bucket{"));
    for sample in lines
        .filter_map(Sample::parse)
        .filter(|it| counts(it) && !is_repeated(it))
    {
        values
            .entry(sample.name)
            .or_default()
            .extend(sample.value.parse::<f64>());
    }
    let sum = |name: &str| Some(values.get(name)?.iter().sum::<f64>());
    let largest = |name: &str| values.get(name)?.iter().copied().reduce(f64::max);
    // A counter is missing until it has counted something.
    let counted = |name: &str| sum("max_total_num_tokens").map(|_| sum(name).unwrap_or(0.0));
    let (requests, verified) = (
        counted("num_requests_total"),
        sum("spec_verify_calls_total"),
    );
    // Each request's first token comes from its prefill, and each verification adds one to the drafts that it accepts.
    let accepted = || Some(sum("generation_tokens_total")? - requests? - verified?);
    Gauges {
        running: counted("num_running_reqs"),
        waiting: counted("num_queue_reqs"),
        kv_usage: largest("token_usage"),
        block_size: largest("page_size")
            .map(|it| it as u32)
            .filter(|it| *it > 0),
        kv_tokens: sum("max_total_num_tokens")
            .map(|it| it as u64)
            .filter(|it| *it > 0),
        requests,
        errors: counted("http_responses_total"),
        prompt_tokens: counted("prompt_tokens_total"),
        cache_queries: counted("prompt_tokens_total"),
        cache_hits: counted("cached_tokens_total"),
        preemptions: counted("num_retracted_requests_total"),
        engine_s: counted("e2e_request_latency_seconds_sum"),
        steps: counted("cuda_graph_passes_total"),
        step_tokens: counted("realtime_tokens_total"),
        drafts: verified,
        accepted_tokens: accepted(),
        replicas: Vec::new(),
    }
}
