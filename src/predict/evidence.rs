//! The performance model of the most similar measured candidate is scaled by the roofline, and only the ratio of two
//! forecasts is used, which cancels much of the error of both.

use serde_json::Value;

use super::capacity::capacity;
use super::predictor::Predictor;
use super::transfer::{UNMODELLED, drafted, roofline, transferred};
use super::unmeasured::Prediction;
use crate::domain::{Batch, Candidate, CandidateState, Fit, ancestors, digest, largest_graph};
use crate::engine::Knob;
use crate::model::{Constants, Speed, acceptance_length};
use crate::performance::{Precision, kept_over_ranks, slowed};
use crate::rate::Demand;

/// All that is known under one workload.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub predictor: &'a Predictor,
    pub candidates: &'a [Candidate],
    pub states: &'a [CandidateState],
    pub workload: usize,
}

/// Larger graphs do nothing for a budget that the usual ones cover.
pub fn in_effect(candidate: &Candidate, flag: Knob) -> Value {
    let own = candidate.variant();
    let usual = own.seqs.map(|seqs| largest_graph(seqs, 0, None));
    if [Knob::LargestGraph, Knob::PrefillGraph].contains(&flag)
        && own.tokens.is_some()
        && own.tokens <= usual
    {
        Value::Null
    } else {
        candidate.setting(flag)
    }
}

