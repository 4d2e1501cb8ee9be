//! What a chart consists of, in the units of its data.

use plotters::style::RGBColor;
pub use plotters::style::text_anchor::HPos;

use crate::domain::text;

/// The page replaces this colour by the reader's own text colour, so that a dark theme needs no second drawing.
pub const INK: RGBColor = RGBColor(0x1b, 0x1f, 0x24);
pub const BUDGET: RGBColor = RGBColor(0xd9, 0x41, 0x2e);

/// Okabe and Ito's colours, which stay apart for colour-blind readers, moved so that they show on white and on black.
pub const PALETTE: [RGBColor; 8] = [
    RGBColor(0x1a, 0x82, 0xc4),
    RGBColor(0xd9, 0x94, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0xa8, 0x70, 0x3a),
    RGBColor(0x94, 0x8a, 0x00),
    RGBColor(0x8a, 0x8a, 0x8a),
];

pub type Spot = (f64, f64);

/// Shortens in the middle, because ids differ at both ends.
pub fn shortened(label: &str, most: usize) -> String {
    let letters: Vec<char> = text::excerpt(label, 400).chars().collect();
    if letters.len() <= most {
        return letters.into_iter().collect();
    }
    letters[..most / 2]
        .iter()
        .chain(&['…'])
        .chain(&letters[letters.len() + 1 + most / 2 - most..])
        .collect()
}

#[derive(Clone)]
pub enum Shape {
    /// With its width in pixels.
    Line(Vec<Spot>, u32),
    Dashed([Spot; 2]),
    Band(Vec<Spot>),
    Dot(Spot),
    Ring(Spot),
    Patch([Spot; 2]),
    Frame([Spot; 2]),
    /// Moved from its spot by these pixels.
    Text(Spot, (i32, i32), HPos, String),
}

#[derive(Clone)]
pub struct Mark {
    pub shape: Shape,
    pub colour: RGBColor,
    /// These three are for the page.
    pub class: &'static str,
    pub tip: String,
    pub series: Option<Series>,
}

/// One candidate's marks, which a reader of the page can switch on and off.
#[derive(Clone)]
pub struct Series {
    pub id: String,
    pub is_shown: bool,
}

impl Shape {
    pub fn coloured(self, colour: RGBColor) -> Mark {
        Mark {
            shape: self,
            colour,
            class: "",
            tip: String::new(),
            series: None,
        }
    }
}

impl Mark {
    pub fn class(self, class: &'static str) -> Mark {
        Mark { class, ..self }
    }

    pub fn tip(self, tip: String) -> Mark {
        Mark { tip, ..self }
    }

    pub fn is_shown(&self) -> bool {
        self.series.as_ref().is_none_or(|series| series.is_shown)
    }
}

pub enum Labels {
    None,
    Numbers,
    /// In seconds since the Unix epoch, with a `strftime` pattern.
    Times(&'static str),
    /// One for each whole number from 0.
    Names(Vec<String>),
}

pub struct Axis {
    pub name: String,
    pub range: std::ops::Range<f64>,
    pub labels: Labels,
}

impl Axis {
    pub fn from_zero(name: &str, end: f64) -> Axis {
        Axis {
            name: name.to_owned(),
            range: 0.0..end,
            labels: Labels::Numbers,
        }
    }

    pub fn hidden(range: std::ops::Range<f64>) -> Axis {
        Axis {
            name: String::new(),
            range,
            labels: Labels::None,
        }
    }
}

pub struct Plot {
    pub x: Axis,
    pub y: Axis,
    /// In pixels.
    pub height: u32,
    pub least_width: u32,
    pub marks: Vec<Mark>,
}

impl Plot {
    pub fn new(x: Axis, y: Axis) -> Plot {
        Plot {
            x,
            y,
            height: 320,
            least_width: 0,
            marks: Vec::new(),
        }
    }

    /// Points in order of x, up to where they leave the plot.
    pub fn trace(&self, points: impl IntoIterator<Item = Spot>) -> Vec<Spot> {
        let (right, top) = (self.x.range.end, self.y.range.end);
        let mut spots: Vec<Spot> = Vec::new();
        for (x, y) in points {
            if x <= right && y <= top {
                spots.push((x, y));
            } else if let Some(&(from_x, from_y)) = spots.last() {
                let within = |end: f64, from: f64, to: f64| {
                    if to > end {
                        (end - from) / (to - from)
                    } else {
                        1.0
                    }
                };
                let part = within(right, from_x, x).min(within(top, from_y, y));
                spots.push((from_x + part * (x - from_x), from_y + part * (y - from_y)));
                break;
            }
        }
        spots
    }
}

/// One entry of a legend. Its swatch lies in the unit square.
pub struct Key {
    pub label: String,
    pub swatch: Mark,
}

impl Key {
    pub const PATCH: [Spot; 2] = [(0.1, 0.1), (0.9, 0.9)];
    pub const CENTRE: Spot = (0.5, 0.5);

    pub fn new(label: impl Into<String>, shape: Shape, colour: RGBColor) -> Key {
        Key {
            label: label.into(),
            swatch: shape.coloured(colour),
        }
    }

    pub fn patch(label: impl Into<String>, colour: RGBColor) -> Key {
        Key::new(label, Shape::Patch(Key::PATCH), colour)
    }

    pub fn line(label: impl Into<String>, colour: RGBColor) -> Key {
        Key::new(label, Shape::Line(vec![(0.0, 0.5), (1.0, 0.5)], 2), colour)
    }

    pub fn plot(&self) -> Plot {
        Plot {
            height: 16,
            marks: vec![self.swatch.clone()],
            ..Plot::new(Axis::hidden(0.0..1.0), Axis::hidden(0.0..1.0))
        }
    }
}

pub struct Chart {
    pub title: String,
    pub plots: Vec<Plot>,
    pub keys: Vec<Key>,
}
