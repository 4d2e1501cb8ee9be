//! Which candidates the user's own evaluation rules out.

use serde::{Deserialize, Serialize};

use crate::domain::{Candidate, CandidateState, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quality {
    pub words: Vec<String>,
    /// As a share of the baseline's score.
    pub max_drop: f64,
    pub timeout_s: f64,
    /// Where only another of the run's servers is looked at, the score of today's.
    #[serde(skip)]
    pub todays: Option<Reference>,
}

/// The baseline's score.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reference {
    Awaited,
    Missing,
    Score(f64),
}

impl Quality {
    pub fn reference(&self, candidates: &[Candidate], states: &[CandidateState]) -> Reference {
        let own = || {
            let (baseline, state) = candidates.iter().zip(states).find(|(it, _)| it.baseline)?;
            let gets_none = state.failure.is_some() || baseline.invalid.is_some();
            let score = state.scored.or(gets_none.then_some(None))?;
            Some(score.map_or(Reference::Missing, Reference::Score))
        };
        self.todays.or_else(own).unwrap_or(Reference::Awaited)
    }

    /// The lowest score that may win. Absent while the baseline has none.
    pub fn least_score(&self, candidates: &[Candidate], states: &[CandidateState]) -> Option<f64> {
        let Reference::Score(score) = self.reference(candidates, states) else {
            return None;
        };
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
            let is_alike =
                other.server == candidate.server && other.answers() == candidate.answers();
            other.id == candidate.id || (score.is_some() && is_alike)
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
        let usual = match self.reference(candidates, states) {
            _ if !candidate.needs_score() => return None,
            Reference::Awaited => return None,
            Reference::Missing => {
                return Some("the baseline has no quality score to compare it with".to_owned());
            }
            Reference::Score(score) => score,
        };
        let (scored, Some(score)) = Quality::score_for(candidates, states, candidate)? else {
            return Some("quality.command gave no score for it".to_owned());
        };
        let whose = match &candidates[scored].id {
            id if *id == candidate.id => "it".to_owned(),
            id => format!("{id}, which gives the same answers,"),
        };
        (score < self.least_score(candidates, states)?).then(|| {
            format!(
                "{whose} scored {score}, more than {}% below the baseline's {usual}",
                text::figure(100.0 * self.max_drop)
            )
        })
    }
}
