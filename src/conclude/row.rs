//! Where one candidate stands under one workload.

use crate::config::Target;
use crate::domain::{
    Basis, Candidate, CandidateState, Estimate, Launch, Limit, Purpose, Sharing, Status, Trial,
    Verdict,
};
use crate::domain::{Fleet, Loads};
use crate::engine::Knob::Memory;
use crate::model::{Constants, Speed};
use crate::predict::{Interval, Prediction, gain_in_fleet};
use crate::share::same_server;
use crate::store::{Folder, Run};

pub struct Row<'a> {
    pub run: &'a Run,
    /// Its places among the run's candidates and workloads.
    pub index: usize,
    pub workload: usize,
    pub candidate: &'a Candidate,
    pub state: &'a CandidateState,
    pub rank: Option<usize>,
    pub status: Status,
    pub estimate: Option<Estimate>,
    pub recommended: Option<f64>,
    pub tied: Option<bool>,
    pub trial: Option<&'a Trial>,
    /// Absent unless it was measured only on a shared server.
    pub found_on: Option<Launch>,
    /// In rate per GPU, as a percentage.
    pub gain_over_baseline: Option<f64>,
    /// Whether it may change answers, and `quality.command` has yet to compare them with the baseline's.
    pub awaits_score: bool,
    /// Those of its whole fleet at the target rate.
    pub fleet_gpus: Option<u64>,
    /// Of all that was measured together. Absent for a server by URL, if neither it nor the sweep says.
    pub known_gpus: Option<u32>,
    /// The name of the folder of the run that measured it.
    pub measured_in: Option<String>,
    pub note: String,
}

/// The status, the rate, and the notes that explain them.
fn standing(run: &Run, index: usize, workload: usize) -> (Status, Option<Estimate>, Vec<String>) {
    let (candidate, state) = (&run.sweep().candidates[index], &run.states[index]);

    match (&candidate.invalid, &state.failure, state.finding(workload)) {
        (Some(reason), ..) => (Status::Invalid, None, vec![reason.clone()]),
        (_, Some(fault), _) if fault.states_limit() => {
            (Status::Invalid, None, vec![fault.message.clone()])
        }
        (_, Some(fault), _) => (Status::Failed, None, vec![fault.message.clone()]),
        (.., Some(finding)) => (
            finding.status,
            finding.estimate.clone(),
            finding.notes.clone(),
        ),
        _ if state.starts > 0 => (
            Status::Unfinished,
            None,
            vec!["the run ended during its search".to_owned()],
        ),
        _ => {
            let predicted = |rate: &f64| Estimate {
                rate: *rate,
                basis: Basis::Predicted,
                ..Estimate::default()
            };
            (
                Status::Skipped,
                run.predictions.get(&(index, workload)).map(predicted),
                vec![
                    match same_server(&run.sweep().candidates, &run.states, index) {
                        Some(other) => format!(
                            "not started: no trial of {} came near this cap",
                            run.sweep().candidates[other].id
                        ),
                        None => "not started".to_owned(),
                    },
                ],
            )
        }
    }
}

fn notes_on_server(state: &CandidateState, workload: usize) -> Vec<String> {
    let (found_on, mut notes) = (state.found_on(workload), Vec::new());
    if found_on.is_some_and(|launch| launch.sharing == Sharing::CompileCache) {
        notes.push("measured with the buffers and graphs of larger limits".to_owned());
    }
    if let Some(screening) = found_on.and(state.screening(workload))
        && (screening.correction - 1.0).abs() >= 0.005
    {
        notes.push(format!(
            "corrected by {:+.0}% after what dedicated servers showed",
            100.0 * (screening.correction - 1.0)
        ));
    }
    notes.extend(
        state
            .memory_utilization
            .map(|share| format!("{Memory} {share}")),
    );
    if let Some(fault) = state.faults.last()
        && state.breakdowns > 0
        && state.failure.is_none()
    {
        notes.push(format!("restarted after: {fault}"));
    }
    notes.extend(
        state
            .carried_from
            .iter()
            .map(|dir| format!("measured in the run {}", Folder::at(dir).name())),
    );
    notes
}

