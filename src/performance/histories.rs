//! What is left in the KV cache of the requests that have ended, and whether a conversation's next turn finds it.
//!
//! vLLM hands out the blocks that were freed longest ago, and of one request the last first.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::request::Request;
use crate::domain::Record;

pub struct Histories {
    /// The tokens left of each request, the oldest first.
    idle: VecDeque<f64>,
    dropped: usize,
    held: f64,
    /// By the turn that will look for it: where a context stands among all that were ever left, and its whole size.
    awaited: Vec<Option<(usize, f64)>>,
}

impl Histories {
    pub fn new(requests: usize) -> Histories {
        Histories {
            idle: VecDeque::new(),
            dropped: 0,
            held: 0.0,
            awaited: vec![None; requests],
        }
    }

    /// `room` is what the running requests leave of the cache.
    pub fn leave(&mut self, tokens: f64, next_turn: Option<usize>, room: f64) {
        if let Some(id) = next_turn {
            self.awaited[id] = Some((self.dropped + self.idle.len(), tokens));
        }
        self.idle.push_back(tokens);
        self.held += tokens;
        self.shrink_to(room);
    }

    fn shrink_to(&mut self, room: f64) {
        while self.held > room
            && let Some(oldest) = self.idle.front_mut()
        {
            let excess = self.held - room;
            if *oldest > excess {
                (*oldest, self.held) = (*oldest - excess, room);
            } else {
                self.held -= *oldest;
                self.idle.pop_front();
                self.dropped += 1;
            }
        }
    }

    /// Takes out what a turn finds of the `history` tokens that it looks for.
    pub fn recall(&mut self, id: usize, history: u32, room: f64) -> f64 {
        let Some((place, whole)) = self.awaited[id].take() else {
            return 0.0;
        };
        self.shrink_to(room);
        let Some(left) = place
            .checked_sub(self.dropped)
            .and_then(|place| self.idle.get_mut(place))
        else {
            return 0.0;
        };
        // A trace's turn may go back to a longer context than the last, which is older and goes first.
        let found = if *left < whole {
            left.min(history.into())
        } else {
            history.into()
        };
        let taken = found.min(*left);
        (*left, self.held) = (*left - taken, self.held - taken);
        found
    }
}

/// Cuts each request's history to what it should have found, going by the times that the trial really had.
pub fn keep_found(requests: &mut [Request], records: &[Record], kv_tokens: f64) {
    let mut histories = Histories::new(requests.len());
    let (mut latest, mut next_turns) = (FxHashMap::default(), vec![None; records.len()]);
    let mut events = Vec::new();
    for (id, record) in records.iter().enumerate() {
        match latest
            .insert(record.conversation, id)
            .filter(|_| record.conversation != 0)
        {
            Some(previous) => next_turns[previous] = Some(id),
            // A conversation that the trial joined half-way was primed.
            None => histories.leave(requests[id].history.into(), Some(id), kv_tokens),
        }
        // Prompts are prefilled one after another, so first tokens come in the order of admission.
        if record.chunks > 0 {
            events.push((record.scheduled_s + f64::from(record.ttft_s), id, true));
            events.extend(record.is_ok().then_some((record.finished_s(), id, false)));
        }
    }
    events.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut room = kv_tokens;
    for (_, id, is_admitted) in events {
        let request = &mut requests[id];
        if is_admitted {
            request.history = histories.recall(id, request.history, room) as u32;
            room -= request.own_tokens();
            histories.shrink_to(room);
        } else {
            room += request.own_tokens();
            histories.leave(request.own_tokens(), next_turns[id], room);
        }
    }
}
