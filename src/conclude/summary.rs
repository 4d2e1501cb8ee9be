//! A whole run as its readers see it. Every output is made from this.

use indexmap::{IndexMap, IndexSet};

use super::finalists::best_for_all;
use super::ranking::Ranking;
use super::row::Row;
use super::sizing::Sizing;
use crate::domain::{Ending, EngineName, ServerInfo, Status};
use crate::store::Run;

pub struct Summary<'a> {
    pub run: &'a Run,
    pub rankings: Vec<Ranking<'a>>,
    best_for_all: Option<(usize, f64)>,
}

impl<'a> Summary<'a> {
    pub fn of(run: &'a Run) -> Summary<'a> {
        let rankings = (0..run.sweep().workloads.len())
            .map(|index| Ranking::new(run, index))
            .collect();
        let mut summary = Summary {
            run,
            rankings,
            best_for_all: best_for_all(run),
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
        summary
    }

    /// The candidate whose worst share of a workload's best rate is highest, with that share. For one workload, rank 1.
    pub fn overall(&self) -> Option<(&Row<'a>, f64)> {
        let (index, share) = self.best_for_all?;
        let row = self.rankings[0]
            .rows
            .iter()
            .find(|row| row.index == index)?;
        Some((row, share))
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
        let sized = self
            .deployed()
            .into_iter()
            .map(|(ranking, row)| match row.rank {
                Some(1) if self.rankings.len() == 1 => ranking.sizing().cloned(),
                _ => Sizing::of(row, None),
            });
        sized
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .max_by_key(|sizing| sizing.replicas)
    }

    /// The different values that the run's servers gave, joined.
    pub fn seen(&self, pick: fn(&ServerInfo) -> &Option<String>) -> Option<String> {
        self.seen_by(|info| pick(info).as_deref())
    }

    fn seen_by(&self, pick: impl Fn(&'a ServerInfo) -> Option<&'a str>) -> Option<String> {
        let infos = self.run.states.iter().flat_map(|state| &state.ready);
        let values: IndexSet<&str> = infos.filter_map(|(info, _)| pick(info)).collect();
        (!values.is_empty()).then(|| values.into_iter().collect::<Vec<_>>().join(", "))
    }

    /// The same for the versions of one engine.
    pub fn versions(&self, engine: EngineName) -> Option<String> {
        self.seen_by(|info| info.version.as_deref().filter(|_| info.engine == engine))
    }

    pub fn is_simulated(&self) -> bool {
        self.run.sweep().is_simulated()
            || self
                .seen(|info| &info.version)
                .is_some_and(|version| version.contains("simulated"))
    }

    /// What may differ between two runs of the same workloads.
    pub fn set_up(&self) -> IndexMap<&'static str, Option<String>> {
        IndexMap::from([
            ("servetune", Some(self.run.header.servetune_version.clone())),
            ("vLLM", self.versions(EngineName::Vllm)),
            ("SGLang", self.versions(EngineName::Sglang)),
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
}
