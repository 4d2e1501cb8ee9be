//! `report.html`: one file that works offline.

use anyhow::{Context, Result};
use minijinja::Environment;
use serde_json::{Value, json};

use super::curves::Curves;
use super::heat::HeatMap;
use super::plot::Plot;
use super::prose::{figure, interval, rank};
use super::ranking::Ranking;
use super::row::{Row, swept_cells};
use super::summary::{Summary, date};
use crate::domain::{Purpose, Status, text};
use crate::store::Run;
use crate::vllm::flags;

fn table_row(row: &Row, keys: &[&str], place: usize) -> Value {
    let number = |value: Option<f64>| json!({"text": figure(value), "order": value});
    let swept = swept_cells(keys, row.candidate).into_values();
    let swept = swept.map(|value| json!({"text": if value.is_null() { String::new() } else { flags::word(&value) }, "order": value.as_f64()}));
    json!({
        "place": place,
        "rank": rank(row),
        "id": row.candidate.id,
        "status": row.status.name(),
        "tied": row.tied,
        "swept": swept.collect::<Vec<_>>(),
        "figures": [
            number(row.rate()),
            {"text": interval(row), "order": row.interval().map(|(low, _)| low)},
            number(row.rate_per_gpu()),
            number(row.tokens_per_gpu()),
        ],
        "limited_by": row.estimate.as_ref().and_then(|estimate| estimate.limited_by).map_or("", |limit| limit.name()),
        "basis": row.estimate.as_ref().map_or("", |estimate| estimate.basis.name()),
        "note": row.note,
    })
}

fn section(summary: &Summary, ranking: &Ranking, curves: &Curves) -> Value {
    let sweep = summary.run.sweep();
    let keys = sweep.swept_keys();
    json!({
        "name": ranking.workload.name,
        "headline": ranking.headline(),
        "won": ranking.winner().is_some(),
        "conditions": ranking.conditions(),
        "facts": ranking.facts(),
        "command": ranking.winner().and_then(|winner| super::best::command(sweep, winner)),
        "rows": ranking.rows.iter().enumerate().map(|(place, row)| table_row(row, &keys, place)).collect::<Vec<_>>(),
        "heat": HeatMap::of(sweep, ranking).filter(|map| map.scale.1 > 0.0),
        "plots": (!curves.curves.is_empty()).then(|| [Plot::latency(curves), Plot::frontier(curves)]),
    })
}

/// Every candidate that failed or had a fault, once.
fn failures(summary: &Summary) -> Vec<Value> {
    let mut failures = indexmap::IndexMap::new();
    for row in summary.rankings.iter().flat_map(|ranking| &ranking.rows) {
        let fault = row.state.failure.as_ref().or(row.state.faults.last());
        if let Some(message) = (row.status == Status::Failed)
            .then_some(&row.note)
            .or(fault.map(|fault| &fault.message))
        {
            let log = fault.and_then(|fault| fault.log_excerpt.as_ref());
            let failure = json!({"id": row.candidate.id, "recovered": row.status != Status::Failed, "message": message, "log": log});
            failures.entry(&row.candidate.id).or_insert(failure);
        }
    }
    failures.into_values().collect()
}

fn time_spent(run: &Run) -> Value {
    let trials = |confirming: bool| {
        let all = run.states.iter().flat_map(|state| &state.trials);
        all.filter(|trial| (trial.plan.purpose == Purpose::Confirm) == confirming)
            .map(|trial| trial.duration_s)
            .sum::<f64>()
    };
    let (total, starting) = run
        .states
        .iter()
        .fold((0.0, 0.0), |(total, starting), state| {
            (total + state.server_s, starting + state.starting_s)
        });
    let parts = [
        (text::count(run.starts(), "server start"), starting),
        ("trials of the search".to_owned(), trials(false)),
        ("confirming".to_owned(), trials(true)),
        (
            "warming up, resetting, fitting and stopping".to_owned(),
            total - starting - trials(false) - trials(true),
        ),
    ];
    let part = |(what, seconds): (String, f64)| json!({"what": what, "time": text::duration(seconds.max(0.0)), "percent": (100.0 * seconds.max(0.0) / total.max(1e-9)).round()});
    json!({"server": text::duration(total), "wall": text::duration(run.wall_s), "parts": parts.map(part)})
}

pub fn render(summary: &Summary, curves: &[Curves]) -> Result<String> {
    let (run, sweep) = (summary.run, summary.run.sweep());
    let context = json!({
        "name": sweep.name,
        "model": sweep.model,
        "date": date(run.created_at),
        "source": summary.source(),
        "simulated": summary.is_simulated(),
        "overall": summary.overall_line(),
        "overall_command": summary.command(),
        "warnings": summary.warnings,
        "keys": sweep.swept_keys(),
        "sections": summary.rankings.iter().zip(curves).map(|(ranking, curves)| section(summary, ranking, curves)).collect::<Vec<_>>(),
        "failures": failures(summary),
        "time": time_spent(run),
        "command": run.header.command,
        "seed": sweep.search.seed.to_string(),
        "set_up": summary.set_up().into_iter().filter(|(_, value)| value.is_some()).collect::<Vec<_>>(),
        "style": include_str!("page/report.css"),
        "script": include_str!("page/report.js"),
    });
    // The name's ending is what switches HTML escaping on.
    let page = Environment::new().render_named_str(
        "report.html",
        include_str!("page/report.html"),
        minijinja::value::Serde(&context),
    );
    page.context("cannot render report.html")
}
