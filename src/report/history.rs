//! The trend over the runs in a folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde_json::Value;

use super::charts::save;
use super::charts::trend::{self, Night};
use super::prose::plain_table;
use super::row::{Cells, Row, number};
use super::summary::{Summary, date};
use super::tables::csv;
use crate::domain::{Ending, text};
use crate::store::{Folder, Run, write_atomically};
use crate::vllm::flags;

pub struct History {
    /// One for each run and workload, oldest first.
    pub rows: Vec<Cells>,
    pub warnings: Vec<String>,
    trend: IndexMap<String, Vec<Night>>,
}

/// Links such as `latest` are passed over, so that no run counts twice.
fn run_folders(dir: &Path, depth: usize) -> std::io::Result<Vec<PathBuf>> {
    if dir.join(Folder::RUN_JOURNAL).exists() {
        return Ok(vec![dir.to_owned()]);
    }
    let entries = std::fs::read_dir(dir)?
        .flatten()
        .filter(|entry| depth > 0 && entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(entries
        .flat_map(|entry| run_folders(&entry.path(), depth - 1).unwrap_or_default())
        .collect())
}

impl History {
    pub fn read(dir: &Path) -> Result<History> {
        let (mut found, mut warnings) = (Vec::new(), Vec::new());
        for path in run_folders(dir, 2).with_context(|| format!("cannot read {}", dir.display()))? {
            match Run::read(Folder::at(&path)) {
                Ok(run) if run.header.derived_from.is_none() => {
                    found.extend(entries(&Summary::of(&run), path.strip_prefix(dir)?))
                }
                Ok(_) => {}
                Err(error) => warnings.push(format!("left out: {error:#}")),
            }
        }
        ensure!(
            !found.is_empty(),
            "{} holds no run; give the folder above the runs, such as results/NAME",
            dir.display()
        );
        found.sort_by(|a, b| a.0.at.total_cmp(&b.0.at));
        // A line joins only runs that can be compared.
        let mut series: IndexMap<[String; 5], Vec<Night>> = IndexMap::new();
        let mut rows = Vec::new();
        for (night, cells) in found {
            series
                .entry(
                    ["name", "workload", "budget", "traffic", "simulated"]
                        .map(|key| flags::word(&cells[key])),
                )
                .or_default()
                .push(night);
            rows.push(cells);
        }
        let mut trend = IndexMap::new();
        for (number, ([name, workload, budget, ..], nights)) in series.into_iter().enumerate() {
            let label = format!(
                "{}, {budget}",
                if workload == "default" {
                    name
                } else {
                    workload
                }
            );
            trend.insert(
                if trend.contains_key(&label) {
                    format!("{label} ({})", number + 1)
                } else {
                    label
                },
                nights,
            );
        }
        Ok(History {
            rows,
            warnings,
            trend,
        })
    }

    pub fn write(&self, dir: &Path) -> Result<()> {
        let table = csv(self.rows[0].keys(), &self.rows)?;
        write_atomically(&dir.join("history.csv"), false, |file| {
            Ok(file.write_all(table.as_bytes())?)
        })?;
        let simulated = self
            .rows
            .iter()
            .filter(|row| row["simulated"] == true)
            .count();
        let subtitle = if simulated > 0 {
            format!("SIMULATED: {simulated} of {} points", self.rows.len())
        } else {
            text::count(self.rows.len(), "point")
        };
        save(
            &trend::chart(&self.trend),
            ("from run to run", &subtitle),
            dir,
            "history",
        )
    }

    pub fn table(&self) -> String {
        let columns = [
            "date",
            "name",
            "workload",
            "winner",
            "recommended_rate",
            "max_rate",
            "max_rate_low",
            "max_rate_high",
            "vllm_version",
        ];
        let cell = |value: &Value| {
            if value.is_null() {
                String::new()
            } else {
                value
                    .as_f64()
                    .map_or_else(|| text::excerpt(&flags::word(value), 40), text::figure)
            }
        };
        plain_table(
            &columns,
            self.rows
                .iter()
                .map(|row| columns.iter().map(|column| cell(&row[*column])).collect()),
        )
    }
}

fn entries(summary: &Summary, path: &Path) -> Vec<(Night, Cells)> {
    let run = summary.run;
    let mut entries = Vec::new();
    for ranking in &summary.rankings {
        let winner = ranking.winner();
        let (rate, interval) = (
            winner.and_then(Row::rate_per_gpu),
            winner.and_then(Row::interval),
        );
        let cells = [
            ("date", date(run.created_at).into()),
            ("run", path.to_string_lossy().into()),
            ("name", run.sweep().name.as_str().into()),
            ("workload", ranking.workload.name.as_str().into()),
            ("winner", winner.map(|row| row.candidate.id.as_str()).into()),
            (
                "recommended_rate",
                number(winner.and_then(|row| row.recommended)),
            ),
            ("max_rate", number(winner.and_then(Row::rate))),
            ("max_rate_low", number(interval.map(|(low, _)| low))),
            ("max_rate_high", number(interval.map(|(_, high)| high))),
            ("rate_per_gpu", number(rate)),
            ("complete", (run.ending == Some(Ending::Complete)).into()),
            ("simulated", summary.is_simulated().into()),
            ("vllm_version", summary.seen(|info| &info.version).into()),
            ("gpu_model", summary.seen(|info| &info.gpu_model).into()),
            ("driver", summary.seen(|info| &info.driver).into()),
            ("traffic", ranking.workload.spec.to_string().into()),
            ("budget", ranking.workload.slo.to_string().into()),
        ];
        let interval = interval
            .zip(winner)
            .map(|((low, high), row)| (low / row.gpus(), high / row.gpus()));
        entries.push((
            Night {
                at: run.created_at,
                rate,
                interval,
            },
            cells
                .map(|(name, value)| (name.to_owned(), value))
                .into_iter()
                .collect(),
        ));
    }
    entries
}
