//! Which requests find their prefix in the cache.

use std::collections::VecDeque;

use crate::domain::{EngineLimits, Record, Shape, Traffic, uniform};

/// vLLM hands out the blocks that were freed longest ago, so a prefix lasts until a cache's worth of other tokens has
/// been written since its last use. That hardly depends on the load.
#[derive(Clone)]
pub struct PrefixCache {
    limits: EngineLimits,
    /// Oldest first: a prefix's group, and tokens. Tokens that no later request can use have no group.
    written: VecDeque<(Option<usize>, u64)>,
    dropped: usize,
    held: u64,
    /// By group, the parts of its prefix, the last and oldest first: the place of each among all that was ever written.
    /// A short prompt renews only the beginning of a prefix.
    places: Vec<VecDeque<usize>>,
}

/// For each group, its longest prompt and prefix.
fn primers(shapes: impl Iterator<Item = Shape>) -> Vec<Shape> {
    let mut primers: Vec<Shape> = Vec::new();
    for shape in shapes {
        let group = shape.group as usize;
        primers.resize(primers.len().max(group + 1), Shape::default());
        let primer = &mut primers[group];
        (primer.input, primer.shared) = (
            primer.input.max(shape.input),
            primer.shared.max(shape.shared),
        );
    }
    primers
}

impl PrefixCache {
    /// As a trial finds it, with each of the traffic's groups primed in turn.
    pub fn primed(traffic: &Traffic, limits: EngineLimits) -> PrefixCache {
        PrefixCache::with(primers(traffic.shapes.iter().copied()), limits)
    }

    /// The same for a trial that had other groups than the long run has. One that it did not ask for is like the one before.
    pub fn primed_for(records: &[Record], limits: EngineLimits) -> PrefixCache {
        let mut all = primers(records.iter().map(|record| Shape {
            input: record.input_tokens,
            shared: record.shared_tokens,
            group: record.prefix_group,
            ..Shape::default()
        }));
        for group in 1..all.len() {
            if all[group].input == 0 {
                all[group] = all[group - 1];
            }
        }
        PrefixCache::with(all, limits)
    }

    fn with(primers: Vec<Shape>, limits: EngineLimits) -> PrefixCache {
        let mut cache = PrefixCache {
            limits,
            written: VecDeque::new(),
            dropped: 0,
            held: 0,
            places: Vec::new(),
        };
        for (primer, group) in primers.into_iter().zip(0..) {
            cache.serve(Shape { group, ..primer });
        }
        cache
    }

    pub(super) fn kv_tokens(&self) -> f64 {
        self.limits
            .cached_tokens()
            .map_or(f64::INFINITY, |tokens| tokens as f64)
    }

    /// The prompt tokens that the request need not compute.
    pub fn serve(&mut self, shape: Shape) -> u32 {
        let block = self.limits.block_size.max(1);
        let shared = shape.shared.min(shape.input.saturating_sub(1)) / block * block;
        let group = shape.group as usize;
        self.places
            .resize(self.places.len().max(group + 1), VecDeque::new());
        let mut found = 0;
        while let Some(place) = self.places[group]
            .back()
            .filter(|_| found < u64::from(shared))
        {
            let part = &mut self.written[place - self.dropped].1;
            let taken = (*part).min(u64::from(shared) - found);
            (*part, found) = (*part - taken, found + taken);
            if *part == 0 {
                self.places[group].pop_back();
            }
        }
        self.held -= found;
        self.places[group].push_back(self.dropped + self.written.len());
        let own = shape
            .input
            .saturating_sub(shared.max(shape.history))
            .saturating_add(shape.output)
            .next_multiple_of(block);
        self.written
            .extend([(Some(group), shared.into()), (None, own.into())]);
        self.held += u64::from(shared) + u64::from(own);
        while self.written.len() > 2
            && self
                .limits
                .cached_tokens()
                .is_some_and(|room| self.held > room)
        {
            let (group, tokens) = self.written.pop_front().unwrap_or_default();
            (self.held, self.dropped) = (self.held - tokens, self.dropped + 1);
            if let Some(group) = group {
                self.places[group].pop_front_if(|place| *place < self.dropped);
            }
        }
        found as u32
    }
}

/// The share of its cache hits that traffic keeps when each request goes to any of `limits.ranks`, each with its own cache.
pub fn kept_over_ranks(traffic: &Traffic, limits: EngineLimits) -> f64 {
    const SAMPLE: usize = 4000;
    let hits = |ranks: usize| {
        let own = EngineLimits {
            kv_tokens: limits.cached_tokens().map(|all| all / ranks as u64),
            offloaded_tokens: 0,
            ..limits
        };
        let (mut caches, mut found) = (vec![PrefixCache::primed(traffic, own); ranks], 1.0);
        // By rank, the conversation that it saw last, and its length then.
        let mut seen = vec![(0, 0); ranks];
        for (index, shape) in traffic.shapes.iter().take(SAMPLE).enumerate() {
            let rank = (uniform(6, index) * ranks as f64) as usize;
            let (conversation, length) = std::mem::replace(
                &mut seen[rank],
                (shape.conversation, shape.input + shape.output),
            );
            let history = if conversation == shape.conversation {
                shape.history.min(length)
            } else {
                0
            };
            found += f64::from(caches[rank].serve(Shape { history, ..*shape }).max(history));
        }
        found
    };
    match limits.ranks {
        0 | 1 => 1.0,
        ranks => (hits(ranks.min(64) as usize) / hits(1)).min(1.0),
    }
}
