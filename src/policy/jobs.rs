//! What each job is asked to do.

use super::situation::Situation;
use crate::domain::{Candidate, Goal, Job, JobKind, Scoring};
use crate::engine::Knob;
use crate::engine::variables;
use crate::space::Quality;

impl Situation {
    pub fn job(&self, index: usize, workloads: Vec<usize>, goal: Goal) -> Job {
        let (candidate, states) = (self.candidate(index), &self.run.states);
        // Larger limits need more memory outside the KV cache, so they cannot survive what smaller ones did not.
        let smaller = |other: &Candidate| {
            let no_larger = |flag| {
                other
                    .number(flag)
                    .zip(candidate.number(flag))
                    .map_or(other.number(flag) == candidate.number(flag), |(a, b)| {
                        a <= b
                    })
            };
            other.same_apart_from_limits(candidate)
                && no_larger(Knob::MaxSeqs)
                && no_larger(Knob::MaxTokens)
        };
        let needed = self
            .candidates()
            .iter()
            .zip(states)
            .filter(|(other, state)| state.launch.is_none() && smaller(other))
            .filter_map(|(_, state)| state.memory_utilization);
        let now = self.room.now;
        let search_until = match (&self.room.timetable, goal) {
            (Some(timetable), Goal::Search) => Some(timetable.search_until(self.sweep(), states)),
            _ => None,
        };
        Job {
            candidate: candidate.clone(),
            kind: JobKind::Search,
            tasks: workloads
                .into_iter()
                .map(|workload| self.planner.task(states, index, workload, goal))
                .collect(),
            memory_ceiling: needed.chain(self.sweep().memory_ceiling).reduce(f64::min),
            version: if self.sweeps_release() {
                None
            } else {
                self.run.first_info(|info| info.version.clone())
            },
            launch: None,
            variants: Vec::new(),
            search_until: search_until.filter(|until| *until > now),
            time_limit_s: self
                .room
                .timetable
                .as_ref()
                .map(|timetable| timetable.limit_s),
            deadline: self
                .room
                .timetable
                .as_ref()
                .map(|timetable| timetable.deadline),
            profile_rate: None,
            scoring: self.scoring(index, goal),
            least_score: self
                .sweep()
                .quality
                .as_ref()
                .and_then(|quality| quality.least_score(self.candidates(), states)),
        }
    }

    /// A swept variable such as PATH may well choose between releases.
    fn sweeps_release(&self) -> bool {
        self.sweep().swept_keys().iter().any(|key| {
            key.strip_prefix("env.")
                .is_some_and(|name| !variables::is_own(name))
        })
    }

    fn scoring(&self, index: usize, goal: Goal) -> Scoring {
        let (sweep, candidate) = (self.sweep(), self.candidate(index));
        let is_unknown =
            || Quality::score_for(self.candidates(), &self.run.states, candidate).is_none();
        if sweep.quality.is_none() || !(candidate.baseline || candidate.needs_score()) {
            Scoring::Never
        } else if candidate.baseline || goal == Goal::Confirm {
            Scoring::AtOnce
        } else if sweep.auto.is_some() && is_unknown() {
            Scoring::IfLeading
        } else {
            Scoring::BeforeConfirming
        }
    }
}
