//! Latency against rate: each candidate's trials, and its twin's line through the long run.

use crate::conclude::Ranking;
use crate::conclude::Row;
use crate::domain::{Basis, Limit, Metric, Slo, Statistic, Traffic, Trial};
use crate::stats::sample::mean;
use crate::store::Run;
use crate::twin::{Forecast, Precision};

/// More lines than this could not be told apart, and the first few are shown unasked.
const DRAWN: usize = 8;
const SHOWN: usize = 3;
/// Shares of the capacity at which a line has a point. It bends most near 1.
const LOADS: [f64; 13] = [
    0.05, 0.25, 0.45, 0.6, 0.72, 0.82, 0.9, 0.96, 1.0, 1.04, 1.1, 1.18, 1.3,
];

pub struct Point<'a> {
    pub trial: &'a Trial,
    /// The rate that was asked for, or in a closed loop the one that came of it.
    pub rate: f64,
    /// Output tokens a second. Absent if the queue was growing.
    pub tokens_per_gpu: Option<f64>,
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
    pub others: Vec<Curve<'a>>,
}

impl<'a> Curve<'a> {
    fn new(row: &'a Row<'a>, workload: usize) -> Curve<'a> {
        let point = |trial: &'a Trial| {
            let judgement = &trial.judgement;
            let tokens = trial
                .metrics
                .get("output_throughput")
                .filter(|tokens| **tokens > 0.0 && !judgement.growing && !judgement.erring);
            Point {
                trial,
                rate: trial.plan.load.rate().unwrap_or(judgement.arrival_rate),
                tokens_per_gpu: tokens.map(|tokens| tokens / row.gpus()),
            }
        };
        Curve {
            row,
            is_shown: false,
            points: row.telling_trials(workload).map(point).collect(),
            modelled: Vec::new(),
        }
    }

    /// With the milliseconds of this limit.
    pub fn measured(&self, limit: &Limit) -> impl Iterator<Item = (&Point<'a>, f64)> {
        let column = limit.column();
        self.points
            .iter()
            .filter_map(move |point| Some((point, *point.trial.metrics.get(&column)?)))
    }

    pub fn line(&self, limit: usize) -> impl Iterator<Item = (f64, f64)> {
        self.modelled
            .iter()
            .filter_map(move |(rate, latencies)| Some((*rate, latencies[limit]?)))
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
            .sort_by_key(|limit| !ranking.rows[0].is_bound_by(limit, ranking.index));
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
        let others = drawn.split_off(drawn.len().min(DRAWN));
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
            others,
        }
    }

    pub fn highest_rate(&self) -> f64 {
        let reach = |curve: &Curve| {
            let tried = curve
                .points
                .iter()
                .map(|point| point.rate)
                .fold(1e-3, f64::max);
            curve.row.rate().map_or(1.05 * tried, |rate| {
                (1.05 * tried).clamp(1.15 * rate, 1.6 * rate)
            })
        };
        self.drawn.iter().map(reach).fold(1e-3, f64::max)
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
    // A fit that was stored without its answers misses speculation and early stops, and its line would be wrong.
    let usual_output = mean(traffic.shapes.iter().map(|shape| f64::from(shape.output)))?;
    let is_plain = row.metric("acceptance_length").is_none()
        && row
            .metric("mean_output_tokens")
            .is_none_or(|tokens| tokens > 0.9 * usual_output);
    if !is_plain && fit.background.drift.is_empty() {
        return None;
    }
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
    let is_bound = slo
        .limits
        .iter()
        .any(|limit| row.is_bound_by(limit, workload));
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
