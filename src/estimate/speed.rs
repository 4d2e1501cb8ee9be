//! The machine's speed in the long run, from the speeds of stretches of trials: a Gaussian process whose amounts of
//! noise and drift are themselves uncertain.
//!
//! Everything is a logarithm of slowness, so 0.01 is 1% slower.

use std::ops::Range;

use nalgebra::{DMatrix, DVector};
use statrs::distribution::{ContinuousCDF, Normal};

use crate::stats::sample::bisect;

/// How long a machine remembers its speed. Assumed: clocks and heat settle in about a minute.
pub const DRIFT_S: f64 = 60.0;
/// The memories that are considered, equally likely. A large server's room and neighbours change more slowly, and a
/// run sees only a part of such drift.
const MEMORIES_S: [f64; 2] = [DRIFT_S, 10.0 * DRIFT_S];
/// The deviations of that speed which are considered, from a quiet GPU to a shared CPU, with assumed prior weights.
/// Runs store a likelihood for each, so the levels may be added to but not changed.
const DRIFTS: [(f64, f64); 8] = [
    (0.001, 4.0),
    (0.003, 4.0),
    (0.007, 2.0),
    (0.014, 1.0),
    (0.028, 1.0),
    (0.05, 0.5),
    (0.1, 0.3),
    (0.2, 0.2),
];
/// The deviation from start to start, over that within a start. Assumed, as a run has too few starts to learn it.
const START_SHARE: f64 = 1.0;
/// The noise of 100 requests over the misfit of one, with prior weights. It would be 0.1 if
/// neighbours did not share their errors. Set on development seeds.
const NOISES: [(f64, f64); 5] = [(0.15, 1.0), (0.3, 2.0), (0.6, 2.0), (1.5, 1.0), (4.0, 0.5)];
/// How far the performance model's error may move with each unit of distance from the capacity, with prior weights. Assumed: the
/// first suits vLLM's scheduler. The second is for servers that are unlike it.
const SLOPES: [(f64, f64); 2] = [(0.05, 1.0), (0.4, 0.05)];
/// The deviation of a disturbance as a whole, and of its stretches. Assumed: wide enough for any.
const DISTURBANCE: (f64, f64) = (0.5, 0.1);
/// The prior odds that a trial is disturbed, and that the speed changes for good. Assumed: both are rare.
const ODDS: (f64, f64) = (0.01, 0.003);

/// A stretch of a trial.
#[derive(Clone, Debug)]
pub struct Sample {
    pub slowness: f64,
    /// The trial's place in time, and the start of the server that it ran on.
    pub trial: usize,
    pub start: usize,
    pub span_s: Range<f64>,
    /// From the capacity's load to the trial's, as a logarithm.
    pub distance: f64,
    /// The performance model's misfit on one request, scaled to a stretch of this size from one of 100.
    pub noise: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Counts,
    /// Outvoted by the others.
    Disturbed,
    /// From before a lasting change of speed.
    Outdated,
}

/// One guess at the amounts, with its posterior weight and the normal distribution that follows from it.
#[derive(Clone, Debug)]
struct Component {
    level: usize,
    log_weight: f64,
    mean: f64,
    deviation: f64,
}

#[derive(Clone, Debug)]
pub struct Speed {
    components: Vec<Component>,
    log_evidence: f64,
    /// What these samples alone say of each level of drift.
    pub drift_likelihood: Vec<f64>,
}

fn log_sum(logs: impl Iterator<Item = f64> + Clone) -> f64 {
    let top = logs.clone().fold(f64::MIN, f64::max);
    top + logs.map(|log| (log - top).exp()).sum::<f64>().ln()
}

/// Between the means of an Ornstein-Uhlenbeck process over two spans that are the same or do not overlap.
fn drift_correlation(a: &Range<f64>, b: &Range<f64>, memory_s: f64) -> f64 {
    let [x, y] = [a, b].map(|span| ((span.end - span.start) / memory_s).max(1e-5));
    if a == b {
        return 2.0 * (x + (-x).exp_m1()) / (x * x);
    }
    let gap_s = (a.start.max(b.start) - a.end.min(b.end)).max(0.0);
    (-x).exp_m1() * (-y).exp_m1() / (x * y) * (-gap_s / memory_s).exp()
}

