//! The changes that need a start, as data. The batching limits are in `line search`.

use serde_json::{Value, json};

use super::parallelism::Change;
use super::parallelism::layout_changes;
use super::symptoms::Symptoms;
use crate::domain::{Candidate, text};
use crate::space::{Allowance, Auto};
use crate::vllm::flags;

/// Assumed: one API server's core is more than half busy with this many tokens, or requests, a second.
const BUSY_FRONT_END: (f64, f64) = (7000.0, 150.0);
/// Assumed: with more requests in a step, the GPU has no idle compute with which to check drafts.
const MOST_SPECULATING: f64 = 128.0;
/// Graphs of larger steps take minutes to capture, and save next to nothing.
const LARGE_GRAPH: u64 = 2048;

pub struct Move {
    pub flag: &'static str,
    /// For a candidate's name.
    pub label: &'static str,
    /// For `plan`.
    pub when: &'static str,
    /// The first minor version of vLLM that has it.
    pub since: u32,
    /// Present if it changes the model's answers.
    pub needs: Option<Allowance>,
    /// Whether the performance model and the roofline can tell what it gives. If not, only measuring it can.
    pub is_modelled: bool,
    /// Until it has been measured, it may give this factor more than is predicted. Chosen: the roofline's likely error in
    /// speed if it is modelled, and else a modest one of the published gains.
    pub optimism: f64,
    /// The values to try, where the model, the GPUs and the flags allow any.
    pub values: fn(&Auto, &Candidate) -> Vec<Vec<Change>>,
    /// The evidence that calls for one of them.
    pub evidence: fn(&Symptoms, from: &Candidate, to: &[Change]) -> Option<String>,
}

fn set_if(possible: bool, flag: &'static str, value: impl Into<Value>) -> Vec<Vec<Change>> {
    possible
        .then(|| vec![(flag, value.into())])
        .into_iter()
        .collect()
}

fn drop_if(candidate: &Candidate, flag: &'static str, value: bool) -> Vec<Vec<Change>> {
    set_if(candidate.switch(flag) == Some(value), flag, Value::Null)
}

fn once_started(seen: &Symptoms, why: &str) -> Option<String> {
    (!seen.has_failed).then(|| why.to_owned())
}

fn busy_front_end(seen: &Symptoms, from: &Candidate) -> Option<String> {
    let servers = from.number(flags::API_SERVERS).unwrap_or(from.ranks()) as f64;
    let (rate, tokens) = (
        seen.rate / servers,
        seen.rate * seen.output_tokens / servers,
    );
    let is_busy = (tokens > BUSY_FRONT_END.0 || rate > BUSY_FRONT_END.1) && !seen.is_client_bound;
    is_busy.then(|| {
        format!(
            "each API server takes {} requests and streams {} tokens a second",
            text::figure(rate),
            text::figure(tokens)
        )
    })
}

fn layout_evidence(seen: &Symptoms, from: &Candidate, to: &[Change]) -> Option<String> {
    let gpus = from.ranks()
        * to.iter()
            .filter_map(|(_, size)| size.as_u64())
            .product::<u64>();
    if gpus > from.gpus().into() {
        Some(seen.full_kv().unwrap_or_else(|| seen.slow_steps()))
    } else {
        seen.hopeless.is_none().then(|| format!("{} GPUs exchange every layer's output, with {}% of the KV cache in use at the peak", from.gpus(), seen.kv_percent()))
    }
}

fn speculation(auto: &Auto, from: &Candidate) -> Vec<Vec<Change>> {
    let config = match &auto.model {
        Some(model) if model.draft_layers > 0.0 => {
            json!({"method": "mtp", "num_speculative_tokens": 1})
        }
        _ => json!({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}),
    };
    // Drafts are accepted at a true rate only by real weights, for real text.
    let is_telling = auto.has_text && !from.has_dummy_weights();

    set_if(
        is_telling && auto.gpus > 0 && !from.speculates() && from.layout().pipeline == 1.0,
        flags::SPECULATION,
        config,
    )
}

const LOSSLESS: Move = Move {
    flag: "",
    label: "",
    when: "",
    since: 0,
    needs: None,
    is_modelled: false,
    optimism: 1.0,
    values: |_, _| Vec::new(),
    evidence: |_, _, _| None,
};

