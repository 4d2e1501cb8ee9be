//! What a candidate's flags make vLLM do.

use crate::domain::{Candidate, text};
use crate::engine::layout::is_as_stored;
use crate::engine::{Features, Knob, Pooling, head};

fn unsizable_flag(candidate: &Candidate) -> Option<&str> {
    let is_beyond_us = |name: &&String| {
        let value = text::word(&candidate.flags[*name]);
        match head(name) {
            "quantization" => !value.starts_with("fp8") && !is_as_stored(&value),
            "kv-cache-dtype" => !value.starts_with("fp8") && !candidate.has_plain_kv(),
            "load-format" => ["gguf", "bitsandbytes"].contains(&value.as_str()),
            "cpu-offload-gb" | "offload-group-size" => value.parse() != Ok(0.0),
            "hf-overrides" | "hf-config-path" | "quantization-config" => true,
            "num-gpu-blocks-override" | "disable-sliding-window" => true,
            "prefill-context-parallel-size" => true,
            _ => false,
        }
    };
    candidate
        .flags
        .keys()
        .find(is_beyond_us)
        .map(String::as_str)
}

pub fn of(candidate: &Candidate) -> Features<'_> {
    let any = |is: &dyn Fn(&str) -> bool| candidate.flags.keys().any(|flag| is(flag));
    let variable = |name: &str| {
        candidate
            .env
            .get(name)
            .cloned()
            .or(std::env::var(name).ok())
    };
    let overrides_config = any(&|flag| head(flag) == "hf-overrides" || flag == "rope-scaling");
    let changes_weights = any(&|flag| {
        flag.starts_with("quantization") || flag.contains("offload") || flag == "dtype"
    });
    let layers = |count: &str| count.trim().parse::<u32>().map_or(f64::NAN, f64::from);
    let pooling = |flag| match &*candidate.word(flag)? {
        "score" | "classify" => Some(Pooling::Scores),
        "embed" | "embedding" | "pooling" => Some(Pooling::Embeddings),
        _ => None,
    };
    let scheduling = [
        "scheduler-cls",
        Knob::ActiveSeqs.key(),
        Knob::ScheduledTokens.key(),
    ];
    Features {
        speculates: any(&|flag| head(flag) == Knob::Speculation.key() || flag.starts_with("spec-")),
        drafts_from_prompt: candidate.flags.iter().any(|(flag, value)| {
            flag.starts_with("spec")
                && ["ngram", "suffix"]
                    .iter()
                    .any(|method| value.to_string().contains(method))
        }),
        // The cache that grows into all of the memory is off for some connectors, and under elastic experts.
        usual_memory: match any(&|flag| {
            ["kv-transfer-config", "enable-elastic-ep"].contains(&head(flag))
        }) || candidate.switch("enable-extensible-kv-cache") == Some(false)
        {
            true => 0.92,
            false => 1.0,
        },
        sets_compilation: candidate.has("compilation-config"),
        pooling: ["task", "convert", "runner"].into_iter().find_map(pooling),
        has_dummy_weights: candidate.setting("load-format") == "dummy",
        is_text_only: candidate.switch("language-model-only") == Some(true),
        overrides_config,
        may_stretch_context: overrides_config
            || variable("VLLM_ALLOW_LONG_MAX_MODEL_LEN").is_some(),
        loads_weights_as_stored: !overrides_config && !changes_weights,
        names_stored_quantization: candidate
            .word(Knob::Quantization)
            .is_some_and(|it| is_as_stored(&it)),
        fixes_kv_cache: candidate.has(Knob::KvBytes) || candidate.has("num-gpu-blocks-override"),
        fixes_graph_sizes: any(&|flag| {
            flag == "cudagraph-capture-sizes"
                || head(flag) == "compilation-config"
                    && format!("{flag}{}", candidate.flags[flag]).contains("cudagraph_capture")
        }),
        needs_room_for_context: true,
        pipeline_partition: variable("VLLM_PP_LAYER_PARTITION")
            .filter(|given| !given.contains('$'))
            .map(|given| given.split(',').map(layers).collect()),
        unsizable_flag: unsizable_flag(candidate),
        scheduler_flag: scheduling.into_iter().find(|flag| candidate.has(flag)),
    }
}
