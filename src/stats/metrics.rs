//! A trial's figures, under `vllm bench serve`'s names.

use super::sample::{mean, quantile, variance};
use super::verdict::{judge, read};
use super::window::steady_window;
use crate::domain::Judgement;
use crate::domain::{
    Histogram, Measurement, Metric, Metrics, Outcome, Record, Slo, Statistic, Trial, TrialPlan,
    Verdict,
};

/// A client that did not run for this long has distorted the trial.
const LONG_PAUSE_S: f64 = 0.25;

/// Judges a finished trial and takes its figures over the steady window.
pub fn summarize(number: usize, plan: TrialPlan, measurement: &Measurement, slo: &Slo) -> Trial {
    let mut judgement = judge(measurement, &plan, slo);
    let window = &measurement.records[steady_window(measurement, &plan, slo)];
    let flow = (judgement.arrival_rate, judgement.throughput);
    let mut metrics = figures(window, flow, &measurement.gaps, slo);
    for class in &slo.classes {
        let own = window.iter().filter(|record| record.class == class.index);
        let own: Vec<Record> = own.copied().collect();
        let share = own.len() as f64 / window.len() as f64;
        let own = figures(
            &own,
            (share * flow.0, share * flow.1),
            measurement.gaps_of(Some(*class)),
            slo,
        );
        metrics.extend(
            own.into_iter()
                .map(|(name, value)| (class.qualify(&name), value)),
        );
    }

    // A limit's figure is the one that was judged, which counts failed and open requests too.
    for limit in &slo.limits {
        let judged_s = read(limit, window, measurement).map(|reading| reading.value);
        metrics.extend(
            judged_s
                .filter(|seconds| seconds.is_finite())
                .map(|seconds| (limit.column(), 1e3 * seconds)),
        );
    }
    let counts = &measurement.counts;
    let lag_s = quantile(
        &mut measurement
            .records
            .iter()
            .map(|record| record.lag_s)
            .collect::<Vec<_>>(),
        0.99,
    );
    let optional = [
        (
            "cache_hit_pct",
            counts
                .cache_hits
                .zip(counts.cache_queries)
                .map(|(hits, queries)| 100.0 * hits / queries),
        ),
        ("acceptance_length", counts.acceptance_length),
        ("mean_power_w", counts.mean_power_w),
        ("p99_send_lag_ms", lag_s.map(|lag| lag * 1e3)),
    ];
    metrics.extend(
        optional
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value?))),
    );
    metrics.retain(|_, value| value.is_finite());

    // Lag matters in proportion to the latencies that it is added to.
    let whole_request = slo
        .limits
        .iter()
        .filter(|limit| matches!(limit.metric, Metric::Ttft | Metric::E2el));
    let tightest_s = whole_request
        .map(|limit| limit.max_s())
        .reduce(f64::min)
        .unwrap_or(judgement.mean_e2el_s);
    let scale_s = tightest_s * judgement.budget_share.unwrap_or(1.0).clamp(1.0, 10.0);
    let client_limited = lag_s.is_some_and(|lag| lag > (0.05 * scale_s).max(0.025))
        || measurement.client_pause_s > (0.02 * scale_s).max(LONG_PAUSE_S);
    if client_limited && judgement.verdict == Verdict::Fail {
        judgement.verdict = Verdict::Undecided;
    }

    let note = note(&judgement, measurement, client_limited);
    Trial {
        number,
        plan,
        judgement,
        duration_s: measurement.elapsed_s,
        completed: measurement.completed,
        failed: measurement.failed,
        cancelled: measurement
            .records
            .iter()
            .filter(|record| record.outcome == Outcome::Open)
            .count(),
        client_limited,
        metrics,
        counts: counts.clone(),
        note,
        ended_at: 0.0,
        start: 0,
    }
}

