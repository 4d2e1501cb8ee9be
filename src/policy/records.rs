//! What follows from the journals without another trial.

use super::situation::Situation;
use crate::conclude::standings;
use crate::config::Target;
use crate::domain::{CandidateState, Event, ServerInfo, Status};
use crate::estimate::Change;
use crate::rate::TIE;
use crate::share::corrections;
use crate::space::StatedLimits;

type Fact = fn(&ServerInfo) -> Option<String>;

const IDENTITY: [(&str, Fact); 4] = [
    // In a cluster, a node or an image may export others than the submitter has.
    ("the environment", |info| {
        info.host.as_ref().map(|_| format!("{:?}", info.inherited))
    }),
    ("the engine", |info| {
        Some(format!("{} {}", info.engine, info.version.as_ref()?))
    }),
    ("the GPU", |info| info.gpu_model.clone()),
    ("the device", |info| info.device.clone()),
];

/// A server that we did not start may have been given other flags since.
const SETTINGS: [(&str, Fact); 4] = [
    ("its cap on sequences", |info| {
        Some(info.max_seqs?.to_string())
    }),
    ("its limit on the tokens in a step", |info| {
        Some(info.max_tokens?.to_string())
    }),
    ("its KV cache in tokens", |info| {
        Some(info.kv_tokens?.to_string())
    }),
    ("its number of GPUs", |info| {
        Some(info.replica_gpus?.to_string())
    }),
];

impl Situation {
    pub fn record_what_follows(&mut self) {
        if self.room.running.is_empty() {
            self.drop_outdated();
            self.correct_screened();
        }
        self.heed_stated_limits();
        self.enforce_quality();
        self.set_aside_compared();
    }

    fn other_server(&self) -> Option<String> {
        let carried = || {
            self.run
                .states
                .iter()
                .flat_map(|state| &state.ready[..state.carried_ready])
        };
        let is_url = matches!(self.sweep().target, Target::Url(_));
        let settings = SETTINGS.into_iter().filter(|_| is_url);
        IDENTITY
            .into_iter()
            .chain(settings)
            .find_map(|(name, fact)| {
                let now = self.run.first_info(fact)?;
                let seen: Vec<String> = carried().filter_map(|(info, _)| fact(info)).collect();
                let was = seen.first().filter(|_| !seen.contains(&now))?;
                Some(format!("{name} was {was} and is now {now}"))
            })
    }

    fn other_speed(&self) -> Option<String> {
        let states = self.candidates().iter().zip(&self.run.states);
        let mut pairs = states.flat_map(|(candidate, state)| {
            state
                .before_recheck
                .iter()
                .map(move |before| (candidate, state, before))
        });
        pairs.find_map(|(candidate, state, (workload, was))| {
            let Some(now) = &state
                .finding(*workload)
                .filter(|finding| !finding.cut_short)?
                .estimate
            else {
                return Some(format!("{} no longer meets the budget", candidate.id));
            };
            let change = Change::new(now.rate / was.rate, now.own_error.hypot(was.own_error));
            (change.low > TIE || change.high < -TIE).then(|| {
                format!(
                    "the machine's speed is another: {} changed by {change}",
                    candidate.id
                )
            })
        })
    }

    /// Drops what was carried over, once it is seen not to hold. No job may be running.
    fn drop_outdated(&mut self) {
        let outdated = |is: fn(&CandidateState) -> bool| {
            self.indices()
                .filter(|index| is(&self.run.states[*index]))
                .collect::<Vec<_>>()
        };
        let (reason, indices) = match (self.other_server(), self.other_speed()) {
            (Some(reason), _) => (
                reason,
                outdated(|state| state.carried_ready > 0 || state.carried_from.is_some()),
            ),
            (_, Some(reason)) => (reason, outdated(|state| state.carried_from.is_some())),
            _ => return,
        };
        if !indices.is_empty() {
            self.warn_once(format!(
                "the earlier run's evidence no longer holds, so it is measured again: {reason}"
            ));
        }
        for index in indices {
            self.append(index, Event::Outdated);
        }
    }

    /// No job may hold a screened candidate's journal.
    fn correct_screened(&mut self) {
        for workload in self.workloads() {
            for (index, factor) in corrections(self.candidates(), &self.run.states, workload) {
                self.append(index, Event::Corrected { workload, factor });
            }
        }
    }

    /// Rules out the candidates that are beyond a limit which vLLM has stated, also those that a launch has screened.
    fn heed_stated_limits(&mut self) {
        let stated = StatedLimits::of(self.candidates(), &self.run.states);
        let is_open = |index: &usize| {
            let state = &self.run.states[*index];
            let has_run =
                state.had_dedicated_server && !state.ready.is_empty() && state.launch.is_none();
            state.failure.is_none()
                && !has_run
                && self.candidate(*index).invalid.is_none()
                && !self.room.holds(*index)
        };
        let refused = self
            .indices()
            .filter(is_open)
            .filter_map(|index| Some((index, stated.refusal(self.candidate(index))?)));
        for (index, fault) in refused.collect::<Vec<_>>() {
            self.append(index, Event::Failed { fault });
        }
    }

    fn enforce_quality(&mut self) {
        let Some(quality) = self.sweep().quality.clone() else {
            return;
        };
        for index in self.indices() {
            let state = &self.run.states[index];

            let is_idle = state.starts == 0 && self.is_added(index)
                || self.candidate(index).invalid.is_some();
            if self.room.holds(index)
                || is_idle
                || state.failure.is_some()
                || state.set_aside.is_some()
            {
                continue;
            }
            if let Some(reason) =
                quality.objection(self.candidates(), &self.run.states, self.candidate(index))
            {
                self.append(
                    index,
                    Event::SetAside {
                        status: Status::LowQuality,
                        reason,
                    },
                );
            }
        }
    }

    /// What the sweep no longer lists must not be deployed.
    fn set_aside_compared(&mut self) {
        for index in self.indices() {
            let is_ranked = self
                .workloads()
                .any(|workload| self.run.states[index].ranked(workload).is_some());
            if self.candidate(index).only_compared && is_ranked && !self.room.holds(index) {
                let reason = "the reference run's winner, which the sweep no longer lists; measured only for the comparison".to_owned();
                self.append(
                    index,
                    Event::SetAside {
                        status: Status::Pruned,
                        reason,
                    },
                );
            }
        }
    }

    /// Reopens the best of the earlier run, if something that only this one has measured is about to displace it, or is compared with it as another server.
    pub fn recheck(&mut self) -> bool {
        let states = &self.run.states;
        let is_checked = |state: &CandidateState| !state.before_recheck.is_empty();
        let has_new_rival = self.room.others.as_ref().is_some_and(|it| it.have_new_rate);
        let displaced = |workload: usize| {
            let order = standings(&self.run, workload);
            let is_old = |index: &usize| {
                states[*index].carried_from.is_some() && states[*index].found_on(workload).is_none()
            };
            order
                .first()
                .filter(|leader| has_new_rival || states[**leader].carried_trials == 0)?;
            order.into_iter().find(is_old)
        };
        let due = self.workloads().find_map(displaced);
        let Some(index) = due.filter(|_| !states.iter().any(is_checked)) else {
            return false;
        };
        let id = &self.candidate(index).id;
        if !self.has_start_for(index) || !self.has_time_to_search() {
            let text = format!(
                "no start or time was left to measure {id} again, so the new leader may owe its place to a faster machine"
            );
            self.lacks_time |= !self.has_time_to_search();
            self.warn_once(text);
            return false;
        }
        self.append(index, Event::Recheck);
        true
    }
}
