//! Fits the step time by replaying trials and comparing each request's latency (Levenberg-Marquardt).
//!
//! Each trial has a speed of its own, so that a machine that drifts does not bend the form of the step time.

use nalgebra::{DMatrix, DVector};

use super::engine::{Keep, Replay, Timing, simulate};
use super::observed::Observed;
use super::step::slowed;
use super::step::{COEFFICIENTS, FRONT_END, coefficients};
use crate::domain::GRAPH_BOUNDS;
use crate::domain::{EngineLimits, Fit, Metric, StepCost};
use crate::stats::sample::{bisect, quantile};

/// Logarithms, which keep each factor positive: the coefficients, then each trial's slowness.
type Point = DVector<f64>;

/// Of each trial, this many requests are enough to fit on.
const REQUESTS_PER_TRIAL: usize = 800;
/// How firmly a coefficient that the data say nothing about stays where it began, and a trial at the common speed,
/// against one request's error. That is about 5%, so these are a factor of about 2, and 2%.
const PRIOR_WEIGHTS: (f64, f64) = (0.06, 2.5);
/// A relative error beyond this is an outlier and weighs linearly (Huber's loss).
const OUTLIER: f64 = 0.15;
/// Another form of server is not fitted if it begins with this multiple of the loss, and is taken if it ends with this.
const HOPELESS: f64 = 2.0;
const CLEARLY_BETTER: f64 = 0.9;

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
    let per_token = |(request, timing): (&super::request::Request, Timing)| {
        (timing.ttft - step as f32).max(0.2 * timing.ttft)
            / (request.input - request.cached - request.history) as f32
    };
    let per_prefill_token = quickest(answered().map(per_token).collect())?.max(1e-9);
    let cost = StepCost {
        decode_step: 0.95 * step,
        prefill_step: 0.95 * step,
        per_prefill_token: 0.95 * per_prefill_token,
        per_decode: per_prefill_token.min(0.003 * step),
        per_context_token: 5e-6 * step,
        per_attention_pair: 2e-5 * per_prefill_token,
        front_end: (0.05 * ttft).min(0.002),
        early_shares: [0.5, 0.8],
        decode_tokens: 1.0,
        ungraphed: 0.3 * step,
        per_decode_log: 0.03 * step,
    };
    Some(Fit::new(limits, cost))
}

/// Improves `start` on the trials, with the pipelining and the cliff that suit them best, and gives each its slowness.
pub fn fit(start: &Fit, trials: &mut [&mut Observed]) -> Fit {
    let mut best = Descent::new(start, trials);
    // Both begin at the same point: coefficients that have bent to the wrong order of steps do not bend back.
    let flipped = Fit {
        pipelined: !start.pipelined,
        ..start.clone()
    };
    let mut other = Descent::new(&flipped, trials);
    let is_contender = other.loss() < HOPELESS * best.loss();
    best.descend(20);
    if is_contender {
        other.descend(20);
        best.keep_better(other);
    }
    let limits = start.limits;
    let graphed = limits.largest_graph();
    for cliff in GRAPH_BOUNDS {
        if graphed < u64::from(cliff.min(limits.max_tokens)) {
            let limits = EngineLimits {
                unusual_graph: Some(cliff),
                ..limits
            };
            best.consider(Fit {
                limits,
                ..best.fit.clone()
            });
        }
    }
    let (fit, point) = (best.fit, best.point);
    for (trial, slowness) in trials.iter_mut().zip(point.iter().skip(COEFFICIENTS)) {
        trial.slowness = *slowness;
    }
    fit
}