impl<'a> Row<'a> {
    /// The row without its place in the ranking.
    pub fn new(run: &'a Run, index: usize, workload: usize) -> Row<'a> {
        let (candidate, state) = (&run.sweep().candidates[index], &run.states[index]);
        let (mut status, estimate, mut notes) = standing(run, index, workload);
        if let Some((set_aside, reason)) = &state.set_aside {
            status = *set_aside;
            notes.insert(0, reason.clone());
        }
        let awaits_score = run.sweep().quality.as_ref().is_some_and(|quality| {
            let least = quality.least_score(&run.sweep().candidates, &run.states);
            candidate.needs_score() && (least.is_none() || state.scored.is_none())
        });
        let trial = estimate.as_ref().and(best_trial(state, workload));
        if let Some(trial) = trial.filter(|trial| trial.judgement.under_sampled) {
            notes.push(format!(
                "its percentiles are under-sampled: {} requests",
                trial.judgement.judged
            ));
        }
        let found_on = state.found_on(workload);
        notes.extend(notes_on_server(state, workload));
        notes.extend(candidate.baseline.then(|| "the baseline".to_owned()));
        Row {
            run,
            index,
            workload,
            candidate,
            state,
            rank: None,
            status,
            estimate,
            recommended: None,
            tied: None,
            trial,
            found_on,
            gain_over_baseline: None,
            awaits_score,
            fleet_gpus: None,
            known_gpus: match &run.sweep().target {
                Target::Url(endpoint) => endpoint
                    .gpus_per_replica
                    .or(state.info().and_then(|info| info.replica_gpus))
                    .map(|gpus| gpus.saturating_mul(run.sweep().replicas() as u32)),
                _ => Some(candidate.gpus()),
            },
            measured_in: (state.starts > 0).then(|| {
                state
                    .carried_from
                    .as_ref()
                    .map_or(run.folder.clone(), Folder::at)
                    .name()
            }),
            note: notes.join("; "),
        }
    }

    pub fn rate(&self) -> Option<f64> {
        self.estimate.as_ref().map(|estimate| estimate.rate)
    }

    pub fn interval(&self) -> Option<(f64, f64)> {
        self.estimate
            .as_ref()
            .and_then(|estimate| estimate.low.zip(estimate.high))
    }

    /// Whether this limit is the first to give way, or is missed at any rate.
    pub fn is_bound_by(&self, limit: &Limit) -> bool {
        let finding = self.state.finding(self.workload);
        finding.is_some_and(|finding| finding.binding == Some(limit.key()))
    }

    /// Its trials under load, or if it had none, those of one request at a time.
    pub fn telling_trials(
        &self,
        workload: usize,
    ) -> impl Iterator<Item = &'a Trial> + Clone + use<'a> {
        let is_loaded = |trial: &Trial| trial.plan.purpose != Purpose::Alone;
        let had_load = self.state.trials_of(workload).any(is_loaded);
        self.state
            .trials_of(workload)
            .filter(move |trial| is_loaded(trial) == had_load)
    }

    /// The long trial that the recommended rate rests on.
    pub fn confirmation(&self, workload: usize) -> Option<&'a Trial> {
        self.recommended?;
        let passed = self.state.trials_of(workload).filter(|trial| {
            trial.plan.purpose == Purpose::Confirm && trial.judgement.verdict == Verdict::Pass
        });
        let rate = |trial: &Trial| trial.plan.load.rate().unwrap_or(trial.judgement.throughput);
        passed.max_by(|a, b| rate(a).total_cmp(&rate(b)))
    }

    pub fn gpus(&self) -> f64 {
        self.known_gpus
            .map_or(self.run.sweep().replicas() as f64, f64::from)
    }

    /// The share of its rate and of its GPUs that one replica has.
    pub fn replica_share(&self) -> f64 {
        1.0 / self.run.sweep().replicas() as f64
    }

