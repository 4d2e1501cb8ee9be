//! One run against another: the nightly gate.

use anyhow::{Result, ensure};
use indexmap::IndexSet;
use serde::Serialize;
use serde_json::json;

use super::prose::{figure, plain_table};
use super::ranking::Ranking;
use super::row::Row;
use super::summary::Summary;
use crate::config::{NamedWorkload, Sweep};
use crate::domain::Cause;
use crate::domain::{Basis, Candidate, Status, text};
use crate::estimate::{Change, Outcome};
use crate::vllm::flags;
use crate::workload::{Length, WorkloadSpec};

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

#[derive(Serialize)]
pub struct Comparison {
    /// The worst over the workloads.
    pub outcome: Outcome,
    /// Of the old winner's rate, in the workload where it fell most.
    change_pct: Option<f64>,
    regression: bool,
    threshold: f64,
    simulated: bool,
    /// One for each workload.
    pub verdicts: Vec<String>,
    pub set_up_differences: Vec<String>,
    candidates: Vec<Matched>,
}

/// What makes a workload's rates what they are. A dataset counts by its rows, wherever it lies.
fn traits(workload: &NamedWorkload) -> [(&'static str, String); 10] {
    let spec = &workload.spec;
    let length = |length: &Option<Length>| {
        length
            .as_ref()
            .map_or("unset".to_owned(), Length::to_string)
    };
    let room = workload
        .context
        .filter(|_| spec.fills_context())
        .map_or(String::new(), |context| format!(" of {context}"));
    let classes = spec.mix.iter().map(|class| {
        (
            &class.name,
            class.share,
            WorkloadSpec {
                dataset: None,
                ..class.spec.clone()
            },
        )
    });
    let kinds = json!({"conversations": spec.conversations, "images": spec.images, "adapters": spec.adapters, "documents": spec.documents, "mix": classes.collect::<Vec<_>>()});
    let [body, kinds] = [json!(spec.extra_body), kinds].map(|mut value| {
        value.sort_all_objects();
        value
    });
    [
        ("input-len", length(&spec.input) + &room),
        ("output-len", length(&spec.output)),
        ("the kinds of request", kinds.to_string()),
        (
            "cache-hit-pct",
            format!(
                "{}% in {}",
                spec.asked_hit_pct(),
                text::count(spec.prefix_groups as usize, "group")
            ),
        ),
        (
            "dataset",
            workload
                .fingerprint
                .as_ref()
                .map_or("none".to_owned(), |rows| format!("rows {rows}")),
        ),
        (
            "api",
            spec.api
                .unwrap_or(crate::workload::Api::Completions)
                .route()
                .to_owned(),
        ),
        ("arrivals", spec.arrivals.to_string()),
        (
            "ignore-eos and extra-body",
            format!("{} and {body}", spec.ignore_eos),
        ),
        ("the budget", workload.slo.to_string()),
        (
            "error-rate",
            format!("{}%", text::figure(100.0 * workload.slo.error_rate)),
        ),
    ]
}

/// The place in `new` of a workload of `old`. Where each has only one, its name does not matter.
fn counterpart(old: &Sweep, new: &Sweep, index: usize) -> Option<usize> {
    let alone = old.workloads.len() == 1 && new.workloads.len() == 1;
    new.workloads
        .iter()
        .position(|workload| alone || workload.name == old.workloads[index].name)
}

/// Fails, with the differences, unless both have the same workloads and budgets.
pub fn check_comparable(old: &Sweep, new: &Sweep) -> Result<()> {
    let mut differences = Vec::new();
    for (index, was) in old.workloads.iter().enumerate() {
        let Some(now) = counterpart(old, new, index) else {
            differences.push(format!("the new run has no workload `{}`", was.name));
            continue;
        };
        let place = if old.workloads.len() > 1 {
            format!("{}: ", was.name)
        } else {
            String::new()
        };
        let changed = traits(was)
            .into_iter()
            .zip(traits(&new.workloads[now]))
            .filter(|(was, now)| was != now);
        differences
            .extend(changed.map(|((name, was), (_, now))| {
                format!("{place}{name} was {was} and is now {now}")
            }));
    }
    let added = (0..new.workloads.len()).filter(|index| counterpart(new, old, *index).is_none());
    differences.extend(added.map(|index| {
        format!(
            "the old run has no workload `{}`",
            new.workloads[index].name
        )
    }));
    ensure!(
        differences.is_empty(),
        "the runs cannot be compared: {}. For another budget, first make a what-if \
         with `servetune report --slo`",
        differences.join("; ")
    );
    Ok(())
}

/// Forecasts of one workload share their luck from night to night, so only each rate's own error counts.
fn change(old: &Row, new: &Row) -> Option<Change> {
    let error = |row: &Row| {
        let estimate = row.estimate.as_ref()?;
        (estimate.basis != Basis::Predicted).then_some(estimate.own_error)
    };
    Some(Change::new(
        new.rate_per_gpu()? / old.rate_per_gpu()?,
        error(old)?.hypot(error(new)?),
    ))
}

/// Whether the old winner has regressed, and the sentence that says so.
fn verdict(old: &Ranking, new: &Ranking, threshold: f64) -> (Outcome, String) {
    let Some(was) = old.winner() else {
        return (
            Outcome::Inconclusive,
            "No verdict: the old run has no winner".to_owned(),
        );
    };
    let id = &was.candidate.id;
    let Some(now) = new.row(id) else {
        return (
            Outcome::Inconclusive,
            format!("No verdict: the old winner {id} is not in the new sweep"),
        );
    };
    // A screened rate will do only once a finalist has checked it, and if the launch's graphs did not flatter it.
    let is_doubtful = |ranking: &Ranking, row: &Row| {
        let is_unchecked = ranking
            .winner()
            .is_some_and(|winner| winner.found_on.is_some());
        row.found_on.is_some() && (is_unchecked || row.interval().is_none())
    };
    if is_doubtful(old, was) || (is_doubtful(new, now) && now.status != Status::OverBudget) {
        return (
            Outcome::Inconclusive,
            format!("No verdict: the old winner {id} was only screened; use `run --compare-to`"),
        );
    }
    let regression = |what: String| {
        (
            Outcome::Regression,
            format!("REGRESSION: the old winner {id} {what}"),
        )
    };
    let limit = text::figure(100.0 * threshold);
    match (now.status, change(was, now)) {
        _ if now
            .state
            .failure
            .as_ref()
            .is_some_and(|fault| fault.cause == Cause::GpusBusy) =>
        {
            (
                Outcome::Inconclusive,
                format!(
                    "No verdict: the old winner {id} was not measured: {}",
                    now.note
                ),
            )
        }
        (Status::Failed | Status::Invalid, _) => {
            regression(format!("no longer runs: {}", now.note))
        }
        (Status::OverBudget, _) => regression(format!("no longer meets the budget: {}", now.note)),
        (_, Some(change)) => match change.outcome(threshold) {
            Outcome::Regression => regression(format!(
                "changed by {change}, beyond noise and the threshold of {limit}%"
            )),
            Outcome::NoRegression => (
                Outcome::NoRegression,
                format!(
                    "No regression: the old winner {id} changed by {change}; the threshold is {limit}%"
                ),
            ),
            Outcome::Inconclusive => {
                let error = |row: &Row| row.estimate.as_ref().map(|estimate| estimate.own_error);
                let cure = if error(was) > error(now) {
                    "a reference run with a lower search.tolerance"
                } else {
                    "a quieter machine, or a longer search.max-trial-time under `run --compare-to`"
                };
                (
                    Outcome::Inconclusive,
                    format!(
                        "Inconclusive: the old winner {id} changed by {change}, which neither shows nor rules out \
                    a drop of {limit}%. To settle it, use {cure}, or a threshold of {:.0}%",
                        (-100.0 * change.low).ceil()
                    ),
                )
            }
        },
        // A winner that was dropped without a rate of its own is known to be below the new one.
        (status, None) => match new.winner().and_then(|best| change(was, best)) {
            Some(bound)
                if status == Status::Pruned && bound.outcome(threshold) == Outcome::Regression =>
            {
                regression(format!("is now below a winner that is itself at {bound}"))
            }
            _ => (
                Outcome::Inconclusive,
                format!(
                    "No verdict: the old winner {id} is {} in the new run; `run --compare-to` always measures it",
                    status.name()
                ),
            ),
        },
    }
}

fn flag_differences(old: &Candidate, new: &Candidate) -> Vec<String> {
    let settings = |candidate: &Candidate| -> indexmap::IndexMap<String, String> {
        let flags = candidate
            .flags
            .iter()
            .map(|(name, value)| (format!("--{name}"), flags::word(value)));
        flags.chain(candidate.env.clone()).collect()
    };
    let (old, new) = (settings(old), settings(new));
    let names: IndexSet<&String> = old.keys().chain(new.keys()).collect();
    names
        .into_iter()
        .filter_map(|name| difference(name, old.get(name), new.get(name)))
        .collect()
}

fn difference(name: &str, old: Option<&String>, new: Option<&String>) -> Option<String> {
    let shown = |value: Option<&String>| {
        value.map_or("unset".to_owned(), |value| text::excerpt(value, 120))
    };
    (old != new).then(|| format!("{name}: {} -> {}", shown(old), shown(new)))
}

/// `threshold` is a share: 0.05 is 5%.
pub fn compare(old: &Summary, new: &Summary, threshold: f64) -> Result<Comparison> {
    check_comparable(old.run.sweep(), new.run.sweep())?;
    let set_ups = old.set_up().into_iter().zip(new.set_up());
    let mut differences: IndexSet<String> = set_ups
        .filter_map(|((name, was), (_, now))| difference(name, was.as_ref(), now.as_ref()))
        .collect();
    let (mut outcome, mut verdicts, mut candidates) =
        (Outcome::NoRegression, Vec::new(), Vec::new());
    for was in &old.rankings {
        let Some(now) = counterpart(old.run.sweep(), new.run.sweep(), was.index)
            .map(|index| &new.rankings[index])
        else {
            continue;
        };
        let (own, sentence) = verdict(was, now, threshold);
        outcome = outcome.max(own);
        verdicts.push(if old.rankings.len() > 1 {
            format!("{}: {sentence}", was.workload.name)
        } else {
            sentence
        });
        for id in was
            .rows
            .iter()
            .chain(&now.rows)
            .map(|row| &row.candidate.id)
            .collect::<IndexSet<_>>()
        {
            let (before, after) = (was.row(id), now.row(id));
            differences.extend(
                before
                    .zip(after)
                    .into_iter()
                    .flat_map(|(a, b)| flag_differences(&a.resolved(), &b.resolved())),
            );
            let measured = |row: &Row| {
                if row.status == Status::Skipped {
                    None
                } else {
                    row.rate()
                }
            };
            candidates.push(Matched {
                workload: was.workload.name.clone(),
                candidate: id.clone(),
                old_winner: before.is_some_and(|row| row.rank == Some(1)),
                old_status: before.map(|row| row.status),
                new_status: after.map(|row| row.status),
                old_max_rate: before.and_then(measured),
                new_max_rate: after.and_then(measured),
                change: before
                    .zip(after)
                    .and_then(|(before, after)| change(before, after)),
            });
        }
    }
    let simulated = old.is_simulated() || new.is_simulated();
    let winners = candidates.iter().filter(|it| it.old_winner);
    let change_pct = winners
        .filter_map(|it| Some(100.0 * it.change?.share))
        .reduce(f64::min);
    Ok(Comparison {
        outcome,
        change_pct,
        regression: outcome == Outcome::Regression,
        threshold,
        simulated,
        verdicts,
        set_up_differences: differences.into_iter().collect(),
        candidates,
    })
}

impl Comparison {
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
        match &self.set_up_differences[..] {
            [] => writeln!(f, "The set-up is the same.")?,
            differences => writeln!(f, "The set-up differs:\n  {}", differences.join("\n  "))?,
        }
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
