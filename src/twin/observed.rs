//! A trial as the twin replays it, and how well the two agree.

use std::ops::Range;

use super::engine::{Replay, Request, Timing, simulate};
use super::fitting::slowed;
use crate::domain::{
    Fit, Histogram, Limit, Measurement, Metric, Outcome, Silence, Stalls, Statistic,
};
use crate::stats::sample::{batches, mean};

/// A silence counts as a stall when it is this much longer than the twin's longest step.
const STALL_MARGIN: f64 = 1.5;

pub struct Observed {
    pub(super) requests: Vec<Request>,
    /// Absent for a request that was cancelled: it loaded the server, but has no latency.
    pub(super) timings: Vec<Option<Timing>>,
    pub(super) stalls: Vec<Silence>,
    /// Measured over expected: prompt tokens, output tokens and cache hits.
    pub(super) input_ratio: f64,
    pub(super) output_ratio: f64,
    pub(super) hit_ratio: f64,
    pub(super) speculative: bool,
    steady: Range<usize>,
    gaps: Histogram,
    silences: Vec<Silence>,
    duration_s: f64,
}

/// By how much, as a logarithm, the twin's steps would have to slow down to give a trial's latency.
#[derive(Clone, Debug, Default)]
pub struct Agreement {
    pub offset: f64,
    /// The same for consecutive parts of the trial. Their scatter is the offset's uncertainty.
    pub parts: Vec<f64>,
}

pub(super) fn cached_tokens(shared: u32, input: u32, block_size: u32, hit_ratio: f64) -> u32 {
    let whole_blocks = shared.min(input.saturating_sub(1)) / block_size.max(1) * block_size;
    (f64::from(whole_blocks) * hit_ratio) as u32
}

impl Observed {
    pub fn new(measurement: &Measurement, steady: Range<usize>, block_size: u32) -> Observed {
        let records = &measurement.records;
        let answered = || records.iter().filter(|record| record.is_ok());
        let total = |tokens: fn(&crate::domain::Record) -> u32| {
            answered()
                .map(|record| f64::from(tokens(record)))
                .sum::<f64>()
        };
        let ratio = |seen: f64, expected: f64| if expected > 0.0 { seen / expected } else { 1.0 };

        let expected_hits: f64 = answered()
            .map(|r| {
                f64::from(cached_tokens(
                    r.shared_tokens,
                    r.input_tokens,
                    block_size,
                    1.0,
                ))
            })
            .sum();
        let hit_ratio = match measurement
            .counts
            .cache_hits
            .zip(measurement.counts.cache_queries)
        {
            Some((hits, queries)) => ratio(
                hits / queries.max(1.0),
                expected_hits / total(|r| r.input_tokens).max(1.0),
            ),
            None => 1.0,
        };
        let hit_ratio = if hit_ratio > 0.9 { 1.0 } else { hit_ratio };

        // Without speculation, tokens that share a chunk were merged on the way and still took a step each.
        let speculative = measurement.counts.acceptance_length.is_some();
        let steps_per_token = if speculative {
            ratio(total(|r| r.chunks), total(|r| r.output_tokens))
        } else {
            1.0
        };
        let output_ratio = ratio(total(|r| r.output_tokens), measurement.asked_output as f64);
        let requests = records.iter().map(|record| {
            let (output, steps) = match record.outcome {
                Outcome::Ok => (
                    record.output_tokens,
                    if speculative {
                        record.chunks
                    } else {
                        record.output_tokens
                    },
                ),
                Outcome::Failed => (1, 1),
                Outcome::Open => {
                    let output = f64::from(record.output_tokens) * output_ratio;
                    (output as u32, (output * steps_per_token) as u32)
                }
            };
            Request {
                at: record.scheduled_s,
                input: record.input_tokens.max(1),
                output: output.max(1),
                steps: steps.max(1),
                cached: cached_tokens(
                    record.shared_tokens,
                    record.input_tokens,
                    block_size,
                    hit_ratio,
                ),
            }
        });
        Observed {
            requests: requests.collect(),
            timings: records
                .iter()
                .map(|r| {
                    r.is_ok().then_some(Timing {
                        ttft: r.ttft_s,
                        e2el: r.e2el_s,
                    })
                })
                .collect(),
            stalls: Vec::new(),
            input_ratio: ratio(total(|r| r.input_tokens), measurement.sent_input as f64),
            output_ratio,
            hit_ratio,
            speculative,
            steady,
            gaps: measurement.gaps.clone(),
            silences: measurement.silences.clone(),
            duration_s: measurement.elapsed_s,
        }
    }

    fn replay(&self, fit: &Fit, with_gaps: bool) -> Replay {
        simulate(fit, &self.requests, 1.0, &self.stalls, with_gaps)
    }

    /// The twin's E2EL for each request of the trial.
    pub fn predicted_e2el(&self, fit: &Fit) -> Vec<f32> {
        self.replay(fit, false)
            .timings
            .iter()
            .map(|timing| timing.e2el)
            .collect()
    }

    pub fn stall_count(&self) -> usize {
        self.stalls.len()
    }

