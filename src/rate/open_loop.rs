//! The rate search: each trial goes near the estimated capacity, until the interval is as narrow as is useful.

use super::context::{Context, TIE, latency_s, too_short};
use super::gauges;
use super::step::Step;
use crate::domain::{Bottleneck, Finding, Goal, Load, Purpose, Status, Trial, TrialRun, text};
use crate::estimate::{Calibration, Capacity, Change, DRIFT_S, Outcome, Standing};
use crate::performance::{Binding, Precision};

/// Chosen: trials double in length, so the last of these is long under any budget.
const MOST_TRIALS: usize = 12;
/// Chosen: trials aim a little under the capacity, so that most of them also show the budget being met.
const AIM: f64 = 0.95;
/// Chosen: one of a contender's aims above it, where a short trial meets the crowds that make the long run's tail.
const BEYOND: f64 = 1.15;
/// Chosen: hidden limits show only under more load than the capacity. A quarter more fills a queue in a few latencies.
const OVERLOAD: f64 = 1.25;
/// Chosen: twice the time is not spent to leave more than this share of the error. Pure noise would leave 0.71.
const FUTILE: f64 = 0.9;
/// The factors by which a similar candidate's performance model, and a short forecast, may be off. Set on development seeds.
const EXPECTED: (f64, f64) = (1.25, 1.08);

fn rate_of(finding: &Finding) -> Option<f64> {
    finding.estimate.as_ref().map(|estimate| estimate.rate)
}

pub fn step(context: &Context, runs: &[&TrialRun]) -> Step {
    let found = |step: &Step| match step {
        Step::Found(finding) => rate_of(finding),
        _ => None,
    };
    context.in_fleet(runs, |context| step_on_traffic(context, runs), found)
}

pub fn conclude(context: &Context, runs: &[&TrialRun]) -> Finding {
    context.in_fleet(runs, |context| conclude_on_traffic(context, runs), rate_of)
}

fn step_on_traffic(context: &Context, runs: &[&TrialRun]) -> Step {
    let Some(mut search) = Search::new(context, runs, Precision::Coarse) else {
        return Step::Found(conclude_on_traffic(context, runs));
    };
    // A long forecast is only worth its computing for a contender's last word.
    if search.next().is_none() && !context.loses(EXPECTED.1 * search.capacity.high) {
        search.capacity = search.calibration.capacity(Precision::Fine);
    }
    match search.next() {
        Some((rate, requests)) => {
            let load = Load::Rate(text::significant(rate, 3));
            Step::Trial(context.plan(
                Purpose::Calibrate,
                load,
                (requests, requests),
                &search.trials,
            ))
        }
        None => Step::Found(search.finding()),
    }
}

/// The best that can be said from the trials as they are.
fn conclude_on_traffic(context: &Context, runs: &[&TrialRun]) -> Finding {
    Search::new(context, runs, Precision::Fine).map_or_else(too_short, |search| search.finding())
}

struct Search<'a> {
    context: &'a Context,
    trials: Vec<&'a Trial>,
    calibration: Calibration<'a>,
    capacity: Capacity,
}

impl<'a> Search<'a> {
    fn new(context: &'a Context, runs: &'a [&TrialRun], precision: Precision) -> Option<Self> {
        let calibration = context.calibrate(runs)?;
        Some(Search {
            context,
            trials: runs.iter().map(|run| &run.trial).collect(),
            capacity: calibration.capacity(precision),
            calibration,
        })
    }

    fn rates(&self) -> impl Iterator<Item = f64> {
        self.trials
            .iter()
            .filter_map(|trial| trial.plan.load.rate())
    }

    fn counted(&self) -> impl DoubleEndedIterator<Item = &Trial> + Clone {
        self.calibration
            .with_standing(Standing::Counts)
            .filter(|trial| trial.plan.purpose != Purpose::Alone)
    }

    fn is_pruned(&self) -> bool {
        let task = &self.context.task;
        task.may_prune
            && task
                .rate_to_beat
                .is_some_and(|best| self.capacity.high < best)
    }

    /// The capacity over that which a similar candidate's performance model predicted, if no trial is in dispute.
    fn surprise(&self) -> Option<f64> {
        let undisputed = self
            .calibration
            .standings
            .iter()
            .all(|it| *it == Standing::Counts);
        undisputed.then_some(self.capacity.rate / self.context.task.start_rate?)
    }

