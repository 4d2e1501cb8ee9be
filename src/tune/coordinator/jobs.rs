//! What each job is asked to do.

use std::collections::BTreeMap;

use anyhow::Result;

use super::Coordinator;
use crate::domain::{Candidate, Event, Goal, Job, Status};
use crate::rate::Strategy;
use crate::report::Summary;
use crate::space::{best_lossless, ranking, wrongly_pruned};
use crate::tune::Executor;
use crate::vllm::{enable_profiler, flags, variables};

fn confirm_whoever_leads(job: &mut Job) {
    for task in &mut job.tasks {
        task.rate_to_beat = None;
    }
}

impl<E: Executor> Coordinator<'_, E> {
    pub(super) fn has_time_to_search(&self) -> bool {
        let (Some(timetable), states) = (&self.timetable, &self.run.states) else {
            return true;
        };
        let has_leader = !ranking(self.candidates(), states, 0).is_empty();
        let until = if has_leader || !self.running.is_empty() {
            timetable.search_until(self.run.sweep(), states)
        } else {
            timetable.deadline
        };
        timetable.is_worth_starting(self.workspace.clock.now(), until, states)
    }

    /// A confirmation on the server that is already up saves a start, but is wasted if a later candidate wins.
    pub(super) fn confirm_within_s(&self, index: usize, queued: usize) -> f64 {
        let states = &self.run.states;
        let is_last = match self.workspace.sweep.auto {
            Some(_) => self.spare_starts() <= 1,
            None => {
                queued == 1
                    && (self.workspace.sweep.search.strategy == Strategy::Grid
                        || self.planner.is_surrounded(states, index))
            }
        };
        let quiet = self.running.is_empty() && (is_last || self.executor.slots(1) == 1);
        match states.iter().find_map(|state| state.startup_s()) {
            _ if !quiet || self.workspace.sweep.confirm_full_node => 0.0,
            _ if self.candidate(index).only_compared
                || !states[index].before_recheck.is_empty() =>
            {
                0.0
            }
            // An earlier run's winner usually wins again.
            _ if is_last || self.planner.won_before(index) => f64::MAX,
            startup_s => (0.6 * startup_s.unwrap_or(0.0)).max(1e-3),
        }
    }

    pub(super) fn job(&mut self, index: usize, workloads: Vec<usize>, goal: Goal) -> Job {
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
                && no_larger(flags::MAX_SEQS)
                && no_larger(flags::MAX_TOKENS)
        };
        let needed = self
            .candidates()
            .iter()
            .zip(states)
            .filter(|(other, state)| state.launch.is_none() && smaller(other))
            .filter_map(|(_, state)| state.memory_utilization);
        let now = self.workspace.clock.now();
        let search_until = match (&self.timetable, goal) {
            (Some(timetable), Goal::Search) => {
                Some(timetable.search_until(self.run.sweep(), states))
            }
            _ => None,
        };
        Job {
            candidate: candidate.clone(),
            tasks: workloads
                .into_iter()
                .map(|workload| self.planner.task(states, index, workload, goal))
                .collect(),
            memory_ceiling: needed
                .chain(self.workspace.sweep.memory_ceiling)
                .reduce(f64::min),
            version: if self.sweeps_release() {
                None
            } else {
                self.run.first_info(|info| info.version.clone())
            },
            launch: None,
            variants: Vec::new(),
            search_until: search_until.filter(|until| *until > now),
            time_limit_s: self.timetable.as_ref().map(|timetable| timetable.limit_s),
            deadline: self.timetable.as_ref().map(|timetable| timetable.deadline),
            profile_rate: None,
            scoring: self.scoring(index, goal),
            least_score: self
                .workspace
                .sweep
                .quality
                .as_ref()
                .and_then(|quality| quality.least_score(self.candidates(), states)),
        }
    }

    /// What follows once nothing is left to search.
    pub(super) async fn closing_job(&mut self) -> Result<Option<(usize, Job)>> {
        if let Some(job) = self.revival() {
            return Ok(Some(job));
        } else if let Some(index) = self.simplification().await? {
            let workloads = (0..self.workspace.demands.len()).collect();
            return Ok(Some((index, self.job(index, workloads, Goal::Confirm))));
        } else if self.starts_left() == 0 {
            return self.pass_over_unproven().map(|()| None);
        }
        Ok(self
            .confirmation()
            .or_else(|| self.compromise())
            .or_else(|| self.lossless()))
    }

    /// What the sweep no longer lists must not be deployed.
    pub(super) fn set_aside_compared(&mut self) -> Result<()> {
        for index in 0..self.run.states.len() {
            let is_ranked = (0..self.workspace.demands.len())
                .any(|workload| self.run.states[index].ranked(workload).is_some());
            if self.candidate(index).only_compared
                && is_ranked
                && !self.variants.contains_key(&index)
            {
                let reason = "the reference run's winner, which the sweep no longer lists; measured only for the comparison".to_owned();
                self.append(
                    index,
                    Event::SetAside {
                        status: Status::Pruned,
                        reason,
                    },
                )?;
            }
        }
        Ok(())
    }

    /// A swept variable such as PATH may well choose between releases.
    fn sweeps_release(&self) -> bool {
        self.workspace.sweep.swept_keys().iter().any(|key| {
            key.strip_prefix("env.")
                .is_some_and(|name| !variables::is_own(name))
        })
    }

    /// Only a sweep of one workload prunes.
    fn revival(&mut self) -> Option<(usize, Job)> {
        let hopeful = wrongly_pruned(self.candidates(), &self.run.states, 0);
        let index = hopeful
            .into_iter()
            .find(|index| !self.revived.contains(index) && self.has_start_for(*index))?;
        if !self.has_time_to_search() {
            self.out_of_time = true;
            return None;
        }
        self.revived.insert(index);
        Some((index, self.job(index, vec![0], Goal::Search)))
    }

    /// The next leader that has yet to pass its confirmation.
    fn confirmation(&mut self) -> Option<(usize, Job)> {
        let mut unconfirmed: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for workload in 0..self.workspace.demands.len() {
            let leader = ranking(self.candidates(), &self.run.states, workload)
                .first()
                .copied();
            if let Some(leader) =
                leader.filter(|leader| self.run.states[*leader].confirmed(workload).is_none())
            {
                unconfirmed.entry(leader).or_default().push(workload);
            }
        }
        // A job that added no trial of use would add none the next time either.
        let leaders = unconfirmed.len();
        unconfirmed.retain(|index, _| self.confirming.get(index) != Some(&self.progress(*index)));
        self.out_of_time |= self.timetable.is_some() && unconfirmed.len() < leaders;
        let (index, workloads) = unconfirmed.pop_first()?;
        if !self.has_time_to_start(index) {
            self.out_of_time = true;
            return None;
        }
        self.confirming.insert(index, self.progress(index));
        if self.shared_setting() == Some(index) {
            return Some((index, self.job_for_all_workloads(index)));
        }
        let mut job = self.job(index, workloads.clone(), Goal::Confirm);
        // A finalist that falls behind leaves the confirmation to the next, but after the last start there is none.
        if self.starts_left() == 1 {
            confirm_whoever_leads(&mut job);
        }
        // Its own start ends what its screening counted for, also where it does not lead.
        let others = self
            .screened_workloads(index)
            .into_iter()
            .filter(|workload| !workloads.contains(workload));
        job.tasks.extend(others.map(|workload| {
            self.planner
                .task(&self.run.states, index, workload, Goal::Search)
        }));
        Some((index, job))
    }

    fn screened_workloads(&self, index: usize) -> Vec<usize> {
        (0..self.workspace.demands.len())
            .filter(|workload| self.run.states[index].found_on(*workload).is_some())
            .collect()
    }

    /// The best candidate for all workloads together, where there are several.
    fn shared_setting(&self) -> Option<usize> {
        let summary = (self.workspace.demands.len() > 1).then(|| Summary::of(self.run))?;
        let best = &summary.overall()?.0.candidate.id;
        self.candidates()
            .iter()
            .position(|candidate| candidate.id == *best)
    }

    fn unconfirmed_workloads(&self, index: usize) -> Vec<usize> {
        (0..self.workspace.demands.len())
            .filter(|workload| self.run.states[index].confirmed(*workload).is_none())
            .collect()
    }

    /// It is deployed whoever leads, so it has no rate to beat.
    fn job_for_all_workloads(&mut self, index: usize) -> Job {
        let mut job = self.job(index, self.unconfirmed_workloads(index), Goal::Confirm);
        confirm_whoever_leads(&mut job);
        job
    }

    /// The shared setting may lead no workload, and needs a confirmed rate for each all the same.
    fn compromise(&mut self) -> Option<(usize, Job)> {
        let index = self
            .shared_setting()
            .filter(|index| !self.unconfirmed_workloads(*index).is_empty())?;
        if !self.has_time_to_start(index)
            || self.confirming.insert(index, self.progress(index)) == Some(self.progress(index))
        {
            self.out_of_time |= self.timetable.is_some();
            return None;
        }
        Some((index, self.job_for_all_workloads(index)))
    }

    /// Whoever may not change the model's answers deploys this one, so it is confirmed too. It gets one start.
    fn lossless(&mut self) -> Option<(usize, Job)> {
        let (candidates, states) = (self.candidates(), &self.run.states);
        let index = best_lossless(candidates, states, 0).filter(|index| {
            states[*index].confirmed(0).is_none() && self.has_time_to_start(*index)
        })?;
        if std::mem::replace(&mut self.has_tried_lossless, true) {
            return None;
        }
        Some((index, self.job_for_all_workloads(index)))
    }

    fn progress(&self, index: usize) -> usize {
        self.run.states[index]
            .trials
            .iter()
            .filter(|trial| !trial.was_cut_short())
            .count()
    }

    pub(super) fn has_time_to_start(&self, index: usize) -> bool {
        let ready_at =
            self.workspace.clock.now() + self.run.states[index].startup_s().unwrap_or(0.0);
        self.timetable
            .as_ref()
            .is_none_or(|timetable| ready_at + 1.0 < timetable.deadline)
    }

    /// The winner once more, with whichever way of switching the profiler on its release has.
    pub(super) fn profiling(&mut self, done: &mut bool) -> Option<(usize, Job)> {
        let index = *ranking(self.candidates(), &self.run.states, 0).first()?;
        if std::mem::replace(done, true)
            || self.run.states[index].profiled == Some(true)
            || !self.has_time_to_start(index)
            || self.starts_left() == 0
        {
            return None;
        }
        let rate = self.run.states[index].confirmed(0)?;
        let mut job = Job {
            profile_rate: Some(rate),
            search_until: None,
            ..self.job(index, vec![0], Goal::Search)
        };
        let dir = std::path::absolute(self.workspace.folder.path.join("profile"))
            .ok()?
            .display()
            .to_string();
        let version = self.run.first_info(|info| info.version.clone());
        enable_profiler(&mut job.candidate, version.as_deref(), dir);
        Some((index, job))
    }
}
