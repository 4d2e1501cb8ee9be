//! The shape of the sweep: which candidates lie next to each other, and which lie on its edge.

use serde_json::Value;

use crate::domain::Candidate;
use crate::engine::Knob;

/// The swept keys that change the server, in the order of the sweep.
pub fn keys(candidates: &[Candidate]) -> Vec<&str> {
    let all = candidates
        .iter()
        .filter(|candidate| !candidate.baseline)
        .flat_map(|candidate| candidate.swept.keys());
    all.map(String::as_str)
        .filter(|key| *key != "label")
        .collect::<indexmap::IndexSet<_>>()
        .into_iter()
        .collect()
}

/// The valid candidates that differ from `centre` in `key` alone.
fn along<'a>(
    candidates: &'a [Candidate],
    keys: &[&str],
    centre: &Candidate,
    key: &str,
) -> Vec<(usize, &'a Value)> {
    let in_line = |other: &Candidate| {
        keys.iter()
            .all(|k| (other.swept_value(k) == centre.swept_value(k)) != (*k == key))
    };
    let found = candidates
        .iter()
        .enumerate()
        .filter(|(_, other)| other.invalid.is_none() && in_line(other));
    found
        .map(|(index, other)| (index, other.swept_value(key)))
        .collect()
}

/// Along each key: the next number down and up, and every value that is not a number.
pub fn neighbours(candidates: &[Candidate], centre: usize) -> Vec<usize> {
    let (keys, centre) = (keys(candidates), &candidates[centre]);
    let mut found = Vec::new();
    for key in &keys {
        let line = along(candidates, &keys, centre, key);
        let own = centre.swept_value(key).as_f64();
        let numbered = || {
            line.iter()
                .filter_map(|(index, value)| Some((*index, value.as_f64()? - own?)))
        };
        let nearest = |a: &(usize, f64), b: &(usize, f64)| a.1.abs().total_cmp(&b.1.abs());
        found.extend(
            numbered()
                .filter(|(_, step)| *step < 0.0)
                .min_by(nearest)
                .map(|(index, _)| index),
        );
        found.extend(
            numbered()
                .filter(|(_, step)| *step > 0.0)
                .min_by(nearest)
                .map(|(index, _)| index),
        );
        found.extend(
            line.iter()
                .filter(|(_, value)| own.is_none() || !value.is_number())
                .map(|(index, _)| *index),
        );
    }
    found
}

/// The candidate that differs from `centre` only in having the lowest value of `key`, if that is not `centre` itself.
pub fn lowest_along(candidates: &[Candidate], centre: usize, key: &str) -> Option<usize> {
    let own = candidates[centre].swept_value(key).as_u64()?;
    let line = along(candidates, &keys(candidates), &candidates[centre], key).into_iter();
    line.filter_map(|(index, value)| Some((value.as_u64().filter(|value| *value < own)?, index)))
        .min()
        .map(|(_, index)| index)
}

/// How unlike two candidates are. Any difference that the performance model cannot model outweighs all that it can.
pub fn distance(a: &Candidate, b: &Candidate) -> f64 {
    let apart = |flag| match (a.number(flag), b.number(flag)) {
        (Some(x), Some(y)) => (x as f64 / y as f64).ln().abs(),
        (x, y) => f64::from(x != y),
    };
    let unlike = a
        .swept
        .keys()
        .chain(b.swept.keys())
        .filter(|key| is_unknown(key) && a.swept_value(key) != b.swept_value(key));
    apart(Knob::MaxSeqs)
        + 1.5 * apart(Knob::MaxTokens)
        + 2.0 * f64::from(a.is_all_graphed(None) != b.is_all_graphed(None))
        + 10.0 * unlike.count() as f64
}

/// Whether the performance model knows nothing of a swept key.
pub fn is_unknown(key: &str) -> bool {
    !Knob::is_batch_limit(key) && key != "label"
}

/// A swept limit beyond whose last value the sweep might do better.
#[derive(Clone, Debug, PartialEq)]
pub struct Edge {
    pub key: String,
    pub value: u64,
    /// Values to add.
    pub beyond: [u64; 2],
    /// The candidate one step inwards.
    pub inner: usize,
}

pub fn edges(candidates: &[Candidate], winner: usize) -> Vec<Edge> {
    let (keys, centre) = (keys(candidates), &candidates[winner]);
    let edge = |key: &&str| {
        Knob::among(
            [
                Knob::MaxSeqs,
                Knob::MaxTokens,
                Knob::ActiveSeqs,
                Knob::ScheduledTokens,
            ],
            key,
        )?;
        let value = centre.swept_value(key).as_u64()?;
        let line: Vec<(usize, u64)> = along(candidates, &keys, centre, key)
            .into_iter()
            .filter_map(|(i, v)| Some((i, v.as_u64()?)))
            .collect();
        let &(inner, inner_value) = line.iter().min_by_key(|(_, other)| other.abs_diff(value))?;
        let outermost = line
            .iter()
            .all(|(_, other)| (*other < value) == (inner_value < value));
        let beyond = if inner_value < value {
            [value.saturating_mul(2), value.saturating_mul(4)]
        } else {
            [value / 2, value / 4]
        };
        (outermost && beyond[1] > 0).then(|| Edge {
            key: (*key).to_owned(),
            value,
            beyond,
            inner,
        })
    };
    keys.iter().filter_map(edge).collect()
}
