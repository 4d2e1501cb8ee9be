//! Latency against rate, with the budget.

use plotters::prelude::*;

use super::{Area, Chart, Drawn, FONT, GREY, GRID, Key, PALETTE, legend, series_colour};
use crate::domain::{Verdict, text};
use crate::report::curves::Curves;

pub struct Latency<'a> {
    pub name: &'a str,
    pub curves: &'a Curves,
}

impl Chart for Latency<'_> {
    fn title(&self) -> String {
        format!("Latency against rate: {}", self.name)
    }

    fn height(&self) -> u32 {
        520
    }

    fn draw<B: DrawingBackend>(&self, area: &Area<B>) -> Drawn<B> {
        let (shown, (right, top)) = (
            &self.curves.curves[..self.curves.curves.len().min(PALETTE.len())],
            self.curves.extent(PALETTE.len()),
        );
        let ranked = |rank: Option<usize>| rank.map(|rank| format!("{rank}. ")).unwrap_or_default();
        let mut keys: Vec<_> = shown
            .iter()
            .enumerate()
            .map(|(index, curve)| {
                (
                    Key::Patch(series_colour(index)),
                    ranked(curve.rank) + &curve.label,
                )
            })
            .collect();
        keys.extend([
            (Key::Dot(GREY), "measured trial".to_owned()),
            (Key::Ring(GREY), "measured trial that failed".to_owned()),
        ]);
        let beyond = shown
            .iter()
            .flat_map(|curve| &curve.measured)
            .any(|point| point.ms > top);
        keys.extend(beyond.then(|| (Key::Arrow(GREY), "measured, above the chart".to_owned())));
        keys.extend(
            shown
                .iter()
                .any(|curve| !curve.modelled.is_empty())
                .then(|| (Key::Dashes(GREY), "modelled".to_owned())),
        );
        keys.extend(self.curves.budget_ms.map(|ms| {
            (
                Key::Line(RED),
                format!("budget: {}", text::duration(ms / 1e3)),
            )
        }));
        let area = legend(area, &keys)?;
        let mut chart = ChartBuilder::on(&area)
            .margin(14)
            .margin_right(24)
            .x_label_area_size(48)
            .y_label_area_size(80)
            .build_cartesian_2d(0.0..right, 0.0..top)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .label_style((FONT, 15))
            .x_label_formatter(&|rate| text::figure(*rate))
            .y_label_formatter(&|ms| text::figure(*ms))
            .x_desc("request rate (req/s)")
            .y_desc(format!("{} (ms)", self.curves.key))
            .draw()?;
        chart.draw_series(
            self.curves
                .budget_ms
                .map(|ms| PathElement::new([(0.0, ms), (right, ms)], RED.stroke_width(2))),
        )?;
        // The winner is drawn last, on top.
        for (index, curve) in shown.iter().enumerate().rev() {
            let colour = series_colour(index);
            let (within, above): (Vec<_>, Vec<_>) =
                curve.measured.iter().partition(|point| point.ms <= top);
            if curve.modelled.is_empty() {
                chart.draw_series(LineSeries::new(
                    within.iter().map(|point| (point.rate, point.ms)),
                    colour.mix(0.5),
                ))?;
            } else {
                chart.draw_series(DashedLineSeries::new(
                    curve
                        .modelled
                        .iter()
                        .copied()
                        .filter(|point| point.1 <= top),
                    7,
                    5,
                    colour.stroke_width(2),
                ))?;
            }
            let look = |verdict: Verdict| {
                if verdict == Verdict::Fail {
                    colour.stroke_width(2)
                } else {
                    colour.filled()
                }
            };
            chart.draw_series(
                within
                    .iter()
                    .map(|point| Circle::new((point.rate, point.ms), 5, look(point.verdict))),
            )?;
            chart.draw_series(
                above
                    .iter()
                    .map(|point| TriangleMarker::new((point.rate, 0.99 * top), 6, colour.filled())),
            )?;
        }
        Ok(())
    }
}
