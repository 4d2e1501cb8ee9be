//! The trend over the runs in a folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde_json::Value;

use super::charts::save;
use super::charts::trend::{self, Night};
use super::prose::plain_table;
use super::tables::csv;
use crate::conclude::Row;
use crate::conclude::gate::compare;
use crate::conclude::trend::{slope, steps};
use crate::domain::text::date;
use crate::domain::{Ending, text};
use crate::report::cells::Cells;
use crate::report::cells::number;
use crate::report::subject::Report;
use crate::stats::sample::median;
use crate::store::{Folder, Run, write_atomically};

pub struct History {
    /// One for each run and workload, oldest first.
    pub rows: Vec<Cells>,
    pub warnings: Vec<String>,
    /// The change, the slope and the steps of each series.
    pub remarks: Vec<String>,
    trend: IndexMap<String, Vec<Night>>,
}

/// One run under one workload.
struct Entry {
    night: Night,
    /// The relative standard error of its rate.
    error: f64,
    path: PathBuf,
    cells: Cells,
}

fn what_changed(before: &Path, after: &Path) -> Result<String> {
    let [old, new] = [before, after].map(|dir| Run::read(Folder::at(dir)));
    let comparison = compare(&Report::of(&old?), &Report::of(&new?), 0.0)?;
    let causes = comparison.causes.into_iter().map(|cause| cause.text);
    let changes = comparison.set_up_differences.into_iter().chain(causes);
    Ok(changes
        .reduce(|a, b| format!("{a}; {b}"))
        .unwrap_or("nothing that the runs tell".to_owned()))
}

/// Fills in the columns that depend on the rest of a series, and says the same in words.
fn annotate(found: &mut [Entry], series: &[usize], dir: &Path) -> Vec<String> {
    let rated = series
        .iter()
        .filter_map(|place| Some((*place, found[*place].night.rate?.ln())));
    let (places, rates): (Vec<usize>, Vec<f64>) = rated.unzip();
    let Some(slope) = slope(&rates) else {
        return Vec::new();
    };
    let is_reference = |place: &usize| {
        let path = &found[*place].path;
        path.with_file_name("reference")
            .canonicalize()
            .is_ok_and(|it| path.canonicalize().is_ok_and(|own| own == it))
    };
    let reference = places.iter().position(is_reference).unwrap_or(0);
    let percent = |log: f64| 100.0 * log.exp_m1();
    for (place, rate) in places.iter().zip(&rates) {
        found[*place].cells["change_pct"] = number(Some(percent(rate - rates[reference])));
        found[*place].cells["slope_pct"] = number(Some(percent(slope)));
    }
    let name = |entry: &Entry| {
        format!(
            "{} ({})",
            text::word(&entry.cells["date"]),
            entry
                .path
                .strip_prefix(dir)
                .unwrap_or(&entry.path)
                .display()
        )
    };
    let mut remarks = vec![format!(
        "{:+.1}% since {}; the slope is {:+.2}% a run",
        percent(rates[rates.len() - 1] - rates[reference]),
        name(&found[places[reference]]),
        percent(slope)
    )];
    let error = median(places.iter().map(|place| found[*place].error)).unwrap_or(0.0);
    for (night, step) in steps(&rates, std::f64::consts::SQRT_2 * error) {
        let changed = what_changed(&found[places[night - 1]].path, &found[places[night]].path)
            .unwrap_or_else(|error| format!("{error:#}"));
        let entry = &mut found[places[night]];
        remarks.push(format!(
            "a step of {:+.1}% began on {}. What changed: {changed}",
            percent(step),
            name(entry)
        ));
        entry.cells["step_pct"] = number(Some(percent(step)));
        entry.cells["changed"] = changed.into();
    }
    remarks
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
                    found.extend(entries(&Report::of(&run), path.strip_prefix(dir)?))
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
        found.sort_by(|a, b| a.night.at.total_cmp(&b.night.at));
        // A line joins only runs that can be compared.
        let mut series: IndexMap<[String; 5], Vec<usize>> = IndexMap::new();
        for (place, entry) in found.iter().enumerate() {
            series
                .entry(
                    ["name", "workload", "budget", "traffic", "simulated"]
                        .map(|key| text::word(&entry.cells[key])),
                )
                .or_default()
                .push(place);
        }
        let (mut trend, mut remarks) = (IndexMap::new(), Vec::new());
        for (number, ([name, workload, budget, ..], places)) in series.into_iter().enumerate() {
            let nights = places.iter().map(|place| found[*place].night).collect();
            let label = format!(
                "{}, {budget}",
                if workload == "default" {
                    name
                } else {
                    workload
                }
            );
            remarks.extend(
                annotate(&mut found, &places, dir)
                    .into_iter()
                    .map(|remark| format!("{label}: {remark}")),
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
            rows: found.into_iter().map(|entry| entry.cells).collect(),
            remarks,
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
            "change_pct",
            "vllm_version",
        ];
        let cell = |value: &Value| {
            if value.is_null() {
                String::new()
            } else {
                value
                    .as_f64()
                    .map_or_else(|| text::excerpt(&text::word(value), 40), text::figure)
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

fn entries(report: &Report, path: &Path) -> Vec<Entry> {
    let run = report.run;
    let mut entries = Vec::new();
    for ranking in &report.rankings {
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
            ("simulated", report.is_simulated().into()),
            (
                "vllm_version",
                report.versions(crate::domain::EngineName::Vllm).into(),
            ),
            ("gpu_model", report.seen(|info| &info.gpu_model).into()),
            ("driver", report.seen(|info| &info.driver).into()),
            ("traffic", ranking.workload.spec.to_string().into()),
            ("budget", ranking.workload.slo.to_string().into()),
            ("change_pct", Value::Null),
            ("slope_pct", Value::Null),
            ("step_pct", Value::Null),
            ("changed", Value::Null),
        ];
        let interval = interval
            .zip(winner)
            .map(|((low, high), row)| (low / row.gpus(), high / row.gpus()));
        entries.push(Entry {
            night: Night {
                at: run.created_at,
                rate,
                interval,
            },
            error: winner
                .and_then(|row| row.estimate.as_ref())
                .map_or(0.0, |estimate| estimate.own_error),
            path: run.folder.path.clone(),
            cells: cells
                .map(|(name, value)| (name.to_owned(), value))
                .into_iter()
                .collect(),
        });
    }
    entries
}
