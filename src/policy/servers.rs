//! The policy of a whole run. Each of its servers is searched and confirmed as if it were alone, and they take turns.

use super::decision::{Action, Decision, OtherServers, Room};
use super::planner::Planner;
use super::{next, variants};
use crate::conclude::{best_for_all, standings};
use crate::domain::{Ending, Job, JobKind, Task};
use crate::rate::Demand;
use crate::store::{Run, RunEvent};

/// Cheap to clone, so that it can work on another thread.
#[derive(Clone)]
pub struct Policy {
    /// By the server's name, which a run of one server lacks.
    planners: Vec<(Option<String>, Planner)>,
}

/// For each candidate of one server, its index in the whole run.
struct Places(Vec<usize>);

impl Places {
    fn own(&self, whole: &usize) -> Option<usize> {
        self.0.binary_search(whole).ok()
    }

    fn whole(&self, indices: &mut [usize]) {
        indices.iter_mut().for_each(|index| *index = self.0[*index]);
    }

    fn others(&self, run: &Run, room: &Room) -> OtherServers {
        let is_other = |index: &usize| self.own(index).is_none();
        let order = standings(run, 0);
        let jobs = room.running.iter().filter(|(first, _)| is_other(first));
        let is_new = |index: &usize| is_other(index) && run.states[*index].carried_trials == 0;
        OtherServers {
            jobs: jobs.map(|(_, (kind, _))| *kind).collect(),
            have_winner: order.first().is_some_and(is_other),
            have_new_rate: order.iter().any(is_new),
            shared_setting: best_for_all(run).and_then(|(index, _)| self.own(&index)),
        }
    }

    fn room(&self, run: &Run, whole: &Room) -> Room {
        let own = whole
            .running
            .iter()
            .filter_map(|(first, (kind, variants))| {
                let variants = variants.iter().filter_map(|it| self.own(it)).collect();
                Some((self.own(first)?, (*kind, variants)))
            });
        Room {
            running: own.collect(),
            others: (run.sweep().servers.len() > 1).then(|| self.others(run, whole)),
            ..whole.clone()
        }
    }

    /// Adds a decision about this server's candidates to `all`, and returns its action. The run had `known` candidates.
    fn merge(mut self, decision: Decision, all: &mut Decision, known: usize) -> Action {
        for mut event in decision.run_events {
            match &mut event {
                RunEvent::Added { .. } => {
                    let added = all
                        .run_events
                        .iter()
                        .filter(|it| matches!(it, RunEvent::Added { .. }));
                    self.0.push(known + added.count());
                }
                RunEvent::Predicted { candidate, .. } => *candidate = self.0[*candidate],
                _ => {}
            }
            all.run_events.push(event);
        }
        let events = decision.events.into_iter();
        all.events
            .extend(events.map(|(index, event)| (self.0[index], event)));
        let mut action = decision.action;
        if let Action::Start(assignment) = &mut action {
            assignment.index = self.0[assignment.index];
            self.whole(&mut assignment.waiting);
            self.whole(&mut assignment.job.variants);
        }
        action
    }
}

/// A cluster may give each job another model of GPU, and then the ranking would be one of the nodes.
fn mixed_gpus(run: &Run) -> Option<String> {
    let infos = run.states.iter().flat_map(|state| state.own_infos());
    let mut models = infos.filter_map(|info| info.gpu_model.as_ref());
    let first = models.next()?;
    let other = models.find(|model| *model != first)?;
    Some(format!(
        "candidates ran on {first} and on {other}, so their rates cannot be ranked together; \
         begin a new run on one model, with a --constraint in slurm.sbatch-args or a nodeSelector in the pod"
    ))
}

/// A server that cannot be started costs the others nothing.
fn joint_ending(mut endings: Vec<Ending>) -> Ending {
    if endings.contains(&Ending::TimeLimit) {
        Ending::TimeLimit
    } else if endings.contains(&Ending::Complete) {
        Ending::Complete
    } else {
        endings.pop().unwrap_or(Ending::Complete)
    }
}