impl Speed {
    /// `elsewhere` is the drift likelihood of other candidates. There must be a sample.
    pub fn of(samples: &[Sample], standings: &[Standing], elsewhere: &[f64]) -> Speed {
        let count = samples.len();
        let kernel = |of: &dyn Fn(&Sample, &Sample, f64) -> f64| {
            DMatrix::from_fn(count, count, |i, j| {
                of(&samples[i], &samples[j], f64::from(i == j))
            })
        };
        let drifts = MEMORIES_S.map(|memory_s| {
            kernel(&|a, b, _| {
                drift_correlation(&a.span_s, &b.span_s, memory_s)
                    + START_SHARE.powi(2) * f64::from(a.start == b.start)
            })
        });
        let noise = kernel(&|a, _, same| a.noise.powi(2) * same);
        // Half of the performance model's error with distance is a trend, and half is each trial's own.
        let form = kernel(&|a, b, _| {
            a.distance * b.distance * (0.5 + 0.5 * f64::from(a.trial == b.trial))
        });
        let outvoted = kernel(
            &|a, b, same| match (standings[a.trial], standings[b.trial]) {
                (Standing::Outdated, Standing::Outdated) => DISTURBANCE.0.powi(2),
                (Standing::Disturbed, _) if a.trial == b.trial => {
                    DISTURBANCE.0.powi(2) + DISTURBANCE.1.powi(2) * same
                }
                _ => 0.0,
            },
        );
        let (values, ones) = (
            DVector::from_fn(count, |i, _| samples[i].slowness),
            DVector::repeat(count, 1.0),
        );
        let mut components = Vec::new();
        let levels = DRIFTS.into_iter().enumerate();
        for ((level, (wander, _)), drift) in
            levels.flat_map(|level| drifts.iter().map(move |drift| (level, drift)))
        {
            for ((scatter, noise_weight), (slope, slope_weight)) in NOISES
                .into_iter()
                .flat_map(|noise| SLOPES.map(|slope| (noise, slope)))
            {
                let covariance = drift * wander.powi(2)
                    + &noise * scatter.powi(2)
                    + &form * slope.powi(2)
                    + &outvoted;
                let Some(factor) = covariance.cholesky() else {
                    continue;
                };
                // Generalised least squares for the mean, which has a flat prior.
                let weights = factor.solve(&ones);
                let (precision, mean) = (weights.sum(), weights.dot(&values) / weights.sum());
                let errors = values.add_scalar(-mean);
                let fit =
                    errors.dot(&factor.solve(&errors)) + factor.ln_determinant() + precision.ln();
                components.push(Component {
                    level,
                    log_weight: (noise_weight * slope_weight).ln() - fit / 2.0,
                    mean,
                    deviation: precision.sqrt().recip(),
                });
            }
        }
        let at_level = |level: usize| {
            log_sum(
                components
                    .iter()
                    .filter(|it| it.level == level)
                    .map(|it| it.log_weight),
            )
            .max(-1e9)
        };
        let drift_likelihood = (0..DRIFTS.len()).map(at_level).collect();
        for component in &mut components {
            component.log_weight +=
                DRIFTS[component.level].1.ln() + elsewhere.get(component.level).unwrap_or(&0.0);
        }
        let log_evidence = log_sum(components.iter().map(|it| it.log_weight));
        components
            .iter_mut()
            .for_each(|it| it.log_weight -= log_evidence);
        Speed {
            components,
            log_evidence,
            drift_likelihood,
        }
    }

    /// The slowness that the truth is below with this probability.
    pub fn quantile(&self, share: f64) -> f64 {
        let below = |slowness: f64| -> f64 {
            let parts = self.components.iter().map(|it| {
                it.log_weight.exp() * Normal::standard().cdf((slowness - it.mean) / it.deviation)
            });
            parts.sum()
        };
        bisect(8.0, 20, |slowness| below(slowness) >= share)
    }

