//! Which candidate to start next, and what its search is told.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::auto::{Explorer, Proposal, Scope};
use crate::conclude::Requirement;
use crate::conclude::{ranking, share_to_lead};
use crate::config::Sweep;
use crate::domain::{Candidate, CandidateState, Finding, Goal, Hint, Task};
use crate::engine::Knob;
use crate::predict::{Evidence, Predictor};
use crate::rate::{Demand, Strategy};
use crate::share::{finalist_task, same_server};
use crate::space::background;
use crate::space::neighbours::{self, distance};
use crate::store::Header;

/// Cheap to clone, so that it can work on another thread.
#[derive(Clone)]
pub struct Planner {
    pub(super) candidates: Arc<[Candidate]>,
    predictor: Arc<Predictor>,
    sweep: Arc<Sweep>,
    strategy: Strategy,
    hints: Arc<[Hint]>,
    /// Whether a server is up that can measure the next candidate without a start.
    pub(super) screens: bool,
    /// Under `sweep: auto`.
    explorer: Option<Explorer>,
}

impl Planner {
    pub fn new(header: &Header, demands: &[Demand]) -> Planner {
        let sweep = Arc::new(header.sweep.clone());
        let of_auto = || sweep.auto.as_ref()?.sizes(&sweep.model);
        let predictor = Arc::new(Predictor::new(
            demands,
            sweep.sizes.clone().or_else(of_auto),
        ));
        Planner {
            candidates: sweep.candidates.as_slice().into(),
            strategy: sweep.search.strategy,
            hints: header.hints.as_slice().into(),
            screens: false,
            explorer: sweep
                .auto
                .as_ref()
                .map(|auto| Explorer::new(auto, sweep.clone(), predictor.clone())),
            predictor,
            sweep,
        }
    }

    /// For a sweep that may have grown. The forecasts that have been made are shared.
    pub fn with_candidates(&self, candidates: &[Candidate]) -> Planner {
        let mut planner = self.clone();
        if candidates.len() != self.candidates.len() {
            planner.candidates = candidates.into();
        }
        planner
    }

    pub fn screening(self) -> Planner {
        Planner {
            screens: true,
            ..self
        }
    }

    /// What `auto` would start next.
    pub fn propose(&self, states: &[CandidateState], scope: &Scope) -> Option<Proposal> {
        self.explorer
            .as_ref()?
            .propose(&self.candidates, states, scope)
    }

    /// A leader without the changes that seem to give it nothing.
    pub fn simplify(&self, states: &[CandidateState]) -> Option<Candidate> {
        self.explorer.as_ref()?.simplify(&self.candidates, states)
    }

    /// Whether others are compared with this candidate, so that its rate is needed even if it cannot win.
    pub fn is_reference(&self, index: usize) -> bool {
        self.candidates[index].baseline
            || self.candidates[index].only_compared
            || self.won_before(index)
    }

    pub fn won_before(&self, index: usize) -> bool {
        self.hints
            .iter()
            .any(|hint| hint.won && hint.candidate == index)
    }

    /// The workloads for which a candidate still lacks a final finding.
    pub fn open_workloads(&self, index: usize, state: &CandidateState) -> Vec<usize> {
        let is_valid = self.candidates[index].invalid.is_none();
        let open = state.open_workloads(self.predictor.demands.len());
        open.filter(|_| is_valid).collect()
    }

