//! The ranking as bars, with their intervals.

use plotters::style::RGBColor;

use super::plot::{Axis, Chart, HPos, INK, Key, PALETTE, Plot, Shape, shortened};
use crate::conclude::{Ranking, Row};
use crate::domain::text;

const MOST_BARS: usize = 12;
const ROW_HEIGHT: u32 = 40;
const OTHER: RGBColor = RGBColor(0xa5, 0xab, 0xb2);

fn rate(row: &Row) -> Option<f64> {
    row.rank.and(row.rate_per_gpu())
}

fn interval(row: &Row) -> Option<(f64, f64)> {
    let (low, high) = rate(row).and(row.interval())?;
    Some((low / row.gpus(), high / row.gpus()))
}

pub fn chart(ranking: &Ranking) -> Chart {
    let rows = &ranking.rows[..ranking.rows.len().min(MOST_BARS)];
    let ends = rows
        .iter()
        .filter_map(|row| interval(row).map(|(_, high)| high).or(rate(row)));
    let end = ends.fold(1e-9, f64::max);
    let mut plot = Plot::new(Axis::hidden(0.0..end), Axis::hidden(0.0..rows.len() as f64));
    plot.height = rows.len() as u32 * ROW_HEIGHT;
    for (row, place) in rows.iter().rev().zip(0..) {
        let y = |share: f64| f64::from(place) + share;
        let figure = rate(row).map_or_else(|| row.status.name().replace('_', " "), text::figure);
        let colour = match (row.rank, row.tied) {
            (Some(1), _) => PALETTE[0],
            (_, Some(true)) => PALETTE[4],
            _ => OTHER,
        };
        let bar = |rate| Shape::Patch([(0.0, y(0.15)), (rate, y(0.45))]).coloured(colour);
        let whisker = |(low, high)| Shape::Line(vec![(low, y(0.3)), (high, y(0.3))], 2);
        plot.marks.extend([
            Shape::Text(
                (0.0, y(0.72)),
                (1, 0),
                HPos::Left,
                shortened(&row.label(), 36),
            )
            .coloured(INK),
            Shape::Text((end, y(0.72)), (-1, 0), HPos::Right, figure).coloured(INK),
        ]);
        plot.marks
            .extend(rate(row).map(|rate| bar(rate).tip(row.candidate.id.clone())));
        plot.marks
            .extend(interval(row).map(|ends| whisker(ends).coloured(INK)));
    }
    let mut keys = vec![
        Key::patch("rank 1", PALETTE[0]),
        Key::patch("tied with the best", PALETTE[4]),
        Key::patch("slower", OTHER),
        Key::line("90% interval", INK),
    ];
    if let Some(row) = rows.iter().find(|row| row.label() != row.candidate.id) {
        let explain = |(key, place)| {
            Key::new(
                format!("value {place} of a label: {key}"),
                Shape::Band(Vec::new()),
                INK,
            )
        };
        keys.extend(row.candidate.swept.keys().zip(1..).map(explain));
    }
    let part = (ranking.rows.len() > MOST_BARS)
        .then(|| format!(", first {MOST_BARS} of {}", ranking.rows.len()));
    Chart {
        title: format!("Capacity in req/s per GPU{}", part.unwrap_or_default()),
        plots: vec![plot],
        keys,
    }
}
