//! Fits the step time by replaying trials and comparing each request's latency (Levenberg-Marquardt).

use nalgebra::{SMatrix, SVector};

use super::engine::simulate;
use super::observed::Observed;
use crate::domain::{EngineLimits, Fit, Metric, Stalls, StepCost};
use crate::stats::sample::quantile;

const COEFFICIENTS: usize = 7;
/// Logarithms of the coefficients, which keeps each of them positive.
type Point = SVector<f64, COEFFICIENTS>;

/// Of each trial, this many requests are enough to fit on.
const REQUESTS_PER_TRIAL: usize = 1200;
/// How firmly a coefficient that the data say nothing about stays where it began.
const PRIOR_WEIGHT: f64 = 0.1;
/// A relative error beyond this is an outlier and weighs linearly (Huber's loss).
const OUTLIER: f64 = 0.15;

fn coefficients(cost: &mut StepCost) -> [&mut f64; COEFFICIENTS] {
    [
        &mut cost.decode_step,
        &mut cost.prefill_step,
        &mut cost.per_prefill_token,
        &mut cost.per_decode,
        &mut cost.per_context_token,
        &mut cost.per_attention_pair,
        &mut cost.front_end,
    ]
}

fn to_point(cost: &StepCost) -> Point {
    Point::from(coefficients(&mut { *cost }).map(|coefficient| coefficient.max(1e-15).ln()))
}

fn at_point(fit: &Fit, point: &Point) -> Fit {
    let mut cost = fit.cost;
    coefficients(&mut cost)
        .into_iter()
        .zip(point)
        .for_each(|(coefficient, logarithm)| *coefficient = logarithm.exp());
    Fit {
        cost,
        ..fit.clone()
    }
}

/// The same server with every time multiplied by e^`offset`.
pub(super) fn slowed(fit: &Fit, offset: f64) -> Fit {
    at_point(fit, &to_point(&fit.cost).add_scalar(offset))
}

/// Reads the two main coefficients off the quickest requests, and gives the rest the proportions usual on a GPU.
pub fn first_guess(trial: &Observed, limits: EngineLimits) -> Option<Fit> {
    let answered = || {
        trial
            .requests
            .iter()
            .zip(&trial.timings)
            .filter_map(|(request, timing)| Some((request, (*timing)?)))
    };
    let quickest = |mut values: Vec<f32>| quantile(&mut values, 0.1);
    let ttft = quickest(answered().map(|(_, timing)| timing.ttft).collect())?;
    let step = quickest(
        answered()
            .filter_map(|(r, t)| Metric::Tpot.of(t.ttft, t.e2el, r.steps))
            .collect(),
    )
    .unwrap_or(ttft / 2.0)
    .max(1e-5);
    let per_token = |(request, timing): (&super::engine::Request, super::engine::Timing)| {
        (timing.ttft - step as f32).max(0.2 * timing.ttft) / (request.input - request.cached) as f32
    };
    let per_prefill_token = quickest(answered().map(per_token).collect())?.max(1e-9);
    let cost = StepCost {
        decode_step: 0.95 * step,
        prefill_step: 0.95 * step,
        per_prefill_token: 0.9 * per_prefill_token,
        per_decode: per_prefill_token.min(0.05 * step),
        per_context_token: 5e-6 * step,
        per_attention_pair: 2e-5 * per_prefill_token,
        front_end: (0.05 * ttft).min(0.002),
    };
    Some(Fit {
        limits,
        cost,
        pipelined: false,
        stalls: Stalls::default(),
    })
}

/// Improves `start` on the trials, with or without pipelining as suits them better.
pub fn fit(start: &Fit, trials: &[&Observed]) -> Fit {
    let prior = to_point(&start.cost);
    let (plain, plain_loss) = descend(&rescaled(start, trials), trials, &prior, 12);
    let other = Fit {
        pipelined: !plain.pipelined,
        ..plain.clone()
    };
    if loss(&residuals(&other, trials, &prior)) > 3.0 * plain_loss {
        return plain;
    }
    let (other, other_loss) = descend(&other, trials, &prior, 4);
    if other_loss < 0.9 * plain_loss {
        other
    } else {
        plain
    }
}

