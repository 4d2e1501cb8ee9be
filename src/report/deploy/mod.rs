//! `deploy/`: the winner for Kubernetes and for Compose, and a rule that scales it.

use std::path::Path;

use anyhow::{Context, Result};
use minijinja::Environment;
use serde_json::{Value, json};

use crate::conclude::Operation;

use super::best::{Handover, deployed_flags, is_deployable};
use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::config::references::Part;
use crate::config::{Sweep, Target, container_image, yaml_text};
use crate::domain::{ServerInfo, text};
use crate::engine::Image;
use crate::engine::Knob;
use crate::engine::Role;
use crate::report::subject::Report;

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

/// The arguments and the variables, with each variable in them as `reference` writes it. Both tools read `$$` as `$`.
fn spelled(handover: &Handover, reference: fn(&str) -> String) -> Value {
    let spell = |parts: &Vec<Part>| -> String {
        let each = parts.iter().map(|part| match part {
            Part::Text(text) => text.replace('$', "$$"),
            Part::Variable(name) => reference(name),
        });
        each.collect()
    };
    let secrets = handover.variables();
    let variables = handover
        .env
        .iter()
        .filter(|(name, _)| !secrets.contains(name));
    json!({
        "args": handover.args.iter().map(spell).collect::<Vec<_>>(),
        "env": variables.map(|(name, value)| (name, spell(value))).collect::<Vec<_>>(),
    })
}

/// The image that was measured, or else today's if that is the user's own build, or else vLLM's of the measured release.
fn image(sweep: &Sweep, info: &ServerInfo) -> Image {
    let measured = match &sweep.target {
        Target::Command { words, .. } => container_image(words),
        _ => None,
    };
    let released = sweep
        .engine()
        .image(info.version.as_deref(), info.device.as_deref());
    match measured.or(sweep
        .baseline_image
        .as_deref()
        .filter(|image| !sweep.engine().is_official(image)))
    {
        Some(name) => Image {
            name: name.to_owned(),
            is_exact: true,
            ..released
        },
        None => released,
    }
}

/// With the reason for that number.
fn replicas(report: &Report) -> (u64, &'static str) {
    let as_today = |(ranking, row): (&Ranking, &Row)| {
        let today = f64::from(report.run.sweep().baseline_replicas?);
        let ratio = ranking
            .baseline()
            .and_then(Row::rate)
            .zip(row.rate())
            .map_or(1.0, |(was, now)| was / now);
        Some((today * ratio - 1e-9).ceil().max(1.0) as u64)
    };
    match (
        report.fleet().and_then(|fleet| fleet.replicas),
        report.deployed().into_iter().filter_map(as_today).max(),
    ) {
        (Some(sized), _) => (sized, "for capacity.target-rate"),
        (_, Some(count)) => (count, "as much capacity as baseline-replicas"),
        _ => (1, "give capacity.target-rate to have this sized"),
    }
}

/// A container listens on every address of its own, so today's address decides where its port is published.
fn access(sweep: &Sweep) -> Value {
    let flags = sweep.access.flags.iter();
    let files = flags
        .filter(|(flag, _)| sweep.engine().role(flag) == Role::TlsFile)
        .map(|(flag, path)| (flag, text::word(path)));
    // Compose would look for a relative path in deploy/.
    let files = files.map(|(flag, path)| {
        (
            flag,
            if path.starts_with('$') {
                path.into()
            } else {
                sweep.dir.join(path)
            },
        )
    });
    let mut access = json!(sweep.engine().exposure(&sweep.access.flags));
    access["tls_files"] = files
        .map(|(flag, path)| json!({"key": flag, "path": tls_path(flag), "source": path}))
        .collect();
    access
}

fn tls_path(flag: &str) -> String {
    format!("/etc/vllm-tls/{flag}")
}

fn context(report: &Report, row: &Row) -> Value {
    let (sweep, model, flags) = (
        report.run.sweep(),
        &row.candidate.model,
        deployed_flags(row),
    );
    let mut tls = sweep.access.flags.clone();
    tls.retain(|flag, _| sweep.engine().role(flag) != Role::Address);
    for (flag, value) in tls
        .iter_mut()
        .filter(|(flag, _)| sweep.engine().role(flag) == Role::TlsFile)
    {
        *value = tls_path(flag).into();
    }
    let handover = Handover::of(sweep, row, &tls);
    let secrets = handover.variables();
    let kubernetes = spelled(&handover, |name| format!("$({name})"));
    let compose = spelled(&handover, |name| format!("${{{name}:?}}"));
    let image = image(sweep, &row.state.info().cloned().unwrap_or_default());
    let start_s = row
        .state
        .ready
        .iter()
        .map(|(_, seconds)| *seconds)
        .fold(0.0, f64::max);
    let probes = ((START_ALLOWANCE.0 * start_s + START_ALLOWANCE.1) / PROBE_PERIOD_S).ceil();
    let served = flags
        .get(Knob::ServedName.key())
        .map_or(model.clone(), |names| {
            text::word(names.get(0).unwrap_or(names))
        });
    let gauges = sweep.engine().contract().load_gauges.map(|gauge| {
        format!(
            "sum(avg_over_time({gauge}{{model_name={}}}[1m]))",
            Value::from(served.as_str())
        )
    });
    let (replicas, replicas_reason) = replicas(report);
    json!({
        "access": access(sweep),
        "heading": text::excerpt(&format!("{}. {}", row.candidate.id, report.source()), 300),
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
        "needs_hub_token": !secrets.iter().any(|name| *name == "HF_TOKEN") && !Path::new(model).is_absolute(),
        "port": sweep.engine().contract().port,
        "health": sweep.engine().contract().health,
        "start": text::duration(start_s),
        "start_s": start_s.ceil() as u64,
        "probe_period_s": PROBE_PERIOD_S as u64,
        "probes": probes as u64,
        "allowance_s": (probes * PROBE_PERIOD_S) as u64,
        "replicas": replicas,
        "replicas_reason": replicas_reason,
        "most_replicas": (2 * replicas).max(16),
        "query": gauges.join(" + "),
        "operation": Operation::of(report),
    })
}

/// File names with their content, or without any for a file that must not exist.
pub fn files(report: &Report) -> Result<Vec<(String, Option<String>)>> {
    let winner = report
        .overall()
        .map(|(row, _)| row)
        .filter(|row| is_deployable(report.run.sweep(), row));
    let context = winner.map(|row| context(report, row));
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
                .map(|text| yaml_text::printable(&text) + "\n"),
        ))
    };
    TEMPLATES.into_iter().map(file).collect()
}
