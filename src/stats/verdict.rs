//! Whether a trial passes, fails or is undecided.

use super::growth::Growth;
use super::sample::{batches, mean, median, standard_error};
use super::uncertainty::{Reading, effective_count, read_gaps, read_values};
use super::window::steady_window;
use crate::domain::{
    FEWEST_TO_PASS, Flaw, Judgement, Limit, Load, Measurement, Metric, Outcome, Purpose, Record,
    Slo, Statistic, TrialPlan, Verdict,
};

/// Stands for an infinite ratio, which JSON cannot hold.
const HOPELESS_SHARE: f64 = 1e6;

/// No engine takes a step this quickly.
const BUFFERED_TPOT_S: f64 = 5e-5;

/// Whether most answers' tokens came all at once. Two or three may do so by chance.
pub fn is_buffered(records: &[Record]) -> bool {
    let tpots = records
        .iter()
        .filter(|record| record.answer_tokens() > 3)
        .filter_map(|record| record.value(Metric::Tpot));
    median(tpots.map(f64::from)).is_some_and(|tpot_s| tpot_s < BUFFERED_TPOT_S)
}

/// In requests, with those that were still open counted in part.
fn work_done(measurement: &Measurement) -> f64 {
    let part = |record: &Record| match record.outcome {
        Outcome::Ok => 1.0,
        Outcome::Open => {
            f64::from(record.chunks) / f64::from(record.asked_tokens.max(record.chunks).max(1))
        }
        Outcome::Failed => 0.0,
    };
    measurement.records.iter().map(part).sum()
}

pub fn judge(measurement: &Measurement, plan: &TrialPlan, slo: &Slo) -> Judgement {
    let steady = steady_window(measurement, plan, slo);
    let window = &measurement.records[steady.clone()];
    let mut judgement = Judgement {
        judged: window.len(),
        ..Judgement::default()
    };
    if measurement.completed == 0 || window.is_empty() {
        judgement.erring = measurement.failed > 0;
        judgement.verdict = if judgement.erring {
            Verdict::Error
        } else {
            Verdict::Undecided
        };
        return judgement;
    }
    measure_flow(&mut judgement, window, plan.load);
    // The first wave met no queue, so its latencies overrate Little's law. The work that was done bounds it.
    if plan
        .load
        .in_flight()
        .is_some_and(|users| users > 1 && steady.start < users as usize)
    {
        judgement.throughput = judgement
            .throughput
            .min(work_done(measurement) / measurement.elapsed_s);
    }
    judgement.answer_share = answer_share(window);
    if (slo.bounds(Metric::Tpot) || slo.bounds(Metric::Itl)) && is_buffered(window) {
        judgement.flaw = Some(Flaw::Buffered);
    } else if judgement.falls_short_of(plan.usual_answer) && window.len() >= FEWEST_TO_PASS {
        judgement.flaw = Some(Flaw::Shortened);
    }

    let readings: Vec<(&Limit, Reading)> = slo
        .limits
        .iter()
        .filter_map(|limit| Some((limit, read(limit, window, measurement)?)))
        .collect();
    let budget_share =
        |(limit, reading): &(&Limit, Reading)| (reading.value / limit.max_s()).min(HOPELESS_SHARE);
    if let Some(tightest) = readings
        .iter()
        .max_by(|a, b| budget_share(a).total_cmp(&budget_share(b)))
    {
        (judgement.budget_share, judgement.binding) =
            (Some(budget_share(tightest)), Some(tightest.0.key()));
    }
    let covered = |limit: &Limit| {
        window
            .iter()
            .filter(|record| limit.covers(record.class))
            .count()
    };
    let fewest = slo.limits.iter().map(covered).min().unwrap_or(window.len());
    judgement.under_sampled = slo.limits.iter().any(|limit| match limit.statistic {
        Statistic::Percentile(percent) => {
            limit.metric != Metric::Itl && covered(limit) as f64 * (100.0 - percent) < 100.0
        }
        Statistic::Mean => false,
    });

    let finished = (measurement.completed + measurement.failed) as f64;
    judgement.erring =
        (measurement.failed + measurement.retried()) as f64 > slo.error_rate * finished;
    if judgement.erring {
        judgement.binding = Some("error-rate".to_owned());
    }

    // A closed loop cannot build a backlog.
    let open_loop = plan.load.rate().is_some();
    let growth = if open_loop { Growth::of(window) } else { None };
    judgement.growing =
        growth.is_some_and(|growth| growth.is_growing()) && is_past_ramp(measurement, window);
    let steady = !open_loop || growth.is_some_and(|growth| growth.is_steady());

    let clearly_over = readings
        .iter()
        .any(|(limit, reading)| reading.low > limit.max_s());
    let clearly_under = readings
        .iter()
        .all(|(limit, reading)| reading.high <= limit.max_s());
    judgement.is_clear =
        clearly_under && steady && (!readings.is_empty() || plan.purpose != Purpose::Confirm);
    judgement.verdict =
        if clearly_over || judgement.growing || judgement.erring || judgement.flaw.is_some() {
            Verdict::Fail
        } else if plan.purpose == Purpose::Confirm {
            // A confirmation is an acceptance test of a rate chosen beforehand: what it observes is what counts.
            let accepted = judgement.within_budget()
                && judgement.can_confirm(plan)
                && fewest > 0
                && !growth.is_some_and(|growth| growth.is_suspect());
            if accepted {
                Verdict::Pass
            } else {
                Verdict::Undecided
            }
        } else if clearly_under && steady && fewest >= FEWEST_TO_PASS {
            Verdict::Pass
        } else {
            Verdict::Undecided
        };
    judgement
}