impl<'a> Evidence<'a> {
    pub fn demand(&self) -> &'a Demand {
        &self.predictor.demands[self.workload]
    }

    /// Per GPU. One that misses the budget at any rate has 0.
    pub fn measured(&self, index: usize) -> Option<f64> {
        let estimate = &self.states[index].finding(self.workload)?.estimate;
        Some(estimate.as_ref().map_or(0.0, |it| it.rate) / f64::from(self.candidates[index].gpus()))
    }

    pub fn all_measured(&self) -> impl Iterator<Item = usize> {
        (0..self.states.len()).filter(|index| self.measured(*index).is_some())
    }

    /// The candidates that gave a flag this value, each with the one before it.
    pub fn steps_to(
        &self,
        flag: &'a str,
        value: &'a Value,
    ) -> impl Iterator<Item = (usize, usize)> + 'a {
        let (candidates, states) = (self.candidates, self.states);
        candidates
            .iter()
            .enumerate()
            .filter_map(move |(index, candidate)| {
                let parent =
                    ancestors(candidates, index).find(|parent| states[*parent].entries > 0)?;
                (candidate.setting(flag) == *value && candidates[parent].setting(flag) != *value)
                    .then_some((parent, index))
            })
    }

    /// The factor that this value gave when it was first measured.
    fn observed_gain(&self, flag: &str, value: &Value) -> Option<f64> {
        let gains = self.steps_to(flag, value).filter_map(|(parent, child)| {
            Some(self.measured(child)? / self.measured(parent).filter(|rate| *rate > 0.0)?)
        });
        gains.into_iter().next()
    }

    /// The measured candidate that says most about `target`, with its fit and its rate.
    fn source(&self, target: &Candidate) -> Option<(usize, &'a Fit, f64)> {
        let sizes = self.predictor.sizes.as_ref();
        let (states, own, its) = (self.states, target.variant(), roofline(sizes, target));
        let apart = |a: Option<u64>, b: u32| {
            a.map_or(0.0, |a| {
                (a as f64 * target.ranks() as f64 / f64::from(b)).ln().abs()
            })
        };
        let best = (0..states.len())
            .filter_map(|index| self.measured(index))
            .fold(0.0, f64::max);
        let sources = states.iter().enumerate().filter_map(|(index, state)| {
            let finding = state
                .finding(self.workload)
                .filter(|_| state.failure.is_none())?;
            let (fit, estimate) = (finding.fit.as_ref()?, finding.estimate.as_ref()?);
            let changes = target.changes_from(&self.candidates[index]);
            let others = changes
                .keys()
                .filter(|flag| !Knob::is_batch_limit(flag))
                .count();
            // The roofline errs by a share of what it changes. Half the GPUs with half the bits change next to nothing.
            let theirs = roofline(sizes, &self.candidates[index]);
            let stretch = |(prefill_tokens, decodes)| {
                let batch = Batch {
                    prefill_tokens,
                    decodes,
                    ..Batch::default()
                };
                (its.step_s(&batch) / theirs.step_s(&batch)).ln().abs()
            };
            let scaling = stretch((0, 16)) + stretch((8192, 0));
            let limits = 0.3 * apart(own.tokens, fit.limits.max_tokens)
                + 0.1 * apart(own.seqs, fit.limits.max_seqs);
            // A fit to one overloaded trial is a poorer guide than a contender's, and so is one that saw only light load.
            let lightness = (best * f64::from(target.gpus()) / estimate.rate)
                .ln()
                .max(0.0);
            let distance =
                others as f64 + 3.0 * scaling + limits + 5.0 * estimate.own_error + 2.0 * lightness;
            Some((distance, (index, fit, estimate.rate)))
        });
        sources
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, source)| source)
    }

    /// Under its speculation, going by the latest candidate that had the same drafter.
    fn tokens_in_step(&self, target: &Candidate) -> f64 {
        let drafter = |it: &Candidate| {
            ["method", "model"].map(|field| it.setting(Knob::Speculation)[field].clone())
        };
        let alike = self
            .candidates
            .iter()
            .zip(self.states)
            .filter(|(other, _)| drafter(other) == drafter(target));
        let mut measured = alike.filter_map(|(other, state)| {
            Some((
                other,
                state
                    .trials_of(self.workload)
                    .last()?
                    .counts
                    .acceptance_length?,
            ))
        });
        acceptance_length(target, measured.next_back())
    }

    /// Per GPU, by the roofline alone, if its steps are this many times as fast as that says.
    pub fn predict_unmeasured(&self, target: &Candidate, factor: f64) -> Option<f64> {
        let sizes = self
            .predictor
            .sizes
            .as_ref()
            .filter(|it| it.device.has_known_speed())?;
        let speed = Speed {
            model: sizes.models.get(&target.model)?,
            device: &sizes.device,
            candidate: target,
            constants: Constants::of(target.engine),
        };
        let given = digest(format!("{} {factor}", target.identity(|_| false)).as_bytes());
        let rate = self
            .predictor
            .remembered(([self.workload, usize::MAX, 0], given), || {
                Prediction::of(speed, &self.demand().traffic)
                    .map_or(0.0, |it| it.capacity_if(self.demand(), -factor.ln(), None))
            });
        Some(rate / f64::from(target.gpus()))
    }

    /// Per GPU. Absent until some candidate has a rate and a performance model.
    pub fn predict(&self, target: &Candidate) -> Option<f64> {
        self.predict_faster(target, 1.0)
    }

    /// The same, if its steps are this many times as fast as the roofline says.
    pub fn predict_faster(&self, target: &Candidate, factor: f64) -> Option<f64> {
        let (index, fit, measured) = self.source(target)?;
        let source = &self.candidates[index];
        let forecast = |candidate: &Candidate, factor: f64| {
            let (limits, timed) =
                transferred(self.predictor.sizes.as_ref(), fit, source, candidate);
            let each_step = (candidate.setting(Knob::Speculation)
                != source.setting(Knob::Speculation))
            .then(|| self.tokens_in_step(candidate));
            let given = digest(format!("{limits:?} {timed:?} {factor} {each_step:?}").as_bytes());
            self.predictor.remembered(
                ([self.workload, index, self.states[index].entries], given),
                || {
                    let demand = self.demand().beginning(Precision::Rough as usize);
                    let mut own = Fit {
                        limits,
                        timed,
                        cost: slowed(fit, -factor.ln()).cost,
                        ..fit.clone()
                    };
                    if let Some(tokens) = each_step {
                        own.background.answers = drafted(&fit.background.answers, tokens);
                    }
                    if limits.ranks > 1 || fit.limits.ranks > 1 {
                        let [was, now] =
                            [fit.limits, limits].map(|it| kept_over_ranks(&demand.traffic, it));
                        own.ratios.cache_hits = (fit.ratios.cache_hits * now / was).min(1.0);
                    }
                    capacity(&demand, &own, Precision::Rough, (measured, 0.0))
                },
            )
        };
        let (there, here) = (forecast(source, 1.0), forecast(target, factor));
        let gain = |knob: Knob| {
            let [to, from] = [target, source].map(|candidate| in_effect(candidate, knob));
            let gave = |value| {
                self.observed_gain(knob.key(), value)
                    .unwrap_or(1.0)
                    .max(0.01)
            };
            if to == from {
                1.0
            } else {
                gave(&to) / gave(&from)
            }
        };
        let gains: f64 = UNMODELLED.into_iter().map(gain).product();
        (there > 0.0).then(|| gains * measured * here / there / f64::from(target.gpus()))
    }
}
