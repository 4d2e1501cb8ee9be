//! The changes of tensor and pipeline size that fit the GPUs.

use crate::domain::Candidate;
use crate::engine::Knob;
use crate::model::Room;
use crate::space::Auto;
use serde_json::Value;

/// How surely a candidate starts: 0 is by our figures, or for want of any, and 2 is never.
pub fn doubt(auto: &Auto, candidate: &Candidate) -> u8 {
    match auto.memory(candidate).map(|memory| memory.room) {
        _ if candidate.gpus() as usize > auto.gpus.max(1) => 2,
        None | Some(Room::Enough) => 0,
        Some(Room::Doubtful) => 1,
        Some(Room::Lacking(_)) => 2,
    }
}

pub fn with(candidate: &Candidate, changes: &[Change]) -> Candidate {
    let mut changed = candidate.clone();
    for (knob, value) in changes {
        changed.set(knob, Some(value.clone()).filter(|size| size != 1));
    }
    changed
}

/// The changes that give each layout, from the smallest up. A pipeline is slower for one request, so it is there only
/// where no tensor-parallel size will do.
pub(super) fn layout_changes(auto: &Auto, candidate: &Candidate) -> Vec<Vec<Change>> {
    let most = auto.gpus as u64 / candidate.ranks();
    if most == 0 || auto.fixes(Knob::TensorParallel) {
        return Vec::new();
    }
    let stages = auto
        .fixed
        .get(Knob::PipelineParallel.key())
        .and_then(|stages| stages.as_u64());
    let layout = |tensor: u64, pipeline: u64| {
        vec![
            (Knob::TensorParallel, tensor.into()),
            (Knob::PipelineParallel, pipeline.into()),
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

/// Other ways to divide the model over the GPUs that `candidate` has.
fn other_splits(auto: &Auto, candidate: &Candidate) -> Vec<Vec<Change>> {
    let (layout, gpus) = (candidate.layout(), u64::from(candidate.gpus()));
    let Some(model) = auto
        .model_of(candidate)
        .filter(|_| gpus > 1 && layout.data == 1.0 && layout.pipeline == 1.0)
    else {
        return Vec::new();
    };
    let (whole_experts, mut all) = ((Knob::ExpertParallel, true.into()), Vec::new());
    if model.has_experts() {
        all.push(vec![whole_experts.clone()]);
        // Attention on two GPUs is for models whose other weights leave too little of one.
        for tensor in [1, 2].into_iter().filter(|tensor| *tensor < gpus) {
            all.push(vec![
                (Knob::DataParallel, (gpus / tensor).into()),
                (Knob::TensorParallel, tensor.into()),
                whole_experts.clone(),
            ]);
        }
    }
    let shards = model.most_context_shards(layout.tensor) as u64;
    all.extend((shards > 1).then(|| vec![(Knob::DecodeContextParallel, shards.into())]));
    all.retain(|changes| changes.iter().all(|(knob, _)| !auto.fixes(knob)));
    all
}

/// The changes that leave only tensor and pipeline parallelism, and what the user has fixed.
pub(super) fn unsplit(auto: &Auto) -> Vec<Change> {
    let knobs = [
        Knob::DataParallel,
        Knob::DecodeContextParallel,
        Knob::ExpertParallel,
    ];
    knobs
        .into_iter()
        .filter(|knob| !auto.fixes(knob))
        .map(|knob| (knob, Value::Null))
        .collect()
}

/// On each number of GPUs, the splits that this knob makes. Data parallelism brings expert parallelism with it.
pub(super) fn splits_with(auto: &Auto, from: &Candidate, knob: Knob) -> Vec<Vec<Change>> {
    let (plain, mut all) = (unsplit(auto), Vec::new());
    let base = with(from, &plain);
    let layouts = Some(layout_changes(auto, &base)).filter(|all| !all.is_empty());
    for layout in layouts.unwrap_or(vec![Vec::new()]) {
        let own = other_splits(auto, &with(&base, &layout))
            .into_iter()
            .filter(|split| split[0].0 == knob);
        all.extend(own.map(|split| [&plain[..], &layout, &split].concat()));
    }
    all.retain(|changes| !with(from, changes).is_same(from));
    all
}

/// A flag and its new value. Null removes it.
pub type Change = (Knob, Value);
