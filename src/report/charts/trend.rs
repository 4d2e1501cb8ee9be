//! Capacity from run to run.

use indexmap::IndexMap;

use super::axes::Axes;
use super::pen::INK;
use super::{Chart, Key, PALETTE};

/// Rates are per GPU.
#[derive(Clone, Copy)]
pub struct Night {
    /// Seconds since the Unix epoch.
    pub at: f64,
    /// Absent for a run without a winner.
    pub rate: Option<f64>,
    pub interval: Option<(f64, f64)>,
}

const WHISKER: &str = r#"stroke-width="2""#;

/// `trend` has series by label, each in order of time.
pub fn chart(trend: &IndexMap<String, Vec<Night>>) -> Chart {
    let series = || trend.iter().rev().zip(PALETTE);
    let nights = || series().flat_map(|((_, nights), _)| nights);
    let (first, last) = nights().fold((f64::MAX, 0.0f64), |(first, last), night| {
        (first.min(night.at), last.max(night.at))
    });
    let slack = 0.08 * (last - first).max(60.0);
    let highest = nights().filter_map(|night| night.interval.map(|(_, high)| high).or(night.rate));
    let axes = Axes {
        x: (first - slack, last + slack),
        y_end: 1.1 * highest.reduce(f64::max).unwrap_or(1.0),
    };
    let pattern = if last - first > 5.0 * 86_400.0 {
        "%Y-%m-%d"
    } else {
        "%m-%d %H:%M:%S"
    };
    let tick = |at: f64| {
        (
            at,
            jiff::Timestamp::from_second(at as i64)
                .unwrap_or_default()
                .strftime(pattern)
                .to_string(),
        )
    };
    let count = if last - first > 30.0 { 4 } else { 1 };
    let ticks = (0..count).map(|place| tick(first + (last - first) * f64::from(place) / 3.0));

    let panel = axes.panel(
        ("start of the run (UTC)", "capacity (req/s per GPU)"),
        ticks,
        |pen| {
            for ((_, nights), colour) in series() {
                pen.path(
                    &axes.trace(
                        nights
                            .iter()
                            .filter_map(|night| Some((night.at, night.rate?))),
                    ),
                    colour,
                    "",
                );
                for night in nights {
                    if let Some((low, high)) = night.interval {
                        pen.line(
                            axes.at(night.at, low),
                            axes.at(night.at, high),
                            colour,
                            WHISKER,
                        );
                    }
                    pen.dot(
                        axes.at(night.at, night.rate.unwrap_or(0.0)),
                        colour,
                        night.rate.is_some(),
                        "",
                    );
                }
            }
        },
    );
    let mut keys: Vec<Key> = series()
        .map(|((label, _), colour)| Key::dot(label, colour, true))
        .collect();
    keys.extend([
        Key::new("90% interval", |pen| {
            pen.line((50.0, 0.0), (50.0, 16.0), INK, WHISKER)
        }),
        Key::dot("no winner", INK, false),
    ]);
    Chart {
        title: "The winner's capacity".to_owned(),
        panels: vec![panel],
        keys,
    }
}
