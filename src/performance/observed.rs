//! A trial as the performance model replays it, and the speed at which the two agree.

use std::ops::Range;

use super::cache::PrefixCache;
use super::engine::{Keep, Replay, Timing, simulate};
use super::histories::keep_found;
use super::open_requests::OpenRequests;
use super::request::Request;
use super::step::slowed;
use crate::domain::Measurement;
use crate::domain::{
    Answer, Fit, Flaw, Histogram, Limit, Metric, Outcome, Ratios, Record, Shape, Silence, Stalls,
    Statistic, TrialRun,
};
use crate::stats::sample::{batches, mean, median};

/// A silence counts as a stall when it is this much longer than the performance model's longest step.
const STALL_MARGIN: f64 = 1.5;
/// Silences that fill more of a trial than this are a slow spell or a misfit, and would not recur at that pace.
const MOST_STALLED: f64 = 0.05;
/// A trial is read in at most this many stretches, each of at least this many requests.
const STRETCHES: (usize, usize) = (6, 30);

#[derive(Clone)]
pub struct Observed {
    pub(super) requests: Vec<Request>,
    /// Absent for a request that did not finish: it loaded the server, but has no latency.
    pub(super) timings: Vec<Option<Timing>>,
    pub(super) stalls: Vec<Silence>,
    /// For each request with an outcome: how many others it found open, and whether it failed.
    pub(super) outcomes: Vec<(usize, bool)>,
    /// The most requests that were between their first and last token at once.
    pub(super) peak_decoding: usize,
    pub ratios: Ratios,
    /// For each class of a mix, the prompt tokens that the server counted, and those that were meant.
    pub(super) class_prompts: Vec<(f64, f64)>,
    /// Those that were sent early enough for long ones to have finished too.
    pub answers: Vec<Answer>,
    /// The logarithm of the factor on the fit's times that suits this trial.
    pub slowness: f64,
    /// False for a trial that others have outvoted.
    pub counts: bool,
    steady: Range<usize>,
    gaps: Histogram,
    silences: Vec<Silence>,
    duration_s: f64,
}

/// The slowness at which the replay gives the latency of some consecutive requests.
#[derive(Clone, Debug)]
pub struct Stretch {
    /// At the statistic that binds, and at the typical E2EL.
    pub slowness: f64,
    pub bulk_slowness: f64,
    pub requests: usize,
    /// From the start of the trial.
    pub span_s: Range<f64>,
}

#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub stretches: Vec<Stretch>,
    /// How far single requests scatter around the replay, in terms of speed.
    pub misfit: f64,
}

fn ratio(seen: f64, expected: f64) -> f64 {
    if expected > 0.0 { seen / expected } else { 1.0 }
}

/// What the server counted against what was sent: in all, and each class's prompt tokens.
fn counted_against_sent(
    requests: &[Request],
    measurement: &Measurement,
) -> (Ratios, Vec<(f64, f64)>) {
    let records = &measurement.records;
    let total = |of: fn(&Request) -> u32| {
        let begun = requests
            .iter()
            .zip(records)
            .filter(|(_, record)| record.chunks > 0);
        begun
            .map(|(request, _)| f64::from(of(request)))
            .sum::<f64>()
    };
    let expected_hits = total(|r| r.cached + r.history) / total(|r| r.input);
    let counted = |class: Option<u8>| {
        let own = records
            .iter()
            .filter(|record| record.is_ok() && class.is_none_or(|class| class == record.class));
        own.map(|record| f64::from(record.input_tokens))
            .sum::<f64>()
    };
    let classes = measurement.classes.iter().zip(0..);
    let class_prompts = classes
        .map(|(totals, class)| (counted(Some(class)), totals.sent_input as f64))
        .collect();
    let hits = measurement
        .counts
        .cache_hits
        .zip(measurement.counts.cache_queries);
    let ratios = Ratios {
        prompt_tokens: ratio(counted(None), measurement.sent_input as f64),
        cache_hits: hits.map_or(1.0, |(hits, queries)| {
            ratio(hits / queries.max(1.0), expected_hits).min(1.0)
        }),
    };
    (ratios, class_prompts)
}

