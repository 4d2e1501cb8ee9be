//! Chooses what the next start is spent on.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::combinations::Combinations;
use super::line_search::{LineSearch, WORTHWHILE, is_probe, lifts_cap, limit_optimism};
use super::moves::{Kind, MOVES, open_moves};
use super::mutation::Mutator;
use super::opportunity::{Opportunity, Proposal};
use super::parallelism::Change;
use super::surrogate::Surrogate;
use super::symptoms::Symptoms;
use crate::conclude::Requirement;
use crate::conclude::ranking;
use crate::config::Sweep;
use crate::domain::{
    Candidate, CandidateState, Cause, FaultKind, Metric, ServerInfo, Status, Variant,
};
use crate::engine::Knob;
use crate::model::Device;
use crate::predict::{Evidence, Predictor};
use crate::rate::TIE;
use crate::space::Auto;
use crate::space::Quality;
use crate::space::StatedLimits;
use crate::space::stated_limits::cure;

/// What the coordinator can offer.
#[derive(Clone)]
pub struct Scope {
    /// Beyond those that are kept for finalists.
    pub starts: usize,
    /// The candidates that running jobs began with.
    pub under_way: BTreeSet<usize>,
    pub can_share: bool,
    pub quality: Option<Quality>,
}

#[derive(Clone)]
pub struct Explorer {
    auto: Arc<Auto>,
    sweep: Arc<Sweep>,
    predictor: Arc<Predictor>,
}

/// The leader, or while there is none, the latest candidate that was too slow or too large.
fn base(surrogate: &Surrogate) -> Option<usize> {
    let is_curable = |state: &CandidateState| match &state.failure {
        Some(fault) => {
            fault.cause == Cause::Weights
                || (fault.states_limit() && state.starts > 0)
                || fault.cause == Cause::Unknown
                    && matches!(fault.kind, FaultKind::Refused | FaultKind::OutOfMemory)
        }
        None => state
            .finding(surrogate.workload)
            .is_some_and(|finding| finding.status == Status::OverBudget),
    };
    let leader = ranking(surrogate.candidates, surrogate.states, surrogate.workload)
        .first()
        .copied();
    leader.or_else(|| surrogate.states.iter().rposition(is_curable))
}

/// Whether a candidate failed that made no other changes, or one is being measured that made any of them.
fn is_spoken_for(
    surrogate: &Surrogate,
    scope: &Scope,
    child: &Candidate,
    parent: &Candidate,
) -> bool {
    child.changes_from(parent).iter().any(|(flag, value)| {
        surrogate.steps_to(flag, value).any(|(before, after)| {
            let made = surrogate.candidates[after].changes_from(&surrogate.candidates[before]);
            let has_all = made
                .iter()
                .all(|(flag, value)| child.setting(flag) == *value);
            let is_same_size = flag != Knob::TensorParallel.key()
                || surrogate.candidates[after].answers() == child.answers();
            scope.under_way.contains(&after)
                || (has_all
                    && is_same_size
                    && surrogate.states[after].has_failed()
                    && surrogate.states[after].stated_limit.is_none())
        })
    })
}

impl Explorer {
    pub fn new(auto: &Auto, sweep: Arc<Sweep>, predictor: Arc<Predictor>) -> Explorer {
        Explorer {
            auto: Arc::new(auto.clone()),
            sweep,
            predictor,
        }
    }

