//! The ranking as bars, with their intervals.

use super::pen::{INK, Pen, Side, shortened};
use super::{Chart, Key, PALETTE, Panel};
use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::domain::text;

const MOST_BARS: usize = 12;
const ROW_HEIGHT: f64 = 36.0;
const OTHER: &str = "#a5abb2";
const WHISKER: &str = r#"stroke-width="2""#;

pub fn chart(ranking: &Ranking) -> Chart {
    let rows = &ranking.rows[..ranking.rows.len().min(MOST_BARS)];
    let rate = |row: &Row| row.rank.and(row.rate_per_gpu());
    let interval = |row: &Row| {
        rate(row)
            .and(row.interval())
            .map(|(low, high)| (low / row.gpus(), high / row.gpus()))
    };
    let end = rows
        .iter()
        .filter_map(|row| interval(row).map(|(_, high)| high).or(rate(row)))
        .fold(1e-9, f64::max);
    let mut pen = Pen::default();
    for (row, place) in rows.iter().zip(0..) {
        let y = f64::from(place) * ROW_HEIGHT;
        let figure = rate(row).map_or_else(|| row.status.name().replace('_', " "), text::figure);
        pen.text(
            (0.0, y + 9.0),
            Side::Start,
            &shortened(&row.label(), 36),
            INK,
            "",
        );
        pen.text(
            (100.0, y + 9.0),
            Side::End,
            &figure,
            INK,
            r#"font-weight="600""#,
        );
        let colour = match (row.rank, row.tied) {
            (Some(1), _) => PALETTE[0],
            (_, Some(true)) => PALETTE[4],
            _ => OTHER,
        };
        if let Some(rate) = rate(row) {
            pen.patch(
                (0.0, y + 19.0),
                (100.0 * rate / end, 11.0),
                colour,
                "",
                &row.candidate.id,
            );
        }
        if let Some((low, high)) = interval(row) {
            pen.line(
                (100.0 * low / end, y + 24.5),
                (100.0 * high / end, y + 24.5),
                INK,
                WHISKER,
            );
        }
    }
    let mut keys = vec![
        Key::patch("rank 1", PALETTE[0], ""),
        Key::patch("tied with the best", PALETTE[4], ""),
        Key::patch("slower", OTHER, ""),
        Key::line("90% interval", INK, WHISKER),
    ];
    if let Some(row) = rows.iter().find(|row| row.label() != row.candidate.id) {
        keys.extend(
            row.candidate
                .swept
                .keys()
                .zip(1..)
                .map(|(key, place)| Key::new(format!("value {place} of a label: {key}"), |_| ())),
        );
    }
    let part = (ranking.rows.len() > MOST_BARS)
        .then(|| format!(", first {MOST_BARS} of {}", ranking.rows.len()));
    Chart {
        title: format!("Capacity in req/s per GPU{}", part.unwrap_or_default()),
        panels: vec![Panel {
            left: 0,
            height: (rows.len() as f64 * ROW_HEIGHT) as u32,
            least_width: 0,
            body: pen.0,
        }],
        keys,
    }
}
