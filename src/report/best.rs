//! The winner as something to deploy: a config file, its variables and a command.

use std::collections::BTreeSet;

use anyhow::Result;
use indexmap::IndexMap;
use serde_json::Value;

use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::config::references::{self, Part};
use crate::config::{Sweep, Target, slug};
use crate::domain::{Flags, text};
use crate::engine::Knob;
use crate::engine::variables;
use crate::report::subject::Report;

/// Without what served only the measurement.
pub fn deployed_flags(row: &Row) -> Flags {
    let mut flags = row.candidate.engine().deployable(&row.resolved());
    flags.retain(|name, _| !name.starts_with("sim-"));
    flags
}

/// Today's server may be of another engine.
fn known_to(row: &Row, access: &Flags) -> Flags {
    let mut flags = access.clone();
    flags.retain(|name, _| row.candidate.engine().is_known(name));
    flags
}

/// A candidate as it is handed back: as it was measured, and as protected as production's server. A value that was never
/// stored is a variable, and all else is plain text.
pub struct Handover {
    /// The model and the flags.
    pub args: Vec<Vec<Part>>,
    pub env: IndexMap<String, Vec<Part>>,
}

impl Handover {
    /// `access` are those of production's flags for its address and TLS that apply.
    pub fn of(sweep: &Sweep, row: &Row, access: &Flags) -> Handover {
        let measured = |text: &String| references::parts(text, |name| sweep.had_variable(name));
        let (engine, mut access) = (row.candidate.engine(), known_to(row, access));
        let contract = engine.contract();
        let keys: Vec<String> =
            variables::api_keys(contract.key_variable, sweep.access.keys).collect();
        let mut references = keys.iter().map(|name| format!("${{{name}}}"));
        let on_command_line = match contract.reads_key_variable {
            true => (keys.len() > 1).then(|| references.collect()),
            false => references.next().map(Value::from),
        };
        access.extend(on_command_line.map(|keys| (Knob::ApiKey.to_string(), keys)));
        let words = row.candidate.arguments(&deployed_flags(row));
        let unmeasured = engine
            .words(&access)
            .into_iter()
            .map(|word| references::parts(&word, |_| true));
        let withheld = sweep
            .secrets
            .names()
            .filter(|name| !name.starts_with("SERVETUNE_"))
            .chain(keys.first().filter(|_| contract.reads_key_variable));
        let own = |name: &String| (name.clone(), vec![Part::Variable(name.clone())]);
        let stored = row.resolved().env.into_iter().map(|(name, value)| {
            if value == format!("${{{name}}}") {
                own(&name)
            } else {
                (name, measured(&value))
            }
        });
        Handover {
            args: words.iter().map(measured).chain(unmeasured).collect(),
            env: withheld.map(own).chain(stored).collect(),
        }
    }

    /// The variables that must be given a value.
    pub fn variables(&self) -> BTreeSet<&String> {
        let parts = self.args.iter().chain(self.env.values()).flatten();
        parts
            .filter_map(|part| {
                if let Part::Variable(name) = part {
                    Some(name)
                } else {
                    None
                }
            })
            .collect()
    }

    fn assignments(&self) -> Vec<String> {
        self.env
            .iter()
            .map(|(name, value)| format!("{name}={}", shell_word(value)))
            .collect()
    }
}

/// A shell refuses to run it while a variable is missing, so that no server starts without its key.
fn shell_word(parts: &[Part]) -> String {
    let quoted = |part: &Part| match part {
        Part::Text(text) => text::shell_line([text.as_str()]),
        Part::Variable(name) => format!("\"${{{name}:?}}\""),
    };
    if parts.is_empty() {
        "''".to_owned()
    } else {
        parts.iter().map(quoted).collect()
    }
}

/// A running server has no flags of ours, and those of a candidate that was measured only on a shared server have never been started.
pub fn is_deployable(sweep: &Sweep, row: &Row) -> bool {
    !matches!(sweep.target, Target::Url(_)) && row.found_on.is_none() && !row.awaits_score
}

