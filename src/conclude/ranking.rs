//! One workload's rows in order, and how its winner compares.

use std::cell::OnceCell;

use super::changes::{Step, steps};
use super::near_miss::NearMiss;
use super::row::Row;
use super::sizing::Sizing;
use crate::config::NamedWorkload;
use crate::domain::Status;
use crate::estimate::Change;

use super::finalists::best_lossless;
use super::rank::tied;
use super::requirement::{Requirement, standings};
use crate::predict::Interval;
use crate::space::neighbours::edges;
use crate::store::Run;

/// A change to the winner that is predicted to carry more, and that `auto` did not measure.
#[derive(serde::Serialize)]
pub struct Untried {
    pub what: String,
    pub gain_pct_low: f64,
    pub gain_pct_high: f64,
    /// How to have it tried.
    pub how: &'static str,
}

pub struct Ranking<'a> {
    pub index: usize,
    pub workload: &'a NamedWorkload,
    pub rows: Vec<Row<'a>>,
    pub gain: Option<Change>,
    pub steps: Vec<Step>,
    /// It may need forecasts, which most readers of a run have no use for.
    sizing: OnceCell<Option<Sizing>>,
    predicted: OnceCell<Option<Interval>>,
    /// For whoever knows the moves.
    pub untried: OnceCell<Vec<Untried>>,
    /// Values worth adding to the sweep.
    pub advice: Vec<String>,
    pub near_miss: Option<NearMiss>,
}

impl<'a> Ranking<'a> {
    pub fn new(run: &'a Run, index: usize) -> Ranking<'a> {
        let (sweep, order) = (run.sweep(), standings(run, index));
        let mut rows: Vec<Row> = (0..run.states.len())
            .map(|candidate| Row::new(run, candidate, index))
            .collect();
        let mut advice = Vec::new();
        if let Some((&winner, best)) = order
            .first()
            .and_then(|winner| Some((winner, rows[*winner].estimate.clone()?)))
        {
            for (place, row) in order.iter().enumerate() {
                let (row, best) = (&mut rows[*row], (&best, sweep.candidates[winner].gpus()));
                row.rank = Some(place + 1);
                row.tied = row
                    .estimate
                    .as_ref()
                    .map(|estimate| tied(best, (estimate, row.candidate.gpus())));
            }
            rows[winner].recommended = run.states[winner].confirmed(index);
            // Where the next value inwards does as well, going further out is unlikely to help.
            let binds = |key: &str| {
                best.limited_by
                    .is_some_and(|limit| limit.name() == key.replace('-', "_"))
            };
            let promising = edges(&sweep.candidates, winner)
                .into_iter()
                .filter(|_| sweep.auto.is_none())
                .filter(|edge| {
                    let inner = &rows[edge.inner];
                    let beaten = inner.tied == Some(false)
                        || matches!(inner.status, Status::Pruned | Status::OverBudget);
                    beaten || (binds(&edge.key) && edge.beyond[0] > edge.value)
                });
            advice.extend(promising.map(|edge| {
                let [near, far] = edge.beyond;
                format!(
                    "the winner's {} {} is on the edge of the sweep; add {near} and {far}",
                    edge.key, edge.value
                )
            }));
        }
        // What `auto` only considered is no result.
        rows.retain(|row| row.candidate.origin.is_none() || row.state.entries > 0);
        let baseline = rows
            .iter()
            .find(|row| row.candidate.baseline)
            .and_then(Row::rate_per_gpu);
        for row in rows.iter_mut().filter(|row| row.state.starts > 0) {
            row.gain_over_baseline = row
                .rate_per_gpu()
                .zip(baseline)
                .map(|(own, usual)| 100.0 * (own / usual - 1.0));
        }
        rows.sort_by(|a, b| {
            let rate = |row: &Row| row.rate_per_gpu().unwrap_or(0.0);
            (a.status, a.rank)
                .cmp(&(b.status, b.rank))
                .then(rate(b).total_cmp(&rate(a)))
        });
        let near_miss = order
            .is_empty()
            .then(|| NearMiss::of(run, index, &mut rows))
            .flatten();
        let mut ranking = Ranking {
            near_miss,
            index,
            workload: &sweep.workloads[index],
            rows,
            gain: None,
            steps: order
                .first()
                .map_or(Vec::new(), |winner| steps(run, *winner, index)),
            sizing: OnceCell::new(),
            predicted: OnceCell::new(),
            untried: OnceCell::new(),
            advice,
        };
        ranking.gain = ranking.gain_over_baseline();
        ranking.count_fleet_gpus(run);
        ranking
    }

    fn count_fleet_gpus(&mut self, run: &Run) {
        let needed = Requirement::of(run.sweep(), &run.states, self.index);
        let gain = needed.and_then(|_| self.winner()?.gain_in(run.sweep().fleet(self.index, None)));
        let Some((needed, gain)) = needed.zip(gain) else {
            return;
        };
        for row in &mut self.rows {
            let replicas = needed
                .safe_rate(row.state)
                .map(|rate| needed.replicas(gain * rate * row.replica_share()));
            row.fleet_gpus =
                replicas.map(|count| (count * row.gpus() * row.replica_share()).round() as u64);
        }
        let fewest = self
            .rows
            .iter()
            .filter_map(|row| Some((row.fleet_gpus?, &row.candidate.id)))
            .min();
        if let Some((gpus, id)) = fewest.filter(|(gpus, _)| Some(*gpus) < self.rows[0].fleet_gpus) {
            self.advice.push(format!("{id} may need only {gpus} GPUs, but is not confirmed; `run --extend` with this target confirms it"));
        }
    }

    pub fn sizing(&self) -> Option<&Sizing> {
        self.sizing
            .get_or_init(|| Sizing::of(self.winner()?, self.baseline()))
            .as_ref()
    }

    /// The winner's capacity as it could be told without a GPU.
    pub fn predicted(&self) -> Option<Interval> {
        *self.predicted.get_or_init(|| self.winner()?.predicted())
    }

    pub fn winner(&self) -> Option<&Row<'a>> {
        self.rows.first().filter(|row| row.rank.is_some())
    }

    pub fn row(&self, id: &str) -> Option<&Row<'a>> {
        self.rows.iter().find(|row| row.candidate.id == id)
    }

    pub fn baseline(&self) -> Option<&Row<'a>> {
        self.rows.iter().find(|row| row.candidate.baseline)
    }

    fn gain_over_baseline(&self) -> Option<Change> {
        let (winner, baseline) = (
            self.winner()?,
            self.baseline().filter(|row| row.rank.is_some())?,
        );
        let error = winner
            .estimate
            .as_ref()?
            .own_error
            .hypot(baseline.estimate.as_ref()?.own_error);
        Some(Change::new(
            winner.rate_per_gpu()? / baseline.rate_per_gpu()?,
            if baseline.rank == Some(1) { 0.0 } else { error },
        ))
    }

    /// The best that cannot change the answers, where the winner can.
    pub fn best_lossless(&self) -> Option<&Row<'a>> {
        let run = self.winner()?.run;
        let index = best_lossless(run, self.index)?;
        self.rows.iter().find(|row| row.index == index)
    }
}
