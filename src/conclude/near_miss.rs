//! For a run without a winner: which candidate came closest, and what to try next.

use serde::Serialize;

use super::row::Row;
use crate::config::NamedWorkload;
use crate::domain::{Limit, Status, Traffic, Trial, text};
use crate::performance::{Forecast, Precision};
use crate::store::Run;

/// Chosen: with this much room over an idle server's latency, a useful rate fits the budget.
const ROOM: f64 = 1.25;

#[derive(Serialize)]
pub struct NearMiss {
    pub candidate: String,
    /// Of the limit that it misses most.
    pub over_pct: f64,
    pub miss: String,
    /// One that it would meet.
    pub budget: String,
    pub command: String,
}

/// Each limit with the least that the candidate needs of it, in milliseconds. Absent if latency was not its trouble.
fn needs(
    row: &Row,
    (named, workload): (&NamedWorkload, usize),
    traffic: Option<&Traffic>,
) -> Option<Vec<(Limit, f64)>> {
    let sound = row
        .telling_trials(workload)
        .filter(|trial| row.status == Status::OverBudget && !trial.judgement.erring);
    // One request alone is too few to go by, if there are more.
    let merit = |trial: &&Trial| {
        (
            trial.judgement.judged == 1,
            trial.judgement.budget_share.unwrap_or(f64::MAX).to_bits(),
        )
    };
    let best = sound.min_by_key(merit)?;
    // A short trial may have been lucky, where the performance model knows that the long run is not.
    let fit = row.state.finding(workload)?.fit.as_ref();
    let idle = fit.zip(traffic).map(|(fit, traffic)| {
        Forecast::new(&named.slo, traffic, fit, Precision::Rough)
            .latencies(fit, 0.02 / best.judgement.mean_e2el_s.max(1e-3))
    });
    let need = |(index, limit): (usize, &Limit)| {
        let modelled = idle
            .as_ref()
            .and_then(|idle| idle[index])
            .map_or(0.0, |seconds| 1e3 * seconds);
        (
            *limit,
            modelled.max(best.metrics.get(&limit.column()).copied().unwrap_or(0.0)),
        )
    };
    Some(named.slo.limits.iter().enumerate().map(need).collect())
}

fn worst(needs: &[(Limit, f64)]) -> Option<(Limit, f64)> {
    let shares = needs.iter().map(|(limit, ms)| (*limit, ms / limit.max_ms));
    shares
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .filter(|(_, share)| *share > 1.0)
}

/// The key of `--set` that holds this limit.
fn setting(named: &NamedWorkload, limit: &Limit) -> String {
    let workload = if named.name == "default" {
        "workload".to_owned()
    } else {
        format!("workloads.{}", named.name)
    };
    let place = match limit.class {
        Some(class) => format!("{workload}.mix.{}.", class.name),
        None if named.has_own_slo => format!("{workload}."),
        None => String::new(),
    };
    format!("{place}slo.{}", limit.pooled().key())
}

/// The run's own command, without what would refuse a second run or another budget.
fn command_again(run: &Run) -> Vec<String> {
    let typed =
        shlex::split(&run.header.command).filter(|words| words.iter().any(|word| word == "run"));
    let mut typed = typed
        .unwrap_or_else(|| ["servetune", "run", "FILE"].map(str::to_owned).into())
        .into_iter();
    let mut words = Vec::new();
    while let Some(word) = typed.next() {
        let (name, has_value) = word
            .split_once('=')
            .map_or((&*word, false), |(name, _)| (name, true));
        match name {
            "--out" | "--compare-to" | "--threshold" if !has_value => drop(typed.next()),
            "--out" | "--compare-to" | "--threshold" | "--fail-inconclusive" => {}
            "--set" if has_value => words.extend(word.splitn(2, '=').map(str::to_owned)),
            _ => words.push(word),
        }
    }
    words
}

/// In place of any `--set` of the same key.
fn set(words: &mut Vec<String>, key: &str, value: &str) {
    let spelled = |key: &str| key.to_lowercase().replace('_', "-");
    let is_same = |pair: &[String]| {
        pair[0] == "--set" && pair[1].split('=').next().map(spelled) == Some(spelled(key))
    };
    while let Some(place) = words.windows(2).position(is_same) {
        words.drain(place..place + 2);
    }
    words.extend(["--set".to_owned(), format!("{key}={value}")]);
}

impl NearMiss {
    /// Also puts the rows that are over the budget in order, the closest first.
    pub fn of(run: &Run, workload: usize, rows: &mut [Row]) -> Option<NearMiss> {
        let (named, traffic) = (&run.sweep().workloads[workload], run.traffic(workload).ok());
        let needs = |row: &Row| needs(row, (named, workload), traffic.as_ref());
        let share = |row: &Row| {
            needs(row)
                .and_then(|needs| worst(&needs))
                .map_or(f64::MAX, |(_, share)| share)
        };
        rows.sort_by_cached_key(|row| (row.status, share(row).to_bits()));
        let row = rows.iter().find(|row| row.status == Status::OverBudget)?;
        let needs = needs(row)?;
        let (missed, share) = worst(&needs)?;

        let relax = |(limit, ms): &(Limit, f64)| {
            let step = 10f64.powf((ROOM * ms).log10().floor() - 1.0);
            (ROOM * ms > limit.max_ms).then(|| Limit {
                max_ms: text::significant((ROOM * ms / step).ceil() * step, 3),
                ..*limit
            })
        };
        let (mut budget, mut words) = (named.slo.clone(), command_again(run));
        for limit in needs.iter().filter_map(relax) {
            budget.set(limit);
            set(
                &mut words,
                &setting(named, &limit),
                &format!("{}ms", limit.max_ms),
            );
        }
        let over_pct = 100.0 * (share - 1.0);
        Some(NearMiss {
            candidate: row.candidate.id.clone(),
            over_pct,
            miss: format!(
                "its {} is {} at best, {}% over the limit of {}",
                missed.key(),
                text::duration(share * missed.max_s()),
                text::significant(over_pct, 2),
                text::duration(missed.max_s())
            ),
            budget: budget.to_string(),
            command: text::shell_line(words.iter().map(String::as_str)),
        })
    }
}
