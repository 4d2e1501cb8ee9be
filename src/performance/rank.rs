//! One data-parallel rank of an engine's scheduler, step by step and block by block.

use std::collections::VecDeque;

use super::blocks::BlockPool;
use super::offloaded::Offloaded;
use crate::domain::{Batch, EngineLimits, Scheduling};

pub struct Sequence<T> {
    /// The caller's own data.
    pub tag: T,
    pub prompt: u32,
    pub emitted: u32,
    max_output: u32,
    /// Chained hashes of the leading full blocks of the prompt and the answer.
    hashes: Vec<u64>,
    priority: i64,
    computed: u32,
    blocks: usize,
    published: usize,
    granted: u32,
    looked_up: bool,
}

impl<T> Sequence<T> {
    fn known(&self) -> u32 {
        self.prompt + self.emitted
    }

    fn is_decoding(&self) -> bool {
        self.emitted > 0 && self.known() - self.computed == 1
    }

    fn answer_left(&self) -> u32 {
        (self.max_output - self.emitted).min(Scheduling::MOST_RESERVED)
    }

    pub fn is_finished(&self) -> bool {
        self.emitted >= self.max_output
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    pub cache_queries: u64,
    pub cache_hits: u64,
    pub preemptions: u64,
    pub steps: u64,
    pub step_tokens: u64,
}

pub struct Rank<T> {
    limits: EngineLimits,
    chunked_prefill: bool,
    pool: BlockPool,
    offloaded: Offloaded,
    running: Vec<Sequence<T>>,
    waiting: VecDeque<Sequence<T>>,
    pub counters: Counters,
}

impl<T> Rank<T> {
    pub fn new(limits: EngineLimits, chunked_prefill: bool) -> Rank<T> {
        // vLLM keeps one block back.
        let blocks =
            (limits.kv_tokens.unwrap_or(1 << 40) / u64::from(limits.block_size)).saturating_sub(1);
        let pool = BlockPool::new(blocks as usize);
        Rank {
            limits,
            chunked_prefill,
            pool,
            offloaded: Offloaded::new(limits.offloaded_tokens / u64::from(limits.block_size)),
            running: Vec::new(),
            waiting: VecDeque::new(),
            counters: Counters::default(),
        }
    }

    /// The KV cache stays as it is.
    pub fn set_limits(&mut self, max_seqs: u32, max_tokens: u32, long_prefill: Option<u32>) {
        self.limits.long_prefill = long_prefill;
        (self.limits.max_seqs, self.limits.max_tokens) = (max_seqs, max_tokens);
    }

