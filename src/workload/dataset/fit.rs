//! Settles the lengths and pauses of a dataset's rows, and leaves out those that cannot be sent.

use anyhow::{Result, ensure};

use super::Row;
use super::rows::Dataset;
use super::sample::SESSION_PART;
use crate::domain::{mix, text, uniform};
use crate::engine::Knob::MaxLen;
use crate::workload::WorkloadSpec;

/// The tag before a reused text, and what a chat template adds at most for the request and for each message.
const TAG_TOKENS: u32 = 7;
const TEMPLATE_TOKENS: (u32, u32) = (40, 6);
/// Chosen: a template and another tokenizer explain this share of a logged count. Text that is further off was redacted.
const MOST_DISAGREEMENT: f64 = 0.1;

pub const REDACTED: &str =
    "rows whose text is replaced by made-up text, as the log's own counts differ from it";

impl Dataset {
    /// Keeps about `wanted` rows of a dataset of text, chosen evenly, so that no more than that need be tokenised.
    pub fn thin_text(&mut self, wanted: usize) {
        let (count, mut index) = (self.rows.len() as u64, 0);
        if self.has_text() && self.rows.len() > wanted {
            let (mut conversation, mut turn) = (0, 0);
            self.drawn_from = self.drawn_from.or(Some(self.rows.len()));
            self.rows.retain(|row| {
                // Whole prompts can be sent without those before them, and their session may be all of the log.
                turn = if row.conversation == conversation && row.messages().is_none() {
                    turn + 1
                } else {
                    0
                };
                conversation = row.conversation;
                let caller = if row.conversation == 0 {
                    index
                } else {
                    row.conversation.wrapping_add(turn / SESSION_PART)
                };
                index += 1;
                mix(1, caller) % count < wanted as u64
            });
        }
    }

    /// The texts whose token counts `fit` needs, in order.
    pub fn texts(&self) -> Vec<&str> {
        let written = self.rows.iter().filter_map(|row| row.text.as_deref());
        written
            .flat_map(|text| std::iter::once(text.prompt.as_str()).chain(text.reply.as_deref()))
            .collect()
    }

    pub fn fit(&mut self, counts: &[u32], spec: &WorkloadSpec, context: Option<u32>) -> Result<()> {
        let mut counts = counts.iter().copied();
        let added: Vec<Option<u32>> = self
            .rows
            .iter_mut()
            .map(|row| row.count_text(&mut counts))
            .collect();
        let counted = self.whole_prompts(&added);
        let logged = || {
            self.rows
                .iter()
                .zip(&counted)
                .filter(|(row, _)| row.input > 0)
        };
        let apart: f64 = logged()
            .map(|(row, counted)| f64::from(row.input.abs_diff(*counted)))
            .sum();
        let is_real = added.iter().all(Option::is_some)
            && apart
                <= MOST_DISAGREEMENT * logged().map(|(row, _)| f64::from(row.input)).sum::<f64>();

        self.settle_outputs(spec)?;
        for (counted, row) in self.whole_prompts(&added).into_iter().zip(&mut self.rows) {
            row.input = if row.input > 0 { row.input } else { counted };
            if !is_real && row.text.take().is_some() {
                row.blocks = Box::default();
            }
        }
        let replaced = added.iter().flatten().count() * usize::from(!is_real);
        self.remark(REDACTED, replaced);

        self.leave_out_misfits(spec, context);
        ensure!(
            !self.rows.is_empty(),
            "no row of the dataset fits the context of {} tokens; raise {MaxLen}",
            context.unwrap_or(0)
        );
        self.part_unrelated_turns();
        self.settle_cached(spec);
        self.settle_pauses(spec);
        self.rows.sort_by(|a, b| a.at_s.total_cmp(&b.at_s));
        Ok(())
    }

