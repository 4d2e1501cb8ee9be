//! Carries what is known of the speed, and of all else that was sampled, through the performance model to a rate.

use super::calibration::{Calibration, pooled};
use super::speed::{Sample, Standing};
use crate::domain::{Basis, Bottleneck, Estimate, Fit, Purpose, Trial};
use crate::performance::{Binding, Forecast, Precision, resampled, slowed};
use crate::stats::Z90;
use crate::stats::sample::{mean, standard_error};

/// The error in speed that no number of trials removes, because the long run has rarer batches than they do: a fixed
/// part, and a share of the performance model's misfit. Set on development seeds, so that intervals hold.
const FORM_ERROR: (f64, f64) = (0.002, 0.25);
/// The error in rate that is left with exact speeds. Set on development seeds of steady servers.
const ENGINE_ERROR: f64 = 0.011;
/// The least deviation of the speed from start to start, however steady one start is. Assumed.
const START_ERROR: f64 = 0.005;
/// Near a tight budget the rate hangs on what it costs when requests meet. This is the error in rate while none has
/// been seen to. Set on development seeds.
const MEETING_ERROR: f64 = 0.35;
/// Enough to give a deviation to within a third.
const RESAMPLES: usize = 5;

/// Rates are 0 where the budget is missed even on an idle server.
#[derive(Clone, Debug)]
pub struct Capacity {
    pub rate: f64,
    /// The ends of the 90% interval.
    pub low: f64,
    pub high: f64,
    /// The low end, lowered for rare slow spells. Absent after a short forecast, and where no rate would outlast them.
    pub through_spells: Option<f64>,
    pub binding: Binding,
    /// The highest rate with a steady queue, whatever the latency.
    pub ceiling: f64,
    /// Relative standard errors: from the speed's samples, from the performance model's form, and from resampling.
    errors: [f64; 3],
    /// The same from the luck of its start, which no trial on it removes.
    start_error: f64,
}

impl Capacity {
    /// The part of the relative standard error that forecasts of one workload do not share.
    pub fn own_error(&self) -> f64 {
        self.errors.iter().fold(0.0, |sum, error| sum.hypot(*error))
    }

    pub fn half_width(&self) -> f64 {
        (self.high - self.low) / (2.0 * self.rate)
    }
}

