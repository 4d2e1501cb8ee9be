//! `run --extend`: a new run that starts with an earlier one's evidence.

use std::path::Path;

use anyhow::Result;

use crate::conclude::Rejudged;
use crate::config::comparable::traffic_differences;
use crate::config::{Inputs, Sweep};
use crate::domain::{Candidate, Cause, Entry, Event, Purpose};
use crate::policy::auto::inherit;
use crate::rate::Demand;
use crate::store::{Folder, Header, Run};

/// Beyond this many tolerances, a search would not let any candidate's interval stand.
const WIDEST: f64 = 3.0;

/// A failure for one of these says nothing of the candidate.
const CIRCUMSTANCES: [Cause; 4] = [
    Cause::GpusBusy,
    Cause::NotReady,
    Cause::Program,
    Cause::Model,
];

/// What keeps all of `old`'s evidence from holding. `gpu_model` is this machine's, where servers run on it.
fn differences(old: &Run, new: &Sweep, gpu_model: Option<String>) -> Vec<String> {
    let (was, mut found) = (old.sweep(), traffic_differences(old.sweep(), new));
    let names = |sweep: &Sweep| {
        sweep
            .workloads
            .iter()
            .map(|it| it.name.clone())
            .collect::<Vec<_>>()
    };
    let old_gpu = old
        .states
        .iter()
        .find_map(|state| state.info()?.gpu_model.clone());
    found.extend(
        (was.model != new.model)
            .then(|| format!("the model was {} and is now {}", was.model, new.model)),
    );
    found.extend(
        old_gpu
            .zip(gpu_model)
            .filter(|(was, now)| was != now)
            .map(|(was, now)| format!("the GPU was {was} and is now {now}")),
    );
    let now = new.inputs.clone().unwrap_or_default();
    match &was.inputs {
        Some(then) => found.extend(then.differences(&now)),
        None if now == Inputs::default() => {}
        None => found.push(
            "it does not record the variables and the model's files that its servers got"
                .to_owned(),
        ),
    }
    let sections = [
        (
            "the order of the workloads",
            found.is_empty() && new.workloads.len() > 1 && names(was) != names(new),
        ),
        (
            "the server's command, profile or URL",
            !was.target.is_same_server(&new.target),
        ),
        ("server.hardware", was.hardware != new.hardware),
        ("quality", was.quality != new.quality),
    ];
    found.extend(
        sections
            .into_iter()
            .filter(|(_, differs)| *differs)
            .map(|(what, _)| format!("{what} has changed")),
    );
    found
}

fn counterpart(old: &Run, candidate: &Candidate) -> Option<usize> {
    let is_same = |index: &usize| {
        old.states[*index].entries > 0
            && old.sweep().candidates[*index]
                .changes_from(candidate)
                .is_empty()
    };
    (0..old.states.len()).find(is_same)
}

/// Under `auto`, takes on the candidates that the earlier run chose, as far as this one could have.
fn adopt_chosen(sweep: &mut Sweep, old: &Run) {
    let Some(auto) = &sweep.auto else {
        return;
    };
    for chosen in old
        .sweep()
        .candidates
        .iter()
        .filter(|it| it.origin.is_some())
    {
        let is_possible = inherit(auto, &sweep.candidates[0], chosen)
            .is_some_and(|carried| carried.changes_from(chosen).is_empty());
        let is_new = sweep
            .candidates
            .iter()
            .all(|other| !other.changes_from(chosen).is_empty());
        if is_possible && is_new && chosen.gpus() as usize <= auto.gpus.max(1) {
            sweep.candidates.push(chosen.clone());
        }
    }
}

/// Has the run extend the one in `dir`, or warns of what is in the way.
pub fn extend(header: &mut Header, dir: &Path, gpu_model: Option<String>) -> Result<()> {
    let (old, sweep) = (Run::read(Folder::at(dir))?, &mut header.sweep);
    let mut obstacles = differences(&old, sweep, gpu_model);
    if obstacles.is_empty() {
        adopt_chosen(sweep, &old);
    }
    if obstacles.is_empty()
        && sweep
            .candidates
            .iter()
            .all(|it| counterpart(&old, it).is_none())
    {
        let (first, olds) = (&sweep.candidates[0], old.sweep().candidates.iter());
        let nearest = olds
            .map(|it| first.changes_from(it))
            .min_by_key(|changes| changes.len())
            .unwrap_or_default();
        let keys: Vec<String> = nearest.into_keys().collect();
        obstacles.push(format!(
            "it measured none of these candidates; {} differs in: {}",
            first.id,
            keys.join(", ")
        ));
    }
    if obstacles.is_empty() {
        // The folder may be `latest`, which this run is about to move.
        header.extends = Some(dir.canonicalize()?);
    } else {
        sweep.warnings.push(format!(
            "nothing carries over from {}, so all is measured: {}",
            dir.display(),
            obstacles.join("; ")
        ));
    }
    Ok(())
}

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
        valid.filter_map(|(place, it)| Some((place, counterpart(&old, it).filter(is_sound)?)));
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
