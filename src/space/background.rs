//! What candidates can learn from each other about the host and the model.

use crate::domain::{Background, Candidate, CandidateState};

/// A hundred beyond a p99. More would only make jobs larger.
const POOLED_ANSWERS: usize = 10_000;

/// What all the other candidates' trials have shown of the host, and its siblings' of the model.
pub fn background(
    candidates: &[Candidate],
    states: &[CandidateState],
    index: usize,
    workload: usize,
) -> Background {
    let mut pooled = Background::default();
    for (other, state) in states
        .iter()
        .enumerate()
        .filter(|(other, _)| *other != index)
    {
        if let Some(fit) = state
            .finding(workload)
            .and_then(|finding| finding.fit.as_ref())
        {
            let known = pooled.answers.len();
            pooled.merge(&fit.background);
            if known >= POOLED_ANSWERS
                || !candidates[other].same_apart_from_limits(&candidates[index])
            {
                pooled.answers.truncate(known);
            }
        }
    }
    pooled
}
