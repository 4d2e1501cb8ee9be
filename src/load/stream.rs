//! Reads one response's server-sent events, without allocating for a token.

use std::fmt;

use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::domain::text;

/// No event of a token stream comes near this.
const MOST_LINE_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub struct Usage {
    pub prompt_tokens: Option<u32>,
    pub completion_tokens: Option<u32>,
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow, default, deserialize_with = "first_choice")]
    choices: Option<Choice<'a>>,
    usage: Option<Usage>,
    error: Option<&'a RawValue>,
    /// vLLM 0.10 has its errors' fields at the top.
    message: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    #[serde(default)]
    index: u16,
    /// How many more stood in the same event.
    #[serde(skip)]
    others: u16,
    text: Option<&'a RawValue>,
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    finish_reason: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Delta<'a> {
    role: Option<IgnoredAny>,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    reasoning: Option<&'a RawValue>,
    reasoning_content: Option<&'a RawValue>,
    tool_calls: Option<&'a RawValue>,
}

fn first_choice<'de: 'a, 'a, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Choice<'a>>, D::Error> {
    struct First;
    impl<'de> Visitor<'de> for First {
        type Value = Option<Choice<'de>>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of choices")
        }

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok(None)
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut choices: A) -> Result<Self::Value, A::Error> {
            let Some(mut first) = choices.next_element::<Choice>()? else {
                return Ok(None);
            };
            while choices.next_element::<IgnoredAny>()?.is_some() {
                first.others = first.others.saturating_add(1);
            }
            Ok(Some(first))
        }
    }
    deserializer.deserialize_any(First)
}

/// A server's own words for an error, from a body in any of the usual shapes.
pub fn error_message(body: &[u8]) -> String {
    let value: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    let fields = [
        &value["error"]["message"],
        &value["error"],
        &value["message"],
        &value["detail"],
        &value,
    ];
    text::excerpt(
        &fields
            .iter()
            .find_map(|field| field.as_str())
            .map_or_else(|| String::from_utf8_lossy(body), Into::into),
        400,
    )
}

/// What is kept of an answer's text.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    Nothing,
    Content,
    All,
}

/// Times are seconds on the caller's clock.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StreamReader {
    partial_line: Vec<u8>,
    pub first_token_s: f64,
    pub last_token_s: f64,
    /// Events that carried tokens of the first choice.
    pub chunks: u32,
    pub extra_choices: u16,
    /// Whether it began with an empty chunk that the usage neither counts nor rules out.
    pub doubtful_start: bool,
    pub usage: Usage,
    /// Collected only if present.
    pub text: Option<String>,
    /// Whether `text` leaves out reasoning and calls, as a conversation's history does.
    only_content: bool,
    error: Option<String>,
    finished: bool,
    done: bool,
    /// When the first text came, and how many empty chunks came before it.
    first_text: Option<(f64, u32)>,
    /// When another choice last had an event.
    other_choice_s: f64,
    /// When an event came that had a finish reason and no text. Only the usage can tell whether it was a token.
    bare_finish_s: Option<f64>,
}

