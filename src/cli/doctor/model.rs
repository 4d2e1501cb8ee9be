//! Whether each model can be had, and whether it fits the disk, the GPUs and the context asked for.

use indexmap::{IndexMap, IndexSet};

use super::check::{Check, Status, valid};
use super::machine::free_bytes;
use crate::config::{Sweep, Target, container};
use crate::domain::{Candidate, text};
use crate::engine::Knob;
use crate::engine::Knob::{DownloadDir, MaxLen};
use crate::server::{Download, model_files};

async fn check_model(
    sweep: &Sweep,
    candidates: &[&Candidate],
    gpu_bytes: Option<u64>,
) -> Vec<Check> {
    let files = model_files(sweep, candidates[0], true);
    let config = match files.config().await {
        Ok(config) => config,
        Err(error) => {
            // A container or a node may have the model where we cannot see it.
            let is_elsewhere = sweep.is_on_cluster()
                || files.is_in_object_storage()
                || matches!(&sweep.target, Target::Command { words, .. } if container::engine(words).is_some());
            let status = if is_elsewhere {
                Status::Warning
            } else {
                Status::Problem
            };
            return vec![Check::new(
                "model",
                status,
                format!("{error:#}; check the model's name, HF_TOKEN and the network"),
            )];
        }
    };
    let counted = config
        .architecture
        .as_ref()
        .ok()
        .map(|model| model.stored_bytes() as u64);
    let weights = counted.or(config.checkpoint_bytes);
    let size = weights.map_or("an unknown size".to_owned(), |bytes| {
        format!("about {}", text::bytes(bytes))
    });
    let mut checks = vec![Check::new(
        "model",
        Status::Ok,
        format!("{} can be read; its weights are of {size}", files.model),
    )];

    if let Some((cache, weights)) = files.repository().zip(weights)
        && sweep.kubernetes.is_none()
        && !candidates
            .iter()
            .all(|candidate| candidate.features().has_dummy_weights)
    {
        let (left, free) = (
            weights.saturating_sub(Download::of(sweep, candidates[0]).bytes()),
            free_bytes(&cache).unwrap_or(u64::MAX),
        );
        let found = format!(
            "about {} to fetch into {}, which has {} free",
            text::bytes(left),
            cache.display(),
            text::bytes(free)
        );
        checks.push(if left > free {
            Check::new(
                "download",
                Status::Problem,
                format!("{found}; free some, or set HF_HOME or {DownloadDir}"),
            )
        } else {
            Check::new("download", Status::Ok, found)
        });
    }

    let mut problems = IndexSet::new();
    for candidate in candidates {
        // A model that can be sized has been, with the sweep.
        if let Some((weights, each)) = weights.zip(gpu_bytes)
            && counted.is_none()
            && candidate.features().loads_weights_as_stored
            && weights > each.saturating_mul(candidate.gpus().into())
        {
            problems.insert(format!(
                "weights of {size} do not fit {} of {}; the model needs more GPUs or quantisation",
                text::count(candidate.gpus() as usize, "GPU"),
                text::bytes(each)
            ));
        }
        if let Some((asked, allowed)) = candidate.number(Knob::MaxLen).zip(config.longest_context)
            && asked > allowed.into()
            && !candidate.features().may_stretch_context
        {
            problems.insert(format!(
                "{MaxLen} {asked} is more than the model's {allowed}; lower it"
            ));
        }
    }
    checks.extend(
        problems
            .into_iter()
            .map(|problem| Check::new("model", Status::Problem, problem)),
    );
    checks
}

pub async fn checks(sweep: &Sweep, gpu_bytes: Option<u64>) -> Vec<Check> {
    let mut by_model = IndexMap::<&str, Vec<&Candidate>>::new();
    for candidate in valid(sweep) {
        by_model
            .entry(&candidate.model)
            .or_default()
            .push(candidate);
    }
    let each = by_model
        .values()
        .map(|candidates| check_model(sweep, candidates, gpu_bytes));
    futures_util::future::join_all(each)
        .await
        .into_iter()
        .flatten()
        .collect()
}
