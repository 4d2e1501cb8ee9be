//! Capacity over two swept keys.

use plotters::style::{BLACK, RGBColor, WHITE};

use super::draw::LETTER_WIDTH;
use super::plot::{Axis, Chart, HPos, Key, Labels, PALETTE, Plot, Shape, shortened};
use crate::report::heat::{Cell, HeatMap};

const CELL_HEIGHT: u32 = 38;
/// What the axes take of the height and of the width, in pixels.
const AXES: (u32, u32) = (90, 36);
const EMPTY: RGBColor = RGBColor(0xe8, 0xea, 0xed);
const LABEL_LETTERS: usize = 12;

/// From pale at 0 to dark blue at 1.
fn colour(cell: &Cell) -> RGBColor {
    cell.share.map_or(EMPTY, |share| {
        let blend = |pale: f64, dark: f64| (pale + (dark - pale) * share.clamp(0.0, 1.0)) as u8;
        RGBColor(blend(227.0, 8.0), blend(238.0, 69.0), blend(249.0, 148.0))
    })
}

fn axis(key: &str, values: &[String]) -> Axis {
    Axis {
        name: shortened(key, 36),
        range: -0.5..values.len() as f64 - 0.5,
        labels: Labels::Names(
            values
                .iter()
                .map(|it| shortened(it, LABEL_LETTERS))
                .collect(),
        ),
    }
}

fn widest<'a>(labels: impl IntoIterator<Item = &'a String>) -> u32 {
    let letters = labels
        .into_iter()
        .map(|label| label.chars().count().min(LABEL_LETTERS));
    letters.max().unwrap_or(0) as u32 * LETTER_WIDTH
}

pub fn chart(map: &HeatMap) -> Chart {
    let cells = || map.cells.iter().flatten().flatten();
    let mut plot = Plot::new(axis(&map.x_key, &map.xs), axis(&map.y_key, &map.ys));
    let column_width = widest(map.xs.iter().chain(cells().map(|cell| &cell.text))) + 8;
    plot.height = AXES.0 + CELL_HEIGHT * map.ys.len() as u32;
    plot.least_width = AXES.1 + widest(&map.ys) + map.xs.len() as u32 * column_width;
    for (row, y) in map.cells.iter().zip(0..) {
        for (cell, x) in row.iter().zip(0..) {
            let (Some(cell), x, y) = (cell, f64::from(x), f64::from(y)) else {
                continue;
            };
            let corners = [(x - 0.48, y - 0.45), (x + 0.48, y + 0.45)];
            let ink = if cell.share > Some(0.55) {
                WHITE
            } else {
                BLACK
            };
            plot.marks.extend([
                Shape::Patch(corners)
                    .coloured(colour(cell))
                    .tip(cell.tip.clone()),
                Shape::Text((x, y), (0, 0), HPos::Center, cell.text.clone())
                    .coloured(ink)
                    .class("cell"),
            ]);
            plot.marks.extend(
                cell.has_winner
                    .then(|| Shape::Frame(corners).coloured(PALETTE[1])),
            );
        }
    }
    let mut measured: Vec<&Cell> = cells().filter(|cell| cell.share.is_some()).collect();
    measured.sort_by(|a, b| b.share.unwrap_or(0.0).total_cmp(&a.share.unwrap_or(0.0)));
    let ends = measured
        .first()
        .into_iter()
        .chain(measured.iter().skip(1).next_back());
    let mut keys: Vec<Key> = ends
        .map(|cell| Key::patch(format!("{} req/s per GPU", cell.text), colour(cell)))
        .collect();
    keys.extend([
        Key::patch("no rate, or ~predicted", EMPTY),
        Key::new("holds rank 1", Shape::Frame(Key::PATCH), PALETTE[1]),
    ]);
    let title = match map.merged {
        true => "Capacity per GPU; each cell is the best of its candidates",
        false => "Capacity per GPU",
    };
    Chart {
        title: title.to_owned(),
        plots: vec![plot],
        keys,
    }
}