pub const MOVES: [Move; 14] = [
    Move {
        flag: flags::TENSOR_PARALLEL,
        label: "tp",
        when: "up if the KV cache is full or steps are too slow, down if the GPUs mostly communicate",
        is_modelled: true,
        optimism: 1.1,
        values: |auto, from| {
            Some(layout_changes(auto, from))
                .filter(|layouts| layouts.len() > 1)
                .unwrap_or_default()
        },
        evidence: layout_evidence,
        ..LOSSLESS
    },
    Move {
        flag: "enforce-eager",
        label: "compiled",
        when: "removed, so that the model is compiled and runs in CUDA graphs",
        optimism: 1.3,
        values: |_, from| drop_if(from, "enforce-eager", true),
        evidence: |seen, _, _| once_started(seen, "every kernel is launched on its own"),
        ..LOSSLESS
    },
    Move {
        flag: flags::PREFIX_CACHING,
        label: "prefix-cache",
        when: "switched back on, since prompts share prefixes",
        optimism: 1.3,
        values: |auto, from| {
            if auto.has_prefixes {
                drop_if(from, flags::PREFIX_CACHING, false)
            } else {
                Vec::new()
            }
        },
        evidence: |seen, _, _| {
            once_started(
                seen,
                "shared prefixes are prefilled again for every request",
            )
        },
        ..LOSSLESS
    },
    Move {
        flag: "enable-chunked-prefill",
        label: "chunked",
        when: "switched back on",
        optimism: 1.1,
        values: |_, from| drop_if(from, "enable-chunked-prefill", false),
        evidence: |seen, _, _| once_started(seen, "each prompt is prefilled in one step"),
        ..LOSSLESS
    },
    Move {
        flag: "async-scheduling",
        label: "async",
        when: "switched back on",
        optimism: 1.1,
        values: |_, from| drop_if(from, "async-scheduling", false),
        evidence: |seen, _, _| once_started(seen, "the GPU waits while each step is planned"),
        ..LOSSLESS
    },
    Move {
        flag: flags::MEMORY,
        label: "memory",
        when: "if the KV cache is full, and vLLM does not take all of the memory",
        is_modelled: true,
        optimism: 1.02,
        values: |auto, from| {
            set_if(
                auto.gpus > 0
                    && from.fixed_kv_bytes().is_none()
                    && !from.finds_memory()
                    && from.setting(flags::MEMORY).as_f64() < Some(0.95),
                flags::MEMORY,
                0.95,
            )
        },
        evidence: |seen, from, _| {
            let takes_all = !from.flags.contains_key(flags::MEMORY)
                && seen.version.is_none_or(|minor| minor >= 35);
            seen.full_kv().filter(|_| !takes_all)
        },
        ..LOSSLESS
    },
    Move {
        flag: flags::MAX_TOKENS,
        label: "tokens",
        when: "raised if even a lone prompt takes too many steps",
        is_modelled: true,
        values: |_, from| {
            set_if(
                from.number(flags::MAX_TOKENS)
                    .is_some_and(|tokens| tokens < 8192),
                flags::MAX_TOKENS,
                8192,
            )
        },
        evidence: |seen, from, _| {
            let is_chunked = from.number(flags::MAX_TOKENS) < Some(seen.prompt_tokens.1 as u64);
            seen.hopeless
                .clone()
                .filter(|_| is_chunked && !seen.has_failed)
        },
        ..LOSSLESS
    },
    Move {
        flag: flags::LARGEST_GRAPH,
        label: "graphs",
        when: "if steps are larger than the CUDA graphs",
        since: 12,
        optimism: 1.06,
        values: |_, from| {
            let sizes_graphs = |flag: &String| {
                flag == "cudagraph-capture-sizes"
                    || flag.starts_with("compilation-config")
                        && format!("{flag}{}", from.flags[flag]).contains("capture_size")
            };
            set_if(
                !from.flags.keys().any(sizes_graphs),
                flags::LARGEST_GRAPH,
                LARGE_GRAPH,
            )
        },
        evidence: |seen, _, _| {
            let graph = seen.largest_graph.filter(|graph| *graph < LARGE_GRAPH)?;
            let step = seen.prefill_step();
            (step > graph).then(|| format!("a whole prefill makes a step of about {step} tokens, and the CUDA graphs end at {graph}"))
        },
        ..LOSSLESS
    },
    Move {
        flag: flags::SPECULATION,
        label: "speculate",
        when: "if few requests run at once",
        since: 12,
        optimism: 1.25,
        values: speculation,
        evidence: |seen, _, _| {
            // Its gain depends on the load, so a layout that can carry some comes first.
            let is_early = seen.has_failed || (seen.hopeless.is_some() && seen.can_grow);
            (!is_early && seen.running <= MOST_SPECULATING).then(|| seen.slow_steps())
        },
        ..LOSSLESS
    },
    Move {
        flag: flags::EXPERT_PARALLEL,
        label: "expert-parallel",
        when: "if the experts are split over several GPUs",
        optimism: 1.08,
        values: |auto, from| {
            set_if(
                auto.model.as_ref().is_some_and(|model| model.has_experts())
                    && auto.gpus > 1
                    && !from.flags.contains_key(flags::EXPERT_PARALLEL),
                flags::EXPERT_PARALLEL,
                true,
            )
        },
        evidence: |seen, from, _| {
            (from.gpus() > 1 && seen.hopeless.is_none())
                .then(|| format!("every expert is cut into {} slices", from.gpus()))
        },
        ..LOSSLESS
    },
    Move {
        flag: flags::API_SERVERS,
        label: "api",
        when: "if the API server's core may be the limit",
        since: 10,
        optimism: 1.2,
        values: |_, from| {
            set_if(
                from.number(flags::API_SERVERS).unwrap_or(from.ranks()) < 4,
                flags::API_SERVERS,
                4,
            )
        },
        evidence: |seen, from, _| busy_front_end(seen, from),
        ..LOSSLESS
    },
    Move {
        flag: flags::STREAM_INTERVAL,
        label: "stream",
        when: "if that is still so, unless the budget limits ITL",
        since: 12,
        optimism: 1.08,
        values: |_, from| set_if(!from.groups_tokens(), flags::STREAM_INTERVAL, 4),
        evidence: |seen, from, _| {
            busy_front_end(seen, from)
                .filter(|_| !seen.limits_itl && from.flags.contains_key(flags::API_SERVERS))
        },
        ..LOSSLESS
    },
    Move {
        flag: flags::QUANTIZATION,
        label: "weights",
        when: "if reading or multiplying the weights is the limit; it changes answers",
        needs: Some(Allowance::WeightsFp8),
        is_modelled: true,
        optimism: 1.05,
        values: |auto, from| {
            set_if(
                auto.model
                    .as_ref()
                    .is_none_or(|model| !model.is_quantized())
                    && !from.flags.contains_key(flags::QUANTIZATION),
                flags::QUANTIZATION,
                "fp8",
            )
        },
        evidence: |seen, _, _| Some(seen.full_kv().unwrap_or_else(|| seen.slow_steps())),
        ..LOSSLESS
    },
    Move {
        flag: flags::KV_DTYPE,
        label: "kv",
        when: "if the KV cache is full, or reading it is the limit; it changes answers",
        needs: Some(Allowance::KvFp8),
        is_modelled: true,
        optimism: 1.03,
        values: |_, from| set_if(from.has_plain_kv(), flags::KV_DTYPE, "fp8"),
        evidence: |seen, _, _| {
            seen.hopeless.clone().or(seen.full_kv()).or_else(|| {
                Some(format!(
                    "each step reads the cache of {} requests",
                    text::significant(seen.running, 2)
                ))
            })
        },
        ..LOSSLESS
    },
];

