//! The twin in place of the GPU: long runs at any rate, and the highest that meets a budget.

use statrs::distribution::{ContinuousCDF, Normal};

use super::cache::PrefixCache;
use super::engine::{Keep, Replay, Request, Timing, simulate};
use super::failures::OpenRequests;
use crate::domain::{
    Answer, Bottleneck, EngineLimits, Failures, Fit, Histogram, Limit, Metric, Shape, Silence, Slo,
    Stalls, Statistic, Traffic, mix, uniform,
};
use crate::stats::sample::{batches, mean, quantile};

/// How many requests stand for "indefinitely".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Enough to put candidates in order.
    Rough = 4_000,
    Coarse = 12_000,
    Fine = 100_000,
}

/// A queue at exactly its saturated throughput is not steady.
const STEADY_SHARE: f64 = 0.99;
/// A wandering speed goes through this many levels, up and down again in each `Precision::Rough` requests.
const LEVELS: usize = 20;

/// Every forecast of one workload faces the same requests and stalls, so that their luck cancels between candidates.
pub struct Forecast<'a> {
    slo: &'a Slo,
    requests: Vec<Request>,
    /// By request, how much slower than usual the machine is. The engine runs at one speed: a slower machine is the
    /// same as arrivals that much closer together, with latencies that much longer.
    slowdowns: Vec<f32>,
    stalls: Stalls,
    failures: Option<Failures>,
}

/// Answers by the length that was asked for, each class in order of the share that came. The same random number then
/// picks a like answer from any sample of them.
fn answer_classes(answers: &[Answer]) -> Vec<(u32, Vec<Answer>)> {
    let mut answers = answers.to_vec();
    answers.sort_by_cached_key(|answer| (answer.0, mix(answer.1.into(), answer.2.into())));
    let share = |answer: &Answer| f64::from(answer.2) / f64::from(answer.0);
    let mut classes: Vec<(u32, Vec<Answer>)> = Vec::new();
    for batch in batches(&answers, (answers.len() / 100).clamp(1, 8)) {
        let longest = batch[batch.len() - 1].0;
        match classes.last_mut() {
            Some((asked, class)) if *asked == longest => class.extend(batch),
            _ => classes.push((longest, batch.to_vec())),
        }
    }
    for (_, class) in &mut classes {
        class.sort_by(|a, b| share(a).total_cmp(&share(b)));
    }
    classes
}

impl<'a> Forecast<'a> {
    /// `fit` gives what was observed of the server: its answers, cache hits, stalls, failures and drift.
    pub fn new(slo: &'a Slo, traffic: &Traffic, fit: &Fit, precision: Precision) -> Forecast<'a> {
        let classes = answer_classes(&fit.background.answers);
        let mut cache = PrefixCache::primed(traffic, fit.limits);
        let level = |place: usize| {
            (fit.wander * Normal::standard().inverse_cdf((place as f64 + 0.5) / LEVELS as f64))
                .exp() as f32
        };
        let rising: Vec<f32> = (0..LEVELS).map(level).collect();
        let held = Precision::Rough as usize / (2 * LEVELS);
        let wave = rising
            .iter()
            .chain(rising.iter().rev())
            .flat_map(|level| std::iter::repeat_n(*level, held));
        let slowdowns: Vec<f32> = wave
            .cycle()
            .take(traffic.shapes.len().min(precision as usize))
            .collect();
        let (mut previous, mut at) = (0.0, 0.0);
        let requests = slowdowns.iter().enumerate().map(|(index, slowdown)| {
            let shape = traffic.shapes[index];
            let class = classes
                .iter()
                .find(|(longest, _)| *longest >= shape.output)
                .or(classes.last());
            let Answer(asked, came, steps) = class.map_or(Answer(1, 1, 1), |(_, class)| {
                class[(uniform(1, index) * class.len() as f64) as usize]
            });
            let scaled = |count: u32, by: f64| ((f64::from(count) * by).round() as u32).max(1);
            let input = scaled(shape.input, fit.ratios.prompt_tokens);
            let output = scaled(shape.output, f64::from(came) / f64::from(asked));
            at += (traffic.unit_times[index] - previous) / f64::from(*slowdown);
            previous = traffic.unit_times[index];
            Request {
                at,
                input,
                output,
                steps: scaled(shape.output, f64::from(steps) / f64::from(asked)),
                cached: (f64::from(cache.serve(Shape {
                    input,
                    output,
                    ..shape
                })) * fit.ratios.cache_hits) as u32,
                group: shape.group,
            }
        });
        Forecast {
            slo,
            requests: requests.collect(),
            slowdowns,
            stalls: fit.background.stalls.clone(),
            failures: fit.failures,
        }
    }

    /// Consecutive parts of it, each as long as a forecast of that precision.
    pub fn parts(&self, precision: Precision) -> impl Iterator<Item = Forecast<'a>> {
        let length = precision as usize;
        self.requests
            .chunks_exact(length)
            .zip(self.slowdowns.chunks_exact(length))
            .map(|(requests, slowdowns)| Forecast {
                requests: requests
                    .iter()
                    .map(|request| Request {
                        at: request.at - requests[0].at,
                        ..*request
                    })
                    .collect(),
                slowdowns: slowdowns.to_vec(),
                stalls: self.stalls.clone(),
                ..*self
            })
    }

