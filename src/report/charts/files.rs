//! Charts as SVG and PNG files. The font is inside the binary, so none has to be installed.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::style::WHITE;
use resvg::tiny_skia::{Pixmap, Transform};
use resvg::usvg;

use super::draw::{self, TEXT_SIZE, font};
use super::plot::{Chart, HPos, INK, Key, shortened};
use crate::store::write_atomically;

const WIDTH: u32 = 900;
const MARGIN: u32 = 20;
const HEADING_HEIGHT: u32 = 70;
const KEY_HEIGHT: u32 = 24;
const PNG_SCALE: f32 = 1.25;

/// With the names above it and the legend below.
fn framed(chart: &Chart, name: &str, subtitle: &str) -> Result<String> {
    let keys: Vec<&Key> = chart
        .keys
        .iter()
        .filter(|key| key.swatch.is_shown())
        .collect();
    let widths = chart.plots.iter().map(|plot| plot.least_width + 2 * MARGIN);
    let plots_height: u32 = chart.plots.iter().map(|plot| plot.height + 8).sum();
    let height =
        HEADING_HEIGHT + plots_height + keys.len().div_ceil(2) as u32 * KEY_HEIGHT + MARGIN;
    draw::svg((widths.fold(WIDTH, u32::max), height), |whole| {
        whole.fill(&WHITE)?;
        let (heading, mut rest) = whole
            .margin(0, 0, MARGIN, MARGIN)
            .split_vertically(HEADING_HEIGHT);
        let title = shortened(&format!("{}: {name}", chart.title), 80);
        heading.draw_text(&title, &font(23.0, INK, HPos::Left), (0, 26))?;
        heading.draw_text(
            &shortened(subtitle, 130),
            &font(15.0, INK, HPos::Left),
            (0, 50),
        )?;
        for plot in &chart.plots {
            let (area, below) = rest.split_vertically(plot.height + 8);
            draw::plot(&area.margin(0, 8, 0, 0), plot)?;
            rest = below;
        }
        for (key, place) in keys.iter().zip(0..) {
            let (x, y) = (place % 2 * WIDTH / 2, place / 2 * KEY_HEIGHT);
            draw::plot(&rest.clone().shrink((x, y), (22, 16)), &key.plot())?;
            let style = font(0.93 * TEXT_SIZE, INK, HPos::Left);
            rest.draw_text(
                &shortened(&key.label, 56),
                &style,
                (x as i32 + 30, y as i32 + 8),
            )?;
        }
        Ok(())
    })
}

fn png(svg: &str) -> Result<Vec<u8>> {
    let font = usvg::FontdbResolver::new(|| {
        let mut fonts = usvg::fontdb::Database::new();
        fonts.load_font_data(dejavu::sans::regular().to_vec());
        fonts
    });
    let resolvers = usvg::Resolvers {
        font: &font,
        ..Default::default()
    };
    let tree = usvg::Tree::from_str(svg, &usvg::Options::default(), &resolvers)?;
    let size = tree.size().to_int_size().scale_by(PNG_SCALE);
    let mut pixels = size
        .and_then(|size| Pixmap::new(size.width(), size.height()))
        .context("it has no size")?;
    resvg::render(
        &tree,
        Transform::from_scale(PNG_SCALE, PNG_SCALE),
        &mut pixels.as_mut(),
    );
    Ok(pixels.encode_png()?)
}

/// Writes `stem.svg` and `stem.png` into `dir`.
pub fn save(chart: &Chart, (name, subtitle): (&str, &str), dir: &Path, stem: &str) -> Result<()> {
    let svg = framed(chart, name, subtitle)?;
    let png = png(&svg).with_context(|| format!("cannot draw {stem}"))?;
    for (ending, bytes) in [("svg", svg.as_bytes()), ("png", &png)] {
        write_atomically(&dir.join(format!("{stem}.{ending}")), false, |file| {
            Ok(file.write_all(bytes)?)
        })?;
    }
    Ok(())
}
