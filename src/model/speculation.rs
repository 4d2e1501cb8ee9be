//! How many drafts are accepted, which only real text can tell. Until that is measured, it is assumed.

use crate::domain::Candidate;

/// The chance of the first draft: from the prompt's n-grams, and from a model.
const FIRST: (f64, f64) = (0.35, 0.8);
/// Each later one has this share of the chance of the one before, once that was accepted.
const DECAY: f64 = 0.88;

/// By position, the chance that a draft is accepted if all before it were.
pub fn acceptance(candidate: &Candidate) -> Vec<f64> {
    let first = if candidate.features().drafts_from_prompt {
        FIRST.0
    } else {
        FIRST.1
    };
    let count = candidate.drafts().unwrap_or(0).min(1 << 10) as usize;
    std::iter::successors(Some(first), |chance| Some(DECAY * chance))
        .take(count)
        .collect()
}

fn length(chances: &[f64], factor: f64) -> f64 {
    chances.iter().rev().fold(1.0, |later, chance| {
        1.0 + (factor * chance).min(1.0) * later
    })
}

/// The mean tokens that a decoding sequence gains in a step. `measured` is that of another candidate with the same drafter.
pub fn acceptance_length(candidate: &Candidate, measured: Option<(&Candidate, f64)>) -> f64 {
    let factor = measured.map_or(1.0, |(other, seen)| {
        let (chances, factors) = (
            acceptance(other),
            (0..400).map(|step| f64::from(step) / 100.0),
        );
        factors
            .take_while(|factor| length(&chances, *factor) <= seen)
            .last()
            .unwrap_or(0.0)
    });
    length(&acceptance(candidate), factor)
}
