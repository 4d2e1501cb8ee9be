//! The blocks of KV cache in the host's memory, of which the one used longest ago goes first.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Offloaded {
    room: usize,
    /// By block, how often it stands in `uses`.
    held: FxHashMap<u64, u32>,
    uses: VecDeque<u64>,
}

impl Offloaded {
    pub fn new(blocks: u64) -> Offloaded {
        Offloaded {
            room: blocks as usize,
            ..Offloaded::default()
        }
    }

    pub fn clear(&mut self) {
        *self = Offloaded::new(self.room as u64);
    }

    /// How many of the leading ones it has.
    pub fn lookup(&self, hashes: &[u64]) -> usize {
        hashes
            .iter()
            .take_while(|hash| self.held.contains_key(hash))
            .count()
    }

    /// A request's blocks, of which the last is the first to go.
    pub fn keep(&mut self, hashes: &[u64]) {
        for hash in hashes.iter().take(self.room).rev() {
            *self.held.entry(*hash).or_default() += 1;
            self.uses.push_back(*hash);
        }
        // The second limit bounds our own memory where the same few blocks are used for ever.
        while (self.held.len() > self.room || self.uses.len() / 64 > self.room)
            && let Some(hash) = self.uses.pop_front()
            && let Some(count) = self.held.get_mut(&hash)
        {
            *count -= 1;
            if *count == 0 {
                self.held.remove(&hash);
            }
        }
    }
}
