//! One request as the scheduler sees it.

use crate::domain::{Shape, Traffic};

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub at: f64,
    pub input: u32,
    pub output: u32,
    /// Steps that emit its tokens: fewer than `output` under speculative decoding.
    pub steps: u32,
    /// Prompt tokens found in the prefix cache.
    pub cached: u32,
    /// Requests of one group hold those tokens in common.
    pub group: u32,
    pub class: u8,
    pub priority: u8,
    /// The tokens beyond `cached` that its conversation's earlier turns had.
    pub history: u32,
    /// Present if it waits for the answer to the request before it.
    pub pause_s: Option<f32>,
}

impl Request {
    pub fn new(at: f64, shape: Shape, cached: u32) -> Request {
        Request {
            at,
            input: shape.input,
            output: shape.output,
            steps: shape.output,
            cached,
            group: shape.group,
            class: shape.class,
            priority: shape.priority,
            history: shape
                .history
                .min(shape.input.saturating_sub(1))
                .saturating_sub(cached),
            pause_s: None,
        }
    }

    /// As the workload means it, with its shared prefix in the cache.
    pub fn of(traffic: &Traffic, index: usize) -> Request {
        let shape = traffic.shapes[index];
        let follows = index > 0 && shape.follows(&traffic.shapes[index - 1]);
        Request {
            pause_s: follows.then_some(shape.pause_s),
            ..Request::new(
                traffic.unit_times[index],
                shape,
                shape.shared.min(shape.input),
            )
        }
    }

    /// The tokens of its context that it shares with no other conversation.
    pub fn own_tokens(&self) -> f64 {
        f64::from(self.input - self.cached) + f64::from(self.output)
    }

    pub(super) fn tokens_per_step(&self) -> f64 {
        f64::from(self.output) / f64::from(self.steps.max(1))
    }
}
