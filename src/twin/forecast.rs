//! The twin in place of the GPU: long runs at any rate, and the highest that meets a budget.

use super::engine::{Replay, Request, Timing, simulate};
use super::fitting::slowed;
use super::observed::{Observed, cached_tokens};
use crate::domain::{
    Bottleneck, EngineLimits, Fit, Histogram, Limit, Metric, Silence, Slo, Stalls, Statistic,
    Traffic, mix,
};
use crate::stats::sample::{mean, quantile, variance};

/// How long a run stands for "indefinitely".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Enough to put candidates in order.
    Rough = 4_000,
    Coarse = 12_000,
    Fine = 100_000,
}

/// A queue at exactly its saturated throughput is not steady.
const STEADY_SHARE: f64 = 0.99;

/// Every forecast of one workload faces the same requests and stalls, so that their luck cancels between candidates.
pub struct Forecast<'a> {
    slo: &'a Slo,
    requests: Vec<Request>,
    stalls: Stalls,
    /// The relative error of the mean output length, where that had to be sampled from the trials.
    pub length_error: f64,
}

fn uniform(stream: u64, index: usize) -> f64 {
    (mix(stream, index as u64) >> 11) as f64 / (1u64 << 53) as f64
}

impl<'a> Forecast<'a> {
    /// `seen` corrects the workload where the server departs from it: early stops, speculation, lost cache hits.
    pub fn new(
        slo: &'a Slo,
        traffic: &Traffic,
        block_size: u32,
        stalls: Stalls,
        seen: &[&Observed],
        longest: Precision,
    ) -> Forecast<'a> {
        let latest = seen.last();
        let (input_ratio, hit_ratio) =
            latest.map_or((1.0, 1.0), |trial| (trial.input_ratio, trial.hit_ratio));
        let stops_early = latest.is_some_and(|trial| trial.output_ratio < 0.98);
        let speculative = latest.is_some_and(|trial| trial.speculative);
        let answered: Vec<&Request> = seen
            .iter()
            .flat_map(|trial| trial.requests.iter().zip(&trial.timings))
            .filter_map(|(r, t)| t.and(Some(r)))
            .collect();

