//! Turns jobs into shared starts, and brings what finalists show back to the variants that were only screened.

use anyhow::Result;

use super::Coordinator;
use crate::domain::{Event, Fault, Job, Sharing};
use crate::share::{corrections, group};
use crate::tune::Executor;
use crate::tune::sharing::{most_variants, obstacle};

impl<E: Executor> Coordinator<'_, E> {
    fn is_waiting(&self, index: usize) -> bool {
        !self.taken.contains(&index)
            && !self
                .planner
                .open_workloads(index, &self.run.states[index])
                .is_empty()
    }

    /// Has the job screen its candidate on a launch, if another candidate can share that. `proposed` are the
    /// candidates that `auto` means this start for.
    pub(super) fn share(&self, index: usize, job: &mut Job, proposed: &[usize]) {
        let (sweep, states, candidate) =
            (self.run.sweep(), &self.run.states, self.candidate(index));
        if !sweep.reuse_server || candidate.scheduler_flag().is_some() {
            return;
        }
        let can_load_plugin = obstacle(sweep, candidate, &self.workspace.folder.path).is_none();
        let compiles = !candidate.is_eager()
            && self.run.first_info(|info| Some(info.can_share_compilation)) == Some(true);
        let ways = [
            can_load_plugin.then_some(Sharing::Start),
            compiles.then_some(Sharing::CompileCache),
        ];
        // `auto` may have added larger variants for another start.
        let variants = || {
            proposed
                .iter()
                .map(|member| self.candidate(*member).variant())
        };
        let bounds = match states[index].launch {
            _ if sweep.auto.is_none() => None,
            Some(launch) => Some((launch.seqs, launch.tokens)),
            None if proposed.len() < 2 => return,
            None => variants()
                .map(|it| it.seqs)
                .max()
                .zip(variants().map(|it| it.tokens).max()),
        };
        let is_within = |other: usize| {
            let own = self.candidate(other).variant();
            bounds.is_none_or(|(seqs, tokens)| own.seqs <= seqs && own.tokens <= tokens)
        };
        // A rate that others are compared with must not be flattered.
        let is_refused = |other: usize| {
            states[other]
                .failure
                .as_ref()
                .is_some_and(Fault::states_limit)
        };
        let may_screen = |other: usize| {
            !self.planner.is_reference(other) && is_within(other) && !is_refused(other)
        };
        let found = ways
            .into_iter()
            .flatten()
            .find_map(|sharing| group(&sweep.candidates, states, index, sharing, may_screen));
        let Some((launch, mut others)) = found else {
            return;
        };
        others.retain(|other| {
            *other != index && self.is_waiting(*other) && !states[*other].had_own_start
        });
        match launch.sharing {
            Sharing::Start => {
                let waiting = (0..states.len())
                    .filter(|other| self.is_waiting(*other))
                    .count();
                let free_slots = self
                    .executor
                    .slots(candidate.gpus())
                    .saturating_sub(self.running.len());
                others.truncate(most_variants(sweep, waiting, free_slots) - 1);
                job.variants.clone_from(&others);
            }
            Sharing::CompileCache => others
                .extend((0..states.len()).filter(|other| states[*other].launch == Some(launch))),
        }
        if others.is_empty() || states[index].had_own_start {
            job.variants.clear();
            return;
        }
        job.launch = Some(launch);
        job.tasks
            .iter_mut()
            .for_each(|task| (task.screens, task.confirm_within_s) = (true, 0.0));
    }

    /// No job may hold a screened candidate's journal.
    pub(super) fn correct_screened(&mut self) -> Result<()> {
        for workload in 0..self.workspace.demands.len() {
            for (index, factor) in corrections(self.candidates(), &self.run.states, workload) {
                self.append(index, Event::Corrected { workload, factor })?;
            }
        }
        Ok(())
    }
}
