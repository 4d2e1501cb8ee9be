//! A whole run as its readers see it. Every output is made from this.

use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::compare::{Comparison, compare};
use super::ranking::Ranking;
use super::row::{Cells, Row};
use super::sizing::Sizing;
use super::{best, cautions, tables};
use crate::config::Target;
use crate::domain::{Ending, ServerInfo, Status, text};
use crate::store::{Folder, Run};

pub struct Summary<'a> {
    pub run: &'a Run,
    pub rankings: Vec<Ranking<'a>>,
    pub warnings: Vec<String>,
    /// With the reference run, once `compare_with_reference` has been called.
    pub comparison: Option<Comparison>,
    /// Where the outputs go.
    pub out: std::path::PathBuf,
}

/// Seconds since the Unix epoch, in RFC 3339.
pub fn date(epoch_s: f64) -> String {
    jiff::Timestamp::from_second(epoch_s as i64)
        .unwrap_or_default()
        .to_string()
}

impl<'a> Summary<'a> {
    pub fn of(run: &'a Run) -> Summary<'a> {
        let rankings = (0..run.sweep().workloads.len())
            .map(|index| Ranking::new(run, index))
            .collect();
        let mut summary = Summary {
            run,
            rankings,
            warnings: Vec::new(),
            comparison: None,
            out: run.folder.path.clone(),
        };
        // The shared setting is confirmed for every workload, also where another one leads.
        let shared = summary.overall().map(|(row, _)| row.candidate.id.clone());
        for ranking in &mut summary.rankings {
            if let Some(row) = ranking
                .rows
                .iter_mut()
                .find(|row| Some(&row.candidate.id) == shared.as_ref())
            {
                row.recommended = row.state.confirmed(ranking.index);
            }
        }
        summary.warnings = cautions::warnings(&summary);
        summary
    }

    pub fn compare_with_reference(&mut self) -> anyhow::Result<()> {
        if let Some((dir, threshold)) = &self.run.header.reference
            && !matches!(self.run.ending, Some(Ending::Signal(_)) | None)
        {
            self.comparison = Some(compare(
                &Summary::of(&Run::read(Folder::at(dir))?),
                self,
                *threshold,
            )?);
        }
        Ok(())
    }

    /// The overall winner under each workload.
    pub fn deployed(&self) -> Vec<(&Ranking<'a>, &Row<'a>)> {
        let id = self.overall().map(|(row, _)| &row.candidate.id);
        self.rankings
            .iter()
            .filter_map(|ranking| Some((ranking, ranking.row(id?)?)))
            .collect()
    }

    /// Of the overall winner: enough for any one of the workloads.
    pub fn fleet(&self) -> Option<Sizing> {
        let capacity = self.run.sweep().capacity.as_ref();
        let sized = self
            .deployed()
            .into_iter()
            .map(|(_, row)| Sizing::of(row, None, capacity));
        sized
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .max_by_key(|sizing| sizing.replicas)
    }

    /// The different values that the run's servers gave, joined.
    pub fn seen(&self, pick: fn(&ServerInfo) -> &Option<String>) -> Option<String> {
        let infos = self.run.states.iter().flat_map(|state| &state.ready);
        let values: IndexSet<&str> = infos
            .filter_map(|(info, _)| pick(info).as_deref())
            .collect();
        (!values.is_empty()).then(|| values.into_iter().collect::<Vec<_>>().join(", "))
    }

    pub fn is_simulated(&self) -> bool {
        self.run.sweep().is_simulated()
            || self
                .seen(|info| &info.version)
                .is_some_and(|version| version.contains("simulated"))
    }

    /// What the figures were measured on.
    pub fn source(&self) -> String {
        let version = self.seen(|info| &info.version);
        let server = version
            .as_ref()
            .map_or("a server".to_owned(), |version| format!("vLLM {version}"));
        match (&self.run.sweep().target, self.seen(|info| &info.gpu_model)) {
            _ if self.is_simulated() => "SIMULATED: not measured on a GPU".to_owned(),
            (Target::Url(endpoint), _) => format!("{server} at {}", endpoint.url),
            (_, Some(gpu)) => format!("{server} on {gpu}"),
            _ => match self.seen(|info| &info.device).as_deref() {
                Some("cpu") => format!("{server} on a CPU"),
                Some(device) => format!("{server} on a `{device}` device"),
                None => format!("{server}, on hardware that it did not name"),
            },
        }
    }

    /// What may differ between two runs of the same workloads.
    pub fn set_up(&self) -> IndexMap<&'static str, Option<String>> {
        IndexMap::from([
            ("servetune", Some(self.run.header.servetune_version.clone())),
            ("vLLM", self.seen(|info| &info.version)),
            ("GPU", self.seen(|info| &info.gpu_model)),
            ("driver", self.seen(|info| &info.driver)),
            ("nodes", self.seen(|info| &info.host)),
            ("model", Some(self.run.sweep().model.clone())),
            ("simulated", self.is_simulated().then(|| "yes".to_owned())),
        ])
    }

    pub fn has_winner(&self) -> bool {
        self.rankings
            .iter()
            .all(|ranking| ranking.winner().is_some())
    }

