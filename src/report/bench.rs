//! One load run as `vllm bench serve` reports it: its result JSON, and its summary.

use serde_json::{Map, Value};

use crate::domain::{Measurement, Metric, Outcome, Record};
use crate::load::Extras;
use crate::stats::latency_metrics;
use crate::stats::sample::quantile;

pub struct Wanted {
    pub metrics: Vec<Metric>,
    pub percentiles: Vec<f64>,
    /// Limits in milliseconds, all of which a good request meets.
    pub goodput: Vec<(Metric, f64)>,
}

/// vLLM's clock starts at the actual send, after any wait under a concurrency cap.
fn from_send(record: &Record) -> Record {
    let waited_s = record.held_s + record.lag_s;
    Record {
        scheduled_s: record.scheduled_s + f64::from(waited_s),
        ttft_s: record.ttft_s - waited_s,
        e2el_s: record.e2el_s - waited_s,
        ..*record
    }
}

/// The most requests that were open during any one second, as vLLM counts it.
fn peak_concurrency(records: &[Record]) -> i64 {
    let mut changes = std::collections::BTreeMap::<u64, i64>::new();
    for record in records.iter().filter(|record| record.is_ok()) {
        *changes.entry(record.scheduled_s as u64).or_default() += 1;
        *changes.entry(record.finished_s() as u64 + 1).or_default() -= 1;
    }
    changes
        .values()
        .fold((0, 0), |(open, peak), change| {
            (open + change, peak.max(open + change))
        })
        .1
}

pub fn figures(measurement: &Measurement, extras: &Extras, wanted: &Wanted) -> Map<String, Value> {
    let sent: Vec<Record> = measurement.records.iter().map(from_send).collect();
    let answered = || sent.iter().filter(|record| record.is_ok());
    let total = |tokens: fn(&Record) -> u32| {
        answered()
            .map(|record| u64::from(tokens(record)))
            .sum::<u64>()
    };
    let (input, output, duration_s) = (
        total(|record| record.input_tokens),
        total(|record| record.output_tokens),
        measurement.elapsed_s,
    );
    let good = |record: &&Record| {
        wanted.goodput.iter().all(|(metric, ms)| {
            record
                .value(*metric)
                .is_none_or(|seconds| f64::from(seconds) * 1e3 <= *ms)
        })
    };
    let any = measurement.completed > 0;
    let per_second = |count: u64| Value::from(any.then(|| count as f64 / duration_s));
    let tokens_per_chunk = output as f64 / total(|record| record.chunks).max(1) as f64;
    let mut lags: Vec<f32> = sent.iter().map(|record| record.lag_s).collect();
    let flow = [
        ("duration", duration_s.into()),
        ("completed", measurement.completed.into()),
        ("failed", measurement.failed.into()),
        ("total_input_tokens", input.into()),
        ("total_output_tokens", output.into()),
        (
            "request_throughput",
            per_second(measurement.completed as u64),
        ),
        (
            "request_goodput",
            if wanted.goodput.is_empty() {
                Value::Null
            } else {
                per_second(answered().filter(good).count() as u64)
            },
        ),
        ("output_throughput", per_second(output)),
        ("total_token_throughput", per_second(input + output)),
        (
            "max_output_tokens_per_s",
            extras
                .chunks_by_second
                .iter()
                .max()
                .and_then(|chunks| any.then(|| (f64::from(*chunks) * tokens_per_chunk).round()))
                .into(),
        ),
        ("max_concurrent_requests", peak_concurrency(&sent).into()),
        (
            "p99_send_lag_ms",
            quantile(&mut lags, 0.99)
                .map(|seconds| seconds * 1e3)
                .into(),
        ),
        ("token_counts_estimated", (measurement.estimated > 0).into()),
        (
            "spec_decode_acceptance_length",
            measurement.counts.acceptance_length.into(),
        ),
    ];
    let mut figures: Map<String, Value> = flow
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect();
    let latencies = |records: &[Record], metric: Metric| {
        latency_metrics(
            metric,
            records
                .iter()
                .filter_map(|record| record.value(metric))
                .collect(),
            &measurement.gaps,
            &wanted.percentiles,
        )
    };
    for metric in Metric::ALL {
        figures.extend(
            latencies(&sent, metric)
                .into_iter()
                .map(|(name, ms)| (name, ms.into())),
        );
    }
    for metric in [Metric::Ttft, Metric::E2el] {
        figures.extend(
            latencies(&measurement.records, metric)
                .into_iter()
                .map(|(name, ms)| (name.replace("_ms", "_from_schedule_ms"), ms.into())),
        );
    }
    figures
}