    /// The candidates worth starting now, most promising first. `taken` are running, or have had their turn.
    pub fn queue(&self, states: &[CandidateState], taken: &BTreeSet<usize>) -> Vec<usize> {
        let is_open = |index: &usize| {
            !taken.contains(index) && !self.open_workloads(*index, &states[*index]).is_empty()
        };
        let mut open: Vec<usize> = (0..states.len()).filter(is_open).collect();
        let is_required = |index: &usize| self.is_reference(*index) || states[*index].entries > 0;
        if let Some(explorer) = &self.explorer {
            if self.screens {
                return explorer.worth_screening(&self.candidates, states, open);
            }
            open.retain(|index| is_required(index) || explorer.is_first(*index));
            return open;
        } else if self.strategy == Strategy::Guided {
            open.retain(|index| {
                is_required(index) || same_server(&self.candidates, states, *index).is_none()
            });
        }
        let required: BTreeSet<usize> = open.iter().copied().filter(is_required).collect();
        let promise: HashMap<usize, f64> = open
            .iter()
            .filter_map(|index| Some((*index, self.promise(states, *index)?)))
            .collect();
        let centrality = self.centrality(&open, taken);
        // If the exploration point wins, the present leader's neighbours need never be started.
        let exploration_point = match ranking(&self.candidates, states, 0).first() {
            Some(leader) if self.strategy == Strategy::Guided => {
                self.exploration_point(states, 0, *leader)
            }
            _ => None,
        };
        // Among equal predictions the largest cap comes first, since it may show that smaller ones are the same server.
        let best = promise.values().copied().fold(1e-12, f64::max);
        let order = |index: &usize| {
            let variant = self.candidates[*index].variant();
            let shortfall = promise
                .get(index)
                .map(|promise| ((1.0 - promise / best) / 0.01) as u64);
            (
                !self.won_before(*index),
                states[*index].starts == 0,
                exploration_point != Some(*index),
                shortfall.unwrap_or(u64::MAX),
                shortfall.map_or(centrality[index], |_| 0),
                Reverse(variant.seqs),
                variant.tokens,
            )
        };
        open.sort_by_cached_key(order);
        if self.strategy == Strategy::Guided {
            let mut wanted = required;
            for workload in 0..self.predictor.demands.len() {
                wanted.extend(self.challengers(states, workload, &open, taken));
            }
            open.retain(|index| wanted.contains(index));
        }
        open
    }

    /// Whether this candidate, if it led, would have no neighbour left to measure.
    pub fn is_surrounded(&self, states: &[CandidateState], index: usize) -> bool {
        neighbours::neighbours(&self.candidates, index)
            .into_iter()
            .all(|other| self.open_workloads(other, &states[other]).is_empty())
    }

    /// Orders candidates of which nothing is known: a central one first, then those far from any under way.
    fn centrality(&self, open: &[usize], taken: &BTreeSet<usize>) -> HashMap<usize, i64> {
        let sample: Vec<&Candidate> = self
            .candidates
            .iter()
            .step_by(self.candidates.len().div_ceil(64).max(1))
            .collect();
        let score = |index: usize| {
            let candidate = &self.candidates[index];
            let clearance = taken
                .iter()
                .take(64)
                .map(|other| distance(candidate, &self.candidates[*other]))
                .reduce(f64::min);
            let spread = sample
                .iter()
                .map(|other| distance(candidate, other).powi(2))
                .sum::<f64>();
            // A sequence cap that does not bind lets the performance model see every batch size, so the largest comes first.
            let size = |flag| {
                candidate
                    .number(flag)
                    .map_or(0.0, |value| (value as f64).ln())
            };
            let size = if taken.is_empty() {
                1e6 * size(Knob::MaxSeqs)
            } else {
                0.0
            } + size(Knob::MaxTokens);
            (1e3 * (clearance.map_or(spread, |clearance| -clearance) - 0.01 * size)) as i64
        };
        open.iter().map(|index| (*index, score(*index))).collect()
    }

    pub(super) fn rate_per_gpu(
        &self,
        states: &[CandidateState],
        index: usize,
        workload: usize,
    ) -> Option<f64> {
        let estimate = states[index].ranked(workload)?;
        Some(estimate.rate / f64::from(self.candidates[index].gpus()))
    }

    /// The predicted rate per GPU, multiplied over the workloads.
    fn promise(&self, states: &[CandidateState], index: usize) -> Option<f64> {
        let gpus = f64::from(self.candidates[index].gpus());
        let rates: Option<Vec<f64>> = (0..self.predictor.demands.len())
            .map(|workload| Some(self.predict(states, index, workload)? / gpus))
            .collect();
        Some(
            rates?
                .iter()
                .product::<f64>()
                .powf(1.0 / self.predictor.demands.len() as f64),
        )
    }

    fn hint(&self, index: usize, workload: usize) -> Option<&Hint> {
        self.hints
            .iter()
            .find(|hint| hint.candidate == index && hint.workload == workload)
    }

