//! The jobs that follow the search: second chances, confirmations and the profile.

use std::collections::BTreeMap;

use super::decision::Assignment;
use super::situation::Situation;
use crate::conclude::{best_for_all, best_lossless, unproven_leaders, wrongly_pruned};
use crate::domain::{Event, Goal, Job, JobKind, Status};

fn confirm_whoever_leads(job: &mut Job) {
    for task in &mut job.tasks {
        task.rate_to_beat = None;
    }
}

fn assign(index: usize, kind: JobKind, job: Job) -> Option<Assignment> {
    let waiting = vec![index];
    Some(Assignment {
        index,
        job: Job { kind, ..job },
        waiting,
    })
}

impl Situation {
    pub fn closing_job(&mut self) -> Option<Assignment> {
        if let Some(assignment) = self.revival().or_else(|| self.simplification()) {
            return Some(assignment);
        } else if self.starts_left() == 0 {
            self.pass_over_unproven();
            return None;
        }
        self.confirmation()
            .or_else(|| self.compromise())
            .or_else(|| self.lossless())
            .or_else(|| self.profiling())
    }

    /// It goes on before the search looks at what the finalist has shown so far, as it would have without the interruption.
    pub fn interrupted_confirmation(&mut self) -> Option<Assignment> {
        let was_interrupted = |index: usize| {
            self.run.states[index].was_finalist
                && self.run.jobs_of(index).all(|kind| kind == JobKind::Search)
        };
        let mut leaders = self.workloads().filter_map(|it| self.leader(it));
        let is_due = self.room.all_jobs().count() == 0 && leaders.any(was_interrupted);
        (is_due && self.starts_left() > 0).then(|| self.confirmation())?
    }

    /// Only a sweep of one workload prunes.
    fn revival(&mut self) -> Option<Assignment> {
        let mut hopeful = wrongly_pruned(self.candidates(), &self.run.states, 0).into_iter();
        let index = hopeful.find(|index| {
            !self.has_had(*index, JobKind::SecondChance) && self.has_start_for(*index)
        })?;
        if !self.has_time_to_search() {
            self.lacks_time = true;
            return None;
        }
        assign(
            index,
            JobKind::SecondChance,
            self.job(index, vec![0], Goal::Search),
        )
    }

    /// A leader needs a server for its confirmation anyway, so a simpler one that ties with it costs none more.
    fn simplification(&mut self) -> Option<Assignment> {
        let workloads = self.workloads().len();
        let finalists = workloads + usize::from(workloads > 1) + usize::from(self.sweep().profile);
        if self.starts_left() <= finalists || !self.has_time_to_search() {
            return None;
        }
        let index = self.add(self.planner.simplify(&self.run.states)?);
        if self.has_had(index, JobKind::SecondChance) {
            return None;
        }
        let job = self.job(index, self.workloads().collect(), Goal::Confirm);
        assign(index, JobKind::SecondChance, job)
    }

    fn pass_over_unproven(&mut self) {
        for workload in self.workloads() {
            for index in unproven_leaders(&self.run, workload) {
                let reason = "auto.max-starts left no start to confirm it".to_owned();
                let status = Status::Unfinished;
                self.append(index, Event::SetAside { status, reason });
            }
        }
    }

    /// `None` without the time for it, or if its last confirmation added no trial of use and so the next would not.
    fn another_confirmation(&mut self, index: usize) -> Option<JobKind> {
        let trials = self.run.states[index].trials.iter();
        let after_trials = trials.filter(|trial| !trial.was_cut_short()).count();
        let kind = JobKind::Confirmation { after_trials };
        let is_possible = !self.has_had(index, kind) && self.has_time_to_start(index);
        self.lacks_time |= !is_possible;
        is_possible.then_some(kind)
    }

    /// The next leader that has yet to pass its confirmation.
    fn confirmation(&mut self) -> Option<Assignment> {
        let mut unconfirmed: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
        for workload in self.workloads() {
            if let Some(leader) = self.leader(workload)
                && self.run.states[leader].confirmed(workload).is_none()
            {
                unconfirmed.entry(leader).or_default().push(workload);
            }
        }
        let (index, kind, workloads) = unconfirmed.into_iter().find_map(|(index, workloads)| {
            Some((index, self.another_confirmation(index)?, workloads))
        })?;
        if self.shared_setting() == Some(index) {
            return assign(index, kind, self.job_for_all_workloads(index));
        }
        let mut job = self.job(index, workloads.clone(), Goal::Confirm);
        // A finalist that falls behind leaves the confirmation to the next, but after the last start there is none.
        if self.starts_left() == 1 {
            confirm_whoever_leads(&mut job);
        }
        // A dedicated server ends what its screening counted for, also where it does not lead.
        let states = &self.run.states;
        let others = self
            .workloads()
            .filter(|it| states[index].found_on(*it).is_some() && !workloads.contains(it));
        job.tasks
            .extend(others.map(|it| self.planner.task(states, index, it, Goal::Search)));
        assign(index, kind, job)
    }

    /// The best candidate for all workloads together, where there are several.
    fn shared_setting(&self) -> Option<usize> {
        match &self.room.others {
            _ if self.workloads().len() == 1 => None,
            Some(others) => others.shared_setting,
            None => Some(best_for_all(&self.run)?.0),
        }
    }

    fn unconfirmed_workloads(&self, index: usize) -> Vec<usize> {
        self.workloads()
            .filter(|workload| self.run.states[index].confirmed(*workload).is_none())
            .collect()
    }

    /// It is deployed whoever leads, so it has no rate to beat.
    fn job_for_all_workloads(&self, index: usize) -> Job {
        let mut job = self.job(index, self.unconfirmed_workloads(index), Goal::Confirm);
        confirm_whoever_leads(&mut job);
        job
    }

    /// The shared setting may lead no workload, and needs a confirmed rate for each all the same.
    fn compromise(&mut self) -> Option<Assignment> {
        let index = self
            .shared_setting()
            .filter(|index| !self.unconfirmed_workloads(*index).is_empty())?;
        let kind = self.another_confirmation(index)?;
        assign(index, kind, self.job_for_all_workloads(index))
    }

    /// Whoever may not change the model's answers deploys this one, so it is confirmed too. That gets one start.
    fn lossless(&self) -> Option<Assignment> {
        let index = best_lossless(&self.run, 0)?;
        if self.run.states[index].confirmed(0).is_some()
            || !self.has_time_to_start(index)
            || self
                .indices()
                .any(|any| self.has_had(any, JobKind::Lossless))
        {
            return None;
        }
        assign(index, JobKind::Lossless, self.job_for_all_workloads(index))
    }

    /// The winner once more, with whichever way of switching the profiler on its release has.
    fn profiling(&self) -> Option<Assignment> {
        let is_beaten = self.room.others.as_ref().is_some_and(|it| it.have_winner);
        let index = self
            .leader(0)
            .filter(|_| self.sweep().profile && !is_beaten)?;
        let state = &self.run.states[index];
        if self.has_had(index, JobKind::Profile)
            || state.profiled == Some(true)
            || !self.has_time_to_start(index)
        {
            return None;
        }
        let mut job = Job {
            profile_rate: Some(state.confirmed(0)?),
            search_until: None,
            ..self.job(index, vec![0], Goal::Search)
        };
        let dir = std::path::absolute(self.run.folder.path.join("profile")).ok()?;
        let version = self.run.first_info(|info| info.version.clone());
        job.candidate.engine().enable_profiler(
            &mut job.candidate,
            version.as_deref(),
            dir.display().to_string(),
        );
        assign(index, JobKind::Profile, job)
    }
}
