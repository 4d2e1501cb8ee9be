//! The ways to lay the model over the GPUs, and the one that a run begins with.

use super::moves::{all_layouts, lossy_sets};
use super::mutation::Mutator;
use super::parallelism::{doubt, layout_changes, with};
use crate::domain::{BaselineDiff, Candidate, Variant};
use crate::engine::Knob;
use crate::space::Auto;

/// `candidate` on each layout that the GPUs allow, whether it fits or not.
pub fn layouts(auto: &Auto, candidate: &Candidate) -> Vec<Candidate> {
    layout_changes(auto, candidate)
        .iter()
        .map(|layout| with(candidate, layout))
        .collect()
}

/// The baseline on every layout, with every split of it, and with each allowed change of the answers.
pub fn all_setups(auto: &Auto, baseline: &Candidate) -> Vec<Candidate> {
    let mutator = Mutator {
        auto,
        baseline,
        defaults: Variant::default(),
        stated: Default::default(),
    };
    let mut all = vec![baseline.clone()];
    if !auto.has_command {
        let name = format!(
            "{}-{}",
            Knob::TensorParallel.label(),
            baseline.layout().tensor
        );
        all[0].id = baseline.with_server_in(&name);
    }
    for lossy in [Vec::new()].into_iter().chain(lossy_sets(auto, baseline)) {
        let narrowed = with(baseline, &lossy);
        for layout in [Vec::new()].into_iter().chain(all_layouts(auto, &narrowed)) {
            let child = mutator.child(baseline, &[layout, lossy.clone()].concat(), "");
            if !all.iter().any(|other| other.is_same(&child)) {
                all.push(child);
            }
        }
    }
    all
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
    if !baseline.diff.other_server {
        baseline.diff = BaselineDiff::default();
    }
    if doubt(auto, &baseline) < 2 && baseline.invalid.is_none() {
        return vec![baseline];
    }
    let mutator = Mutator {
        auto,
        baseline: &baseline,
        defaults: Variant::default(),
        stated: Default::default(),
    };
    let mut others = Vec::new();
    for lossy in [Vec::new()].into_iter().chain(lossy_sets(auto, &baseline)) {
        for layout in layout_changes(auto, &with(&baseline, &lossy)) {
            others.push(mutator.child(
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
