//! Latency against rate: each candidate's trials, and its performance model's line through the long run.

use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::domain::{Basis, Limit, Metric, Slo, Statistic, Traffic, Trial};
use crate::performance::{Forecast, Precision};
use crate::store::Run;
use std::cmp::Reverse;

/// More lines than this could not be told apart, and the first few are shown unasked.
const DRAWN: usize = 8;
const SHOWN: usize = 5;
/// Shares of the capacity at which a line has a point. It bends most near 1.
const LOADS: [f64; 13] = [
    0.05, 0.25, 0.45, 0.6, 0.72, 0.82, 0.9, 0.96, 1.0, 1.04, 1.1, 1.18, 1.3,
];

pub struct Point<'a> {
    pub trial: &'a Trial,
    /// The rate that was asked for, or in a closed loop the one that came of it.
    pub rate: f64,
}

pub struct Curve<'a> {
    pub row: &'a Row<'a>,
    pub is_shown: bool,
    points: Vec<Point<'a>>,
    /// Rates, each with the milliseconds of every limit.
    modelled: Vec<(f64, Vec<Option<f64>>)>,
}

/// In the order of the ranking.
pub struct Curves<'a> {
    /// The one that binds comes first. Without a budget, one stands in.
    pub limits: Vec<Limit>,
    pub has_budget: bool,
    pub drawn: Vec<Curve<'a>>,
    /// How many candidates have trials.
    pub measured: usize,
}

impl<'a> Curve<'a> {
    fn new(row: &'a Row<'a>, workload: usize) -> Curve<'a> {
        let point = |trial: &'a Trial| Point {
            trial,
            rate: trial
                .plan
                .load
                .rate()
                .unwrap_or(trial.judgement.arrival_rate),
        };
        Curve {
            row,
            is_shown: false,
            points: row.telling_trials(workload).map(point).collect(),
            modelled: Vec::new(),
        }
    }

    pub fn is_modelled(&self) -> bool {
        !self.modelled.is_empty()
    }

    /// Rates with the milliseconds of the limit at this place: by the model, or else from the longest trial of each load.
    pub fn line(&self, (place, limit): (usize, &Limit)) -> Vec<(f64, f64)> {
        if self.is_modelled() {
            let points = self.modelled.iter();
            return points
                .filter_map(|(rate, ms)| Some((*rate, ms[place]?)))
                .collect();
        }
        let mut points: Vec<(&Point, f64)> = self.measured(limit).collect();
        points.sort_by_key(|(point, _)| (point.rate.to_bits(), Reverse(point.trial.completed)));
        points.dedup_by_key(|(point, _)| point.rate);
        points
            .into_iter()
            .map(|(point, ms)| (point.rate, ms))
            .collect()
    }

    /// Where its rates end. A search's overloaded trials may lie beyond, but no load that the user listed does.
    pub fn reach(&self) -> f64 {
        let tried = 1.05
            * self
                .points
                .iter()
                .map(|point| point.rate)
                .fold(1e-3, f64::max);
        match self.row.rate() {
            Some(rate) if self.is_modelled() => tried.clamp(1.15 * rate, 1.6 * rate),
            _ => tried,
        }
    }

    /// With the milliseconds of this limit.
    pub fn measured(&self, limit: &Limit) -> impl Iterator<Item = (&Point<'a>, f64)> {
        let column = limit.column();
        self.points
            .iter()
            .filter_map(move |point| Some((point, *point.trial.metrics.get(&column)?)))
    }
}

impl<'a> Curves<'a> {
    pub fn of(run: &Run, ranking: &'a Ranking<'a>) -> Curves<'a> {
        let mut slo = ranking.workload.slo.clone();
        let has_budget = !slo.limits.is_empty();
        if !has_budget {
            slo.limits.push(Limit {
                statistic: Statistic::Percentile(99.0),
                metric: Metric::E2el,
                max_ms: f64::MAX,
                class: None,
            });
        }
        slo.limits
            .sort_by_key(|limit| !ranking.rows[0].is_bound_by(limit));
        let mut drawn: Vec<Curve> = ranking
            .rows
            .iter()
            .map(|row| Curve::new(row, ranking.index))
            .filter(|curve| !curve.points.is_empty())
            .collect();
        // Today's set-up is what a reader compares with, however far down it ranks.
        if let Some(baseline) = drawn
            .iter()
            .position(|curve| curve.row.candidate.baseline)
            .filter(|place| *place >= SHOWN)
        {
            drawn[SHOWN - 1..=baseline].rotate_right(1);
        }
        let measured = drawn.len();
        drawn.truncate(DRAWN);
        let traffic = ranking
            .winner()
            .and_then(|_| run.traffic(ranking.index).ok());
        for (place, curve) in drawn.iter_mut().enumerate() {
            let precision = if place == 0 {
                Precision::Coarse
            } else {
                Precision::Rough
            };
            let line = traffic
                .as_ref()
                .and_then(|traffic| modelled(curve.row, ranking.index, (traffic, &slo), precision));
            (curve.is_shown, curve.modelled) = (place < SHOWN, line.unwrap_or_default());
        }
        Curves {
            limits: slo.limits,
            has_budget,
            drawn,
            measured,
        }
    }

    /// An overloaded trial's latency would flatten all the rest.
    pub fn highest_ms(&self, limit: &Limit) -> f64 {
        let seen = || {
            self.drawn
                .iter()
                .flat_map(|curve| curve.measured(limit).map(|(_, ms)| ms))
        };
        let highest = seen().fold(1e-3, f64::max);
        if self.has_budget {
            1.1 * highest.clamp(
                1.25 * limit.max_ms,
                1.8 * limit.max_ms.max(seen().fold(highest, f64::min)),
            )
        } else {
            1.1 * highest
        }
    }
}

fn modelled(
    row: &Row,
    workload: usize,
    (traffic, slo): (&Traffic, &Slo),
    precision: Precision,
) -> Option<Vec<(f64, Vec<Option<f64>>)>> {
    let capacity = row
        .estimate
        .as_ref()
        .filter(|estimate| estimate.basis == Basis::Calibrated)?
        .rate;
    let fit = row.state.finding(workload)?.fit.as_ref()?;
    let forecast = Forecast::new(slo, traffic, fit, precision);
    let in_ms = |seconds: Option<f64>| Some(1e3 * seconds?);
    let at = |load: f64| {
        (
            load,
            forecast
                .latencies(fit, load * capacity)
                .into_iter()
                .map(in_ms)
                .collect::<Vec<_>>(),
        )
    };
    let points = LOADS.map(at);
    // The capacity comes from a longer forecast, with what other candidates showed, so this one is stretched to agree.
    let crossing = |(index, limit): (usize, &Limit)| {
        points.windows(2).find_map(|pair| {
            let (below, above) = (
                pair[0].1[index]?,
                pair[1].1[index].filter(|ms| *ms > limit.max_ms)?,
            );
            Some(pair[0].0 + (pair[1].0 - pair[0].0) * (limit.max_ms - below) / (above - below))
        })
    };
    let is_bound = slo.limits.iter().any(|limit| row.is_bound_by(limit));
    let first = slo
        .limits
        .iter()
        .enumerate()
        .filter_map(crossing)
        .reduce(f64::min)
        .filter(|load| *load > 0.0 && (is_bound || *load < 1.0));
    Some(
        points
            .into_iter()
            .map(|(load, latencies)| (capacity * load / first.unwrap_or(1.0), latencies))
            .collect(),
    )
}
