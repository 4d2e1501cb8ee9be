//! Each chart is drawn once, as SVG. The page holds it as it is, and `files` frames it.

mod axes;
mod bars;
mod files;
mod frontier;
mod heat_map;
mod latency;
mod pen;
pub mod trend;

use serde::Serialize;

pub use files::{save, write_all};

use super::curves::Curves;
use super::heat::HeatMap;
use crate::conclude::Ranking;
use crate::store::Run;
use pen::Pen;

/// Okabe and Ito's colours, which stay apart for colour-blind readers, moved so that they show on white and on black.
const PALETTE: [&str; 8] = [
    "#1a82c4", "#d99400", "#009e73", "#cc79a7", "#56b4e9", "#a8703a", "#948a00", "#8a8a8a",
];

#[derive(Serialize)]
pub struct Panel {
    /// In pixels. Labels reach into the margin on the left.
    left: u32,
    height: u32,
    least_width: u32,
    body: String,
}

/// One entry of a legend.
#[derive(Serialize)]
pub struct Key {
    /// For a drawing 16 pixels high.
    swatch: String,
    label: String,
    /// The series that it switches.
    series: Option<String>,
    is_shown: bool,
}

impl Key {
    fn new(label: impl Into<String>, draw: impl FnOnce(&mut Pen)) -> Key {
        let mut pen = Pen::default();
        draw(&mut pen);
        Key {
            swatch: pen.0,
            label: label.into(),
            series: None,
            is_shown: true,
        }
    }

    fn patch(label: impl Into<String>, colour: &str, look: &str) -> Key {
        Key::new(label, |pen| {
            pen.patch((10.0, 2.0), (80.0, 12.0), colour, look, "")
        })
    }

    fn line(label: impl Into<String>, colour: &str, look: &str) -> Key {
        Key::new(label, |pen| {
            pen.line((0.0, 8.0), (100.0, 8.0), colour, look)
        })
    }

    fn dot(label: impl Into<String>, colour: &str, is_filled: bool) -> Key {
        Key::new(label, |pen| pen.dot((50.0, 8.0), colour, is_filled, ""))
    }
}

#[derive(Serialize)]
pub struct Chart {
    title: String,
    panels: Vec<Panel>,
    keys: Vec<Key>,
}

/// Those of one workload.
#[derive(Serialize)]
pub struct Charts {
    latency: Option<Chart>,
    ranking: Chart,
    heatmap: Option<Chart>,
    frontier: Option<Chart>,
}

impl Charts {
    pub fn of(run: &Run, ranking: &Ranking) -> Charts {
        let curves = Curves::of(run, ranking);
        Charts {
            latency: latency::chart(&curves),
            ranking: bars::chart(ranking),
            heatmap: HeatMap::of(run.sweep(), ranking).map(|map| heat_map::chart(&map)),
            frontier: frontier::chart(&curves),
        }
    }
}
