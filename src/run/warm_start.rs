//! What an earlier run can tell a new one.

use std::path::Path;

use anyhow::Result;

use crate::conclude::ranking;
use crate::config::comparable::{check_comparable, counterpart};
use crate::config::{Sweep, Target};
use crate::domain::Hint;
use crate::domain::{Basis, Candidate, Gate};
use crate::policy::auto::inherit;
use crate::store::{Folder, Run};
use crate::vllm::refusal;

/// Has `auto` begin with an earlier run's winners too. A run that cannot be read is reported by `hints`.
pub fn inherit_winners(sweep: &mut Sweep, earlier: &Path) {
    let (Some(auto), Ok(old)) = (&mut sweep.auto, Run::read(Folder::at(earlier))) else {
        return;
    };
    for workload in 0..old.sweep().workloads.len() {
        let order = ranking(&old.sweep().candidates, &old.states, workload);
        let carried = order.first().and_then(|winner| {
            inherit(auto, &sweep.candidates[0], &old.sweep().candidates[*winner])
        });
        let is_new = |carried: &Candidate| {
            sweep
                .candidates
                .iter()
                .all(|other| !other.changes_from(carried).is_empty())
        };
        let carried = carried
            .filter(|carried| is_new(carried) && carried.gpus() as usize <= auto.gpus.max(1));
        sweep.candidates.extend(carried);
    }
    auto.first = sweep.candidates.len();
}

/// Adds the reference's winners that a sweep no longer lists. Each has its own value of all that either run sweeps, and
/// tonight's of the rest, as it would if it were still listed.
pub fn add_unlisted_winners(sweep: &mut Sweep, old: &Run) {
    if sweep.auto.is_some() || matches!(sweep.target, Target::Url(_)) {
        return;
    }
    let swept = sweep
        .swept_keys()
        .into_iter()
        .chain(old.sweep().swept_keys());
    let keys: Vec<String> = swept.map(str::to_owned).collect();
    for workload in 0..old.sweep().workloads.len() {
        let order = ranking(&old.sweep().candidates, &old.states, workload);
        let winner = order.first().map(|index| &old.sweep().candidates[*index]);
        let Some(winner) =
            winner.filter(|winner| sweep.candidates.iter().all(|it| it.id != winner.id))
        else {
            continue;
        };
        let tonight = sweep
            .candidates
            .iter()
            .min_by_key(|it| it.baseline)
            .unwrap_or(winner);
        let mut carried = Candidate {
            id: winner.id.clone(),
            swept: winner.swept.clone(),
            baseline: false,
            only_compared: true,
            ..tonight.clone()
        };
        for key in &keys {
            match key.strip_prefix("env.") {
                _ if key == "model" => carried.model.clone_from(&winner.model),
                Some(name) => {
                    carried.env.shift_remove(name);
                    carried.env.extend(
                        winner
                            .env
                            .get(name)
                            .map(|value| (name.to_owned(), value.clone())),
                    );
                }
                None => {
                    carried.flags.shift_remove(key);
                    carried.flags.extend(
                        winner
                            .flags
                            .get(key)
                            .map(|value| (key.clone(), value.clone())),
                    );
                }
            }
        }
        carried.invalid = refusal(&carried);
        sweep.candidates.push(carried);
    }
    sweep.measure_departures();
}

/// Rates and fits of the candidates and workloads that the two runs have in common. With a `threshold`, the
/// earlier winners are gates.
pub fn hints(sweep: &Sweep, earlier: &Path, threshold: Option<f64>) -> Result<Vec<Hint>> {
    let old = Run::read(Folder::at(earlier))?;
    let gpu = |sweep: &Sweep| sweep.sizes.as_ref().map(|sizes| sizes.device.name.clone());
    let is_alike = check_comparable(old.sweep(), sweep).is_ok()
        && old.sweep().target.is_same_server(&sweep.target)
        && gpu(old.sweep()) == gpu(sweep);
    let mut hints = Vec::new();
    for workload in 0..sweep.workloads.len() {
        let Some(old_workload) = counterpart(sweep, old.sweep(), workload) else {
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
                    still_holds: is_alike
                        && sweep.candidates[candidate].changes_from(was).is_empty(),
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
