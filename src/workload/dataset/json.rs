//! JSON and JSONL traffic: Mooncake, ShareGPT, vLLM's custom format, chat logs and plain lengths.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::times::Times;
use super::{Dataset, Role, Row, Text, Uncounted, token_count};
use crate::domain::mix;
use crate::workload::Columns;

/// Shared prefixes of text are followed in steps of this many bytes.
pub const TEXT_BLOCK_BYTES: usize = 64;
const MOONCAKE_BLOCK_TOKENS: f32 = 512.0;
const MOST_ROW_BYTES: usize = 64 << 20;

/// Fails once a single row has taken too many bytes.
struct RowLimit<'a> {
    source: &'a mut dyn BufRead,
    used: &'a Cell<usize>,
}

impl Read for RowLimit<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.used.set(self.used.get() + count);
        if self.used.get() > MOST_ROW_BYTES {
            return Err(io::Error::other(format!(
                "a row is larger than {} MiB",
                MOST_ROW_BYTES >> 20
            )));
        }
        Ok(count)
    }
}

struct Rows<'a> {
    columns: &'a Columns,
    dataset: &'a mut Dataset,
    times: Times,
    /// Whether any row has had a time.
    timed: bool,
    used: &'a Cell<usize>,
    count: usize,
}

/// One object after another, usually one on each line.
pub fn read_objects(
    source: &mut dyn BufRead,
    columns: &Columns,
    dataset: &mut Dataset,
) -> Result<()> {
    let used = &Cell::new(0);
    let mut rows = Rows {
        columns,
        dataset,
        times: Times::default(),
        timed: false,
        used,
        count: 0,
    };
    for value in
        serde_json::Deserializer::from_reader(BufReader::new(RowLimit { source, used })).into_iter()
    {
        if !rows.add(value?)? {
            break;
        }
    }
    rows.finish()
}

pub fn read_array(
    source: &mut dyn BufRead,
    columns: &Columns,
    dataset: &mut Dataset,
) -> Result<()> {
    let used = &Cell::new(0);
    let mut rows = Rows {
        columns,
        dataset,
        times: Times::default(),
        timed: false,
        used,
        count: 0,
    };
    let mut parser =
        serde_json::Deserializer::from_reader(BufReader::new(RowLimit { source, used }));
    match parser
        .deserialize_seq(&mut rows)
        .and_then(|()| parser.end())
    {
        // The parser objects to an array that is left unread.
        Err(error) if !rows.dataset.truncated => Err(error.into()),
        _ => rows.finish(),
    }
}

impl<'de> Visitor<'de> for &mut Rows<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of requests")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(value) = items.next_element()? {
            if !self
                .add(value)
                .map_err(|error| A::Error::custom(format!("{error:#}")))?
            {
                break;
            }
        }
        Ok(())
    }
}

fn field<'a>(object: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    object
        .iter()
        .find(|(key, _)| {
            key.trim()
                .replace(['-', ' '], "_")
                .eq_ignore_ascii_case(name)
                || key.eq_ignore_ascii_case(&name.replace('_', ""))
        })
        .map(|(_, value)| value)
}

fn keys(object: &Map<String, Value>) -> String {
    object
        .keys()
        .take(8)
        .cloned()
        .collect::<Vec<_>>()
        .join(", ")
}

fn count_in(value: Option<&Value>) -> Result<u32> {
    match value {
        Some(Value::String(text)) => token_count(text),
        Some(Value::Number(number)) => match number.as_f64() {
            Some(count) if count.fract() == 0.0 => token_count(&format!("{count}")),
            _ => bail!("{number} is not a count of tokens"),
        },
        None | Some(Value::Null) => Ok(0),
        Some(_) => bail!("a count of tokens must be a number"),
    }
}

