//! Commands that start the server in a container, which does not inherit our variables.

use std::path::Path;

use indexmap::IndexSet;

use super::sweep::{Sweep, Target};
use crate::engine::variables;

const ISOLATING: [&str; 3] = ["docker", "podman", "nerdctl"];
const INHERITING: [&str; 2] = ["apptainer", "singularity"];

fn program(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

/// The words that call the engine, up to its `run` or `exec`.
pub fn engine(words: &[String]) -> Option<&[String]> {
    let action = words
        .iter()
        .position(|word| word == "run" || word == "exec")?;
    let is_engine = |word: &String| {
        ISOLATING
            .iter()
            .chain(&INHERITING)
            .any(|name| *name == program(word))
    };
    words[..action]
        .iter()
        .any(is_engine)
        .then(|| &words[..action])
}

/// Whether the engine has a daemon or a monitor, and so an `info` command.
pub fn isolates(engine: &[String]) -> bool {
    engine.iter().any(|word| ISOLATING.contains(&program(word)))
}

/// The command that removes the container, which would outlive an engine's client that is killed. For that the
/// container gets a name, unless it has one.
pub fn removal(words: &mut Vec<String>) -> Option<Vec<String>> {
    let client = engine(words).filter(|engine| isolates(engine))?.to_vec();
    // `compose run` and `exec` act on containers that are not ours alone.
    if words[client.len()] != "run" || client.iter().any(|word| word == "compose") {
        return None;
    }
    let given = words.windows(2).find_map(|pair| match pair[0].as_str() {
        "--name" => Some(pair[1].as_str()),
        word => word.strip_prefix("--name="),
    });
    let name = match given {
        // A fixed name may be that of someone else's container.
        Some(name) => name.contains("{id}").then(|| name.to_owned())?,
        None => {
            words.insert(client.len() + 1, "--name=servetune-{id}".to_owned());
            "servetune-{id}".to_owned()
        }
    };
    Some([client, vec!["rm".to_owned(), "--force".to_owned(), name]].concat())
}

/// Whether a variable of our own environment reaches the server, without being one that `{env}` stands for.
pub fn inherits(words: &[String], name: &str) -> bool {
    let others = words.iter().filter(|word| *word != "{env}");
    obstacle(&others.cloned().collect::<Vec<_>>(), name).is_none()
}

/// The cure, if a variable that is set for the command does not reach the server.
fn obstacle(words: &[String], name: &str) -> Option<&'static str> {
    let has_placeholder = words.iter().any(|word| word == "{env}");
    // The engine may be called inside `sh -c '...'`.
    let words: Vec<String> = words
        .iter()
        .flat_map(|word| word.split_whitespace())
        .map(str::to_owned)
        .collect();
    let engine = engine(&words)?;
    let has = |options: &[&str]| words.iter().any(|word| options.contains(&word.as_str()));
    let is_fixed = words.iter().any(|word| {
        word.trim_start_matches("--env=")
            .starts_with(&format!("{name}="))
    });
    let is_named = has_placeholder
        || has(&["--env-host", &format!("-e{name}"), &format!("--env={name}")])
        || words
            .windows(2)
            .any(|pair| ["-e", "--env"].contains(&pair[0].as_str()) && pair[1] == name);
    let keeps = |word: &String| word == "-E" || word.starts_with("--preserve-env");
    if is_fixed {
        Some("remove the value that the command gives it")
    } else if program(&engine[0]) == "sudo" && !engine.iter().any(keeps) {
        Some("write `sudo -E`")
    } else if isolates(engine) {
        (!is_named).then_some("add {env} before the image")
    } else if has(&["-e", "--cleanenv", "-C", "--containall", "--compat"]) {
        (!name.contains("ENV_"))
            .then_some("remove --cleanenv, or put APPTAINERENV_ in front of the name")
    } else {
        None
    }
}

/// The cure, if the server would not get `variable`, or would not see `dir` under the same path.
pub fn cure_for_hidden(words: &[String], variable: &str, dir: &Path) -> Option<&'static str> {
    let mounts_dir = |mount: &str| {
        let holding = mount
            .split([':', ',', '='])
            .filter(|part| part.starts_with('/') && dir.starts_with(part));
        matches!(holding.collect::<Vec<_>>()[..], [outside, inside] if Path::new(outside) == Path::new(inside))
    };
    let is_mounted = words
        .iter()
        .flat_map(|word| word.split_whitespace())
        .any(mounts_dir);
    if engine(words).is_some_and(isolates) && !is_mounted {
        return Some("mount the run folder in the container under the same path");
    }
    obstacle(words, variable)
}

/// Fails for a variable that the engine reads or that sets candidates apart, because it would be handed back without
/// having been measured. Any other may be meant for the container's engine, and gets a warning.
pub(super) fn check_variables(sweep: &mut Sweep) -> Result<(), String> {
    let Target::Command { words, .. } = &sweep.target else {
        return Ok(());
    };
    let names: IndexSet<&String> = sweep
        .candidates
        .iter()
        .flat_map(|candidate| candidate.env.keys())
        .collect();
    for name in names {
        let Some(cure) = obstacle(words, name) else {
            continue;
        };
        let problem = format!("the variable {name} does not reach the container; {cure}");
        let first = sweep.candidates[0].env.get(name);
        let is_swept = sweep
            .candidates
            .iter()
            .any(|other| other.env.get(name) != first);
        if is_swept || variables::affects_engine(name) {
            return Err(problem);
        }
        sweep.warnings.push(problem);
    }
    let engine = sweep.candidates.first().map(|it| it.engine().contract());
    let cure = engine.and_then(|it| Some((it.name, obstacle(words, it.loopback_variable?)?)));
    sweep.warnings.extend(cure.map(|(engine, cure)| {
        format!("{engine} opens an internal port on all of the container's interfaces, since the variable that prevents it does not reach it; {cure}")
    }));
    Ok(())
}
