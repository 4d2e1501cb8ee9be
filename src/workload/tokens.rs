//! Runs of tokens, rendered once so that a prompt is made by copying slices.

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::vocabulary::{Vocabulary, Word};
use crate::domain::mix;

const POOL_TOKENS: usize = 1 << 15;

/// A place in the pool where a run may begin or end.
#[derive(Clone, Copy, Default)]
struct Cut {
    tokens: u32,
    bytes: u32,
}

pub struct Tokens {
    /// Text or ids, as they stand in a body.
    pool: Vec<u8>,
    /// For each number of the pool's tokens, the last cut that has no more before it.
    cuts: Vec<Cut>,
    /// Each is one token, and no two are the same.
    singles: Vec<String>,
    /// Tokens that spell out a key, so that prompts with different keys differ within their first block.
    pub stamp: u32,
}

impl Tokens {
    pub fn new(vocabulary: &Vocabulary) -> Tokens {
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let mut singles = vocabulary.singles();
        singles.shuffle(&mut rng);
        singles.truncate(POOL_TOKENS);
        let mut tokens = Tokens {
            pool: Vec::new(),
            cuts: vec![Cut::default()],
            stamp: (1u64 << 36).ilog(singles.len().max(2) as u64) + 1,
            singles,
        };
        while tokens.cuts.len() <= POOL_TOKENS {
            if let Vocabulary::Prose { paragraphs, .. } = vocabulary {
                let mut order: Vec<&Vec<Word>> = paragraphs.iter().collect();
                order.shuffle(&mut rng);
                order
                    .into_iter()
                    .flatten()
                    .for_each(|word| tokens.add(word));
            } else {
                let text = tokens.singles[rng.random_range(0..tokens.singles.len())].clone();
                tokens.add(&Word { text, tokens: 1 });
            }
        }
        let last = tokens.cuts[tokens.cuts.len() - 1];
        tokens.cuts.truncate(last.tokens as usize + 1);
        tokens
    }

    fn add(&mut self, word: &Word) {
        let before = self.cuts[self.cuts.len() - 1];
        self.pool.extend(word.text.bytes());
        self.cuts
            .resize(self.cuts.len() + word.tokens as usize, before);
        // Punctuation can merge with what a chat template puts after the prompt.
        if word.tokens > 0
            && word
                .text
                .ends_with(|last: char| last.is_ascii_alphanumeric())
        {
            let tokens = self.cuts.len() - 1;
            self.cuts[tokens] = Cut {
                tokens: tokens as u32,
                bytes: self.pool.len() as u32,
            };
        }
    }

    /// A little more than so many tokens take.
    pub fn bytes_of(&self, count: u32) -> usize {
        count as usize * (self.pool.len() / self.cuts.len() + 1)
    }

    /// Exactly `count` tokens of the endless sequence that belongs to `key`. Where that would end inside a word, single
    /// tokens stand in for the word.
    pub fn put(&self, body: &mut Vec<u8>, key: u64, count: u32) {
        self.put_singles(body, key, count.min(self.stamp));
        let pool_tokens = self.cuts.len() - 1;
        let mut left = count.saturating_sub(self.stamp);
        let mut start = self.cuts[mix(key, 0) as usize % pool_tokens];
        loop {
            let wanted = start.tokens as usize + left as usize;
            let end = self.cuts[wanted.min(pool_tokens)];
            body.extend(&self.pool[start.bytes as usize..end.bytes as usize]);
            left -= end.tokens - start.tokens;
            if wanted <= pool_tokens {
                return self.put_singles(body, mix(key, 1), left);
            }
            start = Cut::default();
        }
    }

    fn put_singles(&self, body: &mut Vec<u8>, mut digits: u64, count: u32) {
        let base = self.singles.len() as u64;
        for _ in 0..count {
            body.extend(self.singles[(digits % base) as usize].bytes());
            digits /= base;
        }
    }
}