fn note(judgement: &Judgement, measurement: &Measurement, client_limited: bool) -> Option<String> {
    let notes = [
        client_limited.then(|| "client-limited".to_owned()),
        judgement
            .growing
            .then(|| "the queue was growing".to_owned()),
        judgement.flaw.map(|flaw| flaw.to_string()),
        judgement.under_sampled.then(|| {
            format!(
                "under-sampled: {}",
                crate::domain::text::count(judgement.judged, "request")
            )
        }),
        (measurement.estimated > 0).then(|| "token counts are estimates".to_owned()),
        (measurement.retried() > 0).then(|| {
            format!(
                "the router retried {} of its replicas",
                crate::domain::text::count(measurement.retried(), "error")
            )
        }),
        measurement.first_error.clone(),
    ];
    let notes: Vec<String> = notes.into_iter().flatten().collect();
    (!notes.is_empty()).then(|| notes.join("; "))
}

/// `flow` is the arrivals and the completions a second of these very requests.
fn figures(window: &[Record], flow: (f64, f64), gaps: &Histogram, slo: &Slo) -> Metrics {
    let mut metrics = flow_metrics(window, flow, slo);
    for metric in Metric::ALL {
        let mut percentiles = vec![90.0, 95.0, 99.0];
        let limits = slo.limits.iter().filter(|limit| limit.metric == metric);
        percentiles.extend(limits.filter_map(|limit| match limit.statistic {
            Statistic::Percentile(percent) if percent != 50.0 => Some(percent),
            _ => None,
        }));
        let values = window.iter().filter_map(|record| record.value(metric));
        metrics.extend(latency_metrics(
            metric,
            values.collect(),
            gaps,
            &percentiles,
        ));
    }
    metrics
}

fn flow_metrics(window: &[Record], (arrival_rate, throughput): (f64, f64), slo: &Slo) -> Metrics {
    let answered = || window.iter().filter(|record| record.is_ok());
    let average = |value: &dyn Fn(&Record) -> f64| mean(answered().map(value));
    let (Some(input), Some(output)) = (
        average(&|r| r.input_tokens.into()),
        average(&|r| r.output_tokens.into()),
    ) else {
        return Metrics::new();
    };
    let good = |record: &Record| {
        slo.limits
            .iter()
            .filter(|limit| limit.covers(record.class))
            .all(|limit| {
                record
                    .value(limit.metric)
                    .is_none_or(|value| f64::from(value) <= limit.max_s())
            })
    };
    let talks = |record: &Record| {
        if record.conversation == 0 {
            0.0
        } else {
            f64::from(record.e2el_s + record.pause_s)
        }
    };
    let goodput = if slo.limits.is_empty() {
        None
    } else {
        average(&|record| good(record).into()).map(|share| share * throughput)
    };
    let figures = [
        ("request_throughput", Some(throughput)),
        ("request_goodput", goodput),
        ("output_throughput", Some(throughput * output)),
        (
            "total_token_throughput",
            Some(throughput * (input + output)),
        ),
        ("mean_input_tokens", Some(input)),
        ("mean_output_tokens", Some(output)),
        (
            "mean_concurrency",
            average(&|record| record.e2el_s.into()).map(|e2el_s| arrival_rate * e2el_s),
        ),
        (
            "mean_conversations",
            average(&talks)
                .filter(|live_s| *live_s > 0.0)
                .map(|live_s| arrival_rate * live_s),
        ),
    ];
    figures
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?)))
        .collect()
}

/// Mean, median, deviation and percentiles in milliseconds: of the pooled gaps for ITL, else of `values`.
pub fn latency_metrics(
    metric: Metric,
    mut values: Vec<f32>,
    gaps: &Histogram,
    percentiles: &[f64],
) -> Metrics {
    let pooled = metric == Metric::Itl;
    let wide = || values.iter().map(|value| f64::from(*value));
    let (average, deviation) = if pooled {
        (gaps.mean(), gaps.std_dev())
    } else {
        (mean(wide()), variance(wide()).map(f64::sqrt))
    };
    let mut at = |percent: f64| {
        if pooled {
            gaps.quantile(percent / 100.0)
        } else {
            quantile(&mut values, percent / 100.0)
        }
    };
    let mut figures = vec![
        ("mean".to_owned(), average),
        ("median".to_owned(), at(50.0)),
        ("std".to_owned(), deviation),
    ];
    figures.extend(
        percentiles
            .iter()
            .map(|percent| (format!("p{percent}"), at(*percent))),
    );
    figures
        .into_iter()
        .filter_map(|(name, seconds)| {
            Some((format!("{name}_{}_ms", metric.name()), seconds? * 1e3))
        })
        .collect()
}