    /// Whether any candidate was measured, whatever came of it.
    pub fn measured_any(&self) -> bool {
        let was_running = |row: &Row| {
            row.status == Status::Unfinished
                && self.run.ending == Some(Ending::TimeLimit)
                && !row.state.trials.is_empty()
        };
        self.rankings
            .iter()
            .flat_map(|ranking| &ranking.rows)
            .any(|row| row.status <= Status::OverBudget || was_running(row))
    }

    /// The candidate whose worst share of a workload's best rate is highest, with that share. For one workload, rank 1.
    pub fn overall(&self) -> Option<(&Row<'a>, f64)> {
        let share = |ranking: &Ranking, id: &str| {
            let row = ranking.row(id).filter(|row| row.rank.is_some())?;
            Some(if row.rank == Some(1) {
                1.0
            } else {
                (row.rate_per_gpu()? / ranking.winner()?.rate_per_gpu()?).min(0.9999)
            })
        };
        let rows = self.rankings[0]
            .rows
            .iter()
            .take(if self.rankings.len() == 1 {
                1
            } else {
                usize::MAX
            });
        let worst = rows.filter_map(|row| {
            let shares: Option<Vec<f64>> = self
                .rankings
                .iter()
                .map(|ranking| share(ranking, &row.candidate.id))
                .collect();
            Some((row, shares?.into_iter().fold(1.0, f64::min)))
        });
        worst.min_by(|a, b| b.1.total_cmp(&a.1))
    }

    /// The sentence about all workloads together, where there are several.
    pub fn overall_line(&self) -> Option<String> {
        let line = self.overall().map_or(
            "No candidate meets the budget of every workload".to_owned(),
            |(row, share)| {
                let percent = text::figure(100.0 * share);
                let rate = |(ranking, row): (&Ranking, &Row)| match row.recommended {
                    Some(rate) => format!("{} req/s for {}", text::figure(rate), ranking.workload.name),
                    None => format!("none for {}", ranking.workload.name),
                };
                let rates: Vec<String> = self.deployed().into_iter().map(rate).collect();
                let fleet = self.fleet().and_then(|fleet| fleet.decision("of any one of them"));
                format!("Least bad across all workloads: {}, with at least {percent}% of each one's best rate per GPU. Confirmed: {}{}", row.candidate.id, rates.join(", "), fleet.map_or(String::new(), |fleet| format!(". {fleet}")))
            },
        );
        (self.rankings.len() > 1).then_some(line)
    }

    /// The command that deploys the overall winner.
    pub fn command(&self) -> Option<String> {
        best::command(self.run.sweep(), self.overall()?.0)
    }

    pub fn rows(&self) -> Vec<Cells> {
        let (keys, metrics) = (
            self.run.sweep().swept_keys(),
            tables::metric_names(self.run.sweep()),
        );
        let cells = |ranking: &Ranking| {
            ranking
                .rows
                .iter()
                .map(|row| row.cells(&ranking.workload.name, &keys, &metrics))
                .collect::<Vec<_>>()
        };
        self.rankings.iter().flat_map(cells).collect()
    }

    /// The content of `result.json`.
    pub fn json(&self) -> Value {
        let (run, header) = (self.run, &self.run.header);
        let workload = |ranking: &Ranking| {
            json!({
                "name": ranking.workload.name,
                "traffic": ranking.workload.spec.to_string(),
                "budget": ranking.workload.slo.to_string(),
                "winner": ranking.winner().map(|row| &row.candidate.id),
                "recommended_rate": ranking.winner().and_then(|row| row.recommended),
                "max_rate": ranking.winner().and_then(Row::rate),
                "gain_over_baseline": ranking.gain,
                "changes": ranking.steps,
                "best_lossless": ranking.best_lossless().map(|row| &row.candidate.id),
                                "best_lossless_rate": ranking.best_lossless().and_then(|row| row.state.confirmed(ranking.index)),
                "best_lossless_command": ranking.lossless_command(),
                "sizing": ranking.sizing,
                "advice": ranking.advice,
                "closest": ranking.near_miss,
            })
        };
        json!({
            "format_version": header.format_version,
            "name": run.sweep().name,
            "folder": run.folder.path.to_string_lossy(),
            "date": date(run.created_at),
            "simulated": self.is_simulated(),
            "ending": run.ending,
            "derived_from": header.derived_from,
            "versions": {"servetune": header.servetune_version, "vllm": self.seen(|info| &info.version)},
            "hardware": {"gpu_model": self.seen(|info| &info.gpu_model), "driver": self.seen(|info| &info.driver), "nodes": self.seen(|info| &info.host)},
            "best": self.overall().map(|(row, share)| json!({"candidate": row.candidate.id, "worst_share_of_best": share, "command": self.command(), "recommended_rates": self.deployed().iter().map(|(ranking, row)| (&ranking.workload.name, json!(row.recommended))).collect::<Value>()})),
            "workloads": self.rankings.iter().map(workload).collect::<Vec<_>>(),
            "results": self.rows(),
            "classes": super::classes::rows(self),
            "comparison": self.comparison,
            "operation": super::deploy::Operation::of(self),
            "warnings": self.warnings,
            "wall_s": run.wall_s,
            "server_s": run.states.iter().map(|state| state.server_s).sum::<f64>(),
            "sweep": run.sweep(),
        })
    }
}
