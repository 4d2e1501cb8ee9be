//! Runs of random tokens, rendered once so that a prompt is made by copying slices.

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::vocabulary::Vocabulary;
use crate::domain::mix;

const POOL_TOKENS: usize = 1 << 15;

pub struct Tokens {
    /// Random tokens as they stand in a body. The first `distinct` all differ.
    pool: Vec<u8>,
    offsets: Vec<u32>,
    distinct: u64,
    /// Tokens that spell out a key, so that prompts with different keys differ within their first block.
    pub stamp: u32,
}

impl Tokens {
    pub fn new(vocabulary: &Vocabulary) -> Tokens {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let mut tokens = vocabulary.rendered();
        tokens.shuffle(&mut rng);
        let (mut pool, mut offsets) = (Vec::new(), vec![0]);
        for place in 0..POOL_TOKENS {
            pool.extend(
                tokens
                    .get(place)
                    .unwrap_or_else(|| &tokens[rng.random_range(0..tokens.len())])
                    .bytes(),
            );
            offsets.push(pool.len() as u32);
        }
        let distinct = tokens.len().clamp(2, POOL_TOKENS) as u64;
        Tokens {
            pool,
            offsets,
            distinct,
            stamp: (1u64 << 36).ilog(distinct) + 1,
        }
    }

    /// A little more than so many tokens take.
    pub fn bytes_of(&self, count: u32) -> usize {
        count as usize * (self.pool.len() / POOL_TOKENS + 1)
    }

    /// The first `count` tokens of the endless sequence that belongs to `key`.
    pub fn put(&self, body: &mut Vec<u8>, key: u64, count: u32) {
        let mut digits = key;
        for _ in 0..count.min(self.stamp) {
            body.extend(self.slice((digits % self.distinct) as usize, 1));
            digits /= self.distinct;
        }
        let mut left = count.saturating_sub(self.stamp) as usize;
        let mut start = mix(key, 0) as usize % POOL_TOKENS;
        while left > 0 {
            let taken = left.min(POOL_TOKENS - start);
            body.extend(self.slice(start, taken));
            (left, start) = (left - taken, 0);
        }
    }

    fn slice(&self, start: usize, tokens: usize) -> &[u8] {
        &self.pool[self.offsets[start] as usize..self.offsets[start + tokens] as usize]
    }
}
