//! From the entries of a log, in any of the shapes that we know, to rows.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::chat::{Chat, generated};
use super::fields::{Fields, Role, count_in, is_text, token_count};
use super::fit::REDACTED;
use super::row::{Row, Written, chained};
use super::rows::Dataset;
use super::sample::{Sample, Unit};
use super::times::Times;
use super::traces;
use crate::domain::text::word;
use crate::domain::{digest, text};
use crate::workload::{Arrivals, Columns, WorkloadSpec};

/// Shared prefixes of token ids are followed in vLLM's usual blocks.
const ID_BLOCK_TOKENS: usize = 16;

/// Two million tokens. Counting a longer text would take gigabytes.
const LONGEST_TEXT_BYTES: usize = 8 << 20;

/// The latest request of a session in a chat log.
struct Said {
    conversation: u64,
    messages: usize,
    digest: Option<u64>,
}

/// It lasts over all the files of a folder.
pub struct Reader<'a> {
    pub columns: &'a Columns,
    pub dataset: Dataset,
    sample: Sample,
    /// The rows that were requests, kept or not.
    pub requests: usize,
    pub times: Times,
    /// Whether any row has had a time, and whether those are Mooncake's milliseconds.
    pub timed: bool,
    in_ms: bool,
    wants_turns: bool,
    follows_sessions: bool,
    is_replayed: bool,
    /// Of the first row with text.
    is_chat: Option<bool>,
    /// Whether the input, and the output, have held words. From then on a `42` there is words too.
    holds_text: [bool; 2],
    /// Of the present file.
    pub entries: usize,
    conversations: u64,
    /// By the digest of a session's id.
    said: HashMap<u64, Said>,
    /// The rows that continued their session, less those that had fewer messages than its last.
    chat_order: i64,
    /// Bailian's `chat_id` of each conversation's latest turn.
    latest_turns: HashMap<String, u64>,
    /// The first entry that was no request.
    stranger: Option<String>,
}

