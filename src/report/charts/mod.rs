//! Charts as SVG and PNG. The font is inside the binary, so none has to be installed.

mod heat_map;
mod latency;
mod ranking;
pub mod trend;

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::best::file_stem;
use super::curves::Curves;
use super::heat::HeatMap;
use super::summary::Summary;
use crate::domain::text;
use crate::store::write_atomically;

type Area<B> = DrawingArea<B, Shift>;
type Drawn<B> = Result<(), DrawingAreaErrorKind<<B as DrawingBackend>::ErrorType>>;

const FONT: &str = "sans-serif";
const WIDTH: u32 = 1100;
const TITLE_HEIGHT: u32 = 70;
const LEGEND_WIDTH: u32 = 340;
const GREY: RGBColor = RGBColor(90, 90, 90);
const GRID: RGBColor = RGBColor(228, 228, 228);

/// Okabe and Ito's colours, which stay apart for colour-blind readers, with a darker yellow and a grey.
pub const PALETTE: [(u8, u8, u8); 8] = [
    (0, 114, 178),
    (230, 159, 0),
    (0, 158, 115),
    (204, 121, 167),
    (86, 180, 233),
    (213, 94, 0),
    (148, 138, 0),
    (110, 110, 110),
];

fn series_colour(index: usize) -> RGBColor {
    let (red, green, blue) = PALETTE[index % PALETTE.len()];
    RGBColor(red, green, blue)
}

pub trait Chart {
    fn title(&self) -> String;
    /// Without the title.
    fn height(&self) -> u32;
    fn draw<B: DrawingBackend>(&self, area: &Area<B>) -> Drawn<B>;
}

/// Text that is vertically centred on its point.
fn style(size: u32, colour: &RGBColor, side: HPos) -> TextStyle<'static> {
    (FONT, size)
        .into_font()
        .color(colour)
        .pos(Pos::new(side, VPos::Center))
}

/// Shortens in the middle, because ids differ at both ends.
fn shortened(label: &str, most: usize) -> String {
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

enum Key {
    Dot(RGBColor),
    Ring(RGBColor),
    Arrow(RGBColor),
    Line(RGBColor),
    Dashes(RGBColor),
    Patch(RGBColor),
}

/// Draws a legend at the right, where it cannot hide data, and returns the area that is left.
fn legend<B: DrawingBackend>(
    area: &Area<B>,
    entries: &[(Key, String)],
) -> Result<Area<B>, DrawingAreaErrorKind<B::ErrorType>> {
    let (rest, side) = area.split_horizontally(WIDTH - LEGEND_WIDTH);
    for ((key, label), y) in entries.iter().zip((20..).step_by(24)) {
        match key {
            Key::Dot(colour) => side.draw(&Circle::new((14, y), 5, colour.filled()))?,
            Key::Ring(colour) => side.draw(&Circle::new((14, y), 5, colour.stroke_width(2)))?,
            Key::Arrow(colour) => side.draw(&TriangleMarker::new((14, y), 6, colour.filled()))?,
            Key::Line(colour) => {
                side.draw(&PathElement::new([(2, y), (26, y)], colour.stroke_width(2)))?
            }
            Key::Dashes(colour) => [2, 17].iter().try_for_each(|x| {
                side.draw(&PathElement::new(
                    [(*x, y), (x + 9, y)],
                    colour.stroke_width(2),
                ))
            })?,
            Key::Patch(colour) => {
                side.draw(&Rectangle::new([(4, y - 8), (24, y + 8)], colour.filled()))?
            }
        }
        side.draw_text(
            &shortened(label, 38),
            &style(15, &BLACK, HPos::Left),
            (34, y),
        )?;
    }
    Ok(rest)
}

fn frame<B: DrawingBackend>(backend: B, chart: &impl Chart, subtitle: &str) -> Result<()> {
    let root = backend.into_drawing_area();
    let draw = || -> Drawn<B> {
        root.fill(&WHITE)?;
        root.draw_text(
            &shortened(&chart.title(), 84),
            &style(22, &BLACK, HPos::Left),
            (20, 24),
        )?;
        root.draw_text(
            &shortened(subtitle, 140),
            &style(14, &GREY, HPos::Left),
            (20, 52),
        )?;
        chart.draw(&root.split_vertically(TITLE_HEIGHT).1)?;
        root.present()
    };
    draw().map_err(|error| anyhow!("{error}"))
}

/// Writes `stem.svg` and `stem.png` into `dir`.
pub fn save(chart: &impl Chart, subtitle: &str, dir: &Path, stem: &str) -> Result<()> {
    plotters::style::register_font(FONT, FontStyle::Normal, dejavu::sans::regular())
        .map_err(|_| anyhow!("the built-in font is damaged"))?;
    let size = (WIDTH, TITLE_HEIGHT + chart.height());
    let mut svg = String::new();
    frame(SVGBackend::with_string(&mut svg, size), chart, subtitle)
        .with_context(|| format!("cannot draw {stem}"))?;
    write_atomically(&dir.join(format!("{stem}.svg")), false, |file| {
        Ok(file.write_all(svg.as_bytes())?)
    })?;
    write_atomically(&dir.join(format!("{stem}.png")), false, |file| {
        // plotters encodes a PNG only into a named file.
        let mut scratch = tempfile::Builder::new().suffix(".png").tempfile_in(dir)?;
        frame(BitMapBackend::new(scratch.path(), size), chart, subtitle)?;
        Ok(std::io::copy(&mut scratch, file).map(drop)?)
    })
}

pub fn write_all(summary: &Summary, curves: &[Curves]) -> Result<()> {
    let (dir, sweep) = (summary.out.join("charts"), summary.run.sweep());
    for (ranking, curves) in summary.rankings.iter().zip(curves) {
        let several = summary.rankings.len() > 1;
        let suffix = if several {
            format!("-{}", file_stem(summary, ranking.index))
        } else {
            String::new()
        };
        let name = if several {
            format!("{}, {}", sweep.name, ranking.workload.name)
        } else {
            sweep.name.clone()
        };
        let subtitle = format!("{}. {}", summary.source(), ranking.conditions());
        if !curves.curves.is_empty() {
            save(
                &latency::Latency {
                    name: &name,
                    curves,
                },
                &subtitle,
                &dir,
                &format!("latency{suffix}"),
            )?;
        }
        if let Some(map) = HeatMap::of(sweep, ranking) {
            save(
                &heat_map::Heat { name: &name, map },
                &subtitle,
                &dir,
                &format!("heatmap{suffix}"),
            )?;
        }
        save(
            &ranking::Bars {
                name: &name,
                ranking,
            },
            &subtitle,
            &dir,
            &format!("ranking{suffix}"),
        )?;
    }
    Ok(())
}
