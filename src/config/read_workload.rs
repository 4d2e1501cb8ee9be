//! The `workload` and `workloads` sections.

use std::path::Path;

use anyhow::Result;
use indexmap::IndexMap;

use super::file::{self, File, MOST_GROUPS, Workload};
use super::node::{Node, locate};
use super::read_lengths::shares;
use super::read_server::locate_model;
use super::read_slo::{slo, unmeasurable};
use super::sweep::NamedWorkload;
use super::values::{At, Switched};
use crate::domain::{Class, Slo};
use crate::workload::{Api, Arrivals, ClassSpec, Conversations, Images, Prefix, WorkloadSpec};

const MOST_WORKLOADS: usize = 32;
const MOST_CLASSES: usize = 32;
/// A rarer class would have no percentiles, even in a long forecast.
const LEAST_SHARE: f64 = 0.001;

pub fn workloads(file: &At<File>, dir: &Path) -> Result<Vec<NamedWorkload>> {
    let shared = slo(
        file.slo.as_deref().unwrap_or(&Node::default()),
        Slo::default(),
        None,
    )?;
    match (&file.workload, &file.workloads) {
        (Some(one), None) => Ok(vec![workload("default", one, &shared, dir)?]),
        (None, Some(many)) if (1..=MOST_WORKLOADS).contains(&many.len()) => {
            many.iter().map(|(name, it)| workload(name, it, &shared, dir)).collect()
        }
        (None, Some(many)) => Err(many.node.error(format!("expected from 1 to {MOST_WORKLOADS} workloads"))),
        (Some(_), Some(many)) => Err(many.node.error("this cannot be combined with `workload`; keep one")),
        (None, None) => Err(file.node.error(
            "`workload` is missing; add, for example, `workload: {input-len: 1024, output-len: 128}`",
        )),
    }
}

fn workload(name: &str, given: &At<Workload>, shared: &Slo, dir: &Path) -> Result<NamedWorkload> {
    given
        .node
        .refuse(&["share"], "only a class of a `mix` has a share")?;
    let mut budget = shared.clone();
    if let Some(own) = &given.slo {
        budget.limits.clear();
        budget = slo(own, budget, None)?;
    }
    let mut spec = spec(given, dir, &WorkloadSpec::default())?;
    if let Some(classes) = &given.mix {
        (spec.mix, budget) = mix(classes, dir, &spec, budget)?;
        spec.extra_body.clear();
    }
    match inconsistency(&given.node, &spec)
        .map(str::to_owned)
        .or(unmeasurable(&spec, &budget))
    {
        Some(problem) => Err(given.node.error(problem)),
        None => Ok(NamedWorkload {
            name: name.to_owned(),
            spec,
            slo: budget,
            has_own_slo: given.slo.is_some(),
            context: None,
            fingerprint: None,
            has_own_text: false,
            logged: Default::default(),
            fleet: None,
        }),
    }
}

/// The classes, and `budget` with their limits.
fn mix(
    entries: &At<IndexMap<String, At<Workload>>>,
    dir: &Path,
    above: &WorkloadSpec,
    mut budget: Slo,
) -> Result<(Vec<ClassSpec>, Slo)> {
    let node = &entries.node;
    if !(2..=MOST_CLASSES).contains(&entries.len()) {
        return Err(node.error(format!("expected from 2 to {MOST_CLASSES} classes by name")));
    }
    let given: Vec<&Node> = entries
        .values()
        .filter_map(|class| class.share.as_deref())
        .collect();
    let shares = match given.len() {
        0 => vec![1.0 / entries.len() as f64; entries.len()],
        count if count == entries.len() => shares(node, given.into_iter())?,
        _ => return Err(node.error("give every class a `share`, or none for equal shares")),
    };
    let mut classes = Vec::new();
    for (index, (name, given)) in entries.iter().enumerate() {
        let (spec, node) = (spec(given, dir, above)?, &given.node);
        let common = ["mix", "arrivals", "burstiness", "tokenizer", "prompts"];
        node.refuse(&common, "this holds for all classes; move it beside `mix`")?;
        if let Some(problem) = inconsistency(node, &spec) {
            return Err(node.error(problem));
        } else if shares[index] < LEAST_SHARE {
            return Err(node.error(format!(
                "its share must be at least {}%",
                100.0 * LEAST_SHARE
            )));
        }
        let class = Class {
            index: index as u8,
            name: name
                .as_str()
                .try_into()
                .map_err(|_| node.error("the name may have at most 32 bytes"))?,
        };
        budget.classes.push(class);
        if let Some(node) = &given.slo {
            budget = slo(node, budget, Some(class))?;
        }
        classes.push(ClassSpec {
            name: name.clone(),
            share: shares[index],
            spec,
        });
    }
    Ok((classes, budget))
}

fn conversations(given: &At<file::Conversations>, has_dataset: bool) -> Result<Conversations> {
    let turns = given
        .turns
        .as_deref()
        .cloned()
        .zip(given.turn_len.as_deref().cloned());
    if has_dataset {
        given.node.refuse(
            &["turns", "turn-len"],
            "the dataset gives the turns; remove this",
        )?;
    } else if turns.is_none() {
        return Err(given
            .node
            .error("give `turns` and `turn-len`, as in {turns: 2-12, turn-len: 50-400}"));
    }
    Ok(Conversations {
        turns,
        think_s: given.think_time.as_deref().copied(),
        max_pause_s: given.max_pause.as_deref().copied(),
    })
}

