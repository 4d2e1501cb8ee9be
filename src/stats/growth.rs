//! Whether the queue is steady. A server slightly overloaded looks well for as long as a short trial lasts.

use super::sample::{batches, mean, median};
use crate::domain::{Metric, Record};

const BATCHES: usize = 6;
/// The overload that a steady queue must rule out.
const TOLERATED: f64 = 0.03;

/// Seconds of latency gained per second of trial, which is offered rate / capacity - 1 under overload.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    slope: f64,
    error: f64,
    requests: usize,
}

impl Growth {
    pub fn of(window: &[Record]) -> Option<Growth> {
        let answered: Vec<&Record> = window.iter().filter(|record| record.is_ok()).collect();
        if answered.len() < 3 * BATCHES {
            return None;
        }
        // Taking out the usual time per token keeps a run of long answers from looking like a queue.
        let usual_tpot = median(
            answered
                .iter()
                .filter_map(|record| record.value(Metric::Tpot))
                .map(f64::from),
        );
        let delay = |record: &&Record| {
            f64::from(record.e2el_s) - usual_tpot.unwrap_or(0.0) * f64::from(record.answer_tokens())
        };
        let points: Vec<(f64, f64)> = batches(&answered, BATCHES)
            .filter_map(|batch| {
                mean(batch.iter().map(|record| record.scheduled_s))
                    .zip(mean(batch.iter().map(delay)))
            })
            .collect();
        let (mid_time, mid_delay) = (
            mean(points.iter().map(|p| p.0))?,
            mean(points.iter().map(|p| p.1))?,
        );
        let spread: f64 = points
            .iter()
            .map(|(time, _)| (time - mid_time).powi(2))
            .sum();
        let slope = points
            .iter()
            .map(|(time, delay)| (time - mid_time) * (delay - mid_delay))
            .sum::<f64>()
            / spread;
        let misfit: f64 = points
            .iter()
            .map(|(time, delay)| (delay - mid_delay - slope * (time - mid_time)).powi(2))
            .sum();
        let error = (misfit / (BATCHES - 2) as f64 / spread).sqrt();
        slope.is_finite().then_some(Growth {
            slope,
            error,
            requests: answered.len(),
        })
    }

    /// Even a queue that keeps up wanders by about the square root of the number of requests.
    pub fn is_growing(&self) -> bool {
        self.slope > 2.1 * self.error
            && self.slope > (2.5 / (self.requests as f64).sqrt()).max(0.01)
    }

    pub fn is_steady(&self) -> bool {
        self.slope + 1.5 * self.error < TOLERATED
    }

    /// Whether a full-length trial shows more growth than is tolerated, though too little to be sure of early.
    pub fn is_suspect(&self) -> bool {
        self.slope > 2.1 * self.error && self.slope > TOLERATED
    }
}
