//! Recognises a failure that every remaining candidate would repeat.

use crate::domain::{Candidate, CandidateState, Cause, Fault, FaultKind, text};
use crate::vllm::flags;

/// The cause, if the candidates in `waiting` are bound to fail as others have, and nothing has worked so far.
pub fn common_failure(
    candidates: &[Candidate],
    states: &[CandidateState],
    waiting: &[usize],
) -> Option<String> {
    if waiting.is_empty()
        || states
            .iter()
            .any(|state| state.trials.iter().any(|trial| trial.completed > 0))
    {
        return None;
    }
    let failures = candidates
        .iter()
        .zip(states)
        .filter_map(|(candidate, state)| Some((candidate, state.failure.as_ref()?)));
    let failures: Vec<(&Candidate, &Fault)> = failures
        .filter(|(_, fault)| matches!(fault.kind, FaultKind::SetUp | FaultKind::Crash))
        .collect();
    let &(failed, fault) = failures.last()?;
    let waiting = || waiting.iter().map(|index| &candidates[*index]);

    let is_set = |flag: &&String| failed.flags.contains_key(*flag);
    let shares_culprit = |other: &Candidate| match &fault.cause {
        Cause::Program | Cause::Model => {
            other.model == failed.model
                && other.env == failed.env
                && other.flags.get(flags::MAX_LEN) == failed.flags.get(flags::MAX_LEN)
        }
        Cause::UnknownFlags(named) => named.iter().any(|flag| other.flags.contains_key(flag)),
        Cause::FlagValues(named) => {
            named.iter().any(|flag| is_set(&flag))
                && named
                    .iter()
                    .filter(is_set)
                    .all(|flag| other.flags.get(flag) == failed.flags.get(flag))
        }
        Cause::Unknown | Cause::NotReady => false,
    };

    // Otherwise it takes equal failures of candidates that share no swept value which a waiting one lacks.
    let equal: Vec<&Candidate> = failures
        .iter()
        .filter(|(_, other)| text::gist(&other.message) == text::gist(&fault.message))
        .map(|(it, _)| *it)
        .collect();
    let is_suspect = |key: &String| {
        let value = failed.swept_value(key);
        equal.iter().all(|other| other.swept_value(key) == value)
            && waiting().any(|other| other.swept_value(key) != value)
    };
    let independent = equal.len() >= 2
        && !waiting()
            .chain([failed])
            .flat_map(|candidate| candidate.swept.keys())
            .any(is_suspect);
    (waiting().all(shares_culprit) || independent).then(|| fault.message.clone())
}
