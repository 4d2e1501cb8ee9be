//! How many GPUs each candidate needs for the target rate, and the order that follows from that.

use super::rank::ranking;
use crate::config::{Sweep, Target};
use crate::domain::{Burst, Candidate, CandidateState};
use crate::store::Run;
use crate::workload::horizon_s;

/// An autoscaler averages its metrics over this time before it acts.
const REACTION_S: f64 = 60.0;
/// Assumed for a server that we did not start.
const USUAL_START_S: f64 = 300.0;

/// What the fleet must carry of one workload.
#[derive(Clone, Copy, Debug)]
pub struct Requirement {
    pub rate: f64,
    pub spares: f64,
    /// The time until a new replica helps, and the log's busiest stretch within such a time.
    pub start_s: f64,
    pub burst: Option<Burst>,
    /// The share of an estimate that can be recommended, going by the candidates that are known best.
    safe_share: f64,
    workload: usize,
}

impl Requirement {
    /// `None` without a target.
    pub fn of(sweep: &Sweep, states: &[CandidateState], workload: usize) -> Option<Requirement> {
        let capacity = sweep
            .capacity
            .as_ref()
            .filter(|it| it.target_rate.is_some())?;
        let named = &sweep.workloads[workload];
        let starts = states
            .iter()
            .flat_map(|state| &state.ready)
            .map(|(info, seconds)| seconds - info.download_s);
        let start_s = REACTION_S
            + match sweep.target {
                Target::Url(_) => USUAL_START_S,
                _ => starts.reduce(f64::max).unwrap_or(USUAL_START_S),
            };
        let bursts = named
            .logged
            .bursts
            .iter()
            .filter(|it| it.horizon_s == horizon_s(start_s));
        let burst = bursts.max_by(|a, b| capacity.factor_of(a).total_cmp(&capacity.factor_of(b)));
        let confirmed = states
            .iter()
            .filter_map(|it| Some(it.confirmed(workload)? / it.ranked(workload)?.rate));
        let estimates = states.iter().filter_map(|state| state.ranked(workload));
        let expected = estimates.filter_map(|it| Some(it.through_spells.or(it.low)? / it.rate));
        Some(Requirement {
            rate: capacity.peak_rate(&named.spec, burst)?,
            spares: capacity.spare_replicas.into(),
            start_s,
            burst: burst.copied(),
            safe_share: confirmed
                .reduce(f64::min)
                .or(expected.reduce(f64::max))
                .unwrap_or(1.0)
                .min(1.0),
            workload,
        })
    }

    pub fn replicas(&self, rate: f64) -> f64 {
        // The nudge keeps a quotient that is whole on paper from being rounded up.
        (self.rate / rate - 1e-9).ceil().max(1.0) + self.spares
    }

    /// Its confirmed rate, or else the one that it may expect.
    pub fn safe_rate(&self, state: &CandidateState) -> Option<f64> {
        let expected = self.safe_share * state.ranked(self.workload)?.rate;
        Some(state.confirmed(self.workload).unwrap_or(expected))
    }

    pub fn gpus(&self, candidate: &Candidate, state: &CandidateState) -> Option<u64> {
        Some((self.replicas(self.safe_rate(state)?) * f64::from(candidate.gpus())) as u64)
    }

    /// The capacity with which `candidate` would need fewer GPUs than any other, if there is one.
    pub fn rate_to_lead(
        &self,
        candidate: &Candidate,
        all: &[Candidate],
        states: &[CandidateState],
    ) -> Option<f64> {
        let others = all
            .iter()
            .zip(states)
            .filter(|(other, _)| other.id != candidate.id);
        let fewest = others
            .filter_map(|(other, state)| self.gpus(other, state))
            .min()?;
        let replicas = ((fewest - 1) / u64::from(candidate.gpus())) as f64 - self.spares;
        (replicas >= 1.0).then(|| self.rate / replicas / self.safe_share)
    }
}

/// The candidates that have a rank, the winner first: by the GPUs that the target needs, and then by rate per GPU.
pub fn standings(run: &Run, workload: usize) -> Vec<usize> {
    let (candidates, states) = (&run.sweep().candidates, &run.states);
    let mut order = ranking(candidates, states, workload);
    let (Some(needed), Some(&fastest)) = (
        Requirement::of(run.sweep(), states, workload),
        order.first(),
    ) else {
        return order;
    };
    order.sort_by_key(|index| needed.gpus(&candidates[*index], &states[*index]));
    // Once nothing more can be confirmed, a saving that is only expected does not displace a confirmed rate.
    let is_confirmed = |index: usize| states[index].confirmed(workload).is_some();
    let proven = order
        .iter()
        .position(|index| is_confirmed(*index) || *index == fastest);
    if let Some(place) = proven.filter(|place| run.ending.is_some() && is_confirmed(order[*place]))
    {
        order[..=place].rotate_right(1);
    }
    order
}
