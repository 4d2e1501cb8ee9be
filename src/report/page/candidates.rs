//! The page's rows: each candidate, with its trials and the end of its log.

use serde_json::{Value, json};

use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::domain::{Purpose, Slo, Trial, text};
use crate::report::cells::swept_cells;
use crate::report::prose::{figure, interval, rank};
use crate::store::Run;
use crate::store::read_log;

/// Enough to show how a server ended, and little enough for 200 of them.
const LOG_LINES: usize = 8;
const LOG_LINE_CHARS: usize = 240;

fn outcome(trial: &Trial) -> &'static str {
    let judgement = &trial.judgement;
    if judgement.within_budget() {
        "within"
    } else if judgement.erring {
        "errors"
    } else if judgement.growing {
        "queue grew"
    } else if judgement.judged == 0 {
        "too short"
    } else {
        "over"
    }
}

pub fn trials(row: &Row, ranking: &Ranking) -> Vec<Value> {
    let line = |(place, trial): (usize, &Trial)| {
        let purpose = match trial.plan.purpose {
            _ if place < row.state.superseded => "earlier server",
            Purpose::Alone => "alone",
            Purpose::Confirm => "confirmation",
            Purpose::WarmUp | Purpose::Calibrate | Purpose::Decide => "search",
        };
        let seen = |column: String| {
            trial
                .metrics
                .get(&column)
                .map(|ms| text::duration(ms / 1e3))
        };
        json!({
            "number": trial.number,
            "purpose": purpose,
            "load": trial.plan.load.to_string(),
            "arrived": text::figure(trial.judgement.arrival_rate),
            "requests": trial.judgement.judged,
            "duration": text::duration(trial.duration_s),
            "seen": columns(&ranking.workload.slo).into_iter().map(|(_, column)| seen(column).unwrap_or_default()).collect::<Vec<_>>(),
            "outcome": outcome(trial),
            "note": trial.note.as_deref().filter(|_| trial.failed > 0 || trial.client_limited),
        })
    };
    row.state
        .trials
        .iter()
        .enumerate()
        .filter(|(_, trial)| trial.plan.workload == ranking.index)
        .map(line)
        .collect()
}

/// The heading of each latency in a list of trials, with its name among a trial's figures.
pub fn columns(slo: &Slo) -> Vec<(String, String)> {
    let limits = slo.limits.iter().map(|limit| (limit.key(), limit.column()));
    limits
        .chain(
            slo.limits
                .is_empty()
                .then(|| ("p99-e2el".to_owned(), "p99_e2el_ms".to_owned())),
        )
        .collect()
}

fn log_end(run: &Run, row: &Row) -> String {
    let log = read_log(
        &run.folder
            .candidate_dir(&row.candidate.id)
            .join("server.log"),
        0,
    );
    let lines = log
        .lines()
        .rev()
        .filter(|line| !line.trim().is_empty())
        .take(LOG_LINES);
    let mut lines: Vec<String> = lines
        .map(|line| text::excerpt(line, LOG_LINE_CHARS))
        .collect();
    lines.reverse();
    lines.join("\n")
}

pub fn table_row(run: &Run, ranking: &Ranking, row: &Row, keys: &[&str]) -> Value {
    let number = |value: Option<f64>| json!({"text": figure(value), "order": value});
    let swept = swept_cells(keys, row.candidate).into_values();
    let swept = swept.map(|value| json!({"text": if value.is_null() { String::new() } else { text::word(&value) }, "order": value.as_f64()}));
    let settings = row
        .candidate
        .swept
        .iter()
        .map(|(key, value)| format!("{key}: {}", text::word(value)));
    let fault = row.state.failure.as_ref().or(row.state.faults.last());
    json!({
        "rank": {"text": rank(row), "order": row.rank},
        "id": row.candidate.id,
        "status": row.status.name(),
        "tied": row.tied,
        "rate": number(row.rate()),
        "rate_per_gpu": number(row.rate_per_gpu()),
        "interval": {"text": interval(row), "order": row.interval().map(|(low, _)| low)},
        "tokens": number(row.tokens_per_gpu()),
        "swept": swept.collect::<Vec<_>>(),
        "settings": settings.collect::<Vec<_>>().join(", "),
        "limited_by": row.estimate.as_ref().and_then(|estimate| estimate.limited_by).map_or("", |limit| limit.name()),
        "basis": row.estimate.as_ref().map_or("", |estimate| estimate.basis.name()),
        "reason": ranking.reason(row),
        "trials": trials(row, ranking),
        "fault": fault.and_then(|fault| fault.log_excerpt.as_ref()),
        "log": log_end(run, row),
    })
}
