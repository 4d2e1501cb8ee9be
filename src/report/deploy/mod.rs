//! `deploy/`: the winner for Kubernetes and for Compose, and a rule that scales it.

mod operation;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use minijinja::Environment;
use serde_json::{Value, json};

pub use operation::Operation;

use super::best::{deployed_flags, is_deployable};
use super::row::Row;
use super::summary::Summary;
use crate::config::{Sweep, references};
use crate::domain::text;
use crate::vllm::image::{Image, LOAD_GAUGES, PORT};
use crate::vllm::{command_line, flags, routes};

/// The names' ending makes every value in them JSON, which YAML reads unchanged.
const TEMPLATES: [(&str, &str); 3] = [
    ("kubernetes.yaml", include_str!("kubernetes.yaml")),
    ("compose.yaml", include_str!("compose.yaml")),
    ("autoscaler.yaml", include_str!("autoscaler.yaml")),
];
/// Chosen: a new node has no compile cache and cold disks, so it may take this many measured starts, and a download.
const START_ALLOWANCE: (f64, f64) = (3.0, 300.0);
const PROBE_PERIOD_S: f64 = 10.0;

/// A name that Kubernetes and Compose both allow.
fn resource_name(model: &str) -> String {
    let last = model
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default()
        .to_lowercase();
    let words = last
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let name: String = ["vllm"]
        .into_iter()
        .chain(words)
        .collect::<Vec<_>>()
        .join("-")
        .chars()
        .take(45)
        .collect();
    name.trim_end_matches('-').to_owned()
}

/// The variables whose values were never stored: those that `texts` refer to, and those that the server was handed.
fn secret_names(sweep: &Sweep, texts: &[&String]) -> BTreeSet<String> {
    let handed = sweep
        .secrets
        .names()
        .filter(|name| !name.starts_with("SERVETUNE_"));
    let is_variable = |name: &String| {
        sweep.secrets.names().any(|it| it == name) || sweep.secrets.get(name).is_some()
    };
    let used = texts
        .iter()
        .flat_map(|text| references::needed(text))
        .filter(is_variable);
    handed.cloned().chain(used).collect()
}

/// The arguments and the variables, as Kubernetes and as Compose must be given them.
fn spelled(args: &[String], row: &Row, secrets: &BTreeSet<String>) -> [Value; 2] {
    let for_kubernetes = |text: &str| {
        let plain = |text: &str| {
            if text.contains("$(") || text.contains("$$") || text.ends_with('$') {
                text.replace('$', "$$")
            } else {
                text.to_owned()
            }
        };
        references::rewrite(text, plain, |name, default| {
            if secrets.contains(name) {
                Some(format!("$({name})"))
            } else {
                default.map(plain)
            }
        })
    };
    let for_compose = |text: &str| {
        references::rewrite(
            text,
            |text| text.replace('$', "$$"),
            |name, default| match default {
                Some(default) => Some(format!("${{{name}:-{default}}}")),
                None => secrets.contains(name).then(|| format!("${{{name}}}")),
            },
        )
    };
    [&for_kubernetes as &dyn Fn(&str) -> String, &for_compose].map(|spell| {
        let variables = row
            .candidate
            .env
            .iter()
            .filter(|(name, _)| !secrets.contains(name.as_str()));
        json!({
            "args": args.iter().map(|word| spell(word)).collect::<Vec<_>>(),
            "env": variables.map(|(name, value)| (name, spell(value))).collect::<Vec<_>>(),
        })
    })
}

fn context(summary: &Summary, row: &Row) -> Value {
    let (sweep, model, flags) = (
        summary.run.sweep(),
        &row.candidate.model,
        deployed_flags(row),
    );
    let args = [vec![model.clone()], command_line::words(&flags)].concat();
    let secrets = secret_names(
        sweep,
        &args
            .iter()
            .chain(row.candidate.env.values())
            .collect::<Vec<_>>(),
    );
    let [kubernetes, compose] = spelled(&args, row, &secrets);
    let info = row.state.info().cloned().unwrap_or_default();
    let image = Image::of(info.version.as_deref(), info.device.as_deref());
    let start_s = row
        .state
        .ready
        .iter()
        .map(|(_, seconds)| *seconds)
        .fold(0.0, f64::max);
    let probes = ((START_ALLOWANCE.0 * start_s + START_ALLOWANCE.1) / PROBE_PERIOD_S).ceil();
    let served = flags
        .get(flags::SERVED_NAME)
        .map_or(model.clone(), |names| {
            flags::word(names.get(0).unwrap_or(names))
        });
    let gauges = LOAD_GAUGES.map(|gauge| {
        format!(
            "sum(avg_over_time({gauge}{{model_name={}}}[1m]))",
            Value::from(served.as_str())
        )
    });
    let replicas = summary.fleet().and_then(|fleet| fleet.replicas);
    json!({
        "heading": text::excerpt(&format!("{}. {}", row.candidate.id, summary.source()), 300),
        "name": resource_name(model),
        "image": image.name,
        "is_exact_image": image.is_exact,
        "gpu_resource": image.resource,
        "gpus": row.candidate.gpus(),
        "shared_memory_gib": 2 * row.candidate.gpus(),
        "folder": Path::new(model).is_absolute().then_some(model),
        "compose_folder": model.replace('$', "$$"),
        "kubernetes": kubernetes,
        "compose": compose,
        "secrets": secrets,
        "needs_hub_token": !secrets.contains("HF_TOKEN") && !Path::new(model).is_absolute(),
        "port": PORT,
        "health": routes::HEALTH,
        "start": text::duration(start_s),
        "start_s": start_s.ceil() as u64,
        "probe_period_s": PROBE_PERIOD_S as u64,
        "probes": probes as u64,
        "allowance_s": (probes * PROBE_PERIOD_S) as u64,
        "is_sized": replicas.is_some(),
        "replicas": replicas.unwrap_or(1),
        "most_replicas": (2 * replicas.unwrap_or(0)).max(16),
        "query": gauges.join(" + "),
        "operation": Operation::of(summary),
    })
}

/// File names with their content, or without any for a file that must not exist.
pub fn files(summary: &Summary) -> Result<Vec<(String, Option<String>)>> {
    let winner = summary
        .overall()
        .map(|(row, _)| row)
        .filter(|row| is_deployable(summary.run.sweep(), row));
    let context = winner.map(|row| context(summary, row));
    let file = |(name, template): (&str, &str)| {
        // An unconfirmed rate is not one to scale on.
        let context = context
            .as_ref()
            .filter(|context| name != "autoscaler.yaml" || !context["operation"].is_null());
        let text = context.map(|context| {
            Environment::new().render_named_str(name, template, minijinja::value::Serde(context))
        });
        Ok((
            format!("deploy/{name}"),
            text.transpose()
                .with_context(|| format!("cannot make {name}"))?
                .map(|text| text + "\n"),
        ))
    };
    TEMPLATES.into_iter().map(file).collect()
}
