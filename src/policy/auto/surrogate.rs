//! What a candidate that has not been measured should carry.
//!
//! The performance model of the most similar measured candidate is scaled by the roofline, and only the ratio of two forecasts is
//! used, which cancels much of the error of both.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use serde_json::Value;

use super::moves::{MOVES, Move};
use crate::conclude::share_to_lead;
use crate::domain::{Candidate, CandidateState, EngineLimits, Fit, StepCost};
use crate::model::{Architecture, Device, Memory, Speed};
use crate::performance::{Forecast, Precision, slowed};
use crate::rate::Demand;
use crate::space::Auto;
use crate::space::ancestors;
use crate::vllm::{flags, largest_graph};

/// The performance model's capacities: by workload, the source and the length of its journal, the candidate's id, and the bits of its speed.
pub type Forecasts = Mutex<HashMap<(usize, usize, usize, String, u64), f64>>;

/// Where our figure for a cache is near zero, a ratio of two says little.
const MOST_KV_RATIO: f64 = 16.0;

/// All that is known under one workload.
#[derive(Clone, Copy)]
pub struct Surrogate<'a> {
    pub auto: &'a Auto,
    pub candidates: &'a [Candidate],
    pub states: &'a [CandidateState],
    pub demand: &'a Demand,
    pub workload: usize,
    pub forecasts: &'a Forecasts,
}

fn scaled(cost: &StepCost, from: &Speed, to: &Speed) -> StepCost {
    let ratio = |part: fn(&Speed) -> f64| {
        if part(from) > 0.0 {
            part(to) / part(from)
        } else {
            1.0
        }
    };
    StepCost {
        decode_step: cost.decode_step * ratio(|speed| speed.step_s),
        per_decode_log: cost.per_decode_log * ratio(|speed| speed.step_s + speed.experts_s),
        prefill_step: cost.prefill_step * ratio(|speed| speed.step_s + speed.experts_s),
        per_prefill_token: cost.per_prefill_token * ratio(|speed| speed.per_token_s),
        per_decode: cost.per_decode * ratio(|speed| speed.per_token_s + speed.per_sample_s),
        per_context_token: cost.per_context_token * ratio(|speed| speed.per_context_token_s),
        per_attention_pair: cost.per_attention_pair * ratio(|speed| speed.per_attention_pair_s),
        ..*cost
    }
}

/// Larger graphs do nothing for a budget that the usual ones cover.
fn in_effect(candidate: &Candidate, flag: &str) -> Value {
    let own = candidate.variant();
    let usual = own.seqs.map(|seqs| largest_graph(seqs, 0, None));
    if flag == flags::LARGEST_GRAPH && own.tokens.is_some() && own.tokens <= usual {
        Value::Null
    } else {
        candidate.setting(flag)
    }
}

impl<'a> Surrogate<'a> {
    /// Its place, if it has been added.
    pub fn find(&self, candidate: &Candidate) -> Option<usize> {
        self.candidates
            .iter()
            .position(|other| other.changes_from(candidate).is_empty())
    }

    pub fn is_tried(&self, candidate: &Candidate) -> bool {
        self.find(candidate)
            .is_some_and(|index| self.states[index].entries > 0)
    }

    /// Whether these limits have been tried on as many GPUs, whatever the other flags were.
    pub fn has_tried_limits_of(&self, candidate: &Candidate) -> bool {
        let is_alike = |other: &Candidate| {
            other.gpus() == candidate.gpus()
                && flags::LIMITS
                    .iter()
                    .all(|flag| other.setting(flag) == candidate.setting(flag))
        };
        self.candidates
            .iter()
            .zip(self.states)
            .any(|(other, state)| state.entries > 0 && is_alike(other))
    }

    /// Per GPU. One that misses the budget at any rate has 0.
    pub fn measured(&self, index: usize) -> Option<f64> {
        let estimate = &self.states[index].finding(self.workload)?.estimate;
        Some(estimate.as_ref().map_or(0.0, |it| it.rate) / f64::from(self.candidates[index].gpus()))
    }

    pub fn all_measured(&self) -> impl Iterator<Item = usize> {
        (0..self.states.len()).filter(|index| self.measured(*index).is_some())
    }

