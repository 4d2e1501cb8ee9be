//! `plan`: what a sweep would do. The same each time, and without the network.

mod expected;
mod traffic;

use std::path::Path;

use serde_json::{Value, json};

use super::console;
use super::exit::Outcome;
use super::run::SweepFile;
use crate::config::{self, Sweep, Target};
use crate::domain::{Loads, text};
use crate::rate::Strategy;
use crate::server::{Pool, check_program, display_command, strange_flags};

use crate::domain::Candidate;
use crate::policy::{Outlook, expected_duration_s};
use crate::run::Prepared;
use crate::run::prepare;

fn search_settings(sweep: &Sweep) -> Vec<(&'static str, String)> {
    let listed = |values: Vec<String>| values.join(", ");
    let loads = match &sweep.search.loads {
        Loads::AnyRate => ("rates", "auto".to_owned()),
        Loads::Rates { rates, saturate } => (
            "rates",
            listed(
                rates
                    .iter()
                    .map(f64::to_string)
                    .chain(saturate.then(|| "inf".to_owned()))
                    .collect(),
            ),
        ),
        Loads::AnyUsers => ("concurrency", "auto".to_owned()),
        Loads::Users(users) => (
            "concurrency",
            listed(users.iter().map(u32::to_string).collect()),
        ),
    };
    vec![
        loads,
        (
            "strategy",
            if sweep.auto.is_some() {
                "auto"
            } else if sweep.search.strategy == Strategy::Guided {
                "guided"
            } else {
                "grid"
            }
            .to_owned(),
        ),
        ("reuse-server", sweep.reuse_server.to_string()),
        (
            "tolerance",
            format!("{}%", text::figure(100.0 * sweep.search.tolerance)),
        ),
        ("max-trial-time", text::duration(sweep.search.max_trial_s)),
        (
            "time-limit",
            sweep.time_limit_s.map_or("none".to_owned(), text::duration),
        ),
        ("seed", sweep.search.seed.to_string()),
    ]
}

/// How many servers can run at a time. What this machine lacks goes into the warnings.
fn slots(sweep: &mut Sweep, pool: &Pool) -> usize {
    if let Some(jobs) = sweep.max_jobs() {
        jobs
    } else {
        sweep.warnings.extend(pool.warning.clone());
        // A plan is often checked on another machine than the one that runs it.
        sweep
            .warnings
            .extend(check_program(sweep).err().map(|error| error.to_string()));
        pool.slots(
            sweep
                .candidates
                .iter()
                .filter(|candidate| candidate.invalid.is_none())
                .map(|candidate| candidate.gpus())
                .max()
                .unwrap_or(1),
        )
    }
}

fn command_line(sweep: &Sweep, candidate: &Candidate) -> String {
    match &sweep.target {
        Target::Url(endpoint) => format!("the running server at {}", endpoint.url),
        _ => display_command(sweep, candidate),
    }
}

fn candidate_lines(prepared: &Prepared) -> Vec<String> {
    let (sweep, mut lines) = (&prepared.sweep, Vec::new());
    lines.push(format!(
        "\n{}",
        text::count(
            sweep.candidates.len(),
            if sweep.auto.is_some() {
                "first candidate"
            } else {
                "candidate"
            }
        )
    ));
    lines.extend(
        sweep
            .candidates
            .iter()
            .map(|candidate| match &candidate.invalid {
                Some(reason) => format!("  {}\n    invalid: {reason}", candidate.id),
                None => {
                    let memory =
                        expected::line(prepared, candidate).map(|line| format!("\n    {line}"));
                    format!(
                        "  {}\n    {}{}",
                        candidate.id,
                        command_line(sweep, candidate),
                        memory.unwrap_or_default()
                    )
                }
            }),
    );
    lines
}

pub async fn plan(file: SweepFile, json: bool) -> Outcome {
    let mut prepared = prepare(config::load(&file.file, &file.set)?, false).await?;
    let pool = Pool::for_planning(&prepared.sweep)?;
    prepared.fit_to(&pool);
    let mut sweep = prepared.sweep.clone();
    // The plan is still printed, since it says what each candidate lacks.
    let validity = sweep.check_any_valid();
    sweep.warnings.extend(strange_flags(&sweep));
    let slots = slots(&mut sweep, &pool);
    let outlook = Outlook::of(&sweep, Path::new("results"), slots);
    sweep.warnings.extend(outlook.warning);
    sweep.warnings.iter().for_each(console::warn);
    let (short_s, long_s) = expected_duration_s(&sweep, slots, outlook.launches);
    let mut sections = Vec::new();
    for (named, workload) in sweep.workloads.iter().zip(&prepared.workloads) {
        let title = if sweep.workloads.len() > 1 {
            format!("Workload {}", named.name)
        } else {
            "Workload".to_owned()
        };
        sections.push((title, traffic::settings(named, workload.as_ref())));
    }
    let searching = search_settings(&sweep)
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value));
    sections.push(("Search".to_owned(), searching.collect()));
    let command = |candidate| command_line(&sweep, candidate);
    if json {
        let object = |settings: &[(String, String)]| {
            settings
                .iter()
                .map(|(name, value)| (name.replace([' ', '-'], "_"), value.clone()))
                .collect::<Value>()
        };
        let candidates = sweep.candidates.iter().map(|it| json!({"candidate": it.id, "swept": it.swept, "gpus": it.gpus(), "invalid": it.invalid, "command": command(it), "expected": expected::json(&prepared, it)}));
        let plan = json!({
            "model": sweep.model,
            "simulated": sweep.is_simulated(),
            "workloads": sweep.workloads.iter().zip(&sections).map(|(named, (_, settings))| (named.name.clone(), object(settings))).collect::<Value>(),
            "search": object(&sections[sweep.workloads.len()].1),
            "candidates": candidates.collect::<Vec<_>>(),
            "launches": outlook.launches,
            "auto": expected::auto_json(&prepared),
            "expected_duration_s": [short_s, long_s],
            "warnings": sweep.warnings,
        });
        return console::result(format!("{plan:#}")).and_then(|exit| Ok(validity.map(|()| exit)?));
    }
    let mut lines = vec![format!(
        "Model: {}{}",
        sweep.model,
        if sweep.is_simulated() {
            " (SIMULATED)"
        } else {
            ""
        }
    )];
    for (title, settings) in sections {
        lines.push(format!("\n{title}"));
        lines.extend(
            settings
                .iter()
                .map(|(name, value)| format!("  {:<15} {value}", format!("{name}:"))),
        );
    }
    lines.extend(candidate_lines(&prepared));
    let valid = sweep
        .candidates
        .iter()
        .filter(|candidate| candidate.invalid.is_none());
    if outlook.launches < valid.count() {
        lines.push(format!(
            "\nSharing servers, they need {}. The best then gets a dedicated server.",
            text::count(outlook.launches, "start")
        ));
    }
    lines.extend(expected::auto_lines(&prepared));
    let (short, long, servers) = (
        text::duration(short_s),
        text::duration(long_s),
        text::count(slots.max(1), "server"),
    );
    lines.push(format!(
        "\nEstimated duration: {short} to {long}, with {servers} at a time. It depends on \
         how long starts and requests take."
    ));
    console::result(lines.join("\n")).and_then(|exit| Ok(validity.map(|()| exit)?))
}
