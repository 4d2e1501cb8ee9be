//! Gaps between chunks, pooled in fixed memory.

use serde::{Deserialize, Serialize};

/// A bucket is the exponent and the first 7 mantissa bits of an `f32`: at most 0.8% wide, and found by one shift.
const SHIFT: u32 = 16;
/// About one microsecond.
const FIRST: u32 = 0x3580_0000 >> SHIFT;
/// Up to 4,096 seconds.
const BUCKETS: usize = 32 * 128;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Sparse", into = "Sparse")]
pub struct Histogram {
    counts: Vec<u64>,
    total: u64,
    sum: f64,
    sum_of_squares: f64,
}

impl Histogram {
    pub fn add(&mut self, seconds: f32, times: u64) {
        if self.counts.is_empty() {
            self.counts = vec![0; BUCKETS];
        }
        let bucket = (seconds.max(0.0).to_bits() >> SHIFT).saturating_sub(FIRST) as usize;
        self.counts[bucket.min(BUCKETS - 1)] += times;
        self.total += times;
        self.sum += f64::from(seconds) * times as f64;
        self.sum_of_squares += f64::from(seconds).powi(2) * times as f64;
    }

    pub fn mean(&self) -> Option<f64> {
        (self.total > 0).then(|| self.sum / self.total as f64)
    }

    pub fn std_dev(&self) -> Option<f64> {
        self.mean().map(|mean| {
            (self.sum_of_squares / self.total as f64 - mean * mean)
                .max(0.0)
                .sqrt()
        })
    }

    /// `share` is between 0 and 1.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let rank = (self.total.checked_sub(1)? as f64 * share).round() as u64;
        let mut seen = 0;
        let bucket = self.counts.iter().position(|count| {
            seen += count;
            seen > rank
        })?;
        Some(f32::from_bits((bucket as u32 + FIRST) << SHIFT | 1 << (SHIFT - 1)).into())
    }
}

#[derive(Serialize, Deserialize)]
struct Sparse {
    buckets: Vec<(usize, u64)>,
    sum: f64,
    sum_of_squares: f64,
}

impl From<Histogram> for Sparse {
    fn from(histogram: Histogram) -> Sparse {
        let buckets = histogram
            .counts
            .into_iter()
            .enumerate()
            .filter(|(_, count)| *count > 0)
            .collect();
        Sparse {
            buckets,
            sum: histogram.sum,
            sum_of_squares: histogram.sum_of_squares,
        }
    }
}

impl From<Sparse> for Histogram {
    fn from(sparse: Sparse) -> Histogram {
        let mut counts = vec![
            0u64;
            if sparse.buckets.is_empty() {
                0
            } else {
                BUCKETS
            }
        ];
        for (bucket, count) in sparse.buckets {
            counts[bucket.min(BUCKETS - 1)] += count;
        }
        Histogram {
            total: counts.iter().sum(),
            counts,
            sum: sparse.sum,
            sum_of_squares: sparse.sum_of_squares,
        }
    }
}
