//! The `workload`, `workloads` and `slo` sections.

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value};

use super::keys::{self, Section};
use super::node::{Kind, Node, canonical_key};
use super::read_server::{locate, locate_model};
use super::sweep::NamedWorkload;
use super::units;
use crate::domain::{Limit, Metric, Slo, Statistic, text};
use crate::workload::{Api, Arrivals, Columns, Length, Prefix, WorkloadSpec};

const MOST_WORKLOADS: usize = 32;
const LONGEST: u32 = 16 << 20;

pub fn workloads(top: &Section, root: &Node, dir: &Path) -> Result<Vec<NamedWorkload>> {
    let shared = top
        .read("slo", |node| slo(node, Slo::default()))?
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
        let own = section.read("slo", |node| {
            slo(
                node,
                Slo {
                    limits: Vec::new(),
                    ..shared
                },
            )
        })?;
        let workload = NamedWorkload {
            name: name.clone(),
            spec: spec(&section, node, dir)?,
            slo: own.unwrap_or(shared.clone()),
            context: None,
            fingerprint: None,
        };
        let between_tokens = workload
            .slo
            .limits
            .iter()
            .find(|limit| matches!(limit.metric, Metric::Tpot | Metric::Itl));
        match between_tokens {
            Some(limit) if workload.spec.output == Some(Length::Between(1, 1)) => {
                Err(node.error(format!(
                    "with one output token there is no {} to judge; raise output-len or \
                 drop that limit",
                    limit.key()
                )))
            }
            _ => Ok(workload),
        }
    };
    named.iter().map(read).collect()
}

fn spec(section: &Section, node: &Node, dir: &Path) -> Result<WorkloadSpec> {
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
    let mut extra_body = section.read("extra-body", extra_body)?.unwrap_or_default();
    let temperature = section.read("temperature", |node| {
        node.read("a number from 0 up", |text| {
            units::number(text).filter(|t| *t >= 0.0)
        })
    })?;
    extra_body
        .extend(temperature.map(|temperature| ("temperature".to_owned(), temperature.into())));

    let spec = WorkloadSpec {
        input: section.read("input-len", |node| length(node, true))?,
        output: section.read("output-len", |node| length(node, false))?,
        prefix: Prefix::Percent(section.read("cache-hit-pct", percent)?.unwrap_or(0.0)),
        prefix_groups: section
            .read("prefix-groups", |node| node.count(1..=10_000))?
            .unwrap_or(1),
        dataset: section.read("dataset", |node| Ok(locate(&node.text()?, dir)))?,
        columns: Columns {
            input: columns.read("input", Node::text)?,
            output: columns.read("output", Node::text)?,
            time: columns.read("time", Node::text)?,
        },
        api: section.read("api", |node| {
            node.choice(&[("completions", Api::Completions), ("chat", Api::Chat)])
        })?,
        arrivals: burstiness.map_or(arrivals, Arrivals::Gamma),
        ignore_eos: section.read("ignore-eos", Node::switch)?.unwrap_or(true),
        extra_body,
        tokenizer: section.read("tokenizer", |node| Ok(locate_model(&node.text()?, dir)))?,
    };
    let problem = match (&spec.dataset, spec.input, spec.output) {
        (Some(_), Some(_), _) => "`dataset` gives the input lengths; remove `input-len`",
        (None, None, _) => "`input-len` is missing; give it, or a `dataset`",
        (None, _, None) => "`output-len` is missing",
        (None, ..) if arrivals == Arrivals::Trace => {
            "`arrivals: trace` needs a `dataset` with times"
        }
        _ if spec.prefix_groups > 1 && spec.prefix == Prefix::Percent(0.0) => {
            "`prefix-groups` needs a `cache-hit-pct` above 0"
        }
        _ => return Ok(spec),
    };
    Err(node.error(problem))
}

