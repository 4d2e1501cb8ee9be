//! Capacity from run to run.

use indexmap::IndexMap;

use super::plot::{Axis, Chart, INK, Key, Labels, PALETTE, Plot, Shape};

/// Rates are per GPU.
#[derive(Clone, Copy)]
pub struct Night {
    /// Seconds since the Unix epoch.
    pub at: f64,
    /// Absent for a run without a winner.
    pub rate: Option<f64>,
    pub interval: Option<(f64, f64)>,
}

/// `trend` has series by label, each in order of time.
pub fn chart(trend: &IndexMap<String, Vec<Night>>) -> Chart {
    let series = || trend.iter().rev().zip(PALETTE);
    let nights = || series().flat_map(|((_, nights), _)| nights);
    let (first, last) = nights().fold((f64::MAX, 0.0f64), |(first, last), night| {
        (first.min(night.at), last.max(night.at))
    });
    let slack = 0.08 * (last - first).max(60.0);
    let pattern = if last - first > 5.0 * 86_400.0 {
        "%Y-%m-%d"
    } else {
        "%m-%d %H:%M:%S"
    };
    let x = Axis {
        name: "start of the run (UTC)".to_owned(),
        range: first - slack..last + slack,
        labels: Labels::Times(pattern),
    };
    let highest = nights().filter_map(|night| night.interval.map(|(_, high)| high).or(night.rate));
    let top = 1.1 * highest.reduce(f64::max).unwrap_or(1.0);
    let mut plot = Plot::new(x, Axis::from_zero("capacity (req/s per GPU)", top));
    for ((_, nights), colour) in series() {
        let spots = nights
            .iter()
            .filter_map(|night| Some((night.at, night.rate?)));
        let mut shapes = vec![Shape::Line(spots.collect(), 1)];
        for &Night { at, rate, interval } in nights {
            shapes.extend(interval.map(|(low, high)| Shape::Line(vec![(at, low), (at, high)], 2)));
            shapes.push(rate.map_or(Shape::Ring((at, 0.0)), |rate| Shape::Dot((at, rate))));
        }
        plot.marks
            .extend(shapes.into_iter().map(|shape| shape.coloured(colour)));
    }
    let mut keys: Vec<Key> = series()
        .map(|((label, _), colour)| Key::new(label, Shape::Dot(Key::CENTRE), colour))
        .collect();
    keys.extend([
        Key::new(
            "90% interval",
            Shape::Line(vec![(0.5, 0.0), (0.5, 1.0)], 2),
            INK,
        ),
        Key::new("no winner", Shape::Ring(Key::CENTRE), INK),
    ]);
    Chart {
        title: "The winner's capacity".to_owned(),
        plots: vec![plot],
        keys,
    }
}
