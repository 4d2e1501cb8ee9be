//! Traffic files, recognised by their content and read as a stream.

mod json;
mod table;
mod times;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::spec::{Arrivals, Columns, Length, WorkloadSpec};
use crate::domain::{mix, text};

/// No more than this many rows are kept, or this much text and prefix blocks.
const MOST_ROWS: usize = 500_000;
const MOST_BYTES: usize = 48 << 20;
/// No context is this long, so a larger number is not a token count.
const MOST_TOKENS: u32 = 100_000_000;

/// A prompt as JSON text, ready to be copied into a request.
#[derive(Clone, Debug)]
pub enum Text {
    /// Without its quotes.
    Prompt(String),
    /// The array, cut where the first message's content begins.
    Messages { before: String, after: String },
}

impl Text {
    pub(super) fn json_around_start(&self) -> (&str, &str) {
        match self {
            Text::Prompt(prompt) => ("", prompt),
            Text::Messages { before, after } => (before, after),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Row {
    pub input: u32,
    /// 0 if the file does not say.
    pub output: u32,
    /// 0 if the file has no times.
    pub at_s: f64,
    /// Equal leading blocks are an equal prefix.
    pub blocks: Box<[u64]>,
    pub block_tokens: f32,
    pub text: Option<Box<Text>>,
}

/// Text whose tokens have yet to be counted.
struct Uncounted {
    prompt: String,
    reply: Option<String>,
    messages: usize,
}

#[derive(Default)]
pub struct Dataset {
    pub format: &'static str,
    pub rows: Vec<Row>,
    /// Rows left out, by reason.
    pub empty: usize,
    pub too_long: usize,
    /// Whether reading stopped before the end of the file.
    pub truncated: bool,
    /// How many rows the kept ones were drawn from, where there were too many to keep.
    drawn_from: Option<usize>,
    /// Whether the rows' own times are replayed, so that neighbours must stay together.
    replayed: bool,
    /// Why the file's times could not be read.
    pub time_fault: Option<String>,
    uncounted: Vec<Uncounted>,
    bytes: usize,
}

impl std::fmt::Debug for Dataset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.summary())
    }
}

impl Dataset {
    pub fn read(path: &Path, spec: &WorkloadSpec) -> Result<Dataset> {
        let columns = &spec.columns;
        let read = || -> Result<Dataset> {
            let decoder = DecodeReaderBytesBuilder::new()
                .utf8_passthru(true)
                .strip_bom(true)
                .build(File::open(path)?);
            let mut reader = BufReader::with_capacity(1 << 16, decoder);
            let mut opening = Vec::new();
            reader.by_ref().take(1 << 16).read_to_end(&mut opening)?;
            let mut dataset = Dataset {
                replayed: spec.arrivals == Arrivals::Trace,
                ..Dataset::default()
            };
            let whole: &mut dyn BufRead = &mut opening.as_slice().chain(reader);
            match opening.trim_ascii_start().first() {
                None => bail!("it is empty"),
                Some(b'[') => json::read_array(whole, columns, &mut dataset)?,
                Some(b'{') => json::read_objects(whole, columns, &mut dataset)?,
                Some(_) => table::read(whole, &opening, columns, &mut dataset)?,
            }
            ensure!(
                !dataset.rows.is_empty(),
                "it has no usable row ({} empty)",
                dataset.empty
            );
            // Mooncake's traces, the only ones with prefix blocks and no text, count in milliseconds.
            if dataset
                .rows
                .iter()
                .any(|row| !row.blocks.is_empty() && row.text.is_none())
            {
                dataset.rows.iter_mut().for_each(|row| row.at_s /= 1e3);
            }
            Ok(dataset)
        };
        read().with_context(|| format!("dataset {}", path.display()))
    }

