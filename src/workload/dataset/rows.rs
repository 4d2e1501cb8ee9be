//! The rows of a dataset, and what was lost in reading them.

use super::row::Row;
use crate::domain::{mix, text};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct Dataset {
    #[serde(skip)]
    pub(super) format: &'static str,
    /// A conversation's turns stand together.
    pub rows: Vec<Row>,
    /// Rows left out, by reason.
    pub(super) empty: usize,
    pub(super) too_long: usize,
    /// Whatever else is not sent as it was logged, and how often.
    pub(super) remarks: IndexMap<String, usize>,
    /// How many rows the kept ones were drawn from, where there were too many to keep.
    pub drawn_from: Option<usize>,
    /// Why the file's times could not be read.
    pub time_fault: Option<String>,

    pub(super) has_conversations: bool,
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.summary())
    }
}

impl Dataset {
    pub(super) fn remark(&mut self, what: &str, count: usize) {
        if count > 0 {
            *self.remarks.entry(what.to_owned()).or_default() += count;
        }
    }

    /// The first row of each conversation, or else every row.
    pub(in crate::workload) fn openers(&self) -> Vec<u32> {
        let opens =
            |index: &usize| *index == 0 || !self.rows[*index].follows(&self.rows[index - 1]);
        (0..self.rows.len())
            .filter(opens)
            .map(|index| index as u32)
            .collect()
    }

    pub fn has_conversations(&self) -> bool {
        self.has_conversations
    }

    /// Once it has been fitted, either all its rows have text or none has.
    pub fn has_text(&self) -> bool {
        self.rows.first().is_some_and(|row| row.text.is_some())
    }

    pub fn is_chat_log(&self) -> bool {
        self.rows
            .first()
            .is_some_and(|row| row.messages().is_some())
    }

    pub(in crate::workload) fn has_tools(&self) -> bool {
        self.rows
            .iter()
            .filter_map(Row::messages)
            .any(|messages| !messages.tools.is_empty())
    }

    /// Whether it tells its shared prefixes by blocks, without the words.
    pub fn has_bare_blocks(&self) -> bool {
        !self.has_text() && self.rows.iter().any(|row| !row.blocks.is_empty())
    }

    /// The longest prefix that its counts of cached tokens stand for.
    pub fn most_cached(&self) -> u32 {
        self.rows.iter().map(|row| row.cached).max().unwrap_or(0)
    }

    pub fn summary(&self) -> String {
        let mut summary = format!(
            "{}, {} kept",
            self.format,
            text::count(self.rows.len(), "row")
        );
        summary.extend(
            self.has_conversations
                .then(|| format!(" in {}", text::count(self.openers().len(), "conversation"))),
        );
        summary + &self.losses()
    }

    /// Whatever is not sent as it was logged, each behind a comma or a semicolon.
    pub(super) fn losses(&self) -> String {
        let mut summary = String::new();
        let left_out = [
            (self.empty, "empty"),
            (self.too_long, "too long for the context"),
        ];
        summary.extend(
            left_out
                .iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, reason)| format!(", {count} left out as {reason}")),
        );
        summary.extend(
            self.remarks
                .iter()
                .map(|(what, count)| format!("; {what}: {count}")),
        );
        summary.extend(
            self.drawn_from
                .map(|rows| format!("; a sample from all over its {rows} rows")),
        );
        summary.extend(
            self.time_fault
                .iter()
                .map(|fault| format!("; its times are ignored ({fault})")),
        );

        summary
    }

    pub fn lost_anything(&self) -> bool {
        self.empty + self.too_long + self.remarks.len() > 0 || self.time_fault.is_some()
    }

    /// Equal for equal traffic, however the file was saved.
    pub fn fingerprint(&self) -> u64 {
        self.rows.iter().fold(0, |hash, row| {
            let hash = mix(hash, u64::from(row.input) << 32 | u64::from(row.output));
            let hash = if row.cached > 0 {
                mix(hash, row.cached.into())
            } else {
                hash
            };
            row.pause_s
                .map_or(hash, |pause_s| mix(hash, (pause_s * 1e3) as u64))
        })
    }
}
