//! Capacity over two swept keys.

use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{Area, Chart, Drawn, GREY, Key, LEGEND_WIDTH, WIDTH, legend, shortened, style};
use crate::domain::text;
use crate::report::heat::{HeatMap, colour};

const LEFT: i32 = 150;
const TOP: i32 = 30;
const WINNER: RGBColor = RGBColor(230, 159, 0);

pub struct Heat<'a> {
    pub name: &'a str,
    pub map: HeatMap,
}

impl Heat<'_> {
    fn cell_height(&self) -> i32 {
        (400 / self.map.ys.len() as i32).clamp(28, 100)
    }
}

impl Chart for Heat<'_> {
    fn title(&self) -> String {
        format!("Capacity in req/s per GPU: {}", self.name)
    }

    fn height(&self) -> u32 {
        (TOP + self.cell_height() * self.map.ys.len() as i32 + 80).max(240) as u32
    }

    fn draw<B: DrawingBackend>(&self, area: &Area<B>) -> Drawn<B> {
        let (map, rgb) = (&self.map, |(red, green, blue)| RGBColor(red, green, blue));
        let (low, high) = map.scale;
        let step = |share: f64| {
            (
                Key::Patch(rgb(colour(share))),
                format!("{} req/s per GPU", text::figure(low + share * (high - low))),
            )
        };
        let mut keys: Vec<_> = if high > 0.0 {
            [1.0, 0.5, 0.0].map(step).into()
        } else {
            Vec::new()
        };
        keys.extend([
            (
                Key::Patch(RGBColor(242, 242, 242)),
                "no rate, or ~predicted".to_owned(),
            ),
            (Key::Line(WINNER), "rank 1".to_owned()),
        ]);
        keys.extend(map.merged.then(|| {
            (
                Key::Line(WHITE),
                "each cell: best over the other keys".to_owned(),
            )
        }));
        let area = legend(area, &keys)?;
        let span = (WIDTH - LEGEND_WIDTH) as i32 - LEFT - 20;
        let (width, height) = (span / map.xs.len() as i32, self.cell_height());
        let size = (width as u32 / 4).clamp(8, 16);
        let letters = (width as u32 * 17 / (10 * size)) as usize;
        let bottom = TOP + height * map.ys.len() as i32;
        for ((cells, label), row) in map.cells.iter().zip(&map.ys).zip(1..) {
            let y = bottom - row * height;
            area.draw_text(
                &shortened(label, 15),
                &style(15, &BLACK, HPos::Right),
                (LEFT - 10, y + height / 2),
            )?;
            for (cell, x) in cells.iter().zip((LEFT..).step_by(width as usize)) {
                let Some(cell) = cell else { continue };
                let corners = [(x + 2, y + 2), (x + width - 2, y + height - 2)];
                area.draw(&Rectangle::new(corners, rgb(cell.colour).filled()))?;
                if cell.winner {
                    area.draw(&Rectangle::new(corners, WINNER.stroke_width(4)))?;
                }
                let ink = if cell.dark { WHITE } else { BLACK };
                area.draw_text(
                    &shortened(&cell.text, letters),
                    &style(size, &ink, HPos::Center),
                    (x + width / 2, y + height / 2),
                )?;
            }
        }
        for (label, x) in map.xs.iter().zip((LEFT..).step_by(width as usize)) {
            area.draw_text(
                &shortened(label, letters),
                &style(size.min(15), &BLACK, HPos::Center),
                (x + width / 2, bottom + 16),
            )?;
        }
        area.draw_text(
            &shortened(&map.x_key, 60),
            &style(15, &GREY, HPos::Center),
            (LEFT + span / 2, bottom + 46),
        )?;
        area.draw_text(
            &shortened(&map.y_key, 60),
            &style(15, &GREY, HPos::Left),
            (20, TOP - 14),
        )
    }
}