fn images(given: &At<file::Images>) -> Result<Images> {
    let missing = || {
        given
            .node
            .error("`size` is missing; add, for example, `size: 1024x768`")
    };
    Ok(Images {
        count: *given.count.as_deref().unwrap_or(&(1, 1)),
        sizes: given.size.as_deref().cloned().ok_or_else(missing)?,
    })
}

/// A class takes `api`, `ignore-eos` and the body's fields from `above`, unless it has its own.
fn spec(given: &At<Workload>, dir: &Path, above: &WorkloadSpec) -> Result<WorkloadSpec> {
    let arrivals = match given.arrivals {
        None | Some(file::Arrivals::Poisson) => {
            Arrivals::Gamma(*given.burstiness.as_deref().unwrap_or(&1.0))
        }
        Some(file::Arrivals::Constant) => Arrivals::Constant,
        Some(file::Arrivals::Trace) => Arrivals::Trace,
    };
    if !matches!(arrivals, Arrivals::Gamma(_)) {
        given.node.refuse(
            &["burstiness"],
            "this shapes random arrivals, so it cannot be combined with constant or trace",
        )?;
    }
    let mut extra_body = above.extra_body.clone();
    extra_body.extend(given.extra_body.as_deref().cloned().unwrap_or_default());
    extra_body.extend(
        given
            .temperature
            .as_ref()
            .map(|it| ("temperature".to_owned(), it.0.into())),
    );
    let has_dataset = given.dataset.is_some();
    let turns = given.conversations.as_ref().and_then(|it| it.0.as_ref());
    Ok(WorkloadSpec {
        input: given.input_len.as_deref().cloned(),
        output: given.output_len.as_deref().cloned(),
        prefix: Prefix::Percent(*given.cache_hit_pct.as_deref().unwrap_or(&0.0)),
        prefix_groups: given.prefix_groups.map_or(1, |it| it.0),
        dataset: given.dataset.as_ref().map(|path| locate(path, dir)),
        columns: given.columns.clone().unwrap_or_default(),
        api: given.api.or(above.api),
        arrivals,
        ignore_eos: given.ignore_eos.unwrap_or(above.ignore_eos),
        extra_body,
        tokenizer: given.tokenizer.as_ref().map(|name| locate_model(name, dir)),
        prompts: given.prompts,
        conversations: turns.map(|it| conversations(it, has_dataset)).transpose()?,
        ignores_sessions: has_dataset && matches!(given.conversations, Some(Switched(None))),
        images: given.images.as_ref().map(images).transpose()?,
        adapters: given.adapters.as_deref().cloned().unwrap_or_default(),
        documents: given.documents.map(|it| it.0),
        ..WorkloadSpec::default()
    })
}

fn inconsistency(node: &Node, spec: &WorkloadSpec) -> Option<&'static str> {
    let of_a_class = [
        "input-len",
        "output-len",
        "cache-hit-pct",
        "prefix-groups",
        "dataset",
        "columns",
        "conversations",
        "images",
        "adapters",
        "documents",
    ];
    let (has_dataset, has_prefix) = (spec.dataset.is_some(), spec.prefix != Prefix::Percent(0.0));
    let has_parts = spec.api == Some(Api::Rerank) || spec.documents > Some(1);
    let is_class = spec.mix.is_empty();
    let problems = [
        (
            !is_class && node.any_of(&of_a_class).is_some(),
            "with `mix`, lengths, datasets and all else about a request belong to its classes",
        ),
        (
            has_dataset && spec.input.is_some(),
            "`dataset` gives the input lengths; remove `input-len`",
        ),
        (
            is_class && !has_dataset && spec.input.is_none(),
            "`input-len` is missing; give it, or a `dataset`",
        ),
        (
            is_class && !has_dataset && spec.output.is_none() && spec.generates(),
            "`output-len` is missing",
        ),
        (
            !has_dataset && spec.arrivals == Arrivals::Trace,
            "`arrivals: trace` needs a `dataset` with times, and no `mix`",
        ),
        (
            spec.prefix_groups > 1 && !has_prefix && !has_dataset,
            "`prefix-groups` needs a `cache-hit-pct` above 0",
        ),
        (
            spec.prefix_groups as usize * spec.adapters.len() > MOST_GROUPS as usize,
            "each adapter caches every prefix, and that makes more than 10,000; lower `prefix-groups`",
        ),
        (
            !spec.generates() && (spec.output.is_some() || spec.conversations.is_some()),
            "embeddings and scores have no output and no turns; remove `output-len` and `conversations`",
        ),
        (
            spec.generates() && spec.documents.is_some(),
            "`documents` needs `api: embeddings` or `api: rerank`",
        ),
        (
            has_parts && (has_dataset || has_prefix),
            "documents are generated; give their length as `input-len`, without `dataset` and `cache-hit-pct`",
        ),
        (
            spec.images.is_some() && spec.api.is_some_and(|api| api != Api::Chat),
            "`images` needs `api: chat`",
        ),
        (
            !spec.adapters.is_empty() && spec.extra_body.contains_key("model"),
            "`adapters` sets the `model` of each request; remove it from `extra-body`",
        ),
    ];
    problems
        .into_iter()
        .find_map(|(applies, problem)| applies.then_some(problem))
}
