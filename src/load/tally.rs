//! What the load thread has seen, handed over in batches so that judging a trial never delays a token.

use super::request::Failure;
use crate::domain::{Measurement, Record, Silence};

/// What `--save-detailed` keeps of one request.
#[derive(Clone, Debug, Default)]
pub struct Detail {
    pub gaps_s: Vec<f32>,
    pub text: String,
    pub error: String,
}

/// Figures that only `bench` reports.
#[derive(Clone, Debug, Default)]
pub struct Extras {
    /// Events with tokens, by second of the run.
    pub chunks_by_second: Vec<u32>,
    /// By request, if asked for.
    pub details: Vec<Detail>,
}

#[derive(Default)]
pub(super) struct Tally {
    /// Its records stay empty: they travel in `changed`.
    pub totals: Measurement,
    pub changed: Vec<(usize, Record)>,
    pub extras: Extras,
    pub sent: usize,
    /// When the server last showed life, or was last given work after having none.
    pub last_progress_s: f64,
    pub exhausted: Option<Failure>,
    last_token_s: f64,
}

impl Tally {
    pub fn in_flight(&self) -> usize {
        self.sent - self.totals.completed - self.totals.failed
    }

    pub fn token(&mut self, now_s: f64, gap_s: Option<f64>, count_gap: bool) {
        if let Some(gap_s) = gap_s {
            if count_gap {
                self.totals.gaps.add(gap_s as f32, 1);
            }
            // This stream was decoding all along, so nothing excuses the silence since the last token of any stream.
            Silence {
                start_s: self.last_token_s,
                length_s: (now_s - self.last_token_s) as f32,
            }
            .keep_if_long(&mut self.totals.silences);
        }
        (self.last_token_s, self.last_progress_s) = (now_s, now_s);
        let seconds = &mut self.extras.chunks_by_second;
        seconds.resize(seconds.len().max(now_s as usize + 1), 0);
        seconds[now_s as usize] += 1;
    }

    pub fn batch(&mut self, now_s: f64) -> Batch {
        self.totals.elapsed_s = now_s;
        Batch {
            totals: self.totals.clone(),
            changed: std::mem::take(&mut self.changed),
        }
    }
}

pub(super) struct Batch {
    totals: Measurement,
    changed: Vec<(usize, Record)>,
}

impl Batch {
    pub fn apply(self, measurement: &mut Measurement) {
        let mut records = std::mem::replace(measurement, self.totals).records;
        for (index, record) in self.changed {
            records.resize(records.len().max(index + 1), record);
            records[index] = record;
        }
        measurement.records = records;
    }
}
