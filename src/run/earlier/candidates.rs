//! The candidates that a sweep takes on from an earlier run.

use crate::conclude::standings;
use crate::config::{Sweep, Target};
use crate::domain::Candidate;
use crate::policy::auto::inherit;
use crate::store::Run;

pub fn winner(old: &Run, workload: usize) -> Option<usize> {
    standings(old, workload).first().copied()
}

fn winners(old: &Run) -> impl Iterator<Item = &Candidate> {
    (0..old.sweep().workloads.len())
        .filter_map(|workload| Some(&old.sweep().candidates[winner(old, workload)?]))
}

/// Under `auto`, adds the candidate that has the changes of `earlier`, if this run could make them and `wanted` agrees.
fn adopt(sweep: &mut Sweep, earlier: &Candidate, wanted: impl Fn(Candidate) -> Option<Candidate>) {
    let own = sweep.of_server(&earlier.server);
    let carried = own.auto.as_ref().and_then(|auto| {
        inherit(
            auto,
            own.candidates
                .first()
                .filter(|it| it.server == earlier.server)?,
            earlier,
        )
        .filter(|it| it.gpus() as usize <= auto.gpus.max(1))
    });
    let carried = carried.filter(|it| !sweep.candidates.iter().any(|other| other.is_same(it)));
    sweep.candidates.extend(carried.and_then(wanted));
}

/// Has `auto` begin with an earlier run's winners too.
pub fn add_winners(sweep: &mut Sweep, old: &Run) {
    winners(old).for_each(|winner| adopt(sweep, winner, Some));
    if let Some(auto) = &mut sweep.auto {
        auto.first = sweep.candidates.len();
    }
}

/// Takes on the candidates that `auto` chose in the earlier run, with their history.
pub fn add_chosen(sweep: &mut Sweep, old: &Run) {
    for chosen in old
        .sweep()
        .candidates
        .iter()
        .filter(|it| it.origin.is_some())
    {
        adopt(sweep, chosen, |it| {
            it.is_same(chosen).then(|| chosen.clone())
        });
    }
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
    for winner in winners(old) {
        if sweep.candidates.iter().any(|it| it.id == winner.id) {
            continue;
        }
        let alike = sweep
            .candidates
            .iter()
            .filter(|it| it.server == winner.server);
        let Some(tonight) = alike.min_by_key(|it| it.baseline) else {
            continue;
        };
        let mut carried = Candidate {
            id: winner.id.clone(),
            swept: winner.swept.clone(),
            baseline: false,
            only_compared: true,
            ..tonight.clone()
        };
        keys.iter()
            .for_each(|key| carried.set(key, winner.setting(key)));
        carried.invalid = carried.refusal();
        sweep.candidates.push(carried);
    }
    sweep.note_diffs();
}
