//! Counts the requests that are open at each arrival.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Counts the requests that are open, as they arrive in order.
#[derive(Default)]
pub(super) struct OpenRequests(BinaryHeap<Reverse<u64>>);

impl OpenRequests {
    // The bits of floats that are not negative are in the order of their values.
    pub fn at(&mut self, time_s: f64) -> usize {
        while self
            .0
            .peek()
            .is_some_and(|Reverse(end)| *end <= time_s.to_bits())
        {
            self.0.pop();
        }
        self.0.len()
    }

    pub fn add(&mut self, ends_s: f64) {
        self.0.push(Reverse(ends_s.to_bits()));
    }
}
