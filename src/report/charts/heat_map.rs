//! Capacity over two swept keys.

use super::pen::{INK, Pen, Side, shortened};
use super::{Chart, Key, PALETTE, Panel};
use crate::domain::text;
use crate::report::heat::HeatMap;

const TOP: f64 = 24.0;
const CELL_HEIGHT: f64 = 36.0;
const EMPTY: &str = "#e8eaed";
const LABEL_LETTERS: usize = 12;
/// About what a letter takes.
const LETTER_WIDTH: u32 = 8;

/// From pale at 0 to dark blue at 1.
fn colour(share: f64) -> String {
    let blend = |pale: f64, dark: f64| (pale + (dark - pale) * share.clamp(0.0, 1.0)) as u8;
    format!(
        "#{:02x}{:02x}{:02x}",
        blend(227.0, 8.0),
        blend(238.0, 69.0),
        blend(249.0, 148.0)
    )
}

pub fn chart(map: &HeatMap) -> Chart {
    let widest = |labels: &[String]| {
        labels
            .iter()
            .map(|label| label.chars().count().min(LABEL_LETTERS))
            .max()
            .unwrap_or(0) as u32
            * LETTER_WIDTH
    };
    let (left, frame) = (
        widest(&map.ys) + 10,
        format!(r#"stroke="{}" stroke-width="3""#, PALETTE[1]),
    );
    let (width, bottom) = (
        100.0 / map.xs.len() as f64,
        TOP + CELL_HEIGHT * map.ys.len() as f64,
    );
    let mut pen = Pen::default();
    for ((cells, label), row) in map.cells.iter().zip(&map.ys).zip(1..) {
        let y = bottom - f64::from(row) * CELL_HEIGHT;
        pen.text(
            (0.0, y + CELL_HEIGHT / 2.0),
            Side::End,
            &shortened(label, LABEL_LETTERS),
            INK,
            r#"dx="-6""#,
        );
        for (cell, column) in cells
            .iter()
            .zip(0..)
            .filter_map(|(cell, column)| Some((cell.as_ref()?, f64::from(column))))
        {
            let fill = cell.share.map_or(EMPTY.to_owned(), colour);
            pen.patch(
                (column * width + 0.3, y + 2.0),
                (width - 0.6, CELL_HEIGHT - 4.0),
                &fill,
                if cell.has_winner { &frame } else { "" },
                &cell.tip,
            );
            let ink = if cell.share > Some(0.55) {
                "#fff"
            } else {
                "#1b1f24"
            };
            pen.text(
                ((column + 0.5) * width, y + CELL_HEIGHT / 2.0),
                Side::Middle,
                &cell.text,
                ink,
                r#"class="cell""#,
            );
        }
    }
    for (label, column) in map.xs.iter().zip(0..) {
        pen.text(
            ((f64::from(column) + 0.5) * width, bottom + 12.0),
            Side::Middle,
            &shortened(label, LABEL_LETTERS),
            INK,
            "",
        );
    }
    pen.text(
        (50.0, bottom + 32.0),
        Side::Middle,
        &shortened(&map.x_key, 36),
        INK,
        r#"font-weight="600""#,
    );
    pen.text(
        (0.0, 10.0),
        Side::Start,
        &shortened(&map.y_key, 36),
        INK,
        &format!(r#"dx="-{left}" font-weight="600""#),
    );

    let (low, high) = map.scale;
    let step = |share: f64| {
        Key::patch(
            format!("{} req/s per GPU", text::figure(low + share * (high - low))),
            &colour(share),
            "",
        )
    };
    let mut keys: Vec<Key> = [1.0, 0.0]
        .into_iter()
        .filter(|_| high > 0.0)
        .map(step)
        .collect();
    keys.extend([
        Key::patch("no rate, or ~predicted", EMPTY, ""),
        Key::patch("holds rank 1", "none", &frame),
    ]);
    let texts: Vec<String> = map
        .cells
        .iter()
        .flatten()
        .flatten()
        .map(|cell| cell.text.clone())
        .collect();
    let least_width = map.xs.len() as u32 * (widest(&map.xs).max(widest(&texts)) + 4);
    Chart {
        title: if map.merged {
            "Capacity per GPU; each cell is the best of its candidates"
        } else {
            "Capacity per GPU"
        }
        .to_owned(),
        panels: vec![Panel {
            left,
            height: bottom as u32 + 44,
            least_width,
            body: pen.0,
        }],
        keys,
    }
}
