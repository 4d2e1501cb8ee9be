//! `report.html`: one file that works offline, in the order of a reader's questions.

mod candidates;

use anyhow::{Context, Result};
use minijinja::Environment;
use serde_json::{Value, json};

use super::best;
use super::charts::Charts;
use super::prose::figure;
use crate::conclude::Operation;
use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::conclude::Sizing;
use crate::domain::text::date;
use crate::domain::{Limit, Purpose, text};
use crate::report::subject::Report;
use crate::store::Run;

/// More swept keys than this get no columns of their own.
const MOST_KEY_COLUMNS: usize = 3;

fn confirmation(ranking: &Ranking, row: &Row) -> Option<Value> {
    let (trial, slo) = (row.confirmation(ranking.index)?, &ranking.workload.slo);
    let check = |limit: &Limit| {
        let ms = *trial.metrics.get(&limit.column())?;
        Some(
            json!({"name": limit.key(), "limit": text::duration(limit.max_s()), "seen": text::duration(ms / 1e3), "percent": (100.0 * ms / limit.max_ms).round()}),
        )
    };
    let failed = trial.failed as f64 / (trial.completed + trial.failed) as f64;
    let errors = json!({"name": "errors", "limit": format!("{}%", text::figure(100.0 * slo.error_rate)), "seen": trial.failed, "percent": (100.0 * failed / slo.error_rate.max(1e-9)).round()});
    Some(json!({
        "id": row.candidate.id,
        "number": trial.number,
        "requests": text::count(trial.judgement.judged, "request"),
        "duration": text::duration(trial.duration_s),
        "load": trial.plan.load.to_string(),
        "checks": slo.limits.iter().filter_map(check).chain([errors]).collect::<Vec<_>>(),
    }))
}

fn section(report: &Report, ranking: &Ranking, charts: Value, keys: &[&str]) -> Value {
    let (run, winner) = (report.run, ranking.winner());
    let shared = report
        .overall()
        .and_then(|(row, _)| ranking.row(&row.candidate.id))
        .filter(|row| row.rank != Some(1));
    let step = |step: &crate::conclude::Step| json!({"change": step.change, "rate": figure(step.rate_per_gpu), "gain": step.gain_pct.map(|gain| format!("{gain:+.0}%")), "why": step.why});
    json!({
        "name": ranking.workload.name,
        "headline": ranking.headline(),
        "decision": ranking.decision().replace('`', ""),
        "conditions": ranking.conditions(),
        "winner": winner.map(|row| &row.candidate.id),
        "command": winner.and_then(|row| best::command(run.sweep(), row)),
                "lossless_command": ranking.lossless_command(),
        "near_miss": ranking.near_miss,
        "cause": ranking.about_no_winner(),
        "advice": ranking.advice,
        "gain": ranking.gain_fact().into_iter().chain(ranking.about_servers()).chain(winner.into_iter().flat_map(|row| ranking.about_answers(row))).chain(ranking.about_untried()).collect::<Vec<_>>(),
        "steps": ranking.steps.iter().map(step).collect::<Vec<_>>(),
        "confirmations": winner.into_iter().chain(shared).filter_map(|row| confirmation(ranking, row)).collect::<Vec<_>>(),
        "proof": ranking.capacity_fact().into_iter().chain(winner.into_iter().flat_map(|row| ranking.about_load(row))).chain(winner.and(ranking.tie_fact())).collect::<Vec<_>>(),
        "cost": ranking.sizing().into_iter().flat_map(Sizing::facts).collect::<Vec<_>>(),
        "latencies": candidates::columns(&ranking.workload.slo).into_iter().map(|(heading, _)| heading).collect::<Vec<_>>(),
        "rows": ranking.rows.iter().map(|row| candidates::table_row(run, ranking, row, keys)).collect::<Vec<_>>(),
        "charts": charts,
    })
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

pub fn render(report: &Report, charts: &[Charts], deploy_files: &[&String]) -> Result<String> {
    let (run, sweep) = (report.run, report.run.sweep());
    let keys = Some(sweep.swept_keys())
        .filter(|keys| keys.len() <= MOST_KEY_COLUMNS)
        .unwrap_or_default();
    let charts: Vec<Value> = charts.iter().map(Charts::for_page).collect::<Result<_>>()?;
    let sections = report
        .rankings
        .iter()
        .zip(charts)
        .map(|(ranking, charts)| section(report, ranking, charts, &keys));
    let gate = report
        .comparison
        .as_ref()
        .map(|it| json!({"reference": it.reference, "outcome": it.outcome, "verdicts": it.verdicts, "reasons": it.reasons()}));
    let context = json!({
        "name": sweep.name,
        "model": sweep.model,
        "date": date(run.created_at),
        "source": report.source(),
        "simulated": report.is_simulated(),
        "gate": gate,
        "overall": report.overall_line(),
                "overall_command": report.command(),
        "deploy_files": deploy_files,
        "operation": Operation::of(report).map(|operation| operation.facts()),
        "warnings": report.warnings(),
        "keys": keys,
        "sections": sections.collect::<Vec<_>>(),
        "time": time_spent(run),
        "command": run.header.command,
        "seed": sweep.search.seed.to_string(),
        "set_up": report.set_up().into_iter().filter(|(_, value)| value.is_some()).collect::<Vec<_>>(),
        "style": include_str!("report.css"),
        "script": include_str!("report.js"),
    });
    // The name's ending is what switches HTML escaping on.
    let template = concat!(include_str!("parts.html"), include_str!("report.html"));
    Environment::new()
        .render_named_str("report.html", template, minijinja::value::Serde(&context))
        .context("cannot make report.html")
}