    /// The other candidate most like this one whose finding has what `needed` asks for.
    fn most_similar<'s>(
        &self,
        states: &'s [CandidateState],
        index: usize,
        workload: usize,
        needed: fn(&Finding) -> bool,
    ) -> Option<(usize, &'s Finding)> {
        let found = states
            .iter()
            .enumerate()
            .filter_map(|(other, state)| Some((other, state.finding(workload)?)));
        let scored = found
            .filter(|(other, finding)| *other != index && needed(finding))
            .map(|(other, finding)| {
                // A fit to one overloaded trial is a poorer guide than a contender's.
                let doubt = finding
                    .estimate
                    .as_ref()
                    .map_or(1.0, |estimate| 5.0 * estimate.own_error);
                (
                    distance(&self.candidates[index], &self.candidates[other]) + doubt,
                    other,
                    finding,
                )
            });
        scored
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, other, finding)| (other, finding))
    }

    /// The capacity expected of a candidate that has not been measured.
    pub fn predict(&self, states: &[CandidateState], index: usize, workload: usize) -> Option<f64> {
        if let Some(hint) = self.hint(index, workload).filter(|hint| hint.still_holds) {
            return Some(hint.rate);
        }
        let candidate = &self.candidates[index];
        Some(self.evidence(states, workload).predict(candidate)? * f64::from(candidate.gpus()))
    }

    fn evidence<'a>(&'a self, states: &'a [CandidateState], workload: usize) -> Evidence<'a> {
        Evidence {
            predictor: &self.predictor,
            candidates: &self.candidates,
            states,
            workload,
        }
    }

    pub fn task(
        &self,
        states: &[CandidateState],
        index: usize,
        workload: usize,
        goal: Goal,
    ) -> Task {
        let candidate = &self.candidates[index];
        // One that would lose a tie is still searched as one, so that the results can say so. It is not confirmed.
        let share_needed = |other: usize| match share_to_lead(candidate, &self.candidates[other]) {
            share if goal == Goal::Confirm => share,
            share => share.min(1.0),
        };
        let best = (0..states.len())
            .filter(|other| *other != index)
            .filter_map(|other| {
                Some(share_needed(other) * self.rate_per_gpu(states, other, workload)?)
            })
            .reduce(f64::max);

        let similar = self
            .most_similar(states, index, workload, |finding| finding.fit.is_some())
            .and_then(|(_, finding)| finding.fit.clone());
        let own = self.hint(index, workload).and_then(|hint| hint.fit.clone());
        let mut winners = self
            .hints
            .iter()
            .filter(|hint| hint.workload == workload && hint.won);
        let prior = own
            .or(similar)
            .or_else(|| winners.find_map(|hint| hint.fit.clone()));
        let like_rate = self.most_similar(states, index, workload, |finding| {
            finding.estimate.is_some()
        });
        let like_rate = like_rate.and_then(|(_, finding)| Some(finding.estimate.as_ref()?.rate));
        // The baseline's rate is needed whether or not it can win, and so is every rate when workloads are weighed together.
        let exempt = self.is_reference(index) || !states[index].before_recheck.is_empty();
        let task = Task {
            workload,
            goal,
            confirm_within_s: 0.0,
            screens: self.screens,
            start_rate: (self.hint(index, workload).map(|hint| hint.rate))
                .or_else(|| self.predict(states, index, workload))
                .filter(|rate| *rate > 0.0)
                .or(like_rate),
            predicted_rate: Some(self.evidence(states, workload))
                .filter(|_| like_rate.is_none())
                .and_then(|it| it.predict_unmeasured(candidate, 1.0))
                .filter(|rate| *rate > 0.0)
                .map(|rate| rate * f64::from(candidate.gpus())),
            rate_to_beat: match best {
                Some(rate) if !exempt || goal == Goal::Confirm => {
                    Some(rate * f64::from(candidate.gpus()))
                }
                _ => None,
            },
            may_prune: self.strategy == Strategy::Guided
                && self.predictor.demands.len() == 1
                && goal == Goal::Search
                && !exempt,
            won_before: self.won_before(index),
            prior,
            background: background(&self.candidates, states, index, workload),
            gate: self.hint(index, workload).and_then(|hint| hint.gate),
        };
        let mut task = finalist_task(&self.candidates, states, index, task, share_needed);
        // A lower rate per GPU wins too, if it needs fewer GPUs for the target.
        let needed = Requirement::of(&self.sweep, states, workload);
        let enough = needed.and_then(|it| it.rate_to_lead(candidate, &self.candidates, states));
        task.rate_to_beat = task
            .rate_to_beat
            .map(|rate| rate.min(enough.unwrap_or(rate)));
        task
    }
}
