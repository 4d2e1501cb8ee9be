//! vLLM's pool of KV blocks, with its prefix cache.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

enum Free {
    /// Blocks that no later request could hit.
    Anonymous(usize),
    /// Stale if the block has been taken or released again since `release`.
    Cached { hash: u64, release: u64 },
}

struct Cached {
    users: u32,
    release: u64,
}

pub struct BlockPool {
    total: usize,
    free: usize,
    /// The front is handed out first.
    queue: VecDeque<Free>,
    cached: FxHashMap<u64, Cached>,
    releases: u64,
}

impl BlockPool {
    pub fn new(total: usize) -> BlockPool {
        BlockPool {
            total,
            free: total,
            queue: [Free::Anonymous(total)].into(),
            cached: FxHashMap::default(),
            releases: 0,
        }
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn free(&self) -> usize {
        self.free
    }

    /// The unbroken leading run of cached blocks, and how many of those count as free now.
    pub fn lookup(&self, hashes: &[u64]) -> (usize, usize) {
        let found = hashes.iter().map_while(|hash| self.cached.get(hash));
        found.fold((0, 0), |(hits, idle), block| {
            (hits + 1, idle + usize::from(block.users == 0))
        })
    }

    pub fn share(&mut self, hashes: &[u64]) {
        for hash in hashes {
            if let Some(block) = self.cached.get_mut(hash) {
                self.free -= usize::from(block.users == 0);
                block.users += 1;
            }
        }
    }

    /// The caller has checked that `count` blocks are free.
    pub fn allocate(&mut self, mut count: usize) {
        self.free -= count;
        while count > 0 {
            match self.queue.pop_front() {
                Some(Free::Anonymous(run)) if run > count => {
                    return self.queue.push_front(Free::Anonymous(run - count));
                }
                Some(Free::Anonymous(run)) => count -= run,
                Some(Free::Cached { hash, release }) => {
                    if self
                        .cached
                        .get(&hash)
                        .is_some_and(|block| block.users == 0 && block.release == release)
                    {
                        self.cached.remove(&hash);
                        count -= 1;
                    }
                }
                None => unreachable!("the queue holds every free block"),
            }
        }
    }

    /// Makes an allocated block hittable. If an equal block exists, the two become one.
    pub fn publish(&mut self, hash: u64) {
        if let Entry::Vacant(place) = self.cached.entry(hash) {
            place.insert(Cached {
                users: 1,
                release: 0,
            });
        } else {
            self.share(&[hash]);
            self.release(&[], 1);
        }
    }

    /// Frees a request's blocks, tail first.
    pub fn release(&mut self, hashes: &[u64], anonymous: usize) {
        self.free += anonymous;
        self.queue.push_back(Free::Anonymous(anonymous));
        for hash in hashes.iter().rev() {
            let Some(block) = self.cached.get_mut(hash) else {
                continue;
            };
            block.users -= 1;
            if block.users == 0 {
                self.releases += 1;
                block.release = self.releases;
                self.free += 1;
                self.queue.push_back(Free::Cached {
                    hash: *hash,
                    release: self.releases,
                });
            }
        }
    }
}
