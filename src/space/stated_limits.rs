//! Limits that vLLM has stated in refusing a start. No later start goes beyond them.

use crate::domain::{Candidate, CandidateState, Cause, Fault};
use crate::engine::Knob;

/// A lower cap frees the sampler's buffers, which can make room for this many times the state slots that were stated.
const MORE_SLOTS: f64 = 1.2;

#[derive(Clone, Default)]
pub struct StatedLimits<'a>(Vec<(&'a Candidate, &'a Fault)>);

impl<'a> StatedLimits<'a> {
    pub fn of(candidates: &'a [Candidate], states: &'a [CandidateState]) -> StatedLimits<'a> {
        let each = candidates.iter().zip(states);
        StatedLimits(
            each.filter_map(|(candidate, state)| Some((candidate, state.stated_limit.as_ref()?)))
                .collect(),
        )
    }

    /// The refusal that a start of this candidate would only repeat.
    pub fn refusal(&self, candidate: &Candidate) -> Option<Fault> {
        let own = candidate.variant();
        let (refused, fault) = self.0.iter().find(|(refused, fault)| match fault.cause {
            Cause::MostSequences(most) => {
                let is_beyond = own.seqs.map_or(refused.variant().seqs.is_none(), |seqs| {
                    seqs as f64 > MORE_SLOTS * most as f64
                });
                is_beyond && refused.same_apart_from_limits(candidate)
            }
            Cause::LeastTokens(least) => {
                own.tokens.is_some_and(|tokens| tokens < least)
                    && refused.takes_same_media(candidate)
            }
            _ => false,
        })?;
        Some(Fault {
            message: format!(
                "{} would refuse it, as it did {}: {fault}",
                refused.engine, refused.id
            ),
            ..(*fault).clone()
        })
    }
}

/// The flag and the value with which a refused candidate would start.
pub fn cure(fault: &Fault) -> Option<(Knob, u64)> {
    match fault.cause {
        // The number of slots varies a little from start to start.
        Cause::MostSequences(most) => Some((Knob::MaxSeqs, (most * 19 / 20).max(1))),
        Cause::LeastTokens(least) => Some((Knob::MaxTokens, least.next_multiple_of(128))),
        _ => None,
    }
}