/// Matches the overall speed first. From an overloaded replay of a calm trial, gradients lead nowhere.
fn rescaled(start: &Fit, trials: &[&Observed]) -> Fit {
    let (mut fast, mut slow) = (-2.0, 2.0);
    for _ in 0..9 {
        let middle = (fast + slow) / 2.0;
        let fit = slowed(start, middle);
        let too_slow = residuals(&fit, trials, &to_point(&fit.cost))
            .iter()
            .sum::<f64>()
            > 0.0;
        *(if too_slow { &mut slow } else { &mut fast }) = middle;
    }
    slowed(start, (fast + slow) / 2.0)
}

fn descend(start: &Fit, trials: &[&Observed], prior: &Point, iterations: usize) -> (Fit, f64) {
    let evaluate = |point: &Point| residuals(&at_point(start, point), trials, prior);
    let mut point = to_point(&start.cost);
    let mut current = evaluate(&point);
    let mut damping = 0.01;
    for iteration in 0..iterations {
        // The replay jumps whenever a request changes step, so slopes are taken across a span that smooths that out.
        let span = if iteration % 2 == 0 { 0.06 } else { -0.06 };
        let slopes: Vec<Vec<f64>> = (0..COEFFICIENTS)
            .map(|axis| {
                let moved = evaluate(&(point + Point::ith(axis, span)));
                moved
                    .iter()
                    .zip(&current)
                    .map(|(after, before)| (after - before) / span)
                    .collect()
            })
            .collect();
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(x, y)| x * y).sum::<f64>();
        let curvature = SMatrix::<f64, COEFFICIENTS, COEFFICIENTS>::from_fn(|row, column| {
            dot(&slopes[row], &slopes[column])
        });
        let gradient = Point::from_fn(|row, _| dot(&slopes[row], &current));

        // Those jumps also inflate the curvature, which shortens the step, so longer ones are tried too.
        let before = loss(&current);
        for _ in 0..4 {
            let damped = curvature + SMatrix::from_diagonal(&curvature.diagonal()) * damping;
            let Some(step) = damped.lu().solve(&-gradient) else {
                break;
            };
            let origin = point;
            for stretch in [1.0, 2.5, 6.0] {
                let tried = origin + (step * stretch).map(|change| change.clamp(-1.5, 1.5));
                let outcome = evaluate(&tried);
                if loss(&outcome) >= loss(&current) {
                    break;
                }
                (point, current) = (tried, outcome);
            }
            if point != origin {
                damping = (damping / 5.0).max(1e-4);
                break;
            }
            damping *= 8.0;
        }
        if loss(&current) > 0.99 * before && iteration > 1 {
            break;
        }
    }
    (at_point(start, &point), loss(&current))
}

fn loss(residuals: &[f64]) -> f64 {
    residuals.iter().map(|residual| residual * residual).sum()
}

fn residuals(fit: &Fit, trials: &[&Observed], prior: &Point) -> Vec<f64> {
    let robust = |ratio: f32| {
        let error = f64::from(ratio.max(1e-6).ln());
        if error.abs() < OUTLIER {
            error
        } else {
            (OUTLIER * (2.0 * error.abs() - OUTLIER))
                .sqrt()
                .copysign(error)
        }
    };
    let mut residuals = Vec::new();
    for trial in trials {
        // Requests beyond those compared still load the server while the compared ones run.
        let compared = trial.requests.len().min(REQUESTS_PER_TRIAL);
        let ends = trial
            .requests
            .iter()
            .zip(&trial.timings)
            .take(compared)
            .filter_map(|(r, t)| Some(r.at + f64::from((*t)?.e2el)));
        let horizon = ends.fold(0.0, f64::max);
        let needed = trial
            .requests
            .partition_point(|request| request.at <= horizon);
        let replay = simulate(fit, &trial.requests[..needed], 1.0, &trial.stalls, false);
        for (twin, seen) in replay.timings.iter().zip(&trial.timings).take(compared) {
            let Some(seen) = seen else { continue };
            // TTFT depends on where in a step the request arrived, which no replay can know to the millisecond.
            let blur = 0.5 * seen.ttft + 0.05 * seen.e2el + 1e-3;
            residuals.push(robust((twin.ttft + blur) / (seen.ttft + blur)));
            residuals.push(robust(twin.e2el / seen.e2el.max(1e-6)));
        }
    }
    residuals.extend(((to_point(&fit.cost) - prior) * PRIOR_WEIGHT).iter());
    residuals
}
