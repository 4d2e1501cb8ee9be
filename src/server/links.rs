//! Chooses GPUs that are joined alike, so that no candidate gains or loses by where it runs.

use super::gpus::{Gpu, Link};

/// Between every two GPUs of a pool, which are named by their place in it.
pub struct Links(Vec<Vec<Link>>);

impl Links {
    pub fn between(gpus: &[Gpu]) -> Links {
        Links(
            gpus.iter()
                .map(|gpu| gpus.iter().map(|other| gpu.link(other)).collect())
                .collect(),
        )
    }

    /// `first`, and then each time the GPU that is best joined to all so far. With the group's slowest link.
    fn grow(&self, first: usize, free: &[usize], count: usize) -> Option<(Link, Vec<usize>)> {
        let (mut slowest, mut group) = (Link::Direct, vec![first]);
        while group.len() < count {
            let others = free.iter().rev().filter(|other| !group.contains(other));
            let joined =
                others.map(|other| (group.iter().map(|own| self.0[*own][*other]).min(), *other));
            let (link, next) = joined.max_by_key(|(link, _)| *link)?;
            slowest = slowest.min(link?);
            group.push(next);
        }
        group.sort();
        Some((slowest, group))
    }

    /// The slowest link within the best group of this size that the machine has.
    pub fn best(&self, count: usize) -> Option<Link> {
        let all: Vec<usize> = (0..self.0.len()).collect();
        let is_uniform = all
            .iter()
            .all(|a| all.iter().all(|b| a == b || self.0[*a][*b] == self.0[0][1]));
        let firsts = all.iter().take(if is_uniform { 1 } else { all.len() });
        firsts
            .filter_map(|first| Some(self.grow(*first, &all, count)?.0))
            .max()
    }

    /// A group of `free` GPUs that is as well joined as the machine's best.
    pub fn choose(&self, free: &[usize], count: usize) -> Option<Vec<usize>> {
        if count <= 1 || free.len() < count {
            return free.get(..count).map(<[usize]>::to_vec);
        }
        let best = self.best(count)?;
        let mut groups = free
            .iter()
            .filter_map(|first| self.grow(*first, free, count));
        groups
            .find(|(link, _)| *link >= best)
            .map(|(_, group)| group)
    }

    /// As many such groups as can be in use at once.
    pub fn groups(&self, count: usize) -> Vec<Vec<usize>> {
        let (mut free, mut groups): (Vec<usize>, _) = ((0..self.0.len()).collect(), Vec::new());
        while let Some(group) = self.choose(&free, count.max(1)) {
            free.retain(|gpu| !group.contains(gpu));
            groups.push(group);
        }
        groups
    }
}
