//! The winner as something to deploy: a config file, its variables and a command.

use anyhow::Result;

use super::row::Row;
use super::summary::Summary;
use crate::config::{Sweep, Target, slug};
use crate::domain::{Flags, text};
use crate::vllm::command_line;

/// Without what served only the measurement.
pub fn deployed_flags(row: &Row) -> Flags {
    let mut flags = row.resolved().for_deployment().flags;
    flags.retain(|name, _| !name.starts_with("sim-"));
    flags
}

/// A `${NAME}` that the server saw expanded is left for the shell to expand, because its value is never stored.
fn shell_line<'a>(sweep: &Sweep, words: impl IntoIterator<Item = &'a str>) -> String {
    let line = text::shell_line(words);
    let references = sweep.secrets.expandable(&line);
    references.iter().fold(line, |line, reference| {
        line.replace(reference, &format!(r#"'"{reference}"'"#))
    })
}

fn assignments(sweep: &Sweep, row: &Row) -> Vec<String> {
    row.candidate
        .env
        .iter()
        .map(|(name, value)| format!("{name}={}", shell_line(sweep, [value.as_str()])))
        .collect()
}

/// A running server has no flags of ours, and those of a candidate that was only screened have never been started.
pub fn is_deployable(sweep: &Sweep, row: &Row) -> bool {
    !matches!(sweep.target, Target::Url(_)) && row.found_on.is_none() && !row.awaits_score
}

pub fn command(sweep: &Sweep, row: &Row) -> Option<String> {
    let words = command_line::words(&deployed_flags(row));
    let line = shell_line(
        sweep,
        ["vllm", "serve", &row.candidate.model]
            .into_iter()
            .chain(words.iter().map(String::as_str)),
    );
    is_deployable(sweep, row).then(|| [assignments(sweep, row), vec![line]].concat().join(" "))
}

fn config_file(summary: &Summary, row: &Row) -> Result<String> {
    let source = text::excerpt(&summary.source(), 200);
    let body = command_line::config_file(&row.candidate.model, &deployed_flags(row))?;
    let references = summary.run.sweep().secrets.expandable(&body);
    let advice: String = references
        .iter()
        .map(|reference| format!("# vLLM does not expand {reference}: write its value here.\n"))
        .collect();
    Ok(format!(
        "# For `vllm serve --config`: {}. {source}.\n{advice}{body}",
        row.candidate.id
    ))
}

/// File names with their content, or without any for a file that must not exist.
pub fn files(summary: &Summary) -> Result<Vec<(String, Option<String>)>> {
    let mut winners = vec![("best".to_owned(), summary.overall().map(|(row, _)| row))];
    if summary.rankings.len() > 1 {
        winners.extend(summary.rankings.iter().map(|ranking| {
            (
                format!("best-{}", file_stem(summary, ranking.index)),
                ranking.winner(),
            )
        }));
    }
    let mut files = Vec::new();
    for (stem, winner) in winners {
        let winner = winner.filter(|row| is_deployable(summary.run.sweep(), row));
        let variables = winner
            .map(|row| assignments(summary.run.sweep(), row))
            .filter(|lines| !lines.is_empty());
        files.push((
            format!("{stem}.yaml"),
            winner.map(|row| config_file(summary, row)).transpose()?,
        ));
        files.push((
            format!("{stem}.env"),
            variables.map(|lines| lines.join("\n") + "\n"),
        ));
    }
    Ok(files)
}

/// A workload's name as part of a file's, and different from every other workload's.
pub fn file_stem(summary: &Summary, workload: usize) -> String {
    let name = &summary.run.sweep().workloads[workload].name;
    let stem: String = slug(name).chars().take(60).collect();
    if stem == *name {
        stem
    } else {
        format!("{stem}+{}", workload + 1)
    }
}
