//! The ranking laid out over two swept keys.

use serde_json::Value;

use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::config::Sweep;
use crate::domain::{Basis, Status, text};
use crate::engine::Knob;

/// More values than this along one side could not be labelled.
const MOST_VALUES: usize = 24;

pub struct Cell {
    pub text: String,
    pub tip: String,
    /// Its place on the scale, from 0 to 1, if it was measured.
    pub share: Option<f64>,
    pub has_winner: bool,
}

pub struct HeatMap {
    pub x_key: String,
    /// Empty where only one key is swept.
    pub y_key: String,
    pub xs: Vec<String>,
    pub ys: Vec<String>,
    /// By y, then by x.
    pub cells: Vec<Vec<Option<Cell>>>,
    /// Whether a cell shows the best of several candidates.
    pub merged: bool,
}

fn is_predicted(row: &Row) -> bool {
    row.estimate
        .as_ref()
        .is_some_and(|estimate| estimate.basis == Basis::Predicted)
}

/// By rate alone, whatever a tie did to the ranks. A measured rate that may win comes before any other.
fn best<'a>(rows: &[&'a Row<'a>]) -> Option<&'a Row<'a>> {
    let merit = |row: &Row| {
        (
            row.rate().is_some() && !is_predicted(row) && row.status != Status::LowQuality,
            row.rate_per_gpu(),
        )
    };
    rows.iter()
        .copied()
        .reduce(|best, row| if merit(row) > merit(best) { row } else { best })
}

impl HeatMap {
    pub fn of(sweep: &Sweep, ranking: &Ranking) -> Option<HeatMap> {
        // Its candidates lie on a path, and a cell would mix layouts.
        if sweep.auto.is_some() {
            return None;
        }
        let rows: Vec<&Row> = ranking
            .rows
            .iter()
            .filter(|row| row.candidate.id != "baseline")
            .collect();
        let values = |key: &str| {
            let mut values: Vec<&Value> = rows
                .iter()
                .map(|row| row.candidate.swept_value(key))
                .collect();
            values.sort_by(|a, b| {
                a.as_f64()
                    .partial_cmp(&b.as_f64())
                    .unwrap_or(std::cmp::Ordering::Equal)
                    .then_with(|| text::word(a).cmp(&text::word(b)))
            });
            values.dedup();
            values
        };
        let mut keys: Vec<&str> = sweep
            .swept_keys()
            .into_iter()
            .filter(|key| values(key).len() <= MOST_VALUES)
            .collect();
        keys.sort_by_cached_key(|key| {
            (
                values(key).len() == 1,
                *key != Knob::MaxTokens.key(),
                *key != Knob::MaxSeqs.key(),
                usize::MAX - values(key).len(),
            )
        });
        let (x_key, y_key) = (*keys.first()?, keys.get(1).copied().unwrap_or_default());
        let (xs, ys) = (values(x_key), values(y_key));
        let at = |x: &Value, y: &Value| -> Vec<&Row> {
            let is_there = |row: &&Row| {
                row.candidate.swept_value(x_key) == x && row.candidate.swept_value(y_key) == y
            };
            rows.iter().copied().filter(is_there).collect()
        };
        let shown: Vec<&Row> = ys
            .iter()
            .flat_map(|y| xs.iter().filter_map(|x| best(&at(x, y))))
            .collect();
        let measured = |row: &Row| row.rate_per_gpu().filter(|_| !is_predicted(row));
        let rates = || shown.iter().filter_map(|row| measured(row));
        let highest = rates().fold(0.0, f64::max);
        // A scale of at least a fifth keeps differences within the noise from looking large.
        let scale = (rates().fold(0.8 * highest, f64::min), highest);
        let cell = |rows: Vec<&Row>| {
            let row = best(&rows)?;
            let figure = row.rate_per_gpu().map(|rate| {
                format!(
                    "{}{}",
                    if is_predicted(row) { "~" } else { "" },
                    text::figure(rate)
                )
            });
            let among = (rows.len() > 1).then(|| format!(", the best of {}", rows.len()));
            Some(Cell {
                text: figure.unwrap_or_else(|| row.status.name().replace("_budget", "")),
                tip: format!("{}{}", row.candidate.id, among.unwrap_or_default()),
                share: measured(row).map(|rate| (rate - scale.0) / (scale.1 - scale.0)),
                has_winner: rows.iter().any(|row| row.rank == Some(1)),
            })
        };
        let labels = |values: &[&Value]| {
            values
                .iter()
                .map(|value| text::excerpt(&text::word(value), 40))
                .collect()
        };
        Some(HeatMap {
            x_key: x_key.to_owned(),
            y_key: y_key.to_owned(),
            cells: ys
                .iter()
                .map(|y| xs.iter().map(|x| cell(at(x, y))).collect())
                .collect(),
            xs: labels(&xs),
            ys: if y_key.is_empty() {
                vec![String::new()]
            } else {
                labels(&ys)
            },
            merged: shown.len() < rows.len(),
        })
    }
}
