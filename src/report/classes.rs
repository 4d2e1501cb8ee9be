//! Each class of a mix: its part of the rate, its figures, and how much of its budget it uses.

use serde_json::Value;

use super::tables::metric_names;
use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::domain::{Class, Limit, text};
use crate::report::cells::Cells;
use crate::report::cells::number;
use crate::report::subject::Report;

struct ClassRow<'a> {
    row: &'a Row<'a>,
    class: Class,
    share: f64,
    limits: Vec<Limit>,
    /// Whether one of its limits is the first to give way.
    binds: bool,
}

impl<'a> ClassRow<'a> {
    fn all(ranking: &'a Ranking, row: &'a Row) -> impl Iterator<Item = ClassRow<'a>> {
        let slo = &ranking.workload.slo;
        let is_named = move |limit: &Limit| row.is_bound_by(limit);
        slo.classes
            .iter()
            .zip(&ranking.workload.spec.mix)
            .map(move |(class, spec)| {
                let limits: Vec<Limit> = slo
                    .limits
                    .iter()
                    .filter(|limit| limit.class == Some(*class))
                    .copied()
                    .collect();
                ClassRow {
                    row,
                    class: *class,
                    share: spec.share,
                    binds: limits.iter().any(is_named),
                    limits,
                }
            })
    }

    fn metric(&self, name: &str) -> Option<f64> {
        self.row.metric(&self.class.qualify(name))
    }

    fn part(&self, rate: Option<f64>) -> Option<f64> {
        Some(self.share * rate?)
    }

    fn cells(&self, workload: &str, metrics: &[String]) -> Cells {
        let row = self.row;
        let used = self
            .limits
            .iter()
            .filter_map(|limit| Some(100.0 * row.metric(&limit.column())? / limit.max_ms));
        let budget: Vec<String> = self
            .limits
            .iter()
            .map(|limit| limit.pooled().to_string())
            .collect();
        let leading: [(&str, Value); 11] = [
            ("rank", row.rank.into()),
            ("status", row.status.name().into()),
            ("candidate", row.candidate.id.as_str().into()),
            ("workload", workload.into()),
            ("class", self.class.name.as_str().into()),
            ("share_pct", number(Some(100.0 * self.share))),
            ("recommended_rate", number(self.part(row.recommended))),
            ("max_rate", number(self.part(row.rate()))),
            ("budget", budget.join(" and ").into()),
            ("budget_used_pct", number(used.reduce(f64::max))),
            ("binds", self.binds.into()),
        ];
        let leading = leading
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value));
        leading
            .chain(
                metrics
                    .iter()
                    .map(|name| (name.clone(), number(self.metric(name)))),
            )
            .collect()
    }

    /// Its latencies are those at the rate that it names.
    fn sentence(&self, workload: usize) -> String {
        let trial = self.row.confirmation(workload).or(self.row.trial);
        let time = |column: &str| Some(text::duration(trial?.metrics.get(column)? / 1e3));
        let against = |limit: &Limit| {
            Some(format!(
                "{} {} of {}",
                limit.pooled().key(),
                time(&limit.column())?,
                text::duration(limit.max_s())
            ))
        };
        let mut parts = vec![format!(
            "{}% of the requests",
            text::figure(100.0 * self.share)
        )];
        parts.extend(
            self.part(self.row.recommended)
                .map(|rate| format!("{} req/s", text::figure(rate))),
        );
        parts.extend(self.limits.iter().filter_map(against));
        if self.limits.is_empty() {
            parts.extend(
                time(&self.class.qualify("median_e2el_ms"))
                    .map(|time| format!("median-e2el {time}, with no limit of its own")),
            );
        }
        format!(
            "{}: {}{}",
            self.class.name,
            parts.join(", "),
            if self.binds {
                "; its limit is reached first"
            } else {
                ""
            }
        )
    }
}

/// Those of `classes.csv`.
pub fn rows(report: &Report) -> Vec<Cells> {
    let metrics = metric_names(report.run.sweep());
    let mut rows = Vec::new();
    for ranking in &report.rankings {
        let classes = ranking
            .rows
            .iter()
            .flat_map(|row| ClassRow::all(ranking, row));
        rows.extend(classes.map(|class| class.cells(&ranking.workload.name, &metrics)));
    }
    rows
}

pub fn sentences(ranking: &Ranking, row: &Row) -> Vec<String> {
    ClassRow::all(ranking, row)
        .map(|class| class.sentence(ranking.index))
        .collect()
}
