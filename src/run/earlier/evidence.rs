//! `run --extend`: a new run that starts with an earlier one's evidence.

use anyhow::Result;

use super::likeness::measured_as;
use crate::conclude::Rejudged;
use crate::config::Sweep;
use crate::domain::{Cause, Entry, Event, Purpose};
use crate::rate::Demand;
use crate::store::{Folder, Run};

/// Beyond this many tolerances, a search would not let any candidate's interval stand.
const WIDEST: f64 = 3.0;

/// A failure for one of these says nothing of the candidate.
const CIRCUMSTANCES: [Cause; 4] = [
    Cause::GpusBusy,
    Cause::NotReady,
    Cause::Program,
    Cause::Model,
];

/// The journals under the new budgets. A workload is left open where its trials cannot say whether it would win.
fn rejudged(
    old: &Run,
    indices: &[usize],
    sweep: &Sweep,
    demands: &[Demand],
) -> Result<Vec<Vec<Entry<Event>>>> {
    // An old confirmation that still passes would recommend a rate far below a looser budget's.
    let judge =
        |index: &usize| Rejudged::of(old, *index, (demands, &sweep.search), Purpose::Calibrate);
    let judged: Vec<Rejudged> = indices.iter().map(judge).collect::<Result<_>>()?;
    let gpus = |index: usize| f64::from(old.sweep().candidates[index].gpus());
    let mut best = vec![0.0f64; demands.len()];
    for (index, it) in indices.iter().zip(&judged) {
        for own in &it.workloads {
            best[own.workload] = best[own.workload]
                .max(own.estimate.as_ref().map_or(0.0, |it| it.rate) / gpus(*index));
        }
    }
    let journal = |(index, mut it): (&usize, Rejudged)| {
        for own in it.workloads {
            let is_doubtful = own.estimate.is_some_and(|estimate| {
                estimate.high.is_some_and(|high| {
                    high / gpus(*index) > best[own.workload]
                        && high > (1.0 + WIDEST * sweep.search.tolerance) * estimate.rate
                })
            });
            if !own.lacks_trials && !is_doubtful {
                it.entries.extend(own.events.into_iter().map(|event| Entry {
                    at: old.updated_at,
                    event,
                }));
            }
        }
        it.entries
    };
    Ok(indices.iter().zip(judged).map(journal).collect())
}

/// Copies the evidence in. After a kill it copies the rest, unless measuring has begun.
pub fn carry_over(run: &mut Run, demands: &[Demand]) -> Result<()> {
    let Some(dir) = run
        .header
        .extends
        .clone()
        .filter(|dir| run.starts() == 0 && dir.exists())
    else {
        return Ok(());
    };
    let (old, sweep) = (Run::read(Folder::at(&dir))?, run.sweep().clone());
    let damage = old.damage();
    let is_sound = |index: &usize| {
        damage.iter().all(|(damaged, _)| damaged != index)
            && old.states[*index]
                .failure
                .as_ref()
                .is_none_or(|fault| !CIRCUMSTANCES.contains(&fault.cause))
    };
    let valid = sweep
        .candidates
        .iter()
        .enumerate()
        .filter(|(_, it)| it.invalid.is_none());
    let pairs =
        valid.filter_map(|(place, it)| Some((place, measured_as(&old, it).filter(is_sound)?)));
    let (places, indices): (Vec<usize>, Vec<usize>) = pairs.unzip();

    let asks_the_same = old.header.derived_from.is_none()
        && old.sweep().search.loads == sweep.search.loads
        && old.sweep().search.tolerance <= sweep.search.tolerance
        && (old.sweep().confirm_full_node || !sweep.confirm_full_node)
        && old
            .sweep()
            .workloads
            .iter()
            .zip(demands)
            .all(|(was, now)| was.slo == now.slo);
    let journals = if asks_the_same {
        let read = |index: &usize| old.folder.tail(&old.sweep().candidates[*index].id).read();
        indices.iter().map(read).collect::<Result<_>>()?
    } else {
        rejudged(&old, &indices, &sweep, demands)?
    };
    for ((place, index), mut entries) in places.into_iter().zip(indices).zip(journals) {
        let (id, from) = (&sweep.candidates[place].id, dir.display().to_string());
        if run.states[place].entries == 0 {
            // The coordinator sets it aside again if the reason still holds.
            entries.extend(
                [Event::Reinstated, Event::Carried { from }].map(|event| Entry {
                    at: old.updated_at,
                    event,
                }),
            );
            run.folder.take_over(
                id,
                (&old.folder, &old.sweep().candidates[index].id),
                &entries,
            )?;
            run.states[place] = run.folder.state(id)?;
            run.settle(place)?;
        }
    }
    Ok(())
}

/// Why there is nothing to carry over, if the earlier run measured none of the candidates.
pub fn lack_of_overlap(old: &Run, sweep: &Sweep) -> Option<String> {
    if sweep
        .candidates
        .iter()
        .any(|it| measured_as(old, it).is_some())
    {
        return None;
    }
    let (first, olds) = (&sweep.candidates[0], old.sweep().candidates.iter());
    let nearest = olds
        .map(|it| first.changes_from(it))
        .min_by_key(|changes| changes.len());
    let keys: Vec<String> = nearest.unwrap_or_default().into_keys().collect();
    Some(format!(
        "it measured none of these candidates; {} differs in: {}",
        first.id,
        keys.join(", ")
    ))
}
