//! vLLM's `/metrics`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::engine::Engine;

/// vLLM's buckets end at 1, 2, 5, 10 and so on, up to the context.
fn histogram(name: &str, labels: &str, counts: &BTreeMap<u32, u64>, context: u32) -> String {
    let up_to = |end: u32| counts.range(..=end).map(|(_, count)| count).sum::<u64>();
    let ends = (0..9).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u32.pow(power)));
    let buckets = ends.filter(|end| *end <= context).map(|end| {
        format!(
            "vllm:{name}_bucket{{le=\"{end}.0\",{labels}}} {}.0\n",
            up_to(end)
        )
    });
    let (all, sum) = (
        up_to(u32::MAX),
        counts
            .iter()
            .map(|(length, count)| u64::from(*length) * count)
            .sum::<u64>(),
    );
    buckets.collect::<String>()
        + &format!(
            "vllm:{name}_bucket{{le=\"+Inf\",{labels}}} {all}.0\nvllm:{name}_count{{{labels}}} {all}.0\nvllm:{name}_sum{{{labels}}} {sum}.0\n"
        )
}

pub fn page(engine: &Engine) -> String {
    let (state, options) = (engine.state(), &engine.options);
    if !options.has_metrics {
        return String::new();
    }
    let (scheduler, counters) = (&state.scheduler, state.scheduler.counters());
    let cached = |count: u64| {
        if options.prefix_caching {
            count as f64
        } else {
            0.0
        }
    };
    let values = [
        ("num_requests_running", scheduler.running() as f64),
        ("num_requests_waiting", scheduler.waiting() as f64),
        ("kv_cache_usage_perc", scheduler.kv_usage()),
        ("num_preemptions_total", counters.preemptions as f64),
        (
            "request_success_total",
            state.lengths.outputs.values().sum::<u64>() as f64,
        ),
        ("prompt_tokens_total", counters.prompt_tokens as f64),
        ("generation_tokens_total", counters.generated_tokens as f64),
        ("prefix_cache_queries_total", cached(counters.cache_queries)),
        ("prefix_cache_hits_total", cached(counters.cache_hits)),
        ("iteration_tokens_total_count", counters.steps as f64),
        ("iteration_tokens_total_sum", counters.step_tokens as f64),
    ];
    let (name, block_size) = (
        Value::from(options.names[0].as_str()),
        options.limits.block_size,
    );
    let blocks = options.limits.kv_tokens.unwrap_or(0) / u64::from(block_size);
    let labels = format!("engine=\"0\",model_name={name}");
    let lines = values.map(|(metric, value)| format!("vllm:{metric}{{{labels}}} {value:?}\n"));
    lines.concat()
        + &format!(
            "http_requests_total{{handler=\"/v1/completions\",method=\"POST\",status=\"5xx\"}} {}.0\n",
            state.refused
        )
        + &histogram(
            "request_prompt_tokens",
            &labels,
            &state.lengths.prompts,
            options.context,
        )
        + &histogram(
            "request_generation_tokens",
            &labels,
            &state.lengths.outputs,
            options.context,
        )
        + &format!(
            "vllm:cache_config_info{{block_size=\"{block_size}\",engine=\"0\",num_gpu_blocks=\"{blocks}\"}} \
             1.0\n"
        )
}
