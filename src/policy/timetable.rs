//! How a time limit is shared between searching and confirming, and how long a sweep should take.

use crate::conclude::ranking;
use crate::config::Sweep;
use crate::domain::{CandidateState, Job, Loads};
use crate::rate::Strategy;
use crate::stats::sample::mean;

/// Of the time that is left for one start's search and a confirmation, the search gets this share. Chosen.
const SEARCH_SHARE: f64 = 0.3;

#[derive(Clone, Copy)]
pub struct Timetable {
    pub limit_s: f64,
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

    pub fn of(job: &Job) -> Option<Timetable> {
        Some(Timetable {
            limit_s: job.time_limit_s?,
            deadline: job.deadline?,
        })
    }

    /// When searching must end, so that each workload's leader can be started again, scored and confirmed.
    pub fn search_until(&self, sweep: &Sweep, states: &[CandidateState]) -> f64 {
        let share_s = 0.25 * self.limit_s / sweep.workloads.len() as f64;
        let reserve = |workload: usize| {
            let leader = ranking(&sweep.candidates, states, workload)
                .first()
                .map(|index| &states[*index]);
            let expected_s = leader.and_then(|state| state.finding(workload)?.confirm_s);
            // Half as much again allows for a rate below the capacity, and for a second attempt at times.
            let trial_s = expected_s.map_or(share_s, |seconds| 1.5 * seconds + 2.0);
            let confirm_s = trial_s.min(share_s).min(2.0 * sweep.search.max_trial_s);
            let is_screened = leader.is_some_and(|state| state.found_on(workload).is_some());
            let scoring_s = states
                .iter()
                .map(|state| state.scoring_s)
                .fold(0.0, f64::max);
            1.3 * (startup_s(states) + scoring_s)
                + if is_screened {
                    confirm_s / (1.0 - SEARCH_SHARE)
                } else {
                    confirm_s
                }
        };
        self.deadline - (0..sweep.workloads.len()).map(reserve).sum::<f64>()
    }

    /// When the search of a variant that begins now must end. The first needs some time, whatever is left for the rest.
    pub fn screen_until(&self, now: f64, sweep: &Sweep, states: &[CandidateState]) -> f64 {
        let (until, left_s) = (
            self.search_until(sweep, states),
            self.deadline - now - 1.3 * startup_s(states),
        );
        if !ranking(&sweep.candidates, states, 0).is_empty() {
            until
        } else if left_s > 0.0 {
            until.max(now + SEARCH_SHARE * left_s)
        } else {
            self.deadline
        }
    }

    /// When a finalist's search that begins now must end, with this many workloads still to do.
    pub fn finalist_until(&self, now: f64, workloads: usize) -> f64 {
        now + SEARCH_SHARE * (self.deadline - now) / workloads as f64
    }

    /// Whether a start now would leave time for some trials before `until`.
    pub fn is_worth_starting(&self, now: f64, until: f64, states: &[CandidateState]) -> bool {
        now + startup_s(states) + self.shortest_search_s(states) < until
    }

    pub fn is_worth_screening(&self, now: f64, sweep: &Sweep, states: &[CandidateState]) -> bool {
        now + self.shortest_search_s(states) < self.screen_until(now, sweep, states)
    }

    fn shortest_search_s(&self, states: &[CandidateState]) -> f64 {
        let searched = states.iter().filter(|state| !state.trials.is_empty());
        let usual_search_s =
            mean(searched.map(|state| state.server_s - state.starting_s)).unwrap_or(0.0);
        (0.3 * usual_search_s).min(0.1 * self.limit_s)
    }
}

fn startup_s(states: &[CandidateState]) -> f64 {
    mean(states.iter().filter_map(CandidateState::startup_s)).unwrap_or(0.0)
}

/// A short and a long guess at the sweep's wall time with `slots` servers at once, before anything is measured.
/// `launches` is the number of starts that would cover every candidate.
pub fn expected_duration_s(sweep: &Sweep, slots: usize, launches: usize) -> (f64, f64) {
    let valid = sweep
        .candidates
        .iter()
        .filter(|candidate| candidate.invalid.is_none())
        .count() as f64;
    // `auto` seldom needs all of its starts, screens a few variants on each, and makes most of them one after another.
    let servers = sweep.server_names().len();
    let (valid, launches, slots) = match &sweep.auto {
        Some(auto) => (
            (3 * servers * auto.max_starts.min(7)) as f64,
            servers * auto.max_starts.min(7),
            slots.min(2 * servers),
        ),
        None => (valid, launches, slots),
    };
    let started = if sweep.search.strategy == Strategy::Guided && sweep.auto.is_none() {
        valid.min(5.0 * servers as f64 + 0.1 * valid)
    } else {
        valid
    };
    let starts = started.min(launches as f64).max(1.0);
    let side_by_side = starts.min(slots.max(1) as f64);
    let start_rounds = (starts / side_by_side).ceil();
    // A finalist is searched once more.
    let search_rounds = (started / side_by_side).ceil() + f64::from((launches as f64) < valid);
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
        let total_s = start_rounds * start_s
            + search_rounds * workloads * trials * trial_s.min(longest_s)
            + servers as f64 * workloads * (start_s + confirm_s.min(2.0 * longest_s));
        total_s.min(sweep.time_limit_s.unwrap_or(f64::MAX))
    });
    (short, long)
}
