//! Which candidates the user's own evaluation rules out.

use serde::{Deserialize, Serialize};

use crate::domain::{Candidate, CandidateState, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quality {
    pub words: Vec<String>,
    /// As a share of the baseline's score.
    pub max_drop: f64,
    pub timeout_s: f64,
}

impl Quality {
    /// The lowest score that may win. Absent while the baseline has none.
    pub fn least_score(&self, candidates: &[Candidate], states: &[CandidateState]) -> Option<f64> {
        let baseline = candidates.iter().position(|candidate| candidate.baseline)?;
        let score = states[baseline].scored??;
        // A drop of exactly the limit must not fail on rounding.
        Some(score - (self.max_drop + 1e-9) * score.abs())
    }

    /// A candidate's own score, or else that of one which gives the same answers, with whose it is.
    pub fn score_for(
        candidates: &[Candidate],
        states: &[CandidateState],
        candidate: &Candidate,
    ) -> Option<(usize, Option<f64>)> {
        let scored = states
            .iter()
            .enumerate()
            .filter_map(|(index, state)| Some((index, state.scored?)));
        // A command that failed says nothing about the others.
        let telling = scored.filter(|(index, score)| {
            let other = &candidates[*index];
            other.id == candidate.id || (score.is_some() && other.answers() == candidate.answers())
        });
        telling.max_by_key(|(index, _)| candidates[*index].id == candidate.id)
    }

    /// Why this candidate cannot win, as far as is known by now.
    pub fn objection(
        &self,
        candidates: &[Candidate],
        states: &[CandidateState],
        candidate: &Candidate,
    ) -> Option<String> {
        let baseline = candidates.iter().position(|candidate| candidate.baseline)?;
        if !candidate.is_lossy() {
            return None;
        }
        let Some(least) = self.least_score(candidates, states) else {
            let state = &states[baseline];
            let gets_none = state.scored.is_some()
                || state.failure.is_some()
                || candidates[baseline].invalid.is_some();
            return gets_none
                .then(|| "the baseline has no quality score to compare it with".to_owned());
        };
        let (scored, Some(score)) = Quality::score_for(candidates, states, candidate)? else {
            return Some("quality.command gave no score for it".to_owned());
        };
        let whose = match &candidates[scored].id {
            id if *id == candidate.id => "it".to_owned(),
            id => format!("{id}, which gives the same answers,"),
        };
        let usual = states[baseline].scored??;
        (score < least).then(|| {
            format!(
                "{whose} scored {score}, more than {}% below the baseline's {usual}",
                text::figure(100.0 * self.max_drop)
            )
        })
    }
}
