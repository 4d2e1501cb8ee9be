//! The changes that need a start, as data. The batching limits are in `line search`.

use serde_json::Value;

use super::parallelism::Change;
use super::parallelism::layout_changes;
use super::symptoms::Symptoms;
use crate::domain::{Candidate, text};
use crate::engine::Knob;
use crate::space::{Allowance, Auto};

/// Assumed: one API server's core is more than half busy with this many tokens, or requests, a second.
const BUSY_FRONT_END: (f64, f64) = (7000.0, 150.0);
/// Assumed: with more requests in a step, the GPU has no idle compute with which to check drafts.
const MOST_SPECULATING: f64 = 128.0;
/// Graphs of larger steps take minutes to capture, and save next to nothing.
const LARGE_GRAPH: u64 = 2048;

pub struct Move {
    pub flag: Knob,
    /// For `plan`.
    pub when: &'static str,
    /// Present if it changes the model's answers.
    pub needs: Option<Allowance>,
    /// Until it has been measured, it may give this factor more than is predicted. Chosen: the roofline's likely error in
    /// speed if it is modelled, and else a modest one of the published gains.
    pub optimism: f64,
    /// The values to try, where the model, the GPUs and the flags allow any.
    pub values: fn(&Auto, &Candidate) -> Vec<Vec<Change>>,
    /// The evidence that calls for one of them.
    pub evidence: fn(&Symptoms, from: &Candidate, to: &[Change]) -> Option<String>,
}

fn set_if(possible: bool, flag: Knob, value: impl Into<Value>) -> Vec<Vec<Change>> {
    possible
        .then(|| vec![(flag, value.into())])
        .into_iter()
        .collect()
}

fn drop_if(candidate: &Candidate, flag: Knob, value: bool) -> Vec<Vec<Change>> {
    set_if(candidate.switch(flag) == Some(value), flag, Value::Null)
}

fn once_started(seen: &Symptoms, why: &str) -> Option<String> {
    (!seen.has_failed).then(|| why.to_owned())
}

fn busy_front_end(seen: &Symptoms, from: &Candidate) -> Option<String> {
    let servers = from.number(Knob::ApiServers).unwrap_or(from.ranks()) as f64;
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
    let has_draft_layers = auto
        .model
        .as_ref()
        .is_some_and(|model| model.draft_layers > 0.0);
    let config = from.engine().speculation(has_draft_layers);
    // Drafts are accepted at a true rate only by real weights, for real text.
    let is_telling = auto.has_text && !from.features().has_dummy_weights;

    set_if(
        is_telling && auto.gpus > 0 && !from.features().speculates && from.layout().pipeline == 1.0,
        Knob::Speculation,
        config,
    )
}

const LOSSLESS: Move = Move {
    flag: Knob::MaxSeqs,
    when: "",
    needs: None,
    optimism: 1.0,
    values: |_, _| Vec::new(),
    evidence: |_, _, _| None,
};

