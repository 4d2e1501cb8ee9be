//! The predictor's evidence as `auto` uses it: what has been tried, what would lead, and what a new move may give.

use std::ops::Deref;

use super::moves::{Kind, MOVES, Move};
use crate::conclude::{Requirement, share_to_lead};
use crate::domain::{Candidate, CandidateState};
use crate::engine::Knob;
use crate::predict::{Evidence, UNMODELLED, in_effect};
use crate::space::Auto;

#[derive(Clone, Copy)]
pub struct Surrogate<'a> {
    pub auto: &'a Auto,
    pub evidence: Evidence<'a>,
    pub requirement: Option<Requirement>,
}

impl<'a> Deref for Surrogate<'a> {
    type Target = Evidence<'a>;

    fn deref(&self) -> &Evidence<'a> {
        &self.evidence
    }
}

impl Surrogate<'_> {
    /// Its place, if it has been added.
    pub fn find(&self, candidate: &Candidate) -> Option<usize> {
        self.candidates
            .iter()
            .position(|other| other.is_same(candidate))
    }

    pub fn is_tried(&self, candidate: &Candidate) -> bool {
        self.find(candidate)
            .is_some_and(|index| self.states[index].entries > 0)
    }

    /// Whether these limits have been tried on as many GPUs, whatever the other flags were.
    pub fn has_tried_limits_of(&self, candidate: &Candidate) -> bool {
        let is_alike = |other: &Candidate| {
            other.gpus() == candidate.gpus()
                && Knob::LIMITS
                    .iter()
                    .all(|flag| other.setting(flag) == candidate.setting(flag))
        };
        self.candidates
            .iter()
            .zip(self.states)
            .any(|(other, state)| state.entries > 0 && is_alike(other))
    }

    /// The rate per GPU that would put this candidate first.
    pub fn rate_to_lead(&self, candidate: &Candidate) -> f64 {
        let needed = |(other, state): (&Candidate, &CandidateState)| {
            Some(
                share_to_lead(candidate, other) * state.ranked(self.workload)?.rate
                    / f64::from(other.gpus()),
            )
        };
        let usual = self
            .candidates
            .iter()
            .zip(self.states)
            .filter_map(needed)
            .fold(0.0, f64::max);
        self.rate_for_fewer_gpus(candidate).min(usual)
    }

    /// The rate per GPU with which it would need fewer GPUs for the target than any other. Infinite if there is none.
    pub fn rate_for_fewer_gpus(&self, candidate: &Candidate) -> f64 {
        let enough = self
            .requirement
            .and_then(|it| it.rate_to_lead(candidate, self.candidates, self.states));
        enough.map_or(f64::INFINITY, |rate| rate / f64::from(candidate.gpus()))
    }

    /// What the moves in it that no measured candidate has may give beyond the prediction: the modelled ones in speed,
    /// and the others in rate.
    pub fn optimism(&self, candidate: &Candidate) -> (f64, f64) {
        let is_like = |other: &Candidate, flag: Knob| {
            let same = |flag: Knob| in_effect(other, flag) == in_effect(candidate, flag);
            match flag {
                // Narrower weights move the best layout.
                Knob::TensorParallel => same(flag) && same(Knob::Quantization) && same(Knob::Model),
                // One number of drafts tells what the others would give.
                Knob::Speculation => other.features().speculates == candidate.features().speculates,
                // One size tells what the others would give.
                Knob::DataParallel | Knob::DecodeContextParallel => {
                    other.has(flag) == candidate.has(flag)
                }
                _ => same(flag),
            }
        };
        let is_new = |it: &&Move| {
            !self
                .all_measured()
                .any(|index| is_like(&self.candidates[index], it.flag))
        };
        let (mut layout, mut speed, mut rate) = (1.0f64, 1.0, 1.0);
        for it in MOVES.iter().filter(is_new) {
            match it.kind {
                Kind::Layout => layout = layout.max(it.optimism),
                _ if UNMODELLED.contains(&it.flag) => rate *= it.optimism,
                _ => speed *= it.optimism,
            }
        }
        (layout * speed, rate)
    }

    /// Its rate per GPU if its new moves do as well as may be hoped. Near a tight budget a little speed is a lot of rate.
    pub fn predict_hopefully(&self, target: &Candidate) -> Option<f64> {
        let (speed, rate) = self.optimism(target);
        Some(rate * self.predict_faster(target, speed)?)
    }
}