    /// Returns false once no more rows are wanted.
    fn push(&mut self, row: Row, uncounted: Option<Uncounted>) -> bool {
        let only_lengths = self.bytes == 0 && row.blocks.is_empty() && uncounted.is_none();
        // Traffic changes over a day, so the head of a long file does not stand for it. Reservoir sampling gives every
        // row the same chance, but would tear apart rows that share a prefix or a burst.
        if self.rows.len() >= MOST_ROWS && only_lengths && !self.replayed {
            let seen = self.drawn_from.unwrap_or(MOST_ROWS) + 1;
            self.drawn_from = Some(seen);
            if let Some(kept) = self
                .rows
                .get_mut((mix(3, seen as u64) % seen as u64) as usize)
            {
                *kept = row;
            }
            return true;
        }
        self.truncated = self.rows.len() >= MOST_ROWS || self.bytes >= MOST_BYTES;
        if !self.truncated {
            self.bytes += 8 * row.blocks.len()
                + uncounted.as_ref().map_or(0, |text| {
                    text.prompt.len() + text.reply.as_ref().map_or(0, String::len)
                });
            self.rows.push(row);
            self.uncounted.extend(uncounted);
        }
        !self.truncated
    }

    /// The times of a sample mean nothing, so they are not read.
    fn wants_times(&self) -> bool {
        self.drawn_from.is_none()
    }

    pub fn is_chat_log(&self) -> bool {
        self.rows
            .iter()
            .any(|row| matches!(row.text.as_deref(), Some(Text::Messages { .. })))
    }

    /// Keeps about `wanted` rows of a dataset of text, chosen evenly, so that no more than that need be tokenised.
    pub fn thin_text(&mut self, wanted: usize) {
        let (count, keep) = (self.rows.len() as u64, wanted as u64);
        if self.uncounted.len() > wanted {
            let kept = |index: usize| mix(1, index as u64) % count < keep;
            let both = std::mem::take(&mut self.rows)
                .into_iter()
                .zip(std::mem::take(&mut self.uncounted));
            (self.rows, self.uncounted) = both
                .enumerate()
                .filter(|(index, _)| kept(*index))
                .map(|(_, pair)| pair)
                .unzip();
        }
    }

    /// The texts whose token counts `fit` needs, in order.
    pub fn texts(&self) -> Vec<&str> {
        self.uncounted
            .iter()
            .flat_map(|text| std::iter::once(text.prompt.as_str()).chain(text.reply.as_deref()))
            .collect()
    }

    /// Settles every row's lengths, and leaves out those that are empty or too long for the context.
    pub fn fit(
        &mut self,
        counts: &[u32],
        output: Option<Length>,
        context: Option<u32>,
    ) -> Result<()> {
        /// The tag before a reused text, and what a chat template adds at most for the request and for each message.
        const TAG_TOKENS: u32 = 7;
        const TEMPLATE_TOKENS: (u32, u32) = (40, 6);
        let mut counts = counts.iter().copied();
        let mut margins = Vec::new();
        for (row, text) in self
            .rows
            .iter_mut()
            .zip(std::mem::take(&mut self.uncounted))
        {
            row.input = counts.next().unwrap_or(0);
            row.output = text.reply.and_then(|_| counts.next()).unwrap_or(row.output);
            row.block_tokens =
                row.input as f32 * json::TEXT_BLOCK_BYTES as f32 / text.prompt.len().max(1) as f32;
            margins.push(TAG_TOKENS + TEMPLATE_TOKENS.0 + TEMPLATE_TOKENS.1 * text.messages as u32);
        }
        if let Some(Length::Between(shortest, longest)) = output {
            for (index, row) in self.rows.iter_mut().enumerate() {
                row.output =
                    shortest + (mix(2, index as u64) % u64::from(longest - shortest + 1)) as u32;
            }
        }
        ensure!(
            self.rows.iter().any(|row| row.output > 0),
            "the dataset gives no output lengths; set output-len"
        );

        let mut margins = margins.into_iter();
        self.rows.retain(|row| {
            let needed = row.input + row.output + margins.next().unwrap_or(0);
            let (empty, too_long) = (
                row.input == 0 || row.output == 0,
                context.is_some_and(|context| needed > context),
            );
            self.empty += usize::from(empty);
            self.too_long += usize::from(too_long && !empty);
            !empty && !too_long
        });
        ensure!(
            !self.rows.is_empty(),
            "no row of the dataset fits the context of {} tokens; raise max-model-len",
            context.unwrap_or(0)
        );
        self.rows.sort_by(|a, b| a.at_s.total_cmp(&b.at_s));
        Ok(())
    }

