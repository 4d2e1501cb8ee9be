//! `doctor`: everything that would end a run early, in under 30 s and without loading a model.

mod check;
mod kubernetes;
mod machine;
mod model;
mod server;

use std::path::{Path, PathBuf};

use serde_json::json;
use tokio::time::Instant;

use super::console;
use super::exit::{Exit, Outcome};
use crate::config::{self, Sweep, Target};
use crate::run::prepare;
use crate::server::Pool;
use check::{Check, PATIENCE, Status, valid, within};

/// Stands in without a file, so that `vllm` and the machine are still checked.
const NO_FILE: &str = "model: none\nworkload: {input-len: 16, output-len: 16}";

#[derive(clap::Args)]
#[command(
    after_help = "It exits 1 if it finds a problem.\n\nExamples:\n  servetune doctor\n  servetune doctor sweep.yaml --json"
)]
pub struct Arguments {
    /// The sweep file; without one, only the machine and `vllm` are checked
    file: Option<PathBuf>,
    /// Override a key with a YAML value
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

/// The checks with which `run` begins.
async fn sweep_file(sweep: &Sweep) -> Vec<Check> {
    let prepared = match sweep.secrets.check_present() {
        Ok(()) => prepare(sweep.clone(), true).await,
        Err(error) => Err(error),
    };
    let mut prepared = match prepared {
        Ok(prepared) => prepared,
        Err(error) => return vec![Check::new("sweep", Status::Problem, error)],
    };
    // GPUs that cannot be had are the finding of another check.
    if let Ok(pool) = Pool::for_planning(sweep) {
        prepared.fit_to(&pool);
    }
    let sweep = prepared.sweep;
    let status = if valid(&sweep).next().is_some() {
        Status::Ok
    } else {
        Status::Problem
    };
    let counts = format!(
        "{} of {} candidates are valid",
        valid(&sweep).count(),
        sweep.candidates.len()
    );
    let reasons: indexmap::IndexSet<&String> = sweep
        .candidates
        .iter()
        .flat_map(|candidate| &candidate.invalid)
        .collect();
    let remarks = reasons
        .into_iter()
        .take(5)
        .chain(&sweep.warnings)
        .map(|text| Check::new("sweep", Status::Warning, text));
    std::iter::once(Check::new("sweep", status, counts))
        .chain(remarks)
        .collect()
}

pub async fn doctor(arguments: Arguments, json: bool) -> Outcome {
    let deadline = Instant::now() + PATIENCE;
    let sweep = match &arguments.file {
        Some(file) => config::load(file, &arguments.set)?,
        None => config::parse(NO_FILE, "--set", "doctor", Path::new("."), &arguments.set)?,
    };
    let (machine, gpu_bytes) = machine::checks(&sweep);
    let about_file = async {
        if arguments.file.is_none() {
            return Vec::new();
        }
        let mut checks = sweep_file(&sweep).await;
        if matches!(sweep.target, Target::Command { .. }) && !sweep.is_simulated() {
            checks.extend(model::checks(&sweep, gpu_bytes).await);
        }
        checks
    };
    let (cluster, server, launcher, file) = tokio::join!(
        kubernetes::checks(&sweep, deadline),
        server::checks(&sweep, deadline),
        within(deadline, "launcher", server::launcher(&sweep)),
        within(deadline, "model", about_file),
    );
    let checks: Vec<Check> = [cluster, server, launcher, file, machine]
        .into_iter()
        .flatten()
        .collect();
    let is_well = checks.iter().all(|check| check.status != Status::Problem);
    if json {
        let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let report = json!({
            "ok": is_well,
            "servetune": env!("CARGO_PKG_VERSION"),
            "kernel": kernel.trim(),
            "architecture": std::env::consts::ARCH,
            "checks": checks,
        });
        console::result(format!("{report:#}"))?;
    } else {
        let line = |check: &Check| {
            let status = match check.status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Problem => "PROBLEM",
            };
            format!("{status:8} {:14} {}", check.check, check.message)
        };
        console::result(checks.iter().map(line).collect::<Vec<_>>().join("\n"))?;
    }
    Ok(if is_well { Exit::SUCCESS } else { Exit::UNABLE })
}
