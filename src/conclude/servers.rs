//! The best candidate of each of several servers, against that of today's.

use super::ranking::Ranking;
use super::row::Row;
use crate::domain::Estimate;
use crate::estimate::Change;
use crate::stats::Z90;

pub struct BestOfServer<'a> {
    pub name: &'a str,
    /// Its first row, which has no rank if none of its candidates meets the budget.
    pub row: &'a Row<'a>,
    /// In the rate per GPU. Absent for today's server itself, and where either has no rate.
    pub change: Option<Change>,
}

/// Two engines share neither a start nor the errors of a model, so the whole of each interval counts.
fn relative_error(estimate: &Estimate) -> f64 {
    let ends = [estimate.low, estimate.high].into_iter().flatten();
    let widest = ends
        .map(|end| (end / estimate.rate).ln().abs())
        .fold(0.0, f64::max);
    (widest / Z90).max(estimate.own_error)
}

fn change(today: &Row, other: &Row) -> Option<Change> {
    today.rank.and(other.rank)?;
    let [was, now] = [today, other].map(|row| row.estimate.as_ref().map(relative_error));
    Some(Change::new(
        other.rate_per_gpu()? / today.rate_per_gpu()?,
        was?.hypot(now?),
    ))
}

impl Ranking<'_> {
    /// Today's comes first: the baseline's, or else the first of the file. Empty without `servers`.
    pub fn best_of_servers(&self) -> Vec<BestOfServer<'_>> {
        let sweep = self.rows.first().map(|row| row.run.sweep());
        let best = |name| {
            let row = self
                .rows
                .iter()
                .find(|row| row.candidate.server.as_ref() == Some(name))?;
            Some(BestOfServer {
                name,
                row,
                change: None,
            })
        };
        let mut all: Vec<BestOfServer> = sweep
            .iter()
            .flat_map(|it| it.servers.keys())
            .filter_map(best)
            .collect();
        let todays = self
            .baseline()
            .and_then(|row| row.candidate.server.as_deref());
        all.sort_by_key(|it| Some(it.name) != todays);
        if let Some((today, others)) = all.split_first_mut() {
            others
                .iter_mut()
                .for_each(|it| it.change = change(today.row, it.row));
        }
        all
    }
}
