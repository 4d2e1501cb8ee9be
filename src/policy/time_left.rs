//! How long a run still has to go, by what its candidates have taken so far.

use crate::conclude::ranking;
use crate::domain::{CandidateState, Purpose};
use crate::rate::{CONFIRM_REQUESTS, Strategy};
use crate::stats::sample::mean;
use crate::store::Run;

/// Work that has outlasted its estimate is taken to have this share of it left.
const OVERDUE: f64 = 0.15;
/// A confirmation runs below the capacity, and is sometimes repeated. Set on development seeds.
const CONFIRM_STRETCH: f64 = 1.2;
/// `sweep: auto` usually makes one more start, whatever it has made, for this many candidates. Set on development seeds.
const PER_AUTO_START: usize = 4;

/// Whether a search has come to an end for each workload.
pub fn is_done(run: &Run, state: &CandidateState) -> bool {
    state.open_workloads(run.sweep().workloads.len()).count() == 0
}

/// Whether some job ended before its candidate's search did, which only a time limit brings about.
pub fn has_unfinished_search(run: &Run) -> bool {
    let mut states = run.states.iter().enumerate();
    states.any(|(index, state)| run.jobs_of(index).count() > 0 && !is_done(run, state))
}

/// The candidates that will have been measured in the end. Only a grid's are known; the rest are usual numbers.
pub fn expected_candidates(run: &Run) -> usize {
    let (sweep, begun) = (
        run.sweep(),
        run.states.iter().filter(|state| state.entries > 0).count(),
    );
    let valid = sweep
        .candidates
        .iter()
        .filter(|it| it.invalid.is_none())
        .count();
    let is_closing = run.states.iter().any(|state| {
        state.had_dedicated_server && state.screening(0).is_some() && state.carried_from.is_none()
    });
    match &sweep.auto {
        _ if sweep.search.strategy == Strategy::Grid => valid,
        _ if run.ending.is_some() || is_closing => begun,
        Some(auto)
            if run.starts() + auto.reserved_starts(sweep.workloads.len())
                >= auto.max_starts * sweep.server_names().len() =>
        {
            begun
        }
        Some(_) => begun + PER_AUTO_START,
        None => valid
            .min(5 * sweep.server_names().len() + valid / 10)
            .max(begun),
    }
}

/// `now` is in seconds since the Unix epoch. Absent until a trial has ended.
pub fn seconds_left(run: &Run, now: f64) -> Option<f64> {
    let (sweep, states) = (run.sweep(), &run.states);
    let start_s = mean(states.iter().filter_map(CandidateState::startup_s))?;
    let searched = |state: &CandidateState| {
        let own = &state.trials[state.carried_trials..];
        let confirming_s: f64 = own
            .iter()
            .filter(|trial| trial.plan.purpose == Purpose::Confirm)
            .map(|trial| trial.duration_s)
            .sum();
        let visits = 1.0 + f64::from(state.had_dedicated_server && state.screening(0).is_some());
        (!own.is_empty() && is_done(run, state))
            .then(|| (state.server_s - state.starting_s - confirming_s) / visits)
    };
    let mut searches_s: Vec<f64> = states.iter().filter_map(searched).collect();
    // The first search has no fit to begin from and may take several times as long, so the lower median counts.
    searches_s.sort_by(f64::total_cmp);
    let first = states
        .iter()
        .find(|state| state.is_holding() && state.trials.len() > state.carried_trials);
    let search_s = match searches_s.get(searches_s.len().saturating_sub(1) / 2) {
        Some(seconds) => *seconds,
        None => (now - first?.held_since - start_s).clamp(0.0, start_s.max(1.0)),
    };
    let left = |state: &CandidateState, whole_s: f64| {
        (whole_s - (now - state.held_since)).max(OVERDUE * whole_s)
    };
    let holding = || states.iter().filter(|state| state.is_holding());

    let waiting = expected_candidates(run).saturating_sub(
        states
            .iter()
            .filter(|state| state.is_holding() || is_done(run, state))
            .count(),
    ) as f64;
    let shares = holding().any(|state| state.launch.is_some());
    let starts_each = if sweep.auto.is_some() {
        1.0 / PER_AUTO_START as f64
    } else {
        f64::from(!shares)
    };
    let searching = holding().filter(|state| !is_done(run, state));
    let in_hand_s = searching.map(|state| {
        left(
            state,
            search_s + if state.launches() > 0 { start_s } else { 0.0 },
        )
    });
    let searches_s = (waiting * (search_s + starts_each * start_s) + in_hand_s.sum::<f64>())
        / holding().count().max(1) as f64;

    let closing_s = |workload: usize, server: &Option<String>| {
        let leader = ranking(&sweep.candidates, states, workload)
            .into_iter()
            .find(|index| sweep.candidates[*index].server == *server)
            .map(|index| &states[index])
            .or(first)?;
        let usual_s = || Some(CONFIRM_REQUESTS as f64 / leader.trials.last()?.judgement.throughput);
        let expected_s = leader.finding(workload).and_then(|it| it.confirm_s);
        let confirm_s =
            (CONFIRM_STRETCH * expected_s.or_else(usual_s)?).min(2.0 * sweep.search.max_trial_s);
        // On its first start or as a finalist, it has a search before the confirmation.
        let has_search =
            leader.screening(workload).is_some() || (leader.is_holding() && leader.starts == 1);
        let whole_s = start_s + confirm_s + if has_search { search_s } else { 0.0 };
        match leader.confirmed(workload) {
            Some(_) => None,
            None if leader.is_holding() && leader.launch.is_none() && waiting == 0.0 => {
                Some(left(leader, whole_s))
            }
            None => Some(whole_s),
        }
    };
    let mut whole_s = searches_s;
    for server in sweep.server_names() {
        let workloads = 0..sweep.workloads.len();
        whole_s += workloads
            .filter_map(|it| closing_s(it, &server))
            .sum::<f64>();
    }
    let allowed_s = sweep
        .time_limit_s
        .map(|limit_s| run.created_at + limit_s - now);
    Some(
        allowed_s
            .filter(|seconds| *seconds > 0.0)
            .map_or(whole_s, |seconds| seconds.min(whole_s)),
    )
}
