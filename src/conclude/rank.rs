//! The order of the candidates, and which are tied with the best.

use std::cmp::{Ordering, Reverse};

use indexmap::IndexMap;

use crate::domain::{Candidate, CandidateState, Estimate, Purpose, Status, Trial};
use crate::estimate::Change;
use crate::rate::TIE;

/// Rates this close count as equal, even for the token budget. Chosen: about the error of a good estimate.
const EQUAL_RATE: f64 = 0.01;
/// Latencies this close count as equal. Chosen: the scatter of a short trial.
const EQUAL_LATENCY: f64 = 0.10;

/// Among tied candidates the least comes first: the baseline, what is lossless, today's server, the fewest changes, the largest cap.
fn precedence(candidate: &Candidate) -> impl Ord + Copy + use<> {
    let cap = candidate.variant().seqs.unwrap_or(u64::MAX);
    (!candidate.baseline, candidate.diff, Reverse(cap))
}

/// The share of `other`'s rate per GPU with which `candidate` comes before it.
pub fn share_to_lead(candidate: &Candidate, other: &Candidate) -> f64 {
    match precedence(candidate).cmp(&precedence(other)) {
        Ordering::Less => 1.0 - TIE,
        Ordering::Equal => 1.0,
        Ordering::Greater => 1.0 / (1.0 - TIE),
    }
}

struct Standing<'a> {
    index: usize,
    candidate: &'a Candidate,
    rate_per_gpu: f64,
    latency_s: f64,
    is_screened: bool,

    estimate: &'a Estimate,
    had_won: bool,
}

fn keep_least<K: Ord>(standings: &mut Vec<&Standing>, key: impl Fn(&Standing) -> K) {
    let least = standings.iter().map(|standing| key(standing)).min();
    standings.retain(|standing| Some(key(standing)) == least);
}

/// Each server has confirmed its own first, so the winner is chosen among those.
fn first(left: &[&Standing]) -> Option<usize> {
    let mut by_server = IndexMap::<_, Vec<&Standing>>::new();
    for standing in left {
        by_server
            .entry(&standing.candidate.server)
            .or_default()
            .push(standing);
    }
    let firsts: Vec<usize> = by_server
        .values()
        .filter_map(|own| first_among(own))
        .collect();
    let firsts = left.iter().copied().filter(|it| firsts.contains(&it.index));
    first_among(&firsts.collect::<Vec<_>>())
}

/// The index of the first of `left`, which is in order of falling rate.
fn first_among<'a>(left: &[&Standing<'a>]) -> Option<usize> {
    let top = left.first()?.rate_per_gpu;
    // A what-if cannot give another candidate its dedicated server, so the confirmed winner stays unless it clearly loses.
    let rates = |standing: &Standing<'a>| (standing.estimate, standing.candidate.gpus());
    if let Some(winner) = left
        .iter()
        .find(|it| it.had_won && tied(rates(left[0]), rates(it)))
    {
        return Some(winner.index);
    }
    let is_tied = |standing: &&Standing| standing.rate_per_gpu >= (1.0 - TIE) * top;
    let mut tied: Vec<&Standing> = left.iter().copied().take_while(is_tied).collect();
    keep_least(&mut tied, |standing| precedence(standing.candidate));
    let top = tied.first()?.rate_per_gpu;
    tied.retain(|standing| standing.rate_per_gpu >= (1.0 - EQUAL_RATE) * top);
    // What has had its dedicated server is known better than what was measured only on a shared server.
    keep_least(&mut tied, |standing| standing.is_screened);
    // Only listed loads give the very same rate, and only then do latencies compare.
    if tied.iter().all(|standing| standing.rate_per_gpu == top) {
        let quickest = tied
            .iter()
            .map(|standing| standing.latency_s)
            .fold(f64::INFINITY, f64::min);
        tied.retain(|standing| standing.latency_s <= (1.0 + EQUAL_LATENCY) * quickest);
    }
    keep_least(&mut tied, |standing| {
        Reverse(standing.candidate.variant().tokens.unwrap_or(u64::MAX))
    });
    Some(tied.first()?.index)
}

/// The indices of the candidates that have a rank, best first.
pub fn ranking(candidates: &[Candidate], states: &[CandidateState], workload: usize) -> Vec<usize> {
    let standing = |index: usize| {
        let (candidate, state) = (&candidates[index], &states[index]);
        let estimate = state.ranked(workload)?;
        // The confirmation is left out, so that the order does not depend on who has had one.
        let searched = state
            .trials_of(workload)
            .filter(|trial| matches!(trial.plan.purpose, Purpose::Calibrate | Purpose::Decide));
        let distance = |trial: &&Trial| (trial.judgement.arrival_rate / estimate.rate).ln().abs();
        let nearest = searched.min_by(|a, b| distance(a).total_cmp(&distance(b)));
        Some(Standing {
            index,
            candidate,
            rate_per_gpu: estimate.rate / f64::from(candidate.gpus()),
            latency_s: nearest.map_or(0.0, |trial| trial.judgement.mean_e2el_s),
            estimate,
            had_won: state.had_won(workload),
            is_screened: state.found_on(workload).is_some(),
        })
    };
    let all: Vec<Standing> = (0..states.len()).filter_map(standing).collect();
    let mut left: Vec<&Standing> = all.iter().collect();
    left.sort_by(|a, b| b.rate_per_gpu.total_cmp(&a.rate_per_gpu));
    let mut order = Vec::with_capacity(left.len());
    while let Some(index) = first(&left) {
        order.push(index);
        left.retain(|standing| standing.index != index);
    }
    order
}

/// Why `winner` comes before a candidate whose rate is a little higher.
pub fn tie_rule(
    winner: (&Candidate, &CandidateState),
    other: (&Candidate, &CandidateState),
    workload: usize,
) -> &'static str {
    let changes = |candidate: &Candidate| candidate.diff.changes;
    let rules = [
        (
            winner.1.had_won(workload),
            "it won under the budget that was searched, and is confirmed",
        ),
        (winner.0.baseline, "it is the baseline"),
        (
            other.0.is_lossy() && !winner.0.is_lossy(),
            "it cannot change the model's answers",
        ),
        (
            other.0.diff.other_server && !winner.0.diff.other_server,
            "it stays on today's server",
        ),
        (
            changes(winner.0) < changes(other.0),
            "it changes fewer flags",
        ),
        (
            precedence(winner.0) < precedence(other.0),
            "it has the larger cap on sequences, which takes bursts better",
        ),
        (
            other.1.found_on(workload).is_some() && winner.1.found_on(workload).is_none(),
            "it was measured on a dedicated server",
        ),
        (
            winner.0.variant().tokens != other.0.variant().tokens,
            "it has room for more tokens in a step, which takes long prompts better",
        ),
    ];
    rules
        .into_iter()
        .find_map(|(applies, rule)| applies.then_some(rule))
        .unwrap_or("it was confirmed")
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
            && state.set_aside.is_none()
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
