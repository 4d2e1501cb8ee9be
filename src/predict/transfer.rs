//! Carries a measured candidate's fit over to other flags, by the roofline and the arithmetic of memory.

use crate::domain::{Answer, Candidate, EngineLimits, Fit, Roofline, Scheduling, Timed};
use crate::engine::Knob;
use crate::model::{Architecture, Constants, Device, Memory, Sizes, Speed, TYPICAL};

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

pub fn roofline(sizes: Option<&Sizes>, candidate: &Candidate) -> Roofline {
    let (model, device) = hardware(sizes, candidate);
    Speed {
        model,
        device,
        candidate,
        constants: Constants::of(candidate.engine),
    }
    .roofline()
}

/// Neither the performance model nor the roofline can tell what these give, so a value counts for what it gave when it was measured.
pub const UNMODELLED: [Knob; 6] = [
    Knob::Eager,
    Knob::PrefixCaching,
    Knob::ChunkedPrefill,
    Knob::AsyncScheduling,
    Knob::ApiServers,
    Knob::StreamInterval,
];

/// The same answers, with so many tokens in a step. Where none are given, all are as long as was asked.
pub fn drafted(answers: &[Answer], each_step: f64) -> Vec<Answer> {
    let whole = (answers.is_empty() && each_step > 1.0).then_some(Answer(1000, 1000, 1000));
    let stepped =
        |Answer(asked, came, _)| Answer(asked, came, (f64::from(came) / each_step).ceil() as u32);
    answers.iter().copied().chain(whole).map(stepped).collect()
}

fn timed(sizes: Option<&Sizes>, source: &Candidate, target: &Candidate) -> Timed {
    // The fit has its own term for what the limits do to the graphs.
    let mut modelled = target.clone();
    for knob in UNMODELLED.into_iter().chain(Knob::LIMITS) {
        modelled.set(knob, source.setting(knob));
    }
    match [source, &modelled].map(|candidate| roofline(sizes, candidate)) {
        [from, to] if from == to => Timed::ByTrials,
        both => Timed::ByAnother(Box::new(both)),
    }
}

/// The limits and the step time of `fit`, which is that of `source`, as they would be with the flags of `target`.
pub fn transferred(
    sizes: Option<&Sizes>,
    fit: &Fit,
    source: &Candidate,
    target: &Candidate,
) -> (EngineLimits, Timed) {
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
    let limits = EngineLimits {
        max_seqs: target.over_ranks(own.seqs).unwrap_or(fit.limits.max_seqs),
        max_tokens: target
            .over_ranks(own.tokens)
            .unwrap_or(fit.limits.max_tokens),
        kv_tokens: fit
            .limits
            .kv_tokens
            .map(|tokens| (tokens as f64 * kv_ratio) as u64),
        // What other graphs give is left to the roofline.
        unusual_graph: source
            .asked_graph()
            .and_then(|tokens| tokens.try_into().ok())
            .or(fit.limits.unusual_graph),
        offloaded_tokens: hardware(sizes, target).0.offloaded_tokens(target),
        ranks: target.ranks() as u32,
        long_prefill: target.long_prefill(),
        scheduling: Scheduling {
            prefills_alone: target.scheduling().prefills_alone,
            ..fit.limits.scheduling
        },
        drafts: if target.drafts() == source.drafts() {
            fit.limits.drafts
        } else {
            target.drafts().unwrap_or(0)
        },
        ..fit.limits
    };
    (limits, timed(sizes, source, target))
}
