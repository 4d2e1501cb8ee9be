//! Where a run stands, from its folder alone.

use serde::Serialize;

use crate::conclude::standings;
use crate::domain::{CandidateState, Ending, text};
use crate::policy::time_left::{expected_candidates, is_done, seconds_left};
use crate::rate::Strategy;
use crate::store::Run;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Running,
    Ended,
    /// Its process is gone, and left no word of an end.
    Dead,
}

#[derive(Serialize)]
struct Best {
    candidate: String,
    max_rate: f64,
    recommended_rate: Option<f64>,
}

#[derive(Serialize)]
struct Slot {
    candidate: String,
    gpus: Vec<String>,
    doing: String,
    seconds: f64,
}

#[derive(Serialize)]
pub struct Standing {
    state: State,
    ending: Option<Ending>,
    pub done: usize,
    pub total: usize,
    /// Only a grid knows how many candidates it will measure.
    total_is_exact: bool,
    slots: Vec<Slot>,
    /// For the first workload.
    best: Option<Best>,
    seconds_left: Option<f64>,
    simulated: bool,
}

fn doing(run: &Run, state: &CandidateState) -> String {
    let trial = state.trials.len() + 1;
    match state.launch {
        _ if state.is_starting() => "starting".to_owned(),
        Some(_) => format!("searching on a shared server, trial {trial}"),
        None if is_done(run, state) => format!("confirming, trial {trial}"),
        None => format!("searching, trial {trial}"),
    }
}

impl Standing {
    /// `is_live` says whether a process works on it. `now` is in seconds since the Unix epoch.
    pub fn of(run: &Run, is_live: bool, now: f64) -> Standing {
        let (candidates, states) = (&run.sweep().candidates, &run.states);
        let state = match &run.ending {
            Some(_) => State::Ended,
            None if is_live => State::Running,
            None => State::Dead,
        };
        let holding = candidates
            .iter()
            .zip(states)
            .filter(|(_, it)| it.is_holding() && state == State::Running);
        let slots = holding.map(|(candidate, state)| Slot {
            candidate: candidate.id.clone(),
            gpus: state
                .info()
                .filter(|_| !state.is_starting())
                .map_or(Vec::new(), |info| info.gpus.clone()),
            doing: doing(run, state),
            seconds: (now - state.held_since).max(0.0).round(),
        });
        let best = standings(run, 0).first().and_then(|leader| {
            Some(Best {
                candidate: candidates[*leader].id.clone(),
                max_rate: states[*leader].ranked(0)?.rate,
                recommended_rate: states[*leader].confirmed(0),
            })
        });
        Standing {
            state,
            ending: run.ending.clone(),
            done: states.iter().filter(|state| is_done(run, state)).count(),
            total: expected_candidates(run),
            total_is_exact: run.sweep().search.strategy == Strategy::Grid || state == State::Ended,
            slots: slots.collect(),
            best,
            seconds_left: match state {
                State::Running => seconds_left(run, now).map(f64::round),
                State::Ended => Some(0.0),
                State::Dead => None,
            },
            simulated: run.sweep().is_simulated(),
        }
    }

    pub fn line(&self) -> String {
        let about = if self.total_is_exact { "" } else { "about " };
        let best = self.best.as_ref().map(|best| {
            format!(
                "; the best so far is {}, at {} req/s",
                best.candidate,
                text::figure(best.max_rate)
            )
        });
        let left = self
            .seconds_left
            .filter(|seconds| *seconds > 0.0)
            .map(|seconds| format!("; about {} left", text::duration(seconds)));
        format!(
            "{} of {about}{} done{}{}",
            self.done,
            text::count(self.total, "candidate"),
            best.unwrap_or_default(),
            left.unwrap_or_default()
        )
    }
}

impl std::fmt::Display for Standing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let state = match (self.state, &self.ending) {
            (State::Running, _) => "Running",
            (State::Dead, _) => "Dead, as no process holds it; `servetune resume` continues it",
            (_, Some(Ending::Complete)) => "Ended",
            _ => "Ended early; `servetune resume` continues it",
        };
        write!(
            f,
            "{state}{}\n{}",
            if self.simulated { " (SIMULATED)" } else { "" },
            self.line()
        )?;
        self.slots.iter().try_for_each(|slot| {
            let gpus = if slot.gpus.is_empty() {
                String::new()
            } else {
                format!(" on GPU {}", slot.gpus.join(","))
            };
            write!(
                f,
                "\n  {}{gpus}: {}, after {}",
                slot.candidate,
                slot.doing,
                text::duration(slot.seconds)
            )
        })
    }
}