    fn is_as_predicted(&self) -> bool {
        self.surprise()
            .is_some_and(|ratio| ratio.ln().abs() < EXPECTED.0.ln())
    }

    /// Bad news needs time for a slow spell to pass: half of the machine's memory, where that is cheap next to a start.
    fn patience_left_s(&self) -> f64 {
        if self.surprise() > Some(1.0 / EXPECTED.0) {
            return 0.0;
        }
        let lasted_s: f64 = self.counted().map(|trial| trial.duration_s).sum();
        DRIFT_S.min(self.context.startup_s) / 2.0 - lasted_s
    }

    /// No trial is final: unless a prediction agrees, it takes a second one.
    fn is_seconded(&self) -> bool {
        self.calibration.standings.last() == Some(&Standing::Counts)
            && self.counted().count() > usize::from(!self.is_as_predicted())
            && self.patience_left_s() <= 0.0
    }

    /// The rate and the requests of the next trial, if one is worth its time.
    fn next(&self) -> Option<(f64, usize)> {
        let (context, capacity) = (self.context, &self.capacity);
        // Requests seldom meet at this rate.
        let idle_rate = 0.3 / latency_s(&self.trials);
        let Some(busiest) = self.rates().reduce(f64::max) else {
            // A guess from one lone request is only there to be corrected.
            let rate = context
                .task
                .start_rate
                .or(context
                    .task
                    .predicted_rate
                    .filter(|rate| *rate < 2.0 * capacity.rate && capacity.rate < 2.0 * rate))
                .map_or(0.7 * capacity.rate, |rate| AIM * rate);
            let rate = if rate > 0.0 { rate } else { idle_rate };
            return Some((rate, self.requests(rate)));
        };
        let (seconded, latest) = (self.is_seconded(), self.rates().last()?);
        let near_idle = self
            .counted()
            .any(|trial| trial.plan.load.rate() < Some(2.0 * idle_rate));
        if self.rates().count() >= MOST_TRIALS
            || (seconded && self.is_pruned() && self.is_as_predicted())
        {
            return None;
        } else if capacity.rate <= 0.0 {
            let hopeless = near_idle
                && (capacity.high <= 0.0
                    || self.counted().count() >= 4
                    || context.loses(capacity.high));
            let rate = idle_rate.max(latest / 3.0);
            return (!hopeless).then(|| (rate, self.requests(rate)));
        }
        let may_win = context
            .task
            .rate_to_beat
            .is_none_or(|best| capacity.rate > best || capacity.high > (1.0 + TIE) * best);
        let mut rate = AIM * capacity.rate;
        if context.limits.is_none() && may_win && busiest < OVERLOAD.sqrt() * capacity.rate {
            let rate = (OVERLOAD * capacity.rate).min(4.0 * busiest);
            return Some((rate, self.requests(rate)));
        }
        let has_passed = self.counted().any(|trial| trial.judgement.within_budget());
        if !has_passed {
            rate *= 0.9f64.powi(self.rates().filter(|tried| *tried < capacity.high).count() as i32);
        } else if may_win && busiest < capacity.rate {
            rate = (BEYOND * capacity.rate).min(AIM * capacity.ceiling);
        }
        // One trial is no ground for a leap, and a low rate would take long to show that it was a mistake.
        rate = rate.clamp(latest / 2.0, 4.0 * busiest);
        let requests = self.requests(rate);
        if seconded && has_passed {
            Some((rate, self.worthwhile(rate, requests, may_win)?))
        } else {
            Some((rate, requests))
        }
    }

