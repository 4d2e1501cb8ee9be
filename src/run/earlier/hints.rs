//! The rates and fits with which an earlier run starts a new one off.

use super::candidates::winner;
use crate::config::Sweep;
use crate::config::comparable::counterpart;
use crate::domain::{Basis, Gate, Hint};
use crate::store::Run;

/// For the candidates and workloads that the two runs have in common. `is_alike` says whether the same server would carry
/// the same rate in both. With a `threshold`, the earlier winners are gates.
pub fn hints(sweep: &Sweep, old: &Run, is_alike: bool, threshold: Option<f64>) -> Vec<Hint> {
    let mut hints = Vec::new();
    for workload in 0..sweep.workloads.len() {
        let Some(old_workload) = counterpart(sweep, old.sweep(), workload) else {
            continue;
        };
        let winner = winner(old, old_workload);
        let hint = |index: usize| {
            let (was, state, won) = (
                &old.sweep().candidates[index],
                &old.states[index],
                winner == Some(index),
            );
            // The winner is measured again even on another checkpoint, because a comparison is about it.
            let mut all = sweep.candidates.iter().enumerate();
            let (candidate, now) =
                all.find(|(_, now)| now.id == was.id && (won || now.model == was.model))?;
            let finding = state.finding(old_workload)?;
            let estimate = finding
                .estimate
                .as_ref()
                .filter(|it| it.basis != Basis::Predicted)?;
            let (rate, error) = (estimate.rate, estimate.own_error);
            let threshold = threshold.filter(|_| won && state.found_on(old_workload).is_none());
            Some(Hint {
                candidate,
                workload,
                rate,
                fit: finding.fit.clone().filter(|_| now.model == was.model),
                won,
                still_holds: is_alike && now.is_same(was),
                gate: threshold.map(|threshold| Gate {
                    rate,
                    error,
                    threshold,
                }),
            })
        };
        hints.extend((0..old.states.len()).filter_map(hint));
    }
    hints
}
