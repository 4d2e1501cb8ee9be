//! When the quick engine's requests arrive, and the order in which they wait.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::conversations::Resumed;
use super::request::Request;

pub struct Arrivals<'a> {
    requests: &'a [Request],
    /// Infinite for a turn whose predecessor has yet to be answered.
    pub times_s: Vec<f64>,
    /// Those whose times were known beforehand, the latest first.
    listed: Vec<u32>,
    /// In a closed loop, those that wait for a free user, the latest first.
    unsent: Vec<u32>,
    /// The bits of floats that are not negative are in the order of their values.
    follow_ups: BinaryHeap<Reverse<(u64, u32)>>,
    /// One for each priority that the server heeds.
    queues: Vec<VecDeque<u32>>,
}

impl<'a> Arrivals<'a> {
    /// Each request at its own time, multiplied by `time_scale`.
    pub fn listed(requests: &'a [Request], time_scale: f64, by_priority: bool) -> Arrivals<'a> {
        let heeded = requests.iter().filter(|_| by_priority);
        let lowest = heeded.map(|request| request.priority).max().unwrap_or(0);
        Arrivals {
            requests,
            times_s: requests
                .iter()
                .map(|request| request.at * time_scale)
                .collect(),
            listed: (0..requests.len() as u32).rev().collect(),
            unsent: Vec::new(),
            follow_ups: BinaryHeap::new(),
            queues: vec![VecDeque::new(); usize::from(lowest) + 1],
        }
    }

    /// Makes each later turn wait for the answer before it, except those that are `resumed`.
    pub fn in_turn(mut self, resumed: &[Resumed]) -> Arrivals<'a> {
        for (time_s, request) in self.times_s.iter_mut().zip(self.requests).skip(1) {
            if request.pause_s.is_some() {
                *time_s = f64::INFINITY;
            }
        }
        self.listed
            .retain(|id| self.times_s[*id as usize].is_finite());
        for turn in resumed {
            self.expect(turn.index, turn.due_s);
        }
        self
    }

    /// Lets only so many requests or conversations be under way at once.
    pub fn by_users(self, users: usize) -> Arrivals<'a> {
        let mut own = self.in_turn(&[]);
        own.unsent = own
            .listed
            .drain(..own.listed.len().saturating_sub(users))
            .collect();
        own
    }

    fn expect(&mut self, id: usize, time_s: f64) {
        self.times_s[id] = time_s;
        self.follow_ups.push(Reverse((time_s.to_bits(), id as u32)));
    }

    /// Returns the turn that was waiting for this answer.
    pub fn answered(&mut self, id: usize, now_s: f64) -> Option<usize> {
        let next = id + 1;
        let pause_s = self.requests.get(next).and_then(|request| request.pause_s);
        let Some(pause_s) = pause_s.filter(|_| self.times_s[next].is_infinite()) else {
            let other = self.unsent.pop()?;
            self.expect(other as usize, now_s);
            return None;
        };
        self.expect(next, now_s + f64::from(pause_s));
        Some(next)
    }

    fn coming(&self) -> Option<u32> {
        let follow_up = self.follow_ups.peek().map(|Reverse((_, id))| *id);
        self.earliest(self.listed.last().copied().into_iter().chain(follow_up))
    }

    fn earliest(&self, ids: impl Iterator<Item = u32>) -> Option<u32> {
        ids.min_by(|a, b| self.times_s[*a as usize].total_cmp(&self.times_s[*b as usize]))
    }

    /// The earliest time of any request that has not been admitted.
    pub fn next_s(&self) -> Option<f64> {
        let waiting = self
            .queues
            .iter()
            .filter_map(|queue| queue.front().copied());
        Some(self.times_s[self.earliest(waiting.chain(self.coming()))? as usize])
    }

    /// The first in line among those that have arrived by then.
    pub fn front(&mut self, by_s: f64) -> Option<usize> {
        while self.queues[0].is_empty()
            && let Some(id) = self
                .coming()
                .filter(|id| self.times_s[*id as usize] <= by_s)
        {
            if self.listed.pop_if(|listed| *listed == id).is_none() {
                self.follow_ups.pop();
            }
            let queue = usize::from(self.requests[id as usize].priority).min(self.queues.len() - 1);
            self.queues[queue].push_back(id);
        }
        Some(*self.queues.iter().find_map(VecDeque::front)? as usize)
    }

    pub fn admit_front(&mut self) {
        self.queues.iter_mut().find_map(VecDeque::pop_front);
    }
}
