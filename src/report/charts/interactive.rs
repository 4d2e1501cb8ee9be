//! A chart for the page. Each mark is drawn by itself, so that it can have a tooltip and be switched off.

use anyhow::Result;
use serde_json::{Value, json};

use super::draw::{self, Area};
use super::plot::{Chart, INK, Key, Mark, Plot};
use crate::domain::text;

/// In pixels. The page scales it, and at this width the text is readable on a phone and not large on a desktop.
const WIDTH: u32 = 460;

/// What lies inside the `svg` element.
fn body(size: (u32, u32), draw: impl FnOnce(&Area) -> Result<()>) -> Result<String> {
    let whole = draw::svg(size, draw)?;
    let inner = whole
        .split_once('>')
        .unwrap_or_default()
        .1
        .trim_end()
        .trim_end_matches("</svg>");
    let ink = format!("\"#{:02X}{:02X}{:02X}\"", INK.0, INK.1, INK.2);
    Ok(inner.replace(&ink, "\"currentColor\""))
}

fn panel(plot: &Plot) -> Result<Value> {
    let size = (WIDTH.max(plot.least_width), plot.height);
    let mark = |mark: &Mark| {
        Ok(json!({
            "class": mark.class,
            "tip": text::excerpt(&mark.tip, 400),
            "series": mark.series.as_ref().map(|series| &series.id),
            "is_shown": mark.is_shown(),
            "body": body(size, |area| draw::mark(&draw::canvas(area, plot)?, mark))?,
        }))
    };
    Ok(json!({
        "width": size.0,
        "height": size.1,
        "least_width": plot.least_width * 4 / 5,
        "axes": body(size, |area| draw::axes(area, plot))?,
        "marks": plot.marks.iter().map(mark).collect::<Result<Vec<_>>>()?,
    }))
}

fn key(key: &Key) -> Result<Value> {
    let plot = key.plot();
    Ok(json!({
        "label": key.label,
        "series": key.swatch.series.as_ref().map(|series| &series.id),
        "is_shown": key.swatch.is_shown(),
        "swatch": body((22, plot.height), |area| draw::mark(&draw::canvas(area, &plot)?, &key.swatch))?,
    }))
}

pub fn for_page(chart: &Chart) -> Result<Value> {
    Ok(json!({
        "title": chart.title,
        "panels": chart.plots.iter().map(panel).collect::<Result<Vec<_>>>()?,
        "keys": chart.keys.iter().map(key).collect::<Result<Vec<_>>>()?,
    }))
}
