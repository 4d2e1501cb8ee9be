//! The ways to lay the model over the GPUs, and the one that a run begins with.

use super::moves::{Change, lossy_sets};
use super::offspring::Lineage;
use crate::domain::{Candidate, Departure, Variant};
use crate::model::Room;
use crate::space::Auto;
use crate::vllm::flags;

/// How surely a candidate starts: 0 is by our figures, or for want of any, and 2 is never.
fn doubt(auto: &Auto, candidate: &Candidate) -> u8 {
    match auto.memory(candidate).map(|memory| memory.room) {
        _ if candidate.gpus() as usize > auto.gpus.max(1) => 2,
        None | Some(Room::Enough) => 0,
        Some(Room::Doubtful) => 1,
        Some(Room::Lacking(_)) => 2,
    }
}

fn with(candidate: &Candidate, changes: &[Change]) -> Candidate {
    let mut changed = candidate.clone();
    for (flag, value) in changes {
        if value == 1 {
            changed.flags.shift_remove(*flag);
        } else {
            changed.flags.insert((*flag).to_owned(), value.clone());
        }
    }
    changed
}

/// The changes that give each layout, from the smallest up. A pipeline is slower for one request, so it is there only
/// where no tensor-parallel size will do.
pub(super) fn layout_changes(auto: &Auto, candidate: &Candidate) -> Vec<Vec<Change>> {
    let most = auto.gpus as u64 / candidate.ranks();
    if most == 0 || auto.fixes(flags::TENSOR_PARALLEL) {
        return Vec::new();
    }
    let stages = auto
        .fixed
        .get(flags::PIPELINE_PARALLEL)
        .and_then(|stages| stages.as_u64());
    let layout = |tensor: u64, pipeline: u64| {
        vec![
            (flags::TENSOR_PARALLEL, tensor.into()),
            (flags::PIPELINE_PARALLEL, pipeline.into()),
        ]
    };
    let sizes = (0..=most.ilog2()).map(|power| 1 << power);
    let sizes: Vec<u64> = sizes
        .filter(|size| {
            auto.model
                .as_ref()
                .is_none_or(|model| model.splits_into(*size))
        })
        .collect();
    let fitting = sizes
        .iter()
        .filter(|size| **size * stages.unwrap_or(1) <= most);
    let mut layouts: Vec<Vec<Change>> = fitting
        .map(|size| layout(*size, stages.unwrap_or(1)))
        .collect();
    if stages.is_none()
        && layouts
            .iter()
            .all(|layout| doubt(auto, &with(candidate, layout)) > 0)
    {
        layouts.extend(
            sizes
                .iter()
                .rev()
                .filter(|size| most / **size > 1)
                .map(|size| layout(*size, most / size))
                .max_by_key(|layout| (with(candidate, layout).gpus(), layout[0].1.as_u64())),
        );
    }
    layouts
}

/// `candidate` on each layout that the GPUs allow, whether it fits or not.
pub fn layouts(auto: &Auto, candidate: &Candidate) -> Vec<Candidate> {
    layout_changes(auto, candidate)
        .iter()
        .map(|layout| with(candidate, layout))
        .collect()
}

/// The baseline, on the smallest layout that fits unless it is the user's command. Where it cannot start, the nearest
/// candidate that can comes after it.
pub fn first_candidates(auto: &Auto, mut baseline: Candidate) -> Vec<Candidate> {
    if !auto.has_command {
        let mut all = layouts(auto, &baseline);
        // Where none fits, the largest comes closest.
        if all.iter().all(|candidate| doubt(auto, candidate) == 2) {
            all.reverse();
        }
        baseline = all
            .into_iter()
            .min_by_key(|candidate| doubt(auto, candidate))
            .unwrap_or(baseline);
    }
    baseline.departure = Departure::default();
    if doubt(auto, &baseline) < 2 && baseline.invalid.is_none() {
        return vec![baseline];
    }
    let lineage = Lineage {
        auto,
        baseline: &baseline,
        defaults: Variant::default(),
        stated: Default::default(),
    };
    let mut others = Vec::new();
    for lossy in [Vec::new()].into_iter().chain(lossy_sets(auto, &baseline)) {
        for layout in layout_changes(auto, &with(&baseline, &lossy)) {
            others.push(lineage.child(
                &baseline,
                &[layout, lossy.clone()].concat(),
                "the baseline does not fit",
            ));
        }
    }
    others.retain(|other| other.invalid.is_none());
    let nearest = others
        .into_iter()
        .min_by_key(|other| (other.is_lossy(), doubt(auto, other)));
    [baseline].into_iter().chain(nearest).collect()
}
