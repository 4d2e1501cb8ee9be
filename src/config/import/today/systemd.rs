//! The command of a systemd service.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::files::env_file;
use super::search::Search;
use super::texts::read_text;
use crate::shell::{self, Place};

fn settings(text: &str, origin: &str) -> Vec<(Place, String)> {
    let (mut settings, mut continues) = (Vec::<(Place, String)>::new(), false);
    let lines = text.lines().map(str::trim).zip(1..);
    for (typed, line) in lines.filter(|(typed, _)| !typed.starts_with(['#', ';'])) {
        let body = typed.strip_suffix('\\').unwrap_or(typed);
        match settings.last_mut() {
            Some((_, setting)) if continues => setting.extend([" ", body]),
            _ => settings.push((
                Place {
                    origin: origin.into(),
                    line,
                },
                body.to_owned(),
            )),
        }
        continues = typed.ends_with('\\');
    }
    settings
}

/// The files that `systemctl edit` puts beside a unit, in the order in which they count.
fn drop_ins(unit: &Path) -> Vec<PathBuf> {
    let entries = unit
        .with_added_extension("d")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    let mut files: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|ending| ending == "conf"));
    files.sort();
    files
}

pub fn read(search: &mut Search, text: &str, path: &Path, origin: &str) -> Result<()> {
    let mut all = settings(text, origin);
    for file in drop_ins(path) {
        all.extend(settings(&read_text(&file)?, &file.display().to_string()));
    }
    let values_of = |key: &str| {
        let mut values = Vec::new();
        for (place, setting) in &all {
            match setting
                .split_once('=')
                .map(|(name, value)| (name.trim(), value.trim()))
            {
                // An empty value takes back all before it.
                Some((name, "")) if name == key => values.clear(),
                Some((name, value)) if name == key => values.push((place.clone(), value)),
                _ => {}
            }
        }
        values.into_iter()
    };
    search.on_this_machine(|shell| {
        for (place, assignments) in values_of("Environment") {
            for assignment in shell::words(assignments).with_context(|| place.to_string())? {
                assignment
                    .split_once('=')
                    .into_iter()
                    .for_each(|(name, value)| shell.export(name, value.to_owned()));
            }
        }
        for (place, file) in values_of("EnvironmentFile") {
            // A dash marks a file that may be missing. On this machine that says nothing of production.
            let variables = env_file(shell, &PathBuf::from(file.trim_start_matches('-')));
            for (name, value) in
                variables.with_context(|| format!("{place}: its variables are needed"))?
            {
                shell.export(&name, value);
            }
        }
        for (_, dir) in values_of("WorkingDirectory") {
            shell.call(&["cd".to_owned(), dir.to_owned()])?;
        }
        values_of("ExecStart").try_for_each(|(place, command)| {
            shell.move_to(place);
            shell.follow(command.trim_start_matches(['-', '+', '!', ':']))
        })
    })
}