    /// The shortest trial of at least `requests` that would narrow the interval usefully, if it is too wide.
    fn worthwhile(&self, rate: f64, requests: usize, may_win: bool) -> Option<usize> {
        let (context, capacity) = (self.context, &self.capacity);
        // A confirmation that is still to come will narrow the interval by itself.
        let is_confirmed = self
            .trials
            .iter()
            .any(|trial| trial.plan.purpose == Purpose::Confirm);
        let is_last_word =
            !context.task.screens && (context.task.goal == Goal::Search || is_confirmed);
        let tolerance =
            context.settings.tolerance * if may_win && is_last_word { 1.0 } else { 3.0 };
        let undecided = context.task.gate.is_some_and(|gate| {
            let error = capacity.own_error().hypot(gate.error);
            Change::new(capacity.rate / gate.rate, error).outcome(gate.threshold)
                == Outcome::Inconclusive
        });
        let needed = tolerance / capacity.half_width() * f64::from(!undecided);
        let start = self.trials.last()?.start;
        let on_this_start = self.trials.iter().filter(|trial| trial.start == start);
        let left_s =
            context.settings.max_trial_s - on_this_start.map(|trial| trial.duration_s).sum::<f64>();
        // Under drift only a trial that outlasts it helps, so longer ones are weighed too.
        let pays = |doublings: &i32| {
            let (requests, futile) = (
                requests << doublings,
                FUTILE * FUTILE.sqrt().powi(*doublings),
            );
            needed < 1.0
                && requests as f64 <= 2.0 * rate * left_s
                && self.calibration.error_left(capacity, requests) < futile.max(needed)
        };
        Some(requests << (0..5).find(pays)?)
    }

    /// The performance model learns from every step, so a few turnovers of the queue make a trial. Where requests are cheap next to
    /// the start that they follow, more of them buy precision for little. After that, each trial doubles the evidence.
    fn requests(&self, rate: f64) -> usize {
        let turnovers = 4.0 * rate * latency_s(&self.trials);
        let cheap = (0.15 * self.context.startup_s * rate).min(600.0);
        let so_far: usize = self.counted().map(|trial| trial.judgement.judged).sum();
        let wait_s = self.patience_left_s() * f64::from(self.counted().count() >= 2);
        let affordable = rate * self.context.settings.max_trial_s;
        turnovers
            .max(cheap)
            .max(so_far as f64)
            .max(rate * wait_s)
            .min(affordable)
            .max(30.0) as usize
    }

    fn finding(&self) -> Finding {
        let (capacity, fit) = (&self.capacity, Some(self.calibration.fit()));
        if capacity.rate <= 0.0 {
            return Finding {
                fit,
                ..self.without_rate()
            };
        }
        if self.counted().next().is_none() {
            return too_short();
        }
        let estimate = self.calibration.estimate(capacity);
        let mut notes = vec![match capacity.binding {
            Binding::Latency(limit) => gauges::reached_first(&limit.key()),
            Binding::Errors => self
                .flaw()
                .unwrap_or_else(|| gauges::reached_first("error-rate")),
            Binding::Saturation => gauges::SATURATES.to_owned(),
        }];
        if estimate.limited_by == Some(Bottleneck::Client) {
            notes.push(gauges::CLIENT_BEHIND.to_owned());
        }
        let disturbed = self.calibration.with_standing(Standing::Disturbed).count();
        if disturbed > 0 {
            notes.push(format!(
                "{} ran at another speed than the rest, and did not count",
                text::count(disturbed, "disturbed trial")
            ));
        }
        notes.extend(self.calibration.rate_before_change().map(|before| format!(
            "the server's speed changed during the run: it carried {} req/s before and {} after", text::figure(before), text::figure(capacity.rate))));
        let mut status = Status::Ok;
        if let Some(best) = self.context.task.rate_to_beat
            && self.is_pruned()
        {
            status = Status::Pruned;
            notes.insert(
                0,
                format!(
                    "below the best so far; it would need {} req/s",
                    text::figure(best)
                ),
            );
        }
        Finding {
            status,
            fit,
            binding: match capacity.binding {
                Binding::Latency(limit) => Some(limit.key()),
                _ => None,
            },
            ..Finding::capacity(estimate, notes)
        }
    }

    fn flaw(&self) -> Option<String> {
        self.trials
            .iter()
            .find_map(|trial| Some(trial.judgement.flaw?.to_string()))
    }

    fn without_rate(&self) -> Finding {
        let error = self
            .trials
            .iter()
            .rev()
            .filter(|trial| trial.failed > 0)
            .find_map(|trial| trial.note.clone());
        match self.capacity.binding {
            Binding::Latency(limit) => Finding::over_budget(
                &limit,
                format!("it misses {limit} even when requests seldom meet"),
            ),
            _ => Finding::without_rate(
                Status::Failed,
                format!(
                    "requests fail even at a low rate: {}",
                    error.or(self.flaw()).unwrap_or_default()
                ),
            ),
        }
    }
}
