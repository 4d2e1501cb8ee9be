//! One request of a traffic file.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::domain::mix;

/// Shared prefixes of text are followed in steps of this many bytes.
const TEXT_BLOCK_BYTES: usize = 64;

/// A prompt as JSON text, ready to be copied into a request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Text {
    /// Without its quotes.
    Prompt(String),
    Messages(Box<Messages>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Messages {
    /// The array without its end, cut where the first message's content begins. A later turn has only `after`: its
    /// new messages, each behind a comma.
    pub before: String,
    pub after: String,
    /// The request's field of tools, behind a comma, if it has any.
    pub tools: String,
    /// The logged answer as plain text, and its field of calls, to which a later turn may refer.
    pub answer: String,
    pub calls: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Written {
    pub sent: Text,
    /// Until their tokens have been counted: the words that this row adds, and those of its answer.
    pub(super) prompt: String,
    pub(super) reply: Option<String>,
    pub(super) messages: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Row {
    /// Each is 0 if the file does not say.
    pub input: u32,
    pub output: u32,
    /// When its caller came; 0 if the file has no times.
    pub at_s: f64,
    /// Equal leading blocks are an equal prefix.
    pub blocks: Box<[u64]>,
    pub block_tokens: f32,
    pub text: Option<Box<Written>>,
    /// Equal for the turns of one conversation, and 0 outside any.
    pub conversation: u64,
    /// A digest of an id that only suggests a conversation, and 0 for none.
    pub(super) session: u64,
    /// The prompt tokens that the logging server found in its cache.
    pub cached: u32,
    pub pause_s: Option<f32>,
}

/// One hash for each full block, which covers all before it too.
pub(super) fn chained<T: Copy + Into<u64>>(items: &[T], block: usize) -> Box<[u64]> {
    let hashes = items.chunks_exact(block).scan(0, |hash, block| {
        *hash = block
            .iter()
            .fold(*hash, |hash, item| mix(hash, (*item).into()));
        Some(*hash)
    });
    hashes.collect()
}

impl Written {
    pub(super) fn prompt(prompt: String, reply: Option<String>) -> Written {
        let quoted = Value::from(prompt.as_str()).to_string();
        Written {
            sent: Text::Prompt(quoted[1..quoted.len() - 1].to_owned()),
            prompt,
            reply,
            messages: 1,
        }
    }
}

impl Row {
    /// A request that opens with this text.
    pub(super) fn opening(text: Written) -> Row {
        Row {
            blocks: chained(text.prompt.as_bytes(), TEXT_BLOCK_BYTES),
            text: Some(Box::new(text)),
            ..Row::default()
        }
    }

    pub fn follows(&self, previous: &Row) -> bool {
        self.conversation != 0 && self.conversation == previous.conversation
    }

    pub fn messages(&self) -> Option<&Messages> {
        match &self.text.as_deref()?.sent {
            Text::Messages(messages) => Some(messages),
            Text::Prompt(_) => None,
        }
    }

    /// What it holds beyond its lengths.
    pub(super) fn bytes(&self) -> usize {
        let text = self
            .text
            .iter()
            .flat_map(|text| text.reply.iter().chain([&text.prompt]));
        8 * self.blocks.len() + text.map(String::len).sum::<usize>()
    }

    /// Takes the count of its text's tokens, and lets go of the words.
    pub(super) fn count_text(&mut self, counts: &mut impl Iterator<Item = u32>) -> Option<u32> {
        let text = self.text.as_mut()?;
        let (tokens, bytes) = (counts.next()?, std::mem::take(&mut text.prompt).len());
        self.block_tokens = tokens as f32 * TEXT_BLOCK_BYTES as f32 / bytes.max(1) as f32;
        self.output = text
            .reply
            .take()
            .and_then(|_| counts.next())
            .unwrap_or(self.output);
        Some(tokens)
    }
}
