//! The `auto` and `quality` sections.

use std::path::Path;

use anyhow::Result;

use super::file::{self, File};
use super::read_command;
use super::secrets::Secrets;
use super::values::At;
use crate::domain::Flags;
use crate::space::{Auto, Quality};

/// `None` unless the sweep is `auto`. `fixed` are the flags of `server`.
pub fn auto(file: &File, fixed: &Flags) -> Result<Option<Auto>> {
    let word = file
        .sweep
        .as_ref()
        .and_then(|node| Some((node, node.text().ok()?)));
    match (word, &file.auto) {
        (Some((node, word)), _) if !word.trim().eq_ignore_ascii_case("auto") => {
            Err(node.expected("`auto`, or a map of `flag: [values]` lines"))
        }
        (None, Some(given)) => Err(given
            .node
            .error("this applies only to `sweep: auto`; add that, or remove this")),
        (None, None) => Ok(None),
        (Some(_), given) => Ok(Some(Auto {
            allow: given
                .iter()
                .flat_map(|it| &it.allow)
                .flat_map(|it| it.0.clone())
                .collect(),
            max_starts: given
                .as_ref()
                .and_then(|it| it.max_starts)
                .map_or(10, |it| it.0 as usize),
            fixed: fixed.clone(),
            has_command: file
                .baseline
                .as_ref()
                .is_some_and(|node| node.switch().is_err()),
            ..Auto::default()
        })),
    }
}

pub fn quality(given: &At<file::Quality>, dir: &Path, secrets: &mut Secrets) -> Result<Quality> {
    let Some(command) = &given.command else {
        return Err(given
            .node
            .error("`command` is missing; give one whose last line of output is a score"));
    };
    Ok(Quality {
        words: read_command::side_command(command, dir, secrets)?,
        max_drop: *given.max_drop.as_deref().unwrap_or(&0.01),
        timeout_s: *given.timeout.as_deref().unwrap_or(&7200.0),
    })
}
