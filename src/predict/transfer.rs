//! Carries a measured candidate's fit over to other flags, by the roofline and the arithmetic of memory.

use crate::domain::{Candidate, EngineLimits, Fit, StepCost};
use crate::engine::Knob;
use crate::model::{Architecture, Device, Memory, Sizes, Speed, TYPICAL};

/// Where our figure for a cache is near zero, a ratio of two says little.
const MOST_KV_RATIO: f64 = 16.0;

/// Typical ones stand in for a model or a GPU that is not known.
fn hardware<'a>(sizes: Option<&'a Sizes>, candidate: &Candidate) -> (&'a Architecture, &'a Device) {
    let model = sizes.and_then(|sizes| sizes.models.get(&candidate.model));
    (
        model.unwrap_or(&TYPICAL.0),
        sizes.map_or(&TYPICAL.1, |sizes| &sizes.device),
    )
}

pub fn speed(sizes: Option<&Sizes>, candidate: &Candidate) -> Speed {
    let (model, device) = hardware(sizes, candidate);
    Speed::of(model, device, candidate)
}

fn scaled(cost: &StepCost, from: &Speed, to: &Speed) -> StepCost {
    let ratio = |part: fn(&Speed) -> f64| {
        if part(from) > 0.0 {
            part(to) / part(from)
        } else {
            1.0
        }
    };
    StepCost {
        decode_step: cost.decode_step * ratio(|speed| speed.step_s),
        per_decode_log: cost.per_decode_log * ratio(|speed| speed.step_s + speed.experts_s),
        prefill_step: cost.prefill_step * ratio(|speed| speed.step_s + speed.experts_s),
        per_prefill_token: cost.per_prefill_token * ratio(|speed| speed.per_token_s),
        per_decode: cost.per_decode * ratio(|speed| speed.per_token_s + speed.per_sample_s),
        per_context_token: cost.per_context_token * ratio(|speed| speed.per_context_token_s),
        per_attention_pair: cost.per_attention_pair * ratio(|speed| speed.per_attention_pair_s),
        ..*cost
    }
}

/// The limits and the step time of `fit`, which is that of `source`, as they would be with the flags of `target`.
pub fn transferred(
    sizes: Option<&Sizes>,
    fit: &Fit,
    source: &Candidate,
    target: &Candidate,
) -> (EngineLimits, StepCost) {
    let kv_tokens = |candidate| {
        let (model, device) = hardware(sizes, candidate);
        Some(Memory::of(model, device, candidate).ok()?.kv_tokens as f64)
    };
    // Before 0.35 the share that is left to vLLM is 0.9, and only then is it ever raised.
    let as_started =
        source.with_memory((target.has(Knob::Memory) && !source.has(Knob::Memory)).then_some(0.9));
    let kv_ratio = kv_tokens(target)
        .zip(kv_tokens(&as_started))
        .map_or(1.0, |(to, from)| {
            ((to + 1.0) / (from + 1.0)).min(MOST_KV_RATIO)
        });
    let own = target.variant();
    let graph = |candidate: &Candidate| candidate.number(Knob::LargestGraph);
    let limits = EngineLimits {
        max_seqs: target.over_ranks(own.seqs).unwrap_or(fit.limits.max_seqs),
        max_tokens: target
            .over_ranks(own.tokens)
            .unwrap_or(fit.limits.max_tokens),
        kv_tokens: fit
            .limits
            .kv_tokens
            .map(|tokens| (tokens as f64 * kv_ratio) as u64),
        unusual_graph: if graph(source) == graph(target) {
            fit.limits.unusual_graph
        } else {
            target.over_ranks(graph(target))
        },
        ..fit.limits
    };
    (
        limits,
        scaled(&fit.cost, &speed(sizes, source), &speed(sizes, target)),
    )
}
