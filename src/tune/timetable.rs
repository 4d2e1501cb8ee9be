//! How a time limit is shared between searching and confirming, and how long a sweep should take.

use crate::config::Sweep;
use crate::domain::{CandidateState, Loads};
use crate::rate::{CONFIRM_REQUESTS, Strategy};
use crate::space::ranking;
use crate::stats::sample::mean;

pub struct Timetable {
    limit_s: f64,
    /// When every job must have ended, in seconds since the Unix epoch.
    pub deadline: f64,
}

impl Timetable {
    pub fn new(began: f64, limit_s: f64) -> Timetable {
        // Stopping a server and writing the outputs come after the deadline.
        Timetable {
            limit_s,
            deadline: began + limit_s - (0.1 * limit_s).clamp(1.0, 10.0).min(0.5 * limit_s),
        }
    }

    /// When searching must end, so that each workload's leader can be started again and confirmed.
    pub fn search_until(&self, sweep: &Sweep, states: &[CandidateState]) -> f64 {
        let share_s = 0.25 * self.limit_s / sweep.workloads.len() as f64;
        let reserve = |workload: usize| {
            let leader = ranking(&sweep.candidates, states, workload)
                .first()
                .map(|index| &states[*index]);
            let rate = leader.and_then(|state| Some(state.finding(workload)?.ranked()?.rate));
            // Half as much again allows for a rate below the capacity, and for a second attempt at times.
            let trial_s = rate.map_or(share_s, |rate| 1.5 * CONFIRM_REQUESTS as f64 / rate + 2.0);
            1.3 * startup_s(states) + trial_s.min(share_s).min(2.0 * sweep.search.max_trial_s)
        };
        self.deadline - (0..sweep.workloads.len()).map(reserve).sum::<f64>()
    }

    /// Whether a start now would leave time for some trials before `until`.
    pub fn is_worth_starting(&self, now: f64, until: f64, states: &[CandidateState]) -> bool {
        let searched = states.iter().filter(|state| !state.trials.is_empty());
        let usual_search_s =
            mean(searched.map(|state| state.server_s - state.starting_s)).unwrap_or(0.0);
        now + startup_s(states) + (0.3 * usual_search_s).min(0.1 * self.limit_s) < until
    }
}

fn startup_s(states: &[CandidateState]) -> f64 {
    mean(states.iter().filter_map(CandidateState::startup_s)).unwrap_or(0.0)
}

/// A short and a long guess at the sweep's wall time with `slots` servers at once, before anything is measured.
pub fn expected_duration_s(sweep: &Sweep, slots: usize) -> (f64, f64) {
    let valid = sweep
        .candidates
        .iter()
        .filter(|candidate| candidate.invalid.is_none())
        .count() as f64;
    let started = if sweep.search.strategy == Strategy::Guided {
        valid.min(5.0 + 0.1 * valid)
    } else {
        valid
    };
    let rounds = (started / slots.max(1) as f64).ceil();
    let trials = match &sweep.search.loads {
        Loads::Rates { rates, saturate } => (rates.len() + usize::from(*saturate)) as f64,
        Loads::Users(users) => users.len() as f64,
        Loads::AnyRate => 3.0,
        Loads::AnyUsers => 7.0,
    };
    // A start, a trial and a confirmation, for a small model with a warm compile cache and for a large one without.
    let guesses: [(f64, f64, f64); 2] = match &sweep.target {
        crate::config::Target::Command { .. } => [(60.0, 10.0, 30.0), (300.0, 100.0, 600.0)],
        _ => [(0.0, 1.0, 5.0), (1.0, 60.0, 600.0)],
    };
    let (workloads, longest_s) = (sweep.workloads.len() as f64, sweep.search.max_trial_s);
    let [short, long] = guesses.map(|(start_s, trial_s, confirm_s)| {
        let total_s = rounds * (start_s + workloads * trials * trial_s.min(longest_s))
            + workloads * (start_s + confirm_s.min(2.0 * longest_s));
        total_s.min(sweep.time_limit_s.unwrap_or(f64::MAX))
    });
    (short, long)
}
