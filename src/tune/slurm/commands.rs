//! Slurm's own commands.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

/// The names of our jobs in the queue, with their ids.
pub type Queue = HashMap<String, String>;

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

pub async fn read_queue(prefix: &str) -> Result<Queue> {
    let listing = slurm(
        "squeue",
        ["--me", "--noheader", "--all", "--format=%i %j"]
            .map(str::to_owned)
            .to_vec(),
        Vec::new(),
    )
    .await?;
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
