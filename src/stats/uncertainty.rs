//! How far a trial's latency statistic may be from its long-run value.

use super::Z90;
use super::sample::{batches, mean, quantile, variance};
use crate::domain::{Histogram, Limit, Statistic};

/// An observed statistic with its 90% interval.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

/// How many independent requests the values, in order of arrival, are worth.
///
/// Neighbours share a queue, so slow requests come in runs. Batch means of "is among the slowest fifth" show how long.
pub fn effective_count(values: &[f32]) -> f64 {
    let count = values.len() as f64;
    let Some(threshold) = quantile(&mut values.to_vec(), 0.8) else {
        return 0.0;
    };
    let slow = |value: &f32| f64::from(f64::from(*value) > threshold);
    let batch_count = (count.sqrt() / 2.0).clamp(4.0, 20.0);
    let shares =
        batches(values, batch_count as usize).filter_map(|batch| mean(batch.iter().map(slow)));
    let run_length = match (variance(shares), variance(values.iter().map(slow))) {
        (Some(between), Some(overall)) if overall > 0.0 => {
            between * count / (batch_count.floor() - 1.0) / overall
        }
        _ => 1.0,
    };
    count / run_length.max(1.0)
}

/// Reads a limit's statistic from one value per request. A failed request is infinite.
pub fn read_values(limit: &Limit, values: &[f32]) -> Option<Reading> {
    let independent = effective_count(values);
    let mut answered: Vec<f32> = values
        .iter()
        .copied()
        .filter(|value| value.is_finite())
        .collect();
    match limit.statistic {
        Statistic::Mean => {
            let answered = answered.iter().map(|value| f64::from(*value));
            Some(around_mean(
                mean(answered.clone())?,
                variance(answered)?.sqrt(),
                independent,
            ))
        }
        Statistic::Percentile(percent) => {
            let share = percent / 100.0;
            let value = quantile(&mut values.to_vec(), share)?;
            let count = answered.len();
            let mut reading = around_percentile(value, share, count, independent, |share| {
                quantile(&mut answered, share)
            })?;
            // However wide the tail, a trial has failed once too many of its requests have missed.
            let missed = values
                .iter()
                .filter(|value| f64::from(**value) > limit.max_s())
                .count() as f64;
            if wilson_low(missed / values.len() as f64, independent) > 1.0 - share {
                reading.low = reading.low.max(limit.max_s() * 1.000_001).min(value);
            } else {
                reading.low = reading.low.min(limit.max_s());
            }
            Some(reading)
        }
    }
}

/// Reads an ITL limit's statistic. Concurrent streams see the same steps, so gaps count no more than requests do.
pub fn read_gaps(
    limit: &Limit,
    gaps: &Histogram,
    requests: usize,
    independent: f64,
) -> Option<Reading> {
    match limit.statistic {
        Statistic::Mean => Some(around_mean(gaps.mean()?, gaps.std_dev()?, independent)),
        Statistic::Percentile(percent) => {
            let share = percent / 100.0;
            around_percentile(
                gaps.quantile(share)?,
                share,
                requests,
                independent,
                |share| gaps.quantile(share),
            )
        }
    }
}

fn around_mean(value: f64, std_dev: f64, independent: f64) -> Reading {
    let margin = Z90 * std_dev / independent.max(1.0).sqrt();
    Reading {
        value,
        low: value - margin,
        high: value + margin,
    }
}

/// Treats the tail as exponential, with a scale taken from two quantiles that the sample can support.
fn around_percentile(
    value: f64,
    share: f64,
    count: usize,
    independent: f64,
    mut quantile: impl FnMut(f64) -> Option<f64>,
) -> Option<Reading> {
    let beyond = 1.0 - share;
    let far = (beyond / 2.0).max(2.0 / count as f64).min(0.45);
    let near = (far * 4.0).clamp(0.15, 0.9);
    let at_far = quantile(1.0 - far)?;
    let scale = (at_far - quantile(1.0 - near)?) / (near / far).ln();
    let extrapolated = if beyond < far {
        at_far + scale * (far / beyond).ln()
    } else {
        value
    };
    let margin = Z90 * scale * (share / (beyond * independent.max(1.0))).sqrt();
    Some(Reading {
        value,
        low: value - margin,
        high: value.max(extrapolated) + margin,
    })
}

/// The lower end of Wilson's interval for a share. It is at 99%, because a running trial is asked again and again.
fn wilson_low(share: f64, count: f64) -> f64 {
    const Z: f64 = 2.33;
    let spread = Z * (share * (1.0 - share) / count + Z * Z / (4.0 * count * count)).sqrt();
    (share + Z * Z / (2.0 * count) - spread) / (1.0 + Z * Z / count)
}
