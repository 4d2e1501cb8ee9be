//! Requests that fail, by how many others they found open. That is how gateways and queue limits turn load away.

use statrs::distribution::{Beta, ContinuousCDF};

use super::observed::Observed;
use crate::domain::Failures;

/// The likeliest step from one share of failures to a higher one. Each share is the least that the counts allow at
/// 95%, so that one stray failure does not condemn a candidate. The confirmation has to meet the error rate anyway.
pub fn fit_failures(trials: &[&Observed]) -> Option<Failures> {
    let mut outcomes: Vec<(usize, bool)> = trials
        .iter()
        .flat_map(|trial| trial.outcomes.iter().copied())
        .collect();
    outcomes.sort_unstable();
    let (all, failed) = (
        outcomes.len(),
        outcomes.iter().filter(|outcome| outcome.1).count(),
    );
    if failed == 0 {
        return None;
    }
    let log_likelihood = |(failed, all): (usize, usize)| -> f64 {
        let counts = [failed, all - failed]
            .into_iter()
            .filter(|count| *count > 0);
        counts
            .map(|count| count as f64 * (count as f64 / all as f64).ln())
            .sum()
    };
    let (mut below, mut steps) = ((0, 0), Vec::new());
    for equal in outcomes.chunk_by(|a, b| a.0 == b.0) {
        let above = (failed - below.0, all - below.1);
        if above.0 * below.1 >= below.0 * above.1 {
            steps.push((
                log_likelihood(below) + log_likelihood(above),
                equal[0].0,
                below,
                above,
            ));
        }
        below = (
            below.0 + equal.iter().filter(|outcome| outcome.1).count(),
            below.1 + equal.len(),
        );
    }
    let (_, from_open, below, above) = steps.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    let least = |(failed, all): (usize, usize)| {
        Beta::new(failed as f64, (all - failed + 1) as f64)
            .map_or(0.0, |share| share.inverse_cdf(0.05))
    };
    Some(Failures {
        from_open,
        share_below: least(below),
        share_above: least(above),
    })
}