    /// The rate per GPU that would put this candidate first.
    pub fn rate_to_lead(&self, candidate: &Candidate) -> f64 {
        let needed = |(other, state): (&Candidate, &CandidateState)| {
            Some(
                share_to_lead(candidate, other) * state.ranked(self.workload)?.rate
                    / f64::from(other.gpus()),
            )
        };
        self.candidates
            .iter()
            .zip(self.states)
            .filter_map(needed)
            .fold(0.0, f64::max)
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

    /// What the moves in it that no measured candidate has may give beyond the prediction: the modelled ones in speed,
    /// and the others in rate.
    pub fn optimism(&self, candidate: &Candidate) -> (f64, f64) {
        let is_like = |other: &Candidate, flag: &str| {
            // Narrower weights move the best layout.
            let flags = [
                flag,
                if flag == flags::TENSOR_PARALLEL {
                    flags::QUANTIZATION
                } else {
                    flag
                },
            ];
            flags
                .iter()
                .all(|flag| in_effect(other, flag) == in_effect(candidate, flag))
        };
        let is_new = |it: &&Move| {
            !self
                .all_measured()
                .any(|index| is_like(&self.candidates[index], it.flag))
        };
        let of = |is_modelled: bool| {
            MOVES
                .iter()
                .filter(|it| it.is_modelled == is_modelled)
                .filter(is_new)
                .map(|it| it.optimism)
                .product()
        };
        (of(true), of(false))
    }

    /// Typical ones stand in for a model or a GPU that is not known.
    fn hardware(&self) -> (&'a Architecture, &'a Device) {
        static TYPICAL: LazyLock<(Architecture, Device)> =
            LazyLock::new(|| (Architecture::typical(), Device::h100()));
        (
            self.auto.model.as_ref().unwrap_or(&TYPICAL.0),
            self.auto.device.as_ref().unwrap_or(&TYPICAL.1),
        )
    }

    fn speed(&self, candidate: &Candidate) -> Speed {
        let (model, device) = self.hardware();
        Speed::of(model, device, candidate)
    }

    fn source(&self, target: &Candidate) -> Option<(usize, &'a Fit, f64)> {
        let (states, own, speed) = (self.states, target.variant(), self.speed(target));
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
            let is_limit = |flag: &str| flag == flags::MAX_SEQS || flag == flags::MAX_TOKENS;
            let others = changes.keys().filter(|flag| !is_limit(flag)).count();
            // The roofline errs by a share of what it changes. Half the GPUs with half the bits change next to nothing.
            let theirs = self.speed(&self.candidates[index]);
            let stretch = |part: fn(&Speed) -> f64| (part(&speed) / part(&theirs)).ln().abs();
            let scaling = stretch(|it| it.step_s + it.experts_s) + stretch(|it| it.per_token_s);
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

    /// The performance model of `source`, as it would be with the flags of `target`.
    fn transferred(&self, fit: &Fit, source: &Candidate, target: &Candidate) -> Fit {
        let (model, device) = self.hardware();
        let kv_tokens =
            |candidate| Some(Memory::of(model, device, candidate).ok()?.kv_tokens as f64);
        // Before 0.35 the share that is left to vLLM is 0.9, and only then is it ever raised.
        let mut as_started = source.clone();
        if target.flags.contains_key(flags::MEMORY) {
            as_started
                .flags
                .entry(flags::MEMORY.to_owned())
                .or_insert(0.9.into());
        }
        let kv_ratio = kv_tokens(target)
            .zip(kv_tokens(&as_started))
            .map_or(1.0, |(to, from)| {
                ((to + 1.0) / (from + 1.0)).min(MOST_KV_RATIO)
            });
        let own = target.variant();
        let in_all = |limit: Option<u64>| u32::try_from(limit?.checked_mul(target.ranks())?).ok();
        let graph = |candidate: &Candidate| candidate.number(flags::LARGEST_GRAPH);
        let limits = EngineLimits {
            max_seqs: in_all(own.seqs).unwrap_or(fit.limits.max_seqs),
            max_tokens: in_all(own.tokens).unwrap_or(fit.limits.max_tokens),
            kv_tokens: fit
                .limits
                .kv_tokens
                .map(|tokens| (tokens as f64 * kv_ratio) as u64),
            unusual_graph: if graph(source) == graph(target) {
                fit.limits.unusual_graph
            } else {
                in_all(graph(target))
            },
            ..fit.limits
        };
        let cost = scaled(&fit.cost, &self.speed(source), &self.speed(target));
        Fit {
            limits,
            cost,
            ..fit.clone()
        }
    }

    /// Per GPU. Absent until some candidate has a rate and a performance model.
    pub fn predict(&self, target: &Candidate) -> Option<f64> {
        self.forecast(target, 1.0)
    }

    /// The same, if its new moves do as well as may be hoped. Near a tight budget a little speed is a lot of rate.
    pub fn predict_hopefully(&self, target: &Candidate) -> Option<f64> {
        let (speed, rate) = self.optimism(target);
        Some(rate * self.forecast(target, speed)?)
    }

    fn forecast(&self, target: &Candidate, speed: f64) -> Option<f64> {
        let (index, fit, measured) = self.source(target)?;
        let source = &self.candidates[index];
        let capacity = |candidate: &Candidate, speed: f64| {
            let key = (
                self.workload,
                index,
                self.states[index].entries,
                candidate.id.clone(),
                speed.to_bits(),
            );
            *self
                .forecasts
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(key)
                .or_insert_with(|| {
                    let mut fit = self.transferred(fit, source, candidate);
                    fit.cost = slowed(&fit, -speed.ln()).cost;
                    // Without room for its longest request, the performance model would never finish.
                    let longest = self
                        .demand
                        .traffic
                        .shapes
                        .iter()
                        .map(|shape| u64::from(shape.input + shape.output))
                        .max();
                    if fit
                        .limits
                        .kv_tokens
                        .is_some_and(|tokens| Some(tokens) < longest)
                    {
                        return 0.0;
                    }
                    Forecast::new(
                        &self.demand.slo,
                        &self.demand.traffic,
                        &fit,
                        Precision::Rough,
                    )
                    .capacity(&fit, Some(measured))
                })
        };
        let (there, here) = (capacity(source, 1.0), capacity(target, speed));
        let unmodelled = MOVES
            .iter()
            .filter(|it| !it.is_modelled)
            .map(|it| it.flag)
            .chain([flags::LONG_PREFILL]);
        let gain = |flag| {
            let [to, from] = [target, source].map(|candidate| {
                self.observed_gain(flag, &in_effect(candidate, flag))
                    .unwrap_or(1.0)
                    .max(0.01)
            });
            to / from
        };
        let gains: f64 = unmodelled.map(gain).product();
        (there > 0.0).then(|| gains * measured * here / there / f64::from(target.gpus()))
    }
}
