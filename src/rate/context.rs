//! What one candidate's search is given, and the trials that it can plan from that.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::domain::{
    EngineLimits, Finding, Fleet, Load, Loads, Purpose, RAMP_LATENCIES, Slo, Status, Task, Traffic,
    Trial, TrialPlan, TrialRun, mix,
};
use crate::estimate::{Calibration, Evidence};
use crate::performance::LONG_PAUSE_S;
use schemars::JsonSchema;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Strategy {
    #[default]
    Grid,
    Guided,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub loads: Loads,
    /// The half-width, as a share, at which a contender's interval is narrow enough.
    pub tolerance: f64,
    pub strategy: Strategy,
    pub max_trial_s: f64,
    pub seed: u64,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            loads: Loads::AnyRate,
            tolerance: 0.05,
            strategy: Strategy::Grid,
            max_trial_s: 600.0,
            seed: 0,
        }
    }
}

/// A workload with its budget.
#[derive(Clone, Debug)]
pub struct Demand {
    pub slo: Slo,
    /// As the whole fleet has it, or as one replica does after `at`.
    pub traffic: Arc<Traffic>,
    pub fleet: Option<Fleet>,
}

impl Demand {
    /// As a replica has it that carries `rate`, and takes `latency_s` for a request.
    pub fn at(&self, rate: f64, latency_s: f64) -> Demand {
        let own = self
            .fleet
            .and_then(|fleet| fleet.traffic_at(&self.traffic, rate, latency_s));
        Demand {
            traffic: own.map_or(self.traffic.clone(), Arc::new),
            ..self.clone()
        }
    }

    /// With only its first requests.
    pub fn beginning(&self, count: usize) -> Demand {
        let count = count.min(self.traffic.shapes.len());
        let traffic = Traffic {
            shapes: self.traffic.shapes[..count].into(),
            unit_times: self.traffic.unit_times[..count].into(),
        };
        Demand {
            traffic: traffic.into(),
            ..self.clone()
        }
    }

    /// A replica's rate decides its share of a fleet's traffic, and that share its rate. `work` is given the demand at
    /// the `first` rate, and then at the one that `rate_of` finds in its answer, until the two agree.
    pub fn settled<T>(
        &self,
        (first, latency_s): (f64, f64),
        work: impl Fn(Demand) -> T,
        rate_of: impl Fn(&T) -> Option<f64>,
    ) -> T {
        const MOST_ROUNDS: usize = 6;
        let share = |rate: f64| {
            self.fleet
                .and_then(|fleet| fleet.share_at(rate))
                .map_or(1.0, |it| it.share)
        };
        let (mut rate, mut answer) = (first, work(self.at(first, latency_s)));
        // The latest rates that were too low and too high, each with the logarithm of the factor by which it missed.
        let mut sides: [Option<(f64, f64)>; 2] = [None; 2];
        for _ in 1..MOST_ROUNDS {
            let is_apart = |found: &f64| (share(*found) / share(rate)).ln().abs() > 0.05;
            let Some(found) = rate_of(&answer).filter(is_apart) else {
                break;
            };
            let alone = self.fleet.map_or(rate, |fleet| rate.min(fleet.rate));
            sides[usize::from(found < alone)] = Some((alone, (found / alone).ln()));
            // Behind a sticky router a higher rate brings more prefixes and fewer hits, so the answers would swing.
            rate = match sides {
                [Some((low, under)), Some((high, over))] => {
                    low * (high / low).powf(under / (under - over))
                }
                _ => found,
            };
            answer = work(self.at(rate, latency_s));
        }
        answer
    }
}

#[derive(Clone, Debug)]
pub struct Context {
    pub settings: Settings,
    pub demand: Demand,
    pub task: Task,
    /// Absent if the server does not tell, as behind a gateway.
    pub limits: Option<EngineLimits>,
    pub startup_s: f64,
    /// Until the job's deadline.
    pub time_left_s: f64,
}

/// No trial holds more requests than this, which bounds a run's memory.
const MOST_REQUESTS: usize = 100_000;
/// Capacities this close count as tied. Chosen: less than one replica in thirty.
pub const TIE: f64 = 0.03;

impl Context {
    pub(super) fn slo(&self) -> &Slo {
        &self.demand.slo
    }

    pub(super) fn with(&self, demand: Demand) -> Context {
        Context {
            demand,
            ..self.clone()
        }
    }

