//! The result in a few lines: for the terminal, and as Markdown.

use comfy_table::{Table, presets};

use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::domain::text;
use crate::domain::text::date;
use crate::report::subject::Report;

/// Columns without lines between them.
pub fn plain_table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    table.trim_fmt()
}

pub fn figure(value: Option<f64>) -> String {
    value.map(text::figure).unwrap_or_default()
}

pub fn interval(row: &Row) -> String {
    row.interval()
        .map(|(low, high)| format!("{} to {}", text::figure(low), text::figure(high)))
        .unwrap_or_default()
}

/// A tie with the best is marked with `=`.
pub fn rank(row: &Row) -> String {
    let mark = if row.tied == Some(true) && row.rank != Some(1) {
        " ="
    } else {
        ""
    };
    row.rank
        .map(|rank| format!("{rank}{mark}"))
        .unwrap_or_default()
}

const HEADER: [&str; 7] = [
    "rank",
    "candidate",
    "max req/s",
    "90% interval",
    "req/s/GPU",
    "out tok/s/GPU",
    "limited by",
];

/// The first rows, and a line about the others.
fn top_rows(ranking: &Ranking, most: usize) -> (Vec<Vec<String>>, String) {
    let cells = |row: &Row| {
        let limit = row
            .estimate
            .as_ref()
            .and_then(|estimate| estimate.limited_by)
            .map(|limit| limit.name().to_owned());
        let (rank, last) = match row.rank {
            Some(_) if row.found_on.is_some() => {
                (rank(row), limit.unwrap_or_default() + " (shared server)")
            }
            Some(_) => (rank(row), limit.unwrap_or_default()),
            None if row.estimate.is_some() && row.state.starts == 0 => {
                (row.status.name().to_owned(), "(predicted)".to_owned())
            }
            None => (row.status.name().to_owned(), text::excerpt(&row.note, 60)),
        };
        vec![
            rank,
            row.candidate.id.clone(),
            figure(row.rate()),
            interval(row),
            figure(row.rate_per_gpu()),
            figure(row.tokens_per_gpu()),
            last,
        ]
    };
    let hidden = ranking.rows.len().saturating_sub(most);
    let tied = ranking
        .rows
        .iter()
        .take(most)
        .skip(1)
        .any(|row| row.tied == Some(true));
    let remarks = [
        tied.then(|| "`=` is tied with the best.".to_owned()),
        (hidden > 0).then(|| format!("{hidden} more in results.csv.")),
    ];
    (
        ranking.rows.iter().take(most).map(cells).collect(),
        remarks.into_iter().flatten().collect::<Vec<_>>().join(" "),
    )
}

fn one_line(text: &str) -> String {
    text::excerpt(text, 1200)
}

fn workload_line(report: &Report, ranking: &Ranking) -> String {
    let name = if report.rankings.len() > 1 {
        format!(" {}", ranking.workload.name)
    } else {
        String::new()
    };
    format!("Workload{name}: {}", ranking.conditions())
}

pub fn terminal(report: &Report) -> String {
    let mut lines = Vec::new();
    for ranking in &report.rankings {
        lines.push(ranking.headline());
        lines.extend(
            ranking
                .facts()
                .iter()
                .map(|(label, fact)| format!("  {label}: {}", one_line(fact))),
        );
        lines.push(format!("  {}", one_line(&workload_line(report, ranking))));
        lines.push(format!("  Source: {}", one_line(&report.source())));
        let (rows, remark) = top_rows(ranking, 20);
        lines.extend([String::new(), plain_table(&HEADER, rows)]);
        lines.extend((!remark.is_empty()).then(|| format!(" {remark}")));
        lines.push(String::new());
    }
    lines.extend(report.overall_line());
    lines.push(format!(
        "Report: {}",
        report.out.join("report.html").display()
    ));
    lines.extend(report.command().map(|command| format!("\n{command}")));
    lines.join("\n")
}

/// Keeps text from being read as Markdown, HTML or a mention.
fn literal(text: &str) -> String {
    let escape = |c: char| match c {
        '<' => "&lt;".to_owned(),
        '&' => "&amp;".to_owned(),
        '\\' | '`' | '*' | '[' | ']' | '|' | '~' | '@' | '#' => format!("\\{c}"),
        _ => c.to_string(),
    };
    one_line(text).chars().map(escape).collect()
}

pub fn markdown(report: &Report) -> String {
    let run = report.run;
    let mut lines = vec![format!("## {}\n", literal(&run.sweep().name))];
    let simulated = if report.is_simulated() {
        "SIMULATED. "
    } else {
        ""
    };
    let decisions = report.rankings.iter().map(|ranking| {
        let scope = match (report.rankings.len(), ranking.winner()) {
            (1, _) => String::new(),
            (_, None) => format!("For {}: ", ranking.workload.name),
            (_, Some(row)) => format!(
                "For {} alone, with {}: ",
                ranking.workload.name, row.candidate.id
            ),
        };
        scope + &ranking.decision().replace('`', "")
    });
    let paragraphs = report.overall_line().into_iter().chain(decisions);
    lines.extend(paragraphs.map(|text| format!("{simulated}{}\n", literal(&text))));
    if let Some(comparison) = &report.comparison {
        lines.push(format!(
            "Against the reference run {}:\n",
            literal(&comparison.reference)
        ));
        lines.extend(
            comparison
                .verdicts
                .iter()
                .map(|verdict| format!("**{}**\n", literal(verdict))),
        );
        lines.extend(
            comparison
                .reasons()
                .iter()
                .map(|reason| format!("{}.\n", literal(reason))),
        );
    }
    lines.push(format!(
        "{}. {}. {}.\n",
        literal(&run.sweep().model),
        literal(&report.source()),
        date(run.created_at)
    ));
    for ranking in &report.rankings {
        lines.push(format!("**{}**\n", ranking.headline()));
        lines.extend(
            ranking
                .facts()
                .iter()
                .map(|(label, fact)| format!("- {label}: {}", literal(fact))),
        );
        lines.push(format!("- {}\n", literal(&workload_line(report, ranking))));
        let (rows, remark) = top_rows(ranking, 5);
        lines.push(format!(
            "| {} |\n{}|",
            HEADER.join(" | "),
            "|---".repeat(HEADER.len())
        ));
        lines.extend(rows.iter().map(|row| {
            format!(
                "| {} |",
                row.iter()
                    .map(|cell| literal(cell))
                    .collect::<Vec<_>>()
                    .join(" | ")
            )
        }));
        lines.push(if remark.is_empty() {
            remark
        } else {
            format!("\n{remark}\n")
        });
    }
    // An indented block, which no text inside it can close.
    lines.extend(report.command().map(|command| {
        format!(
            "Deploy with:\n\n    {}\n",
            command.replace(['\n', '\r'], "\n    ")
        )
    }));
    lines.extend(
        report
            .warnings()
            .iter()
            .map(|warning| format!("> Warning: {}\n", literal(warning))),
    );
    lines.join("\n")
}
