//! Each chart is described once. plotters draws it for the files and for the page.

mod bars;
mod draw;
mod files;
pub mod frontier;
mod heat_map;
mod interactive;
mod latency;
mod plot;
pub mod trend;

use anyhow::Result;
use serde_json::Value;

pub use files::save;

use super::best::file_stem;
use super::curves::Curves;
use super::heat::HeatMap;
use super::subject::Report;
use crate::conclude::Ranking;
use crate::conclude::frontier::Frontier;
use crate::store::Run;
use plot::Chart;

/// Those of one workload, by the names of their files.
pub struct Charts(Vec<(&'static str, Chart)>);

impl Charts {
    pub fn of(run: &Run, ranking: &Ranking, trade_off: &Frontier) -> Charts {
        let curves = Curves::of(run, ranking);
        let map = HeatMap::of(run.sweep(), ranking);
        let charts = [
            ("latency", latency::against_rate(&curves)),
            ("ranking", Some(bars::chart(ranking))),
            ("heatmap", map.map(|map| heat_map::chart(&map))),
            ("throughput", latency::against_throughput(&curves)),
            ("frontier", frontier::chart(trade_off, run.sweep())),
        ];
        Charts(
            charts
                .into_iter()
                .filter_map(|(stem, chart)| Some((stem, chart?)))
                .collect(),
        )
    }

    pub fn for_page(&self) -> Result<Value> {
        let charts = self.0.iter();
        charts
            .map(|(stem, chart)| Ok((*stem, interactive::for_page(chart)?)))
            .collect()
    }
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
        for (stem, chart) in &charts.0 {
            save(chart, (&name, &subtitle), &dir, &format!("{stem}{suffix}"))?;
        }
    }
    Ok(())
}