/// While an empty server fills, latency rises just as it does under overload. That takes a few of its first latencies.
fn is_past_ramp(measurement: &Measurement, window: &[Record]) -> bool {
    let first = measurement
        .records
        .iter()
        .filter(|record| record.is_ok())
        .take(10);
    let first_latency_s = mean(first.map(|record| f64::from(record.e2el_s))).unwrap_or(0.0);
    window
        .last()
        .is_some_and(|last| last.scheduled_s > 4.0 * first_latency_s)
}

/// Three standard errors each way. A few answers that all ran to their end say little, so the lower bound also allows
/// for two that had not.
fn answer_share(window: &[Record]) -> Option<(f64, f64)> {
    let shares: Vec<f64> = window.iter().filter_map(Record::answer_share).collect();
    let (centre, margin) = (
        mean(shares.iter().copied())?,
        3.0 * standard_error(&shares).unwrap_or(0.0),
    );
    Some((
        (centre - margin - 2.0 * centre.max(1.0) / shares.len() as f64).max(0.0),
        centre + margin,
    ))
}

/// A failed request is infinitely slow, and an open one at least as slow as it is old.
pub(super) fn read(limit: &Limit, window: &[Record], measurement: &Measurement) -> Option<Reading> {
    let values = |metric: Metric| -> Vec<f32> {
        let value = |record: &Record| {
            let age_s = (measurement.elapsed_s - record.scheduled_s) as f32;
            match record.outcome {
                Outcome::Ok => record.value(metric),
                Outcome::Failed => Some(f32::INFINITY),
                Outcome::Open if record.chunks == 0 => metric.of(age_s, age_s, 0),
                Outcome::Open => metric.of(record.ttft_s, age_s, record.chunks),
            }
        };
        let covered = window.iter().filter(|record| limit.covers(record.class));
        covered.filter_map(value).collect()
    };
    match limit.metric {
        Metric::Itl => read_gaps(
            limit,
            measurement.gaps_of(limit.class),
            window
                .iter()
                .filter(|record| limit.covers(record.class))
                .count(),
            effective_count(&values(Metric::Tpot)),
        ),
        metric => read_values(limit, &values(metric)),
    }
}

fn measure_flow(judgement: &mut Judgement, window: &[Record], load: Load) {
    let latency = |records: &[Record]| {
        mean(
            records
                .iter()
                .filter(|r| r.is_ok())
                .map(|r| f64::from(r.e2el_s)),
        )
    };
    judgement.mean_e2el_s = latency(window).unwrap_or(0.0);
    let succeeding =
        window.iter().filter(|record| record.is_ok()).count() as f64 / window.len() as f64;
    let parts: Vec<f64> = batches(window, 4).filter_map(latency).collect();
    match load {
        // Little's law holds over whole requests, so waves of equal requests cannot bias it as they bias a count.
        Load::Users(users) | Load::Saturate(users) => {
            let turn_s = mean(
                window
                    .iter()
                    .map(|record| f64::from(record.e2el_s + record.pause_s)),
            )
            .unwrap_or(0.0)
            .max(1e-9);
            judgement.arrival_rate = f64::from(users) / turn_s;
            judgement.throughput = judgement.arrival_rate * succeeding;
            judgement.throughput_error = standard_error(&parts).map_or(0.5, |error| error / turn_s);
        }
        Load::Rate(rate) => {
            let span_s = window[window.len() - 1].scheduled_s - window[0].scheduled_s;
            judgement.arrival_rate = if span_s > 0.0 {
                (window.len() - 1) as f64 / span_s
            } else {
                rate
            };
            // Answers leave more slowly than requests arrive by as much as latency grows. The first and the last
            // quarter's centres lie three quarters of the span apart.
            let stretch = match parts[..] {
                [first, _, _, last] if span_s > 0.0 => {
                    1.0 + ((last - first) / (0.75 * span_s)).max(0.0)
                }
                _ => 1.0,
            };
            judgement.throughput = judgement.arrival_rate * succeeding / stretch;
            judgement.throughput_error = 1.0 / (window.len() as f64).sqrt();
        }
    }
}