    fn run(&self, fit: &Fit, rate: f64) -> Replay {
        let span_s = self
            .requests
            .last()
            .map_or(0.0, |request| request.at / rate);
        let lengths = &self.stalls.lengths_s;
        // At a very low rate, stalls would outnumber requests without changing the share of them that is hit.
        let count = ((span_s * lengths.len() as f64 / self.stalls.watched_s.max(1e-9)) as usize)
            .min(20 * self.requests.len());
        let stall = |index: usize| Silence {
            start_s: span_s * (index as f64 + uniform(2, index)) / count as f64,
            length_s: lengths[index % lengths.len()],
        };
        let stalls: Vec<Silence> = (0..count).map(stall).collect();
        let mut replay = simulate(
            fit,
            &self.requests,
            1.0 / rate,
            &stalls,
            Keep::gaps_if(self.slo.bounds(Metric::Itl)),
        );
        for (timing, slowdown) in replay.timings.iter_mut().zip(&self.slowdowns) {
            (timing.ttft, timing.e2el) = (timing.ttft * slowdown, timing.e2el * slowdown);
        }
        replay
    }

    /// A statistic in the long run at `rate`, in seconds.
    pub fn latency(&self, fit: &Fit, rate: f64, limit: &Limit) -> Option<f64> {
        let replay = self.run(fit, rate);
        statistic(limit, &self.requests, &replay.timings, &replay.gaps)
    }

    /// The failures expected, over those allowed.
    fn error_share(&self, requests: &[Request], timings: &[Timing], rate: f64) -> f64 {
        let Some(failures) = self.failures else {
            return 0.0;
        };
        let (mut open, mut failed) = (OpenRequests::default(), 0.0);
        for (index, (request, timing)) in requests.iter().zip(timings).enumerate() {
            let crowded = open.at(request.at / rate) >= failures.from_open;
            let share = if crowded {
                failures.share_above
            } else {
                failures.share_below
            };
            failed += share;
            if uniform(3, index) >= share {
                open.add(request.at / rate + f64::from(timing.e2el));
            }
        }
        failed / (self.slo.error_rate * requests.len() as f64).max(0.5)
    }

    /// The part of the budget that is most used, and by what share. `None` stands for the error rate.
    fn tightest(
        &self,
        requests: &[Request],
        timings: &[Timing],
        gaps: &Histogram,
        rate: f64,
    ) -> (Option<Limit>, f64) {
        let shares = self.slo.limits.iter().filter_map(|limit| {
            Some((
                Some(*limit),
                statistic(limit, requests, timings, gaps)? / limit.max_s(),
            ))
        });
        let errors = (None, self.error_share(requests, timings, rate).max(1e-9));
        shares.fold(
            errors,
            |most, other| if other.1 > most.1 { other } else { most },
        )
    }

    /// The part of the budget that is most used at `rate`, and by what share. `None` stands for the error rate.
    pub fn binding(&self, fit: &Fit, rate: f64) -> (Option<Limit>, f64) {
        let replay = self.run(fit, rate);
        self.tightest(&self.requests, &replay.timings, &replay.gaps, rate)
    }

    /// The highest rate with a steady queue, whatever the latency.
    pub fn ceiling(&self, fit: &Fit) -> f64 {
        let timings = simulate(fit, &self.requests, 0.0, &[], Keep::Nothing).timings;
        // Means over a range of requests, so that waves of equal requests do not matter.
        let tenth = timings.len() / 10;
        let begun = |part: usize| {
            mean(
                timings[part * tenth..(part + 1) * tenth]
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
        let span_s = begun(9)
            .zip(begun(1))
            .map_or(1.0, |(late, early)| late - early);
        STEADY_SHARE * (1.0 - stalled) * 8.0 * tenth as f64 / span_s.max(1e-9)
    }

    /// The capacity in requests a second; 0 if the budget is missed even when requests seldom meet.
    pub fn capacity(&self, fit: &Fit, near: Option<f64>) -> f64 {
        let ceiling = self.ceiling(fit);
        let (start, first_step) = near
            .filter(|rate| *rate > 0.0)
            .map_or((0.8 * ceiling, 0.2), |rate| (rate, 0.025));
        crossing(start, first_step, ceiling, |rate| self.binding(fit, rate).1)
    }

    /// The highest rate up to `at_most` at which the share `odds` of trials of `requests` requests meet the budget.
    pub fn dependable_rate(&self, fit: &Fit, at_most: f64, requests: usize, odds: f64) -> f64 {
        crossing(at_most, 0.04, at_most, |rate| {
            let replay = self.run(fit, rate);
            let trials = self
                .requests
                .chunks(requests.max(1))
                .zip(replay.timings.chunks(requests.max(1)));
            let mut shares: Vec<f32> = trials
                .map(|(requests, timings)| {
                    self.tightest(requests, timings, &replay.gaps, rate).1 as f32
                })
                .collect();
            quantile(&mut shares, odds).unwrap_or(0.0)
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
                    ..super::slowed(fit, 0.0)
                },
                Some(near),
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
