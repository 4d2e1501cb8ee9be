//! The command of a systemd service.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Search;
use super::files::env_file;
use crate::shell::{self, Place};

pub fn read(search: &mut Search, text: &str, origin: &str) -> Result<()> {
    let (mut settings, mut continues) = (Vec::<(usize, String)>::new(), false);
    for (line, number) in text
        .lines()
        .map(str::trim)
        .zip(1..)
        .filter(|(line, _)| !line.starts_with(['#', ';']))
    {
        let body = line.strip_suffix('\\').unwrap_or(line);
        match settings.last_mut() {
            Some((_, setting)) if continues => setting.extend([" ", body]),
            _ => settings.push((number, body.to_owned())),
        }
        continues = line.ends_with('\\');
    }
    let values_of = |key: &'static str| {
        settings.iter().filter_map(move |(line, setting)| {
            let (name, value) = setting.split_once('=')?;
            (name.trim() == key).then(|| {
                (
                    Place {
                        origin: origin.into(),
                        line: *line,
                    },
                    value.trim(),
                )
            })
        })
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