    /// Its rate in another fleet than it was measured in, over the measured one, by its performance model.
    pub fn gain_in(&self, fleet: Option<Fleet>) -> Option<f64> {
        let named = &self.run.sweep().workloads[self.workload];
        if fleet == named.fleet {
            return Some(1.0);
        }
        let (fit, demand) = (
            self.state.finding(self.workload)?.fit.as_ref()?,
            self.run.demand(self.workload).ok()?,
        );
        let at = (
            self.rate()?,
            self.trial.map_or(0.0, |trial| trial.judgement.mean_e2el_s),
        );
        gain_in_fleet(&demand, fit, (fleet, named.logged.has_prefixes), at)
    }

    /// For an hour of one of its GPUs.
    pub fn price(&self) -> Option<f64> {
        let sweep = self.run.sweep();
        let prices = &sweep.capacity.as_ref()?.prices;
        let measured = self.state.info().and_then(|info| info.gpu_model.as_ref());
        let declared = sweep.hardware.as_ref().map(|it| &it.gpu);
        let profile = match &sweep.target {
            Target::Simulate(profile) => Some(profile),
            _ => None,
        };
        let mut names = [measured, declared, profile].into_iter().flatten();
        names
            .find_map(|gpu| prices.of_own(gpu))
            .or(prices.gpu_hour_cost)
    }

    /// The capacity that `predict` states for it, where a run has found one to set beside that.
    pub fn predicted(&self) -> Option<Interval> {
        let sweep = self.run.sweep();
        let sizes = sweep
            .sizes
            .as_ref()
            .filter(|it| it.device.has_known_speed() && sweep.search.loads == Loads::AnyRate)?;
        let speed = Speed {
            model: sizes.models.get(&self.candidate.model)?,
            device: &sizes.device,
            candidate: &self.resolved(),
            constants: Constants::of(self.candidate.engine),
        };
        let demand = self.run.demand(self.workload).ok()?;
        let prediction = Prediction::of(speed, &demand.traffic).ok()?;
        Some(prediction.interval(&demand, prediction.rate(&demand)))
    }

    pub fn rate_per_gpu(&self) -> Option<f64> {
        Some(self.rate()? / self.gpus())
    }

    pub fn metric(&self, name: &str) -> Option<f64> {
        self.trial?.metrics.get(name).copied()
    }

    pub fn tokens_per_gpu(&self) -> Option<f64> {
        Some(
            self.rate_per_gpu()?
                * self
                    .metric("mean_output_tokens")
                    .filter(|tokens| *tokens > 0.0)?,
        )
    }

    /// Those that are live at the recommended rate, or else at the capacity.
    pub fn conversations(&self) -> Option<f64> {
        let each = self.metric("mean_conversations")? / self.trial?.judgement.arrival_rate;
        Some(each * self.recommended.or(self.rate())?)
    }

    /// The candidate as it ran: with the memory utilisation that was found for it, and the variables that it inherited.
    pub fn resolved(&self) -> Candidate {
        let mut resolved = self.candidate.with_memory(self.state.memory_utilization);
        resolved.env.extend(
            self.state
                .info()
                .into_iter()
                .flat_map(|info| info.inherited.clone()),
        );
        resolved
    }
}

/// The trial whose figures stand for a candidate: the busiest that passed, or else that stayed within the budget.
fn best_trial(state: &CandidateState, workload: usize) -> Option<&Trial> {
    let loaded = || {
        state
            .trials_of(workload)
            .filter(|trial| trial.plan.purpose != Purpose::Alone && trial.judgement.within_budget())
    };
    let busiest = |a: &&Trial, b: &&Trial| {
        let load = |trial: &Trial| trial.plan.load.rate().unwrap_or(trial.judgement.throughput);
        load(a).total_cmp(&load(b))
    };
    let rate = state.finding(workload)?.estimate.as_ref()?.rate;
    // A pass at a light load says less about the candidate than an undecided trial near its capacity.
    let passed = loaded().filter(|trial| {
        trial.judgement.verdict == Verdict::Pass && trial.judgement.throughput >= 0.7 * rate
    });
    passed.max_by(busiest).or_else(|| loaded().max_by(busiest))
}