    fn surrogate<'a>(
        &'a self,
        candidates: &'a [Candidate],
        states: &'a [CandidateState],
    ) -> impl Iterator<Item = Surrogate<'a>> + Clone {
        (0..self.predictor.demands.len()).map(move |workload| Surrogate {
            auto: &self.auto,
            requirement: Requirement::of(&self.sweep, states, workload),
            evidence: Evidence {
                predictor: &self.predictor,
                candidates,
                states,
                workload,
            },
        })
    }

    /// vLLM's own limits are those that it told for the first candidate that left them to it.
    fn mutator<'a>(
        &'a self,
        candidates: &'a [Candidate],
        states: &'a [CandidateState],
    ) -> Mutator<'a> {
        let usual = self
            .auto
            .device
            .clone()
            .unwrap_or_else(Device::h100)
            .default_limits(&candidates[0]);
        let first = candidates
            .iter()
            .zip(states)
            .find_map(|(candidate, state)| Some((candidate, &state.ready.first()?.0)));
        let told = |flag: Knob, limit: fn(&ServerInfo) -> Option<u32>| {
            let (candidate, info) = first
                .filter(|(candidate, _)| !candidate.has(flag) && candidate.chunks_prefill())?;
            Some(u64::from(limit(info)?) / candidate.ranks())
        };
        let defaults = Variant {
            seqs: told(Knob::MaxSeqs, |info| info.max_seqs).or(Some(usual.0)),
            tokens: told(Knob::MaxTokens, |info| info.max_tokens).or(Some(usual.1)),
            long_prefill: None,
        };
        Mutator {
            auto: &self.auto,
            baseline: &candidates[0],
            defaults,
            stated: StatedLimits::of(candidates, states),
        }
    }

    /// Whether the run began with this candidate.
    pub fn is_first(&self, index: usize) -> bool {
        index < self.auto.first
    }

    /// Those of `open` that may lead, the likeliest first.
    pub fn worth_screening(
        &self,
        candidates: &[Candidate],
        states: &[CandidateState],
        open: Vec<usize>,
    ) -> Vec<usize> {
        let promise = |index: usize| {
            let candidate = &candidates[index];
            let each = self.surrogate(candidates, states).filter_map(|surrogate| {
                if lifts_cap(&surrogate, candidate) {
                    return Some(f64::INFINITY);
                }
                let promise = surrogate.predict(candidate)? * limit_optimism(&surrogate, candidate)
                    / surrogate.rate_to_lead(candidate);
                Some(if is_probe(&surrogate, candidate) {
                    promise.max(WORTHWHILE)
                } else {
                    promise
                })
            });
            each.reduce(f64::max).unwrap_or(f64::INFINITY)
        };
        let mut hopeful: Vec<(usize, f64)> = open
            .into_iter()
            .map(|index| (index, promise(index)))
            .collect();
        // The step before the leader shows what each of its changes gave.
        let leader = ranking(candidates, states, 0)
            .first()
            .and_then(|leader| candidates[*leader].origin.as_ref());
        let is_due = |index: usize| {
            states[index].entries > 0
                || leader.is_some_and(|origin| origin.parent == candidates[index].id)
        };
        hopeful.retain(|(index, promise)| *promise >= WORTHWHILE || is_due(*index));
        hopeful.sort_by(|a, b| b.1.total_cmp(&a.1));
        hopeful.into_iter().map(|(index, _)| index).collect()
    }

    fn opportunities(&self, surrogate: Surrogate, scope: &Scope) -> Vec<Opportunity> {
        let (candidates, states) = (surrogate.candidates, surrogate.states);
        let version = states
            .iter()
            .find_map(|state| state.info()?.version.clone());
        let auto = &Auto {
            version,
            ..(*self.auto).clone()
        };
        let Some(index) = base(&surrogate) else {
            return Vec::new();
        };
        let (from, mutator) = (
            &candidates[index],
            Mutator {
                auto,
                ..self.mutator(candidates, states)
            },
        );
        let mut seen = Symptoms::of(&surrogate, index);
        seen.limits_itl = self
            .predictor
            .demands
            .iter()
            .any(|demand| demand.slo.bounds(Metric::Itl));
        // Without a rate there is nothing to rank the changes by, so they are made one at a time.
        if seen.hopeless.is_some() && !scope.under_way.is_empty() {
            return Vec::new();
        }
        let line_search = LineSearch {
            surrogate,
            mutator: &mutator,
            seen: &seen,
        };
        let is_open = |plain: &Candidate| {
            let is_rejected = (scope.quality.as_ref())
                .is_some_and(|quality| quality.objection(candidates, states, plain).is_some());
            plain.invalid.is_none()
                && !is_rejected
                && !is_spoken_for(&surrogate, scope, plain, from)
                && !plain.is_same(from)
        };
        let open = |(changes, why): (Vec<Change>, String)| {
            let plain = Some(mutator.child(from, &changes, &why)).filter(is_open)?;
            Opportunity::of(&line_search, plain, from)
        };
        if let Some((flag, value)) = states[index]
            .failure
            .as_ref()
            .and_then(cure)
            .filter(|(flag, _)| !auto.fixes(flag))
        {
            let why = format!("{} refused the {flag} of {}", from.engine, from.id);
            return Vec::from_iter(open((vec![(flag, value.into())], why)));
        }
        let mut predicted = Combinations {
            surrogate,
            mutator: &mutator,
            seen: &seen,
            from,
        }
        .best(is_open);
        if seen.hopeless.is_some() && !predicted.is_empty() {
            return Vec::from_iter(open(predicted.remove(0)));
        }
        // Where nothing can be predicted, every move goes by its evidence alone.
        let can_predict = seen.hopeless.is_none() && surrogate.predict(from).is_some();
        let known = open_moves(auto, from)
            .filter(|it| !can_predict || [Kind::Harmless, Kind::Probe].contains(&it.kind));
        let single = known.flat_map(|it| {
            let values = (it.values)(auto, from).into_iter();
            values.filter_map(|changes| {
                let why = (it.evidence)(&seen, from, &changes)?;
                Some((changes, why))
            })
        });
        let mut opportunities: Vec<Opportunity> =
            single.chain(predicted).filter_map(open).collect();

        let is_running = scope
            .under_way
            .iter()
            .any(|other| candidates[*other].same_apart_from_limits(from));
        if seen.hopeless.is_none() && !is_running {
            // The baseline does not know vLLM's limits, so a copy that does stands in for it.
            let mut same = mutator.child(from, &[], "");
            if same.is_same(from) {
                same.id.clone_from(&from.id);
            }
            opportunities.extend(Opportunity::of(&line_search, same, from));
        }
        opportunities
    }

    pub fn propose(
        &self,
        candidates: &[Candidate],
        states: &[CandidateState],
        scope: &Scope,
    ) -> Option<Proposal> {
        let mut opportunities: Vec<Opportunity> = self
            .surrogate(candidates, states)
            .flat_map(|surrogate| self.opportunities(surrogate, scope))
            .collect();
        // Changes that are measured side by side must be measured again together, and that needs starts of its own.
        if !scope.under_way.is_empty()
            && scope.starts <= opportunities.len() + scope.under_way.len()
        {
            return None;
        }
        // The best lossless set-up is found first, as long as that leaves a start for each lossy move and one more.
        let is_lossy = |opportunity: &Opportunity| opportunity.plain.is_lossy();
        let has_time = scope.starts
            > 1 + opportunities
                .iter()
                .filter(|opportunity| is_lossy(opportunity))
                .count();
        if has_time && !opportunities.iter().all(is_lossy) {
            opportunities.retain(|opportunity| !is_lossy(opportunity));
        }
        let best = opportunities
            .into_iter()
            .max_by(|a, b| a.merit().total_cmp(&b.merit()))?;
        let is_tried = self
            .surrogate(candidates, states)
            .next()?
            .is_tried(&best.plain);
        Some(best.proposal(is_tried, scope.can_share))
    }

    /// A leader without the changes that it should do as well without.
    pub fn simplify(
        &self,
        candidates: &[Candidate],
        states: &[CandidateState],
    ) -> Option<Candidate> {
        let (all, mutator) = (
            self.surrogate(candidates, states),
            self.mutator(candidates, states),
        );
        all.clone().find_map(|surrogate| {
            let leader = &candidates[*ranking(candidates, states, surrogate.workload).first()?];
            let mut least = (1.0 - TIE / 2.0) * surrogate.predict(leader)?;
            // A low cap shrinks the CUDA graphs, so larger graphs can go only once the cap has.
            let changed = Knob::LIMITS
                .into_iter()
                .chain(
                    MOVES
                        .iter()
                        .map(|it| it.flag)
                        .filter(|flag| !Knob::LIMITS.contains(flag)),
                )
                .filter(|flag| leader.swept.contains_key(flag.key()));
            let (mut undone, mut simpler) = (Vec::new(), None);
            for flag in changed {
                undone.push((flag, mutator.baseline.setting(flag)));
                let without = mutator.child(leader, &undone, "it gave nothing");
                let predicted = surrogate
                    .predict(&without)
                    .filter(|_| without.invalid.is_none());
                // The performance model overrates a low cap, and one that only ties is bad advice, so it has to prove itself.
                let is_unproven = without.variant().seqs > leader.variant().seqs
                    && flag == Knob::MaxSeqs
                    && !surrogate.has_tried_limits_of(&without);
                if let Some(rate) = predicted.filter(|rate| is_unproven || *rate >= least) {
                    if is_unproven {
                        least = (1.0 - TIE / 2.0) * rate;
                    }
                    simpler = Some(without)
                        .filter(|it| !surrogate.is_tried(it))
                        .or(simpler);
                } else {
                    undone.pop();
                }
            }
            simpler
        })
    }
}
