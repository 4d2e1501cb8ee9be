//! The next candidate to search, and the variants that share its server.

use super::auto::Scope;
use super::decision::{Action, Assignment};
use super::failures::{common_failure, shares_cause};
use super::sharing::{most_variants, obstacle};
use super::situation::Situation;
use crate::domain::{Cause, Ending, Event, Fault, Goal, Job, JobKind, Sharing};
use crate::rate::Strategy;
use crate::share::{group, is_unsupported};

impl Situation {
    /// `None` if no candidate is worth a server, or none has room or time.
    pub fn search(&mut self) -> Option<Action> {
        while !self.room.full.contains(&1) {
            let mut queue = self.planner.queue(&self.run.states, &self.taken());
            queue.retain(|index| self.has_start_for(*index));
            let proposed = if queue.is_empty() {
                self.grow()
            } else {
                Vec::new()
            };
            queue.extend(&proposed);
            if let Some(cause) = common_failure(self.candidates(), &self.run.states, &queue) {
                let reason = format!("every candidate would fail alike: {cause}");
                return Some(Action::End(Ending::Abandoned(reason)));
            } else if !queue.is_empty() && !self.has_time_to_search() {
                self.lacks_time = true;
                return None;
            }
            let gpus = |index: &usize| self.candidate(*index).gpus();
            let fits = |index: &usize| {
                !self.room.full.contains(&gpus(index)) && !self.room.occupied.contains(&gpus(index))
            };
            let index = queue.iter().copied().find(fits)?;
            if let Some(fault) = self.known_failure(index) {
                self.append(index, Event::Failed { fault });
                continue;
            }
            let mut job = self.job(index, self.open_workloads(index), Goal::Search);
            let confirm_within_s = self.confirm_within_s(index, queue.len());
            for task in &mut job.tasks {
                task.confirm_within_s = confirm_within_s;
            }
            self.share(index, &mut job, &proposed);
            // No other server could confirm it.
            if self.starts_left() == 1 && job.launch.is_none() {
                job.tasks.iter_mut().for_each(|it| it.goal = Goal::Confirm);
            }
            queue.retain(|other| gpus(other) == gpus(&index));
            return Some(Action::Start(Box::new(Assignment {
                index,
                job,
                waiting: queue,
            })));
        }
        None
    }

    /// Under `auto`, adds the candidates for the next server, if one is worth it.
    fn grow(&mut self) -> Vec<usize> {
        let sweep = self.sweep();
        let scope = Scope {
            starts: self.spare_starts(),
            under_way: self.room.running.keys().copied().collect(),
            can_share: sweep.reuse_server
                && !is_unsupported(&self.run.states, Sharing::Start)
                && obstacle(sweep, self.candidate(0), &self.run.folder.path).is_none(),
            quality: sweep.quality.clone(),
        };
        let Some(proposal) = self.planner.propose(&self.run.states, &scope) else {
            return Vec::new();
        };
        if scope.starts == 0 {
            if self.room.running.is_empty() {
                let text = "auto.max-starts ended the search while changes were still worth trying";
                self.warn_once(text.to_owned());
            }
            return Vec::new();
        }
        for link in proposal.links {
            self.add(link);
        }
        let taken = self.taken();
        let members = proposal.members.into_iter().map(|member| self.add(member));
        members.filter(|index| !taken.contains(index)).collect()
    }

    fn is_waiting(&self, index: usize) -> bool {
        !self.room.holds(index)
            && !self.has_had(index, JobKind::Search)
            && !self.open_workloads(index).is_empty()
    }

    /// The fault that a start of this candidate would only repeat.
    fn known_failure(&self, index: usize) -> Option<Fault> {
        self.run
            .states
            .iter()
            .enumerate()
            .find_map(|(other, state)| {
                let (failed, fault) = (self.candidate(other), state.failure.as_ref()?);
                let is_known = fault.cause == Cause::Weights
                    && state.starts > 0
                    && shares_cause(failed, fault, self.candidate(index));
                is_known.then(|| Fault {
                    message: format!("not started, because of {}: {fault}", failed.id),
                    ..fault.clone()
                })
            })
    }

    /// A confirmation on the server that is already up saves a start, but is wasted if a later candidate wins.
    fn confirm_within_s(&self, index: usize, queued: usize) -> f64 {
        let states = &self.run.states;
        let is_last = match self.sweep().auto {
            Some(_) => self.spare_starts() <= 1,
            None => {
                queued == 1
                    && (self.sweep().search.strategy == Strategy::Grid
                        || self.planner.is_surrounded(states, index))
            }
        };
        let is_alone = self.sweep().servers.len() < 2;
        let quiet =
            self.room.all_jobs().count() == 0 && ((is_last && is_alone) || self.room.slots(1) == 1);
        match states.iter().find_map(|state| state.startup_s()) {
            _ if !quiet || self.sweep().confirm_full_node => 0.0,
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

    /// Has the job screen its candidate on a launch, if another candidate can share that. `proposed` are the
    /// candidates that `auto` means this start for.
    fn share(&self, index: usize, job: &mut Job, proposed: &[usize]) {
        let (sweep, states, candidate) = (self.sweep(), &self.run.states, self.candidate(index));
        if !sweep.reuse_server || candidate.features().scheduler_flag.is_some() {
            return;
        }
        let can_load_plugin = obstacle(sweep, candidate, &self.run.folder.path).is_none();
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
        // A rate that others are compared with must not be overrated.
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
            *other != index && self.is_waiting(*other) && !states[*other].had_dedicated_server
        });
        match launch.sharing {
            Sharing::Start => {
                let waiting = (0..states.len())
                    .filter(|other| self.is_waiting(*other))
                    .count();
                let free_slots = self
                    .room
                    .slots(candidate.gpus())
                    .saturating_sub(self.room.all_jobs().count());
                others.truncate(most_variants(sweep, waiting, free_slots) - 1);
                job.variants.clone_from(&others);
            }
            Sharing::CompileCache => others
                .extend((0..states.len()).filter(|other| states[*other].launch == Some(launch))),
        }
        if others.is_empty() || states[index].had_dedicated_server {
            job.variants.clear();
            return;
        }
        job.launch = Some(launch);
        job.tasks
            .iter_mut()
            .for_each(|task| (task.screens, task.confirm_within_s) = (true, 0.0));
    }
}
