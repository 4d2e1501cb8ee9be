//! The command line and environment of one server.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use serde_json::Value;
use tempfile::TempPath;

use super::process::Process;
use super::supervisor::Orders;
use crate::config::{Sweep, Target};
use crate::domain::{Candidate, mask, text};
use crate::engine;
use crate::engine::Knob;

/// What differs from one start to the next.
pub struct Placement<'a> {
    pub port: &'a str,
    pub gpus: &'a str,
    /// Unique to this start: the server's extra model name, and the value of `{id}`.
    pub id: &'a str,
}

impl Placement<'_> {
    /// In a folder that a container has too.
    fn scratch_file(&self) -> String {
        format!("/tmp/servetune-{}", self.id)
    }
}

/// What stands before the model. `own_program` is how to run servetune itself.
pub fn program(
    sweep: &Sweep,
    candidate: &Candidate,
    placement: &Placement,
    own_program: &str,
) -> Vec<String> {
    match sweep.target_of(candidate) {
        Target::Command { words, .. } => {
            fill(words, placement, &variables(sweep, candidate, placement))
        }
        Target::Simulate(_) => [own_program, "sim", "serve"].map(str::to_owned).to_vec(),
        Target::Url(_) => Vec::new(),
    }
}

/// The model and its flags.
pub fn arguments(sweep: &Sweep, candidate: &Candidate, placement: &Placement) -> Vec<String> {
    let (engine, mut flags) = (sweep.interface_of(candidate), candidate.flags.clone());
    if engine.contract().name != candidate.engine {
        flags.retain(|name, _| engine.is_known(name) || name.starts_with("sim-"));
        let mixed = if candidate.scheduling().prefills_alone {
            ""
        } else {
            "-mixed"
        };
        flags.insert(
            "sim-scheduler".to_owned(),
            (candidate.engine.key() + mixed).into(),
        );
    }
    if let Target::Simulate(profile) = &sweep.target {
        flags
            .entry("sim-profile".to_owned())
            .or_insert_with(|| profile.as_str().into());
        if let Some(hardware) = sweep
            .hardware
            .as_ref()
            .filter(|_| !sweep.has_fixed_profile() && !flags.contains_key("sim-gpu"))
        {
            flags.insert("sim-gpu".to_owned(), hardware.gpu.as_str().into());
            flags
                .entry("sim-gpu-bytes".to_owned())
                .or_insert(hardware.memory_bytes.into());
            flags.extend(
                hardware
                    .rates
                    .map(|rates| ("sim-gpu-rates".to_owned(), serde_json::json!(rates))),
            );
        }
    }
    let mut names = match flags.shift_remove(Knob::ServedName.key()) {
        Some(Value::Array(names)) => names,
        other => other.into_iter().collect(),
    };
    // The user's evaluation will ask for the model by the name that it has in production.
    if names.is_empty() && sweep.quality.is_some() {
        names.push(candidate.model.as_str().into());
    }
    names.push(placement.id.into());
    engine.measuring_flags(&mut flags, names);
    let started = Candidate {
        engine: engine.contract().name,
        ..candidate.clone()
    };
    let mut words = started.arguments(&flags);
    words.extend(["--host", "127.0.0.1", "--port", placement.port].map(str::to_owned));
    words
}

/// What the server gets on top of our own variables. Secrets are there as references.
fn variables(
    sweep: &Sweep,
    candidate: &Candidate,
    placement: &Placement,
) -> IndexMap<String, String> {
    let ours = sweep
        .interface_of(candidate)
        .measuring_variables(candidate, &placement.scratch_file());
    let ours = ours
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value));
    let secrets = sweep
        .secrets
        .names()
        .map(|name| (name.clone(), format!("${{{name}}}")));
    let own = |(name, _): &(String, String)| !candidate.env.contains_key(name);
    ours.chain(candidate.env.clone())
        .chain(secrets.filter(own))
        .collect()
}

pub fn fill(
    words: &[String],
    placement: &Placement,
    variables: &IndexMap<String, String>,
) -> Vec<String> {
    let mut filled = Vec::new();
    for word in words {
        if word == "{env}" {
            filled.extend(
                variables
                    .keys()
                    .flat_map(|name| ["-e".to_owned(), name.clone()]),
            );
        } else {
            filled.push(
                word.replace("{port}", placement.port)
                    .replace("{gpus}", placement.gpus)
                    .replace("{id}", placement.id),
            );
        }
    }
    filled
}