impl Rows<'_> {
    fn finish(self) -> Result<()> {
        if self.timed {
            self.times.settle(self.dataset);
        }
        Ok(())
    }

    /// Returns false once no more rows are wanted.
    fn add(&mut self, value: Value) -> Result<bool> {
        self.used.set(0);
        self.count += 1;
        match self
            .parse(&value)
            .with_context(|| format!("row {}", self.count))?
        {
            Some((format, row, uncounted)) => {
                let first = std::mem::replace(&mut self.dataset.format, format);
                ensure!(
                    first.is_empty() || first == format,
                    "row {} is {format}, but the rows before it are {first}",
                    self.count
                );
                Ok(self.dataset.push(row, uncounted))
            }
            None => {
                self.dataset.empty += 1;
                Ok(true)
            }
        }
    }

    fn parse(&mut self, value: &Value) -> Result<Option<(&'static str, Row, Option<Uncounted>)>> {
        let object = value
            .as_object()
            .ok_or_else(|| anyhow!("it is not a JSON object"))?;
        // A field called just "input" or "output" often holds text, which is no length.
        let is_count = |value: &Value| value.as_str().is_none_or(|text| token_count(text).is_ok());
        let playing = |role: Role| {
            let mut fields = object.iter().filter(|(key, value)| {
                role.is_played_by(key, self.columns)
                    && (role == Role::Time || key.len() > 6 || is_count(value))
            });
            fields.next().map(|(_, value)| value)
        };
        for (role, named) in [
            (Role::Input, &self.columns.input),
            (Role::Output, &self.columns.output),
            (Role::Time, &self.columns.time),
        ] {
            if let Some(named) = named
                && self.count == 1
                && playing(role).is_none()
            {
                bail!("it has no field `{named}`; its fields are {}", keys(object));
            }
        }
        // A request's cap is only a bound on its answer, so it counts where nothing else gives the length.
        let cap = || field(object, "max_tokens").or(field(object, "max_completion_tokens"));
        let stated_output = playing(Role::Output).filter(|count| !count.is_null());
        let mut row = Row {
            output: count_in(stated_output.or_else(cap))?,
            ..Row::default()
        };
        // Logs often keep the lengths and redact the text.
        let text_field = |name: &str| {
            field(object, name).filter(|text| {
                self.columns.input.is_none() && !(text.is_null() && playing(Role::Input).is_some())
            })
        };

        let (format, text) = if let Some(turns) = text_field("conversations") {
            let turn = |index: usize| {
                field(turns.get(index)?.as_object()?, "value")?
                    .as_str()
                    .map(str::to_owned)
            };
            (
                "ShareGPT",
                turn(0)
                    .zip(turn(1))
                    .map(|(prompt, reply)| plain_prompt(prompt, Some(reply))),
            )
        } else if let Some(messages) = text_field("messages") {
            ("a chat log", chat(messages, stated_output.is_some())?)
        } else if let Some(prompt) =
            text_field("prompt").filter(|prompt| prompt.is_string() || prompt.is_null())
        {
            (
                "prompts",
                prompt
                    .as_str()
                    .map(|prompt| plain_prompt(prompt.to_owned(), None)),
            )
        } else if let Some(input) = playing(Role::Input) {
            row.input = count_in(Some(input))?;
            if let Some(ids) = field(object, "hash_ids").filter(|ids| !ids.is_null()) {
                let ids = ids
                    .as_array()
                    .ok_or_else(|| anyhow!("hash_ids must be a list"))?;
                let id = |id: &Value| {
                    id.as_f64()
                        .or_else(|| id.as_str()?.parse().ok())
                        .map(f64::to_bits)
                        .ok_or_else(|| anyhow!("hash_ids must be numbers"))
                };
                (row.blocks, row.block_tokens) = (
                    ids.iter().map(id).collect::<Result<_>>()?,
                    MOONCAKE_BLOCK_TOKENS,
                );
            }
            ("JSON of lengths", None)
        } else if object.is_empty() {
            return Ok(None);
        } else {
            let keys = keys(object);
            bail!(
                "it has none of `prompt`, `messages`, `conversations` and \
                 `input_length`, only {keys}; name the fields with `columns`"
            );
        };

        let text = text.filter(|(_, uncounted)| !uncounted.prompt.trim().is_empty());
        if text.is_none() && row.input == 0 {
            return Ok(None);
        }
        let time = playing(Role::Time).map(crate::vllm::flags::word);
        self.timed |= time.is_some();
        if self.dataset.wants_times() {
            row.at_s = self
                .times
                .read(time.as_deref(), || format!("row {}", self.count));
        }
        let Some((text, uncounted)) = text else {
            return Ok(Some((format, row, None)));
        };
        let chain = uncounted
            .prompt
            .as_bytes()
            .chunks_exact(TEXT_BLOCK_BYTES)
            .scan(0, |hash, block| {
                *hash = block
                    .iter()
                    .fold(*hash, |hash, byte| mix(hash, (*byte).into()));
                Some(*hash)
            });
        (row.blocks, row.text) = (chain.collect(), Some(Box::new(text)));
        Ok(Some((format, row, Some(uncounted))))
    }
}

fn plain_prompt(prompt: String, reply: Option<String>) -> (Text, Uncounted) {
    let quoted = Value::from(prompt.as_str()).to_string();
    (
        Text::Prompt(quoted[1..quoted.len() - 1].to_owned()),
        Uncounted {
            prompt,
            reply,
            messages: 1,
        },
    )
}

/// A closing message by the assistant is the logged answer: it is not sent, and gives the output length.
fn chat(messages: &Value, has_output_length: bool) -> Result<Option<(Text, Uncounted)>> {
    let mut messages = messages
        .as_array()
        .cloned()
        .ok_or_else(|| anyhow!("`messages` must be a list"))?;
    let content = |message: &Value| match &message["content"] {
        Value::Array(parts) => parts
            .iter()
            .filter_map(|part| part["text"].as_str())
            .collect(),
        other => other.as_str().unwrap_or_default().to_owned(),
    };
    ensure!(
        messages.iter().all(|message| message["role"].is_string()),
        "each message needs a `role`"
    );
    let reply = messages
        .pop_if(|last| last["role"] == "assistant")
        .map(|last| content(&last))
        .filter(|reply| !has_output_length && !reply.is_empty());
    let prompt = messages
        .iter()
        .map(content)
        .collect::<Vec<String>>()
        .join("\n");
    let count = messages.len();
    let Some(first) = messages.first_mut() else {
        return Ok(None);
    };
    const MARK: &str = "\u{f8ff}start\u{f8ff}";
    match &mut first["content"] {
        Value::Array(parts) => parts.insert(0, serde_json::json!({"type": "text", "text": MARK})),
        other => *other = format!("{MARK}{}", other.as_str().unwrap_or_default()).into(),
    }
    let rendered = Value::Array(messages).to_string();
    let (before, after) = rendered.split_once(MARK).unwrap_or_default();
    Ok(Some((
        Text::Messages {
            before: before.to_owned(),
            after: after.to_owned(),
        },
        Uncounted {
            prompt,
            reply,
            messages: count,
        },
    )))
}