fn length(node: &Node, may_be_max: bool) -> Result<Length> {
    let ends: Vec<Node> = match &node.kind {
        Kind::List(items) => items.clone(),
        Kind::Map(entries) if entries.len() == 2 => ["min", "max"]
            .iter()
            .filter_map(|end| entries.iter().find(|(key, _)| canonical_key(key) == *end))
            .map(|(_, node)| node.clone())
            .collect(),
        Kind::Scalar(Value::String(text))
            if may_be_max && text.trim().eq_ignore_ascii_case("max") =>
        {
            return Ok(Length::Max);
        }
        Kind::Scalar(Value::String(text)) => {
            match ["..=", "..", "-", "\u{2013}", " to "]
                .iter()
                .find_map(|mark| text.split_once(mark))
            {
                Some((low, high)) => [low, high]
                    .map(|end| node.with(Kind::Scalar(end.into())))
                    .to_vec(),
                None => vec![node.clone()],
            }
        }
        _ => vec![node.clone()],
    };
    let wanted = format!(
        "a number of tokens from 1 up, or a range such as 100-2000{}",
        if may_be_max { ", or `max`" } else { "" }
    );
    match ends
        .iter()
        .map(|end| end.count(1..=LONGEST).ok())
        .collect::<Option<Vec<_>>>()
        .as_deref()
    {
        Some(&[only]) if !matches!(node.kind, Kind::Map(_)) => Ok(Length::Between(only, only)),
        Some(&[low, high]) if low <= high => Ok(Length::Between(low, high)),
        _ => Err(node.expected(&wanted)),
    }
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

fn slo(node: &Node, mut slo: Slo) -> Result<Slo> {
    let mut seen = Vec::new();
    for (typed, node) in node.entries()? {
        let key = canonical_key(typed);
        if key == "error-rate" {
            slo.error_rate = if node.is_null() {
                Slo::default().error_rate
            } else {
                node.share(0.0005..=0.2)?.min(1.0)
            };
            continue;
        }
        let parts = key.trim_end_matches("-ms").split_once('-');
        let Some((statistic, metric)) = parts
            .and_then(|(statistic, metric)| Statistic::parse(statistic).zip(Metric::parse(metric)))
        else {
            let usual = [
                "p99-e2el",
                "p95-ttft",
                "p99-ttft",
                "p99-tpot",
                "p99-itl",
                "median-ttft",
                "mean-tpot",
                "error-rate",
            ];
            let nearest = text::nearest(&key, usual)
                .map(|key| format!("did you mean `{key}`? "))
                .unwrap_or_default();
            return Err(node.error(format!(
                "unknown key; {nearest}A limit is (pNN, median or mean)-(ttft, tpot, itl or e2el)"
            )));
        };
        let mut limit = Limit {
            statistic,
            metric,
            max_ms: 0.0,
        };
        if seen.contains(&limit.key()) {
            return Err(node.error("this limit is given twice; keep one"));
        }
        seen.push(limit.key());
        slo.limits.retain(|other| other.key() != limit.key());
        if !node.is_null() {
            let seconds = node.read("a time such as 500ms or 1.5s", |text| {
                units::seconds(text, 1e-3).filter(|seconds| *seconds > 0.0)
            })?;
            limit.max_ms = text::significant(seconds * 1e3, 9);
            slo.set(limit);
        }
    }
    Ok(slo)
}

/// Applies `--slo KEY=VALUE` options to a budget. The value `null` removes a limit.
pub fn override_slo(budget: &Slo, assignments: &[String]) -> Result<Slo> {
    assignments
        .iter()
        .try_fold(budget.clone(), |budget, assignment| {
            let (key, value) = assignment.split_once(['=', ':']).ok_or_else(|| {
                anyhow::anyhow!("--slo takes KEY=VALUE, such as --slo p99-e2el=300ms")
            })?;
            slo(
                &Node::parse(&format!("{}: {value}", Value::from(key)), "--slo")?,
                budget,
            )
        })
}