/// What `--save-detailed` adds.
pub fn details(measurement: &Measurement, extras: Extras) -> Map<String, Value> {
    let (sent, mut details): (Vec<Record>, _) = (
        measurement.records.iter().map(from_send).collect(),
        extras.details,
    );
    details.resize(sent.len(), Default::default());
    let if_ok = |value: fn(&Record) -> f32| {
        sent.iter()
            .map(|record| if record.is_ok() { value(record) } else { 0.0 })
            .collect::<Value>()
    };
    let errors = sent.iter().zip(&details).map(|(record, detail)| {
        if record.outcome == Outcome::Open {
            "cancelled"
        } else {
            &detail.error
        }
    });
    let columns = [
        (
            "input_lens",
            sent.iter().map(|record| record.input_tokens).collect(),
        ),
        (
            "output_lens",
            sent.iter()
                .map(|record| record.output_tokens * u32::from(record.is_ok()))
                .collect(),
        ),
        ("ttfts", if_ok(|record| record.ttft_s)),
        ("latencies", if_ok(|record| record.e2el_s)),
        (
            "itls",
            details.iter().map(|detail| detail.gaps_s.clone()).collect(),
        ),
        (
            "start_times",
            sent.iter().map(|record| record.scheduled_s).collect(),
        ),
        (
            "generated_texts",
            details.iter().map(|detail| detail.text.as_str()).collect(),
        ),
        ("errors", errors.collect()),
    ];
    columns
        .into_iter()
        .map(|(name, values): (&str, Value)| (name.to_owned(), values))
        .collect()
}

/// Lines for figures that are absent are left out.
pub fn summary(result: &Map<String, Value>, wanted: &Wanted) -> String {
    let line = |label: &str, key: &str| {
        let value = result.get(key)?;
        let shown = value
            .as_u64()
            .map(|count| count.to_string())
            .or_else(|| Some(format!("{:.2}", value.as_f64()?)))?;
        Some(format!("{:<40} {shown:<10}", format!("{label}:")))
    };
    let flow = [
        ("Successful requests", "completed"),
        ("Failed requests", "failed"),
        ("Maximum request concurrency", "max_concurrency"),
        ("Request rate configured (RPS)", "request_rate"),
        ("Benchmark duration (s)", "duration"),
        ("Total input tokens", "total_input_tokens"),
        ("Total generated tokens", "total_output_tokens"),
        ("Request throughput (req/s)", "request_throughput"),
        ("Request goodput (req/s)", "request_goodput"),
        ("Output token throughput (tok/s)", "output_throughput"),
        (
            "Peak output token throughput (tok/s)",
            "max_output_tokens_per_s",
        ),
        ("Peak concurrent requests", "max_concurrent_requests"),
        ("Total token throughput (tok/s)", "total_token_throughput"),
        ("Acceptance length", "spec_decode_acceptance_length"),
    ];
    let mut lines = vec![format!("{:=^50}", " Serving Benchmark Result ")];
    lines.extend(flow.iter().filter_map(|(label, key)| line(label, key)));
    let headings = [
        "Time to First Token",
        "Time per Output Token (excl. 1st token)",
        "Inter-token Latency",
        "End-to-end Latency",
    ];
    for (metric, heading) in Metric::ALL
        .into_iter()
        .zip(headings)
        .filter(|(metric, _)| wanted.metrics.contains(metric))
    {
        let percentiles = wanted
            .percentiles
            .iter()
            .map(|percent| format!("P{percent}"));
        let statistics = ["Mean", "Median"]
            .map(str::to_owned)
            .into_iter()
            .chain(percentiles);
        let (key, label) = (metric.name(), metric.name().to_uppercase());
        lines.push(format!("{heading:-^50}"));
        lines.extend(statistics.filter_map(|name| {
            line(
                &format!("{name} {label} (ms)"),
                &format!("{}_{key}_ms", name.to_lowercase()),
            )
        }));
    }
    lines.push("=".repeat(50));
    lines.join("\n")
}