impl Policy {
    pub fn new(run: &Run, demands: &[Demand]) -> Policy {
        let planner = |name| {
            let planner = Planner::new(&run.of_server(&name).0.header, demands);
            (name, planner)
        };
        Policy {
            planners: run
                .sweep()
                .server_names()
                .into_iter()
                .map(planner)
                .collect(),
        }
    }

    fn parts(&self, run: &Run) -> impl Iterator<Item = (&Planner, Run, Places)> {
        self.planners.iter().map(|(name, planner)| {
            let (part, places) = run.of_server(name);
            (planner, part, Places(places))
        })
    }

    /// The next step. It depends on nothing but its arguments, so a resumed run decides as an unbroken one does. A large
    /// sweep can keep it busy for a minute.
    pub fn next(&self, run: Run, room: Room) -> Decision {
        if let Some(reason) = mixed_gpus(&run) {
            return Decision::to(Action::End(Ending::Refused(reason)));
        }
        let (mut all, known) = (Decision::to(Action::Wait), run.states.len());
        let (mut endings, mut closing) = (Vec::new(), Vec::new());
        // Taking turns spreads a time limit and the machine's drift evenly.
        let mut parts: Vec<_> = self
            .parts(&run)
            .map(|it| (it.2.room(&run, &room), it))
            .collect();
        parts.sort_by_key(|(room, (_, part, _))| part.starts() + room.running.len());
        for (room, (planner, part, places)) in parts {
            let lacks_winner = room.others.as_ref().is_some_and(|it| it.have_winner);
            let decision = next::next(planner, part, room);
            if matches!(&decision.action, Action::Start(it) if it.job.kind != JobKind::Search) {
                closing.push((lacks_winner, places, decision));
                continue;
            }
            match places.merge(decision, &mut all, known) {
                Action::Wait => {}
                Action::End(ending) => endings.push(ending),
                action => return Decision { action, ..all },
            }
        }
        // No search is left. If there is time for only one confirmation, it is the winner's.
        if let Some((_, places, decision)) = closing.into_iter().min_by_key(|it| it.0) {
            all.action = places.merge(decision, &mut all, known);
        } else if endings.len() == self.planners.len() {
            all.action = Action::End(joint_ending(endings));
        }
        all
    }

    fn for_each_server(&self, run: &Run, decide: impl Fn(&Planner, Run) -> Decision) -> Decision {
        let mut all = Decision::to(Action::Wait);
        for (planner, part, places) in self.parts(run) {
            all.action = places.merge(decide(planner, part), &mut all, run.states.len());
        }
        all
    }

    /// The last entries of a run that ends, once no job is running.
    pub fn settle(&self, run: &Run, ending: &Ending) -> Decision {
        self.for_each_server(run, |planner, part| {
            next::settle(planner, part, ending.clone())
        })
    }

    /// What is expected of the listed candidates that were never started.
    pub fn predictions(&self, run: &Run) -> Vec<RunEvent> {
        let predict = |planner: &Planner, part: Run| Decision {
            run_events: next::predictions(planner, &part),
            ..Decision::to(Action::Wait)
        };
        self.for_each_server(run, predict).run_events
    }

    /// One of the job's variants, if any is still worth its time. `now` is in seconds since the Unix epoch.
    pub fn next_variant(&self, run: &Run, job: &Job, now: f64) -> Option<(usize, Vec<Task>)> {
        let (name, planner) = self
            .planners
            .iter()
            .find(|it| it.0 == job.candidate.server)?;
        let (part, places) = run.of_server(name);
        let places = Places(places);
        let own = Job {
            variants: job
                .variants
                .iter()
                .filter_map(|it| places.own(it))
                .collect(),
            ..job.clone()
        };
        let (index, tasks) = variants::next_variant(planner, &part, &own, now)?;
        Some((places.0[index], tasks))
    }
}
