//! What trials show of a server besides its speed: stalls, answers and cache hits.

use statrs::distribution::{DiscreteCDF, Poisson};

use super::observed::Observed;
use super::step::slowed;
use crate::domain::{Background, Fit, Ratios, uniform};
use crate::stats::sample::mean;

/// The answers that a fit keeps, which bounds the journal.
const KEPT_ANSWERS: usize = 4000;

/// `fit` with what the trials showed besides their speed. A disturbed trial's stalls would not recur,
/// while its answers are as good as any.
pub fn with_background(fit: &Fit, observed: &[Observed]) -> Fit {
    let mut fit = Fit {
        failures: fit.failures,
        ..slowed(fit, 0.0)
    };
    for seen in observed.iter().filter(|seen| seen.counts) {
        fit.background.merge(&Background {
            stalls: seen.stalls(),
            ..Background::default()
        });
    }
    let answers = || {
        observed
            .iter()
            .flat_map(|seen| seen.answers.iter().copied())
    };
    if answers().any(|answer| answer.2 != answer.0) {
        fit.background.answers = answers().take(KEPT_ANSWERS).collect();
    }
    let weighed = |ratio: fn(&Ratios) -> f64| {
        mean(
            observed
                .iter()
                .flat_map(|seen| std::iter::repeat_n(ratio(&seen.ratios), seen.answers.len())),
        )
        .unwrap_or(1.0)
    };
    fit.ratios = Ratios {
        prompt_tokens: weighed(|it| it.prompt_tokens),
        cache_hits: weighed(|it| it.cache_hits),
    };
    let classes = observed
        .iter()
        .map(|seen| seen.class_prompts.len())
        .max()
        .unwrap_or(0);
    let class_ratio = |class: usize| {
        let counts = observed
            .iter()
            .filter_map(|seen| seen.class_prompts.get(class));
        let (counted, meant) = counts.fold((0.0, 0.0), |sum, own| (sum.0 + own.0, sum.1 + own.1));
        if meant > 0.0 { counted / meant } else { 1.0 }
    };
    fit.class_prompts = (0..classes).map(class_ratio).collect();
    fit
}

/// The same server as another sample of its stalls and answers might have shown it.
pub fn resampled(fit: &Fit, wander: f64, draw: usize) -> Fit {
    // In a Poisson bootstrap the number of stalls varies too.
    fn again<T: Copy>(values: &[T], stream: u64) -> Vec<T> {
        let times = |index| {
            Poisson::new(1.0).map_or(1, |times| {
                (0..8)
                    .take_while(|count| times.cdf(*count) < uniform(stream, index))
                    .count()
            })
        };
        values
            .iter()
            .enumerate()
            .flat_map(|(index, value)| std::iter::repeat_n(*value, times(index)))
            .collect()
    }
    let mut other = Fit {
        wander,
        ..fit.clone()
    };
    other.background.stalls.lengths_s = again(&fit.background.stalls.lengths_s, 100 + draw as u64);
    other.background.answers = again(&fit.background.answers, 200 + draw as u64);
    other
}
