//! Capacity from run to run.

use indexmap::IndexMap;
use plotters::prelude::*;

use super::{Area, Chart, Drawn, FONT, GREY, GRID, Key, PALETTE, legend, series_colour};
use crate::domain::text;

/// Rates are per GPU.
pub struct Night {
    /// Seconds since the Unix epoch.
    pub at: f64,
    /// Absent for a run without a winner.
    pub rate: Option<f64>,
    pub interval: Option<(f64, f64)>,
}

/// Series by label, each in order of time.
pub struct Trend(pub IndexMap<String, Vec<Night>>);

impl Chart for Trend {
    fn title(&self) -> String {
        "The winner's capacity from run to run".to_owned()
    }

    fn height(&self) -> u32 {
        460
    }

    fn draw<B: DrawingBackend>(&self, area: &Area<B>) -> Drawn<B> {
        let series = || self.0.iter().rev().take(PALETTE.len()).enumerate();
        let mut keys: Vec<_> = series()
            .map(|(index, (label, _))| (Key::Dot(series_colour(index)), label.clone()))
            .collect();
        keys.extend([
            (Key::Line(GREY), "90% interval (vertical)".to_owned()),
            (Key::Ring(GREY), "no winner".to_owned()),
        ]);
        let area = legend(area, &keys)?;
        let nights = || series().flat_map(|(_, (_, nights))| nights);
        let (first, last) = nights().fold((f64::MAX, 0.0), |(first, last): (f64, f64), night| {
            (first.min(night.at), last.max(night.at))
        });
        let (slack, highest) = (
            0.05 * (last - first).max(60.0),
            nights().filter_map(|night| night.interval.map(|(_, high)| high).or(night.rate)),
        );
        let top = 1.1 * highest.reduce(f64::max).unwrap_or(1.0);
        let pattern = if last - first > 5.0 * 86_400.0 {
            "%Y-%m-%d"
        } else {
            "%m-%d %H:%M:%S"
        };
        let mut chart = ChartBuilder::on(&area)
            .margin(14)
            .margin_right(60)
            .x_label_area_size(48)
            .y_label_area_size(80)
            .build_cartesian_2d(first - slack..last + slack, 0.0..top)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .label_style((FONT, 15))
            .x_labels(4)
            .x_label_formatter(&|at| {
                jiff::Timestamp::from_second(*at as i64)
                    .unwrap_or_default()
                    .strftime(pattern)
                    .to_string()
            })
            .y_label_formatter(&|rate| text::figure(*rate))
            .x_desc("start of the run (UTC)")
            .y_desc("capacity (req/s per GPU)")
            .draw()?;
        for (index, (_, nights)) in series() {
            let colour = series_colour(index);
            chart.draw_series(LineSeries::new(
                nights
                    .iter()
                    .filter_map(|night| Some((night.at, night.rate?))),
                colour,
            ))?;
            let whisker = |night: &Night| {
                night.interval.map(|(low, high)| {
                    PathElement::new([(night.at, low), (night.at, high)], colour.stroke_width(2))
                })
            };
            chart.draw_series(nights.iter().filter_map(whisker))?;
            let look = |night: &Night| {
                if night.rate.is_some() {
                    colour.filled()
                } else {
                    colour.stroke_width(2)
                }
            };
            chart.draw_series(
                nights.iter().map(|night| {
                    Circle::new((night.at, night.rate.unwrap_or(0.0)), 4, look(night))
                }),
            )?;
        }
        Ok(())
    }
}