pub const MOVES: [Move; 14] = [
    Move {
        flag: Knob::TensorParallel,
        when: "up if the KV cache is full or steps are too slow, down if the GPUs mostly communicate",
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
        flag: Knob::Eager,
        when: "removed, so that the model is compiled and runs in CUDA graphs",
        optimism: 1.3,
        values: |_, from| drop_if(from, Knob::Eager, true),
        evidence: |seen, _, _| once_started(seen, "every kernel is launched on its own"),
        ..LOSSLESS
    },
    Move {
        flag: Knob::PrefixCaching,
        when: "switched back on, since prompts share prefixes",
        optimism: 1.3,
        values: |auto, from| {
            if auto.has_prefixes {
                drop_if(from, Knob::PrefixCaching, false)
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
        flag: Knob::ChunkedPrefill,
        when: "switched back on",
        optimism: 1.1,
        values: |_, from| drop_if(from, Knob::ChunkedPrefill, false),
        evidence: |seen, _, _| once_started(seen, "each prompt is prefilled in one step"),
        ..LOSSLESS
    },
    Move {
        flag: Knob::AsyncScheduling,
        when: "switched back on",
        optimism: 1.1,
        values: |_, from| drop_if(from, Knob::AsyncScheduling, false),
        evidence: |seen, _, _| once_started(seen, "the GPU waits while each step is planned"),
        ..LOSSLESS
    },
    Move {
        flag: Knob::Memory,
        when: "if the KV cache is full, and vLLM does not take all of the memory",
        optimism: 1.02,
        values: |auto, from| {
            set_if(
                auto.gpus > 0
                    && from.number(Knob::KvBytes).is_none()
                    && !from.finds_memory()
                    && from.setting(Knob::Memory).as_f64() < Some(0.95),
                Knob::Memory,
                0.95,
            )
        },
        evidence: |seen, from, _| {
            let takes_all = !from.has(Knob::Memory)
                && from.engine().memory_steps(seen.version.as_deref())[0] == 1.0;
            seen.full_kv().filter(|_| !takes_all)
        },
        ..LOSSLESS
    },
    Move {
        flag: Knob::MaxTokens,
        when: "raised if even a lone prompt takes too many steps",
        values: |_, from| {
            set_if(
                from.number(Knob::MaxTokens)
                    .is_some_and(|tokens| tokens < 8192),
                Knob::MaxTokens,
                8192,
            )
        },
        evidence: |seen, from, _| {
            let is_chunked = from.number(Knob::MaxTokens) < Some(seen.prompt_tokens.1 as u64);
            seen.hopeless
                .clone()
                .filter(|_| is_chunked && !seen.has_failed)
        },
        ..LOSSLESS
    },
    Move {
        flag: Knob::LargestGraph,
        when: "if steps are larger than the CUDA graphs",
        optimism: 1.06,
        values: |_, from| {
            set_if(
                !from.features().fixes_graph_sizes,
                Knob::LargestGraph,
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
        flag: Knob::Speculation,
        when: "if few requests run at once",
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
        flag: Knob::ExpertParallel,
        when: "if the experts are split over several GPUs",
        optimism: 1.08,
        values: |auto, from| {
            set_if(
                auto.model.as_ref().is_some_and(|model| model.has_experts())
                    && auto.gpus > 1
                    && !from.has(Knob::ExpertParallel),
                Knob::ExpertParallel,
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
        flag: Knob::ApiServers,
        when: "if the API server's core may be the limit",
        optimism: 1.2,
        values: |_, from| {
            set_if(
                from.number(Knob::ApiServers).unwrap_or(from.ranks()) < 4,
                Knob::ApiServers,
                4,
            )
        },
        evidence: |seen, from, _| busy_front_end(seen, from),
        ..LOSSLESS
    },
    Move {
        flag: Knob::StreamInterval,
        when: "if that is still so, unless the budget limits ITL",
        optimism: 1.08,
        values: |_, from| set_if(!from.groups_tokens(), Knob::StreamInterval, 4),
        evidence: |seen, from, _| {
            busy_front_end(seen, from).filter(|_| !seen.limits_itl && from.has(Knob::ApiServers))
        },
        ..LOSSLESS
    },
    Move {
        flag: Knob::Quantization,
        when: "if reading or multiplying the weights is the limit; it changes answers",
        needs: Some(Allowance::WeightsFp8),
        optimism: 1.05,
        values: |auto, from| {
            set_if(
                auto.model
                    .as_ref()
                    .is_none_or(|model| !model.is_quantized())
                    && !from.has(Knob::Quantization),
                Knob::Quantization,
                "fp8",
            )
        },
        evidence: |seen, _, _| Some(seen.full_kv().unwrap_or_else(|| seen.slow_steps())),
    },
    Move {
        flag: Knob::KvType,
        when: "if the KV cache is full, or reading it is the limit; it changes answers",
        needs: Some(Allowance::KvFp8),
        optimism: 1.03,
        values: |_, from| set_if(from.has_plain_kv(), Knob::KvType, "fp8"),
        evidence: |seen, _, _| {
            seen.hopeless.clone().or(seen.full_kv()).or_else(|| {
                Some(format!(
                    "each step reads the cache of {} requests",
                    text::significant(seen.running, 2)
                ))
            })
        },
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
pub fn possible_moves(auto: &Auto, first: &Candidate) -> Vec<(Knob, &'static str)> {
    let limits = [
        (
            Knob::MaxTokens,
            "if requests queue behind long prefills, or the limit on ITL is reached first",
        ),
        (
            Knob::MaxSeqs,
            "up if requests queue at the cap, down if the KV cache is full or prefills hold up decoding",
        ),
        (
            Knob::LongPrefill,
            "if a few long prompts hold up the first tokens of the rest",
        ),
    ];
    let others = open_moves(auto, first).filter(|it| !Knob::LIMITS.contains(&it.flag));
    let limits = limits.into_iter().filter(|(flag, _)| !auto.fixes(flag));
    limits.chain(others.map(|it| (it.flag, it.when))).collect()
}