pub fn command(sweep: &Sweep, row: &Row) -> Option<String> {
    let handover = Handover::of(sweep, row, &sweep.access.flags);
    let program = row.candidate.engine().contract().program.map(str::to_owned);
    let words = handover
        .assignments()
        .into_iter()
        .chain(program)
        .chain(handover.args.iter().map(|word| shell_word(word)));
    is_deployable(sweep, row).then(|| words.collect::<Vec<_>>().join(" "))
}

/// `stem` names it and the file of its variables.
fn config_file(report: &Report, row: &Row, stem: &str) -> Result<String> {
    let (sweep, source) = (report.run.sweep(), text::excerpt(&report.source(), 200));
    let mut flags = deployed_flags(row);
    let (engine, contract) = (row.candidate.engine(), row.candidate.engine().contract());
    flags.extend(known_to(row, &sweep.access.flags));
    // A reference that is not expanded would be a password that everyone knows.
    let withheld: Vec<String> = flags
        .extract_if(.., |name, _| engine.role(name).is_secret())
        .map(|(name, _)| name)
        .collect();
    let body = engine.config_file(&row.candidate.model, &flags, &|text| {
        references::expand(text, |name| {
            sweep.had_variable(name).then(|| format!("${{{name}}}"))
        })
    })?;
    let handover = Handover::of(sweep, row, &sweep.access.flags);
    let unexpanded = handover
        .variables()
        .into_iter()
        .filter(|name| body.contains(&format!("${{{name}}}")));
    let mut advice: String = unexpanded
        .map(|name| {
            format!(
                "# {} does not expand ${{{name}}}: write its value here.\n",
                contract.name
            )
        })
        .collect();
    if sweep.access.keys > 0 {
        let cure = match contract.reads_key_variable {
            true => format!("Export {}", contract.key_variable),
            false => format!("Add --{} to the command", Knob::ApiKey),
        };
        advice += &format!(
            "# The API key is not in this file. {cure}, or the server is open to everyone.\n"
        );
    }
    advice.extend(
        withheld.iter().map(|name| {
            format!("# Today's --{name} is not in this file. Add it to the command.\n")
        }),
    );
    if !handover.env.is_empty() {
        advice += &format!(
            "# It was measured with the variables in {stem}.env: run `set -a; . ./{stem}.env` first.\n"
        );
    }
    // SGLang looks for the model before it reads the file.
    let model = contract.model_flag.map(|flag| format!(" {flag} MODEL"));
    let model = model.unwrap_or_default();
    Ok(format!(
        "# For `{}{model} --config`: {}. {source}.\n{advice}{body}",
        contract.program.join(" "),
        row.candidate.id
    ))
}

/// File names with their content, or without any for a file that must not exist.
pub fn files(report: &Report) -> Result<Vec<(String, Option<String>)>> {
    let mut winners = vec![("best".to_owned(), report.overall().map(|(row, _)| row))];
    if report.rankings.len() > 1 {
        winners.extend(report.rankings.iter().map(|ranking| {
            (
                format!("best-{}", file_stem(report, ranking.index)),
                ranking.winner(),
            )
        }));
    }
    let mut files = Vec::new();
    for (stem, winner) in winners {
        let winner = winner.filter(|row| is_deployable(report.run.sweep(), row));
        let variables = winner
            .map(|row| Handover::of(report.run.sweep(), row, &Flags::new()).assignments())
            .filter(|lines| !lines.is_empty());
        files.push((
            format!("{stem}.yaml"),
            winner
                .map(|row| config_file(report, row, &stem))
                .transpose()?,
        ));
        files.push((
            format!("{stem}.env"),
            variables.map(|lines| lines.join("\n") + "\n"),
        ));
    }
    Ok(files)
}

/// A workload's name as part of a file's, and different from every other workload's.
pub fn file_stem(report: &Report, workload: usize) -> String {
    let name = &report.run.sweep().workloads[workload].name;
    let stem: String = slug(name).chars().take(60).collect();
    if stem == *name {
        stem
    } else {
        format!("{stem}+{}", workload + 1)
    }
}

impl Report<'_> {
    /// The command that deploys the overall winner.
    pub fn command(&self) -> Option<String> {
        command(self.run.sweep(), self.overall()?.0)
    }
}

impl Ranking<'_> {
    pub fn lossless_command(&self) -> Option<String> {
        let row = self.best_lossless()?;
        command(row.run.sweep(), row)
    }
}
