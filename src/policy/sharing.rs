//! Whether this sweep's servers can take the plugin, and how a launch's variants are dealt to slots.

use std::collections::BTreeMap;
use std::path::Path;

use crate::config::{Sweep, Target, container};
use crate::domain::Candidate;
use crate::rate::Strategy;

/// Why this candidate's server cannot load the plugin from the run folder `dir`, as far as is known before a start.
pub fn obstacle(sweep: &Sweep, candidate: &Candidate, dir: &Path) -> Option<String> {
    if let Some(flag) = candidate.features().scheduler_flag {
        return Some(format!("{flag} is set"));
    }
    let Target::Command { words, .. } = sweep.target_of(candidate) else {
        return None;
    };
    let words: Vec<String> = words
        .iter()
        .map(|word| sweep.secrets.expand(word))
        .collect();
    let cure = container::cure_for_hidden(
        &words,
        candidate.engine().contract().plugin_variable?,
        &std::path::absolute(dir).ok()?,
    )?;
    Some(format!("the container cannot load the plugin; {cure}"))
}

/// The most variants that one start takes, of `waiting` candidates. A grid measures them all, so it fills every slot.
pub fn most_variants(sweep: &Sweep, waiting: usize, slots: usize) -> usize {
    match sweep.search.strategy {
        Strategy::Grid => waiting.div_ceil(slots.max(1)),
        Strategy::Guided => usize::MAX,
    }
}

/// What is known of shared servers before a run.
pub struct Outlook {
    /// The starts that would cover every candidate, without the finalists'.
    pub launches: usize,
    pub warning: Option<String>,
}

impl Outlook {
    pub fn of(sweep: &Sweep, dir: &Path, slots: usize) -> Outlook {
        let valid: Vec<&Candidate> = sweep
            .candidates
            .iter()
            .filter(|candidate| candidate.invalid.is_none())
            .collect();
        let mut groups = BTreeMap::new();
        for candidate in &valid {
            let alone = (candidate.baseline || !sweep.reuse_server).then_some(&candidate.id);
            groups
                .entry((alone, candidate.launch_key()))
                .or_insert((*candidate, 0usize))
                .1 += 1;
        }
        let mut outlook = Outlook {
            launches: 0,
            warning: None,
        };
        for (first, count) in groups.into_values() {
            match obstacle(sweep, first, dir) {
                Some(reason) if count > 1 => {
                    outlook.launches += count;
                    outlook.warning = Some(format!(
                        "servers cannot be shared, so each candidate gets its own: {reason}"
                    ));
                }
                _ => outlook.launches += count.div_ceil(most_variants(sweep, valid.len(), slots)),
            }
        }
        outlook
    }
}
