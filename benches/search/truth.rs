//! What a case's servers really carry. Kept in the build folder, because the truth takes longer than the search.

use crate::support::cases::Case;

/// Enough for a p99 to within about 1% of the rate. A wandering speed takes longer to average out.
fn requests(case: &Case) -> usize {
    if case.model.drift > 0.0 || case.model.half_speed.is_some() {
        300_000
    } else {
        100_000
    }
}

/// The truth does not depend on how long a start takes.
fn untimed(case: &Case) -> Case {
    let mut case = *case;
    case.model.start_s = 0.0;
    case
}

fn kept(question: String, work: impl FnOnce() -> f64) -> f64 {
    super::support::kept(&[include_str!("../support/gpu.rs"), &question], work)
}

pub fn capacity(case: &Case, candidate: usize) -> f64 {
    kept(format!("capacity {:?} {candidate}", untimed(case)), || {
        let sweep = case.sweep(&[]);
        case.true_capacity(
            &sweep.candidates[candidate],
            &sweep.workloads[0].slo,
            requests(case),
        )
    })
}

/// Whether a candidate carries at least 97% of what any other does.
pub fn is_near_best(case: &Case, candidate: usize) -> bool {
    let better = kept(format!("better {:?} {candidate}", untimed(case)), || {
        let (sweep, rate) = (case.sweep(&[]), capacity(case, candidate).max(0.01) / 0.97);
        let others = sweep
            .candidates
            .iter()
            .enumerate()
            .filter(|(other, _)| *other != candidate);
        others
            .filter(|(_, other)| case.carries(other, &sweep.workloads[0].slo)(rate, requests(case)))
            .count() as f64
    });
    better == 0.0
}