/// The limits that explain the trials best, for a server that does not tell them.
pub fn fit_limits(start: &Fit, trials: &[&mut Observed]) -> Fit {
    let peak = trials
        .iter()
        .map(|trial| trial.peak_decoding as u32)
        .max()
        .unwrap_or(0)
        .max(1);
    let tried = |from: &Fit, max_seqs: u32, max_tokens: u32| {
        let limits = EngineLimits {
            max_seqs: max_seqs.min(max_tokens),
            max_tokens,
            ..from.limits
        };
        let mut descent = Descent::new(
            &Fit {
                limits,
                ..from.clone()
            },
            trials,
        );
        descent.descend(4);
        (descent.loss(), descent.fit)
    };
    // A limit has to explain the trials clearly better than the looser one before it.
    let keep_better = |best: (f64, Fit), other: (f64, Fit)| {
        if other.0 < CLEARLY_BETTER * best.0 {
            other
        } else {
            best
        }
    };
    let budgets = (7..=14)
        .rev()
        .map(|power| 1 << power)
        .filter(|tokens| *tokens >= peak.min(1 << 14));
    let Some((_, best)) = budgets
        .map(|tokens| tried(start, peak + 1, tokens))
        .reduce(keep_better)
    else {
        return start.clone();
    };
    let caps = [u32::MAX, peak, (peak - peak / 8).saturating_sub(1).max(1)];
    let capped = caps
        .into_iter()
        .map(|seqs| tried(&best, seqs, best.limits.max_tokens));
    let Some((loss, best)) = capped.reduce(keep_better) else {
        return best;
    };
    // Nor does it tell its engine.
    let mut other = best.clone();
    other.limits.scheduling.prefills_alone ^= true;
    let other = tried(&other, best.limits.max_seqs, best.limits.max_tokens);
    keep_better((loss, best), other).1
}

fn prior_weight(axis: usize) -> f64 {
    if axis < COEFFICIENTS {
        PRIOR_WEIGHTS.0
    } else {
        PRIOR_WEIGHTS.1
    }
}

#[derive(Clone)]
struct Descent<'a> {
    trials: Vec<&'a Observed>,
    prior: Point,
    point: Point,
    fit: Fit,
    residuals: DVector<f64>,
}

