//! What a server gives back for one trial.

use super::{Class, Histogram, Record, Shape};
use serde::{Deserialize, Serialize};

/// The server's own view of one trial.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServerCounts {
    pub prompt_tokens: Option<f64>,
    pub cache_queries: Option<f64>,
    pub cache_hits: Option<f64>,
    pub preemptions: Option<f64>,
    pub peak_running: Option<f64>,
    pub peak_waiting: Option<f64>,
    /// From 0 to 1.
    pub peak_kv_usage: Option<f64>,
    pub mean_step_tokens: Option<f64>,
    /// Tokens a step under speculative decoding.
    pub acceptance_length: Option<f64>,
    /// The seconds that finished requests spent running or waiting in the engine, summed.
    pub engine_s: Option<f64>,
    /// Summed over the candidate's GPUs.
    pub mean_power_w: Option<f64>,
    /// Behind a router, in the order of `server.backends`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<ReplicaCounts>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplicaCounts {
    pub requests: f64,
    pub errors: f64,
    pub cache_queries: f64,
    pub cache_hits: f64,
}

/// A stretch in which requests were decoding and no token arrived.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Silence {
    pub start_s: f64,
    pub length_s: f32,
}

impl Silence {
    /// Adds itself to a trial's longest silences, which stay in order of falling length.
    pub fn keep_if_long(self, longest: &mut Vec<Silence>) {
        const KEPT: usize = 48;
        if longest
            .get(KEPT - 1)
            .is_none_or(|shortest| shortest.length_s < self.length_s)
        {
            longest.truncate(KEPT - 1);
            longest.insert(
                longest.partition_point(|kept| kept.length_s >= self.length_s),
                self,
            );
        }
    }
}

/// What a `Measurement` has for all requests, for one class.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClassTotals {
    pub gaps: Histogram,
    pub sent_input: u64,
}

/// Everything seen in one trial so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measurement {
    /// In the order of the schedule. Stored in a file of their own.
    #[serde(skip)]
    pub records: Vec<Record>,
    pub elapsed_s: f64,
    pub completed: usize,
    pub failed: usize,
    pub gaps: Histogram,
    pub silences: Vec<Silence>,
    /// The longest time for which the client itself did not run.
    pub client_pause_s: f64,
    /// Requests whose token counts are estimates, because the server sent no usage.
    pub estimated: usize,
    /// Requests that began with an empty chunk which may or may not have been a token.
    #[serde(default)]
    pub doubtful_starts: usize,
    /// Output tokens asked of the requests that succeeded, and prompt tokens sent in them.
    pub asked_output: u64,
    pub sent_input: u64,
    pub first_error: Option<String>,
    pub counts: ServerCounts,
    /// Empty unless the traffic is a mix.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<ClassTotals>,
}

impl Measurement {
    pub fn of_classes(count: usize) -> Measurement {
        Measurement {
            classes: vec![ClassTotals::default(); count],
            ..Measurement::default()
        }
    }

    pub fn gaps_of(&self, class: Option<Class>) -> &Histogram {
        let own = class.and_then(|class| self.classes.get(usize::from(class.index)));
        own.map_or(&self.gaps, |totals| &totals.gaps)
    }

    /// Counts the lengths of a request that succeeded.
    pub fn count_asked(&mut self, shape: &Shape) {
        self.asked_output += u64::from(shape.output);
        self.sent_input += u64::from(shape.input);
        if let Some(totals) = self.classes.get_mut(usize::from(shape.class)) {
            totals.sent_input += u64::from(shape.input);
        }
    }

    pub fn count_gap(&mut self, class: u8, gap_s: f32) {
        self.gaps.add(gap_s, 1);
        if let Some(totals) = self.classes.get_mut(usize::from(class)) {
            totals.gaps.add(gap_s, 1);
        }
    }

    /// The errors of a fleet's replicas that their router retried, so that no client saw them.
    pub fn retried(&self) -> usize {
        let errors: f64 = self.counts.replicas.iter().map(|it| it.errors).sum();
        (errors as usize).saturating_sub(self.failed)
    }

    pub fn in_flight(&self) -> usize {
        self.records.len() - self.completed - self.failed
    }
}
