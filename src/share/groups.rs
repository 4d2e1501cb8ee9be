//! The variants of a launch.

use crate::domain::{Candidate, CandidateState, Launch, Sharing, SharingFailure, Trial};

/// A cap is out of reach while at most this share of it is in use. Assumed: the gauge is read only once a second.
const NEAR_CAP: f64 = 0.8;

pub fn is_unsupported(states: &[CandidateState], sharing: Sharing) -> bool {
    let mut sharing_failures = states.iter().flat_map(|state| &state.sharing_failures);
    sharing_failures.any(|(launch, setback)| {
        launch.sharing == sharing && *setback == SharingFailure::Unsupported
    })
}

/// The launch on which to screen `lead`, and all the candidates that it can stand in for, measured or not. It is the
/// same on `resume`, so that trials stay valid. `None` if `lead` needs a start of its own.
pub fn group(
    candidates: &[Candidate],
    states: &[CandidateState],
    lead: usize,
    sharing: Sharing,
    may_screen: impl Fn(usize) -> bool,
) -> Option<(Launch, Vec<usize>)> {
    let mut members: Vec<usize> = (0..candidates.len())
        .filter(|index| {
            candidates[*index].invalid.is_none()
                && candidates[*index].is_variant_of(&candidates[lead])
        })
        .collect();
    let sharing_failures: Vec<(Launch, SharingFailure)> = members
        .iter()
        .flat_map(|index| states[*index].sharing_failures.clone())
        .collect();
    if is_unsupported(states, sharing)
        || sharing_failures
            .iter()
            .any(|(_, setback)| *setback == SharingFailure::Broken)
    {
        return None;
    }
    members.retain(|index| may_screen(*index));
    while members.contains(&lead) {
        let variants = || members.iter().map(|index| candidates[*index].variant());
        let launch = Launch {
            seqs: variants().map(|variant| variant.seqs).max()?,
            tokens: variants().map(|variant| variant.tokens).max()?,
            sharing,
        };
        // Each try costs the lead a start, so it does not go down one size at a time.
        let is_too_near = states[lead]
            .sharing_failures
            .iter()
            .any(|(tried, setback)| {
                let least = candidates[lead]
                    .variant()
                    .tokens
                    .max(tried.tokens.map(|tokens| tokens / 4));
                *setback == SharingFailure::Oversized && launch.tokens > least
            });
        let is_oversized = is_too_near
            || sharing_failures.iter().any(|(tried, setback)| {
                *setback == SharingFailure::Oversized
                    && launch.seqs >= tried.seqs
                    && launch.tokens >= tried.tokens
            });
        if !is_oversized {
            return Some((launch, members));
        }
        // The token budget takes the most memory, so the largest is split off first.
        if variants().any(|variant| variant.tokens < launch.tokens) {
            members.retain(|index| candidates[*index].variant().tokens < launch.tokens);
        } else {
            members.retain(|index| candidates[*index].variant().seqs < launch.seqs);
        }
    }
    None
}

/// A measured candidate that differs from this one only in a larger cap, and in no trial came near this one's.
pub fn same_server(
    candidates: &[Candidate],
    states: &[CandidateState],
    index: usize,
) -> Option<usize> {
    let (candidate, own) = (&candidates[index], candidates[index].variant());
    let near = NEAR_CAP * own.seqs?.saturating_mul(candidate.ranks()) as f64;
    let stayed_clear = |trial: &Trial| match trial.plan.load.in_flight() {
        Some(users) => f64::from(users) <= near,
        None => trial.counts.peak_running.is_some_and(|peak| peak <= near),
    };
    let mut tried =
        (0..states.len()).filter(|other| states[*other].superseded < states[*other].trials.len());
    tried.find(|other| {
        let (state, variant) = (&states[*other], candidates[*other].variant());
        // A finalist's longer trials do not reopen what its screening settled.
        let is_finalist =
            state.workloads.values().any(|it| it.screening.is_some()) && state.launch.is_none();
        let (earlier, latest) = state.trials.split_at(state.superseded);
        let trials = if is_finalist && !earlier.is_empty() {
            earlier
        } else {
            latest
        };
        let is_measured = |trial: &Trial| {
            state
                .finding(trial.plan.workload)
                .is_some_and(|finding| !finding.cut_short)
        };
        state.failure.is_none()
            && variant.seqs > own.seqs
            && variant.tokens == own.tokens
            && candidates[*other].same_apart_from_limits(candidate)
            && trials
                .iter()
                .all(|trial| is_measured(trial) && stayed_clear(trial))
    })
}
