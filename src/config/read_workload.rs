//! The `workload` and `workloads` sections.

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value};

use super::keys::{self, Section};
use super::node::Node;
use super::node::locate;
use super::read_lengths::{LONGEST, length, shares};
use super::read_requests;
use super::read_server::locate_model;
use super::read_slo::{slo, unmeasurable};
use super::sweep::NamedWorkload;
use super::units;
use crate::domain::{Class, Slo, text};
use crate::workload::{Api, Arrivals, ClassSpec, Columns, Length, Prefix, Prompts, WorkloadSpec};

const MOST_WORKLOADS: usize = 32;
const MOST_CLASSES: usize = 32;
pub const MOST_GROUPS: u32 = 10_000;
const MOST_DOCUMENTS: u32 = 4096;
/// A rarer class would have no percentiles, even in a long forecast.
const LEAST_SHARE: f64 = 0.001;

pub fn workloads(top: &Section, root: &Node, dir: &Path) -> Result<Vec<NamedWorkload>> {
    let shared = top
        .read("slo", |node| slo(node, Slo::default(), None))?
        .unwrap_or_default();
    let named = match (top.get("workload"), top.get("workloads")) {
        (Some(one), None) => vec![("default".to_owned(), one.clone())],
        (None, Some(many)) if (1..=MOST_WORKLOADS).contains(&many.entries()?.len()) => {
            many.entries()?.to_vec()
        }
        (None, Some(many)) => {
            return Err(many.error(format!("expected from 1 to {MOST_WORKLOADS} workloads")));
        }
        (Some(_), Some(many)) => {
            return Err(many.error("this cannot be combined with `workload`; keep one"));
        }
        (None, None) => {
            return Err(root.error(
                "`workload` is missing; add, for example, `workload: {input-len: \
                     1024, output-len: 128}`",
            ));
        }
    };
    let read = |(name, node): &(String, Node)| {
        let section = Section::new(Some(node), keys::WORKLOAD)?;
        if let Some(node) = section.get("share") {
            return Err(node.error("only a class of a `mix` has a share"));
        }
        let unlimited = Slo {
            error_rate: shared.error_rate,
            ..Slo::default()
        };
        let mut slo = section
            .read("slo", |node| slo(node, unlimited, None))?
            .unwrap_or(shared.clone());
        let mut spec = spec(&section, dir, &WorkloadSpec::default())?;
        if let Some(classes) = section.get("mix") {
            (spec.mix, slo) = mix(classes, dir, &spec, slo)?;
            spec.extra_body.clear();
        }
        match inconsistency(&section, &spec)
            .map(str::to_owned)
            .or(unmeasurable(&spec, &slo))
        {
            Some(problem) => Err(node.error(problem)),
            None => Ok(NamedWorkload {
                name: name.clone(),
                spec,
                slo,
                has_own_slo: section.get("slo").is_some(),
                context: None,
                fingerprint: None,
                has_own_text: false,
            }),
        }
    };
    named.iter().map(read).collect()
}

