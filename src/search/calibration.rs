//! One candidate's twin: checked against each new trial, fitted again, and given up when it keeps missing.

use super::context::Context;
use super::gauges;
use crate::domain::{
    Basis, EngineLimits, Estimate, Finding, Fit, Limit, Metric, Purpose, Stalls, Statistic, Status,
    TrialRun, text,
};
use crate::stats::sample::{mean, standard_error};
use crate::stats::{Z90, steady_window};
use crate::twin::{self, Forecast, Observed, Precision};

/// A trial within this ratio (as a logarithm) of a rate speaks for that rate.
pub const NEAR: f64 = 0.22;
/// An error in the twin's prediction of a trial that would move the capacity by this much is a miss.
pub const MISS: f64 = 0.10;
/// What the form of the step time cannot capture, however well it is fitted.
const FORM_ERROR: f64 = 0.012;
/// Errors that all candidates share: the finite forecast, and stalls too rare to have been seen.
const SHARED_ERROR: f64 = 0.012;
/// The long run has larger batches than any trial had. A cliff there can only lower the capacity.
const UNSEEN_ERROR: f64 = 0.022;
/// The error that comes with each unit of distance between the capacity and the nearest trial.
const EXTRAPOLATION_ERROR: f64 = 0.15;

/// What is compared when no limit binds.
const OVERALL: Limit = Limit {
    statistic: Statistic::Percentile(90.0),
    metric: Metric::E2el,
    max_ms: f64::MAX,
};

struct Evidence {
    /// Absent for a closed loop.
    rate: Option<f64>,
    judged: usize,
    observed: Observed,
}

/// The twin's present answer.
#[derive(Clone, Debug)]
pub struct Answer {
    pub fit: Fit,
    pub rate: f64,
    pub own_error: f64,
    /// From the capacity to the nearest trial, as a logarithm.
    pub distance: f64,
    /// The relative change in capacity for each relative change in speed.
    sensitivity: f64,
    binding: Option<Limit>,
    precision: Precision,
}

impl Answer {
    /// The half-width of the 90% interval, as a logarithm.
    pub fn margin(&self) -> f64 {
        Z90 * self.own_error.hypot(SHARED_ERROR)
    }

    fn finding(&self, forecast: &Forecast) -> Finding {
        let estimate = Estimate {
            rate: self.rate,
            low: Some(self.rate * (-self.margin().hypot(Z90 * UNSEEN_ERROR)).exp()),
            high: Some(self.rate * self.margin().exp()),
            own_error: self.own_error,
            basis: Basis::Calibrated,
            limited_by: Some(forecast.bottleneck(&self.fit, self.rate)),
            users: None,
        };
        let note = self.binding.map_or(gauges::SATURATES.to_owned(), |limit| {
            gauges::binds(&limit.key())
        });
        Finding::capacity(estimate, vec![note])
    }
}

#[derive(Default)]
pub struct Calibration {
    evidence: Vec<Evidence>,
    /// How many of the candidate's trials have been looked at.
    seen: usize,
    misses: usize,
    pub answer: Option<Answer>,
    /// How far off the twin was about the latest trial before it saw it, in terms of capacity.
    pub surprise: Option<f64>,
    pub abandoned: Option<String>,
}

impl Calibration {
    pub fn catch_up(&mut self, context: &Context, runs: &[&TrialRun]) {
        let Some(limits) = context.limits else { return };
        for run in runs.iter().skip(self.seen) {
            if run.trial.judgement.erring {
                self.abandon("requests failed, which it does not model".to_owned());
            } else if self.abandoned.is_none()
                && run.trial.completed > 0
                && !run.trial.client_limited
            {
                self.absorb(context, limits, run);
            }
        }
        self.seen = runs.len();
    }

    pub fn abandon(&mut self, reason: String) {
        self.abandoned.get_or_insert(reason);
    }

    fn absorb(&mut self, context: &Context, limits: EngineLimits, run: &TrialRun) {
        let mut observed = observe(run, limits);
        let own = self.answer.as_ref().map(|answer| answer.fit.clone());
        let Some(before) = own
            .or_else(|| borrowed(context, limits))
            .or_else(|| twin::first_guess(&observed, limits))
        else {
            return;
        };
        let rate = run.trial.plan.load.rate();
        let limit = self
            .answer
            .as_ref()
            .and_then(|answer| answer.binding)
            .unwrap_or(OVERALL);
        observed.find_stalls(&before);
        let offset = rate
            .and(observed.agreement(&before, &limit))
            .map(|agreement| agreement.offset.abs());
        let familiar = rate.is_some_and(|rate| self.near(rate).next().is_some());
        self.evidence.push(Evidence {
            rate,
            judged: run.trial.judgement.judged,
            observed,
        });

        // A lone request cannot improve a fit that a similar candidate earned under load.
        let fit = if run.trial.plan.purpose == Purpose::Alone && context.task.prior.is_some() {
            before
        } else {
            self.refit(&before)
        };
        let answer = self.forecast(context, fit, rate, &limit);
        self.surprise = offset.map(|offset| offset * answer.sensitivity);
        self.answer = Some(answer);
        if let Some(surprise) = self
            .surprise
            .filter(|surprise| familiar && *surprise > MISS)
        {
            self.misses += 1;
            if self.misses >= 2 {
                self.abandon(format!(
                    "it missed two trials, the last by {}%",
                    text::figure(100.0 * surprise)
                ));
            }
        }
    }