    /// The width of the 90% interval.
    pub fn width(&self) -> f64 {
        self.quantile(0.95) - self.quantile(0.05)
    }

    /// The amount of drift that the truth is below with this probability.
    pub fn wander(&self, share: f64) -> f64 {
        let mut below = 0.0;
        let reached = self.components.iter().find(|it| {
            below += it.log_weight.exp();
            below >= share
        });
        reached.map_or(0.0, |it| DRIFTS[it.level].0)
    }

    /// The width that `more` samples would leave, if they brought no surprise.
    pub fn width_with(&self, samples: &[Sample], standings: &[Standing], more: &[Sample]) -> f64 {
        let mut later = Speed::of(
            &[samples, more].concat(),
            &[standings, &[Standing::Counts]].concat(),
            &[],
        );
        for (later, now) in later.components.iter_mut().zip(&self.components) {
            (later.log_weight, later.mean) = (now.log_weight, now.mean);
        }
        later.width()
    }
}

/// The likeliest account of which of `trials` trials count. Disturbances are found one run of trials at a time.
pub fn vote(samples: &[Sample], trials: usize, elsewhere: &[f64]) -> Vec<Standing> {
    let score = |standings: &[Standing]| {
        let disturbed = standings
            .iter()
            .filter(|it| **it == Standing::Disturbed)
            .count() as f64;
        let changed = f64::from(standings.contains(&Standing::Outdated));
        Speed::of(samples, standings, elsewhere).log_evidence
            + disturbed * ODDS.0.ln()
            + changed * ODDS.1.ln()
    };
    let mut best = vec![Standing::Counts; trials];
    let mut best_score = score(&best);
    loop {
        let spells = (0..trials).flat_map(|from| {
            (from + 1..=trials.min(from + 2)).map(move |to| (from..to, Standing::Disturbed))
        });
        let changes = (2..trials).map(|to| (0..to, Standing::Outdated));
        let accounts = spells.chain(changes).map(|(range, standing)| {
            let mut account = best.clone();
            account[range]
                .iter_mut()
                .filter(|it| **it == Standing::Counts)
                .for_each(|it| *it = standing);
            account
        });
        let possible =
            accounts.filter(|account| *account != best && account.contains(&Standing::Counts));
        match possible
            .map(|account| (score(&account), account))
            .max_by(|a, b| a.0.total_cmp(&b.0))
        {
            Some((better, account)) if better > best_score => {
                (best_score, best) = (better, account)
            }
            _ => return best,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Standing::{Counts, Disturbed, Outdated};
    use super::*;

    /// Trials of 20 s, one after the other, each in two stretches.
    fn samples(slownesses: &[f64]) -> Vec<Sample> {
        let sample = |place: usize| Sample {
            slowness: slownesses[place / 2],
            trial: place / 2,
            start: 1,
            span_s: 10.0 * place as f64..10.0 * (place + 1) as f64,
            distance: 0.0,
            noise: 0.01,
        };
        (0..2 * slownesses.len()).map(sample).collect()
    }

    #[test]
    fn a_spell_is_told_from_a_lasting_change_and_from_drift() {
        let standings = |slownesses: &[f64]| vote(&samples(slownesses), slownesses.len(), &[]);
        assert_eq!(standings(&[0.0, 0.5, 0.0]), [Counts, Disturbed, Counts]);
        assert_eq!(
            standings(&[0.0, 0.0, 0.3, 0.3]),
            [Outdated, Outdated, Counts, Counts]
        );
        assert_eq!(standings(&[0.0, 0.01, 0.02, 0.01]), [Counts; 4]);
    }

    #[test]
    fn trials_that_agree_by_chance_claim_less_where_others_have_drifted() {
        let restless = Speed::of(
            &samples(&[0.0, 0.05, -0.02, 0.04, 0.0, -0.04]),
            &[Counts; 6],
            &[],
        );
        let width = |elsewhere| Speed::of(&samples(&[0.0]), &[Counts], elsewhere).width();
        assert!(width(&restless.drift_likelihood) > 2.0 * width(&[]));
    }
}
