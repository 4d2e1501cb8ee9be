//! The ranking as bars, with their intervals.

use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{Area, Chart, Drawn, FONT, GREY, GRID, Key, legend, series_colour, shortened, style};
use crate::domain::text;
use crate::report::ranking::Ranking;
use crate::report::row::Row;

const MOST_BARS: usize = 20;
const LABEL_WIDTH: u32 = 290;
const OTHER: RGBColor = RGBColor(175, 175, 175);

pub struct Bars<'a> {
    pub name: &'a str,
    pub ranking: &'a Ranking<'a>,
}

impl Bars<'_> {
    fn rows(&self) -> &[Row<'_>] {
        &self.ranking.rows[..self.ranking.rows.len().min(MOST_BARS)]
    }
}

impl Chart for Bars<'_> {
    fn title(&self) -> String {
        let all = self.ranking.rows.len();
        format!(
            "Ranking{}: {}",
            if all > MOST_BARS {
                format!(", first {MOST_BARS} of {all}")
            } else {
                String::new()
            },
            self.name
        )
    }

    fn height(&self) -> u32 {
        90 + 32 * self.rows().len().max(2) as u32
    }

    fn draw<B: DrawingBackend>(&self, area: &Area<B>) -> Drawn<B> {
        let keys = [
            (Key::Patch(series_colour(0)), "rank 1"),
            (Key::Patch(series_colour(4)), "tied with the best"),
            (Key::Patch(OTHER), "slower"),
            (Key::Line(BLACK), "90% interval"),
        ];
        let mut keys = Vec::from(keys.map(|(key, label)| (key, label.to_owned())));
        if let Some(row) = self
            .rows()
            .iter()
            .find(|row| row.label() != row.candidate.id)
        {
            let names = row.candidate.swept.keys().map(|key| format!("  {key}"));
            keys.extend(
                ["labels are the values of".to_owned()]
                    .into_iter()
                    .chain(names)
                    .map(|text| (Key::Line(WHITE), text)),
            );
        }
        let rest = legend(area, &keys)?;
        let rows = self.rows();
        let rate = |row: &Row| row.rank.and(row.rate_per_gpu());
        let reach = |row: &Row| {
            rate(row).map_or(0.0, |rate| {
                row.interval().map_or(rate, |(_, high)| high / row.gpus())
            })
        };
        let right = rows
            .iter()
            .map(reach)
            .reduce(f64::max)
            .filter(|most| *most > 0.0)
            .map_or(1.0, |most| 1.18 * most);
        let mut chart = ChartBuilder::on(&rest)
            .margin(14)
            .margin_left(LABEL_WIDTH)
            .x_label_area_size(48)
            .build_cartesian_2d(0.0..right, 0.0..rows.len() as f64)?;
        chart
            .configure_mesh()
            .disable_y_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .label_style((FONT, 15))
            .x_labels(6)
            .x_label_formatter(&|rate| text::figure(*rate))
            .x_desc("capacity (req/s per GPU)")
            .draw()?;
        for (place, row) in rows.iter().enumerate() {
            let y = (rows.len() - place) as f64 - 0.5;
            let colour = match (row.rank, row.tied) {
                (Some(1), _) => series_colour(0),
                (_, Some(true)) => series_colour(4),
                _ => OTHER,
            };
            chart.draw_series(rate(row).map(|rate| {
                Rectangle::new([(0.0, y - 0.35), (rate, y + 0.35)], colour.filled())
            }))?;
            let interval = rate(row).and(row.interval());
            chart.draw_series(interval.map(|(low, high)| {
                PathElement::new(
                    [(low / row.gpus(), y), (high / row.gpus(), y)],
                    BLACK.stroke_width(2),
                )
            }))?;
            let ((x, y), (left, top)) =
                (chart.backend_coord(&(reach(row), y)), rest.get_base_pixel());
            let figure =
                rate(row).map_or_else(|| row.status.name().replace('_', " "), text::figure);
            rest.draw_text(
                &figure,
                &style(14, &GREY, HPos::Left),
                (x - left + 8, y - top),
            )?;
            rest.draw_text(
                &shortened(&row.label(), 34),
                &style(14, &BLACK, HPos::Right),
                (LABEL_WIDTH as i32 - 10, y - top),
            )?;
        }
        Ok(())
    }
}
