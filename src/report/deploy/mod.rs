//! `deploy/`: the winner for Kubernetes and for Compose, and a rule that scales it.

mod baseline;

use std::path::Path;

use anyhow::{Context, Result};
use minijinja::Environment;
use serde_json::{Value, json};

use crate::conclude::{LEAST_DRAIN_S, Operation};

use super::best::{Handover, deployed_flags, is_deployable};
use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::config::references::Part;
use crate::config::{Sweep, Target, container_image, yaml_text};
use crate::domain::{Candidate, Routing};
use crate::domain::{ServerInfo, text};
use crate::engine::Knob;
use crate::engine::Role;
use crate::engine::variables;
use crate::engine::{Engine, Exposure, Image};
use crate::report::subject::Report;

/// The names' ending makes every value in them JSON, which YAML reads unchanged.
const TEMPLATES: [(&str, &str); 4] = [
    ("monitor.yaml", include_str!("monitor.yaml")),
    ("kubernetes.yaml", include_str!("kubernetes.yaml")),
    ("compose.yaml", include_str!("compose.yaml")),
    ("autoscaler.yaml", include_str!("autoscaler.yaml")),
];
/// Chosen: a new node has no compile cache and cold disks, so it may take this many measured starts, and this long for its image.
const START_ALLOWANCE: (f64, f64) = (3.0, 300.0);
/// Chosen: a download that is slower than this is broken. A model of unknown size is taken to fill half of its GPUs.
const DOWNLOAD_BYTES_PER_S: f64 = 50e6;
const USUAL_BYTES_PER_GPU: f64 = 40e9;
/// A pod is taken out of its Service within this time.
const PRE_STOP_S: u64 = 10;
const UNSIZED: &str = "give capacity.target-rate to have this sized";
const PROBE_PERIOD_S: f64 = 10.0;

