//! The rate search by measurement alone: bracket, then bisect.

use super::candidate::Step;
use super::context::{Context, MOST_REQUESTS, latency_s, rated};
use super::gauges;
use crate::domain::{Estimate, Finding, Load, Purpose, Status, Trial, TrialPlan, Verdict, text};
use crate::stats::Z90;

const MOST_TRIALS: usize = 14;
/// How many requests should lie beyond the budget's percentile in a trial near a contender's capacity.
const TAIL_REQUESTS: f64 = 16.0;
const HIGHEST_RATE: f64 = 50_000.0;
/// The mean number of requests in flight below which a server is as good as idle.
const IDLE_CONCURRENCY: f64 = 0.01;

/// What the verdicts so far say about the capacity.
pub struct Bracket<'a> {
    trials: Vec<(f64, &'a Trial)>,
    /// The highest pass below every failure, and the lowest failure above every pass.
    pass: Option<(f64, &'a Trial)>,
    fail: Option<(f64, &'a Trial)>,
    /// A failure below a pass.
    contradiction: Option<f64>,
}

fn failed(trial: &Trial) -> bool {
    matches!(trial.judgement.verdict, Verdict::Fail | Verdict::Error)
        || (trial.client_limited && !trial.judgement.within_budget())
}

/// The factor of overload that a trial can hide. Its queue wanders by the square root of its requests, and can grow by
/// a good part of those in flight before latency shows it.
fn hidden_overload(trial: &Trial) -> f64 {
    let (judged, in_flight) = (
        trial.judgement.judged.max(1) as f64,
        trial.judgement.arrival_rate * trial.judgement.mean_e2el_s,
    );
    (judged.sqrt().recip() + (0.6 * in_flight / judged).min(0.2)).exp()
}

/// The further factor by which a pass may flatter the server, when few of its requests lie beyond the percentile.
/// Latency rises at least in step with the rate there, so what the trial left of the budget offsets it.
fn tail_flattery(trial: &Trial, tail_share: f64) -> f64 {
    let beyond = (trial.judgement.judged as f64 * tail_share).max(0.5);
    (trial.judgement.budget_share.unwrap_or(0.0) * (0.35 / beyond.sqrt()).exp()).max(1.0)
}

impl<'a> Bracket<'a> {
    pub fn new(trials: &[&'a Trial]) -> Bracket<'a> {
        let mut trials = rated(trials);
        trials.sort_by(|a, b| a.0.total_cmp(&b.0));
        // A short trial can pass by luck, so one that is much longer and no faster overrules it.
        let overruled = |rate: f64, judged: usize| {
            trials.iter().any(|(other_rate, other)| {
                *other_rate <= rate
                    && other.judgement.judged > 2 * judged
                    && !other.judgement.within_budget()
            })
        };
        let passed = |(rate, trial): &&(f64, &Trial)| {
            trial.judgement.verdict == Verdict::Pass && !overruled(*rate, trial.judgement.judged)
        };
        let lowest_fail = trials
            .iter()
            .find(|(_, trial)| failed(trial))
            .map_or(f64::INFINITY, |(rate, _)| *rate);
        let pass = trials
            .iter()
            .filter(passed)
            .rfind(|(rate, _)| *rate < lowest_fail)
            .copied();
        let highest_pass = trials.iter().rfind(passed).map_or(0.0, |(rate, _)| *rate);
        Bracket {
            pass,
            fail: trials
                .iter()
                .find(|(rate, trial)| failed(trial) && *rate > highest_pass)
                .copied(),
            contradiction: (lowest_fail <= highest_pass).then_some(lowest_fail),
            trials,
        }
    }

    pub fn has_pass(&self) -> bool {
        self.trials
            .iter()
            .any(|(_, trial)| trial.judgement.within_budget())
    }

    /// The next rate worth a trial, if any is.
    pub fn next_rate(&self, context: &Context, latency_s: f64) -> Option<f64> {
        let (Some(&(lowest, lowest_trial)), Some(&(highest, highest_trial))) =
            (self.trials.first(), self.trials.last())
        else {
            let rate_to_beat = context.task.rate_to_beat.filter(|_| context.task.may_prune);
            return Some(
                rate_to_beat
                    .or(context.task.start_rate)
                    .unwrap_or(2.0 / latency_s),
            );
        };
        let tries_at = |rate: f64| {
            self.trials
                .iter()
                .filter(|(other, _)| *other == rate)
                .count()
        };
        let deciding = self
            .trials
            .iter()
            .filter(|(_, trial)| trial.plan.purpose == Purpose::Decide)
            .count();
        if deciding >= MOST_TRIALS {
            return None;
        } else if let Some(rate) = self.contradiction.filter(|rate| tries_at(*rate) < 2) {
            return Some(rate);
        }
        let budget_share = |trial: &Trial| trial.judgement.budget_share.unwrap_or(0.0);
        let Some((fail, fail_trial)) = self.fail else {
            // Latency that has hardly risen above that of an idle server means that there is far to go.
            let step = match (
                budget_share(highest_trial),
                highest_trial.judgement.mean_e2el_s / latency_s,
            ) {
                (1.0.., _) => 1.15,
                (0.8.., _) => 1.25,
                _ if self.trials.len() == 1 && context.task.start_rate.is_some() => 1.3,
                (..0.5, ..1.5) => 3.0,
                _ => 1.6,
            };
            return (highest < HIGHEST_RATE).then_some(highest * step);
        };
        // An overloaded server shows its ceiling in what it completes.
        let ceiling = Some(fail_trial.judgement.throughput)
            .filter(|throughput| (0.02 * fail..0.85 * fail).contains(throughput));
        let losing = context.loses(fail.max(fail_trial.judgement.arrival_rate));
        let Some((pass, pass_trial)) = self.pass else {
            let calm = || {
                self.trials
                    .iter()
                    .filter(|(rate, trial)| *rate < fail && trial.judgement.within_budget())
            };
            // The twin's trials are too short to pass, so one that can goes just below the busiest of them.
            let only_short =
                !losing && calm().all(|(_, trial)| trial.plan.purpose == Purpose::Calibrate);
            let below_busiest = calm()
                .next_back()
                .map(|(rate, _)| text::significant(0.93 * rate, 3));
            if let Some(rate) = below_busiest.filter(|rate| only_short && tries_at(*rate) == 0) {
                return Some(rate);
            }
            // Where time caps the trials, none may ever pass clearly, and lower rates only bring fewer requests.
            let calm = calm().count();
            let step = if failed(lowest_trial) {
                0.8 / budget_share(lowest_trial).clamp(1.0, 2.0)
                    / (1.0 + 0.3 * (self.trials.len() - 1) as f64)
            } else {
                0.8
            };
            let rate = ceiling
                .filter(|_| lowest == fail)
                .map_or(lowest * step, |ceiling| 0.8 * ceiling);
            let worthwhile =
                calm < if losing { 1 } else { 3 } && rate * latency_s > IDLE_CONCURRENCY;
            return worthwhile
                .then_some(rate)
                .or_else(|| self.widest_gap(lowest, fail, 0.3));
        };
        let tolerance = context.settings.tolerance;
        let narrow_enough = if losing {
            (4.0 * tolerance).max(0.25)
        } else {
            2.0 * tolerance
        };
        let suggested = ceiling.filter(|rate| {
            *rate > 1.1 * pass
                && !self
                    .trials
                    .iter()
                    .any(|(tried, _)| (tried / rate).ln().abs() < 0.1)
        });
        let is_short = pass_trial.plan.purpose == Purpose::Calibrate
            || pass_trial.plan.min_requests < pass_trial.plan.max_requests;
        (fail / pass > 1.0 + narrow_enough)
            .then(|| suggested.or_else(|| self.widest_gap(pass, fail, narrow_enough)))
            .flatten()
            // The interval rests on the highest pass, so a contender's is not left to a short trial.
            .or((!losing && tries_at(pass) == 1 && is_short).then_some(pass))
    }

    /// The middle of the wider of the two gaps that lie outside the undecided trials, if it exceeds `enough`.
    fn widest_gap(&self, low: f64, high: f64, enough: f64) -> Option<f64> {
        let inside: Vec<f64> = self
            .trials
            .iter()
            .map(|(rate, _)| *rate)
            .filter(|rate| low < *rate && *rate < high)
            .collect();
        let gaps = [
            (low, inside.first().copied().unwrap_or(high)),
            (inside.last().copied().unwrap_or(low), high),
        ];
        let (from, to) = gaps
            .into_iter()
            .max_by(|a, b| (a.1 / a.0).total_cmp(&(b.1 / b.0)))?;
        (to / from > 1.0 + enough && inside.len() < 4).then(|| (from * to).sqrt())
    }

    pub fn conclude(&self, context: &Context) -> Finding {
        let within: Vec<(f64, &Trial)> = self
            .trials
            .iter()
            .copied()
            .filter(|(_, trial)| trial.judgement.within_budget())
            .collect();
        let Some(&lowest_within) = within.first() else {
            return self.nothing_passed();
        };
        // A trial's verdict belongs to the rate that its random arrivals really offered.
        let offered = |(rate, trial): (f64, &Trial)| {
            (
                rate,
                trial.judgement.arrival_rate.clamp(0.8 * rate, 1.25 * rate),
                hidden_overload(trial),
            )
        };
        // Without a pass, the interval rests on the undecided trial that vouches for the most.
        let vouched = |(rate, trial): (f64, &Trial)| {
            rate * (-Z90 / (trial.judgement.judged as f64).sqrt() - 0.1).exp()
        };
        let below_failure = within
            .iter()
            .copied()
            .filter(|(rate, _)| self.fail.is_none_or(|(fail, _)| *rate < fail));
        let undecided = below_failure
            .max_by(|a, b| vouched(*a).total_cmp(&vouched(*b)))
            .unwrap_or(lowest_within);
        let tail_flattery = tail_flattery(self.pass.unwrap_or(undecided).1, context.tail_share());
        let low = self
            .pass
            .map(offered)
            .map_or(vouched(undecided), |(nominal, real, hidden)| {
                nominal.min(real) / hidden
            })
            / tail_flattery;
        let high = self
            .fail
            .map(offered)
            .map(|(nominal, real, hidden)| nominal.max(real) * hidden.sqrt().min(1.05));
        let rate = match high {
            Some(high) => {
                let flattery =
                    self.pass.map_or(1.0, |(_, trial)| hidden_overload(trial)) * tail_flattery;
                (self.crossing(low, high) / flattery.sqrt()).max(low.min(high))
            }
            None => within.last().map_or(low, |(rate, _)| *rate),
        };
        let nearest = self
            .fail
            .or(self.trials.last().copied())
            .map(|(_, trial)| trial);
        let notes = [
            nearest
                .filter(|_| high.is_some())
                .and_then(gauges::binding_note),
            high.is_none()
                .then(|| "no rate failed, so the capacity may be higher".to_owned()),
            (self.pass.is_none() && self.contradiction.is_none()).then(|| {
                "no trial passed clearly; a longer max-trial-time would narrow the \
                     interval"
                    .to_owned()
            }),
            self.contradiction.map(|rate| {
                format!(
                    "its trials disagree: one failed at {} req/s, and another passed \
                     at or above that",
                    text::figure(rate)
                )
            }),
        ];
        let estimate = Estimate {
            rate,
            low: Some(low.min(rate)),
            high,
            own_error: high.map_or(0.25, |high| (high / low).ln() / (2.0 * Z90)),
            limited_by: nearest.and_then(|trial| gauges::bottleneck(trial, context.limits)),
            ..Estimate::default()
        };
        Finding::capacity(estimate, notes.into_iter().flatten().collect())
    }

    /// The point inside the bracket that best separates the trials seen within the budget from those seen outside it.
    fn crossing(&self, low: f64, high: f64) -> f64 {
        let from = self.pass.map_or(low, |(rate, _)| rate);
        let to = self.fail.map_or(high, |(rate, _)| rate);
        let inside: Vec<&(f64, &Trial)> = self
            .trials
            .iter()
            .filter(|(rate, _)| (from..=to).contains(rate))
            .collect();
        let split = inside
            .iter()
            .filter(|(_, trial)| trial.judgement.within_budget())
            .count()
            .clamp(1, inside.len().max(2) - 1);
        let (Some(&&(under, under_trial)), Some(&&(over, over_trial))) =
            (inside.get(split - 1), inside.get(split))
        else {
            return (low * high).sqrt();
        };
        // Latency in a queue goes roughly as 1 / (capacity - rate), so its inverse is what to interpolate.
        let share = match (
            under_trial.judgement.budget_share,
            over_trial.judgement.budget_share,
        ) {
            (Some(a @ ..=1.0), Some(b @ 1.0..)) if b > a => {
                ((1.0 / a - 1.0) / (1.0 / a - 1.0 / b)).min(0.7)
            }
            _ => 0.4,
        };
        // An overloaded server cannot carry more than it was seen to complete.
        let ceiling = self
            .fail
            .filter(|(_, trial)| trial.judgement.growing)
            .map_or(high, |(_, trial)| trial.judgement.throughput.max(under));
        (under + share * (over - under))
            .min(ceiling)
            .clamp(low.min(high), high)
    }

    fn nothing_passed(&self) -> Finding {
        let Some(&(rate, trial)) = self
            .trials
            .iter()
            .find(|(_, trial)| trial.judgement.judged > 0 || failed(trial))
        else {
            return Finding::without_rate(
                Status::Unfinished,
                "no trial was long enough to judge; raise max-trial-time".to_owned(),
            );
        };
        let (rate, judgement) = (text::figure(rate), &trial.judgement);
        match (judgement.erring, &judgement.binding, judgement.budget_share) {
            (true, ..) => Finding::without_rate(
                Status::Failed,
                format!(
                    "requests fail even at {rate} req/s: {}",
                    trial.note.as_deref().unwrap_or_default()
                ),
            ),
            (_, Some(key), Some(budget_share @ 1.0..)) => Finding::without_rate(
                Status::OverBudget,
                format!(
                    "even at {rate} req/s, {key} was {} times its limit",
                    text::figure(budget_share)
                ),
            ),
            _ => Finding::without_rate(
                Status::OverBudget,
                format!("even at {rate} req/s the queue grew"),
            ),
        }
    }

    /// The finding for a challenger that failed at the rate to beat.
    pub fn pruned(&self, context: &Context) -> Option<Finding> {
        let best = context
            .task
            .rate_to_beat
            .filter(|_| context.task.may_prune)?;
        let (rate, trial) = self
            .fail
            .filter(|(rate, trial)| *rate <= 1.005 * best && !trial.client_limited)?;
        let mut finding = Finding::without_rate(
            Status::Pruned,
            format!(
                "failed at {} req/s, the best rate so far",
                text::figure(rate)
            ),
        );
        finding.notes.extend(gauges::binding_note(trial));
        Some(finding)
    }
}

pub fn step(context: &Context, trials: &[&Trial]) -> Step {
    let bracket = Bracket::new(trials);
    if let Some(finding) = bracket.pruned(context) {
        return Step::Found(finding);
    }
    let idle_latency = trials
        .iter()
        .filter(|trial| trial.completed > 0)
        .map(|trial| trial.judgement.mean_e2el_s)
        .filter(|s| *s > 0.0);
    match bracket.next_rate(
        context,
        idle_latency
            .reduce(f64::min)
            .unwrap_or_else(|| latency_s(trials)),
    ) {
        Some(rate) => {
            let plan = context.deciding(Load::Rate(text::significant(rate, 3)), trials);
            // Near the capacity, a queue takes long to show what it will do.
            let close = bracket
                .fail
                .is_some_and(|(fail, _)| !context.loses(fail) && rate > fail / 1.4);
            let may_lead = context
                .task
                .rate_to_beat
                .is_none_or(|best| rate >= 0.97 * best);
            let for_tail = if may_lead {
                (TAIL_REQUESTS / context.tail_share()) as usize
            } else {
                0
            };
            let long = plan.max_requests.max(for_tail).min(MOST_REQUESTS);
            Step::Trial(if close {
                TrialPlan {
                    min_requests: long,
                    max_requests: long,
                    ..plan
                }
            } else {
                plan
            })
        }
        None => Step::Found(bracket.conclude(context)),
    }
}
