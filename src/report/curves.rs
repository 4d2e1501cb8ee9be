//! Latency against rate, for the charts and the page.

use super::ranking::Ranking;
use super::row::Row;
use crate::domain::{Basis, Limit, Metric, Purpose, Slo, Statistic, Traffic, Trial, Verdict};
use crate::stats::sample::mean;
use crate::store::Run;
use crate::twin::{Forecast, Precision};

/// A modelled line takes time to compute, and more of them than this could not be told apart.
const MODELLED: usize = 8;

pub struct Point {
    /// Arrivals a second, as they really came.
    pub rate: f64,
    pub ms: f64,
    pub verdict: Verdict,
    pub requests: usize,
    /// Output tokens a second for each GPU. Absent if the queue was growing.
    pub tokens_per_gpu: Option<f64>,
}

pub struct Curve {
    pub id: String,
    pub label: String,
    pub rank: Option<usize>,
    /// In order of rate.
    pub measured: Vec<Point>,
    /// Rates and milliseconds from the candidate's twin.
    pub modelled: Vec<(f64, f64)>,
}

/// In the order of the ranking.
pub struct Curves {
    /// The statistic shown.
    pub key: String,
    pub budget_ms: Option<f64>,
    pub curves: Vec<Curve>,
}

impl Curves {
    pub fn of(run: &Run, ranking: &Ranking) -> Curves {
        let limits = &ranking.workload.slo.limits;
        let tightest = ranking
            .winner()
            .and_then(|winner| winner.trial?.judgement.binding.clone());
        let binding = limits.iter().find(|limit| Some(limit.key()) == tightest);
        let budget = binding.or(limits.first()).copied();
        let shown = budget.unwrap_or(Limit {
            statistic: Statistic::Percentile(99.0),
            metric: Metric::E2el,
            max_ms: f64::MAX,
            class: None,
        });
        let traffic = ranking
            .winner()
            .and_then(|_| run.traffic(ranking.index).ok());
        let curve = |(place, row): (usize, &Row)| {
            let point = |trial: &Trial| {
                let judgement = &trial.judgement;
                let tokens = if judgement.growing || judgement.erring {
                    None
                } else {
                    trial.metrics.get("output_throughput")
                };
                Some(Point {
                    rate: judgement.arrival_rate,
                    ms: *trial.metrics.get(&shown.column())?,
                    verdict: judgement.verdict,
                    requests: judgement.judged,
                    tokens_per_gpu: tokens.map(|tokens| tokens / row.gpus()),
                })
            };
            let trials = row.state.trials_of(ranking.index);
            let under_load = trials
                .clone()
                .any(|trial| trial.plan.purpose != Purpose::Alone);
            let mut measured: Vec<Point> = trials
                .filter(|trial| !under_load || trial.plan.purpose != Purpose::Alone)
                .filter_map(point)
                .collect();
            measured.sort_by(|a, b| a.rate.total_cmp(&b.rate));
            let modelled = match &traffic {
                Some(traffic) if place < MODELLED => modelled(row, ranking.index, traffic, shown),
                _ => None,
            };
            Curve {
                id: row.candidate.id.clone(),
                label: row.label(),
                rank: row.rank,
                measured,
                modelled: modelled.unwrap_or_default(),
            }
        };
        let curves = ranking
            .rows
            .iter()
            .enumerate()
            .map(curve)
            .filter(|curve| !curve.measured.is_empty())
            .collect();
        Curves {
            key: shown.key(),
            budget_ms: budget.map(|limit| limit.max_ms),
            curves,
        }
    }

    /// The highest rate and latency worth showing. An overloaded trial's latency would flatten all the rest.
    pub fn extent(&self, curves: usize) -> (f64, f64) {
        let shown = || self.curves.iter().take(curves);
        let points = || {
            shown().flat_map(|curve| {
                curve
                    .measured
                    .iter()
                    .map(|point| (point.rate, point.ms))
                    .chain(curve.modelled.iter().copied())
            })
        };
        let (rate, highest) = points().fold((1e-3, 1e-3), |(rate, ms): (f64, f64), point| {
            (rate.max(point.0), ms.max(point.1))
        });
        let lowest = points().map(|point| point.1).fold(highest, f64::min);
        (
            1.05 * rate,
            1.1 * self.budget_ms.map_or(highest, |budget| {
                highest.clamp(budget, 2.0 * budget.max(lowest))
            }),
        )
    }
}

fn modelled(
    row: &Row,
    workload: usize,
    traffic: &Traffic,
    shown: Limit,
) -> Option<Vec<(f64, f64)>> {
    let capacity = row
        .estimate
        .as_ref()
        .filter(|estimate| estimate.basis == Basis::Calibrated)?
        .rate;
    let (fit, slo) = (
        row.state.finding(workload)?.fit.as_ref()?,
        Slo {
            limits: vec![shown],
            ..Slo::default()
        },
    );
    let forecast = Forecast::new(&slo, traffic, fit, Precision::Coarse);
    // A fit that was stored without its answers misses speculation and early stops, and its line would be wrong.
    let usual_output = mean(traffic.shapes.iter().map(|shape| f64::from(shape.output)))?;
    let plain = row.metric("acceptance_length").is_none()
        && row
            .metric("mean_output_tokens")
            .is_none_or(|tokens| tokens > 0.9 * usual_output);
    if !plain && fit.background.drift.is_empty() {
        return None;
    }
    let at = |share: f64| {
        Some((
            share * capacity,
            1e3 * forecast.latency(fit, share * capacity, &shown)?,
        ))
    };
    [0.1, 0.3, 0.5, 0.65, 0.8, 0.9, 0.95, 1.0]
        .into_iter()
        .map(at)
        .collect()
}
