//! One run against another: the nightly gate.

mod capacity;
mod cause;
mod causes;
mod likeness;
mod steps;
mod verdict;

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::ranking::Ranking;
use super::row::Row;
use super::summary::Summary;
use crate::config::comparable::{check_comparable, counterpart};
use crate::domain::{Ending, Status};
use crate::estimate::{Change, Outcome};
use cause::Cause;
pub use causes::EqualLoad;
use likeness::SetUp;

#[derive(Serialize)]
pub struct Matched {
    pub workload: String,
    pub candidate: String,
    pub old_winner: bool,
    pub old_status: Option<Status>,
    pub new_status: Option<Status>,
    pub old_max_rate: Option<f64>,
    pub new_max_rate: Option<f64>,
    /// Of the rate per GPU.
    pub change: Option<Change>,
}

#[derive(Default, Serialize)]
pub struct Comparison {
    /// The worst over the workloads.
    pub outcome: Outcome,
    /// Of the rate that the verdict rests on, in the workload where it fell most.
    pub change_pct: Option<f64>,
    /// The name of the old run's folder.
    pub reference: String,
    pub regression: bool,
    pub threshold: f64,
    pub simulated: bool,
    /// One for each workload.
    pub verdicts: Vec<String>,
    pub causes: Vec<Cause>,
    /// By workload.
    pub at_equal_load: IndexMap<String, EqualLoad>,
    pub set_up_differences: IndexSet<String>,
    /// What was known of both set-ups.
    pub compared: IndexSet<String>,
    pub candidates: Vec<Matched>,
}

fn matched(was: &Ranking, now: &Ranking, id: &str, judged: Option<Change>) -> Matched {
    let (before, after) = (was.row(id), now.row(id));
    let old_winner = before.is_some_and(|row| row.rank == Some(1));
    // A performance model takes a second to fit, which only the verdict is worth.
    let change = |rows: [&Row; 2]| match capacity::needs_models(rows) {
        true => judged.filter(|_| old_winner),
        false => capacity::change(rows),
    };
    let measured = |row: &Row| row.rate().filter(|_| row.status != Status::Skipped);
    Matched {
        workload: was.workload.name.clone(),
        candidate: id.to_owned(),
        old_winner,
        old_status: before.map(|row| row.status),
        new_status: after.map(|row| row.status),
        old_max_rate: before.and_then(measured),
        new_max_rate: after.and_then(measured),
        change: before
            .zip(after)
            .and_then(|(before, after)| change([before, after])),
    }
}

/// `threshold` is a share: 0.05 is 5%.
pub fn compare(old: &Summary, new: &Summary, threshold: f64) -> Result<Comparison> {
    check_comparable(old.run.sweep(), new.run.sweep())?;
    let mut whole = Comparison {
        threshold,
        reference: old.run.folder.name(),
        simulated: old.is_simulated() || new.is_simulated(),
        ..Comparison::default()
    };
    whole.note_set_ups([likeness::set_up(old), likeness::set_up(new)]);
    if let Some((was, now)) = old
        .run
        .sweep()
        .inputs
        .as_ref()
        .zip(new.run.sweep().inputs.as_ref())
    {
        whole.set_up_differences.extend(was.differences(now));
    }
    for was in &old.rankings {
        let Some(now) = counterpart(old.run.sweep(), new.run.sweep(), was.index)
            .map(|index| &new.rankings[index])
        else {
            continue;
        };
        let place = if old.rankings.len() > 1 {
            format!("{}: ", was.workload.name)
        } else {
            String::new()
        };
        let verdict = verdict::verdict(
            was,
            now,
            new.run.ending == Some(Ending::Complete),
            threshold,
        );
        whole.outcome = whole.outcome.max(verdict.outcome);
        whole.verdicts.push(place.clone() + &verdict.sentence);
        whole.change_pct = verdict
            .change
            .map(|change| 100.0 * change.share)
            .into_iter()
            .chain(whole.change_pct)
            .reduce(f64::min);
        let ids: IndexSet<&String> = was
            .rows
            .iter()
            .chain(&now.rows)
            .map(|row| &row.candidate.id)
            .collect();
        whole.candidates.extend(
            ids.into_iter()
                .map(|id| matched(was, now, id, verdict.change)),
        );

        let pairs = || {
            was.rows
                .iter()
                .filter_map(|row| Some([row, now.row(&row.candidate.id)?]))
        };
        pairs().for_each(|rows| whole.note_set_ups(rows.map(likeness::settings)));
        // The best of the old run that both have measured, if possible on starts of its own.
        let measured = pairs().filter(|rows| rows.iter().all(|row| !row.state.trials.is_empty()));
        if let Some(rows) =
            measured.min_by_key(|rows| rows.iter().any(|row| row.found_on.is_some()))
        {
            whole.note_set_ups(likeness::reported(rows[0], rows[1]));
            if let Ok(traffic) = old.run.traffic(was.index) {
                let (causes, at_equal_load) = causes::explain(rows, &traffic);
                whole.causes.extend(causes.into_iter().map(|cause| Cause {
                    text: place.clone() + &cause.text,
                    ..cause
                }));
                whole
                    .at_equal_load
                    .extend(at_equal_load.map(|it| (was.workload.name.clone(), it)));
            }
        }
    }
    whole.regression = whole.outcome == Outcome::Regression;
    Ok(whole)
}

impl Comparison {
    fn note_set_ups(&mut self, [old, new]: [SetUp; 2]) {
        self.set_up_differences
            .extend(likeness::differences(&old, &new));
        self.compared
            .extend(old.into_keys().filter(|name| new.contains_key(name)));
    }

    /// Whether the gate is shut.
    pub fn fails(&self, if_inconclusive: bool) -> bool {
        self.regression || (if_inconclusive && self.outcome == Outcome::Inconclusive)
    }
}
