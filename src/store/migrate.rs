//! All that is known of the run folders of earlier format versions.
//!
//! Journals are only ever appended to, so one may hold lines of several versions. Each line is brought up to date as it
//! is read. A field that was added with a zero default needs nothing here.

use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::folder::Folder;
use crate::config::Sweep;
use crate::domain::CandidateState;

/// Raised whenever an older release could misread a folder.
pub const FORMAT_VERSION: u64 = 4;

/// The first line of a run's journal, as it was written.
pub struct Written {
    line: String,
    version: u64,
}

impl Written {
    /// Looks at the version alone, because a newer format may not parse at all.
    pub fn read(folder: &Folder) -> Result<Written> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u64,
        }
        let (dir, name) = (folder.path.display(), Folder::RUN_JOURNAL);
        let file = File::open(folder.path.join(name))
            .with_context(|| format!("{dir} is not a run folder: cannot read its {name}"))?;
        let line = BufReader::new(file).lines().next().transpose()?;
        let line = line.unwrap_or_default();
        let found = serde_json::from_str::<Versioned>(&line).with_context(|| {
            format!("{dir} holds no run: the first line of its {name} is missing or damaged")
        })?;
        let version = found.format_version;
        ensure!(
            version <= FORMAT_VERSION,
            "{dir} has format_version {version}, and this servetune reads up to \
             {FORMAT_VERSION}; upgrade servetune"
        );
        Ok(Written { line, version })
    }

    /// Call before appending, so that an older release refuses the folder and does not misread it. The digit is changed
    /// in place, because the run's lock is on this very file.
    pub fn raise_version(&self, folder: &Folder) -> Result<()> {
        const KEY: &str = "\"format_version\":";
        const { assert!(FORMAT_VERSION < 10) };
        let Some(key) = self
            .line
            .find(KEY)
            .filter(|_| self.version < FORMAT_VERSION)
        else {
            return Ok(());
        };
        let value = self.line[key + KEY.len()..].trim_start();
        let (path, at) = (
            folder.path.join(Folder::RUN_JOURNAL),
            self.line.len() - value.len(),
        );
        let write = || {
            let file = OpenOptions::new().write(true).open(&path)?;
            file.write_all_at(FORMAT_VERSION.to_string().as_bytes(), at as u64)?;
            file.sync_data()
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    /// What no single line can tell. Runs from before today's rule for ties keep the winner that they confirmed.
    pub fn complete(&self, sweep: &mut Sweep, states: &mut [CandidateState]) {
        states
            .iter_mut()
            .for_each(|state| forget_partial_fits(sweep, state));
        if self.line.contains("\"departure\":") {
            return;
        }
        sweep.note_diffs();
        let workloads = states.iter_mut().flat_map(|state| &mut state.workloads);
        workloads.for_each(|(_, workload)| workload.had_won = true);
    }
}

/// The earliest fits have neither drift nor answers, so they are wrong under speculation and early stops.
fn forget_partial_fits(sweep: &Sweep, state: &mut CandidateState) {
    let speculates = state
        .trials
        .iter()
        .any(|trial| trial.counts.acceptance_length.is_some());
    if speculates || sweep.workloads.iter().any(|it| !it.spec.ignore_eos) {
        for finding in state.workloads.values_mut().flat_map(|it| &mut it.finding) {
            finding.fit.take_if(|fit| fit.background.drift.is_empty());
        }
    }
}

fn fill(object: &mut Value, key: &str, value: Value) {
    if let Some(fields) = object.as_object_mut() {
        fields.entry(key).or_insert(value);
    }
}

fn each<'a>(value: &'a mut Value, pointer: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    let list = value.pointer_mut(pointer).and_then(Value::as_array_mut);
    list.into_iter().flatten()
}

/// Up to version 3, made-up prompts were token ids.
fn upgrade_traffic(holder: &mut Value) {
    // Nor does an older run say what its dataset had, so it may have had conversations.
    let has_log = holder["fingerprint"].is_string();
    fill(
        holder,
        "logged",
        json!({"has_conversations": has_log, "has_prefixes": false, "bursts": []}),
    );
    if let Some(spec) = holder.get_mut("spec") {
        fill(spec, "prompts", json!(crate::workload::Prompts::TokenIds));
        each(spec, "/mix").for_each(upgrade_traffic);
    }
}

/// In version 1, all tokens of a step cost the same.
fn upgrade_fit(holder: &mut Value) {
    if let Some(cost) = holder.pointer_mut("/fit/cost") {
        fill(cost, "early_shares", json!([1.0, 1.0]));
    }
}

/// Up to version 3, only a note named the limit that gave way.
fn upgrade_binding(finding: &mut Value) {
    let named = |note: &Value| {
        let note = note.as_str()?;
        let missed = || Some(note.split_once("misses ")?.1.split_once(" <= ")?.0);
        Some(json!(note.strip_suffix(" binds").or_else(missed)?))
    };
    let binding = each(finding, "/notes").find_map(|note| named(note));
    fill(finding, "binding", binding.unwrap_or_default());
}

pub fn upgrade_line(line: &mut Value) {
    each(line, "/sweep/workloads").for_each(upgrade_traffic);
    for candidate in each(line, "/sweep/candidates") {
        fill(
            candidate,
            "departure",
            json!({"lossy": false, "changes": 0}),
        );
    }
    each(line, "/hints").for_each(upgrade_fit);
    if let Some(finding) = line.get_mut("finding") {
        upgrade_fit(finding);
        upgrade_binding(finding);
    }
    if let Some(Value::Object(judgement)) = line.pointer_mut("/trial/judgement")
        && let Some(share) = judgement.shift_remove("strain")
    {
        judgement.insert("budget_share".to_owned(), share);
    }
}