    pub fn summary(&self) -> String {
        let mut summary = format!(
            "{}, {} kept",
            self.format,
            text::count(self.rows.len(), "row")
        );
        for (count, reason) in [
            (self.empty, "empty"),
            (self.too_long, "too long for the context"),
        ] {
            summary += &if count > 0 {
                format!(", {count} left out as {reason}")
            } else {
                String::new()
            };
        }
        summary.extend(
            self.drawn_from
                .map(|rows| format!("; a random sample of its {rows} rows")),
        );
        summary.extend(
            self.time_fault
                .iter()
                .map(|fault| format!("; its times are ignored ({fault})")),
        );
        summary
            + if self.truncated {
                "; the rest of the file was not read"
            } else {
                ""
            }
    }

    pub fn lost_anything(&self) -> bool {
        self.empty + self.too_long > 0 || self.truncated || self.time_fault.is_some()
    }

    /// Equal for equal traffic, however the file was saved.
    pub fn fingerprint(&self) -> u64 {
        self.rows.iter().fold(0, |hash, row| {
            mix(hash, u64::from(row.input) << 32 | u64::from(row.output))
        })
    }
}

/// The three things that a row of lengths can give.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Input,
    Output,
    Time,
}

impl Role {
    /// Whether a column or field of this name plays the role. Letter case, spaces and punctuation do not matter.
    fn is_played_by(self, name: &str, columns: &Columns) -> bool {
        let bare = |name: &str| {
            name.chars()
                .filter(|c| c.is_alphanumeric())
                .flat_map(char::to_lowercase)
                .collect::<String>()
        };
        let (named, usual): (_, &[&str]) = match self {
            Role::Input => (
                &columns.input,
                &[
                    "contexttokens",
                    "requesttokens",
                    "inputtokens",
                    "prompttokens",
                    "inputlength",
                    "inputlen",
                    "promptlen",
                    "promptlength",
                    "isl",
                    "input",
                ],
            ),
            Role::Output => (
                &columns.output,
                &[
                    "generatedtokens",
                    "responsetokens",
                    "outputtokens",
                    "completiontokens",
                    "outputlength",
                    "outputlen",
                    "osl",
                    "output",
                ],
            ),
            Role::Time => (
                &columns.time,
                &[
                    "timestamp",
                    "time",
                    "arrivaltime",
                    "arrivals",
                    "arrival",
                    "datetime",
                ],
            ),
        };
        named.as_ref().map_or_else(
            || usual.contains(&bare(name).as_str()),
            |named| bare(named) == bare(name),
        )
    }
}

/// A token count as people write it. An empty cell is 0.
fn token_count(cell: &str) -> Result<u32> {
    let cell = cell.trim();
    if let Ok(count @ ..=MOST_TOKENS) = cell.parse::<u32>() {
        return Ok(count);
    }
    // A count is whole, so a mark before three digits groups thousands, and a mark before other zeros is a decimal point.
    let groups: Vec<&str> = cell
        .trim_start_matches('+')
        .split([',', '.', ' ', '\'', '_', '\u{a0}', '\u{202f}'])
        .collect();
    let groups = match groups.split_last() {
        Some((last, rest))
            if !rest.is_empty() && last.len() != 3 && last.bytes().all(|digit| digit == b'0') =>
        {
            rest
        }
        _ => &groups[..],
    };
    ensure!(
        !(groups.len() == 2 && groups[1] == "000" && cell.contains('.')),
        "`{cell}` could be {} or {}000; write counts without a point",
        groups[0],
        groups[0]
    );
    let grouped = groups.len() == 1
        || (groups[0].len() <= 3
            && !groups[0].starts_with('0')
            && groups[1..].iter().all(|group| group.len() == 3));
    let scientific = || {
        cell.parse::<f64>()
            .ok()
            .filter(|n| cell.contains(['e', 'E']) && n.fract() == 0.0 && *n >= 0.0)
            .map(|n| n as u32)
    };
    let whole = if grouped {
        groups.concat().parse::<u32>().ok()
    } else {
        None
    };
    match whole.or_else(scientific) {
        _ if ["", "-", "na", "n/a", "null", "nan"].contains(&cell.to_lowercase().as_str()) => Ok(0),
        Some(count @ ..=MOST_TOKENS) => Ok(count),
        _ => bail!("`{}` is not a count of tokens", text::excerpt(cell, 40)),
    }
}
