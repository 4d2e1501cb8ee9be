//! The changes that need a start, as data. The batching limits are in `line search`.

use serde_json::Value;

use super::parallelism::{Change, layout_changes, splits_with, unsplit, with};
use super::symptoms::Symptoms;
use crate::domain::{Candidate, text};
use crate::engine::{Drafter, Knob};
use crate::space::{Allowance, Auto};

/// Assumed: one API server's core is more than half busy with this many tokens, or requests, a second.
const BUSY_FRONT_END: (f64, f64) = (7000.0, 150.0);
/// Graphs of larger steps take minutes to capture, and save next to nothing.
const LARGE_GRAPH: u64 = 2048;
/// By itself SGLang takes about 0.83 of an H100, and keeps the rest for activations and graphs.
const ROOMY_STATIC_MEMORY: f64 = 0.9;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Next to never does harm, so it goes along with any other change, and is taken out in the end if it gave nothing.
    Harmless,
    /// These two are predicted in every combination. A set-up has one layout, and any of the others.
    Layout,
    Predicted,
    /// Only a measurement can tell what it gives, so it is tried on its own.
    Probe,
}

pub struct Move {
    pub flag: Knob,
    /// For `plan`.
    pub when: &'static str,
    pub kind: Kind,
    /// Present if it changes the model's answers and `auto.allow` has to name it.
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
    if with(from, to).gpus() > from.gpus() {
        Some(seen.full_kv().unwrap_or_else(|| seen.slow_steps()))
    } else {
        seen.hopeless.is_none().then(|| format!("{} GPUs exchange every layer's output, with {}% of the KV cache in use at the peak", from.gpus(), seen.kv_percent()))
    }
}

fn speculation(auto: &Auto, from: &Candidate) -> Vec<Vec<Change>> {
    let has_own = auto
        .model_of(from)
        .is_some_and(|model| model.draft_layers > 0.0);
    let mut ways: Vec<(Drafter, &[u32])> = Vec::new();
    ways.extend(
        auto.draft_model
            .as_deref()
            .map(|name| (Drafter::Model(name), &[2, 3, 5][..])),
    );
    ways.extend(has_own.then_some((Drafter::OwnLayers, &[1, 2, 3][..])));
    // Text that is forced past its end repeats itself, which n-grams would profit from.
    ways.extend((ways.is_empty() && auto.heeds_eos).then_some((Drafter::Prompt, &[3][..])));
    let all = ways.into_iter().flat_map(|(drafter, counts)| {
        counts
            .iter()
            .map(move |count| from.engine().speculation(drafter, *count))
    });
    let all: Vec<Value> = all.collect();
    // Drafts are accepted at a true rate only by real weights, for real text.
    let is_telling = auto.has_text && !from.features().has_dummy_weights;
    let is_ours = !from.features().speculates || all.contains(&from.setting(Knob::Speculation));
    let is_possible = is_telling && is_ours && auto.gpus > 0 && from.layout().pipeline == 1.0;
    all.into_iter()
        .flat_map(|config| {
            set_if(
                is_possible && from.setting(Knob::Speculation) != config,
                Knob::Speculation,
                config,
            )
        })
        .collect()
}

fn memory(auto: &Auto, from: &Candidate) -> Vec<Vec<Change>> {
    let is_open = auto.gpus > 0 && from.number(Knob::KvBytes).is_none() && !from.finds_memory();
    let takes_all = from.engine().memory_steps(auto.version.as_deref())[0] == 1.0
        && from.features().usual_memory == 1.0;
    match takes_all {
        true => set_if(is_open && from.has(Knob::Memory), Knob::Memory, Value::Null),
        false => set_if(
            is_open && from.setting(Knob::Memory).as_f64() < Some(0.95),
            Knob::Memory,
            0.95,
        ),
    }
}

fn graphs(auto: &Auto, from: &Candidate, flag: Knob) -> Vec<Vec<Change>> {
    let has_new = auto.version.is_some()
        && from
            .engine()
            .supports(Knob::PrefillGraph, auto.version.as_deref());
    let is_new = has_new && !from.features().sets_compilation && !from.has(Knob::LargestGraph);
    set_if(
        !from.features().fixes_graph_sizes && is_new == (flag == Knob::PrefillGraph),
        flag,
        LARGE_GRAPH,
    )
}

fn beyond_graphs(seen: &Symptoms) -> Option<String> {
    let graph = seen.largest_graph.filter(|graph| *graph < LARGE_GRAPH)?;
    let step = seen.prefill_step();
    (step > graph).then(|| format!("a whole prefill makes a step of about {step} tokens, and the CUDA graphs end at {graph}"))
}

