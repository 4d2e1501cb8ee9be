//! Reads assignments out of a shell script or an env file, without running any of it.

use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use regex::{Captures, Regex};

use super::auto_tune::{DEVICES, Variables, is_variable};

/// A name, and a value that is one shell word, an array, or bare numbers and a unit as env files have them.
static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    let value = r#"\([^)]*\)|(?:"[^"]*"|'[^']*'|\$\{[^}]*\}|[^\s;"'])*(?:[ \t]+\d[\d,kK]*)*(?:[ \t]+(?:m?s\b|%))?"#;
    Regex::new(&format!(
        r"^[\s;]*(?:(?:export|readonly|declare|env)\s+(?:-\w+\s+)?)?(\w+)(?:\s+=\s*|=(?:\s+\b)??)({value})"
    ))
    .expect("the pattern is valid")
});
static EXPANSION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\$\{(\w+)(?::?[-=]([^}]*))?\}|\$(\w+)").expect("the pattern is valid")
});
static BLOCK: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?m)(\(\)\s*\{|\bthen|\bdo)\s*$").expect("the pattern is valid"));
/// Longer than any path, so that expansions cannot grow without bound.
const LONGEST_VALUE: usize = 8192;

/// `None` if only a shell could tell.
fn evaluate(raw: &str, known: &IndexMap<String, String>) -> Option<String> {
    let expanded = EXPANSION.replace_all(raw, |found: &Captures| {
        let name = found
            .get(1)
            .or(found.get(3))
            .map_or("", |name| name.as_str());
        let default = found
            .get(2)
            .map(|default| default.as_str().trim_matches(['"', '\'']).to_owned());
        known
            .get(name)
            .filter(|value| !value.is_empty())
            .cloned()
            .or(default)
            .unwrap_or_else(|| found[0].to_owned())
    });
    let value = expanded.replace(['"', '\''], "");
    (!value.contains(['$', '`']) && value.len() <= LONGEST_VALUE).then_some(value)
}

/// Commands by the number of their first line. One goes on after a backslash, and until its array is closed.
fn commands(text: &str) -> Vec<(usize, String)> {
    static ARRAY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^[\w ]+=\([^)]*$").expect("the pattern is valid"));
    let mut commands: Vec<(usize, String)> = Vec::new();
    let (mut in_array, mut continued) = (false, false);
    for (line, number) in text.lines().zip(1..) {
        let joins = in_array || continued;
        in_array = (in_array && !line.contains(')')) || ARRAY.is_match(line);
        let line = match line.split_once('#') {
            Some((code, _)) if in_array => code,
            _ => line,
        };
        continued = line.ends_with('\\') && !line.trim_start().starts_with('#');
        let piece = line.trim_end_matches('\\').to_owned() + if in_array { " " } else { "" };
        match commands.last_mut() {
            Some((_, command)) if joins => *command += &piece,
            _ => commands.push((number, piece)),
        }
    }
    commands
}

/// The settings, and a caution for each one that the script may change in a way that only running it would show.
pub fn read(text: &str, origin: &str) -> Result<(Variables, Vec<String>)> {
    let mut known: IndexMap<String, String> = std::env::var("HOME")
        .ok()
        .map(|home| ("HOME".to_owned(), home))
        .into_iter()
        .collect();
    let (is_script, mut cautions) = (BLOCK.is_match(text), Vec::new());
    for (number, command) in commands(text) {
        let mut line = command.as_str();
        // In a script, an indented assignment belongs to a function or a branch, and is no setting.
        if is_script && line.starts_with([' ', '\t']) {
            let name = ASSIGNMENT
                .captures(line)
                .map(|found| found[1].to_owned())
                .filter(|name| is_variable(name));
            cautions.extend(name.map(|name| {
                format!("line {number} sets {name} in a branch or function, and was not followed")
            }));
            continue;
        }
        while let Some(found) = ASSIGNMENT.captures(line) {
            let name = found[1].to_owned();
            line = &line[found[0].len()..];
            match evaluate(&found[2], &known) {
                Some(value) => drop(known.insert(name, value)),
                None if is_variable(&name) && name != "BASE" => {
                    bail!(
                        "{origin}, line {number}: {name} is computed by the shell, \
                         and import runs nothing; write its value out"
                    )
                }
                None => drop(known.shift_remove(&name)),
            }
        }
    }
    // The script has working variables in lower case too, but an env file has only settings.
    let named = known
        .into_iter()
        .map(|(name, value)| (if is_script { name } else { name.to_uppercase() }, value));
    let variables: IndexMap<String, String> = named
        .filter(|(name, _)| is_variable(name) || name.starts_with("VLLM_") || name == DEVICES)
        .collect();
    ensure!(
        variables.keys().any(|name| is_variable(name)),
        "{origin}: found none of auto_tune.sh's variables; import takes that script, \
         an env file, a batch JSON or a --serve-params JSON"
    );
    Ok((Variables(variables), cautions))
}