impl<'a> Descent<'a> {
    /// Matches each trial's overall speed first. From an overloaded replay of a calm trial, gradients lead nowhere.
    fn new(start: &Fit, trials: &'a [&mut Observed]) -> Descent<'a> {
        let trials: Vec<&Observed> = trials.iter().map(|trial| &**trial).collect();
        let own: Vec<f64> = trials
            .iter()
            .map(|trial| trial.matching_slowness(start))
            .collect();
        let common = own.iter().sum::<f64>() / own.len().max(1) as f64;
        let costs = coefficients(&mut slowed(start, common).cost).map(|cost| cost.max(1e-15).ln());
        let with = |own: Vec<f64>| {
            Point::from_iterator(COEFFICIENTS + own.len(), costs.into_iter().chain(own))
        };
        let mut descent = Descent {
            prior: with(vec![0.0; own.len()]),
            point: with(own.iter().map(|own| own - common).collect()),
            fit: slowed(start, common),
            residuals: DVector::zeros(0),
            trials,
        };
        descent.residuals = descent.residuals_at(&descent.point);
        descent
    }

    /// Moves to a server of another form, if that explains the trials clearly better.
    fn consider(&mut self, fit: Fit) {
        let mut other = Descent {
            fit,
            ..self.clone()
        };
        other.residuals = other.residuals_at(&other.point);
        if other.loss() < HOPELESS * self.loss() {
            other.descend(6);
            self.keep_better(other);
        }
    }

    fn keep_better(&mut self, other: Descent<'a>) {
        if other.loss() < CLEARLY_BETTER * self.loss() {
            *self = other;
        }
    }

    fn loss(&self) -> f64 {
        self.residuals.norm_squared()
    }

    fn fit_at(&self, point: &Point) -> Fit {
        let mut fit = self.fit.clone();
        for (coefficient, logarithm) in coefficients(&mut fit.cost).into_iter().zip(point) {
            *coefficient = logarithm.exp();
        }
        fit
    }

    fn residuals_at(&self, point: &Point) -> DVector<f64> {
        let (fit, own) = (self.fit_at(point), point.iter().skip(COEFFICIENTS));
        let mut all: Vec<f64> = self
            .trials
            .iter()
            .zip(own)
            .flat_map(|(trial, slowness)| residuals(&slowed(&fit, *slowness), trial))
            .collect();

        all.extend(
            (point - &self.prior)
                .iter()
                .enumerate()
                .map(|(axis, moved)| prior_weight(axis) * moved),
        );
        all.into()
    }

    /// The replay jumps whenever a request changes step, which drowns the effect of any one coefficient. So only the
    /// effect of the whole speed is taken from replays, and shared out by the work that each request waited for.
    fn slopes(&self) -> DMatrix<f64> {
        const SPAN: f64 = 0.03;
        let (mut slopes, mut row) = (DMatrix::zeros(self.residuals.len(), self.point.len()), 0);
        let common = self.fit_at(&self.point);
        for (trial, axis) in self.trials.iter().zip(COEFFICIENTS..) {
            let [fast, fit, slow] =
                [-SPAN, 0.0, SPAN].map(|nudge| slowed(&common, self.point[axis] + nudge));
            let replay = trial.replay_compared(&fit, Keep::Timeline);
            let spans = trial.compared().flat_map(|(id, _)| {
                [replay.timings[id].ttft, replay.timings[id].e2el]
                    .map(|latency| (trial.requests[id].at, f64::from(latency)))
            });
            let changes = residuals(&slow, trial)
                .into_iter()
                .zip(residuals(&fast, trial))
                .map(|(slow, fast)| (slow - fast) / (2.0 * SPAN));
            for ((at, latency), change) in spans.zip(changes) {
                let mut work =
                    replay.work_until(at + latency - fit.cost.front_end) - replay.work_until(at);
                work[FRONT_END] = fit.cost.front_end;
                slopes
                    .fixed_view_mut::<1, COEFFICIENTS>(row, 0)
                    .tr_copy_from(&(work * change / latency.max(1e-9)));
                slopes[(row, axis)] = change;
                row += 1;
            }
        }
        for axis in 0..self.point.len() {
            slopes[(row + axis, axis)] = prior_weight(axis);
        }
        slopes
    }

    fn descend(&mut self, iterations: usize) {
        let mut damping = 1e-4;
        for _ in 0..iterations {
            let slopes = self.slopes();
            let (curvature, gradient) = (slopes.tr_mul(&slopes), slopes.tr_mul(&self.residuals));
            let before = self.loss();
            for _ in 0..5 {
                let damped = &curvature + DMatrix::from_diagonal(&curvature.diagonal()) * damping;
                let Some(step) = damped.lu().solve(&-&gradient) else {
                    break;
                };
                // The times are linear in the coefficients and not in their logarithms.
                let tried = &self.point + (&step / (step.min() / -0.7).max(1.0)).map(f64::ln_1p);
                let outcome = self.residuals_at(&tried);
                if outcome.norm_squared() < before {
                    (self.point, self.residuals, damping) = (tried, outcome, damping / 5.0);
                    break;
                }
                damping *= 10.0;
            }
            if self.loss() > 0.99 * before {
                break;
            }
        }
        self.fit = self.fit_at(&self.point);
    }
}

impl Observed {
    /// The slowness at which the replay is as often above the trial as below it.
    pub fn matching_slowness(&self, fit: &Fit) -> f64 {
        bisect(3.0, 10, |slowness| {
            residuals(&slowed(fit, slowness), self).iter().sum::<f64>() > 0.0
        })
    }

    /// Requests beyond those compared still load the server while the compared ones run.
    pub(super) fn replay_compared(&self, fit: &Fit, keep: Keep) -> Replay {
        let ends = self
            .compared()
            .map(|(id, seen)| self.requests[id].at + f64::from(seen.e2el));
        let horizon = ends.fold(0.0, f64::max);
        let needed = self
            .requests
            .partition_point(|request| request.at <= horizon);
        simulate(fit, &self.requests[..needed], 1.0, &self.stalls, keep)
    }

    pub(super) fn compared(&self) -> impl Iterator<Item = (usize, Timing)> {
        self.timings
            .iter()
            .take(REQUESTS_PER_TRIAL)
            .enumerate()
            .filter_map(|(id, timing)| Some((id, (*timing)?)))
    }
}

/// Two for each request that is compared.
fn residuals(fit: &Fit, trial: &Observed) -> Vec<f64> {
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
    let replay = trial.replay_compared(fit, Keep::Nothing);
    let errors = trial.compared().flat_map(|(id, seen)| {
        let modelled = replay.timings[id];
        // TTFT depends on where in a step the request arrived, which no replay can know to the millisecond.
        let blur = 0.5 * seen.ttft + 0.05 * seen.e2el + 1e-6;
        [
            robust((modelled.ttft + blur) / (seen.ttft + blur)),
            robust(modelled.e2el / seen.e2el.max(1e-6)),
        ]
    });
    errors.collect()
}