impl StreamReader {
    pub fn keeping(keep: Keep) -> StreamReader {
        StreamReader {
            text: (keep != Keep::Nothing).then(String::new),
            only_content: keep == Keep::Content,
            ..StreamReader::default()
        }
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    fn fail(&mut self, reason: String) {
        self.error.get_or_insert(reason);
    }

    /// `on_token` is called for each event that carries tokens, with the gap since the one before.
    pub fn feed(&mut self, mut bytes: &[u8], now_s: f64, on_token: &mut impl FnMut(Option<f64>)) {
        while let Some(end) = memchr::memchr2(b'\n', b'\r', bytes) {
            if !self.partial_line.is_empty() {
                let mut line = std::mem::take(&mut self.partial_line);
                line.extend(&bytes[..end]);
                self.line(&line, now_s, on_token);
                line.clear();
                self.partial_line = line;
            } else if end > 0 {
                self.line(&bytes[..end], now_s, on_token);
            }
            bytes = &bytes[end + 1..];
        }
        if self.partial_line.len() + bytes.len() > MOST_LINE_BYTES {
            self.fail(format!(
                "an event is larger than {} MiB",
                MOST_LINE_BYTES >> 20
            ));
        } else {
            self.partial_line.extend(bytes);
        }
    }

    fn line(&mut self, line: &[u8], now_s: f64, on_token: &mut impl FnMut(Option<f64>)) {
        let Some(data) = line
            .strip_prefix(b"data:")
            .map(<[u8]>::trim_ascii)
            .filter(|data| !data.is_empty())
        else {
            if line.starts_with(b"{") && self.chunks == 0 {
                self.fail(format!(
                    "the answer is not an event stream: {}",
                    error_message(line)
                ));
            }
            return;
        };
        if data == b"[DONE]" {
            self.done = true;
            return;
        }
        let chunk = match serde_json::from_slice::<Chunk>(data) {
            Ok(chunk) if chunk.error.is_none() && chunk.message.is_none() => chunk,
            _ => return self.fail(error_message(data)),
        };
        // Some gateways send a usage of zeros in place of none.
        if let Some(usage) = chunk.usage {
            let counted = |tokens: Option<u32>| tokens.filter(|tokens| *tokens > 0);
            self.usage = Usage {
                prompt_tokens: counted(usage.prompt_tokens),
                completion_tokens: counted(usage.completion_tokens),
            };
        }
        let Some(choice) = chunk.choices else { return };
        // vLLM ends open streams this way when it is shut down, complete with usage and [DONE].
        if let Some(reason) = choice
            .finish_reason
            .filter(|reason| [r#""abort""#, r#""error""#].contains(&reason.get()))
        {
            return self.fail(format!(
                "the server ended the stream with finish_reason {reason}"
            ));
        }
        self.finished |= choice.finish_reason.is_some();

        self.extra_choices = self.extra_choices.max(choice.index).max(choice.others);
        if choice.index > 0 {
            self.other_choice_s = now_s;
            return on_token(None);
        }

        let delta = choice.delta.as_ref();
        let parts = delta.map_or([choice.text, None, None, None], |d| {
            [d.content, d.reasoning, d.reasoning_content, d.tool_calls]
        });
        let filled = parts.iter().flatten().find(|part| part.get().len() > 2);
        if let Some((text, part)) = self.text.as_mut().zip(if self.only_content {
            parts[0].as_ref()
        } else {
            filled
        }) {
            text.extend(serde_json::from_str::<String>(part.get()).ok());
        }
        // Empty text is still a token, such as half a character, unless the event is there for another reason.
        match filled {
            // What came before may have been a keep-alive, so the gap to it is not one between tokens.
            Some(_) if self.first_text.is_none() => {
                self.first_text = Some((now_s, self.chunks));
                return self.token(now_s, &mut |_| on_token(None));
            }
            Some(_) => {}
            None if choice.finish_reason.is_some() => return self.bare_finish_s = Some(now_s),
            None if delta.is_some_and(|delta| delta.role.is_some())
                || parts[..3].iter().all(Option::is_none) =>
            {
                return;
            }
            None => {}
        }
        self.token(now_s, on_token);
    }

    fn token(&mut self, now_s: f64, on_token: &mut impl FnMut(Option<f64>)) {
        on_token((self.chunks > 0).then_some(now_s - self.last_token_s));
        if self.chunks == 0 {
            self.first_token_s = now_s;
        }
        self.last_token_s = now_s;
        self.chunks += 1;
    }

    /// Only the usage can tell which events without text stood for tokens.
    fn settle_empty_chunks(&mut self, on_token: &mut impl FnMut(Option<f64>)) {
        let choices = 1 + u32::from(self.extra_choices);
        let tokens = self
            .usage
            .completion_tokens
            .map(|tokens| tokens.div_ceil(choices));
        if let Some((text_s, empty @ 1..)) = self.first_text {
            if tokens.is_some_and(|tokens| tokens < self.chunks) {
                (self.first_token_s, self.chunks) = (text_s, self.chunks - empty);
            } else {
                self.doubtful_start = tokens != Some(self.chunks);
            }
        }
        // Tokens that no event accounts for may have been held back until the end, as parsers do.
        if let Some(at_s) = self.bare_finish_s.take()
            && tokens.map_or(self.first_text.is_none(), |tokens| tokens > self.chunks)
        {
            self.token(at_s, on_token);
        }
    }

    /// In place of `feed` and `finish`, for an answer that is one JSON object, such as embeddings or scores.
    pub fn read_whole(&mut self, body: &[u8], now_s: f64) -> Result<(), String> {
        #[derive(Deserialize)]
        struct Counts {
            prompt_tokens: Option<u32>,
            total_tokens: Option<u32>,
        }
        #[derive(Deserialize)]
        struct Whole {
            #[serde(alias = "results")]
            data: Vec<IgnoredAny>,
            usage: Option<Counts>,
        }
        let whole = serde_json::from_slice::<Whole>(body)
            .ok()
            .filter(|whole| !whole.data.is_empty());
        let whole =
            whole.ok_or_else(|| format!("the answer holds no results: {}", error_message(body)))?;
        let prompt_tokens = whole
            .usage
            .and_then(|usage| usage.prompt_tokens.or(usage.total_tokens))
            .filter(|tokens| *tokens > 0);
        self.usage = Usage {
            prompt_tokens,
            completion_tokens: prompt_tokens.map(|_| 0),
        };
        self.token(now_s, &mut |_| ());
        Ok(())
    }

    /// Call at the end of the body. Fails with the reason if the request did not succeed.
    pub fn finish(
        &mut self,
        now_s: f64,
        on_token: &mut impl FnMut(Option<f64>),
    ) -> Result<(), String> {
        self.feed(b"\n", now_s, on_token);
        self.settle_empty_chunks(on_token);
        self.last_token_s = self.last_token_s.max(self.other_choice_s);
        match self.error.take() {
            Some(error) => Err(error),
            None if !self.finished && !self.done => {
                Err("the stream ended before the answer did".to_owned())
            }
            None if self.chunks == 0 => Err("the answer had no tokens".to_owned()),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
#[path = "stream_tests.rs"]
mod tests;
