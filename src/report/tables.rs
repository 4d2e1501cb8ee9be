//! The CSV files.

use anyhow::Result;
use serde_json::Value;

use crate::conclude::frontier::{Frontier, Point};
use crate::conclude::{Ranking, Row};
use crate::config::Sweep;
use crate::domain::text;
use crate::domain::{Load, Metric, Trial};
use crate::report::cells::Cells;
use crate::report::cells::number;
use crate::report::cells::swept_cells;
use crate::report::subject::Report;
use crate::store::Run;

/// The same for every run with the same budget, whatever was measured.
pub fn metric_names(sweep: &Sweep) -> Vec<String> {
    let flow = [
        "request_throughput",
        "request_goodput",
        "output_throughput",
        "total_token_throughput",
    ];
    let statistics = ["mean", "median", "std", "p90", "p95", "p99"];
    let latencies = Metric::ALL
        .into_iter()
        .flat_map(|metric| statistics.map(|statistic| format!("{statistic}_{}_ms", metric.name())));
    let budgeted = sweep
        .workloads
        .iter()
        .flat_map(|workload| &workload.slo.limits)
        .map(|limit| limit.pooled().column());
    let rest = [
        "mean_input_tokens",
        "mean_output_tokens",
        "acceptance_length",
        "mean_power_w",
        "p99_send_lag_ms",
        "mean_concurrency",
        "cache_hit_pct",
    ];
    let names = flow
        .map(str::to_owned)
        .into_iter()
        .chain(latencies)
        .chain(budgeted)
        .chain(rest.map(str::to_owned));
    names
        .collect::<indexmap::IndexSet<_>>()
        .into_iter()
        .collect()
}

/// A spreadsheet would run text that begins like a formula, so an apostrophe goes before it.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text)
            if text.trim_start().starts_with(['=', '+', '-', '@'])
                || text.starts_with(['\t', '\r']) =>
        {
            format!("'{text}")
        }
        other => text::word(other),
    }
}

pub fn csv<'a>(columns: impl IntoIterator<Item = &'a String>, rows: &[Cells]) -> Result<String> {
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(columns.into_iter().map(|name| cell(&name.as_str().into())))?;
    rows.iter()
        .try_for_each(|row| table.write_record(row.values().map(cell)))?;
    Ok(String::from_utf8(table.into_inner()?)?)
}

pub fn results(report: &Report) -> Result<String> {
    let rows = report.rows();
    csv(rows.iter().take(1).flat_map(Cells::keys), &rows)
}

/// There is none without a baseline and a winner.
pub fn changes(report: &Report) -> Result<Option<String>> {
    let mut rows = Vec::new();
    for ranking in &report.rankings {
        let steps = ranking.steps.iter().enumerate();
        rows.extend(steps.map(|(place, step)| step.cells(place, &ranking.workload.name)));
    }
    if_any(&rows)
}

pub fn frontier(frontier: &Frontier, workload: &str) -> Vec<Cells> {
    let mut rows = Vec::new();
    for line in &frontier.lines {
        rows.extend(line.points.iter().map(|point| {
            let cells = [
                ("gpu", line.gpu.clone().into()),
                ("candidate", line.candidate.as_str().into()),
                ("workload", workload.into()),
                ("concurrency", point.users.into()),
                ("output_tokens_per_s_per_user", number(Some(point.per_user))),
                ("output_tokens_per_s_per_gpu", number(Some(point.per_gpu))),
                ("cost_per_million_tokens", number(point.cost)),
                ("is_best", point.is_best.into()),
            ];
            cells.map(|(name, value)| (name.to_owned(), value)).into()
        }));
    }
    rows
}

pub fn if_any(rows: &[Cells]) -> Result<Option<String>> {
    rows.first()
        .map(|first| csv(first.keys(), rows))
        .transpose()
}

/// The rate that a trial was asked to offer. A closed loop has none, and full load is `inf`.
pub fn request_rate(trial: &Trial) -> Value {
    match trial.plan.load {
        Load::Rate(rate) => number(Some(rate)),
        Load::Saturate(_) => "inf".into(),
        Load::Users(_) => Value::Null,
    }
}

pub fn trials(run: &Run) -> Result<String> {
    const LEADING: [&str; 4] = ["request_rate", "verdict", "completed", "failed"];
    const CLOSING: [&str; 11] = [
        "trial",
        "purpose",
        "max_concurrency",
        "judged",
        "cancelled",
        "duration_s",
        "server_prompt_tokens",
        "note",
        "mean_conversations",
        "output_tokens_per_s_per_user",
        "cost_per_million_tokens",
    ];
    let sweep = run.sweep();
    let (keys, metrics) = (sweep.swept_keys(), metric_names(sweep));
    let owned = |names: &[&str]| {
        names
            .iter()
            .map(|name| (*name).to_owned())
            .collect::<Vec<_>>()
    };
    let swept = keys.iter().map(|key| super::cells::column(key)).collect();
    let columns = [
        owned(&["candidate", "workload"]),
        swept,
        owned(&LEADING),
        metrics.clone(),
        owned(&CLOSING),
    ]
    .concat();
    let mut rows = Vec::new();
    for (index, (candidate, state)) in sweep.candidates.iter().zip(&run.states).enumerate() {
        let row = Row::new(run, index, 0);
        for (place, trial) in state.trials.iter().enumerate() {
            let point = Point::of_trial(trial, row.gpus(), row.price());
            let workload = sweep
                .workloads
                .get(trial.plan.workload)
                .map(|workload| workload.name.as_str());
            let mut values: Vec<Value> = vec![candidate.id.as_str().into(), workload.into()];
            values.extend(swept_cells(&keys, candidate).into_values());
            values.extend([
                request_rate(trial),
                trial.judgement.verdict.name().into(),
                trial.completed.into(),
                trial.failed.into(),
            ]);
            values.extend(
                metrics
                    .iter()
                    .map(|name| number(trial.metrics.get(name).copied())),
            );
            let superseded =
                (place < state.superseded).then(|| "superseded by a later start".to_owned());
            values.extend([
                trial.number.into(),
                serde_json::to_value(trial.plan.purpose)?,
                trial.plan.load.in_flight().into(),
                trial.judgement.judged.into(),
                trial.cancelled.into(),
                number(Some(trial.duration_s)),
                number(trial.counts.prompt_tokens),
                superseded.or(trial.note.clone()).into(),
                number(trial.metrics.get("mean_conversations").copied()),
                number(point.map(|it| it.per_user)),
                number(point.and_then(|it| it.cost)),
            ]);
            rows.push(columns.iter().cloned().zip(values).collect());
        }
    }
    csv(&columns, &rows)
}

impl Report<'_> {
    pub fn rows(&self) -> Vec<Cells> {
        let (keys, metrics) = (
            self.run.sweep().swept_keys(),
            metric_names(self.run.sweep()),
        );
        let cells = |ranking: &Ranking| {
            ranking
                .rows
                .iter()
                .map(|row| row.cells(&ranking.workload.name, &keys, &metrics))
                .collect::<Vec<_>>()
        };
        self.rankings.iter().flat_map(cells).collect()
    }
}