    /// Marks as stalls the silences that no step explains, so that replays repeat them and forecasts expect more.
    pub fn find_stalls(&mut self, fit: &Fit) -> Stalls {
        let longest_step = self.replay(fit, false).longest_step_s;
        let unexplained = self
            .silences
            .iter()
            .filter(|silence| f64::from(silence.length_s) > STALL_MARGIN * longest_step);
        let usual_step = self.gaps.mean().unwrap_or(0.0).min(longest_step) as f32;
        self.stalls = unexplained
            .map(|silence| Silence {
                length_s: silence.length_s - usual_step,
                ..*silence
            })
            .collect();
        self.stalls.sort_by(|a, b| a.start_s.total_cmp(&b.start_s));
        Stalls {
            lengths_s: self.stalls.iter().map(|stall| stall.length_s).collect(),
            watched_s: self.duration_s,
        }
    }

    /// The same as `agreement`, but on the requests that took about as long as `limit` allows, and how many those are.
    pub fn agreement_at_bound(&self, fit: &Fit, limit: &Limit) -> Option<(usize, Agreement)> {
        const ABOUT: f64 = 0.1;
        let Statistic::Percentile(percent) = limit.statistic else {
            return None;
        };
        let ratio = |index: usize| {
            let timing = self.timings[index]?;
            Some(
                f64::from(limit.metric.of(
                    timing.ttft,
                    timing.e2el,
                    self.requests[index].output,
                )?) / limit.max_s(),
            )
        };
        let ratios: Vec<f64> = self.steady.clone().filter_map(ratio).collect();
        let near = ratios
            .iter()
            .filter(|ratio| (*ratio - 1.0).abs() < ABOUT)
            .count();
        if near == 0 {
            return None;
        }
        let within = 100.0 * ratios.iter().filter(|ratio| **ratio <= 1.0).count() as f64
            / ratios.len() as f64;
        let at_bound = Limit {
            statistic: Statistic::Percentile(within.min(percent)),
            ..*limit
        };
        Some((near, self.agreement(fit, &at_bound)?))
    }

    /// Compares on the trial's own arrivals, so that their luck cancels, and on the part of the distribution that
    /// `limit` is about.
    pub fn agreement(&self, fit: &Fit, limit: &Limit) -> Option<Agreement> {
        const NUDGE: f64 = 0.03;
        let by_gaps = limit.metric == Metric::Itl;
        let judged: Vec<usize> = self
            .steady
            .clone()
            .filter(|index| self.timings[*index].is_some())
            .collect();
        // Parts of a trial have no gaps of their own, so their scatter is read from TPOT.
        let metric = if by_gaps { Metric::Tpot } else { limit.metric };
        let level = |ids: &[usize], timing: &dyn Fn(usize) -> Option<Timing>| {
            let value = |id: &usize| {
                timing(*id).and_then(|t| metric.of(t.ttft, t.e2el, self.requests[*id].output))
            };
            smoothed(ids.iter().filter_map(value).collect(), limit.statistic).map(f64::ln)
        };
        let gap_level = |gaps: &Histogram| match limit.statistic {
            Statistic::Mean => gaps.mean().map(f64::ln),
            Statistic::Percentile(percent) => gaps.quantile(percent / 100.0).map(f64::ln),
        };
        let whole = |replay: &Replay| {
            if by_gaps {
                gap_level(&replay.gaps)
            } else {
                level(&judged, &|id| Some(replay.timings[id]))
            }
        };
        let measured = if by_gaps {
            gap_level(&self.gaps)
        } else {
            level(&judged, &|id| self.timings[id])
        }?;

        let replay = self.replay(fit, by_gaps);
        let (slower, faster) = (
            whole(&self.replay(&slowed(fit, NUDGE), by_gaps))?,
            whole(&self.replay(&slowed(fit, -NUDGE), by_gaps))?,
        );
        let elasticity = ((slower - faster) / (2.0 * NUDGE)).max(1.0);
        let part = |ids: &[usize]| {
            Some(
                (level(ids, &|id| self.timings[id])? - level(ids, &|id| Some(replay.timings[id]))?)
                    / elasticity,
            )
        };
        let agreement = Agreement {
            offset: (measured - whole(&replay)?) / elasticity,
            parts: batches(&judged, 4).filter_map(part).collect(),
        };
        agreement.offset.is_finite().then_some(agreement)
    }
}

/// The mean of the values around a statistic, which a short trial gives far more steadily than the statistic itself.
fn smoothed(mut values: Vec<f32>, statistic: Statistic) -> Option<f64> {
    let Statistic::Percentile(percent) = statistic else {
        return mean(values.into_iter().map(f64::from));
    };
    values.sort_by(f32::total_cmp);
    let (count, share) = (values.len() as f64, percent / 100.0);
    let reach = (1.0 - share).clamp(0.08, 0.25);
    let range = ((share - reach).max(0.0) * count) as usize
        ..((share + reach).min(1.0) * count).ceil() as usize;
    mean(values.get(range)?.iter().map(|value| f64::from(*value)))
}