impl Observed {
    pub fn new(run: &TrialRun, steady: Range<usize>, mut cache: PrefixCache) -> Observed {
        let (measurement, records) = (&run.measurement, &run.measurement.records);
        // Without speculation, tokens that share a chunk were merged on the way and still took a step each.
        let speculative = measurement.counts.acceptance_length.is_some();
        let steps = |record: &Record| {
            if speculative && record.is_ok() {
                record.chunks
            } else {
                record.answer_tokens()
            }
        };
        let mut requests: Vec<Request> = records
            .iter()
            .map(|record| {
                // An open request ran for as long as the trial did, which the length asked for reproduces.
                let (input, output, steps) = match record.outcome {
                    Outcome::Failed if record.chunks == 0 => (1, 1, 1),
                    Outcome::Failed => (record.input_tokens, record.chunks, record.chunks),
                    _ => (record.input_tokens, record.answer_tokens(), steps(record)),
                };
                let shape = Shape {
                    input: input.max(1),
                    output: output.max(1),
                    shared: record.shared_tokens,
                    group: record.prefix_group,
                    class: record.class,
                    priority: record.priority,
                    conversation: record.conversation,
                    history: record.history_tokens,
                    pause_s: record.pause_s,
                };
                Request {
                    steps: steps.max(1),
                    ..Request::new(record.scheduled_s, shape, cache.serve(shape))
                }
            })
            .collect();
        if requests.iter().any(|request| request.history > 0) {
            keep_found(&mut requests, records, cache.kv_tokens());
        }

        let (ratios, class_prompts) = counted_against_sent(&requests, measurement);
        for request in &mut requests {
            request.cached = (f64::from(request.cached) * ratios.cache_hits) as u32;
            request.history = (f64::from(request.history) * ratios.cache_hits) as u32;
        }

        let shortened = run.trial.judgement.flaw == Some(Flaw::Shortened);
        let is_cut = |record: &Record| {
            shortened
                && record
                    .answer_share()
                    .is_some_and(|share| share < run.trial.plan.usual_answer)
        };
        // Where the lengths asked for were not kept, only their sum is known.
        let generated = records
            .iter()
            .filter(|record| record.is_ok())
            .map(|record| f64::from(record.output_tokens));
        let usual_share = ratio(generated.sum(), measurement.asked_output as f64);
        let answer = |record: &Record| {
            let tokens = record.answer_tokens().max(1);
            let asked = f64::from(tokens) / record.answer_share().unwrap_or(usual_share);
            Answer((asked.round() as u32).max(1), tokens, steps(record).max(1))
        };
        Observed {
            requests,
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
            outcomes: outcomes(records, is_cut),
            peak_decoding: peak_decoding(records),
            ratios,
            class_prompts,
            answers: records[..steady.end]
                .iter()
                .filter(|record| record.is_ok() && !shortened)
                .map(answer)
                .collect(),
            slowness: 0.0,
            counts: true,
            steady,
            gaps: measurement.gaps.clone(),
            silences: measurement.silences.clone(),
            duration_s: measurement.elapsed_s,
        }
    }

    fn replay(&self, fit: &Fit, slowness: f64, with_gaps: bool) -> Replay {
        simulate(
            &slowed(fit, slowness),
            &self.requests,
            1.0,
            &self.stalls,
            Keep::gaps_if(with_gaps),
        )
    }

    /// The performance model's E2EL for each request of the trial.
    pub fn predicted_e2el(&self, fit: &Fit) -> Vec<f32> {
        self.replay(fit, self.slowness, false)
            .timings
            .iter()
            .map(|timing| timing.e2el)
            .collect()
    }

    /// Marks as stalls the silences that no step explains, so that replays repeat them and forecasts expect more.
    pub fn find_stalls(&mut self, fit: &Fit) {
        let longest_step = self.replay(fit, self.slowness, false).longest_step_s;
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
        if self
            .stalls
            .iter()
            .map(|stall| f64::from(stall.length_s))
            .sum::<f64>()
            > MOST_STALLED * self.duration_s
        {
            self.stalls.clear();
        }
    }

    pub fn stalls(&self) -> Stalls {
        Stalls {
            lengths_s: self.stalls.iter().map(|stall| stall.length_s).collect(),
            watched_s: self.duration_s,
        }
    }

