//! Which rows of a log are the turns of one conversation.

use super::Row;
use super::rows::Dataset;

/// Among unrelated requests, half are longer than the one before. Nearly all of a conversation's turns are.
const LEAST_GROWING: f64 = 2.0 / 3.0;

/// A session with this many rows is judged by itself, and shorter ones together.
const MANY_TURNS: usize = 30;

fn grows<'a>(sessions: impl Iterator<Item = &'a [Row]> + Clone) -> bool {
    let pairs = sessions.flat_map(|rows| rows.windows(2));
    let growing = pairs.clone().filter(|pair| pair[1].input > pair[0].input);
    growing.count() as f64 >= LEAST_GROWING * pairs.count() as f64
}

impl Dataset {
    /// Puts each conversation's turns together. The gap to a turn with a time of its own becomes its pause.
    pub(super) fn gather_turns(&mut self) {
        // Messages continue those before them in the file.
        let time = |row: &Row| row.messages().map_or(row.at_s, |_| 0.0);
        if self.rows.iter().any(|row| row.conversation != 0) {
            self.rows.sort_by(|a, b| {
                let by_time = time(a).total_cmp(&time(b));
                a.conversation.cmp(&b.conversation).then(by_time)
            });
        }
        for index in (1..self.rows.len()).rev() {
            if self.rows[index].follows(&self.rows[index - 1]) {
                let gap_s = self.rows[index].at_s - self.rows[index - 1].at_s;
                let pause_s = &mut self.rows[index].pause_s;
                *pause_s = pause_s.or((gap_s > 0.0).then_some(gap_s as f32));
            }
        }
    }

    /// Where only lengths tell, a prompt that is no longer than the last cannot hold it, and so begins a conversation.
    pub(super) fn part_unrelated_turns(&mut self) {
        let is_told = self.has_text() || self.has_bare_blocks();
        let sessions = || self.rows.chunk_by(|previous, row| row.follows(previous));
        let short_ones_grow = grows(sessions().filter(|rows| rows.len() < MANY_TURNS));
        let (mut continues, mut unrelated) = (Vec::new(), 0);
        for rows in sessions() {
            let is_conversation = if rows.len() < MANY_TURNS {
                short_ones_grow
            } else {
                grows([rows].into_iter())
            };
            unrelated += (rows.len() - 1) * usize::from(!is_told && !is_conversation);
            continues.push(false);
            continues.extend(
                rows.windows(2)
                    .map(|pair| is_told || (is_conversation && pair[1].input > pair[0].input)),
            );
        }
        self.remark(
            "rows whose session is not followed, as its prompts do not grow like a conversation's",
            unrelated,
        );
        self.has_conversations = continues.contains(&true);
        let (mut number, mut opened_s) = (0, 0.0);
        for (row, continues) in self.rows.iter_mut().zip(continues) {
            if !continues {
                (number, opened_s) = (number + 1, row.at_s);
            }
            (row.conversation, row.at_s) = (number * u64::from(self.has_conversations), opened_s);
        }
    }
}