    /// Does `work` on the traffic that a replica has at the rate which it finds, beginning at that of the latest trial.
    pub(super) fn in_fleet<T>(
        &self,
        runs: &[&TrialRun],
        work: impl Fn(&Context) -> T,
        rate_of: impl Fn(&T) -> Option<f64>,
    ) -> T {
        let trials: Vec<&Trial> = runs.iter().map(|run| &run.trial).collect();
        let latest = trials.iter().rev().find_map(|trial| trial.plan.load.rate());
        let first = latest.or(self.task.start_rate).unwrap_or(f64::MAX);
        self.demand.settled(
            (first, latency_s(&trials)),
            |demand| work(&self.with(demand)),
            rate_of,
        )
    }

    /// Absent until a request has been answered.
    pub(super) fn calibrate<'a>(&'a self, runs: &'a [&'a TrialRun]) -> Option<Calibration<'a>> {
        Calibration::of(Evidence {
            slo: self.slo(),
            traffic: &self.demand.traffic,
            runs,
            limits: self.limits,
            prior: self.task.prior.as_ref(),
            elsewhere: &self.task.background,
        })
    }

    /// A trial's seed follows from its place among the candidate's trials, so that candidates face the same arrivals.
    pub(super) fn seed(&self, purpose: Purpose, trials: &[&Trial]) -> u64 {
        let place = trials
            .iter()
            .filter(|trial| trial.plan.purpose == purpose)
            .count();
        mix(mix(self.settings.seed, purpose as u64), place as u64)
    }

    pub(super) fn plan(
        &self,
        purpose: Purpose,
        load: Load,
        requests: (usize, usize),
        trials: &[&Trial],
    ) -> TrialPlan {
        let allowance = if purpose == Purpose::Confirm {
            2.0
        } else {
            1.0
        };
        let turn_s = || latency_s(trials) + self.demand.traffic.mean_pause_s(LONG_PAUSE_S);
        let rate = || {
            load.rate()
                .unwrap_or_else(|| f64::from(load.in_flight().unwrap_or(1)) / turn_s())
        };
        let fleet = self.demand.fleet.filter(|_| purpose != Purpose::Alone);
        TrialPlan {
            fleet: fleet.and_then(|fleet| fleet.share_at(rate())),
            workload: self.task.workload,
            purpose,
            load,
            seed: self.seed(purpose, trials),
            min_requests: requests.0.min(MOST_REQUESTS),
            max_requests: requests.1.min(MOST_REQUESTS),
            send_exactly: None,
            max_s: (allowance * self.settings.max_trial_s).min(0.9 * self.time_left_s),
            ramp_s: RAMP_LATENCIES * latency_s(trials),
            usual_answer: usual_answer(trials),
            hurried: 0.9 * self.time_left_s < allowance * self.settings.max_trial_s,
        }
    }

    /// A trial that runs until its verdict is clear, or until more requests could not narrow the answer usefully.
    pub(super) fn deciding(&self, load: Load, trials: &[&Trial]) -> TrialPlan {
        let in_flight = load
            .in_flight()
            .map_or_else(|| load.rate().unwrap_or(0.0) * latency_s(trials), f64::from);
        let fewest = match load {
            Load::Rate(_) => (6.0 * in_flight).max(80.0),
            _ => (3.0 * in_flight).max(30.0),
        };
        // The rate that n random arrivals really offer is only known to 1 / sqrt(n).
        let enough = (1.5 / self.settings.tolerance.powi(2))
            .min(20.0 * fewest)
            .max(2.0 * fewest);
        self.plan(
            Purpose::Decide,
            load,
            (fewest as usize, enough as usize),
            trials,
        )
    }

    /// Whether a capacity of at most `high` is clearly below the best so far.
    pub(super) fn loses(&self, high: f64) -> bool {
        self.task
            .rate_to_beat
            .is_some_and(|best| high < (1.0 - TIE) * best)
    }
}

/// The workload's own time scale: the mean latency of the latest trial that was not overloaded.
pub(super) fn latency_s(trials: &[&Trial]) -> f64 {
    let calm =
        |trial: &&&Trial| trial.judgement.within_budget() || trial.plan.purpose == Purpose::Alone;
    trials
        .iter()
        .rev()
        .find(calm)
        .map_or(0.0, |trial| trial.judgement.mean_e2el_s)
        .max(1e-3)
}

/// The share of the tokens asked for that answers have surely reached in some trial.
pub(super) fn usual_answer(trials: &[&Trial]) -> f64 {
    trials
        .iter()
        .filter_map(|trial| Some(trial.judgement.answer_share?.0))
        .fold(0.0, f64::max)
}

pub(super) fn too_short() -> Finding {
    let note = "no trial was long enough to judge; raise max-trial-time";
    Finding::without_rate(Status::Unfinished, note.to_owned())
}
