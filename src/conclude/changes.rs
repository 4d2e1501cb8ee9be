//! The way from the baseline to a winner: each change, what it gave, and what called for it.

use serde::Serialize;

use crate::domain::Candidate;
use crate::domain::ancestors;
use crate::domain::text;
use crate::engine::Knob;
use crate::store::Run;

#[derive(Serialize)]
pub struct Step {
    pub change: String,
    pub candidate: String,
    /// Absent for a candidate that carries nothing within the budget.
    pub rate_per_gpu: Option<f64>,
    /// Over the step before.
    pub gain_pct: Option<f64>,
    pub why: String,
}

fn describe(from: &Candidate, to: &Candidate, keeps: impl Fn(&str) -> bool) -> String {
    let word = |candidate: &Candidate, key: &str| match candidate.setting(key) {
        serde_json::Value::Null if Knob::among(Knob::PARALLELISM, key).is_some() => "1".to_owned(),
        value => text::word(&value),
    };
    let changed = to.changes_from(from).into_keys().filter(|key| keeps(key));
    let parts = changed.map(|key| format!("{key} from {} to {}", word(from, &key), word(to, &key)));
    parts.collect::<Vec<_>>().join(", ")
}

/// The first step is the baseline itself. There are none without one.
pub fn steps(run: &Run, winner: usize, workload: usize) -> Vec<Step> {
    let candidates = &run.sweep().candidates;
    let Some(baseline) = candidates.iter().position(|candidate| candidate.baseline) else {
        return Vec::new();
    };
    let rate = |index: usize| {
        let estimate = run.states[index].finding(workload)?.estimate.as_ref()?;
        Some(estimate.rate / f64::from(candidates[index].gpus()))
    };
    let mut path: Vec<usize> = [winner]
        .into_iter()
        .chain(ancestors(candidates, winner))
        .filter(|index| *index != baseline)
        .collect();
    path.reverse();
    // A change that was taken back is no part of the way.
    let lasting = candidates[winner].changes_from(&candidates[baseline]);
    let lasts = |key: &str| lasting.contains_key(key);
    let (mut kept, mut reasons): (Vec<(usize, Vec<&str>)>, Vec<&str>) =
        (vec![(baseline, Vec::new())], Vec::new());
    let mut previous = baseline;
    for index in path {
        let is_change =
            |from: usize| !describe(&candidates[from], &candidates[index], lasts).is_empty();
        let why = candidates[index]
            .origin
            .as_ref()
            .map_or("", |origin| &origin.why);
        if is_change(std::mem::replace(&mut previous, index))
            && !why.is_empty()
            && !reasons.contains(&why)
        {
            reasons.push(why);
        }
        let last = kept.len() - 1;
        if is_change(kept[last].0) && run.states[index].finding(workload).is_some() {
            kept.push((index, std::mem::take(&mut reasons)));
        } else if index == winner && last > 0 {
            kept[last].0 = winner;
        }
    }
    let step = |place: usize| {
        let (index, before) = (kept[place].0, kept[place.saturating_sub(1)].0);
        Step {
            change: if place == 0 {
                "baseline".to_owned()
            } else {
                describe(&candidates[before], &candidates[index], lasts)
            },
            candidate: candidates[index].id.clone(),
            rate_per_gpu: rate(index),
            gain_pct: rate(index)
                .zip(rate(before))
                .map(|(now, before)| 100.0 * (now / before - 1.0)),
            why: kept[place].1.join("; "),
        }
    };
    (0..kept.len()).map(step).collect()
}
