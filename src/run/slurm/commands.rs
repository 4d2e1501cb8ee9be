//! Slurm's own commands.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

/// The names of our jobs in the queue, with their ids.
pub type Queue = HashMap<String, String>;

/// vLLM wants a core for its API server, one for its engine and one for each GPU. The load needs two more.
pub fn cpus_for(gpus: u32) -> u32 {
    gpus.saturating_add(4)
}

/// The value of an option among the user's own `sbatch` arguments.
fn option<'a>(own: &'a [String], short: &str, long: &str) -> Option<&'a str> {
    (0..own.len()).rev().find_map(|place| {
        let word = own[place].as_str();
        match word.strip_prefix(long).or(word.strip_prefix(short))? {
            "" => own.get(place + 1).map(String::as_str),
            value if word.starts_with("--") => value.strip_prefix('='),
            value => Some(value),
        }
    })
}

/// Whether a refusal by `sbatch` may be of the number of CPUs.
pub fn is_about_size(refusal: &str) -> bool {
    let refusal = refusal.to_lowercase();
    ["cpu", "processors", "node configuration"]
        .iter()
        .any(|word| refusal.contains(word))
}

pub fn names_cpus(own: &[String]) -> bool {
    let others = ["--cpus-per-gpu", "--exclusive", "--mincpus"];
    option(own, "-c", "--cpus-per-task").is_some()
        || own
            .iter()
            .any(|word| others.iter().any(|name| word.starts_with(name)))
}

/// What makes `squeue` and `scancel` look where `sbatch` submits: one argument for each cluster, or none.
fn cluster_arguments(own: &[String]) -> Vec<Option<String>> {
    let named = option(own, "-M", "--clusters").or(option(own, "-M", "--cluster"));
    match named
        .map(str::to_owned)
        .or(std::env::var("SBATCH_CLUSTERS").ok())
    {
        Some(names) => names
            .split(',')
            .map(|name| Some(format!("--clusters={name}")))
            .collect(),
        None => vec![None],
    }
}

/// Another cluster may have a job of the same id, so the name must match too.
pub async fn cancel(own: &[String], name: &str, id: &str) {
    for cluster in cluster_arguments(own) {
        let by_name = cluster.is_some().then(|| format!("--name={name}"));
        let arguments = cluster.into_iter().chain(by_name).chain([id.to_owned()]);
        slurm("scancel", arguments.collect(), Vec::new())
            .await
            .unwrap_or_default();
    }
}

/// Runs one of Slurm's commands, and fails with its own words.
pub async fn slurm(
    program: &'static str,
    arguments: Vec<String>,
    variables: Vec<(String, String)>,
) -> Result<String> {
    let run = move || {
        let command = variables
            .iter()
            .fold(duct::cmd(program, arguments), |command, (name, value)| {
                command.env(name, value)
            });
        // The user's defaults for these commands would hide our jobs from us.
        let names = std::env::vars_os().map(|(name, _)| name);
        let filters = names.filter(|name| {
            ["SQUEUE_", "SCANCEL_"]
                .iter()
                .any(|start| name.to_string_lossy().starts_with(start))
        });
        let command = filters.fold(command, |command, name| command.env_remove(name));
        // In a group of its own, so that Ctrl-C cannot end an sbatch whose job we would then not know of.
        let own_group = |command: &mut std::process::Command| {
            std::os::unix::process::CommandExt::process_group(command, 0);
            Ok(())
        };
        command
            .before_spawn(own_group)
            .stdin_null()
            .stdout_capture()
            .stderr_capture()
            .unchecked()
            .run()
    };
    let output = tokio::task::spawn_blocking(run)
        .await?
        .with_context(|| format!("cannot run {program}; is Slurm's client on PATH?"))?;
    if !output.status.success() {
        bail!(
            "{program} refused: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// `own` are the user's `sbatch` arguments.
pub async fn read_queue(own: &[String], prefix: &str) -> Result<Queue> {
    let mut listing = String::new();
    for cluster in cluster_arguments(own) {
        let arguments = ["--me", "--noheader", "--all", "--format=%i %j"].map(str::to_owned);
        listing += &slurm(
            "squeue",
            arguments.into_iter().chain(cluster).collect(),
            Vec::new(),
        )
        .await?;
    }
    let jobs = listing
        .lines()
        .filter_map(|line| line.trim().split_once(' '))
        .filter(|(_, name)| name.starts_with(prefix));
    Ok(jobs
        .map(|(id, name)| (name.to_owned(), id.to_owned()))
        .collect())
}

/// The user's own `sbatch` arguments, made to ask for this many GPUs.
pub fn with_gpus(own: &[String], gpus: u32) -> Vec<String> {
    let mut arguments: Vec<String> = own
        .iter()
        .map(|argument| argument.replace("{gpus}", &gpus.to_string()))
        .collect();
    let gres = (0..own.len()).rfind(|index| {
        own[*index].starts_with("--gres=") || own[..*index].ends_with(&["--gres".to_owned()])
    });
    let names_gpus = |argument: &String| {
        ["--gpus", "-G"]
            .iter()
            .any(|flag| argument.starts_with(flag))
            || argument.contains("gres/gpu")
    };
    match gres {
        _ if own.iter().any(names_gpus) => {}
        Some(index) if own[index].contains("gpu") => {}
        // Only the last --gres counts.
        Some(index) => arguments[index] += &format!(",gpu:{gpus}"),
        None => arguments.push(format!("--gres=gpu:{gpus}")),
    }
    arguments
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_job_asks_for_gpus_once() {
        for (own, sent) in [
            (
                "--gres-flags=enforce-binding",
                "--gres-flags=enforce-binding --gres=gpu:2",
            ),
            ("--gres tmpfs:50G -p gpu", "--gres tmpfs:50G,gpu:2 -p gpu"),
            ("--gres=gpu:h100:{gpus}", "--gres=gpu:h100:2"),
            ("--gpus-per-node={gpus}", "--gpus-per-node=2"),
        ] {
            assert_eq!(
                super::with_gpus(&shlex::split(own).unwrap(), 2).join(" "),
                sent
            );
        }
    }
}
