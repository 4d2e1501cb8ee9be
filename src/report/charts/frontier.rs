//! Each user's speed against what a token costs, with the best set-up for each speed.

use super::plot::{Axis, Chart, INK, Key, PALETTE, Plot, Shape};
use crate::conclude::frontier::{Frontier, Line, Point};
use crate::config::Sweep;
use crate::domain::text::figure;

/// A nearly idle server's tokens cost so much that they would flatten all the rest.
const HIGHEST_COST: f64 = 10.0;

pub fn chart(frontier: &Frontier, sweep: &Sweep) -> Option<Chart> {
    let mut lines: Vec<&Line> = frontier.lines.iter().collect();
    lines.sort_by_key(|line| !line.points.iter().any(|it| it.is_best));
    lines.truncate(PALETTE.len());
    let height = |point: &Point| point.cost.unwrap_or(point.per_gpu);
    let points = || lines.iter().flat_map(|line| &line.points);
    let (least, most) = (
        points().map(height).reduce(f64::min)?,
        points().map(height).reduce(f64::max)?,
    );
    let y = match sweep.capacity.as_ref().filter(|_| frontier.is_priced) {
        Some(it) => Axis::from_zero(
            &format!("{} per million tokens", it.prices.currency()),
            1.1 * most.min(HIGHEST_COST * least),
        ),
        None => Axis::from_zero("output tokens/s per GPU", 1.1 * most),
    };
    let shown = points().filter(|it| height(it) <= y.range.end);
    let right = 1.1 * shown.map(|it| it.per_user).fold(0.0, f64::max);
    let mut plot = Plot::new(Axis::from_zero("output tokens/s per user", right), y);
    let (mut keys, has_several) = (Vec::new(), lines.iter().any(|it| it.gpu != lines[0].gpu));
    for (line, colour) in lines.iter().zip(PALETTE) {
        let gpu = line
            .gpu
            .iter()
            .filter(|_| has_several)
            .map(|gpu| format!("{gpu}, "));
        let label = gpu.collect::<String>() + &line.candidate;
        let spots = plot.trace(line.points.iter().map(|it| (it.per_user, height(it))));
        plot.marks
            .push(Shape::Line(spots, 2).coloured(colour).tip(label.clone()));
        for point in line
            .points
            .iter()
            .filter(|it| it.is_best && height(it) <= plot.y.range.end)
        {
            let tip = format!(
                "{label}: {} tokens/s per user, {} per GPU",
                figure(point.per_user),
                figure(point.per_gpu)
            );
            plot.marks.push(
                Shape::Dot((point.per_user, height(point)))
                    .coloured(colour)
                    .tip(tip),
            );
        }
        keys.push(Key::patch(label, colour));
    }
    keys.push(Key::new(
        "the best set-up for that speed",
        Shape::Dot(Key::CENTRE),
        INK,
    ));
    let what = if frontier.is_priced {
        "cost"
    } else {
        "throughput"
    };
    Some(Chart {
        title: format!("Each user's speed against {what}"),
        plots: vec![plot],
        keys,
    })
}
