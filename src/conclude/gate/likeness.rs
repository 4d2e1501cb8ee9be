//! How the set-ups of two runs differ.

use indexmap::{IndexMap, IndexSet};

use crate::conclude::row::Row;
use crate::conclude::summary::Summary;
use crate::domain::text;

/// What is known of a set-up, by name.
pub type SetUp = IndexMap<String, String>;

/// Of the whole run.
pub fn set_up(summary: &Summary) -> SetUp {
    let known = summary.set_up().into_iter();
    known
        .filter_map(|(name, value)| Some((name.to_owned(), value?)))
        .collect()
}

/// A candidate's flags and variables.
pub fn settings(row: &Row) -> SetUp {
    let candidate = row.resolved();
    let flags = candidate
        .flags
        .iter()
        .map(|(name, value)| (format!("--{name}"), text::word(value)));
    flags.chain(candidate.env.clone()).collect()
}

/// What both servers said of themselves. A shared server has another KV cache, and any start a slightly different one.
pub fn reported(old: &Row, new: &Row) -> [SetUp; 2] {
    let facts = |row: &Row| {
        let info = row.state.info().cloned().unwrap_or_default();
        let wide = |number: Option<u32>| number.map(u64::from);
        [
            ("sequences", wide(info.max_seqs)),
            ("tokens a step", wide(info.max_tokens)),
            ("context length", wide(info.max_model_len)),
            ("GPUs", wide(info.replica_gpus)),
            (
                "KV cache tokens",
                info.kv_tokens.filter(|_| row.found_on.is_none()),
            ),
        ]
    };
    let mut sides = [SetUp::new(), SetUp::new()];
    for ((name, was), (_, now)) in facts(old).into_iter().zip(facts(new)) {
        if let Some((was, now)) = was.zip(now) {
            let now = if name.starts_with("KV") && 100 * was.abs_diff(now) <= was {
                was
            } else {
                now
            };
            for (side, value) in sides.iter_mut().zip([was, now]) {
                side.insert(format!("reported {name}"), value.to_string());
            }
        }
    }
    sides
}

pub fn differences(old: &SetUp, new: &SetUp) -> Vec<String> {
    let names: IndexSet<&String> = old.keys().chain(new.keys()).collect();
    let shown = |value: Option<&String>| {
        value.map_or("unset".to_owned(), |value| text::excerpt(value, 120))
    };
    let changed = names
        .into_iter()
        .filter(|name| old.get(*name) != new.get(*name));
    changed
        .map(|name| {
            format!(
                "{name}: {} -> {}",
                shown(old.get(name)),
                shown(new.get(name))
            )
        })
        .collect()
}
