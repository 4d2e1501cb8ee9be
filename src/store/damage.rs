//! Notices files that have gone missing from a run folder, or been cut short. A ranking without them would look whole.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;

use super::{Run, write_atomically};
use crate::domain::Ending;
use crate::rate::Strategy;

impl Run {
    /// For each candidate, the lines that its journal had when its last job ended.
    fn tally_file(&self) -> PathBuf {
        self.folder.path.join("journals.json")
    }

    fn tally(&self) -> Option<BTreeMap<String, usize>> {
        serde_json::from_slice(&std::fs::read(self.tally_file()).ok()?).ok()
    }

    /// Notes how long a candidate's journal now is.
    pub fn settle(&self, index: usize) -> Result<()> {
        let mut tally = self.tally().unwrap_or_default();
        tally.insert(
            self.sweep().candidates[index].id.clone(),
            self.states[index].entries,
        );
        write_atomically(&self.tally_file(), self.folder.durable, |file| {
            Ok(serde_json::to_writer(file, &tally)?)
        })
    }

    /// For a folder without a tally: what a finished run cannot look like.
    fn looks_cut(&self, index: usize) -> bool {
        let (state, candidate) = (&self.states[index], &self.sweep().candidates[index]);
        let was_due = self.sweep().search.strategy == Strategy::Grid
            || self.folder.candidate_dir(&candidate.id).exists();
        self.ending == Some(Ending::Complete)
            && self.header.derived_from.is_none()
            && candidate.invalid.is_none()
            && (state.is_holding() || (state.entries == 0 && was_due))
    }

    /// The damaged candidates, each with a sentence that names the damage. Reads every trial's records.
    pub fn damage(&self) -> Vec<(usize, String)> {
        let tally = self.tally();
        let of = |index: usize| {
            let (id, state) = (&self.sweep().candidates[index].id, &self.states[index]);
            let is_cut = match &tally {
                Some(tally) => tally
                    .get(id)
                    .is_some_and(|entries| state.entries < *entries),
                None => self.looks_cut(index),
            };
            let mut trials = state.trials[state.superseded..].iter();
            let what = match trials.find(|trial| !self.folder.has_records(id, trial)) {
                _ if is_cut && state.entries == 0 => "its journal is missing or empty".to_owned(),
                _ if is_cut => "its journal is cut short".to_owned(),
                Some(trial) => format!(
                    "the records of trial {} are missing or cut short",
                    trial.number
                ),
                None => return None,
            };
            Some((index, format!("candidates/{id} is damaged: {what}")))
        };
        (0..self.states.len()).filter_map(of).collect()
    }

    /// Adds the damage to the run's warnings, for a command that only reads.
    pub fn warn_of_damage(&mut self) {
        for (_, damage) in self.damage() {
            self.warnings.push(format!(
                "{damage}, so the ranking may be wrong; `servetune resume` measures it again"
            ));
        }
    }
}
