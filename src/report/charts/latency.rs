//! Latency against rate: one panel for each limit of the budget.

use super::axes::{Axes, BOTTOM, TOP, ticks};
use super::pen::{BUDGET, INK, Pen, Side, shortened};
use super::{Chart, Key, PALETTE, Panel};
use crate::domain::{Limit, text};
use crate::report::curves::{Curve, Curves, Point};

const THICK: &str = r#"stroke-width="2.5" stroke-linecap="round""#;
const DASHED: &str = r#"stroke-width="1.5" stroke-dasharray="5 4""#;

/// The same in every chart of trials.
pub fn trial_tip(curve: &Curve, point: &Point, limit: &Limit, ms: f64) -> String {
    let trial = point.trial;
    format!(
        "{}, trial {}: {} {} at {}, on {}",
        curve.row.candidate.id,
        trial.number,
        limit.key(),
        text::duration(ms / 1e3),
        trial.plan.load,
        text::count(trial.judgement.judged, "request")
    )
}

pub fn series_keys(curves: &Curves) -> Vec<Key> {
    let key = |(curve, colour): (&Curve, &str)| {
        let rank = curve
            .row
            .rank
            .map(|rank| format!("{rank}. "))
            .unwrap_or_default();
        Key {
            series: Some(curve.row.candidate.id.clone()),
            is_shown: curve.is_shown,
            ..Key::patch(rank + &curve.row.label(), colour, "")
        }
    };
    curves.drawn.iter().zip(PALETTE).map(key).collect()
}

/// The winner's interval, and its recommended rate.
fn draw_verdict(pen: &mut Pen, axes: &Axes, curve: &Curve, limit: usize) {
    if let Some(((low, high), rate)) = curve.row.interval().zip(curve.row.rate()) {
        let [slow, fast] = [low, high]
            .map(|end| axes.trace(curve.line(limit).map(|(x, ms)| (x * end / rate, ms))));
        let corner = slow
            .last()
            .zip(fast.last())
            .map(|(slow, fast)| (fast.0, slow.1));
        pen.band(
            &slow
                .iter()
                .copied()
                .chain(corner)
                .chain(fast.into_iter().rev())
                .collect::<Vec<_>>(),
            PALETTE[0],
        );
    }
    if let Some(rate) = curve.row.recommended {
        let x = axes.at(rate, 0.0).0;
        pen.line(
            (x, TOP - 6.0),
            (x, BOTTOM),
            INK,
            &format!(r#"class="recommended" {DASHED}"#),
        );
        pen.text(
            (x, TOP - 14.0),
            if x > 55.0 { Side::End } else { Side::Start },
            &format!("recommended: {} req/s", text::figure(rate)),
            INK,
            "",
        );
    }
}

fn panel(curves: &Curves, index: usize, limit: &Limit) -> Panel {
    let axes = Axes {
        x: (0.0, curves.highest_rate()),
        y_end: curves.highest_ms(limit),
    };
    let name = format!("{} (ms)", shortened(&limit.key(), 36));
    axes.panel(("request rate (req/s)", &name), ticks(axes.x.1), |pen| {
        if curves.has_budget {
            let y = axes.at(0.0, limit.max_ms).1;
            pen.line(
                (0.0, y),
                (100.0, y),
                BUDGET,
                r#"class="budget" stroke-width="1.5""#,
            );
            pen.text(
                (0.0, y - 10.0),
                Side::Start,
                &format!("budget: {}", text::duration(limit.max_s())),
                BUDGET,
                r#"dx="4""#,
            );
        }
        // The first is drawn last, on top.
        for (place, (curve, colour)) in curves.drawn.iter().zip(PALETTE).enumerate().rev() {
            pen.series(&curve.row.candidate.id, curve.is_shown, |pen| {
                if place == 0 {
                    draw_verdict(pen, &axes, curve, index);
                }
                pen.path(
                    &axes.trace(curve.line(index)),
                    colour,
                    if place == 0 {
                        THICK
                    } else {
                        r#"stroke-width="1.2""#
                    },
                );
                for (point, ms) in curve.measured(limit) {
                    let spot = axes.at(point.rate, ms);
                    pen.dot(
                        spot,
                        colour,
                        point.trial.judgement.within_budget(),
                        &trial_tip(curve, point, limit, ms),
                    );
                    if place == 0 {
                        pen.text(
                            (spot.0, spot.1 + 10.0),
                            Side::Start,
                            &point.trial.number.to_string(),
                            INK,
                            r#"class="number" font-size="12" dx="5""#,
                        );
                    }
                }
            });
        }
    })
}

pub fn chart(curves: &Curves) -> Option<Chart> {
    let (first, mut keys) = (curves.drawn.first()?, series_keys(curves));
    keys.extend([
        Key::dot("a trial within the budget, with its number", INK, true),
        Key::dot("a trial beyond it; at the edge, off the chart", INK, false),
    ]);
    if first.line(0).next().is_some() {
        keys.extend([
            Key::line("the long run, by a model fitted to the trials", INK, THICK),
            Key::patch("its 90% interval", PALETTE[0], r#"opacity="0.18""#),
        ]);
    }
    let panels = curves
        .limits
        .iter()
        .enumerate()
        .map(|(index, limit)| panel(curves, index, limit));
    Some(Chart {
        title: "Latency against rate".to_owned(),
        panels: panels.collect(),
        keys,
    })
}