impl<'a> Reader<'a> {
    pub fn new(spec: &'a WorkloadSpec) -> Reader<'a> {
        Reader {
            columns: &spec.columns,
            dataset: Dataset::default(),
            sample: Sample::new(),
            requests: 0,
            follows_sessions: !spec.ignores_sessions,
            is_replayed: spec.arrivals == Arrivals::Trace,
            is_chat: None,
            said: HashMap::new(),
            chat_order: 0,
            times: Times::default(),
            timed: false,
            in_ms: false,
            wants_turns: spec.conversations.is_some(),
            holds_text: [false; 2],
            entries: 0,
            conversations: 0,
            latest_turns: HashMap::new(),
            stranger: None,
        }
    }

    pub fn finish(self) -> Result<Dataset> {
        let (mut dataset, mut sample) = (self.dataset, self.sample);
        if sample.entries.is_empty() {
            bail!(
                self.stranger
                    .unwrap_or(format!("it has no usable row{}", dataset.losses()))
            );
        }
        ensure!(
            -5 * self.chat_order < sample.offered as i64,
            "its sessions seem to run from the last turn to the first; sort it oldest first, or set `conversations: false`"
        );
        if self.timed {
            self.times
                .settle(&mut sample.entries, &mut dataset, self.in_ms);
        }
        dataset.drawn_from = Some(sample.offered).filter(|rows| *rows > sample.entries.len());
        dataset.rows = sample.into_rows();
        traces::settle_block_size(&mut dataset.rows);
        dataset.gather_turns();
        Ok(dataset)
    }

    /// `place` names the row.
    pub fn push(&mut self, mut row: Row, time: Option<&str>, place: impl Fn() -> String) {
        if row.text.is_some() && row.bytes() > LONGEST_TEXT_BYTES {
            self.dataset.too_long += 1;
            return;
        }
        self.requests += 1;
        let unit = if row.conversation != 0 {
            Unit::Conversation(row.conversation)
        } else if row.session != 0 {
            row.conversation = row.session;
            Unit::Session(row.session)
        } else if self.is_replayed || (row.text.is_none() && !row.blocks.is_empty()) {
            Unit::Stretch
        } else {
            Unit::Row
        };
        self.sample
            .offer(row, unit, || self.times.read(time, place));
    }

    /// A digest of a session's id, or 0 for none.
    pub fn session(&self, id: &str) -> u64 {
        let id = id.trim();
        let is_absent = ["", "-", "null", "none", "nan", "n/a", "\\N"]
            .iter()
            .any(|none| id.eq_ignore_ascii_case(none));
        if self.follows_sessions && !is_absent {
            digest(id.as_bytes())
        } else {
            0
        }
    }

    pub fn add(&mut self, entry: &Value) -> Result<()> {
        self.entries += 1;
        let place = self.entries;
        let object = entry.as_object().context("it is not a JSON object");
        object
            .and_then(|object| self.read(entry, object))
            .with_context(|| format!("row {place}"))
    }

    fn new_conversation(&mut self) -> u64 {
        self.conversations += 1;
        self.conversations
    }

    fn read(&mut self, entry: &Value, object: &Map<String, Value>) -> Result<()> {
        if entry["requests"].is_array() {
            self.dataset.format = "a Weka trace";
            for turns in traces::weka(entry, self.conversations)? {
                let conversation = self.new_conversation();
                for row in turns {
                    self.push(
                        Row {
                            conversation,
                            ..row
                        },
                        None,
                        String::new,
                    );
                }
            }
            return Ok(());
        }
        let fields = Fields::of(object);
        let keys = || {
            object
                .keys()
                .take(8)
                .map(|key| text::excerpt(key, 40))
                .collect::<Vec<_>>()
                .join(", ")
        };
        for (role, _) in Role::ALL {
            if let Some(named) = role.named(self.columns)
                && self.entries == 1
                && fields.playing(role, self.columns).is_none()
            {
                bail!("it has no field `{named}`; its fields are {}", keys());
            }
        }
        let session = fields.playing(Role::Session, self.columns);
        let session = session
            .filter(|id| !id.value.is_null())
            .map_or(0, |id| self.session(&word(id.value)));
        let Some(mut rows) = self.rows_of(&fields, session)? else {
            let lack = format!(
                "has none of `prompt`, `messages`, `conversations` and `input_length`, only {}",
                keys()
            );
            let stranger = self.stranger.get_or_insert_with(|| {
                format!(
                    "row {} {lack}; name the fields with `columns`",
                    self.entries
                )
            });
            self.dataset.remark(
                &format!("rows left out as no requests (the first: {stranger})"),
                usize::from(!object.is_empty()),
            );
            return Ok(());
        };
        rows.retain(|row| row.input > 0 || row.text.is_some());
        let Some(first) = rows.first() else {
            self.dataset.empty += 1;
            return Ok(());
        };
        let is_chat = first.messages().is_some();
        ensure!(
            first.text.is_none() || *self.is_chat.get_or_insert(is_chat) == is_chat,
            "plain prompts and chat messages cannot share a dataset; make them two classes of a `mix`"
        );
        let conversation = if fields.has("parentchatid") {
            self.link(&fields)
        } else if session != 0 && !is_chat {
            0
        } else if let Some(said) = self.said.get(&session) {
            said.conversation
        } else if self.wants_turns {
            self.new_conversation()
        } else {
            0
        };
        let time = fields
            .playing(Role::Time, self.columns)
            .map(|field| word(field.value));
        self.timed |= time.is_some();
        let place = self.entries;
        for row in rows {
            self.push(
                Row {
                    conversation,
                    session,
                    ..row
                },
                time.as_deref(),
                || format!("row {place}"),
            );
        }
        Ok(())
    }

    /// The conversation of one of Bailian's rows. A second reply to one turn begins another.
    fn link(&mut self, fields: &Fields) -> u64 {
        self.dataset.format = "a Bailian trace";
        let continued = fields
            .get("parentchatid")
            .and_then(|parent| self.latest_turns.remove(&word(parent)));
        let conversation = continued.unwrap_or_else(|| self.new_conversation());
        self.latest_turns
            .extend(fields.get("chatid").map(|id| (word(id), conversation)));
        conversation
    }

    /// `has_words` says that the row has no count elsewhere, so that what is no count here need not be a mistyped one.
    fn text_or_count<'v>(
        &mut self,
        fields: &Fields<'v>,
        role: Role,
        has_words: bool,
    ) -> (Option<&'v str>, Option<&'v Value>) {
        let Some(field) = fields.playing(role, self.columns) else {
            return (None, None);
        };
        let holds_text = &mut self.holds_text[role as usize];
        let text = field.value.as_str().filter(|_| !field.is_named_as_count());
        *holds_text |=
            text.is_some_and(|text| is_text(text) || has_words && token_count(text).is_err());
        match text {
            Some(text) if *holds_text => (Some(text), None),
            _ => (None, Some(field.value)),
        }
    }

    /// A request that repeats the messages of its session's last one is that conversation's next turn.
    fn chat_rows(&mut self, chat: &Chat, session: u64) -> Vec<Row> {
        let opening = || {
            if self.wants_turns {
                chat.turns()
            } else {
                Vec::from_iter(chat.last_request())
            }
        };
        if session == 0 {
            return opening();
        }
        let said = self
            .said
            .get(&session)
            .filter(|said| said.digest == chat.digest_of_first(said.messages));
        let next =
            said.and_then(|said| Some((vec![chat.turn_after(said.messages)?], said.conversation)));
        let is_shorter = self
            .said
            .get(&session)
            .is_some_and(|said| said.messages > chat.asked());
        self.chat_order += i64::from(next.is_some()) - i64::from(is_shorter);
        let (rows, conversation) = match next {
            Some(next) => next,
            None => (opening(), self.new_conversation()),
        };
        let (messages, digest) = (chat.asked(), chat.digest_of_first(chat.asked()));
        self.said.insert(
            session,
            Said {
                conversation,
                messages,
                digest,
            },
        );
        rows
    }

