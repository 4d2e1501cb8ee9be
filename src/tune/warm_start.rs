//! What an earlier run can tell a new one.

use std::path::Path;

use anyhow::Result;

use crate::config::Sweep;
use crate::domain::{Basis, Candidate, Gate};
use crate::space::auto::inherit;
use crate::space::{Hint, ranking};
use crate::store::{Folder, Run};

/// Has `auto` begin with an earlier run's winners too. A run that cannot be read is reported by `hints`.
pub fn inherit_winners(sweep: &mut Sweep, earlier: &Path) {
    let (Some(auto), Ok(old)) = (&mut sweep.auto, Run::read(Folder::at(earlier))) else {
        return;
    };
    for workload in 0..old.sweep().workloads.len() {
        let order = ranking(&old.sweep().candidates, &old.states, workload);
        let heir = order.first().and_then(|winner| {
            inherit(auto, &sweep.candidates[0], &old.sweep().candidates[*winner])
        });
        let is_new = |heir: &Candidate| {
            sweep
                .candidates
                .iter()
                .all(|other| !other.changes_from(heir).is_empty())
        };
        let heir = heir.filter(|heir| is_new(heir) && heir.gpus() as usize <= auto.gpus.max(1));
        sweep.candidates.extend(heir);
    }
    auto.first = sweep.candidates.len();
}

/// Rates and fits of the candidates and workloads that the two runs have in common. With a `threshold`, the
/// earlier winners are gates.
pub fn hints(sweep: &Sweep, earlier: &Path, threshold: Option<f64>) -> Result<Vec<Hint>> {
    let old = Run::read(Folder::at(earlier))?;
    let mut hints = Vec::new();
    for (workload, named) in sweep.workloads.iter().enumerate() {
        let alone = sweep.workloads.len() == 1 && old.sweep().workloads.len() == 1;
        let Some(old_workload) = old
            .sweep()
            .workloads
            .iter()
            .position(|other| alone || other.name == named.name)
        else {
            continue;
        };
        let winner = ranking(&old.sweep().candidates, &old.states, old_workload)
            .first()
            .copied();
        for (old_index, (was, state)) in old.sweep().candidates.iter().zip(&old.states).enumerate()
        {
            // The winner is measured again even on another checkpoint, because a comparison is about it.
            let won = winner == Some(old_index);
            let candidate = sweep
                .candidates
                .iter()
                .position(|now| now.id == was.id && (won || now.model == was.model));
            let Some((candidate, finding)) = candidate.zip(state.finding(old_workload)) else {
                continue;
            };
            if let Some(estimate) = finding
                .estimate
                .as_ref()
                .filter(|estimate| estimate.basis != Basis::Predicted)
            {
                hints.push(Hint {
                    candidate,
                    workload,
                    rate: estimate.rate,
                    fit: if sweep.candidates[candidate].model == was.model {
                        finding.fit.clone()
                    } else {
                        None
                    },
                    won,
                    gate: match threshold {
                        Some(threshold) if won && state.found_on(old_workload).is_none() => {
                            Some(Gate {
                                rate: estimate.rate,
                                error: estimate.own_error,
                                threshold,
                            })
                        }
                        _ => None,
                    },
                });
            }
        }
    }
    anyhow::ensure!(
        !hints.is_empty(),
        "{} has no result for any candidate of this sweep",
        earlier.display()
    );
    Ok(hints)
}