const LOSSLESS: Move = Move {
    flag: Knob::MaxSeqs,
    when: "",
    kind: Kind::Probe,
    needs: None,
    optimism: 1.0,
    values: |_, _| Vec::new(),
    evidence: |_, _, _| None,
};

pub const MOVES: [Move; 21] = [
    Move {
        flag: Knob::TensorParallel,
        when: "up if the KV cache is full or steps are too slow, down if the GPUs mostly communicate",
        kind: Kind::Layout,
        optimism: 1.1,
        values: |auto, from| {
            let plain = unsplit(auto);
            let layouts = layout_changes(auto, &with(from, &plain)).into_iter();
            let all = layouts.map(|layout| [plain.clone(), layout].concat());
            all.filter(|changes| !with(from, changes).is_same(from))
                .collect()
        },
        evidence: layout_evidence,
        ..LOSSLESS
    },
    Move {
        flag: Knob::Eager,
        kind: Kind::Harmless,
        when: "removed, so that the model is compiled and runs in CUDA graphs",
        optimism: 1.3,
        values: |_, from| drop_if(from, Knob::Eager, true),
        evidence: |seen, _, _| once_started(seen, "every kernel is launched on its own"),
        ..LOSSLESS
    },
    Move {
        flag: Knob::PrefixCaching,
        kind: Kind::Harmless,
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
        kind: Kind::Harmless,
        when: "switched back on",
        optimism: 1.1,
        values: |_, from| drop_if(from, Knob::ChunkedPrefill, false),
        evidence: |seen, _, _| once_started(seen, "each prompt is prefilled in one step"),
        ..LOSSLESS
    },
    Move {
        flag: Knob::AsyncScheduling,
        kind: Kind::Harmless,
        when: "switched back on",
        optimism: 1.1,
        values: |_, from| drop_if(from, Knob::AsyncScheduling, false),
        evidence: |seen, _, _| once_started(seen, "the GPU waits while each step is planned"),
        ..LOSSLESS
    },
    Move {
        flag: Knob::Memory,
        when: "if the KV cache is full, and vLLM does not take all of the memory",
        kind: Kind::Harmless,
        optimism: 1.02,
        values: memory,
        evidence: |seen, _, _| seen.full_kv(),
        ..LOSSLESS
    },
    Move {
        flag: Knob::StaticMemory,
        when: "raised if the KV cache is full",
        optimism: 1.08,
        values: |auto, from| {
            let is_open = auto.gpus > 0 && !from.features().fixes_kv_cache;
            let is_lower = from.setting(Knob::StaticMemory).as_f64() < Some(ROOMY_STATIC_MEMORY);
            set_if(is_open && is_lower, Knob::StaticMemory, ROOMY_STATIC_MEMORY)
        },
        evidence: |seen, _, _| seen.full_kv(),
        ..LOSSLESS
    },
    Move {
        flag: Knob::MixedSteps,
        kind: Kind::Predicted,
        when: "if decoding suffers from waiting for prefills",
        optimism: 1.05,
        values: |_, from| {
            let is_possible = from.chunks_prefill() && !from.features().speculates;
            set_if(
                is_possible && from.scheduling().prefills_alone,
                Knob::MixedSteps,
                true,
            )
        },
        evidence: |seen, _, _| once_started(seen, "nothing decodes while a prompt is prefilled"),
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
        kind: Kind::Harmless,
        when: "if steps are larger than the CUDA graphs",
        optimism: 1.03,
        values: |auto, from| graphs(auto, from, Knob::LargestGraph),
        evidence: |seen, _, _| beyond_graphs(seen),
        ..LOSSLESS
    },
    Move {
        flag: Knob::PrefillGraph,
        kind: Kind::Harmless,
        when: "in place of that, from vLLM 0.35",
        optimism: 1.03,
        values: |auto, from| graphs(auto, from, Knob::PrefillGraph),
        evidence: |seen, _, _| beyond_graphs(seen),
        ..LOSSLESS
    },
    Move {
        flag: Knob::Speculation,
        kind: Kind::Predicted,
        when: "with several numbers of drafts, if reading the weights is the limit",
        optimism: 1.15,
        values: speculation,
        evidence: |seen, _, _| {
            (!seen.has_failed && (seen.hopeless.is_none() || !seen.can_grow))
                .then(|| seen.slow_steps())
        },
        ..LOSSLESS
    },
    Move {
        flag: Knob::ExpertParallel,
        kind: Kind::Layout,
        when: "if the experts are split over several GPUs",
        optimism: 1.2,
        values: |auto, from| splits_with(auto, from, Knob::ExpertParallel),
        evidence: |seen, from, _| {
            (from.gpus() > 1 && seen.hopeless.is_none())
                .then(|| format!("every expert is cut into {} slices", from.gpus()))
        },
        ..LOSSLESS
    },
    Move {
        flag: Knob::DataParallel,
        kind: Kind::Layout,
        when: "for attention, with expert parallelism, if GPUs hold copies of the KV cache or mostly communicate",
        optimism: 1.15,
        values: |auto, from| splits_with(auto, from, Knob::DataParallel),
        evidence: |seen, _, _| seen.full_kv(),
        ..LOSSLESS
    },
    Move {
        flag: Knob::DecodeContextParallel,
        kind: Kind::Layout,
        when: "if GPUs hold copies of the same KV head",
        optimism: 1.1,
        values: |auto, from| splits_with(auto, from, Knob::DecodeContextParallel),
        evidence: |seen, _, _| seen.full_kv(),
        ..LOSSLESS
    },
    Move {
        flag: Knob::Model,
        kind: Kind::Predicted,
        when: "each of auto.checkpoints, if it may carry more; it changes answers",
        optimism: 1.05,
        values: |auto, from| {
            let others = auto
                .checkpoints
                .keys()
                .filter(|name| **name != from.model && !from.has(Knob::Quantization));
            others
                .map(|name| vec![(Knob::Model, name.as_str().into())])
                .collect()
        },
        evidence: |seen, _, _| Some(seen.full_kv().unwrap_or_else(|| seen.slow_steps())),
        ..LOSSLESS
    },
    Move {
        flag: Knob::KvOffload,
        kind: Kind::Predicted,
        when: "if conversations or prefixes outgrow the GPUs' cache",
        values: |auto, from| {
            let gib = auto
                .cpu_cache_gib
                .filter(|_| auto.has_prefixes && auto.gpus > 0 && !from.has(Knob::KvOffload));
            set_if(
                gib.is_some() && from.caches_prefixes(),
                Knob::KvOffload,
                gib,
            )
        },
        evidence: |seen, _, _| {
            seen.hopeless.is_none().then(|| {
                "histories and prefixes leave the GPUs' cache before they are used again".to_owned()
            })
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
        kind: Kind::Predicted,
        when: "if reading or multiplying the weights is the limit; it changes answers",
        needs: Some(Allowance::WeightsFp8),
        optimism: 1.05,
        values: |auto, from| {
            set_if(
                auto.model_of(from)
                    .is_none_or(|model| !model.is_quantized())
                    && !from.has(Knob::Quantization),
                Knob::Quantization,
                from.engine().fp8_weights(auto.version.as_deref()),
            )
        },
        evidence: |seen, _, _| Some(seen.full_kv().unwrap_or_else(|| seen.slow_steps())),
    },
    Move {
        flag: Knob::KvType,
        kind: Kind::Predicted,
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
            && from.engine().supports(it.flag, auto.version.as_deref())
            && it.needs.is_none_or(|needed| auto.allow.contains(&needed))
            && !(it.values)(auto, from).is_empty()
    })
}

/// Each combination of the allowed changes of the answers.
pub(super) fn lossy_sets(auto: &Auto, from: &Candidate) -> Vec<Vec<Change>> {
    let mut sets = vec![Vec::new()];
    for flag in [Knob::Model, Knob::Quantization, Knob::KvType] {
        for set in sets.clone() {
            let changed = with(from, &set);
            let values = open_moves(auto, &changed)
                .filter(|it| it.flag == flag)
                .flat_map(|it| (it.values)(auto, &changed));
            sets.extend(values.map(|changes| [set.clone(), changes].concat()));
        }
    }
    sets.split_off(1)
}

/// Every other layout, with every split of it.
pub(super) fn all_layouts(auto: &Auto, from: &Candidate) -> Vec<Vec<Change>> {
    open_moves(auto, from)
        .filter(|it| it.kind == Kind::Layout)
        .flat_map(|it| (it.values)(auto, from))
        .collect()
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
    let limits = limits
        .into_iter()
        .filter(|(flag, _)| !auto.fixes(flag) && first.engine().supports(*flag, None));
    limits.chain(others.map(|it| (it.flag, it.when))).collect()
}
