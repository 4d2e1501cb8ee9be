//! The part of a fleet's traffic that reaches one replica.
//!
//! A replica that carries the rate r in a fleet that carries T gets the share r / T of the requests. So each trial and
//! each forecast takes the fleet's size from its own rate, and a confirmation is made at the final count.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Shape, Traffic, mix, uniform};

/// A larger fleet counts as one of this many replicas, in which next to no turn finds its history.
const MOST_REPLICAS: f64 = 256.0;
/// Shares go in steps of this factor, so that candidates with nearly the same rate face the same requests.
const SHARE_STEP: f64 = 1.04;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Routing {
    #[default]
    Random,
    Sticky,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fleet {
    pub routing: Routing,
    /// What all replicas carry together.
    pub rate: f64,
    /// Whether the arrivals are a log's, whose swings must not be evened out.
    pub is_replayed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FleetShare {
    pub routing: Routing,
    /// Below 1.
    pub share: f64,
}

/// A log's busiest stretch among those that are no longer than `horizon_s`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Burst {
    pub horizon_s: f64,
    /// From the log's first request.
    pub at_s: f64,
    pub length_s: f64,
    /// Its rate over the highest that the log keeps up for long, and over the log's mean.
    pub over_sustained: f64,
    pub over_mean: f64,
}

impl Routing {
    pub fn name(self) -> &'static str {
        ["random", "sticky"][self as usize]
    }
}

impl Fleet {
    /// `None` if one replica at this rate carries all of the traffic.
    pub fn share_at(&self, rate: f64) -> Option<FleetShare> {
        let steps = (self.rate / rate).min(MOST_REPLICAS).log(SHARE_STEP).ceil();
        (steps > 0.0).then(|| FleetShare {
            routing: self.routing,
            share: SHARE_STEP.powf(-steps),
        })
    }

    /// What a replica at this rate gets of `whole`, as many requests as that has. A turn takes `latency_s` to answer.
    pub fn traffic_at(&self, whole: &Traffic, rate: f64, latency_s: f64) -> Option<Traffic> {
        let (own, count) = (self.share_at(rate)?, whole.shapes.len());
        let mut groups = [(u32::MAX, 0); 256];
        for shape in &whole.shapes {
            let (first, last) = &mut groups[usize::from(shape.class)];
            (*first, *last) = (shape.group.min(*first), shape.group.max(*last));
        }
        let callers: Vec<&[Shape]> = whole.shapes.chunk_by(|a, b| b.follows(a)).collect();
        let (span, mut traffic, mut passed) = (*whole.unit_times.last()?, Traffic::default(), 0);
        for (turns, number) in callers.iter().cycle().zip(0..) {
            let time = span * (passed / count) as f64 + whole.unit_times[passed % count];
            let conversation = traffic.shapes.len() as u32 + 1;
            for (_, mut shape) in own.visits(number, turns.iter().copied(), latency_s) {
                let (first, last) = groups[usize::from(shape.class)];
                shape.group = first + (shape.group - first) % own.groups(last - first + 1);
                shape.conversation = conversation * u32::from(shape.conversation != 0);
                traffic.shapes.push(shape);
                traffic.unit_times.push(time * own.share);
            }
            passed += turns.len();
            if traffic.shapes.len() >= count {
                break;
            }
        }
        if !self.is_replayed {
            traffic.even_out();
        }
        Some(traffic)
    }
}

impl FleetShare {
    /// Those of a caller's turns that reach the replica, by their places, each as the replica meets it. Its history is
    /// what the last visit left, and its pause lasts from that visit's answer.
    pub fn visits(
        self,
        caller: u64,
        turns: impl Iterator<Item = Shape>,
        latency_s: f64,
    ) -> impl Iterator<Item = (usize, Shape)> {
        // The tokens that the replica has of the conversation, and the time since it saw them.
        let mut left: Option<(u32, f32)> = None;
        turns.enumerate().filter_map(move |(turn, shape)| {
            let (history, pause_s) = left.map_or((0, 0.0), |(tokens, since_s)| {
                (tokens.min(shape.history), since_s + shape.pause_s)
            });
            let choice = if self.routing == Routing::Sticky {
                0
            } else {
                turn
            };
            if uniform(mix(caller, 0), choice) < self.share {
                left = Some((u32::MAX, 0.0));
                Some((
                    turn,
                    Shape {
                        history,
                        pause_s,
                        ..shape
                    },
                ))
            } else {
                left = left.map(|_| (history, pause_s + latency_s as f32));
                None
            }
        })
    }

    /// How many of a class's prefixes the replica meets.
    pub fn groups(self, all: u32) -> u32 {
        match self.routing {
            Routing::Random => all,
            Routing::Sticky => (f64::from(all) * self.share).ceil() as u32,
        }
    }
}
