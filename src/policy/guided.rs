//! What `guided` proposes of the listed candidates: the leader's neighbours, and those that may surprise.

use std::collections::BTreeSet;

use super::planner::Planner;
use crate::conclude::ranking;
use crate::domain::CandidateState;
use crate::engine::Knob;
use crate::space::neighbours::{self, distance, is_unknown};

/// A candidate far from the leader is started only if the performance model expects it to be this much better. Chosen: just within a tie.
const PROMISING: f64 = 1.02;

/// The performance model may be wrong by this much about steps of a size that it has not seen. Assumed, for the cliff of CUDA graphs.
const DOUBTFUL: f64 = 0.75;

impl Planner {
    /// Who must be measured before the leader may be declared. `open` is in order of promise.
    pub(super) fn challengers(
        &self,
        states: &[CandidateState],
        workload: usize,
        open: &[usize],
        taken: &BTreeSet<usize>,
    ) -> Vec<usize> {
        let candidates = &*self.candidates;
        let Some(&leader) = ranking(candidates, states, workload).first() else {
            return open.to_vec();
        };
        let best = self.rate_per_gpu(states, leader, workload).unwrap_or(0.0);
        let mut wanted = neighbours::neighbours(candidates, leader);
        // A finalist has met those on its shared server, and they are not worth another. After `resume` it may not have.
        if taken.contains(&leader)
            && states[leader].had_dedicated_server
            && states[leader].screening(workload).is_some()
        {
            wanted.retain(|other| !candidates[*other].is_variant_of(&candidates[leader]));
        }
        let bar = if self.screens { best } else { PROMISING * best };
        let promising = |index: &usize| {
            let predicted = self.predict(states, *index, workload);
            predicted.is_some_and(|rate| rate / f64::from(candidates[*index].gpus()) > bar)
        };
        wanted.extend(open.iter().copied().filter(promising).take(1));
        wanted.extend(self.exploration_point(states, workload, leader));

        for key in neighbours::keys(candidates)
            .into_iter()
            .filter(|key| is_unknown(key))
        {
            let covered = |wanted: &[usize], index: usize| {
                let tried = |other: usize| {
                    taken.contains(&other)
                        || states[other].finding(workload).is_some()
                        || wanted.contains(&other)
                };
                (0..candidates.len()).any(|other| {
                    tried(other)
                        && candidates[other].swept_value(key) == candidates[index].swept_value(key)
                })
            };
            let mut by_likeness = open.to_vec();
            by_likeness.sort_by_cached_key(|index| {
                (1e3 * distance(&candidates[*index], &candidates[leader])) as u64
            });
            let mut seen = Vec::new();
            for index in by_likeness {
                let value = candidates[index].swept_value(key);
                if !seen.contains(&value) {
                    seen.push(value);
                    wanted.extend((!covered(&wanted, index)).then_some(index));
                }
            }
        }
        wanted
    }

    /// A candidate whose steps are unlike any that the performance model was fitted on, until one such has been started: the most
    /// promising of those that run wholly in CUDA graphs, or else the leader with the smallest token budget.
    pub(super) fn exploration_point(
        &self,
        states: &[CandidateState],
        workload: usize,
        leader: usize,
    ) -> Option<usize> {
        let candidates = &*self.candidates;
        let siblings = || {
            (0..candidates.len()).filter(|index| {
                candidates[*index].invalid.is_none()
                    && candidates[*index].same_apart_from_limits(&candidates[leader])
            })
        };
        let reported = states[leader].info().and_then(|info| info.unusual_graph);
        let graphed: Vec<usize> = siblings()
            .filter(|index| candidates[*index].is_all_graphed(reported))
            .collect();
        let (class, doubt) = if graphed.is_empty() {
            let lowest = neighbours::lowest_along(candidates, leader, Knob::MaxTokens.key())?;
            let budget = |index: usize| candidates[index].number(Knob::MaxTokens);
            let tried =
                siblings().any(|other| states[other].starts > 0 && budget(other) == budget(lowest));
            if tried {
                return None;
            }
            (vec![lowest], DOUBTFUL)
        } else {
            (graphed, DOUBTFUL * DOUBTFUL)
        };
        if class.iter().any(|index| states[*index].starts > 0) {
            return None;
        }
        let best = states[leader].finding(workload)?.ranked()?.rate;
        let predicted = class
            .into_iter()
            .map(|index| (index, self.predict(states, index, workload).unwrap_or(best)));
        predicted
            .filter(|(_, rate)| *rate > doubt * best)
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(index, _)| index)
    }
}