/// The classes, and `budget` with their limits.
fn mix(
    node: &Node,
    dir: &Path,
    above: &WorkloadSpec,
    mut budget: Slo,
) -> Result<(Vec<ClassSpec>, Slo)> {
    let entries = node.entries()?;
    if !(2..=MOST_CLASSES).contains(&entries.len()) {
        return Err(node.error(format!("expected from 2 to {MOST_CLASSES} classes by name")));
    }
    let sections = entries
        .iter()
        .map(|(_, node)| Section::new(Some(node), keys::WORKLOAD))
        .collect::<Result<Vec<_>>>()?;
    let given: Vec<&Node> = sections
        .iter()
        .filter_map(|section| section.get("share"))
        .collect();
    let shares = match given.len() {
        0 => vec![1.0 / entries.len() as f64; entries.len()],
        count if count == entries.len() => shares(node, given.into_iter())?,
        _ => return Err(node.error("give every class a `share`, or none for equal shares")),
    };
    let mut classes = Vec::new();
    for (index, ((name, node), section)) in entries.iter().zip(&sections).enumerate() {
        let spec = spec(section, dir, above)?;
        if let Some(node) =
            section.any_of(&["mix", "arrivals", "burstiness", "tokenizer", "prompts"])
        {
            return Err(node.error("this holds for all classes; move it beside `mix`"));
        } else if let Some(problem) = inconsistency(section, &spec) {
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
        if let Some(node) = section.get("slo") {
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

/// A class takes `api`, `ignore-eos` and the body's fields from `above`, unless it has its own.
fn spec(section: &Section, dir: &Path, above: &WorkloadSpec) -> Result<WorkloadSpec> {
    let columns = Section::new(section.get("columns"), keys::COLUMNS)?;
    let arrivals = [
        ("poisson", Arrivals::Gamma(1.0)),
        ("gamma", Arrivals::Gamma(1.0)),
        ("constant", Arrivals::Constant),
        ("trace", Arrivals::Trace),
    ];
    let arrivals = section
        .read("arrivals", |node| node.choice(&arrivals))?
        .unwrap_or(Arrivals::Gamma(1.0));
    let burstiness = section.read("burstiness", |node| match arrivals {
        Arrivals::Gamma(_) => node.read("a number from 0.01 to 1000", |text| {
            units::number(text).filter(|shape| (0.01..=1000.0).contains(shape))
        }),
        _ => Err(node
            .error("this shapes random arrivals, so it cannot be combined with constant or trace")),
    })?;
    let own_fields = section.read("extra-body", extra_body)?.unwrap_or_default();
    let mut extra_body = above.extra_body.clone();
    extra_body.extend(own_fields);
    let temperature = section.read("temperature", |node| {
        node.read("a number from 0 up", |text| {
            units::number(text).filter(|t| *t >= 0.0)
        })
    })?;
    extra_body
        .extend(temperature.map(|temperature| ("temperature".to_owned(), temperature.into())));

    let has_dataset = section.get("dataset").is_some();
    Ok(WorkloadSpec {
        input: section.read("input-len", |node| {
            node.choice(&[("max", ())])
                .map(|()| Length::Max)
                .or_else(|_| length(node, LONGEST, "tokens (or `max`)"))
        })?,
        output: section.read("output-len", |node| length(node, LONGEST, "tokens"))?,
        prefix: Prefix::Percent(section.read("cache-hit-pct", percent)?.unwrap_or(0.0)),
        prefix_groups: section
            .read("prefix-groups", |node| node.count(1..=MOST_GROUPS))?
            .unwrap_or(1),
        dataset: section.read("dataset", |node| Ok(locate(&node.text()?, dir)))?,
        columns: Columns {
            input: columns.read("input", Node::text)?,
            output: columns.read("output", Node::text)?,
            time: columns.read("time", Node::text)?,
            session: columns.read("session", Node::text)?,
            cached: columns.read("cached", Node::text)?,
        },
        api: section
            .read("api", |node| node.choice(&Api::NAMES))?
            .or(above.api),
        arrivals: burstiness.map_or(arrivals, Arrivals::Gamma),
        ignore_eos: section
            .read("ignore-eos", Node::switch)?
            .unwrap_or(above.ignore_eos),
        extra_body,
        tokenizer: section.read("tokenizer", |node| Ok(locate_model(&node.text()?, dir)))?,
        prompts: section.read("prompts", |node| node.choice(&Prompts::NAMES))?,
        conversations: section
            .read("conversations", |node| {
                read_requests::conversations(node, has_dataset)
            })?
            .flatten(),
        ignores_sessions: has_dataset
            && section
                .get("conversations")
                .is_some_and(|node| matches!(node.switch(), Ok(false))),
        images: section.read("images", read_requests::images)?,
        adapters: section
            .read("adapters", read_requests::adapters)?
            .unwrap_or_default(),
        documents: section.read("documents", |node| node.count(1..=MOST_DOCUMENTS))?,
        ..WorkloadSpec::default()
    })
}

fn inconsistency(section: &Section, spec: &WorkloadSpec) -> Option<&'static str> {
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
            !is_class && section.any_of(&of_a_class).is_some(),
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

pub fn percent(node: &Node) -> Result<f64> {
    let text = node.text()?;
    let percent = node.read("a percentage from 0 to 100", |text| {
        units::number(text.trim_end_matches('%')).filter(|p| (0.0..=100.0).contains(p))
    })?;
    if percent > 0.0 && percent < 1.0 && !text.contains('%') {
        return Err(node.error(format!(
            "this is a percentage; write {}% if that is meant, or {percent}%",
            text::figure(100.0 * percent)
        )));
    }
    Ok(percent)
}

fn extra_body(node: &Node) -> Result<Map<String, Value>> {
    let value = node.text().map_or_else(
        |_| Some(node.json()),
        |text| serde_json::from_str(&text).ok(),
    );
    let Some(Value::Object(fields)) = value else {
        return Err(node.expected("a map, or a JSON object in quotes"));
    };
    match [
        "prompt",
        "messages",
        "stream",
        "max_tokens",
        "max_completion_tokens",
    ]
    .iter()
    .find(|field| fields.contains_key(**field))
    {
        Some(field) => Err(node.error(format!(
            "servetune sets `{field}` itself; use input-len and output-len"
        ))),
        None => Ok(fields),
    }
}
