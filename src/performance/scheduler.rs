//! vLLM's data-parallel ranks, each with its own queue and cache. The simulator runs on them, and the quick engine is tested
//! against them.

use super::rank::{Counters, Rank, Sequence};
use crate::domain::{Batch, EngineLimits};

/// vLLM's balancer counts a waiting request as this many running ones.
const WAITING_WEIGHT: usize = 4;

pub struct Scheduler<T> {
    ranks: Vec<Rank<T>>,
    /// Where the search for the idlest begins, so that ties go round.
    turn: usize,
}

impl<T> Scheduler<T> {
    pub fn new(limits: EngineLimits, chunked_prefill: bool) -> Scheduler<T> {
        let count = limits.ranks.max(1);
        let each = EngineLimits {
            max_seqs: limits.max_seqs.div_ceil(count),
            max_tokens: limits.max_tokens.div_ceil(count),
            kv_tokens: limits.kv_tokens.map(|all| all / u64::from(count)),
            offloaded_tokens: limits.offloaded_tokens / u64::from(count),
            ..limits
        };
        Scheduler {
            ranks: (0..count)
                .map(|_| Rank::new(each, chunked_prefill))
                .collect(),
            turn: 0,
        }
    }

    /// Those of all ranks together. The KV cache stays as it is.
    pub fn set_limits(&mut self, max_seqs: u32, max_tokens: u32, long_prefill: Option<u32>) {
        let count = self.ranks.len() as u32;
        for rank in &mut self.ranks {
            rank.set_limits(
                max_seqs.div_ceil(count),
                max_tokens.div_ceil(count),
                long_prefill,
            );
        }
    }

    /// To the idlest rank, wherever its prefix is cached. See `Rank::add`.
    pub fn add(&mut self, tag: T, lengths: (u32, u32), hashes: Vec<u64>, priority: i64) {
        let count = self.ranks.len();
        let load = |place: &usize| {
            WAITING_WEIGHT * self.ranks[*place].waiting() + self.ranks[*place].running()
        };
        let idlest = (0..count)
            .map(|place| (self.turn + place) % count)
            .min_by_key(load)
            .unwrap_or(0);
        self.turn = idlest + 1;
        self.ranks[idlest].add(tag, lengths, hashes, priority);
    }

    pub fn running(&self) -> usize {
        self.ranks.iter().map(Rank::running).sum()
    }

    pub fn waiting(&self) -> usize {
        self.ranks.iter().map(Rank::waiting).sum()
    }

    pub fn is_idle(&self) -> bool {
        self.ranks.iter().all(Rank::is_idle)
    }

    /// Of the fullest.
    pub fn kv_usage(&self) -> f64 {
        self.ranks.iter().map(Rank::kv_usage).fold(0.0, f64::max)
    }

    /// Fails while any block is held.
    pub fn reset_prefix_cache(&mut self) -> bool {
        self.ranks.iter_mut().all(Rank::reset_prefix_cache)
    }

    pub fn abort(&mut self, abandoned: impl Fn(&T) -> bool) {
        self.ranks
            .iter_mut()
            .for_each(|rank| rank.abort(&abandoned));
    }

    pub fn counters(&self) -> Counters {
        let sum = |of: fn(&Counters) -> u64| self.ranks.iter().map(|rank| of(&rank.counters)).sum();
        Counters {
            prompt_tokens: sum(|it| it.prompt_tokens),
            generated_tokens: sum(|it| it.generated_tokens),
            cache_queries: sum(|it| it.cache_queries),
            cache_hits: sum(|it| it.cache_hits),
            preemptions: sum(|it| it.preemptions),
            steps: self.ranks[0].counters.steps,
            step_tokens: sum(|it| it.step_tokens),
        }
    }

    pub fn reset_counters(&mut self) {
        self.ranks
            .iter_mut()
            .for_each(|rank| rank.counters = Counters::default());
    }

    /// One step of all ranks.
    pub fn schedule(&mut self) -> Batch {
        let (mut all, mut most_prefilled) = (Batch::default(), 1);
        for own in self.ranks.iter_mut().map(Rank::schedule) {
            all.prefill_tokens += own.prefill_tokens;
            all.decodes += own.decodes;
            all.context_tokens += own.context_tokens;
            all.attention_pairs += own.attention_pairs;
            all.loaded_tokens += own.loaded_tokens;
            most_prefilled = most_prefilled.max(own.prefill_tokens);
        }
        Batch {
            prefills: (all.prefill_tokens + most_prefilled / 2) / most_prefilled,
            ..all
        }
    }

    /// See `Rank::complete`.
    pub fn complete(
        &mut self,
        mut accept: impl FnMut() -> u32,
        mut emit: impl FnMut(&mut Sequence<T>, u32),
    ) {
        self.ranks
            .iter_mut()
            .for_each(|rank| rank.complete(&mut accept, &mut emit));
    }
}