        let scheduled = traffic
            .shapes
            .iter()
            .zip(&traffic.unit_times)
            .take(longest as usize)
            .enumerate();
        let requests = scheduled.map(|(index, (shape, at))| {
            let like = answered.get((uniform(1, index) * answered.len() as f64) as usize);
            let input = ((f64::from(shape.input) * input_ratio).round() as u32).max(1);
            let output = like
                .filter(|_| stops_early)
                .map_or(shape.output, |like| like.output.min(shape.output));
            let steps_per_token = like
                .filter(|_| speculative)
                .map_or(1.0, |like| f64::from(like.steps) / f64::from(like.output));
            let steps = ((f64::from(output) * steps_per_token).round() as u32).max(1);
            Request {
                at: *at,
                input,
                output,
                steps,
                cached: cached_tokens(shape.shared, input, block_size, hit_ratio),
            }
        });
        let outputs = || answered.iter().map(|request| f64::from(request.output));
        let length_error = variance(outputs())
            .zip(mean(outputs()))
            .filter(|_| stops_early);
        let length_error = length_error.map_or(0.0, |(variance, mean)| {
            (variance / answered.len() as f64).sqrt() / mean
        });
        Forecast {
            slo,
            requests: requests.collect(),
            stalls,
            length_error,
        }
    }

    /// `fit` with every time multiplied by e^`offset`.
    pub fn adjusted(fit: &Fit, offset: f64) -> Fit {
        slowed(fit, offset)
    }

    fn first(&self, precision: Precision) -> &[Request] {
        &self.requests[..self.requests.len().min(precision as usize)]
    }

    fn run(&self, fit: &Fit, rate: f64, precision: Precision) -> Replay {
        let requests = self.first(precision);
        let span_s = requests.last().map_or(0.0, |request| request.at / rate);
        let lengths = &self.stalls.lengths_s;
        // At a very low rate, stalls would outnumber requests without changing the share of them that is hit.
        let count = ((span_s * lengths.len() as f64 / self.stalls.watched_s.max(1e-9)) as usize)
            .min(20 * requests.len());
        let stall = |index: usize| Silence {
            start_s: span_s * (index as f64 + uniform(2, index)) / count as f64,
            length_s: lengths[(uniform(3, index) * lengths.len() as f64) as usize],
        };
        let stalls: Vec<Silence> = (0..count).map(stall).collect();
        simulate(
            fit,
            requests,
            1.0 / rate,
            &stalls,
            self.slo.bounds(Metric::Itl),
        )
    }

    /// Each limit's statistic in the long run at `rate`, in seconds.
    pub fn latencies(&self, fit: &Fit, rate: f64, precision: Precision) -> Vec<Option<f64>> {
        let replay = self.run(fit, rate, precision);
        self.slo
            .limits
            .iter()
            .map(|limit| statistic(limit, &self.requests, &replay.timings, &replay.gaps))
            .collect()
    }

    fn budget_share(&self, requests: &[Request], timings: &[Timing], gaps: &Histogram) -> f64 {
        let ratios =
            self.slo.limits.iter().filter_map(|limit| {
                Some(statistic(limit, requests, timings, gaps)? / limit.max_s())
            });
        ratios.fold(1e-9, f64::max)
    }

    /// The limit that is nearest to being broken at `rate`, unless the queue gives way first.
    pub fn binding(&self, fit: &Fit, rate: f64) -> Option<Limit> {
        let latencies = self.latencies(fit, rate, Precision::Coarse);
        let ratios = self
            .slo
            .limits
            .iter()
            .zip(latencies)
            .filter_map(|(limit, seconds)| Some((seconds? / limit.max_s(), *limit)));
        let tightest = ratios.max_by(|a, b| a.0.total_cmp(&b.0))?;
        (rate < 0.995 * self.ceiling(fit)).then_some(tightest.1)
    }

    /// The highest rate with a steady queue, whatever the latency.
    fn ceiling(&self, fit: &Fit) -> f64 {
        let timings = simulate(fit, self.first(Precision::Coarse), 0.0, &[], false).timings;
        // Means over a range of requests, so that waves of equal requests do not matter.
        let fifth = timings.len() / 5;
        let begun = |part: usize| {
            mean(
                timings[part * fifth..(part + 1) * fifth]
                    .iter()
                    .map(|timing| f64::from(timing.ttft)),
            )
        };
        let stalled = self
            .stalls
            .lengths_s
            .iter()
            .map(|length| f64::from(*length))
            .sum::<f64>()
            / self.stalls.watched_s.max(1e-9);
        let span_s = begun(4)
            .zip(begun(1))
            .map_or(1.0, |(late, early)| late - early);
        STEADY_SHARE * (1.0 - stalled.min(0.9)) * 3.0 * fifth as f64 / span_s.max(1e-9)
    }

    /// The capacity in requests a second; 0 if the budget is missed even when requests seldom meet.
    pub fn capacity(&self, fit: &Fit, near: Option<f64>, precision: Precision) -> f64 {
        let ceiling = self.ceiling(fit);
        if self.slo.limits.is_empty() {
            return ceiling;
        }
        let (start, first_step) = near
            .filter(|rate| *rate > 0.0)
            .map_or((0.8 * ceiling, 0.2), |rate| (rate, 0.025));
        crossing(start, first_step, ceiling, |rate| {
            let replay = self.run(fit, rate, precision);
            self.budget_share(&self.requests, &replay.timings, &replay.gaps)
        })
    }

    /// The highest rate up to `at_most` at which nine in ten stretches of `requests` requests meet the budget.
    pub fn dependable_rate(&self, fit: &Fit, at_most: f64, requests: usize) -> f64 {
        let precision = if requests > 200 {
            Precision::Fine
        } else {
            Precision::Coarse
        };
        crossing(at_most, 0.04, at_most, |rate| {
            let replay = self.run(fit, rate, precision);
            let stretches = self
                .requests
                .chunks(requests.max(1))
                .zip(replay.timings.chunks(requests.max(1)));
            let mut budget_shares: Vec<f32> = stretches
                .map(|(requests, timings)| {
                    self.budget_share(requests, timings, &replay.gaps) as f32
                })
                .collect();
            quantile(&mut budget_shares, 0.9).unwrap_or(0.0)
        })
    }

    /// Which limit, if doubled, would raise the capacity most.
    pub fn bottleneck(&self, fit: &Fit, near: f64) -> Bottleneck {
        let limits = fit.limits;
        let seqs = limits.max_seqs.saturating_mul(2);
        let doubled = [
            (
                Bottleneck::MaxNumSeqs,
                EngineLimits {
                    max_seqs: seqs,
                    max_tokens: limits.max_tokens.max(seqs),
                    ..limits
                },
            ),
            (
                Bottleneck::MaxNumBatchedTokens,
                EngineLimits {
                    max_tokens: limits.max_tokens.saturating_mul(2),
                    ..limits
                },
            ),
            (
                Bottleneck::KvCache,
                EngineLimits {
                    kv_tokens: limits.kv_tokens.map(|tokens| tokens * 2),
                    ..limits
                },
            ),
        ];
        let capacity = |limits| {
            self.capacity(
                &Fit {
                    limits,
                    ..fit.clone()
                },
                Some(near),
                Precision::Rough,
            )
        };
        let worthwhile = 1.04 * capacity(limits);
        let gains = doubled
            .into_iter()
            .map(|(name, limits)| (name, capacity(limits)))
            .filter(|(_, rate)| *rate > worthwhile);
        gains
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .map_or(Bottleneck::Compute, |(name, _)| name)
    }
}

