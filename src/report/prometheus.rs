//! The result as a text file for node_exporter's textfile collector.

use std::collections::BTreeMap;

use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::domain::{Ending, Status};
use crate::estimate::Outcome;
use crate::report::subject::Report;

fn label(name: &str, value: &str) -> String {
    format!(
        "{name}=\"{}\"",
        value
            .replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('\n', r"\n")
    )
}

type Pick = fn(&Ranking) -> Option<f64>;

/// Each gauge that has a sample for every workload: its name, its help and its value.
const BY_WORKLOAD: [(&str, &str, Pick); 8] = [
    (
        "recommended_rate",
        "Requests a second to deploy one replica at.",
        |ranking| ranking.winner()?.recommended,
    ),
    (
        "max_rate",
        "The winner's capacity in requests a second.",
        |ranking| ranking.winner()?.rate(),
    ),
    (
        "max_rate_low",
        "The lower end of its 90% interval.",
        |ranking| Some(ranking.winner()?.interval()?.0),
    ),
    (
        "max_rate_high",
        "The upper end of its 90% interval.",
        |ranking| Some(ranking.winner()?.interval()?.1),
    ),
    (
        "rate_per_gpu",
        "The winner's capacity for each GPU.",
        |ranking| ranking.winner().and_then(Row::rate_per_gpu),
    ),
    (
        "replicas_needed",
        "Replicas for the target rate.",
        |ranking| Some(ranking.sizing()?.replicas? as f64),
    ),
    (
        "has_winner",
        "1 if a candidate meets the budget.",
        |ranking| Some(ranking.winner().is_some().into()),
    ),
    (
        "failed_candidates",
        "Candidates that could not be measured.",
        |ranking| {
            Some(
                ranking
                    .rows
                    .iter()
                    .filter(|row| row.status == Status::Failed)
                    .count() as f64,
            )
        },
    ),
];

pub fn text_file(report: &Report) -> String {
    let (run, mut text) = (report.run, String::new());
    let sweep = label("sweep", &run.sweep().name);
    let mut gauge = |name: &str, help: &str, samples: Vec<(String, f64)>| {
        text += &format!("# HELP servetune_{name} {help}\n# TYPE servetune_{name} gauge\n");
        text.extend(
            samples
                .iter()
                .map(|(labels, value)| format!("servetune_{name}{{{sweep}{labels}}} {value}\n")),
        );
    };
    let workload = |ranking: &Ranking| format!(",{}", label("workload", &ranking.workload.name));
    for (name, help, pick) in BY_WORKLOAD {
        gauge(
            name,
            help,
            report
                .rankings
                .iter()
                .filter_map(|ranking| Some((workload(ranking), pick(ranking)?)))
                .collect(),
        );
    }
    // The winner is a label of its own gauge only, so that a new winner does not begin a new series of rates.
    let winner = |ranking: &Ranking| {
        Some((
            format!(
                "{},{}",
                workload(ranking),
                label("candidate", &ranking.winner()?.candidate.id)
            ),
            1.0,
        ))
    };
    gauge(
        "winner_info",
        "Names the winner.",
        report.rankings.iter().filter_map(winner).collect(),
    );
    if let Some(comparison) = &report.comparison {
        let outcomes = [
            ("regression", Outcome::Regression),
            ("inconclusive", Outcome::Inconclusive),
            ("no_regression", Outcome::NoRegression),
        ];
        let outcomes = outcomes.map(|(name, outcome)| {
            (
                format!(",{}", label("outcome", name)),
                (comparison.outcome == outcome).into(),
            )
        });
        gauge(
            "comparison_outcome",
            "1 for the outcome against the reference run.",
            outcomes.into(),
        );
        gauge(
            "comparison_change_pct",
            "The change of the rate since the reference run.",
            comparison
                .change_pct
                .iter()
                .map(|change| (String::new(), *change))
                .collect(),
        );
        // A series must not stand twice, and several workloads may have the same cause.
        let causes: BTreeMap<String, f64> = comparison
            .causes
            .iter()
            .rev()
            .map(|cause| (format!(",{}", label("part", cause.part)), cause.change_pct))
            .collect();
        gauge(
            "comparison_cause_change_pct",
            "The change of a part that became worse.",
            causes.into_iter().collect(),
        );
    }
    let whole_run = [
        (
            "simulated",
            "1 if the figures come from the simulator.",
            report.is_simulated().into(),
        ),
        (
            "run_complete",
            "1 if the run ended with nothing left to do.",
            (run.ending == Some(Ending::Complete)).into(),
        ),
        (
            "run_timestamp_seconds",
            "When the run last wrote to its journal.",
            run.updated_at.round(),
        ),
        (
            "run_duration_seconds",
            "The run's wall time.",
            run.wall_s.round(),
        ),
    ];
    whole_run
        .into_iter()
        .for_each(|(name, help, value)| gauge(name, help, vec![(String::new(), value)]));
    text
}
