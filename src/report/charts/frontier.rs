//! Throughput against latency, for a reader who may want another budget.

use super::axes::{Axes, ticks};
use super::latency::{series_keys, trial_tip};
use super::pen::{INK, shortened};
use super::{Chart, Key, PALETTE};
use crate::report::curves::{Curve, Curves};

const FRONTIER: &str = r#"stroke-width="5" opacity="0.2""#;

pub fn chart(curves: &Curves) -> Option<Chart> {
    let limit = curves.limits.first()?;
    let steady = |curve: &Curve| {
        curve
            .measured(limit)
            .filter_map(|(point, ms)| Some((point.tokens_per_gpu?, ms)))
            .collect::<Vec<_>>()
    };
    let mut best: Vec<(f64, f64)> = curves
        .drawn
        .iter()
        .chain(&curves.others)
        .flat_map(steady)
        .collect();
    best.sort_by(|a, b| b.0.total_cmp(&a.0));
    let axes = Axes {
        x: (0.0, 1.05 * best.first()?.0),
        y_end: curves.highest_ms(limit),
    };
    let mut quickest = f64::INFINITY;
    best.retain(|(_, ms)| *ms < quickest && std::mem::replace(&mut quickest, *ms) > *ms);

    let name = format!("{} (ms)", shortened(&limit.key(), 36));
    let panel = axes.panel(("output tokens/s per GPU", &name), ticks(axes.x.1), |pen| {
        pen.path(&axes.trace(best.into_iter().rev()), INK, FRONTIER);
        for (curve, colour) in curves.drawn.iter().zip(PALETTE).rev() {
            pen.series(&curve.row.candidate.id, true, |pen| {
                for (point, ms) in curve.measured(limit) {
                    if let Some(tokens) = point.tokens_per_gpu {
                        pen.dot(
                            axes.at(tokens, ms),
                            colour,
                            point.trial.judgement.within_budget(),
                            &trial_tip(curve, point, limit, ms),
                        );
                    }
                }
            });
        }
    });
    let mut keys: Vec<Key> = series_keys(curves)
        .into_iter()
        .map(|key| Key {
            is_shown: true,
            ..key
        })
        .collect();
    keys.push(Key::line(
        "steady trials, of any candidate, that none beats on both",
        INK,
        FRONTIER,
    ));
    Some(Chart {
        title: "Throughput against latency".to_owned(),
        panels: vec![panel],
        keys,
    })
}