/// Runs `words` below a supervisor, with the candidate's variables. `devices` are the GPUs to confine it to.
pub async fn spawn(
    sweep: &Sweep,
    candidate: &Candidate,
    placement: &Placement<'_>,
    words: &[String],
    devices: Option<&str>,
    log: &Path,
) -> std::io::Result<Process> {
    let expand = |words: &[String]| {
        words
            .iter()
            .map(|word| sweep.secrets.expand(word))
            .collect()
    };
    let variables = variables(sweep, candidate, placement);
    let stop_words = match sweep.target_of(candidate) {
        Target::Command {
            stop_words: Some(words),
            ..
        } => Some(expand(&fill(words, placement, &variables))),
        _ => None,
    };
    let mut env: Vec<(String, String)> = variables
        .into_iter()
        .map(|(name, value)| (name, sweep.secrets.expand(&value)))
        .collect();
    if let Some(devices) = devices {
        env.extend(engine::variables::DEVICES.map(|name| (name.to_owned(), devices.to_owned())));
        env.push(("CUDA_DEVICE_ORDER".to_owned(), "PCI_BUS_ID".to_owned()));
    }
    let orders = Orders {
        words: expand(words),
        stop_words,
        log: std::path::absolute(log)?,
        secrets: mask::secrets(),
    };
    // A variable swept to null must not be inherited.
    let swept_away = candidate
        .swept
        .iter()
        .filter(|(_, value)| value.is_null())
        .filter_map(|(key, _)| key.strip_prefix("env."));
    let unset: Vec<&str> = swept_away
        .chain(
            candidate
                .engine()
                .contract()
                .unset_variables
                .iter()
                .copied(),
        )
        .collect();
    let mut process = Process::spawn(&orders, working_dir(sweep), &env, &unset).await?;
    process.scratch_file = Some(TempPath::try_from_path(placement.scratch_file())?);
    Ok(process)
}

fn working_dir(sweep: &Sweep) -> &Path {
    if sweep.dir.is_dir() {
        &sweep.dir
    } else {
        Path::new(".")
    }
}

/// Runs a command that is no server below a supervisor, with the sweep's secrets as variables.
pub async fn spawn_beside(
    sweep: &Sweep,
    words: Vec<String>,
    log: &Path,
) -> std::io::Result<Process> {
    let orders = Orders {
        words: words
            .iter()
            .map(|word| sweep.secrets.expand(word))
            .collect(),
        stop_words: None,
        log: std::path::absolute(log)?,
        secrets: mask::secrets(),
    };
    Process::spawn(&orders, working_dir(sweep), &sweep.secrets.variables(), &[]).await
}

/// The line that `plan` shows.
pub fn display_command(sweep: &Sweep, candidate: &Candidate) -> String {
    let placement = Placement {
        port: "PORT",
        gpus: "GPUS",
        id: "ID",
    };
    let mut words = program(sweep, candidate, &placement, "servetune");
    if !words.is_empty() {
        words.extend(arguments(sweep, candidate, &placement));
    }
    let variables = candidate
        .env
        .iter()
        .map(|(name, value)| format!("{name}={} ", text::shell_line([value.as_str()])));
    variables.collect::<String>() + &text::shell_line(words.iter().map(String::as_str))
}

/// Fails if a server's program cannot be found. A pod has its own.
pub fn check_program(sweep: &Sweep) -> Result<()> {
    let mut servers = sweep
        .by_server()
        .into_iter()
        .filter(|it| !it.candidates.is_empty());
    servers.try_for_each(|it| check_own_program(&it))
}

fn check_own_program(sweep: &Sweep) -> Result<()> {
    let (Target::Command { words, .. }, None) = (&sweep.target, &sweep.kubernetes) else {
        return Ok(());
    };
    let runnable = |path: &Path| {
        path.metadata()
            .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
    };
    let program = sweep.secrets.expand(&words[0]);
    if program.contains('/') {
        ensure!(
            runnable(Path::new(&program)),
            "server.command: {program} is not an executable file"
        );
        return Ok(());
    }
    let own_paths = sweep
        .candidates
        .iter()
        .filter_map(|candidate| candidate.env.get("PATH"))
        .map(Into::into);
    let folders: Vec<PathBuf> = own_paths
        .chain(std::env::var_os("PATH"))
        .flat_map(|path| std::env::split_paths(&path).collect::<Vec<_>>())
        .collect();
    ensure!(
        folders
            .iter()
            .any(|folder| runnable(&sweep.dir.join(folder).join(&program))),
        "`{program}` is not on PATH; install {} or activate its environment, set \
         server.command, or try the simulator with `server.simulate: h100-8b`",
        sweep.candidates[0].engine
    );
    Ok(())
}
