//! Two axes, with their grid and labels.

use super::Panel;
use super::pen::{INK, Pen, Side, Spot};
use crate::domain::text;

pub const TOP: f64 = 44.0;
pub const BOTTOM: f64 = 264.0;

pub struct Axes {
    pub x: (f64, f64),
    /// It begins at 0.
    pub y_end: f64,
}

/// Round values from 0 to `end`, few enough for a phone.
pub fn ticks(end: f64) -> impl Iterator<Item = (f64, String)> {
    let power = 10f64.powf((end / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0, 10.0]
        .into_iter()
        .map(|digit| digit * power)
        .find(|step| end / step <= 6.0)
        .unwrap_or(end);
    (0..=6)
        .map(move |count| f64::from(count) * step)
        .filter(move |value| *value <= end)
        .map(|value| (value, text::figure(value)))
}

impl Axes {
    /// A point above the plot lands on its top edge.
    pub fn at(&self, x: f64, y: f64) -> Spot {
        (
            100.0 * ((x - self.x.0) / (self.x.1 - self.x.0)).min(1.0),
            BOTTOM - (BOTTOM - TOP) * (y / self.y_end).min(1.0),
        )
    }

    /// Points in order of x, up to where they leave the plot.
    pub fn trace(&self, points: impl IntoIterator<Item = (f64, f64)>) -> Vec<Spot> {
        let (mut spots, mut previous) = (Vec::new(), None);
        for (x, y) in points {
            if x <= self.x.1 && y <= self.y_end {
                spots.push(self.at(x, y));
                previous = Some((x, y));
            } else if let Some((from_x, from_y)) = previous {
                let within = |end: f64, from: f64, to: f64| {
                    if to > end {
                        (end - from) / (to - from)
                    } else {
                        1.0
                    }
                };
                let part = within(self.x.1, from_x, x).min(within(self.y_end, from_y, y));
                spots.push(self.at(from_x + part * (x - from_x), from_y + part * (y - from_y)));
                break;
            }
        }
        spots
    }

    /// `draw` adds the data.
    pub fn panel(
        &self,
        (x_name, y_name): (&str, &str),
        x_ticks: impl Iterator<Item = (f64, String)>,
        draw: impl FnOnce(&mut Pen),
    ) -> Panel {
        const GRID: &str = r#"opacity="0.13""#;
        let mut pen = Pen::default();
        for (value, label) in x_ticks {
            let x = self.at(value, 0.0).0;
            pen.line((x, TOP), (x, BOTTOM), INK, GRID);
            pen.text((x, BOTTOM + 14.0), Side::Middle, &label, INK, "");
        }
        for (value, label) in ticks(self.y_end) {
            let y = self.at(self.x.0, value).1;
            pen.line((0.0, y), (100.0, y), INK, GRID);
            pen.text((0.0, y), Side::End, &label, INK, r#"dx="-6""#);
        }
        pen.text((50.0, BOTTOM + 34.0), Side::Middle, x_name, INK, "");
        pen.text(
            (0.0, 10.0),
            Side::Start,
            y_name,
            INK,
            r#"dx="-44" font-weight="600""#,
        );
        draw(&mut pen);
        Panel {
            left: 48,
            height: BOTTOM as u32 + 46,
            least_width: 0,
            body: pen.0,
        }
    }
}
