//! `plan`: what a sweep would do. The same each time, and without the network.

mod expected;

use std::path::Path;

use serde_json::{Value, json};

use super::console;
use super::exit::Outcome;
use super::run::SweepFile;
use crate::config::{self, NamedWorkload, Sweep, Target};
use crate::domain::{Loads, text};
use crate::rate::Strategy;
use crate::server::{Pool, check_program, display_command, strange_flags};
use crate::stats::sample::{mean, quantile};
use crate::tune::{Outlook, expected_duration_s, prepare};
use crate::workload::Workload;
use crate::workload::dataset::{Dataset, Row};

const AT_START: &str = "checked at start";

fn distribution(dataset: &Dataset, length: fn(&Row) -> u32) -> String {
    let mut lengths: Vec<f32> = dataset.rows.iter().map(|row| length(row) as f32).collect();
    let average = mean(lengths.iter().map(|length| f64::from(*length))).unwrap_or(0.0);
    let marks = [
        ("min", 0.0),
        ("median", 0.5),
        ("p90", 0.9),
        ("p99", 0.99),
        ("max", 1.0),
    ];
    let marks = marks
        .map(|(name, share)| format!("{name} {:.0}", quantile(&mut lengths, share).unwrap_or(0.0)));
    format!("{}; mean {average:.1}", marks.join(", "))
}

fn workload_settings(
    named: &NamedWorkload,
    workload: Option<&Workload>,
) -> Vec<(&'static str, String)> {
    let spec = &named.spec;
    let mut settings = match (
        workload.and_then(Workload::dataset),
        workload.and_then(Workload::budget),
    ) {
        (Some(dataset), _) => vec![
            ("dataset", dataset.summary()),
            ("input tokens", distribution(dataset, |row| row.input)),
            ("output tokens", distribution(dataset, |row| row.output)),
        ],
        (_, Some(budget)) => vec![("token budget", format!("{budget} = {}", budget.longest()))],
        _ => vec![("token budget", format!("{spec}; {AT_START}"))],
    };
    if let Some(dataset) = workload.and_then(Workload::dataset) {
        let span_s = dataset
            .rows
            .last()
            .zip(dataset.rows.first())
            .map_or(0.0, |(last, first)| last.at_s - first.at_s);
        settings.extend((span_s > 0.0).then(|| {
            (
                "recorded",
                format!(
                    "over {}, at {} req/s",
                    text::duration(span_s),
                    text::figure(dataset.rows.len() as f64 / span_s)
                ),
            )
        }));
    }
    settings.push((
        "context",
        named
            .context
            .map_or(AT_START.to_owned(), |context| context.to_string()),
    ));
    let groups = text::count(spec.prefix_groups as usize, "prefix group");
    settings.extend((spec.asked_hit_pct() > 0.0).then(|| {
        (
            "cache hits",
            format!("{}%, in {groups}", spec.asked_hit_pct()),
        )
    }));
    settings.extend(workload.map(|workload| ("api", workload.api().route().to_owned())));
    settings.extend([
        ("arrivals", spec.arrivals.to_string()),
        ("ignore-eos", spec.ignore_eos.to_string()),
    ]);
    settings.extend(
        (!spec.extra_body.is_empty()).then(|| ("extra body", json!(spec.extra_body).to_string())),
    );
    settings.push((
        "budget",
        format!(
            "{}; at most {}% errors",
            named.slo,
            text::figure(100.0 * named.slo.error_rate)
        ),
    ));
    settings
}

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

pub async fn plan(file: SweepFile, json: bool) -> Outcome {
    let mut prepared = prepare(config::load(&file.file, &file.set)?, false).await?;
    let pool = Pool::for_planning(&prepared.sweep)?;
    prepared.fit_to(&pool);
    let mut sweep = prepared.sweep.clone();
    sweep.warnings.extend(strange_flags(&sweep));
    let slots = if let Some(slurm) = &sweep.slurm {
        slurm.max_jobs
    } else {
        sweep.warnings.extend(pool.warning.clone());
        // A plan is often checked on another machine than the one that runs it.
        sweep
            .warnings
            .extend(check_program(&sweep).err().map(|error| error.to_string()));
        pool.slots(
            sweep
                .candidates
                .iter()
                .filter(|candidate| candidate.invalid.is_none())
                .map(|candidate| candidate.gpus())
                .max()
                .unwrap_or(1),
        )
    };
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
        sections.push((title, workload_settings(named, workload.as_ref())));
    }
    sections.push(("Search".to_owned(), search_settings(&sweep)));
    let command = |candidate| match &sweep.target {
        Target::Url(endpoint) => format!("the running server at {}", endpoint.url),
        _ => display_command(&sweep, candidate),
    };
    if json {
        let object = |settings: &[(&str, String)]| {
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
            "search": object(&search_settings(&sweep)),
            "candidates": candidates.collect::<Vec<_>>(),
            "launches": outlook.launches,
            "auto": expected::auto_json(&prepared),
            "expected_duration_s": [short_s, long_s],
            "warnings": sweep.warnings,
        });
        return console::result(format!("{plan:#}"));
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
                .map(|(name, value)| format!("  {:<16}{value}", format!("{name}:"))),
        );
    }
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
                        expected::line(&prepared, candidate).map(|line| format!("\n    {line}"));
                    format!(
                        "  {}\n    {}{}",
                        candidate.id,
                        command(candidate),
                        memory.unwrap_or_default()
                    )
                }
            }),
    );
    let valid = sweep
        .candidates
        .iter()
        .filter(|candidate| candidate.invalid.is_none());
    if outlook.launches < valid.count() {
        lines.push(format!(
            "\nThey are screened on {}. Each finalist then gets its own.",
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
    console::result(lines.join("\n"))
}
