//! What a candidate's flags make SGLang do.

use super::command_line::{METHODS, SPECULATION_FIELDS, algorithm};
use crate::domain::{Candidate, Scheduling};
use crate::engine::layout::is_as_stored;
use crate::engine::{Features, Knob, Pooling, head};

/// Assumed: `mem-fraction-static` and this much more are the share that vLLM's utilisation means, and this is the usual sum.
const BEYOND_STATIC: f64 = 0.07;
const USUAL_MEMORY: f64 = 0.93;
const UNSIZABLE: [&str; 7] = [
    "max-total-tokens",
    "attn-dp-size",
    "attn-cp-size",
    "enable-dp-attention",
    "cpu-offload-gb",
    "offload-group-size",
    "json-model-override-args",
];

/// Before release 1.0, `enable-dp-attention` put the data-parallel ranks within the tensor-parallel group.
pub fn has_ranks_within_group(candidate: &Candidate) -> bool {
    candidate.switch("enable-dp-attention") == Some(true)
}

pub fn drafts(candidate: &Candidate) -> Option<u32> {
    let given = || candidate.setting(Knob::Speculation)["num_speculative_tokens"].as_u64();
    let verified = candidate.number("speculative-num-draft-tokens");
    verified
        .map(|it| it.saturating_sub(1))
        .or_else(given)?
        .try_into()
        .ok()
}

/// It admits a request only if the rest of every answer has room, unless answers may end by themselves.
pub fn scheduling(mixes_steps: bool) -> Scheduling {
    Scheduling {
        prefills_alone: !mixes_steps,
        reserved_share: Some(1.0),
    }
}

pub fn refusal(candidate: &Candidate) -> Option<String> {
    let mut flags = candidate.flags.keys();
    if let Some(flag) = flags.find(|flag| flag.contains('.')) {
        return Some(format!(
            "SGLang takes no dotted flag such as {flag}; give `{}` as a whole",
            head(flag)
        ));
    }
    let config = candidate.flags.get(Knob::Speculation.key())?;
    let is_plain = config.as_object().is_some_and(|fields| {
        fields
            .keys()
            .all(|it| SPECULATION_FIELDS.contains(&it.as_str()))
    });
    (!is_plain || algorithm(config).is_none()).then(|| {
        format!(
            "for SGLang, {} takes only {}, with one of the methods {}; or use speculative-algorithm and its flags",
            Knob::Speculation,
            SPECULATION_FIELDS.join(", "),
            METHODS.map(|(method, _)| method).join(", ")
        )
    })
}

pub fn of(candidate: &Candidate) -> Features<'_> {
    let algorithm = candidate.word("speculative-algorithm");
    let algorithm = algorithm
        .as_deref()
        .or(self::algorithm(&candidate.setting(Knob::Speculation)));
    let overrides_config = candidate.has("json-model-override-args");
    let stretching = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN";
    let quantization = candidate.word(Knob::Quantization);
    let is_beyond_us = |name: &&String| match Knob::among([Knob::Quantization, Knob::KvType], name)
    {
        Some(Knob::Quantization) => quantization
            .as_ref()
            .is_some_and(|it| it != "fp8" && !is_as_stored(it)),
        Some(_) => {
            candidate
                .word(Knob::KvType)
                .is_some_and(|it| !it.starts_with("fp8"))
                && !candidate.has_plain_kv()
        }
        None => UNSIZABLE.contains(&name.as_str()),
    };
    let share = candidate.setting(Knob::StaticMemory).as_f64();
    Features {
        speculates: algorithm.is_some(),
        usual_memory: share.map_or(USUAL_MEMORY, |share| (share + BEYOND_STATIC).min(1.0)),
        sets_compilation: false,
        drafts_from_prompt: algorithm.is_some_and(|it| it.eq_ignore_ascii_case("NGRAM")),
        pooling: (candidate.switch("is-embedding") == Some(true)).then_some(Pooling::Embeddings),
        has_dummy_weights: candidate.setting("load-format") == "dummy",
        is_text_only: candidate.switch("language-model-only") == Some(true),
        overrides_config,
        may_stretch_context: overrides_config
            || candidate.env.contains_key(stretching)
            || std::env::var_os(stretching).is_some(),
        loads_weights_as_stored: !overrides_config
            && quantization.is_none()
            && !candidate.has(Knob::Dtype)
            && !candidate.has("cpu-offload-gb"),
        names_stored_quantization: quantization.as_deref().is_some_and(is_as_stored),
        fixes_kv_cache: candidate.has("max-total-tokens"),
        fixes_graph_sizes: true,
        needs_room_for_context: false,
        pipeline_partition: None,
        unsizable_flag: candidate
            .flags
            .keys()
            .find(is_beyond_us)
            .map(String::as_str),
        scheduler_flag: Some("`engine: sglang`"),
    }
}
