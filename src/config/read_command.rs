//! `server.command`, `server.stop-command` and `quality.command`.

use std::path::Path;

use anyhow::Result;

use super::node::locate;
use super::node::{Node, read_text};
use super::read_flags::{from_groups, read_flags};
use super::secrets::{Scope, Secrets};
use crate::domain::{EngineName, Flags};
use crate::engine::Knob;
use crate::engine::{self, Engine};

/// The words to run, and the flags that stood after `vllm serve`, which count as if they were in `args`.
pub fn command(
    engine: &dyn Engine,
    node: &Node,
    dir: &Path,
    secrets: &mut Secrets,
    scope: Scope,
) -> Result<(Vec<String>, Flags)> {
    let mut words = public_words(node)?;
    let tail =
        words.split_off(engine::started_by(&words).map_or(words.len(), |(_, length)| length));
    let (leading, groups) = engine::split(&tail);
    if leading.len() > 1 {
        return Err(node.error(format!(
            "only the model and flags can follow `{}`; no shell runs the command",
            engine.contract().program.join(" ")
        )));
    }
    let has_placeholder = |word: &String| {
        ["{port}", "{gpus}", "{id}"]
            .iter()
            .any(|it| word.contains(it))
    };
    let (per_start, fixed): (Vec<_>, Vec<_>) = groups.into_iter().partition(|(name, values)| {
        values.iter().any(has_placeholder)
            && !engine.role(&engine.setting_name(name)).is_about_access()
    });
    words.extend(
        per_start
            .into_iter()
            .map(|(name, values)| format!("{name}={}", values.join(" "))),
    );
    let fixed = fixed
        .into_iter()
        .filter(|(_, values)| !values.iter().any(has_placeholder));
    let flags = read_flags(engine, &from_groups(node, leading.first(), fixed.collect()))?;

    // In a wrapper's words we cannot tell vLLM's flags from its own, and a wrong count of GPUs would change the ranking.
    let inner = words
        .iter()
        .flat_map(|word| word.split([' ', '=']))
        .filter(|word| word.starts_with('-'));
    let hidden = inner
        .map(|word| engine.setting_name(word))
        .find(|name| Knob::among(Knob::PARALLELISM, name).is_some());
    if let Some(flag) = hidden {
        return Err(node.error(format!(
            "servetune cannot count the GPUs from here; move --{flag} to `server.args`"
        )));
    }
    let configs = words.windows(2).filter(|pair| pair[0] == "--config");
    let mut files = configs.filter_map(|pair| read_text(&locate(&pair[1], dir)).ok());
    if files.any(|text| text.replace('_', "-").contains("-parallel-size")) {
        return Err(node
            .error("servetune cannot count the GPUs from here; move the file to `server.config`"));
    }
    Ok((storable(node, words, dir, secrets, scope)?, flags))
}

/// One that is not the server, and is run as it stands.
pub fn side_command(
    node: &Node,
    dir: &Path,
    secrets: &mut Secrets,
    scope: Scope,
) -> Result<Vec<String>> {
    storable(node, public_words(node)?, dir, secrets, scope)
}

fn public_words(node: &Node) -> Result<Vec<String>> {
    let words = node.words()?;
    let is_secret = |flag: &String| {
        EngineName::ALL
            .iter()
            .any(|it| it.engine().role(flag).is_secret())
    };
    let flags = words
        .iter()
        .filter_map(|word| word.strip_prefix("--")?.split(['=', ' ']).next());
    match flags.map(|flag| flag.replace('_', "-")).find(is_secret) {
Some(flag) => Err(node.error(format!(
            "the command is stored with the results; move --{flag} to `server.args`, where it is kept secret"
        ))),
        None => Ok(words),
    }
}

/// Without secret variables, and with the program's path in full.
fn storable(
    node: &Node,
    mut words: Vec<String>,
    dir: &Path,
    secrets: &mut Secrets,
    scope: Scope,
) -> Result<Vec<String>> {
    for word in &mut words {
        *word = secrets.keep_from_word(word, scope);
    }
    let program = words
        .first_mut()
        .ok_or_else(|| node.error("the command is empty"))?;
    if program.contains('/') && !program.starts_with('$') {
        *program = locate(program, dir).to_string_lossy().into_owned();
    }
    Ok(words)
}
