//! The edited files as a unified diff, which must hold no secret.

use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use similar::TextDiff;

use super::edit::pattern;
use crate::config::secret_signs::{holds_password, is_secret};
use crate::domain::EngineName;
use crate::domain::mask::masked;
use crate::engine::Engine;

/// The least that `git apply` takes. Each line more is one more that may hold a secret.
const CONTEXT_LINES: usize = 1;

/// A name, and the word that follows it on its line or as the next line's value.
static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(r"[A-Za-z_][\w-]*"));
static VALUE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r#"^["']?(?:[=:, ]|\\?\r?\n *-?)[\s"',]*(?:value"?: *["']?)?([^\s"',]+)"#)
});

/// The places, from 0, of the lines on which a secret may stand.
fn secret_lines(text: &str) -> Vec<usize> {
    let values = NAME.find_iter(text).filter_map(|name| {
        let value = VALUE.captures(&text[name.end()..])?.get(1)?;
        let (key, word) = (
            name.as_str().replace('-', "_").to_uppercase(),
            value.as_str(),
        );
        let is_named = text[name.end()..].starts_with(['=', ':'])
            || text[..name.start()].ends_with("--")
            || name.as_str() == key;
        let is_literal =
            !word.starts_with(['$', '{', '-', '#']) && !word.ends_with(':') && word.len() >= 4;
        let is_reference =
            ["KEY", "SECRET_KEY_REF", "SECRETKEYREF", "SECRETNAME"].contains(&key.as_str());
        let is_public = |engine: &dyn Engine| {
            let flag = engine.setting_name(name.as_str());
            engine.is_known(&flag) && !engine.role(&flag).is_secret()
        };
        let is_public_flag =
            name.as_str().contains('-') && EngineName::ALL.iter().any(|it| is_public(it.engine()));
        (is_named && is_literal && !is_reference && !is_public_flag && is_secret(&key, word))
            .then(|| name.end() + value.start())
    });
    let known = text
        .lines()
        .enumerate()
        .filter(|(_, line)| holds_password(line) || masked(line) != *line);
    values
        .map(|at| text[..at].matches('\n').count())
        .chain(known.map(|(place, _)| place))
        .collect()
}

pub fn shows_secret(old: &str, new: &str) -> bool {
    let (secrets, diff) = (secret_lines(old), TextDiff::from_lines(old, new));
    let shown = diff.grouped_ops(CONTEXT_LINES).into_iter().flatten();
    shown
        .flat_map(|stretch| stretch.old_range())
        .any(|place| secrets.contains(&place))
}

/// `name` is the file's path from the folder in which the diff is applied.
pub fn unified(path: &Path, name: &Path, new: &str) -> Option<String> {
    let old = std::fs::read_to_string(path).ok()?;
    let mark = if old.starts_with('\u{feff}') {
        "\u{feff}"
    } else {
        ""
    };
    let (new, name) = (format!("{mark}{new}"), name.display());
    let diff = TextDiff::from_lines(&old, &new);
    let mut text = diff.unified_diff();
    Some(
        text.context_radius(CONTEXT_LINES)
            .header(&format!("a/{name}"), &format!("b/{name}"))
            .to_string(),
    )
}
