//! What one candidate carried in two runs, however its loads were chosen.

use std::f64::consts::SQRT_2;

use super::steps::Steps;
use crate::conclude::rejudged::context_of;
use crate::conclude::row::Row;
use crate::domain::{Basis, Estimate, Loads};
use crate::estimate::Change;
use crate::performance::{Forecast, Precision, slowed};
use crate::rate::calibrated;

/// The deviation of a server's speed from one night to the next, which no night can see in itself. Assumed: that of a
/// quiet GPU, with a margin.
const START_NOISE: f64 = 0.0125;

/// A performance model is trusted up to this multiple of the highest rate that it has seen.
const REACH: f64 = 2.0;

/// The ratio of the rates per GPU, with its error. Forecasts of one workload share their luck from night to night, so
/// only each rate's own error counts.
pub fn ratio(rows: [&Row; 2]) -> Option<(f64, f64)> {
    let [was, now] = if needs_models(rows) {
        rows.map(by_model)
    } else {
        rows.map(|row| row.estimate.clone())
    };
    let measured = |estimate: Option<Estimate>| estimate.filter(|it| it.basis != Basis::Predicted);
    let (was, now) = (measured(was)?, measured(now)?);
    let gpus = (rows[0].known_gpus.zip(rows[1].known_gpus))
        .map_or(1.0, |(was, now)| f64::from(now) / f64::from(was));
    Some((
        now.rate / was.rate / gpus,
        was.own_error.hypot(now.own_error),
    ))
}

pub fn change(rows: [&Row; 2]) -> Option<Change> {
    ratio(rows).map(|(ratio, error)| Change::new(ratio, error))
}

/// The same for the speed of its steps.
pub fn speed_ratio(rows: [&Row; 2]) -> Option<(f64, f64)> {
    let traffic = rows[0].run.traffic(rows[0].workload).ok()?;
    let (rise, error) = Steps::of(rows, &traffic)?.slowdown();
    Some(((-rise).exp(), error))
}

/// The relative standard deviation of the ratio between two starts of an unchanged server. Near a tight budget, 1% of
/// speed is several percent of rate.
pub fn start_error(row: &Row) -> f64 {
    let by_model = || {
        let fit = row.state.finding(row.workload)?.fit.as_ref()?;
        let slo = &row.run.sweep().workloads[row.workload].slo;
        let traffic = row.run.traffic(row.workload).ok()?;
        let forecast = Forecast::new(slo, &traffic, fit, Precision::Coarse);
        let [fast, slow] =
            [-START_NOISE, START_NOISE].map(|by| forecast.capacity(&slowed(fit, by), row.rate()));
        Some((fast / slow).ln() / 2.0).filter(|error| error.is_finite())
    };
    SQRT_2 * by_model().unwrap_or(0.0).max(START_NOISE)
}

/// The highest listed load that passed stays as it is while the capacity falls, and then jumps. Only the throughputs
/// of the same users, or of a saturated server, compare as they stand.
pub fn needs_models(rows: [&Row; 2]) -> bool {
    let users = rows.map(|row| row.estimate.as_ref().and_then(|estimate| estimate.users));
    let is_listed = |row: &Row| match row.run.sweep().search.loads {
        Loads::Rates { .. } => row.estimate.as_ref().is_some_and(|it| it.own_error == 0.0),
        Loads::Users(_) => users[0] != users[1],
        Loads::AnyRate | Loads::AnyUsers => false,
    };
    rows.into_iter().any(is_listed)
}

fn by_model(row: &Row) -> Option<Estimate> {
    let (sweep, workload) = (row.run.sweep(), row.workload);
    let demand = row.run.demand(workload).ok()?;
    let context = context_of(
        row.run,
        (row.index, workload),
        row.state,
        demand,
        &sweep.search,
    );
    let runs = (row.run.folder).load_runs(&row.candidate.id, row.state, workload);
    let mut estimate = calibrated(&context, &runs.ok()?)?;
    // Under a light load the performance model cannot tell which costs will add up under a heavy one.
    let rates = row
        .telling_trials(workload)
        .map(|trial| trial.judgement.arrival_rate);
    let beyond = (estimate.rate / (REACH * rates.reduce(f64::max)?))
        .ln()
        .max(0.0);
    estimate.own_error = estimate.own_error.hypot(beyond / 2.0);
    Some(estimate)
}
