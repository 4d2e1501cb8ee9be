//! One run against another: the nightly gate.

mod capacity;
mod causes;
mod likeness;
mod steps;
mod verdict;

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::prose::{figure, plain_table};
use super::ranking::Ranking;
use super::row::Row;
use super::summary::Summary;
use crate::config::comparable::{check_comparable, counterpart};
use crate::domain::{Ending, Status, text};
use crate::estimate::{Change, Outcome};
use causes::{Cause, EqualLoad};
use likeness::SetUp;

#[derive(Serialize)]
pub struct Matched {
    workload: String,
    candidate: String,
    old_winner: bool,
    old_status: Option<Status>,
    new_status: Option<Status>,
    old_max_rate: Option<f64>,
    new_max_rate: Option<f64>,
    /// Of the rate per GPU.
    change: Option<Change>,
}

#[derive(Default, Serialize)]
pub struct Comparison {
    /// The worst over the workloads.
    pub outcome: Outcome,
    /// Of the rate that the verdict rests on, in the workload where it fell most.
    pub change_pct: Option<f64>,
    /// The name of the old run's folder.
    pub reference: String,
    regression: bool,
    threshold: f64,
    simulated: bool,
    /// One for each workload.
    pub verdicts: Vec<String>,
    pub causes: Vec<Cause>,
    /// By workload.
    at_equal_load: IndexMap<String, EqualLoad>,
    pub set_up_differences: IndexSet<String>,
    /// What was known of both set-ups.
    compared: IndexSet<String>,
    candidates: Vec<Matched>,
}

fn matched(was: &Ranking, now: &Ranking, id: &str, judged: Option<Change>) -> Matched {
    let (before, after) = (was.row(id), now.row(id));
    let old_winner = before.is_some_and(|row| row.rank == Some(1));
    // A twin takes a second to fit, which only the verdict is worth.
    let change = |rows: [&Row; 2]| match capacity::needs_twins(rows) {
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

    /// What became slower, the latencies at equal load, and the set-up.
    pub fn reasons(&self) -> Vec<String> {
        let causes = self
            .causes
            .iter()
            .map(|cause| format!("Cause: {}", cause.text));
        let loads = self.at_equal_load.iter().map(|(name, it)| {
            if self.verdicts.len() > 1 {
                format!("{name}: {it}")
            } else {
                it.to_string()
            }
        });
        let listed =
            |names: &IndexSet<String>, joint| names.iter().cloned().collect::<Vec<_>>().join(joint);
        let set_up = if self.set_up_differences.is_empty() {
            format!(
                "The set-up is the same in what both runs tell: {}",
                listed(&self.compared, ", ")
            )
        } else {
            format!(
                "The set-up differs: {}",
                listed(&self.set_up_differences, "; ")
            )
        };
        causes.chain(loads).chain([set_up]).collect()
    }

    /// Whether the gate is shut.
    pub fn fails(&self, if_inconclusive: bool) -> bool {
        self.regression || (if_inconclusive && self.outcome == Outcome::Inconclusive)
    }
}

impl std::fmt::Display for Comparison {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let side = |rate: Option<f64>, status: Option<Status>| {
            if rate.is_some() {
                figure(rate)
            } else {
                status.map_or("absent", Status::name).to_owned()
            }
        };
        let started = self
            .candidates
            .iter()
            .filter(|it| [it.old_status, it.new_status] != [Some(Status::Skipped); 2]);
        let rows = started.map(|it| {
            vec![
                text::excerpt(&it.workload, 40),
                format!(
                    "{}{}",
                    it.candidate,
                    if it.old_winner { " (old winner)" } else { "" }
                ),
                side(it.old_max_rate, it.old_status),
                side(it.new_max_rate, it.new_status),
                it.change
                    .map(|change| change.to_string())
                    .unwrap_or_default(),
            ]
        });
        writeln!(
            f,
            "{}\n",
            plain_table(
                &[
                    "workload",
                    "candidate",
                    "old req/s",
                    "new req/s",
                    "change (90% interval)"
                ],
                rows
            )
        )?;
        writeln!(f, "{}", self.reasons().join("\n"))?;
        let verdicts: Vec<String> = self
            .verdicts
            .iter()
            .map(|verdict| text::excerpt(verdict, 600))
            .collect();
        write!(
            f,
            "{}{}",
            if self.simulated {
                "SIMULATED: not measured on a GPU\n"
            } else {
                ""
            },
            verdicts.join("\n")
        )
    }
}
