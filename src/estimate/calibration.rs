//! A candidate's performance model, fitted to the trials that count, and the speed that they give it.

use std::cmp::Reverse;

use super::speed::{Sample, Speed, Standing, vote};
use crate::domain::{
    Background, EngineLimits, Fit, Limit, Metric, Purpose, Routing, Slo, Statistic, Traffic, Trial,
    TrialRun,
};
use crate::performance::{
    self, Binding, Forecast, Observed, Precision, PrefixCache, Reading, Stretch, slowed,
    with_background,
};
use crate::stats::sample::{mean, median, quantile};
use crate::stats::steady_window;

/// The form of the step time is fitted on this many of the largest trials, which bounds the computing.
const FITTED_TRIALS: usize = 4;

/// Assumed: no performance model comes closer to single requests than this, and a smaller misfit is luck.
const LEAST_MISFIT: f64 = 0.005;
/// What is compared when no latency limit binds.
pub(super) const OVERALL: Limit = Limit {
    statistic: Statistic::Percentile(90.0),
    metric: Metric::E2el,
    max_ms: f64::MAX,
    class: None,
};
/// Where the fit of hidden limits begins: the largest token budget in common use.
const UNLIMITED: EngineLimits = EngineLimits {
    long_prefill: None,
    by_priority: false,
    scheduling: crate::domain::Scheduling::MIXED,
    max_seqs: 1 << 14,
    max_tokens: 1 << 14,
    kv_tokens: None,
    offloaded_tokens: 0,
    ranks: 1,
    block_size: 16,
    drafts: 0,
    unusual_graph: None,
};

/// All that an estimate depends on.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub slo: &'a Slo,
    pub traffic: &'a Traffic,
    /// In any order.
    pub runs: &'a [&'a TrialRun],
    /// Absent if the server does not tell, as behind a gateway.
    pub limits: Option<EngineLimits>,
    /// A similar candidate's fit, from which this one's begins.
    pub prior: Option<&'a Fit>,
    /// Pooled over the other candidates.
    pub elsewhere: &'a Background,
}

pub struct Calibration<'a> {
    pub(super) evidence: Evidence<'a>,
    /// At a slowness of 0, with this candidate's own background.
    pub(super) fit: Fit,
    pub(super) speed: Speed,
    pub(super) samples: Vec<Sample>,
    /// In order of time. Lone requests are left out once there is a trial under load.
    pub trials: Vec<&'a Trial>,
    pub standings: Vec<Standing>,
    /// How far single requests scatter around the performance model, in terms of speed.
    pub(super) misfit: f64,
    /// A first figure for the capacity.
    pub(super) rough_rate: f64,
}

