//! The performance model in place of the GPU: long runs at any rate, and the highest that meets a budget.

use std::borrow::Cow;

use statrs::distribution::{ContinuousCDF, Normal};

use super::cache::PrefixCache;
use super::conversations::LONG_PAUSE_S;
use super::engine::{Keep, Replay, Timing, closed_loop, converse, simulate};
use super::open_requests::OpenRequests;
use super::request::Request;
use super::served::Served;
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

/// A part of the budget.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Binding {
    Latency(Limit),
    Errors,
    Saturation,
}

/// A queue at exactly its saturated throughput is not steady.
const STEADY_SHARE: f64 = 0.99;
/// A wandering speed goes through this many levels, up and down again in each `Precision::Rough` requests.
const LEVELS: usize = 20;

/// Assumed: for this share of the time a server runs at this share of its speed, in spells that no trial meets.
const SPELLS: (f64, f64) = (0.005, 0.5);

/// Every forecast of one workload faces the same requests and stalls, so that their luck cancels between candidates.
pub struct Forecast<'a> {
    slo: &'a Slo,
    requests: Vec<Request>,
    /// By request, how much slower than usual the machine is. The engine runs at one speed: a slower machine is the
    /// same as arrivals that much closer together, with latencies that much longer.
    slowdowns: Vec<f32>,
    stalls: Stalls,
    failures: Option<Failures>,
    has_conversations: bool,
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
            let longer = *fit
                .class_prompts
                .get(usize::from(shape.class))
                .unwrap_or(&fit.ratios.prompt_tokens);
            let input = scaled(shape.input, longer);
            let output = scaled(shape.output, f64::from(came) / f64::from(asked));
            at += (traffic.unit_times[index] - previous) / f64::from(*slowdown);
            previous = traffic.unit_times[index];
            let may_last =
                fit.limits.kv_tokens.is_some() || f64::from(shape.pause_s) <= LONG_PAUSE_S;
            let history = (f64::from(shape.history) * longer) as u32 * u32::from(may_last);
            let real = Shape {
                input,
                output,
                history,
                ..shape
            };
            let meant = Request::new(at, real, cache.serve(real));
            let hit = |tokens: u32| (f64::from(tokens) * fit.ratios.cache_hits) as u32;
            Request {
                steps: scaled(shape.output, f64::from(steps) / f64::from(asked)),
                cached: hit(meant.cached),
                history: hit(meant.history),
                pause_s: Request::of(traffic, index)
                    .pause_s
                    .map(|pause_s| pause_s / slowdown),
                ..meant
            }
        });
        Forecast {
            slo,
            requests: requests.collect(),
            slowdowns,
            stalls: fit.background.stalls.clone(),
            failures: fit.failures,
            has_conversations: traffic.has_conversations(),
        }
        .at_unit_rate()
    }

    /// Stretches conversations in time, so that there is one request for each unit of it however few they are.
    fn at_unit_rate(mut self) -> Forecast<'a> {
        let span = self.requests.last().map_or(0.0, |request| request.at);
        if self.has_conversations && span > 0.0 {
            let scale = self
                .slowdowns
                .iter()
                .map(|slowdown| 1.0 / f64::from(*slowdown))
                .sum::<f64>()
                / span;
            self.requests
                .iter_mut()
                .for_each(|request| request.at *= scale);
        }
        self
    }

    /// Consecutive parts of it, each as long as a forecast of that precision.
    pub fn parts(&self, precision: Precision) -> impl Iterator<Item = Forecast<'a>> {
        let length = precision as usize;
        self.requests
            .chunks_exact(length)
            .zip(self.slowdowns.chunks_exact(length))
            .map(|(requests, slowdowns)| {
                Forecast {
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
                }
                .at_unit_rate()
            })
    }

    /// Returns the requests in the order in which they arrived, which is that of the timings.
    fn run(&self, fit: &Fit, rate: f64) -> (Cow<'_, [Request]>, Replay) {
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
        let keep = Keep::gaps_if(self.slo.bounds(Metric::Itl));
        let mut replay = if self.has_conversations {
            converse(fit, &self.requests, rate, &stalls, keep)
        } else {
            simulate(fit, &self.requests, 1.0 / rate, &stalls, keep)
        };
        for (timing, slowdown) in replay.timings.iter_mut().zip(&self.slowdowns) {
            (timing.ttft, timing.e2el) = (timing.ttft * slowdown, timing.e2el * slowdown);
        }
        if !self.has_conversations {
            return (Cow::Borrowed(&self.requests), replay);
        }
        let mut order: Vec<usize> = (0..self.requests.len()).collect();
        order.sort_unstable_by_key(|id| replay.arrivals_s[*id].to_bits());
        replay.timings = order.iter().map(|id| replay.timings[*id]).collect();
        let arrived = |id: usize| Request {
            at: replay.arrivals_s[id] * rate,
            ..self.requests[id]
        };
        (order.into_iter().map(arrived).collect(), replay)
    }

    pub fn at_rate(&self, fit: &Fit, rate: f64) -> Served {
        let (requests, mut replay) = self.run(fit, rate);
        replay.arrivals_s = requests.iter().map(|request| request.at / rate).collect();
        Served::of(&requests, &replay, requests.len() / 10)
    }

    /// A closed loop of up to `count` requests. Users whose answers are equally long would stay in step for ever, as real
    /// ones do not, so those lengths are moved by up to a tenth.
    pub fn with_users(&self, fit: &Fit, users: usize, count: usize) -> Served {
        let varied = |(index, request): (usize, &Request)| {
            let moved = |length: u32| {
                (f64::from(length) * (0.9 + 0.2 * uniform(4, index)) + uniform(5, index)).max(1.0)
                    as u32
            };
            Request {
                output: moved(request.output),
                steps: moved(request.steps),
                pause_s: request
                    .pause_s
                    .map(|pause_s| pause_s.min(LONG_PAUSE_S as f32)),
                ..*request
            }
        };
        let requests: Vec<Request> = self
            .requests
            .iter()
            .take(count)
            .enumerate()
            .map(varied)
            .collect();
        let replay = closed_loop(
            fit,
            &requests,
            users,
            Keep::gaps_if(self.slo.bounds(Metric::Itl)),
        );
        Served::of(&requests, &replay, 2 * users)
    }

    /// The share of prompt tokens that the cache holds at `rate`.
    pub fn hit_share(&self, fit: &Fit, rate: f64) -> f64 {
        let prompts = self.requests.iter().map(|request| f64::from(request.input));
        self.run(fit, rate).1.hit_tokens / prompts.sum::<f64>()
    }

    /// A statistic in the long run at `rate`, in seconds.
    pub fn latency(&self, fit: &Fit, rate: f64, limit: &Limit) -> Option<f64> {
        let (requests, replay) = self.run(fit, rate);
        statistic(limit, &requests, &replay.timings, &replay.gaps)
    }

    /// The same for each limit of the budget.
    pub fn latencies(&self, fit: &Fit, rate: f64) -> Vec<Option<f64>> {
        let (requests, replay) = self.run(fit, rate);
        self.slo
            .limits
            .iter()
            .map(|limit| statistic(limit, &requests, &replay.timings, &replay.gaps))
            .collect()
    }

    /// The failures expected, over those allowed.
    fn error_share(&self, requests: &[Request], timings: &[Timing], rate: f64) -> Option<f64> {
        let failures = self.failures?;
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
        Some(failed / (self.slo.error_rate * requests.len() as f64).max(0.5))
    }

    /// The part of the budget that is most used, and by what share.
    fn tightest(
        &self,
        requests: &[Request],
        timings: &[Timing],
        gaps: &Histogram,
        rate: f64,
    ) -> (Binding, f64) {
        let latencies = self.slo.limits.iter().filter_map(|limit| {
            Some((
                Binding::Latency(*limit),
                statistic(limit, requests, timings, gaps)? / limit.max_s(),
            ))
        });
        let errors = self
            .error_share(requests, timings, rate)
            .map(|share| (Binding::Errors, share));
        latencies
            .chain(errors)
            .fold((Binding::Saturation, 1e-9), |most, other| {
                if other.1 > most.1 { other } else { most }
            })
    }

    /// The part of the budget that is most used at `rate`, and by what share.
    pub fn binding(&self, fit: &Fit, rate: f64) -> (Binding, f64) {
        let (requests, replay) = self.run(fit, rate);
        let tightest = self.tightest(&requests, &replay.timings, &replay.gaps, rate);
        // Conversations saturate below the ceiling once their histories leave the cache.
        let tolerated_s = (1.0 - STEADY_SHARE) * 0.8 * requests.len() as f64 / rate;
        let backlog = if self.has_conversations {
            growth_s(&replay.timings) / tolerated_s
        } else {
            0.0
        };
        if backlog > tightest.1 {
            (Binding::Saturation, backlog)
        } else {
            tightest
        }
    }

    /// The highest rate with a steady queue, whatever the latency, and with every history in the cache.
    pub fn ceiling(&self, fit: &Fit) -> f64 {
        // Priorities change who waits, and not how much work there is.
        let mut in_order = super::slowed(fit, 0.0);
        in_order.limits.by_priority = false;
        let timings = simulate(&in_order, &self.requests, 0.0, &[], Keep::Nothing).timings;
        let stalled = self
            .stalls
            .lengths_s
            .iter()
            .map(|length| f64::from(*length))
            .sum::<f64>()
            / self.stalls.watched_s.max(1e-9);
        let between = 8.0 * (timings.len() / 10) as f64;
        STEADY_SHARE * (1.0 - stalled) * between / growth_s(&timings).max(1e-9)
    }

    /// The capacity in requests a second; 0 if the budget is missed even when requests seldom meet.
    pub fn capacity(&self, fit: &Fit, near: Option<f64>) -> f64 {
        let ceiling = self.ceiling(fit);
        let (start, first_step) = near
            .filter(|rate| *rate > 0.0)
            .map_or((0.8 * ceiling, 0.2), |rate| (rate, 0.025));
        crossing(start, first_step, ceiling, |rate| self.binding(fit, rate).1)
    }

    /// The highest rate up to `capacity` that meets the budget through rare slow spells of any length, or 0.
    pub fn capacity_through_spells(&self, fit: &Fit, capacity: f64, ceiling: f64) -> f64 {
        let (share, speed) = SPELLS;
        let with_misses = crossing(capacity, 0.05, capacity, |rate| {
            // Every request of a spell is taken to miss, and every one until the backlog that it left has cleared.
            let spare = (1.0 - rate / ceiling).clamp(1e-6, 1.0 - speed);
            let missed_pct = 100.0 * share * (1.0 - speed) / spare;
            let (requests, replay) = self.run(fit, rate);
            let used = |limit: &Limit| {
                let Statistic::Percentile(percent) = limit.statistic else {
                    return None;
                };
                let stricter = Limit {
                    statistic: Statistic::Percentile(percent + missed_pct),
                    ..*limit
                };
                match percent + missed_pct {
                    100.0.. => Some(2.0),
                    _ => Some(
                        statistic(&stricter, &requests, &replay.timings, &replay.gaps)?
                            / limit.max_s(),
                    ),
                }
            };
            self.slo.limits.iter().filter_map(used).fold(1e-9, f64::max)
        });
        // A p99.9 has no requests to spare, so it has to hold within a spell.
        if with_misses < speed * capacity {
            with_misses.max(self.capacity(&super::slowed(fit, -speed.ln()), None))
        } else {
            with_misses
        }
    }

    /// The highest rate up to `at_most` at which the share `odds` of trials of `requests` requests meet the budget.
    pub fn dependable_rate(&self, fit: &Fit, at_most: f64, requests: usize, odds: f64) -> f64 {
        crossing(at_most, 0.04, at_most, |rate| {
            let (arrived, replay) = self.run(fit, rate);
            let trials = arrived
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
        // A larger cap brings larger graphs too, which would make a cap that is never reached seem to bind.
        let graph = fit.limits.largest_graph();
        let limits = EngineLimits {
            unusual_graph: Some(graph as u32),
            ..fit.limits
        };
        let seqs = limits.max_seqs.saturating_mul(2);
        let doubled = [
            (
                Bottleneck::MaxNumSeqs,
                EngineLimits {
                    max_seqs: seqs,
                    max_tokens: limits.scheduling.step_tokens(limits.max_tokens, seqs),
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

/// How much longer the last tenth of the requests wait than the second. Waves of equal requests do not move such means.
fn growth_s(timings: &[Timing]) -> f64 {
    let tenth = timings.len() / 10;
    let waited = |part: usize| {
        mean(
            timings[part * tenth..(part + 1) * tenth]
                .iter()
                .map(|timing| f64::from(timing.ttft)),
        )
    };
    waited(9)
        .zip(waited(1))
        .map_or(1.0, |(late, early)| late - early)
}

/// Every stream sees the same steps, so a class's gaps are taken to be those of all.
fn statistic(
    limit: &Limit,
    requests: &[Request],
    timings: &[Timing],
    gaps: &Histogram,
) -> Option<f64> {
    let values = timings
        .iter()
        .zip(requests)
        .filter(|(_, request)| limit.covers(request.class))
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