    /// The open-loop trials that speak for `rate`.
    fn near(&self, rate: f64) -> impl Iterator<Item = &Evidence> {
        self.evidence.iter().filter(move |evidence| {
            evidence
                .rate
                .is_some_and(|tried| (tried / rate).ln().abs() <= NEAR)
        })
    }

    /// Fits on the latest trial, the trials near it, and those of an idle server.
    fn refit(&mut self, start: &Fit) -> Fit {
        let latest = self.evidence.last().and_then(|evidence| evidence.rate);
        let relevant = |evidence: &&Evidence| {
            evidence
                .rate
                .zip(latest)
                .is_none_or(|(rate, latest)| (rate / latest).ln().abs() <= 3.0 * NEAR)
        };
        let mut fit = start.clone();
        // Which silences are stalls depends on the fit, so a change in them calls for one more.
        for _ in 0..2 {
            let trials: Vec<&Observed> = self
                .evidence
                .iter()
                .rev()
                .filter(relevant)
                .take(4)
                .map(|evidence| &evidence.observed)
                .collect();
            let stalls_before: usize = self
                .evidence
                .iter()
                .map(|evidence| evidence.observed.stall_count())
                .sum();
            fit = twin::fit(&fit, &trials);
            fit.stalls = Stalls::default();
            for evidence in &mut self.evidence {
                let stalls = evidence.observed.find_stalls(&fit);
                fit.stalls.merge(&stalls);
            }
            if fit.stalls.lengths_s.len() == stalls_before {
                break;
            }
        }
        fit
    }

    fn forecaster<'a>(
        &self,
        context: &'a Context,
        fit: &Fit,
        precision: Precision,
    ) -> Forecast<'a> {
        let seen: Vec<&Observed> = self
            .evidence
            .iter()
            .map(|evidence| &evidence.observed)
            .collect();
        forecaster(context, fit, &seen, precision)
    }

    fn forecast(
        &self,
        context: &Context,
        fit: Fit,
        latest_rate: Option<f64>,
        limit: &Limit,
    ) -> Answer {
        // The fit weighs all requests alike, while the budget is about a few. A last common factor matches those.
        let agreements =
            |fit: &Fit, rate: Option<f64>, limit: &Limit| -> Vec<(usize, twin::Agreement)> {
                let near = rate.into_iter().flat_map(|rate| self.near(rate));
                near.filter_map(|evidence| {
                    Some((evidence.judged, evidence.observed.agreement(fit, limit)?))
                })
                .collect()
            };
        let found = agreements(&fit, latest_rate, limit);
        let (fit, offset) = matched(&fit, &found);

        let forecast = self.forecaster(context, &fit, Precision::Coarse);
        let rate = forecast.capacity(&fit, None, Precision::Coarse);
        let sensitivity = sensitivity(&forecast, &fit, rate);
        let distances = self
            .evidence
            .iter()
            .filter_map(|evidence| Some((evidence.rate? / rate).ln().abs()));
        let distance = distances.fold(f64::INFINITY, f64::min).min(5.0);
        let parts: Vec<f64> = found
            .iter()
            .flat_map(|(_, agreement)| agreement.parts.iter().copied())
            .collect();
        let trial_means: Vec<f64> = found
            .iter()
            .filter_map(|(_, agreement)| mean(agreement.parts.iter().copied()))
            .collect();
        // Parts of one trial share its luck, so trials that disagree with each other count too.
        let scatter = standard_error(&parts)
            .unwrap_or(0.1)
            .max(standard_error(&trial_means).unwrap_or(0.0));
        let speed_error = (1.3 * scatter)
            .hypot(0.5 * offset)
            .hypot(forecast.length_error);
        let own_error = (sensitivity * speed_error)
            .hypot(FORM_ERROR)
            .hypot(EXTRAPOLATION_ERROR * distance);
        let binding = forecast.binding(&fit, rate.max(1e-6));
        Answer {
            fit,
            rate,
            own_error,
            distance,
            sensitivity,
            binding,
            precision: Precision::Coarse,
        }
    }

    /// Repeats the forecast at full length. Only a contender is worth that.
    pub fn sharpen(&mut self, context: &Context) {
        if let Some(answer) = self
            .answer
            .as_ref()
            .filter(|answer| answer.precision != Precision::Fine && answer.rate > 0.0)
        {
            let rate = self
                .forecaster(context, &answer.fit, Precision::Fine)
                .capacity(&answer.fit, Some(answer.rate), Precision::Fine);
            self.answer = Some(Answer {
                rate,
                precision: Precision::Fine,
                ..answer.clone()
            });
        }
    }

    pub fn finding(&self, context: &Context) -> Option<Finding> {
        let answer = self.answer.as_ref().filter(|answer| answer.rate > 0.0)?;
        Some(answer.finding(&self.forecaster(context, &answer.fit, Precision::Coarse)))
    }
}