    /// The request must fit the KV cache on its own. A lower `priority` goes first, if the server heeds it.
    pub fn add(
        &mut self,
        tag: T,
        (prompt, max_output): (u32, u32),
        hashes: Vec<u64>,
        priority: i64,
    ) {
        let priority = if self.limits.by_priority { priority } else { 0 };
        let place = self
            .waiting
            .iter()
            .rposition(|other| other.priority <= priority)
            .map_or(0, |last| last + 1);
        let (emitted, computed, blocks, published, granted, looked_up) = (0, 0, 0, 0, 0, false);
        self.waiting.insert(
            place,
            Sequence {
                tag,
                priority,
                prompt,
                emitted,
                max_output,
                hashes,
                computed,
                blocks,
                published,
                granted,
                looked_up,
            },
        );
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn kv_usage(&self) -> f64 {
        1.0 - self.pool.free() as f64 / self.pool.total() as f64
    }

    /// Fails while any block is held.
    pub fn reset_prefix_cache(&mut self) -> bool {
        if self.running.is_empty() {
            self.pool = BlockPool::new(self.pool.total());
            self.offloaded.clear();
        }
        self.running.is_empty()
    }

    pub fn abort(&mut self, abandoned: impl Fn(&T) -> bool) {
        self.waiting.retain(|sequence| !abandoned(&sequence.tag));
        for mut sequence in self
            .running
            .extract_if(.., |sequence| abandoned(&sequence.tag))
        {
            release(&mut self.pool, &mut sequence);
        }
    }

    pub fn schedule(&mut self) -> Batch {
        let (mut batch, budget) = (Batch::default(), self.limits.max_tokens);
        let preemptions = self.counters.preemptions;
        let prefills_alone = self.limits.scheduling.prefills_alone;
        let left = self.advance(
            |it| !prefills_alone || !it.is_decoding(),
            budget,
            &mut batch,
        );
        if self.counters.preemptions == preemptions {
            self.admit_within(left, &mut batch);
        }
        if prefills_alone && batch.prefill_tokens + batch.decodes == 0 {
            self.advance(Sequence::is_decoding, u32::MAX, &mut batch);
        }
        self.counters.steps += 1;
        self.counters.step_tokens += u64::from(batch.prefill_tokens + batch.decodes);
        batch
    }

    /// The most tokens that one prompt gets in this step.
    fn largest_chunk(&self) -> u32 {
        let is_alone = self.running.len() + self.waiting.len() == 1;
        let threshold = self.limits.long_prefill.filter(|it| *it > 0 && !is_alone);
        threshold.unwrap_or(u32::MAX)
    }

    /// Gives tokens to the running sequences that `wanted` picks. Returns what is left of the budget.
    fn advance(
        &mut self,
        wanted: impl Fn(&Sequence<T>) -> bool,
        mut budget: u32,
        batch: &mut Batch,
    ) -> u32 {
        let (chunk, mut index) = (self.largest_chunk(), 0);
        while index < self.running.len() && budget > 0 {
            let sequence = &self.running[index];
            if !wanted(sequence) {
                index += 1;
                continue;
            }
            let grant = (sequence.known() - sequence.computed)
                .min(budget)
                .min(chunk);
            let needed = self.blocks_for(sequence.computed + grant);
            if needed.saturating_sub(sequence.blocks) > self.pool.free() {
                self.preempt_newest();
                continue;
            }
            let is_decode = grant == 1 && sequence.emitted > 0;
            let drafts = if is_decode { self.limits.drafts } else { 0 };
            budget = budget.saturating_sub(self.grant(index, grant, batch) + drafts);
            index += 1;
        }
        budget
    }

    fn admit_within(&mut self, mut budget: u32, batch: &mut Batch) {
        let chunk = self.largest_chunk();
        while budget > 0 && self.running.len() < self.limits.max_seqs as usize {
            let Some(left) = self.admit(budget, batch) else {
                break;
            };
            budget -= self.grant(self.running.len() - 1, left.min(budget).min(chunk), batch);
        }
    }

    /// The blocks that must stay free for answers if `new` is admitted.
    fn reserved_blocks(&self, new: &Sequence<T>) -> usize {
        let share = self.limits.scheduling.reserved_share;
        let Some(share) = share.filter(|_| !self.running.is_empty()) else {
            return 0;
        };
        let left: u64 = self
            .running
            .iter()
            .map(|it| u64::from(it.answer_left()))
            .sum();
        self.blocks_for(new.answer_left() + (share * left as f32) as u32)
    }

    /// Executes the scheduled step. `accept` gives a decoding sequence's tokens for the step, which is 1 without
    /// speculation, and `emit` sees each sequence that has new tokens.
    pub fn complete(
        &mut self,
        mut accept: impl FnMut() -> u32,
        mut emit: impl FnMut(&mut Sequence<T>, u32),
    ) {
        let (pool, counters) = (&mut self.pool, &mut self.counters);
        self.running.retain_mut(|sequence| {
            sequence.computed += std::mem::take(&mut sequence.granted);
            if sequence.computed < sequence.known() {
                return true;
            }
            let tokens = if sequence.emitted == 0 {
                1
            } else {
                accept().min(sequence.max_output - sequence.emitted)
            };
            counters.prompt_tokens += if sequence.emitted == 0 {
                u64::from(sequence.prompt)
            } else {
                0
            };
            counters.generated_tokens += u64::from(tokens);
            sequence.emitted += tokens;
            sequence.computed += tokens - 1;
            emit(sequence, tokens);
            if sequence.is_finished() {
                self.offloaded.keep(&sequence.hashes[..sequence.published]);
                release(pool, sequence);
            }
            !sequence.is_finished()
        });
    }

    fn blocks_for(&self, tokens: u32) -> usize {
        tokens.div_ceil(self.limits.block_size) as usize
    }

    fn preempt_newest(&mut self) {
        if let Some(mut victim) = self.running.pop() {
            release(&mut self.pool, &mut victim);
            // A scheduler that reserves room has erred if it runs out, and sends the victim to the back.
            match self.limits.scheduling.reserved_share {
                Some(_) => self.waiting.push_back(victim),
                None => self.waiting.push_front(victim),
            }
            self.counters.preemptions += 1;
        }
    }

    /// Moves the front of the queue to the running list if all its known tokens fit. Returns the tokens left to compute.
    fn admit(&mut self, budget: u32, batch: &mut Batch) -> Option<u32> {
        let front = self.waiting.front()?;
        let hittable = front
            .hashes
            .len()
            .min(((front.known() - 1) / self.limits.block_size) as usize);
        let (hits, idle) = self.pool.lookup(&front.hashes[..hittable]);
        let loaded = self.offloaded.lookup(&front.hashes[hits..hittable]);
        let hit_tokens = (hits + loaded) as u32 * self.limits.block_size;
        let left = front.known() - hit_tokens;
        if self.blocks_for(front.known()) - hits + idle + self.reserved_blocks(front)
            > self.pool.free()
            || (!self.chunked_prefill && left > budget)
        {
            return None;
        }
        let mut sequence = self.waiting.pop_front()?;
        self.pool.share(&sequence.hashes[..hits]);
        batch.loaded_tokens += loaded as u32 * self.limits.block_size;
        if !std::mem::replace(&mut sequence.looked_up, true) {
            self.counters.cache_queries += u64::from(sequence.prompt);
            self.counters.cache_hits += u64::from(hit_tokens);
        }
        (sequence.computed, sequence.blocks, sequence.published) = (hit_tokens, hits, hits);
        self.running.push(sequence);
        Some(left)
    }

    fn grant(&mut self, index: usize, tokens: u32, batch: &mut Batch) -> u32 {
        let block_size = self.limits.block_size;
        let sequence = &mut self.running[index];
        let reached = sequence.computed + tokens;
        sequence.granted = tokens;
        if reached > sequence.blocks as u32 * block_size {
            let needed = reached.div_ceil(block_size) as usize;
            self.pool.allocate(needed - sequence.blocks);
            sequence.blocks = needed;
        }
        // Blocks become hittable when they are scheduled, before they are computed.
        while sequence.published < sequence.hashes.len()
            && (sequence.published as u32 + 1) * block_size <= reached
        {
            self.pool.publish(sequence.hashes[sequence.published]);
            sequence.published += 1;
        }
        if tokens == 1 && sequence.emitted > 0 {
            batch.decodes += 1;
            batch.context_tokens += u64::from(reached);
        } else {
            batch.prefill_tokens += tokens;
            batch.attention_pairs += u64::from(tokens) * u64::from(sequence.computed + tokens / 2);
        }
        tokens
    }
}

fn release<T>(pool: &mut BlockPool, sequence: &mut Sequence<T>) {
    pool.release(
        &sequence.hashes[..sequence.published],
        sequence.blocks - sequence.published,
    );
    (
        sequence.computed,
        sequence.blocks,
        sequence.published,
        sequence.granted,
    ) = (0, 0, 0, 0);
}