    /// From the tokens that each row's text adds to its conversation.
    fn whole_prompts(&self, added: &[Option<u32>]) -> Vec<u32> {
        let mut wholes: Vec<u32> = Vec::with_capacity(added.len());
        for (index, added) in added.iter().enumerate() {
            let follows = index > 0 && self.rows[index].follows(&self.rows[index - 1]);
            let history = if follows && self.rows[index].messages().is_some() {
                wholes[index - 1].saturating_add(self.rows[index - 1].output)
            } else {
                0
            };
            wholes.push(added.map_or(0, |added| history.saturating_add(added)));
        }
        wholes
    }

    fn settle_outputs(&mut self, spec: &WorkloadSpec) -> Result<()> {
        for (index, row) in self.rows.iter_mut().enumerate() {
            row.output = match spec
                .output
                .as_ref()
                .and_then(|length| length.range(|| uniform(4, index)))
            {
                Some((shortest, longest)) => {
                    shortest + (mix(2, index as u64) % u64::from(longest - shortest + 1)) as u32
                }
                None => row.output * u32::from(spec.generates()),
            };
        }
        ensure!(
            !spec.generates() || self.rows.iter().any(|row| row.output > 0),
            "the dataset gives no output lengths; set output-len"
        );
        Ok(())
    }

    fn leave_out_misfits(&mut self, spec: &WorkloadSpec, context: Option<u32>) {
        let margin = |row: &Row| {
            row.text.as_ref().map_or(0, |text| {
                TAG_TOKENS + TEMPLATE_TOKENS.0 + TEMPLATE_TOKENS.1 * text.messages as u32
            })
        };
        let mut broken = None;
        self.rows.retain(|row| {
            let needed = row.input.saturating_add(row.output + margin(row));
            let empty = row.input == 0 || (row.output == 0 && spec.generates());
            let too_long = !empty && context.is_some_and(|context| needed > context);
            // A turn of messages cannot be sent without those before it.
            let is_cut_off = row.conversation != 0 && broken == Some(row.conversation);
            self.too_long += usize::from(too_long);
            self.empty += usize::from(empty || (is_cut_off && !too_long));
            if row.messages().is_some() && (empty || too_long) {
                broken = Some(row.conversation);
            }
            !(empty || too_long || is_cut_off)
        });
    }

    /// A count of cached tokens is followed where nothing else says what a prompt shares.
    fn settle_cached(&mut self, spec: &WorkloadSpec) {
        let is_told = self.has_text() || self.has_bare_blocks() || spec.prefix.of(1000) > 0;
        for index in 0..self.rows.len() {
            let follows = index > 0 && self.rows[index].follows(&self.rows[index - 1]);
            let row = &mut self.rows[index];
            row.cached = if is_told || follows {
                0
            } else {
                row.cached.min(row.input)
            };
        }
        let what = "rows whose cached tokens are sent as one shared prefix, which no cache loses; \
            if production has many, set prefix-groups";
        let rows = self.rows.iter().filter(|row| row.cached > 0).count();
        self.remark(what, rows * usize::from(spec.prefix_groups == 1));
    }

    fn settle_pauses(&mut self, spec: &WorkloadSpec) {
        let wanted = spec.conversations.clone().unwrap_or_default();
        let longest_s = wanted.max_pause_s.unwrap_or(f64::INFINITY) as f32;
        let mut cut = 0;
        for index in 1..self.rows.len() {
            let recorded = self.rows[index]
                .pause_s
                .filter(|_| wanted.think_s.is_none());
            self.rows[index].pause_s = self.rows[index].follows(&self.rows[index - 1]).then(|| {
                cut += usize::from(recorded > Some(longest_s));
                recorded.map_or(wanted.pause_s(uniform(5, index)), |pause_s| {
                    pause_s.min(longest_s)
                })
            });
        }
        if let Some(longest_s) = wanted.max_pause_s {
            let longest = text::duration(longest_s);
            self.remark(
                &format!("pauses that are capped at {longest} by `conversations.max-pause`"),
                cut,
            );
        }
    }
}
