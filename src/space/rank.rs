//! The order of the candidates, and which are tied with the best.

use crate::domain::{Candidate, CandidateState, Estimate, Purpose, Status, Trial};
use crate::estimate::Change;
use crate::rate::TIE;
use crate::vllm::flags;

/// Rates this close count as equal, and latency decides. Chosen: about the error of a good estimate.
const EQUAL_RATE: f64 = 0.01;
/// Latencies this close count as equal, and the smaller limits decide. Chosen: the scatter of a short trial.
const EQUAL_LATENCY: f64 = 0.10;

struct Standing {
    index: usize,
    rate_per_gpu: f64,
    latency_s: f64,
    is_screened: bool,
    limits: [u64; 2],
}

/// The indices of the candidates that have a rank, best first.
pub fn ranking(candidates: &[Candidate], states: &[CandidateState], workload: usize) -> Vec<usize> {
    let standing = |(index, (candidate, state)): (usize, (&Candidate, &CandidateState))| {
        let estimate = state.ranked(workload)?;
        // The confirmation is left out, so that the order does not depend on who has had one.
        let searched = state
            .trials_of(workload)
            .filter(|trial| matches!(trial.plan.purpose, Purpose::Calibrate | Purpose::Decide));
        let distance = |trial: &&Trial| (trial.judgement.arrival_rate / estimate.rate).ln().abs();
        let nearest = searched.min_by(|a, b| distance(a).total_cmp(&distance(b)));
        Some(Standing {
            index,
            rate_per_gpu: estimate.rate / f64::from(candidate.gpus()),
            latency_s: nearest.map_or(0.0, |trial| trial.judgement.mean_e2el_s),
            is_screened: state.found_on(workload).is_some(),
            limits: [flags::MAX_SEQS, flags::MAX_TOKENS]
                .map(|flag| candidate.number(flag).unwrap_or(u64::MAX)),
        })
    };
    let mut left: Vec<Standing> = candidates
        .iter()
        .zip(states)
        .enumerate()
        .filter_map(standing)
        .collect();
    left.sort_by(|a, b| b.rate_per_gpu.total_cmp(&a.rate_per_gpu));
    let mut order = Vec::with_capacity(left.len());
    while let Some(top) = left.first() {
        let equal = &left[..left
            .partition_point(|other| other.rate_per_gpu >= (1.0 - EQUAL_RATE) * top.rate_per_gpu)
            .max(1)];
        // What has had its own start is known better than what was only screened.
        let all_screened = equal.iter().all(|standing| standing.is_screened);
        let surest = equal
            .iter()
            .enumerate()
            .filter(|(_, standing)| standing.is_screened == all_screened);
        let quickest = surest
            .clone()
            .map(|(_, standing)| standing.latency_s)
            .fold(f64::INFINITY, f64::min);
        let quick =
            surest.filter(|(_, standing)| standing.latency_s <= (1.0 + EQUAL_LATENCY) * quickest);
        let place = quick
            .min_by_key(|(_, standing)| standing.limits)
            .map_or(0, |(place, _)| place);
        order.push(left.remove(place).index);
    }
    order
}

/// Pruned candidates that may win after all, because the leader has failed or been corrected since. Likeliest first.
pub fn wrongly_pruned(
    candidates: &[Candidate],
    states: &[CandidateState],
    workload: usize,
) -> Vec<usize> {
    let rate_per_gpu = |index: usize| {
        let failed_at = || {
            states[index]
                .trials_of(workload)
                .next_back()?
                .plan
                .load
                .rate()
        };
        let estimate = states[index]
            .finding(workload)?
            .estimate
            .as_ref()
            .map(|estimate| estimate.rate);
        Some(estimate.or_else(failed_at)? / f64::from(candidates[index].gpus()))
    };
    let best = ranking(candidates, states, workload)
        .first()
        .and_then(|leader| rate_per_gpu(*leader))
        .unwrap_or(0.0);
    let is_pruned = |state: &CandidateState| {
        state.failure.is_none()
            && state
                .finding(workload)
                .is_some_and(|finding| finding.status == Status::Pruned)
    };
    let pruned = (0..states.len()).filter(|index| is_pruned(&states[*index]));
    let mut hopeful: Vec<(usize, f64)> = pruned
        .filter_map(|index| Some((index, rate_per_gpu(index)?)))
        .collect();
    hopeful.retain(|(_, rate)| *rate > (1.0 + TIE + EQUAL_RATE) * best);
    hopeful.sort_by(|a, b| b.1.total_cmp(&a.1));
    hopeful.into_iter().map(|(index, _)| index).collect()
}

/// Whether a candidate is within 3% of the best or cannot be told from it. Each comes with its number of GPUs.
///
/// Candidates face the same arrivals and share their forecasts' luck, so only their own errors blur the difference.
pub fn tied(best: (&Estimate, u32), other: (&Estimate, u32)) -> bool {
    let share = other.0.rate / f64::from(other.1) / (best.0.rate / f64::from(best.1));
    share >= 1.0 - TIE || Change::new(share, best.0.own_error.hypot(other.0.own_error)).high >= 0.0
}
