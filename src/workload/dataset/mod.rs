//! Traffic files: the requests that they hold, and what of them could not be used.

mod chat;
mod fields;
mod files;
mod fit;
mod json;
mod parquet_rows;
mod reader;
mod row;
mod table;
mod times;
mod traces;

use std::path::Path;

use anyhow::{Context, Result};
use indexmap::IndexMap;

pub use row::{Messages, Row, Text};

use super::spec::WorkloadSpec;
use crate::domain::{mix, text};
use reader::Reader;

/// No more than this many rows are kept, or this much text and prefix blocks.
const MOST_ROWS: usize = 500_000;
const MOST_BYTES: usize = 48 << 20;

#[derive(Default)]
pub struct Dataset {
    format: &'static str,
    /// A conversation's turns stand together.
    pub rows: Vec<Row>,
    /// Rows left out, by reason.
    empty: usize,
    too_long: usize,
    /// Whatever else is not sent as it was logged, and how often.
    remarks: IndexMap<String, usize>,
    /// Whether reading stopped before the end of the file.
    truncated: bool,
    /// How many rows the kept ones were drawn from, where there were too many to keep.
    drawn_from: Option<usize>,
    /// Whether the rows' own times are replayed, so that neighbours must stay together.
    replayed: bool,
    /// Why the file's times could not be read.
    pub time_fault: Option<String>,
    bytes: usize,
    has_conversations: bool,
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.summary())
    }
}

impl Dataset {
    /// `path` is a file, or a folder of them.
    pub fn read(path: &Path, spec: &WorkloadSpec) -> Result<Dataset> {
        let mut reader = Reader::new(spec);
        files::read(path, &mut reader)
            .and_then(|()| reader.finish())
            .with_context(|| format!("dataset {}", path.display()))
    }

    fn has_room(&self) -> bool {
        self.rows.len() < MOST_ROWS && self.bytes < MOST_BYTES
    }

    fn push(&mut self, row: Row) {
        let only_lengths = self.bytes == 0 && row.bytes() == 0 && row.conversation == 0;
        if self.has_room() {
            self.bytes += row.bytes();
            self.rows.push(row);
        } else if only_lengths && !self.replayed {
            // Traffic changes over a day, so the head of a long file does not stand for it. Reservoir sampling gives
            // every row the same chance, but would tear apart rows that share a prefix or a burst.
            let seen = self.drawn_from.unwrap_or(MOST_ROWS) + 1;
            self.drawn_from = Some(seen);
            if let Some(kept) = self
                .rows
                .get_mut((mix(3, seen as u64) % seen as u64) as usize)
            {
                *kept = row;
            }
        } else {
            self.truncated = true;
        }
    }

    fn remark(&mut self, what: &str, count: usize) {
        if count > 0 {
            *self.remarks.entry(what.to_owned()).or_default() += count;
        }
    }

    /// The times of a sample mean nothing, so they are not read.
    fn wants_times(&self) -> bool {
        self.drawn_from.is_none()
    }

    /// Puts each conversation's turns together. The gap to a turn with a time of its own becomes its pause.
    fn gather_turns(&mut self) {
        self.rows.sort_by_key(|row| row.conversation);
        for turns in self
            .rows
            .chunk_by_mut(|previous, row| row.follows(previous))
        {
            for turn in (1..turns.len()).rev() {
                let gap_s = turns[turn].at_s - turns[turn - 1].at_s;
                turns[turn].pause_s = turns[turn]
                    .pause_s
                    .or((gap_s > 0.0).then_some(gap_s as f32));
                turns[turn].at_s = turns[0].at_s;
                self.has_conversations = true;
            }
        }
    }

    /// The first row of each conversation, or else every row.
    pub(super) fn openers(&self) -> Vec<u32> {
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

    pub(super) fn has_tools(&self) -> bool {
        self.rows
            .iter()
            .filter_map(Row::messages)
            .any(|messages| !messages.tools.is_empty())
    }

    /// Whether it tells its shared prefixes by blocks, without the words.
    pub fn has_bare_blocks(&self) -> bool {
        !self.has_text() && self.rows.iter().any(|row| !row.blocks.is_empty())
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
                .map(|rows| format!("; a random sample of its {rows} rows")),
        );
        summary.extend(
            self.time_fault
                .iter()
                .map(|fault| format!("; its times are ignored ({fault})")),
        );
        summary.extend(
            self.truncated
                .then_some("; the rest of the file was not read"),
        );
        summary
    }

    pub fn lost_anything(&self) -> bool {
        self.empty + self.too_long + self.remarks.len() > 0
            || self.truncated
            || self.time_fault.is_some()
    }

    /// Equal for equal traffic, however the file was saved.
    pub fn fingerprint(&self) -> u64 {
        self.rows.iter().fold(0, |hash, row| {
            let hash = mix(hash, u64::from(row.input) << 32 | u64::from(row.output));
            row.pause_s
                .map_or(hash, |pause_s| mix(hash, (pause_s * 1e3) as u64))
        })
    }
}
