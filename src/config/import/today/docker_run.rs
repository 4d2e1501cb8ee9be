//! A call of `docker run`, or of another container engine.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::container::{Container, published_address};
use super::files::{Source, env_file};
use crate::config::container::{engine, isolates};
use crate::shell::{Call, Shell};

/// The long options of these engines that take no value.
const SWITCHES: &str = "rm detach interactive tty privileged init read-only publish-all no-healthcheck oom-kill-disable quiet \
    replace env-host sig-proxy nv rocm nvccli cleanenv contain containall compat writable-tmpfs no-home fakeroot no-privs userns \
    writable rootfs";

struct Run<'a> {
    options: Vec<(&'a str, &'a str)>,
    image: &'a str,
    args: &'a [String],
    /// Whether the image's entry point is passed over.
    is_exec: bool,
}

fn split(words: &[String]) -> Option<Run<'_>> {
    let front = engine(words)?;
    let is_isolated = isolates(front);
    let (is_exec, mut rest) = (words[front.len()] == "exec", &words[front.len() + 1..]);
    let mut options = Vec::new();
    while let [word, later @ ..] = rest
        && (word.starts_with('-') || word == "{env}")
    {
        let is_switch = match word.strip_prefix("--") {
            Some(name) => SWITCHES
                .split(' ')
                .any(|switch| switch == name && !(is_isolated && name == "userns")),
            None => {
                word == "{env}"
                    || word[1..].chars().all(|sign| {
                        "ditPq".contains(sign) || (!is_isolated && "eCcw".contains(sign))
                    })
            }
        };
        let attached = if word.starts_with("--") {
            word.split_once('=')
        } else {
            word.split_at_checked(2)
                .filter(|(_, value)| !value.is_empty())
        };
        rest = later;
        match attached {
            _ if is_switch => {}
            Some((name, value)) => options.push((name, value.trim_start_matches('='))),
            None => {
                options.push((word.as_str(), later.first()?.as_str()));
                rest = &later[1..];
            }
        }
    }
    let (image, args) = rest.split_first()?;
    Some(Run {
        options,
        image,
        args,
        is_exec,
    })
}

/// The registry's image that a server's command runs.
pub fn container_image(words: &[String]) -> Option<&str> {
    let image = split(words)?.image;
    let is_named = isolates(engine(words)?) && !image.starts_with(['/', '.']);
    image
        .strip_prefix("docker://")
        .or(is_named.then_some(image))
}

/// `None` unless the call starts a container.
pub fn read(shell: &mut Shell, call: &Call) -> Result<Option<Container>> {
    let Some(run) = split(&call.words) else {
        return Ok(None);
    };
    let inherits = engine(&call.words).is_some_and(|front| !isolates(front));
    let mut container = Container {
        place: call.place.clone(),
        image: Some(run.image.trim_start_matches("docker://").to_owned()),
        entrypoint: run.is_exec.then(Vec::new),
        args: run.args.to_vec(),
        ..Container::default()
    };
    if inherits {
        let bare = |name: &str| {
            name.trim_start_matches("APPTAINERENV_")
                .trim_start_matches("SINGULARITYENV_")
                .to_owned()
        };
        container.env = call
            .env
            .iter()
            .map(|(name, value)| (bare(name), value.clone()))
            .collect();
    }
    // Options that a variable may or may not hold would be taken for the image.
    container.deployment.unseen = call.unseen.clone();
    if shell.doubts_in(run.image).any(|doubt| !doubt.is_value) {
        container.deployment.unseen += run.image;
    }
    let mut addresses = Vec::new();
    for (option, value) in run.options {
        match option {
            // Apptainer takes several at once.
            "--env" if inherits => {
                let pairs = value.split(',').filter_map(|pair| pair.split_once('='));
                container
                    .env
                    .extend(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
            }
            "-e" | "--env" => {
                let passed_on = || {
                    call.env
                        .get(value)
                        .cloned()
                        .unwrap_or_else(|| format!("${{{value}}}"))
                };
                let (name, value) = value.split_once('=').map_or_else(
                    || (value, passed_on()),
                    |(name, value)| (name, value.to_owned()),
                );
                container.env.insert(name.to_owned(), value);
            }
            "--env-file" => {
                let given = env_file(shell, &call.dir.join(value))
                    .with_context(|| call.place.to_string())?;
                container.env = given.into_iter().chain(container.env).collect();
            }
            "-v" | "--volume" | "-B" | "--bind" => {
                let mut paths = value.split(':');
                let outside = paths.next().unwrap_or(value);
                container.mounts.push((
                    PathBuf::from(paths.next().unwrap_or(outside)),
                    Source::Host(call.dir.join(outside)),
                ));
            }
            "-p" | "--publish" => addresses.push(published_address(value)),
            "-w" | "--workdir" => container.dir = Some(value.into()),
            "--entrypoint" => {
                container.entrypoint = Some(Vec::from_iter(
                    (!value.is_empty()).then(|| value.to_owned()),
                ))
            }
            _ => {}
        }
    }
    container.deployment.published_on = addresses.into_iter().min().flatten();
    Ok(Some(container))
}
