//! Has plotters draw a plot.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::plot::{Axis, INK, Labels, Mark, Plot, Shape};
use crate::domain::text;

pub type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
pub type Canvas<'a, 'b> =
    ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

/// In plotters' units, which come to 14 pixels.
pub const TEXT_SIZE: f64 = 17.4;
/// About what a letter takes, in pixels.
pub const LETTER_WIDTH: u32 = 9;

pub fn font(size: f64, colour: RGBColor, side: HPos) -> TextStyle<'static> {
    let style = ("DejaVu Sans, sans-serif", size).into_font().color(&colour);
    style.pos(Pos::new(side, VPos::Center))
}

pub fn svg(size: (u32, u32), draw: impl FnOnce(&Area) -> Result<()>) -> Result<String> {
    let mut text = String::new();
    draw(&SVGBackend::with_string(&mut text, size).into_drawing_area())?;
    Ok(text)
}

fn label(axis: &Axis, value: f64) -> String {
    match &axis.labels {
        Labels::None => String::new(),
        Labels::Numbers => text::figure(value),
        Labels::Times(pattern) => {
            let time = jiff::Timestamp::from_second(value as i64).unwrap_or_default();
            time.strftime(pattern).to_string()
        }
        Labels::Names(names) => {
            let is_whole = (value - value.round()).abs() < 0.01;
            let name = names.get(value.round() as usize).filter(|_| is_whole);
            name.cloned().unwrap_or_default()
        }
    }
}

fn most_labels(axis: &Axis) -> usize {
    match &axis.labels {
        Labels::Names(names) => 2 * names.len() + 1,
        Labels::Times(_) => 4,
        Labels::None | Labels::Numbers => 7,
    }
}

/// Lays out the plot, and draws nothing yet.
pub fn canvas<'a, 'b>(area: &'a Area<'b>, plot: &Plot) -> Result<Canvas<'a, 'b>> {
    let mut builder = ChartBuilder::on(area);
    let letters = match &plot.y.labels {
        Labels::None => None,
        Labels::Names(names) => names.iter().map(|name| name.chars().count()).max(),
        _ => Some(label(&plot.y, plot.y.range.end).len().max(3)),
    };
    if let Some(letters) = letters {
        let left = letters as u32 * LETTER_WIDTH + 14;
        builder
            .margin_top(44)
            .margin_right(22)
            .x_label_area_size(46)
            .y_label_area_size(left);
    }
    Ok(builder.build_cartesian_2d(plot.x.range.clone(), plot.y.range.clone())?)
}

pub fn axes(area: &Area, plot: &Plot) -> Result<()> {
    let grid = match plot.y.labels {
        Labels::None => return Ok(()),
        Labels::Names(_) => TRANSPARENT,
        _ => INK.mix(0.13),
    };
    let style = font(TEXT_SIZE, INK, HPos::Left);
    canvas(area, plot)?
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(grid)
        .axis_style(grid)
        .label_style(style.clone())
        .x_desc(&plot.x.name)
        .x_labels(most_labels(&plot.x))
        .y_labels(most_labels(&plot.y))
        .x_label_formatter(&|value| label(&plot.x, *value))
        .y_label_formatter(&|value| label(&plot.y, *value))
        .draw()?;
    Ok(area.draw_text(&plot.y.name, &style, (2, 12))?)
}

pub fn mark(canvas: &Canvas, mark: &Mark) -> Result<()> {
    let (area, colour) = (canvas.plotting_area(), mark.colour);
    match mark.shape.clone() {
        Shape::Line(spots, width) => {
            area.draw(&PathElement::new(spots, colour.stroke_width(width)))
        }
        Shape::Dashed(ends) => area.draw(&DashedPathElement::new(ends.to_vec(), 5, 4, colour)),
        Shape::Band(spots) => area.draw(&Polygon::new(spots, colour.mix(0.18))),
        Shape::Dot(spot) => area.draw(&Circle::new(spot, 5, colour.filled())),
        Shape::Ring(spot) => area.draw(&Circle::new(spot, 4, colour.stroke_width(2))),
        Shape::Patch(corners) => area.draw(&Rectangle::new(corners, colour.filled())),
        Shape::Frame([from, to]) => {
            let outline = [
                from,
                (to.0, from.1),
                to,
                (from.0, to.1),
                from,
                (to.0, from.1),
            ];
            area.draw(&PathElement::new(outline, colour.stroke_width(3)))
        }
        Shape::Text(spot, offset, side, words) => {
            let words = Text::new(words, offset, font(TEXT_SIZE, colour, side));
            area.draw(&(EmptyElement::at(spot) + words))
        }
    }?;
    Ok(())
}

/// With the marks that are shown unasked.
pub fn plot(area: &Area, plot: &Plot) -> Result<()> {
    axes(area, plot)?;
    let canvas = canvas(area, plot)?;
    let mut shown = plot.marks.iter().filter(|it| it.is_shown());
    shown.try_for_each(|it| mark(&canvas, it))
}
