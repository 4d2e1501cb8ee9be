//! Reads auto_tune.sh's variables out of a copy of that script, or out of an env file.

use std::path::Path;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;

use super::auto_tune::{DEVICES, Variables, is_variable};
use crate::config::node::read_text;
use crate::config::references;
use crate::engine::variables::affects_engine;
use crate::shell::{self, Place, Shell, Surroundings};

/// The file alone decides, whatever the importing shell has exported.
struct FilesOnly;

impl Surroundings for FilesOnly {
    fn variable(&self, name: &str) -> Option<String> {
        std::env::var(name).ok().filter(|_| name == "HOME")
    }

    fn file(&self, path: &Path) -> Option<String> {
        path.is_file().then(|| read_text(path).ok())?
    }
}

/// Whether an env file's line holds one of the script's settings, which may be several numbers or have a unit.
fn is_setting(name: &str, value: &str) -> bool {
    let continues = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_digit()) || ["ms", "s", "%"].contains(&word)
    };
    let is_quoted = value.starts_with(['"', '\'']);
    is_variable(&name.to_uppercase())
        && (is_quoted
            || !value.contains(['(', ';', '$', '`', '\\', '~', '"', '\''])
                && value.split_whitespace().skip(1).all(continues))
}

pub fn read(text: &str, path: &Path) -> Result<Variables> {
    let origin = path.display().to_string();
    let mut shell = Shell::new(
        Rc::new(FilesOnly),
        Place::default(),
        path.parent().unwrap_or(path),
    );
    shell.follow_file(
        &shell::assignments_as_script(text, is_setting),
        path,
        &origin,
    )?;
    // The script has working variables in lower case too, but an env file has only settings.
    let is_env_file = shell.calls.is_empty();
    let own = shell.variables().map(|(name, value)| {
        (
            if is_env_file {
                name.to_uppercase()
            } else {
                name.to_owned()
            },
            value,
        )
    });
    let in_front = shell.calls.iter().flat_map(|call| call.env.clone());
    let in_front = in_front.filter(|(name, _)| is_variable(name) || name == DEVICES);
    let mut variables: IndexMap<String, String> = in_front.chain(own).collect();
    variables.retain(|name, _| is_variable(name) || affects_engine(name) || name == DEVICES);
    ensure!(
        variables.keys().any(|name| is_variable(name)),
        "{origin}: found none of auto_tune.sh's variables; import takes that script, \
         an env file, a batch JSON, a --serve-params JSON or a scrape of /metrics"
    );
    // Where results go is no part of a sweep, and the profiler is switched on by `profile`.
    variables.retain(|name, _| {
        name != "BASE" && !name.contains("PROFILER") && name != "VLLM_SERVER_DEV_MODE"
    });
    for (name, value) in &variables {
        if let Some(doubt) = shell.doubts_in(value).next() {
            bail!("{doubt}, and import runs nothing; write the value of {name} out");
        } else if let Some(other) = references::needed(value).first() {
            bail!(
                "{origin}: {name} depends on {other}, which the file does not set; write its value out"
            );
        }
    }
    Ok(Variables(variables))
}