fn observe(run: &TrialRun, limits: EngineLimits) -> Observed {
    Observed::new(
        &run.measurement,
        steady_window(&run.measurement, &run.trial.plan),
        limits.block_size,
    )
}

/// The fit moved towards the trials, and their mean offset from it. Each weighs as much as the requests that it rests on.
fn matched(fit: &Fit, agreements: &[(usize, twin::Agreement)]) -> (Fit, f64) {
    let weight: usize = agreements.iter().map(|(requests, _)| requests).sum();
    let offset = agreements
        .iter()
        .map(|(requests, agreement)| *requests as f64 * agreement.offset)
        .sum::<f64>()
        / weight.max(1) as f64;
    (Forecast::adjusted(fit, offset.clamp(-0.3, 0.3)), offset)
}

/// Another candidate's fit, on this one's limits.
fn borrowed(context: &Context, limits: EngineLimits) -> Option<Fit> {
    context.task.prior.as_ref().map(|prior| Fit {
        limits,
        stalls: Stalls::default(),
        ..prior.clone()
    })
}

fn forecaster<'a>(
    context: &'a Context,
    fit: &Fit,
    seen: &[&Observed],
    precision: Precision,
) -> Forecast<'a> {
    let mut stalls = context.task.stalls.clone();
    stalls.merge(&fit.stalls);
    Forecast::new(
        context.slo(),
        &context.demand.traffic,
        fit.limits.block_size,
        stalls,
        seen,
        precision,
    )
}

/// The rate up to `at_most` at which a trial of `requests` requests should pass nine times in ten.
pub fn dependable_rate(
    context: &Context,
    fit: &Fit,
    runs: &[&TrialRun],
    at_most: f64,
    requests: usize,
) -> f64 {
    let seen: Vec<Observed> = runs.iter().map(|run| observe(run, fit.limits)).collect();
    forecaster(
        context,
        fit,
        &seen.iter().collect::<Vec<_>>(),
        Precision::Fine,
    )
    .dependable_rate(fit, at_most, requests)
}

/// What a fit that was made under one budget says about the context's. `own_error` is what it had there.
pub fn under_another_budget(
    context: &Context,
    fit: &Fit,
    runs: &[&TrialRun],
    own_error: f64,
) -> Finding {
    let mut seen: Vec<Observed> = runs.iter().map(|run| observe(run, fit.limits)).collect();
    let forecast = forecaster(
        context,
        fit,
        &seen.iter().collect::<Vec<_>>(),
        Precision::Fine,
    );
    // The fit was matched to the requests at the old budget's bound. Those at the new one met a calmer or busier server.
    let binding = forecast.binding(
        fit,
        forecast.capacity(fit, None, Precision::Coarse).max(1e-6),
    );
    let open_loop = seen
        .iter_mut()
        .zip(runs)
        .filter(|(_, run)| run.trial.plan.load.rate().is_some());
    let agreements = open_loop.filter_map(|(observed, _)| {
        observed.find_stalls(fit);
        observed.agreement_at_bound(fit, &binding?)
    });
    let (fit, _) = &matched(fit, &agreements.collect::<Vec<_>>());
    let rough = forecast.capacity(fit, None, Precision::Coarse);
    if rough <= 0.0 {
        return Finding::without_rate(
            Status::OverBudget,
            "extrapolation: the twin finds no rate within this budget".to_owned(),
        );
    }
    let (rate, sensitivity) = (
        forecast.capacity(fit, Some(rough), Precision::Fine),
        sensitivity(&forecast, fit, rough),
    );
    let distances = runs
        .iter()
        .filter_map(|run| Some((run.trial.plan.load.rate()? / rate).ln().abs()));
    let distance = distances.reduce(f64::min).unwrap_or(1.0).min(2.0);
    let own_error = own_error
        .hypot(FORM_ERROR * sensitivity)
        .hypot(EXTRAPOLATION_ERROR * distance);
    let binding = forecast.binding(fit, rate.max(1e-6));
    Answer {
        fit: fit.clone(),
        rate,
        own_error,
        distance,
        sensitivity,
        binding,
        precision: Precision::Fine,
    }
    .finding(&forecast)
}

fn sensitivity(forecast: &Forecast, fit: &Fit, rate: f64) -> f64 {
    let slower = forecast.capacity(
        &Forecast::adjusted(fit, 0.04),
        Some(0.94 * rate),
        Precision::Coarse,
    );
    if slower > 0.0 {
        ((rate / slower).ln() / 0.04).clamp(1.0, 10.0)
    } else {
        10.0
    }
}

/// Whether a fit predicts a trial that it has not seen.
pub fn predicts(context: &Context, fit: &Fit, run: &TrialRun, allowed: f64) -> bool {
    let mut observed = observe(run, fit.limits);
    observed.find_stalls(fit);
    let binding = context
        .slo()
        .limits
        .iter()
        .find(|limit| Some(limit.key()) == run.trial.judgement.binding);
    observed
        .agreement(fit, binding.unwrap_or(&OVERALL))
        .is_some_and(|agreement| agreement.offset.abs() <= allowed)
}
