//! Shared prefixes that hit a cache as often as a scrape says, and a smaller cache less often.

use crate::domain::EngineLimits;
use crate::performance::PrefixCache;
use crate::workload::{Workload, WorkloadSpec};

/// The share of the prefixes that the scraped cache is taken to have held. The metrics cannot tell, so this is as near
/// to all as leaves them crowding the cache.
pub const HELD: f64 = 0.96;
const REQUESTS: usize = 20_000;

/// The most prefix groups with which `spec` still gets `hits` of its prompt tokens from a cache with these limits.
pub fn prefix_groups(spec: &WorkloadSpec, limits: EngineLimits, hits: f64, most: u32) -> u32 {
    let (mut enough, mut too_many) = (1, most + 1);
    while too_many - enough > 1 {
        let prefix_groups = enough.midpoint(too_many);
        let spec = WorkloadSpec {
            prefix_groups,
            ..spec.clone()
        };
        if hit_share(spec, limits).is_some_and(|share| share >= hits) {
            enough = prefix_groups;
        } else {
            too_many = prefix_groups;
        }
    }
    enough
}

fn hit_share(spec: WorkloadSpec, limits: EngineLimits) -> Option<f64> {
    let mut traffic = Workload::synthetic(spec, None).ok()?.long_run();
    traffic.shapes.truncate(REQUESTS);
    let mut cache = PrefixCache::primed(&traffic, limits);
    let (mut hits, mut prompts) = (0.0, 0.0);
    for shape in traffic.shapes {
        hits += f64::from(cache.serve(shape));
        prompts += f64::from(shape.input);
    }
    Some(hits / prompts)
}