impl<'a> Calibration<'a> {
    /// Absent until a request has been answered.
    pub fn of(evidence: Evidence<'a>) -> Option<Calibration<'a>> {
        let limits = evidence.limits.unwrap_or(UNLIMITED);
        let mut runs: Vec<&TrialRun> = evidence.runs.to_vec();
        runs.sort_by(|a, b| a.trial.ended_at.total_cmp(&b.trial.ended_at));
        let cache = PrefixCache::primed(evidence.traffic, limits);
        // Behind a sticky router, the prefixes that a replica meets depend on the trial's rate.
        let mut fleets = runs.iter().filter_map(|run| run.trial.plan.fleet);
        let is_sticky = fleets.any(|it| it.routing == Routing::Sticky);
        let observe = |run: &&TrialRun| {
            let cache = match is_sticky {
                true => PrefixCache::primed_for(&run.measurement.records, limits),
                false => cache.clone(),
            };
            let window = steady_window(&run.measurement, &run.trial.plan, evidence.slo);
            Observed::new(run, window, cache)
        };
        let all: Vec<Observed> = runs.iter().map(observe).collect();
        let failures = performance::fit_failures(&all.iter().collect::<Vec<_>>());
        let answered = runs
            .iter()
            .map(|run| &run.trial)
            .zip(all)
            .filter(|(trial, _)| trial.judgement.mean_e2el_s > 0.0);
        let (alone, loaded): (Vec<_>, Vec<_>) =
            answered.partition(|(trial, _)| trial.plan.purpose == Purpose::Alone);
        let start = match evidence.prior {
            // The descent works on logarithms, so it cannot leave a cost of zero.
            Some(prior) if prior.cost.ungraphed > 0.0 => Fit {
                limits,
                ..slowed(prior, 0.0)
            },
            _ => performance::first_guess(&alone.first().or(loaded.first())?.1, limits)?,
        };
        let (trials, mut observed): (Vec<&Trial>, Vec<Observed>) =
            if loaded.is_empty() { alone } else { loaded }
                .into_iter()
                .unzip();
        // The fit decides which silences are stalls and which trials count, and depends on both, so it is made twice.
        let hidden = evidence.limits.is_none();
        let mut fit = Fit {
            failures,
            ..fitted(&start, &mut observed, hidden)
        };
        let first = Calibration::read(evidence, &fit, &trials, &mut observed)?;
        if observed.iter().any(|seen| !seen.counts) {
            fit = fitted(&start, &mut observed, hidden);
        } else if first.fit.background.stalls.lengths_s.is_empty() {
            return Some(first);
        } else {
            fit = fitted(&fit, &mut observed, false);
        }
        Calibration::read(evidence, &Fit { failures, ..fit }, &trials, &mut observed)
    }

    /// Reads each trial at the limit that binds, and weighs it by its distance from the capacity.
    fn read(
        evidence: Evidence<'a>,
        fit: &Fit,
        trials: &[&'a Trial],
        observed: &mut [Observed],
    ) -> Option<Calibration<'a>> {
        let mut fit = with_background(fit, observed);
        let counted = observed.iter().filter(|seen| seen.counts);
        let usual = slowed(&fit, median(counted.map(|seen| seen.slowness))?);
        let whole = pooled(&fit, evidence.elsewhere);
        let forecast = Forecast::new(evidence.slo, evidence.traffic, &whole, Precision::Rough);
        let idle_rate = forecast.ceiling(&usual) / 1000.0;
        let lone_s = forecast.latency(&usual, idle_rate, &OVERALL)?;
        // Near an idle server all rates are alike, so load is measured by the requests in flight and one more.
        let load = |rate: f64| (rate * lone_s).ln_1p();
        let mut rough_rate = forecast.capacity(&usual, None);
        let limit = match forecast.binding(&usual, rough_rate.max(idle_rate)).0 {
            Binding::Latency(limit) => limit,
            Binding::Errors | Binding::Saturation => OVERALL,
        };
        let readings: Vec<_> = observed
            .iter()
            .map(|seen| seen.read(&fit, &limit))
            .collect();
        // A disturbed trial fits badly, and must not be taken for a poor performance model.
        let mut misfits: Vec<f32> = readings
            .iter()
            .map(|reading| reading.misfit as f32)
            .collect();
        let misfit = quantile(&mut misfits, 0.25)?.max(LEAST_MISFIT);
        let tail_noise = misfit.hypot(tail_scatter(&readings));
        let samples_at = |capacity: f64, slowness: fn(&Stretch) -> f64, noise: f64| {
            let mut samples = Vec::new();
            for (place, (trial, reading)) in trials.iter().zip(&readings).enumerate() {
                let began_s = trial.ended_at - trial.duration_s;
                let rate = if trial.plan.purpose == Purpose::Alone {
                    0.0
                } else {
                    trial.judgement.arrival_rate
                };
                samples.extend(reading.stretches.iter().map(|stretch| Sample {
                    slowness: slowness(stretch),
                    trial: place,
                    start: trial.start,
                    span_s: began_s + stretch.span_s.start..began_s + stretch.span_s.end,
                    distance: load(rate) - load(capacity),
                    noise: noise * (100.0 / stretch.requests as f64).sqrt(),
                }));
            }
            Some(samples).filter(|samples| !samples.is_empty())
        };
        // A machine that slows down slows every request, so drift and disturbances are read from the bulk of them. The
        // statistic that binds has the performance model's errors in the tail as well.
        let speed_at = |capacity: f64| {
            let bulk = samples_at(capacity, |stretch| stretch.bulk_slowness, misfit)?;
            let standings = vote(&bulk, trials.len(), &evidence.elsewhere.drift);
            let drift = Speed::of(&bulk, &standings, &[]).drift_likelihood;
            let samples = samples_at(capacity, |stretch| stretch.slowness, tail_noise)?;
            let mut known = Background {
                drift: drift.clone(),
                ..Background::default()
            };
            known.merge(evidence.elsewhere);
            Some((
                Speed::of(&samples, &standings, &known.drift),
                samples,
                standings,
                drift,
            ))
        };
        let slowness = speed_at(rough_rate)?.0.quantile(0.5);
        rough_rate = forecast.capacity(&slowed(&fit, slowness), Some(rough_rate));
        let (speed, samples, standings, drift) = speed_at(rough_rate)?;
        for (seen, standing) in observed.iter_mut().zip(&standings) {
            seen.counts = *standing == Standing::Counts;
        }
        fit = with_background(&fit, observed);
        fit.wander = speed.wander(0.5);
        fit.background.drift = drift;
        Some(Calibration {
            evidence,
            fit,
            speed,
            samples,
            trials: trials.to_vec(),
            standings,
            misfit,
            rough_rate,
        })
    }

    /// The fit at the likeliest speed.
    pub fn fit(&self) -> Fit {
        Fit {
            cost: slowed(&self.fit, self.speed.quantile(0.5)).cost,
            ..self.fit.clone()
        }
    }

    pub fn with_standing(
        &self,
        standing: Standing,
    ) -> impl DoubleEndedIterator<Item = &'a Trial> + Clone {
        self.trials
            .iter()
            .zip(&self.standings)
            .filter(move |(_, it)| **it == standing)
            .map(|(trial, _)| *trial)
    }