    /// `None` if the entry is no request.
    fn rows_of(&mut self, fields: &Fields, session: u64) -> Result<Option<Vec<Row>>> {
        let (input_text, input) = self.text_or_count(fields, Role::Input, false);
        let has_words = input_text.is_some() || input.is_none();
        let (output_text, output) = self.text_or_count(fields, Role::Output, has_words);
        let beside = fields
            .playing(Role::Input, self.columns)
            .map_or(Ok(0), |input| fields.beside_input(input))?;
        let prompt = fields.get("prompt").or(fields.get("prompttokenids"));
        let choice = fields.get("choices").map(|choices| &choices[0]);
        let reply = || {
            let logged = ["completion", "response"]
                .iter()
                .find_map(|name| fields.get(name)?.as_str());
            let text = output_text
                .or(logged)
                .or(choice.and_then(|choice| choice["text"].as_str()));
            text.map(str::to_owned)
                .or_else(|| generated(&choice?["message"]))
        };
        let plain = |prompt: &str| {
            Vec::from_iter(
                (!prompt.trim().is_empty())
                    .then(|| Row::opening(Written::prompt(prompt.to_owned(), reply()))),
            )
        };
        let (format, mut rows) = match (input_text, self.columns.input.is_some()) {
            (Some(prompt), true) => ("prompts", plain(prompt)),
            (None, true) => ("JSON of lengths", Vec::new()),
            _ if let Some(turns) = fields
                .get("conversations")
                .or(fields.get("conversation"))
                .filter(|turns| turns.is_array()) =>
            {
                let chat = Chat::sharegpt(turns, fields.get("system").and_then(Value::as_str))?;
                let unsent =
                    chat.answers().len().saturating_sub(1) * usize::from(!self.wants_turns);
                self.dataset.remark(
                    "later turns, which only `workload.conversations` sends",
                    unsent,
                );
                (
                    "ShareGPT",
                    if self.wants_turns {
                        chat.turns()
                    } else {
                        Vec::from_iter(chat.first_prompt())
                    },
                )
            }
            // Where the text is redacted, anything may stand in its place.
            _ if let Some(messages) = fields
                .get("messages")
                .filter(|messages| messages.is_array() || input.is_none()) =>
            {
                let mut chat = Chat::openai(
                    messages,
                    fields.beside("system", "messages"),
                    fields.get("tools"),
                )?;
                chat.answered_by(choice.map(|choice| &choice["message"]));
                self.dataset.remark(
                    "rows with images or sound, whose tokens only the server counts",
                    chat.has_media().into(),
                );
                if session != 0 && chat.is_redacted(count_in(input)? + beside) {
                    self.dataset.remark(REDACTED, 1);
                    ("a chat log", Vec::new())
                } else {
                    ("a chat log", self.chat_rows(&chat, session))
                }
            }
            _ if let Some(Value::Array(ids)) = prompt => ("token ids", vec![token_ids(ids)?]),
            _ if let Some(prompt) = prompt.and_then(Value::as_str).or(input_text) => {
                ("prompts", plain(prompt))
            }
            _ if input.is_some()
                || ["prompt", "messages", "conversations"]
                    .iter()
                    .any(|name| fields.has(name)) =>
            {
                ("JSON of lengths", Vec::new())
            }
            _ => return Ok(None),
        };
        if self.requests == 0 {
            self.dataset.format = format;
        }
        let mut last = rows.pop().unwrap_or_default();
        if let Some(ids) = fields.get("hashids").filter(|_| last.text.is_none()) {
            (last.blocks, last.block_tokens) = (
                traces::blocks(ids, None)?,
                count_in(fields.get("blocksize"))? as f32,
            );
            self.in_ms = !fields.has("chatid");
        }

        self.count_tokens(&mut last, fields, count_in(input)? + beside, output)?;
        rows.push(last);
        Ok(Some(rows))
    }

    fn count_tokens(
        &self,
        last: &mut Row,
        fields: &Fields,
        input: u32,
        output: Option<&Value>,
    ) -> Result<()> {
        // A request's cap is only a bound on its answer, so it counts where nothing else gives the length.
        let (stated, cap) = (
            count_in(output)?,
            fields
                .get("maxtokens")
                .or(fields.get("maxcompletiontokens")),
        );
        (last.input, last.output) = (
            input.max(last.input),
            if output.is_some_and(|count| !count.is_null()) {
                stated
            } else if last.output > 0 {
                last.output
            } else {
                count_in(cap)?
            },
        );
        last.cached = count_in(
            fields
                .playing(Role::Cached, self.columns)
                .map(|field| field.value),
        )?;
        if let Some(text) = last.text.as_mut().filter(|_| stated > 0) {
            text.reply = None;
        }
        Ok(())
    }
}

/// Other ids are sent in their place, with the same lengths and shared prefixes, since these may be another model's.
fn token_ids(ids: &[Value]) -> Result<Row> {
    let ids: Option<Vec<u64>> = ids.iter().map(Value::as_u64).collect();
    let ids = ids.context("a list as `prompt` must hold token ids; give one prompt in each row")?;
    Ok(Row {
        input: ids.len() as u32,
        blocks: chained(&ids, ID_BLOCK_TOKENS),
        block_tokens: ID_BLOCK_TOKENS as f32,
        ..Row::default()
    })
}
