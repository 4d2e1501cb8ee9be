//! Recognises a failure that other candidates would repeat.

use serde_json::Value;

use crate::domain::{Candidate, CandidateState, Cause, Fault, FaultKind, text};
use crate::engine::Knob;

/// Whether `other` has what made `failed` fail.
pub fn shares_cause(failed: &Candidate, fault: &Fault, other: &Candidate) -> bool {
    let is_set = |flag: &&String| failed.flags.contains_key(*flag);
    match &fault.cause {
        Cause::Program | Cause::Model => {
            // Text or JSON may name another repository, such as a draft model, or change the config.
            let matters = |(name, value): &(&String, &Value)| {
                *name == Knob::MaxLen.key() || !(value.is_number() || value.is_boolean())
            };
            let mut telling = failed.flags.iter().chain(&other.flags).filter(matters);
            other.model == failed.model
                && other.env == failed.env
                && telling.all(|(name, _)| other.flags.get(name) == failed.flags.get(name))
        }
        Cause::Weights => other.has_same_weights(failed),
        Cause::UnknownFlags(named) => named.iter().any(|flag| other.flags.contains_key(flag)),
        Cause::FlagValues(named) => {
            named.iter().any(|flag| is_set(&flag))
                && named
                    .iter()
                    .filter(is_set)
                    .all(|flag| other.flags.get(flag) == failed.flags.get(flag))
        }
        _ => false,
    }
}

/// Whether each swept value of `other` has failed, or lies between two that have. A cause that we do not know may well
/// be a floor or a ceiling on one of them.
fn is_bracketed(failed: &[&Candidate], other: &Candidate) -> bool {
    let keys = failed
        .iter()
        .chain([&other])
        .flat_map(|candidate| candidate.swept.keys());
    keys.into_iter().all(|key| {
        let (value, tried) = (other.swept_value(key), || {
            failed.iter().map(|it| it.swept_value(key))
        });
        let steps = || tried().filter_map(|tried| Some(tried.as_f64()? - value.as_f64()?));
        tried().any(|tried| tried == value)
            || (steps().any(|step| step < 0.0) && steps().any(|step| step > 0.0))
    })
}

/// The cause, if the candidates in `waiting` are bound to fail as others have, and nothing has worked so far.
pub fn common_failure(
    candidates: &[Candidate],
    states: &[CandidateState],
    waiting: &[usize],
) -> Option<String> {
    let has_worked = |state: &CandidateState| state.trials.iter().any(|trial| trial.completed > 0);
    if waiting.is_empty() || states.iter().any(has_worked) {
        return None;
    }
    let failures = candidates
        .iter()
        .zip(states)
        .filter_map(|(candidate, state)| Some((candidate, state.failure.as_ref()?)));
    let failures: Vec<(&Candidate, &Fault)> = failures
        .filter(|(_, fault)| {
            matches!(fault.kind, FaultKind::SetUp | FaultKind::Crash)
                || fault.cause == Cause::Weights
        })
        .collect();
    let &(failed, fault) = failures.last()?;
    let equal = failures
        .iter()
        .filter(|(_, other)| text::gist(&other.message) == text::gist(&fault.message));
    let equal: Vec<&Candidate> = equal.map(|(candidate, _)| *candidate).collect();
    let would_fail = |index: &usize| {
        shares_cause(failed, fault, &candidates[*index])
            || is_bracketed(&equal, &candidates[*index])
    };
    waiting
        .iter()
        .all(would_fail)
        .then(|| fault.message.clone())
}