/// The moves that the user, the model and the GPUs allow from this candidate.
pub(super) fn open_moves<'a>(
    auto: &'a Auto,
    from: &'a Candidate,
) -> impl Iterator<Item = &'static Move> + 'a {
    MOVES.iter().filter(|it| {
        !auto.fixes(it.flag)
            && it.needs.is_none_or(|needed| auto.allow.contains(&needed))
            && !(it.values)(auto, from).is_empty()
    })
}

/// Each allowed change of the answers, and then all of them together.
pub(super) fn lossy_sets(auto: &Auto, from: &Candidate) -> Vec<Vec<Change>> {
    let lossy = open_moves(auto, from).filter(|it| it.needs.is_some());
    let mut sets: Vec<Vec<Change>> = lossy.flat_map(|it| (it.values)(auto, from)).collect();
    if sets.len() > 1 {
        sets.push(sets.concat());
    }
    sets
}

/// The flags that may change after `first`, each with when it would.
pub fn possible_moves(auto: &Auto, first: &Candidate) -> Vec<(&'static str, &'static str)> {
    let limits = [
        (
            flags::MAX_TOKENS,
            "if requests queue behind long prefills, or the limit on ITL is reached first",
        ),
        (
            flags::MAX_SEQS,
            "up if requests queue at the cap, down if the KV cache is full or prefills hold up decoding",
        ),
        (
            flags::LONG_PREFILL,
            "if a few long prompts hold up the first tokens of the rest",
        ),
    ];
    let others = open_moves(auto, first).filter(|it| !flags::LIMITS.contains(&it.flag));
    let limits = limits.into_iter().filter(|(flag, _)| !auto.fixes(flag));
    limits.chain(others.map(|it| (it.flag, it.when))).collect()
}
