//! Charts as SVG and PNG files. The font is inside the binary, so none has to be installed.

use std::path::Path;

use anyhow::{Context, Result};
use resvg::tiny_skia::{Pixmap, Transform};
use resvg::usvg;

use super::pen::{INK, Pen, Side, shortened};
use super::{Chart, Charts};
use crate::report::best::file_stem;
use crate::report::subject::Report;
use crate::store::write_atomically;

const WIDTH: u32 = 860;
const MARGIN: u32 = 24;
const KEY_HEIGHT: u32 = 22;
const PNG_SCALE: f32 = 1.25;

fn nested((x, y): (u32, u32), (width, height): (u32, u32), body: &str) -> String {
    format!(
        r#"<svg x="{x}" y="{y}" width="{width}" height="{height}" overflow="visible">{body}</svg>"#
    )
}

/// With the names above it and the legend below.
fn framed(chart: &Chart, name: &str, subtitle: &str) -> String {
    let width = chart
        .panels
        .iter()
        .map(|panel| panel.left + panel.least_width + 2 * MARGIN)
        .fold(WIDTH, u32::max);
    let mut heading = Pen::default();
    heading.text(
        (0.0, 26.0),
        Side::Start,
        &shortened(&format!("{}: {name}", chart.title), 76),
        INK,
        r#"font-size="19""#,
    );
    heading.text(
        (0.0, 50.0),
        Side::Start,
        &shortened(subtitle, 124),
        INK,
        r#"font-size="12" opacity="0.7""#,
    );
    let (mut body, mut y) = (nested((MARGIN, 0), (width, 70), &heading.0), 70);
    for panel in &chart.panels {
        body += &nested(
            (MARGIN + panel.left, y),
            (width - panel.left - 2 * MARGIN, panel.height),
            &panel.body,
        );
        y += panel.height + 8;
    }
    let keys: Vec<_> = chart.keys.iter().filter(|key| key.is_shown).collect();
    for pair in keys.chunks(2) {
        for (key, x) in pair.iter().zip([MARGIN, WIDTH / 2]) {
            let mut pen = Pen(key.swatch.clone());
            pen.text(
                (100.0, 8.0),
                Side::Start,
                &shortened(&key.label, 52),
                INK,
                r#"dx="8""#,
            );
            body += &nested((x, y), (24, 16), &pen.0);
        }
        y += KEY_HEIGHT;
    }
    let height = y + MARGIN / 2;
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="DejaVu Sans, sans-serif" font-size="13" color="#1b1f24"><rect width="100%" height="100%" fill="#fff"/>{body}</svg>"##
    )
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
    let svg = framed(chart, name, subtitle);
    let png = png(&svg).with_context(|| format!("cannot draw {stem}"))?;
    for (ending, bytes) in [("svg", svg.as_bytes()), ("png", &png)] {
        write_atomically(&dir.join(format!("{stem}.{ending}")), false, |file| {
            Ok(file.write_all(bytes)?)
        })?;
    }
    Ok(())
}

pub fn write_all(report: &Report, charts: &[Charts]) -> Result<()> {
    let (dir, sweep) = (report.out.join("charts"), report.run.sweep());
    for (ranking, charts) in report.rankings.iter().zip(charts) {
        let (name, suffix) = match report.rankings.len() {
            1 => (sweep.name.clone(), String::new()),
            _ => (
                format!("{}, {}", sweep.name, ranking.workload.name),
                format!("-{}", file_stem(report, ranking.index)),
            ),
        };
        let subtitle = format!("{}. {}", report.source(), ranking.conditions());
        let named = [
            ("latency", charts.latency.as_ref()),
            ("heatmap", charts.heatmap.as_ref()),
            ("ranking", Some(&charts.ranking)),
        ];
        for (stem, chart) in named
            .into_iter()
            .filter_map(|(stem, chart)| Some((stem, chart?)))
        {
            save(chart, (&name, &subtitle), &dir, &format!("{stem}{suffix}"))?;
        }
    }
    Ok(())
}
