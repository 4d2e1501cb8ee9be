//! The slope of a series of nights, and the nights on which it stepped. Rates are logarithms.

use crate::rate::TIE;
use crate::stats::sample::{mean, median};

/// Chosen: the best of many places for a step is tried, so two deviations would find steps in noise.
const DEVIATIONS: f64 = 3.0;

fn level(rates: &[f64]) -> f64 {
    mean(rates.iter().copied()).unwrap_or(0.0)
}

fn squares(rates: &[f64]) -> f64 {
    let level = level(rates);
    rates.iter().map(|rate| (rate - level).powi(2)).sum()
}

/// For each night, by least squares.
pub fn slope(rates: &[f64]) -> Option<f64> {
    let offsets = || (0..rates.len()).map(|night| night as f64 - (rates.len() as f64 - 1.0) / 2.0);
    let products: f64 = offsets()
        .zip(rates)
        .map(|(offset, rate)| offset * rate)
        .sum();
    (rates.len() > 1).then(|| products / offsets().map(|offset| offset * offset).sum::<f64>())
}

fn split(rates: &[f64], noise: f64) -> Vec<usize> {
    let left_over = |night: &usize| squares(&rates[..*night]) + squares(&rates[*night..]);
    let Some(night) = (1..rates.len()).min_by(|a, b| left_over(a).total_cmp(&left_over(b))) else {
        return Vec::new();
    };
    let (before, after) = rates.split_at(night);
    // A steady decline has two levels as well, but no jump between them.
    let jump = (after[0] - before[night - 1]).abs();
    if jump < (DEVIATIONS * noise).max(TIE) {
        return Vec::new();
    }
    let later = split(after, noise).into_iter().map(|later| night + later);
    split(before, noise)
        .into_iter()
        .chain([night])
        .chain(later)
        .collect()
}

/// Each night on which a new level began, with the change. `error` is that of the difference of two nights.
pub fn steps(rates: &[f64], error: f64) -> Vec<(usize, f64)> {
    // In three nights, the step itself would be taken for the noise.
    let moves = rates.windows(2).map(|pair| (pair[1] - pair[0]).abs());
    let noise = median(moves)
        .filter(|_| rates.len() > 3)
        .unwrap_or(0.0)
        .max(error);
    let bounds = [vec![0], split(rates, noise), vec![rates.len()]].concat();
    bounds
        .windows(3)
        .map(|at| {
            (
                at[1],
                level(&rates[at[1]..at[2]]) - level(&rates[at[0]..at[1]]),
            )
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_told_from_noise_and_from_a_steady_decline() {
        let nights = |rates: &[f64]| {
            steps(rates, 0.01)
                .into_iter()
                .map(|(night, _)| night)
                .collect::<Vec<_>>()
        };
        assert_eq!(
            nights(&[0.0, 0.01, -0.01, -0.12, -0.11, -0.13, 0.0, 0.01]),
            [3, 6]
        );
        assert_eq!(nights(&[0.0, 0.0, -0.1]), [2]);
        assert!(nights(&[0.0, 0.03, -0.02, 0.02, -0.03, 0.01]).is_empty());
        let decline: Vec<f64> = (0..10).map(|night| -0.04 * f64::from(night)).collect();
        assert!(nights(&decline).is_empty() && (slope(&decline).unwrap() + 0.04).abs() < 1e-9);
    }
}
