//! The rows that are kept of a log. Traffic changes over a day, so the head of a long one does not stand for it.

use super::row::Row;

/// Of text and prefix blocks.
const MOST_BYTES: usize = 50_000_000;
/// What a row of lengths alone counts for, so that half a million are kept.
const LEAST_ROW_BYTES: usize = 100;
/// Neighbours that belong together are kept in stretches of this size.
const STRETCH_BYTES: usize = MOST_BYTES / 32;

/// What is kept or left out as a whole.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Row,
    /// For bursts, and for prefixes that nearby rows share.
    Stretch,
    Conversation(u64),
    /// Its id may be a tenant's or a placeholder, so it is kept in parts.
    Session(u64),
}

/// More turns than a conversation has.
pub const SESSION_PART: u64 = 500;
const SESSION_COUNTERS: usize = 1 << 16;

pub struct Entry {
    pub row: Row,
    /// Its time, if dates have the month first. `row` has it with the day first.
    pub month_first_s: Option<f64>,
    pub stretch: Option<u64>,
    rank: u64,
}

pub struct Sample {
    pub entries: Vec<Entry>,
    /// All rows, whether kept or not.
    pub offered: usize,
    offered_bytes: usize,
    bytes: usize,
    /// Units of a higher rank are left out.
    last_rank: u64,
    /// The rows of each session. Sessions that share a counter are parted no more often than one alone.
    session_rows: Vec<u64>,
}

fn bytes(row: &Row) -> usize {
    row.bytes().max(LEAST_ROW_BYTES)
}

impl Sample {
    pub fn new() -> Sample {
        Sample {
            entries: Vec::new(),
            offered: 0,
            offered_bytes: 0,
            bytes: 0,
            last_rank: u64::MAX,
            session_rows: vec![0; SESSION_COUNTERS],
        }
    }

    /// `times` is asked only for a row that is kept, since reading dates is slow.
    pub fn offer(&mut self, mut row: Row, unit: Unit, times: impl FnOnce() -> (f64, Option<f64>)) {
        let number = match unit {
            Unit::Row => self.offered as u64,
            Unit::Stretch => (self.offered_bytes / STRETCH_BYTES) as u64,
            Unit::Conversation(number) => number,
            Unit::Session(id) => {
                let rows = &mut self.session_rows[id as usize % SESSION_COUNTERS];
                *rows += 1;
                id.wrapping_add(*rows / SESSION_PART)
            }
        };
        // By the golden ratio, so that those below any rank are spread evenly over the file.
        let rank = number.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        self.offered += 1;
        self.offered_bytes += bytes(&row);
        if rank > self.last_rank || self.bytes > MOST_BYTES {
            return;
        }
        let month_first_s;
        (row.at_s, month_first_s) = times();
        self.bytes += bytes(&row);
        self.entries.push(Entry {
            row,
            month_first_s,
            stretch: (unit == Unit::Stretch).then_some(number),
            rank,
        });
        self.make_room();
    }

    /// The unit of the lowest rank stays, even if it fills the sample alone.
    fn make_room(&mut self) {
        while self.bytes > MOST_BYTES {
            let ranks = self.entries.iter().map(|entry| entry.rank);
            let lowest = ranks.min().unwrap_or(0);
            if self.last_rank == lowest {
                return;
            }
            self.last_rank = (self.last_rank / 10 * 9).max(lowest);
            self.entries.retain(|entry| entry.rank <= self.last_rank);
            self.bytes = self.entries.iter().map(|entry| bytes(&entry.row)).sum();
        }
    }

    /// With each stretch moved up to the one before it in time, so that a replay has no false lulls.
    pub fn into_rows(self) -> Vec<Row> {
        let (mut skipped_s, mut previous) = (0.0, None::<(u64, f64)>);
        let row = |Entry {
                       mut row, stretch, ..
                   }: Entry| {
            if let Some((stretch, (earlier, earlier_s))) = stretch.zip(previous)
                && stretch > earlier + 1
            {
                skipped_s += row.at_s - earlier_s;
            }
            previous = stretch.map(|stretch| (stretch, row.at_s));
            row.at_s -= skipped_s;
            row
        };
        self.entries.into_iter().map(row).collect()
    }
}
