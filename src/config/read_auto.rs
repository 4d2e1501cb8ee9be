//! The `auto` and `quality` sections.

use std::path::Path;

use anyhow::Result;
use indexmap::IndexMap;

use super::file::{self, File};
use super::read_command;
use super::read_server::locate_model;
use super::secrets::{Scope, Secrets};
use super::values::At;
use crate::domain::Flags;
use crate::model::{Architecture, GIB};
use crate::space::{Auto, Quality};

/// Each costs forecasts for every layout.
const MOST_CHECKPOINTS: usize = 8;

fn checkpoints(given: &file::Auto, dir: &Path) -> Result<IndexMap<String, Option<Architecture>>> {
    let Some(node) = &given.checkpoints else {
        return Ok(IndexMap::new());
    };
    let words = node.words()?;
    let names: Vec<&str> = words
        .iter()
        .flat_map(|word| word.split(','))
        .filter(|it| !it.is_empty())
        .collect();
    if names.len() > MOST_CHECKPOINTS || names.iter().any(|name| name.starts_with('-')) {
        return Err(node.expected(&format!("up to {MOST_CHECKPOINTS} hub ids or folders")));
    }
    Ok(names
        .into_iter()
        .map(|name| (locate_model(name, dir), None))
        .collect())
}

fn cpu_cache_gib(given: &At<file::Auto>) -> Result<Option<f64>> {
    match given.cpu_cache.as_deref().map(|bytes| bytes / GIB) {
        Some(..1.0) => Err(given.node.error("`cpu-cache` must be at least 1GiB")),
        gib => Ok(gib),
    }
}

/// `None` unless the sweep is `auto`. `fixed` are the flags of `server`.
pub fn auto(file: &File, fixed: &Flags, dir: &Path) -> Result<Option<Auto>> {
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
            draft_model: given
                .iter()
                .find_map(|it| Some(locate_model(it.draft_model.as_ref()?.trim(), dir))),
            checkpoints: given
                .as_ref()
                .map_or(Ok(Default::default()), |it| checkpoints(it, dir))?,
            cpu_cache_gib: given.as_ref().map_or(Ok(None), cpu_cache_gib)?,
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
        todays: None,
        words: read_command::side_command(command, dir, secrets, Scope::AllServers)?,
        max_drop: *given.max_drop.as_deref().unwrap_or(&0.01),
        timeout_s: *given.timeout.as_deref().unwrap_or(&7200.0),
    })
}