impl Calibration<'_> {
    fn forecast(&self, fit: &Fit, precision: Precision) -> Forecast<'_> {
        Forecast::new(self.evidence.slo, self.evidence.traffic, fit, precision)
    }

    fn pooled_fit(&self) -> Fit {
        pooled(&self.fit, self.evidence.elsewhere)
    }

    /// About how many requests found another in the server.
    fn meetings(&self) -> f64 {
        let met = |trial: &Trial| {
            let others = trial.judgement.arrival_rate * trial.judgement.mean_e2el_s;
            trial.completed as f64 * -(-others).exp_m1()
        };
        let loaded = self
            .with_standing(Standing::Counts)
            .filter(|trial| trial.plan.purpose != Purpose::Alone);
        loaded.map(met).sum()
    }

    /// Only the central rate needs a long forecast: the interval is made of ratios between short ones.
    pub fn capacity(&self, precision: Precision) -> Capacity {
        let (fit, centre) = (self.pooled_fit(), self.speed.quantile(0.5));
        let (short, usual) = (self.forecast(&fit, Precision::Coarse), slowed(&fit, centre));
        let coarse = short.capacity(&usual, Some(self.rough_rate));
        // Near a tight budget 1% of speed is several of rate, and more on the slow side.
        let form = Z90 * FORM_ERROR.0.hypot(FORM_ERROR.1 * self.misfit);
        let sampled = [0.95, 0.05].map(|share| self.speed.quantile(share) - centre);
        let reach = sampled.map(|sampled| sampled.hypot(form).copysign(sampled));
        let [slow, fast] = reach.map(|reach| {
            short.capacity(&slowed(&fit, centre + reach), Some(coarse * (-reach).exp()))
        });
        let ceiling = short.ceiling(&usual);
        let binding = if coarse >= ceiling {
            Binding::Saturation
        } else {
            short.binding(&usual, coarse.max(ceiling / 1000.0)).0
        };
        if coarse <= 0.0 {
            return Capacity {
                rate: 0.0,
                low: 0.0,
                high: fast,
                through_spells: None,
                binding,
                ceiling,
                errors: [1.0, 0.0, 0.0],
                start_error: 0.0,
            };
        }
        let apart = |rate: f64| (rate.max(coarse / 20.0) / coarse).ln();
        let deviation = |rates: Vec<f64>| {
            standard_error(&rates.into_iter().map(apart).collect::<Vec<_>>()).unwrap_or(0.0)
                * (RESAMPLES as f64).sqrt()
        };
        let (mut rate, mut resampling, mut luck) = (coarse, 0.0f64, 0.0);
        let mut through_spells = 0.0;
        if precision == Precision::Fine {
            let long = self.forecast(&fit, precision);
            rate = long.capacity(&usual, Some(coarse));
            through_spells = long.capacity_through_spells(&usual, rate, ceiling);
            let parts: Vec<f64> = long
                .parts(Precision::Coarse)
                .take(RESAMPLES)
                .map(|part| part.capacity(&usual, Some(rate)))
                .collect();
            // Conversations that once lose the cache do not win it back, so the worst spell decides a run of any length.
            // That luck does not average out, and shows in how much more the parts carry than the whole.
            let collapse = mean(parts.iter().map(|part| apart(*part) - apart(rate)))
                .filter(|_| self.evidence.traffic.has_conversations())
                .map_or(0.0, |gap| gap.max(0.0));
            let averaged = (Precision::Coarse as usize as f64 / precision as usize as f64).sqrt();
            luck = (averaged * deviation(parts)).hypot(collapse);
            let draws = (0..RESAMPLES).map(|draw| {
                let other = resampled(
                    &fit,
                    self.speed.wander((draw as f64 + 0.5) / RESAMPLES as f64),
                    draw,
                );
                self.forecast(&other, Precision::Coarse)
                    .capacity(&usual, Some(coarse))
            });
            resampling = deviation(draws.collect());
        }
        let resampling = resampling.hypot(MEETING_ERROR / (1.0 + self.meetings()).sqrt());
        let sensitivity = (apart(fast) - apart(slow)) / (reach[0] - reach[1]);
        let start_error = sensitivity * START_ERROR;
        let lasting = ENGINE_ERROR.hypot(start_error);
        let margin = |end: f64| apart(end).hypot(Z90 * resampling.hypot(luck).hypot(lasting));
        let errors = [
            sensitivity * (sampled[0] - sampled[1]) / (2.0 * Z90),
            sensitivity * form / Z90,
            resampling,
        ];
        let lowered = (-margin(slow)).exp();
        Capacity {
            rate,
            low: rate * lowered,
            through_spells: (through_spells > 0.0).then_some(through_spells * lowered),
            high: rate.max(coarse / 20.0) * margin(fast).exp(),
            binding,
            ceiling,
            errors,
            start_error,
        }
    }

    pub fn estimate(&self, capacity: &Capacity) -> Estimate {
        let limited_by = if self
            .with_standing(Standing::Counts)
            .any(|trial| trial.client_limited && !trial.judgement.within_budget())
        {
            Some(Bottleneck::Client)
        } else if self.evidence.limits.is_some() && capacity.binding != Binding::Errors {
            Some(
                self.forecast(&self.pooled_fit(), Precision::Rough)
                    .bottleneck(&self.fit(), capacity.rate),
            )
        } else {
            None
        };
        Estimate {
            rate: capacity.rate,
            low: Some(capacity.low),
            high: Some(capacity.high),
            through_spells: capacity.through_spells,
            own_error: capacity.own_error(),
            basis: Basis::Calibrated,
            limited_by,
            users: None,
        }
    }

    /// The share of its error that would be left after one more trial of `requests` requests at the capacity.
    pub fn error_left(&self, capacity: &Capacity, requests: usize) -> f64 {
        let Some(last) = self.samples.last() else {
            return 1.0;
        };
        let more = Sample {
            trial: self.trials.len(),
            span_s: last.span_s.end..last.span_s.end + requests as f64 / capacity.rate,
            distance: 0.0,
            noise: self.misfit * (100.0 / requests as f64).sqrt(),
            ..last.clone()
        };
        let narrower = self
            .speed
            .width_with(&self.samples, &self.standings, &[more])
            / self.speed.width();
        let so_far = self
            .trials
            .iter()
            .map(|trial| trial.completed)
            .sum::<usize>() as f64;
        let [sampled, form, resampling] = capacity.errors;
        let errors = [
            sampled * narrower,
            form,
            resampling * (so_far / (so_far + requests as f64)).sqrt(),
        ];
        let whole = |errors: [f64; 3]| errors.into_iter().fold(capacity.start_error, f64::hypot);
        whole(errors) / whole(capacity.errors)
    }

    /// The capacity before a lasting change of speed, if there was one.
    pub fn rate_before_change(&self) -> Option<f64> {
        let before = slowed(&self.fit, self.slowness_of(Standing::Outdated)?);
        Some(
            self.forecast(&self.pooled_fit(), Precision::Coarse)
                .capacity(&before, None),
        )
    }

    /// The highest rate up to `at_most` at which the share `odds` of trials of `requests` requests should pass.
    pub fn dependable_rate(&self, at_most: f64, requests: usize, odds: f64) -> f64 {
        self.forecast(&self.pooled_fit(), Precision::Fine)
            .dependable_rate(&self.fit(), at_most, requests, odds)
    }
}
