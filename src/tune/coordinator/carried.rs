//! Under `--extend`: holds the evidence of an earlier run against the machine as it is now.

use anyhow::Result;

use super::Coordinator;
use crate::config::Target;
use crate::domain::{CandidateState, Event, ServerInfo};
use crate::estimate::Change;
use crate::rate::TIE;
use crate::space::ranking;
use crate::tune::{Executor, Update};

type Fact = fn(&ServerInfo) -> Option<String>;

const IDENTITY: [(&str, Fact); 4] = [
    // Under Slurm, a node's set-up may export others than the submitter has.
    ("the environment", |info| {
        info.host.as_ref().map(|_| format!("{:?}", info.inherited))
    }),
    ("vLLM", |info| info.version.clone()),
    ("the GPU", |info| info.gpu_model.clone()),
    ("the device", |info| info.device.clone()),
];

/// A server that we did not start may have been given other flags since.
const SETTINGS: [(&str, Fact); 4] = [
    ("its sequence cap", |info| Some(info.max_seqs?.to_string())),
    ("its token budget", |info| {
        Some(info.max_tokens?.to_string())
    }),
    ("its KV cache in tokens", |info| {
        Some(info.kv_tokens?.to_string())
    }),
    ("its number of GPUs", |info| {
        Some(info.replica_gpus?.to_string())
    }),
];

impl<E: Executor> Coordinator<'_, E> {
    fn other_server(&self) -> Option<String> {
        let carried = || {
            self.run
                .states
                .iter()
                .flat_map(|state| &state.ready[..state.carried_ready])
        };
        let is_url = matches!(self.workspace.sweep.target, Target::Url(_));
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
    pub(super) fn drop_outdated(&mut self) -> Result<()> {
        let outdated = |is: fn(&CandidateState) -> bool| {
            (0..self.run.states.len())
                .filter(|index| is(&self.run.states[*index]))
                .collect::<Vec<_>>()
        };
        let (reason, indices) = match (self.other_server(), self.other_speed()) {
            (Some(reason), _) => (
                reason,
                outdated(|state| state.carried_ready > 0 || state.carried_from.is_some()),
            ),
            (_, Some(reason)) => (reason, outdated(|state| state.carried_from.is_some())),
            _ => return Ok(()),
        };
        if !indices.is_empty() {
            self.warn_once(format!(
                "the earlier run's evidence no longer holds, so it is measured again: {reason}"
            ))?;
        }
        for index in indices {
            self.append(index, Event::Outdated)?;
            self.taken.remove(&index);
        }
        Ok(())
    }

    /// Reopens the best of the earlier run, if something that only this one has measured is about to displace it.
    pub(super) fn recheck(&mut self) -> Result<bool> {
        let states = &self.run.states;
        let is_checked = |state: &CandidateState| !state.before_recheck.is_empty();
        let displaced = |workload: usize| {
            let order = ranking(self.candidates(), states, workload);
            let is_old = |index: &usize| {
                states[*index].carried_from.is_some() && states[*index].found_on(workload).is_none()
            };
            order
                .first()
                .filter(|leader| states[**leader].carried_trials == 0)?;
            order.into_iter().find(is_old)
        };
        let due = (0..self.workspace.demands.len()).find_map(displaced);
        let Some(index) = due.filter(|_| !states.iter().any(is_checked)) else {
            return Ok(false);
        };
        let id = &self.candidate(index).id;
        if !self.has_start_for(index) || !self.has_time_to_search() {
            let text = format!(
                "no start or time was left to measure {id} again, so the new leader may owe its place to a faster machine"
            );
            self.out_of_time |= !self.has_time_to_search();
            return self.warn_once(text).map(|()| false);
        }
        self.workspace.tell(Update::Note(&format!(
            "{id}: measuring it again, to check that the machine is as fast as it was"
        )));
        self.append(index, Event::Recheck)?;
        self.taken.remove(&index);
        Ok(true)
    }
}