fn statistic(
    limit: &Limit,
    requests: &[Request],
    timings: &[Timing],
    gaps: &Histogram,
) -> Option<f64> {
    let values = timings
        .iter()
        .zip(requests)
        .filter_map(|(timing, request)| limit.metric.of(timing.ttft, timing.e2el, request.output));
    match (limit.metric, limit.statistic) {
        (Metric::Itl, Statistic::Mean) => gaps.mean(),
        (Metric::Itl, Statistic::Percentile(percent)) => gaps.quantile(percent / 100.0),
        (_, Statistic::Mean) => mean(values.map(f64::from)),
        (_, Statistic::Percentile(percent)) => {
            quantile(&mut values.collect::<Vec<_>>(), percent / 100.0)
        }
    }
}

/// The rate up to `ceiling` at which a rising `budget_share` crosses 1, or 0 if it is above 1 at a thousandth of that.
fn crossing(start: f64, first_step: f64, ceiling: f64, budget_share: impl Fn(f64) -> f64) -> f64 {
    let at = |rate: f64| (rate, budget_share(rate).ln());
    let mut point = at(start.min(ceiling));
    let mut step = first_step;
    let (mut under, mut over) = loop {
        let rising = point.1 <= 0.0;
        if rising && point.0 >= ceiling {
            return ceiling;
        } else if !rising && point.0 < ceiling / 1000.0 {
            return 0.0;
        }
        let next = at((point.0 * (if rising { step } else { -step }).exp()).min(ceiling));
        match (rising, next.1 <= 0.0) {
            (true, false) => break (point, next),
            (false, true) => break (next, point),
            _ => (point, step) = (next, (2.0 * step).min(1.5)),
        }
    };
    while over.0 > 1.03 * under.0 {
        let middle = at((under.0 * over.0).sqrt());
        *(if middle.1 <= 0.0 {
            &mut under
        } else {
            &mut over
        }) = middle;
    }
    under.0 + (over.0 - under.0) * under.1 / (under.1 - over.1)
}