    /// The mean slowness of the trials of a standing.
    pub(super) fn slowness_of(&self, standing: Standing) -> Option<f64> {
        mean(
            self.samples
                .iter()
                .filter(|it| self.standings[it.trial] == standing)
                .map(|it| it.slowness),
        )
    }
}

/// How far the statistic that binds scatters around the bulk, in terms of speed and for a stretch of 100 requests.
fn tail_scatter(readings: &[Reading]) -> f64 {
    let stretches = || readings.iter().flat_map(|reading| &reading.stretches);
    let apart = |stretch: &Stretch| stretch.slowness - stretch.bulk_slowness;
    let usual = mean(stretches().map(apart)).unwrap_or(0.0);
    let squares = stretches()
        .map(|stretch| (apart(stretch) - usual).powi(2) * stretch.requests as f64 / 100.0);
    mean(squares).unwrap_or(0.0).sqrt()
}

/// Fits the largest trials that count, and gives every trial its speed and its stalls.
fn fitted(start: &Fit, observed: &mut [Observed], hidden_limits: bool) -> Fit {
    let mut largest: Vec<&mut Observed> = observed.iter_mut().filter(|seen| seen.counts).collect();
    largest.sort_by_key(|seen| Reverse(seen.answers.len()));
    largest.truncate(FITTED_TRIALS);
    let limited = hidden_limits.then(|| performance::fit_limits(start, &largest));
    let fit = performance::fit(limited.as_ref().unwrap_or(start), &mut largest);
    for seen in observed {
        seen.slowness = seen.matching_slowness(&fit);
        seen.find_stalls(&fit);
    }
    fit
}

/// `fit` with what the other candidates have seen as well.
pub(super) fn pooled(fit: &Fit, elsewhere: &Background) -> Fit {
    let mut fit = fit.clone();
    fit.background.merge(elsewhere);
    fit
}