    /// Compares on the trial's own arrivals, so that their luck cancels, and on the part of the distribution that
    /// `limit` is about.
    pub fn read(&self, fit: &Fit, limit: &Limit) -> Reading {
        const NUDGE: f64 = 0.03;
        let by_gaps = limit.metric == Metric::Itl;
        // Stretches have no gaps of their own, so they are read by TPOT and then moved together.
        let metric = if by_gaps { Metric::Tpot } else { limit.metric };
        let value = |id: usize, timing: Timing| {
            metric
                .of(timing.ttft, timing.e2el, self.requests[id].output)
                .filter(|value| *value > 0.0)
        };
        let seen = |id: usize| value(id, self.timings[id]?);
        let mut judged: Vec<usize> = self
            .steady
            .clone()
            .filter(|id| seen(*id).is_some())
            .collect();
        let is_covered = |id: &usize| limit.covers(self.requests[*id].class);
        // A trial that has none of the limit's class still shows the machine's speed.
        if judged.iter().any(is_covered) {
            judged.retain(is_covered);
        }
        let level = |ids: &[usize], of: &dyn Fn(usize) -> Option<f32>| {
            smoothed(
                ids.iter().filter_map(|id| of(*id)).collect(),
                limit.statistic,
            )
            .map(f64::ln)
        };
        let replays =
            [-NUDGE, 0.0, NUDGE].map(|nudge| self.replay(fit, self.slowness + nudge, by_gaps));
        let levels = |ids: &[usize]| {
            replays
                .each_ref()
                .map(|replay| level(ids, &|id| value(id, replay.timings[id])))
        };
        // Latency grows at least in step with the times that it is made of.
        let elasticity =
            |[fast, _, slow]: [Option<f64>; 3]| Some(((slow? - fast?) / (2.0 * NUDGE)).max(1.0));
        let offset = |seen: Option<f64>, modelled: [Option<f64>; 3]| {
            Some((seen? - modelled[1]?) / elasticity(modelled)?)
        };
        let gap_level = |gaps: &Histogram| match limit.statistic {
            Statistic::Mean => gaps.mean().map(f64::ln),
            Statistic::Percentile(percent) => gaps.quantile(percent / 100.0).map(f64::ln),
        };
        let by_value = |ids: &[usize]| offset(level(ids, &seen), levels(ids));
        let shift = match offset(
            gap_level(&self.gaps),
            replays.each_ref().map(|replay| gap_level(&replay.gaps)),
        ) {
            Some(by_gap) => by_gap - by_value(&judged).unwrap_or(0.0),
            None => 0.0,
        };
        let in_bulk = |ids: &[usize]| {
            let level = |of: &dyn Fn(usize) -> Option<Timing>| {
                mean(
                    ids.iter()
                        .filter_map(|id| Some(f64::from(of(*id)?.e2el).ln())),
                )
            };
            let modelled = replays
                .each_ref()
                .map(|replay| level(&|id| Some(replay.timings[id])));
            offset(level(&|id| self.timings[id]), modelled)
        };
        let stretch = |ids: &[usize]| {
            Some(Stretch {
                slowness: Some(self.slowness + shift + by_value(ids)?)
                    .filter(|slowness| slowness.is_finite())?,
                bulk_slowness: Some(self.slowness + in_bulk(ids)?)
                    .filter(|slowness| slowness.is_finite())?,
                requests: ids.len(),
                span_s: self.requests[ids[0]].at..self.requests[ids[ids.len() - 1]].at,
            })
        };
        let errors = judged.iter().filter_map(|id| {
            Some(
                f64::from(self.timings[*id]?.e2el / replays[1].timings[*id].e2el)
                    .ln()
                    .abs(),
            )
        });
        Reading {
            stretches: batches(&judged, (judged.len() / STRETCHES.1).clamp(1, STRETCHES.0))
                .filter_map(stretch)
                .collect(),
            // The median absolute value of a normal variable is 0.674 of its deviation.
            misfit: median(errors).unwrap_or(0.0)
                / 0.674
                / elasticity(levels(&judged)).unwrap_or(1.0),
        }
    }
}

fn outcomes(records: &[Record], is_cut: impl Fn(&Record) -> bool) -> Vec<(usize, bool)> {
    let (mut open, mut outcomes) = (OpenRequests::default(), Vec::new());
    for record in records {
        let others = open.at(record.scheduled_s);
        if record.outcome == Outcome::Open {
            open.add(f64::INFINITY);
        } else {
            open.add(record.finished_s());
            outcomes.push((others, !record.is_ok() || is_cut(record)));
        }
    }
    outcomes
}

fn peak_decoding(records: &[Record]) -> usize {
    let first_token_s = |record: &Record| record.scheduled_s + f64::from(record.ttft_s);
    let mut decoding: Vec<&Record> = records.iter().filter(|record| record.chunks > 0).collect();
    decoding.sort_by(|a, b| first_token_s(a).total_cmp(&first_token_s(b)));
    let mut open = OpenRequests::default();
    let counts = decoding.into_iter().map(|record| {
        open.add(record.finished_s());
        open.at(first_token_s(record))
    });
    counts.max().unwrap_or(0)
}

/// The mean of the values around a statistic, which a short trial gives far more steadily than the statistic itself.
fn smoothed(mut values: Vec<f32>, statistic: Statistic) -> Option<f64> {
    let Statistic::Percentile(percent) = statistic else {
        return mean(values.into_iter().map(f64::from));
    };
    values.sort_by(f32::total_cmp);
    let (count, share) = (values.len() as f64, percent / 100.0);
    let reach = (1.0 - share).max(5.0 / count).min(0.25);
    let range = ((share - reach).max(0.0) * count) as usize
        ..((share + reach).min(1.0) * count).ceil() as usize;
    mean(values.get(range)?.iter().map(|value| f64::from(*value)))
}