/// A name that Kubernetes and Compose both allow.
fn resource_name(engine: &str, model: &str) -> String {
    let last = model
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default()
        .to_lowercase();
    let words = last
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let name: String = [engine]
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

/// The image that was measured, or else today's if that is the user's own build, or else the makers' of the measured release.
fn image(sweep: &Sweep, winner: &Candidate, info: &ServerInfo) -> Image {
    let in_cluster = || sweep.kubernetes.as_ref()?.image.as_deref();
    let measured = match sweep.target_of(winner) {
        Target::Command { words, .. } => container_image(words)
            .or(sweep.image_of(winner))
            .or_else(in_cluster),
        _ => None,
    };
    let (engine, spoken) = (winner.engine(), info.engine == winner.engine);
    let released = engine.image(
        info.version.as_deref().filter(|_| spoken),
        info.device.as_deref(),
    );
    let todays = sweep
        .baseline_image
        .as_deref()
        .filter(|_| !winner.diff.other_server);
    match measured.or(todays.filter(|image| !engine.is_official(image))) {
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
        _ => (1, UNSIZED),
    }
}

/// A container listens on every address of its own, so today's address decides where its port is published.
fn access(sweep: &Sweep, engine: &dyn Engine) -> Value {
    let flags = sweep.access.flags.iter();
    let files = flags
        .filter(|(flag, _)| engine.role(flag) == Role::TlsFile)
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
    let mut access = json!(Exposure::of(&sweep.access.flags));
    access["tls_files"] = files
        .map(|(flag, path)| json!({"key": flag, "path": tls_path(flag), "source": path}))
        .collect();
    access
}

fn tls_path(flag: &str) -> String {
    format!("/etc/vllm-tls/{flag}")
}

fn download_s(sweep: &Sweep, row: &Row) -> f64 {
    let sized = sweep
        .sizes
        .as_ref()
        .and_then(|sizes| sizes.models.get(&row.candidate.model));
    let bytes = sized.map_or(USUAL_BYTES_PER_GPU * row.gpus(), |model| {
        model.stored_bytes()
    });
    if Path::new(&row.candidate.model).is_absolute() {
        0.0
    } else {
        bytes / DOWNLOAD_BYTES_PER_S
    }
}

/// vLLM needs a core for each GPU's worker, each rank's scheduler and each API server. Shared memory counts as memory.
fn resources(candidate: &Candidate) -> Value {
    let gpus = u64::from(candidate.gpus());
    let offloaded_gib = candidate
        .setting(Knob::KvOffload)
        .as_f64()
        .unwrap_or(0.0)
        .ceil() as u64;
    let (shared_gib, servers) = (2 * gpus + offloaded_gib, candidate.number(Knob::ApiServers));
    json!({
        "cores": gpus + candidate.ranks() + servers.unwrap_or(candidate.ranks()),
        "memory_gib": 4 + 6 * gpus + shared_gib,
        "shared_memory_gib": shared_gib,
    })
}

/// The settings of vllm-router's cache-aware policy, under sticky routing.
fn router(report: &Report, operation: Option<&Operation>, replicas: u64) -> Option<Value> {
    let sweep = report.run.sweep();
    sweep
        .capacity
        .as_ref()
        .filter(|it| it.routing == Routing::Sticky)?;
    // A prefix that too many requests share must not draw them all to one replica.
    let classes = sweep.workloads.iter().flat_map(|it| it.spec.classes());
    let common = classes
        .filter(|it| u64::from(it.prefix_groups) < 2 * replicas)
        .map(|it| it.asked_hit_pct());
    let threshold = (common.fold(0.0, f64::max) / 100.0 + 0.05).clamp(0.3, 1.0);
    // Random arrivals alone put the busiest replica about this far above the idlest.
    let spread = 4.0 * operation.map_or(16.0, |it| it.mean_requests).sqrt();
    Some(
        json!({"cache_threshold": format!("{threshold:.2}"), "spread": (spread.ceil() as u64).max(4).to_string()}),
    )
}

fn context(report: &Report, row: &Row) -> Value {
    let (sweep, model, flags) = (
        report.run.sweep(),
        &row.candidate.model,
        deployed_flags(row),
    );
    let (engine, contract) = (row.candidate.engine(), row.candidate.engine().contract());
    let mut tls = sweep.access.flags.clone();
    tls.retain(|flag, _| engine.role(flag) != Role::Address);
    for (flag, value) in tls
        .iter_mut()
        .filter(|(flag, _)| engine.role(flag) == Role::TlsFile)
    {
        *value = tls_path(flag).into();
    }
    let (operation, info) = (
        Operation::of(report),
        row.state.info().cloned().unwrap_or_default(),
    );
    let own_drain_s = row
        .candidate
        .number(Knob::ShutdownTimeout)
        .filter(|seconds| *seconds > 0);
    let drain_s = own_drain_s
        .or(operation.as_ref().map(|it| it.drain_s))
        .unwrap_or(LEAST_DRAIN_S as u64);
    if own_drain_s.is_none() && engine.supports(Knob::ShutdownTimeout, info.version.as_deref()) {
        tls.insert(Knob::ShutdownTimeout.to_string(), drain_s.into());
    }
    let mut handover = Handover::of(sweep, row, &tls);
    let listening = contract.container_words.iter();
    handover
        .args
        .extend(listening.map(|word| vec![Part::Text((*word).to_owned())]));
    let measured = row.resolved().env;
    let is_local = |name: &String| {
        measured
            .get(name)
            .is_some_and(|value| variables::names_a_place(name, value))
    };
    let left_out: Vec<String> = handover
        .env
        .extract_if(.., |name, _| is_local(name))
        .map(|(name, _)| name)
        .collect();
    let secrets = handover.variables();
    let kubernetes = spelled(&handover, |name| format!("$({name})"));
    let compose = spelled(&handover, |name| format!("${{{name}:?}}"));
    let image = image(sweep, row.candidate, &info);
    let start_s = row
        .state
        .ready
        .iter()
        .map(|(info, seconds)| seconds - info.download_s)
        .fold(0.0, f64::max);
    let probes = ((START_ALLOWANCE.0 * start_s + START_ALLOWANCE.1 + download_s(sweep, row))
        / PROBE_PERIOD_S)
        .ceil();
    let served = flags
        .get(Knob::ServedName.key())
        .map_or(model.clone(), |names| {
            text::word(names.get(0).unwrap_or(names))
        });
    let gauges = contract.load_gauges.map(|gauge| {
        format!(
            "sum(avg_over_time({gauge}{{model_name={}}}[1m]))",
            Value::from(served.as_str())
        )
    });
    let (replicas, replicas_reason) = replicas(report);
    json!({
        "access": access(sweep, engine),
        "heading": text::excerpt(&format!("{}. {}", row.candidate.id, report.source()), 300),
        "name": resource_name(contract.program[0], model),
        "engine": contract.name.to_string(),
        "program": contract.program,
        "image": image.name,
        "is_exact_image": image.is_exact,
        "gpu_resource": image.resource,
        "gpus": row.candidate.gpus(),
        "resources": resources(row.candidate),
        "gpu_label": info.gpu_model.as_ref().filter(|_| info.driver.is_some()).map(|model| model.replace(' ', "-")),
        "left_out": left_out,
        "pre_stop_s": PRE_STOP_S,
        "grace_s": PRE_STOP_S + drain_s + 15,
        "router": router(report, operation.as_ref(), replicas),
        "metrics": contract.metrics,
        "folder": Path::new(model).is_absolute().then_some(model),
        "compose_folder": model.replace('$', "$$"),
        "kubernetes": kubernetes,
        "compose": compose,
        "secrets": secrets,
        "needs_hub_token": !secrets.iter().any(|name| *name == "HF_TOKEN") && !Path::new(model).is_absolute(),
        "port": contract.port,
        "health": contract.health,
        "start": text::duration(start_s),
        "start_s": start_s.ceil() as u64,
        "probe_period_s": PROBE_PERIOD_S as u64,
        "probes": probes as u64,
        "allowance_s": (probes * PROBE_PERIOD_S) as u64,
        "replicas": replicas,
        "replicas_reason": replicas_reason,
        "most_replicas": (2 * replicas).max(16),
        "query": gauges.join(" + "),
        "operation": operation,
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
    let sized = Some(replicas(report))
        .filter(|(_, reason)| *reason != UNSIZED)
        .map(|(count, _)| count);
    let (patch, note) = winner.and_then(|row| baseline::files(row, sized)).unzip();
    let own = [
        ("deploy/baseline.patch", patch.flatten()),
        ("deploy/baseline.txt", note),
    ];
    TEMPLATES
        .into_iter()
        .map(file)
        .chain(own.map(|(name, text)| Ok((name.to_owned(), text))))
        .collect()
}
