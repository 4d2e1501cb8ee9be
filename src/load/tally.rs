//! What the load thread has seen, handed over in batches so that judging a trial never delays a token.

use std::collections::BTreeMap;

use tokio::task::AbortHandle;

use super::request::Failure;
use crate::domain::{Measurement, Outcome, Record, Silence, text};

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

/// A stream that has been silent for this many of the slowest whole answers, and a second more, is dead.
const HUNG_AFTER_ANSWERS: f64 = 4.0;

/// A request in flight.
pub(super) struct Open {
    pub record: Record,
    pub task: AbortHandle,
}

#[derive(Default)]
pub(super) struct Tally {
    /// Its records stay empty: they travel in `changed`.
    pub totals: Measurement,
    pub changed: Vec<(usize, Record)>,
    pub extras: Extras,
    pub sent: usize,
    pub open: BTreeMap<usize, Open>,
    /// When the server last showed life, or was last given work after having none.
    pub last_progress_s: f64,
    pub exhausted: Option<Failure>,
    last_token_s: f64,
    /// Of the requests that succeeded: the longest E2EL, and the latest time at which one was sent.
    slowest_s: f64,
    latest_answered_s: f64,
}

impl Tally {
    pub fn of_classes(count: usize) -> Tally {
        Tally {
            totals: Measurement::of_classes(count),
            ..Tally::default()
        }
    }

    pub fn in_flight(&self) -> usize {
        self.open.len()
    }

    pub fn close(&mut self, index: usize, record: Record, error: Option<&str>) {
        self.open.remove(&index);
        self.changed.push((index, record));
        match error {
            Some(error) => {
                self.totals.failed += 1;
                self.totals
                    .first_error
                    .get_or_insert_with(|| error.to_owned());
            }
            None => {
                self.totals.completed += 1;
                self.slowest_s = self.slowest_s.max(record.e2el_s.into());
                self.latest_answered_s = self
                    .latest_answered_s
                    .max(record.scheduled_s + f64::from(record.held_s));
            }
        }
    }

    /// Fails the requests that stay silent while the server answers later ones. Waiting in a queue is not that.
    pub fn fail_hung(&mut self, now_s: f64, stall_timeout_s: f64) {
        let mid_stream_s = stall_timeout_s.min(1.0 + HUNG_AFTER_ANSWERS * self.slowest_s);
        let is_hung = |record: &Record| {
            let patience_s = if record.chunks > 0 {
                mid_stream_s
            } else {
                stall_timeout_s
            };
            let heard_s = record.scheduled_s + f64::from(record.e2el_s.max(record.held_s));
            now_s - heard_s > patience_s && self.latest_answered_s > heard_s + patience_s / 2.0
        };
        let hung: Vec<(usize, Open)> = self
            .open
            .extract_if(.., |_, open| is_hung(&open.record))
            .collect();
        for (index, Open { record, task }) in hung {
            task.abort();
            let error = format!(
                "a stream hung: it was silent for {} while later requests were answered",
                text::duration(now_s - record.finished_s())
            );
            let e2el_s = (now_s - record.scheduled_s) as f32;
            self.close(
                index,
                Record {
                    outcome: Outcome::Failed,
                    e2el_s,
                    ..record
                },
                Some(&error),
            );
        }
    }

    pub fn token(&mut self, index: usize, now_s: f64, gap_s: Option<f64>, count_gap: bool) {
        let mut class = 0;
        if let Some(Open { record, .. }) = self.open.get_mut(&index) {
            class = record.class;
            record.e2el_s = (now_s - record.scheduled_s) as f32;
            if record.chunks == 0 {
                record.ttft_s = record.e2el_s;
            }
            record.chunks += 1;
        }
        if let Some(gap_s) = gap_s {
            if count_gap {
                self.totals.count_gap(class, gap_s as f32);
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
        self.changed
            .extend(self.open.iter().map(|(index, open)| (*index, open.record)));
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
