//! The geometry of the page's two plots. They are SVG in the page itself, so that they show without scripts too.

use plotters::coord::ranged1d::Ranged;
use plotters::coord::types::RangedCoordf64;
use serde::Serialize;

use super::charts::PALETTE;
use super::curves::{Curve, Curves, Point};
use crate::domain::{Verdict, text};

/// The plotting area inside a view box of 760 by 400: left, top, right and bottom.
const FRAME: [f64; 4] = [70.0, 14.0, 744.0, 350.0];

#[derive(Serialize)]
struct Mark {
    x: f64,
    y: f64,
    /// Its class in the style sheet.
    kind: &'static str,
    tip: String,
}

#[derive(Serialize)]
struct Series {
    id: String,
    label: String,
    rank: Option<usize>,
    colour: (u8, u8, u8),
    line: String,
    modelled: bool,
    marks: Vec<Mark>,
}

#[derive(Serialize)]
pub struct Plot {
    frame: [f64; 4],
    x_label: &'static str,
    y_label: String,
    x_ticks: Vec<(f64, String)>,
    y_ticks: Vec<(f64, String)>,
    budget_y: Option<f64>,
    frontier: String,
    series: Vec<Series>,
    #[serde(skip)]
    extent: (f64, f64),
}

impl Plot {
    fn new(curves: &Curves, x_label: &'static str, extent: (f64, f64)) -> Plot {
        let y_label = format!("{} (ms)", curves.key);
        let mut plot = Plot {
            frame: FRAME,
            x_label,
            y_label,
            x_ticks: Vec::new(),
            y_ticks: Vec::new(),
            budget_y: None,
            frontier: String::new(),
            series: Vec::new(),
            extent,
        };
        let ticks = |end: f64| RangedCoordf64::from(0.0..end).key_points(8).into_iter();
        plot.x_ticks = ticks(extent.0)
            .map(|x| (plot.place(x, 0.0).0, text::figure(x)))
            .collect();
        plot.y_ticks = ticks(extent.1)
            .map(|y| (plot.place(0.0, y).1, text::figure(y)))
            .collect();
        plot.budget_y = curves.budget_ms.map(|ms| plot.place(0.0, ms).1);
        plot
    }

    /// A point above the plot lands on its top edge.
    fn place(&self, x: f64, y: f64) -> (f64, f64) {
        let [left, top, right, bottom] = FRAME;
        (
            (left + (right - left) * x / self.extent.0).round(),
            (bottom - (bottom - top) * (y / self.extent.1).min(1.0)).round(),
        )
    }

    fn line(&self, points: impl Iterator<Item = (f64, f64)>) -> String {
        points
            .map(|(x, y)| self.place(x, y))
            .map(|(x, y)| format!("{x},{y}"))
            .collect::<Vec<_>>()
            .join(" ")
    }

    fn measured(&self, curve: &Curve, point: &Point, x: f64) -> Mark {
        let (x, y) = self.place(x, point.ms);
        let tokens = point
            .tokens_per_gpu
            .map(|tokens| format!(", {} output tokens/s per GPU", text::figure(tokens)))
            .unwrap_or_default();
        let (rate, latency, requests) = (
            text::figure(point.rate),
            text::duration(point.ms / 1e3),
            text::count(point.requests, "request"),
        );
        let tip = format!(
            "{}: {latency} at {rate} req/s{tokens}. Measured on {requests}: {}",
            curve.id,
            point.verdict.name()
        );
        Mark {
            x,
            y,
            kind: if point.verdict == Verdict::Fail {
                "failed"
            } else {
                "measured"
            },
            tip,
        }
    }

    fn add(&mut self, curve: &Curve, line: String, marks: Vec<Mark>) {
        let (colour, modelled) = (
            PALETTE[self.series.len() % PALETTE.len()],
            !curve.modelled.is_empty(),
        );
        self.series.push(Series {
            id: curve.id.clone(),
            label: curve.label.clone(),
            rank: curve.rank,
            colour,
            line,
            modelled,
            marks,
        });
    }

    pub fn latency(curves: &Curves) -> Plot {
        let mut plot = Plot::new(curves, "request rate (req/s)", curves.extent(usize::MAX));
        for curve in &curves.curves {
            let modelled = curve.modelled.iter().map(|&(rate, ms)| {
                let ((x, y), latency) = (plot.place(rate, ms), text::duration(ms / 1e3));
                Mark {
                    x,
                    y,
                    kind: "modelled",
                    tip: format!(
                        "{}: {latency} at {} req/s. Modelled",
                        curve.id,
                        text::figure(rate)
                    ),
                }
            });
            let marks = modelled
                .chain(
                    curve
                        .measured
                        .iter()
                        .map(|point| plot.measured(curve, point, point.rate)),
                )
                .collect();
            let line = match &curve.modelled[..] {
                [] => plot.line(curve.measured.iter().map(|point| (point.rate, point.ms))),
                modelled => plot.line(modelled.iter().copied()),
            };
            plot.add(curve, line, marks);
        }
        plot
    }

    /// Every steady trial, and a line through those that no other beats on both throughput and latency.
    pub fn frontier(curves: &Curves) -> Plot {
        let all = curves.curves.iter().flat_map(|curve| &curve.measured);
        let mut steady: Vec<(f64, f64)> = all
            .filter_map(|point| Some((point.tokens_per_gpu?, point.ms)))
            .collect();
        steady.sort_by(|a, b| b.0.total_cmp(&a.0));
        let extent = (
            1.05 * steady.first().map_or(1.0, |point| point.0.max(1e-3)),
            curves.extent(usize::MAX).1,
        );
        let mut plot = Plot::new(curves, "output tokens/s per GPU", extent);
        let mut quickest = f64::INFINITY;
        steady.retain(|(_, ms)| *ms < quickest && std::mem::replace(&mut quickest, *ms) > *ms);
        plot.frontier = plot.line(steady.into_iter());
        for curve in &curves.curves {
            let marks = curve
                .measured
                .iter()
                .filter_map(|point| Some(plot.measured(curve, point, point.tokens_per_gpu?)))
                .collect();
            plot.add(curve, String::new(), marks);
        }
        plot
    }
}
