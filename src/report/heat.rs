//! The ranking laid out over two swept keys.

use serde::Serialize;
use serde_json::Value;

use super::ranking::Ranking;
use super::row::Row;
use crate::config::Sweep;
use crate::domain::{Basis, Status, text};
use crate::vllm::flags;

/// More values than this along one side could not be labelled.
const MOST_VALUES: usize = 24;

#[derive(Serialize)]
pub struct Cell {
    pub text: String,
    /// The candidate that it stands for.
    pub id: String,
    pub colour: (u8, u8, u8),
    pub dark: bool,
    pub winner: bool,
    pub predicted: bool,
}

#[derive(Serialize)]
pub struct HeatMap {
    pub x_key: String,
    /// Empty where only one key is swept.
    pub y_key: String,
    pub xs: Vec<String>,
    pub ys: Vec<String>,
    /// By y, then by x.
    pub cells: Vec<Vec<Option<Cell>>>,
    /// The rates per GPU at the two ends of the colour scale.
    pub scale: (f64, f64),
    /// Whether a cell shows the best of several candidates.
    pub merged: bool,
}

/// From pale at 0 to dark blue at 1.
pub fn colour(share: f64) -> (u8, u8, u8) {
    let blend = |pale: f64, dark: f64| (pale + (dark - pale) * share.clamp(0.0, 1.0)) as u8;
    (blend(227.0, 8.0), blend(238.0, 69.0), blend(249.0, 148.0))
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
                    .then_with(|| flags::word(a).cmp(&flags::word(b)))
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
                *key != flags::MAX_TOKENS,
                *key != flags::MAX_SEQS,
                usize::MAX - values(key).len(),
            )
        });
        let (x_key, y_key) = (*keys.first()?, keys.get(1).copied().unwrap_or_default());
        let (xs, ys) = (values(x_key), values(y_key));
        // The rows are in order of merit, so the first that fits a cell is its best.
        let at = |x: &Value, y: &Value| {
            rows.iter().find(|row| {
                row.candidate.swept_value(x_key) == x && row.candidate.swept_value(y_key) == y
            })
        };
        let shown: Vec<&&Row> = ys
            .iter()
            .flat_map(|y| xs.iter().filter_map(|x| at(x, y)))
            .collect();
        let rates = || {
            shown
                .iter()
                .filter(|row| row.status != Status::Skipped)
                .filter_map(|row| row.rate_per_gpu())
        };
        let best = rates().fold(0.0, f64::max);
        // A scale of at least a fifth keeps differences within the noise from looking large.
        let scale = (rates().fold(0.8 * best, f64::min), best);
        let cell = |row: &&Row| {
            let predicted = row
                .estimate
                .as_ref()
                .is_some_and(|estimate| estimate.basis == Basis::Predicted);
            let measured = if predicted { None } else { row.rate_per_gpu() };
            let share = measured.map(|rate| (rate - scale.0) / (scale.1 - scale.0));
            let figure = row
                .rate_per_gpu()
                .map(|rate| format!("{}{}", if predicted { "~" } else { "" }, text::figure(rate)));
            Cell {
                text: figure.unwrap_or_else(|| row.status.name().replace('_', " ")),
                id: row.candidate.id.clone(),
                colour: share.map_or((242, 242, 242), colour),
                dark: share > Some(0.5),
                winner: row.rank == Some(1),
                predicted,
            }
        };
        let labels = |values: &[&Value]| {
            values
                .iter()
                .map(|value| text::excerpt(&flags::word(value), 40))
                .collect()
        };
        Some(HeatMap {
            x_key: x_key.to_owned(),
            y_key: y_key.to_owned(),
            cells: ys
                .iter()
                .map(|y| xs.iter().map(|x| at(x, y).map(cell)).collect())
                .collect(),
            xs: labels(&xs),
            ys: if y_key.is_empty() {
                vec![String::new()]
            } else {
                labels(&ys)
            },
            scale,
            merged: shown.len() < rows.len(),
        })
    }
}
