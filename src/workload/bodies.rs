//! Request bodies. All rendering and tokenising is done beforehand; making a body only copies slices, so memory
//! follows the requests in flight however long the run.

use std::io::Write;

use serde_json::{Map, Value, json};

use super::caller::{Caller, Drawn};
use super::dataset::{Messages, Row, Text};
use super::fitted::Workload;
use super::images::Album;
use super::spec::Api;
use super::tokens::Tokens;
use super::vocabulary::{OPENER, Vocabulary, escaped};
use crate::domain::mix;

#[derive(Clone, Debug)]
pub struct PromptStyle {
    pub vocabulary: Vocabulary,
    /// Tokens that the server counts beyond the words sent: the opener, BOS, a chat template.
    pub overhead: u32,
    /// The same for each later turn.
    pub turn_overhead: u32,
}

impl PromptStyle {
    pub fn bare(vocabulary: Vocabulary) -> PromptStyle {
        PromptStyle {
            vocabulary,
            overhead: 0,
            turn_overhead: 0,
        }
    }
}

/// Both must be new for each run.
#[derive(Clone, Copy, Debug)]
pub struct Keys {
    /// Keys the shared prefixes.
    pub trial: u64,
    /// Keys each caller's own tokens, once its number is added.
    pub first_serial: u64,
}

/// For one class of requests.
pub struct Bodies {
    pub workload: Workload,
    pub api: Api,
    pub carries_answers: bool,
    words: bool,
    overhead: u32,
    turn_overhead: u32,
    /// For each adapter, all fields but the prompt and the length of the answer.
    heads: Vec<Vec<u8>>,
    tokens: Tokens,
    album: Option<Album>,
}

fn head(workload: &Workload, model: &str) -> Vec<u8> {
    let mut fields = Map::from_iter([("model".to_owned(), model.into())]);
    if workload.spec.generates() {
        fields.insert("stream".to_owned(), true.into());
        fields.insert("stream_options".to_owned(), json!({"include_usage": true}));
        fields.extend(
            workload
                .spec
                .ignore_eos
                .then(|| ("ignore_eos".to_owned(), true.into())),
        );
    }
    // vLLM then puts the tools in the prompt, and needs no parser for calls.
    if workload
        .dataset()
        .is_some_and(|dataset| dataset.has_tools())
    {
        fields.insert("tool_choice".to_owned(), "none".into());
    }
    fields.extend(workload.spec.extra_body.clone());
    fields.retain(|_, value| !value.is_null());
    let mut head = Value::Object(fields).to_string().into_bytes();
    head.pop();
    head
}

fn put(body: &mut Vec<u8>, parts: &[&str]) {
    parts.iter().for_each(|part| body.extend(part.as_bytes()));
}

const ANSWER: &str = r#",{"role":"assistant","content":""#;

impl Bodies {
    pub fn new(workload: &Workload, model: &str, style: &PromptStyle) -> Bodies {
        let adapters = workload.spec.adapters.iter().map(|(name, _)| name.as_str());
        let models = adapters.chain(workload.spec.adapters.is_empty().then_some(model));
        Bodies {
            workload: workload.clone(),
            api: workload.api(),
            carries_answers: workload.carries_answers(),
            words: !matches!(style.vocabulary, Vocabulary::Ids(_)),
            overhead: style.overhead,
            turn_overhead: style.turn_overhead,
            heads: models.map(|model| head(workload, model)).collect(),
            tokens: Tokens::new(&style.vocabulary),
            album: workload.spec.images.as_ref().map(Album::new),
        }
    }

    /// For counting what the server adds to the words.
    pub fn without_images(self) -> Bodies {
        Bodies {
            album: None,
            ..self
        }
    }

    fn row(&self, drawn: &Drawn) -> Option<&Row> {
        self.workload.dataset()?.rows.get(drawn.row?)
    }

    /// The request of the caller's present turn.
    pub fn body(&self, caller: &Caller, keys: Keys) -> Vec<u8> {
        let (drawn, head) = (caller.drawn(), &self.heads[caller.drawn().adapter]);
        let mut whole =
            Vec::with_capacity(head.len() + 96 + self.tokens.bytes_of(drawn.shape.input));
        let (body, serial) = (&mut whole, keys.first_serial + caller.number);
        body.extend(head);
        // Writing to a vector cannot fail.
        let _ = match self.api {
            Api::Completions => write!(body, r#","max_tokens":{},"prompt":"#, drawn.shape.output),
            Api::Chat => write!(
                body,
                r#","max_completion_tokens":{},"messages":"#,
                drawn.shape.output
            ),
            Api::Embeddings => write!(body, r#","input":"#),
            Api::Rerank => write!(body, r#","query":"#),
        };
        let text = self.row(drawn).and_then(|row| row.text.as_deref());
        match (text.map(|text| &text.sent), self.api) {
            (Some(Text::Messages(_)), _) => self.put_logged(body, caller, keys.trial),
            (None, Api::Completions) if !self.words => {
                let first_separator = body.len();
                self.put_tokens(body, caller, keys);
                body[first_separator] = b'[';
                body.push(b']');
            }
            (_, Api::Chat) => self.put_chat(body, caller, keys),
            (_, Api::Rerank) => {
                let words = self.words_in(drawn.shape.input / self.workload.documents());
                self.put_string(body, serial, words / 2);
                put(body, &[r#","documents":"#]);
                self.put_documents(body, serial, words - words / 2);
            }
            _ if self.workload.documents() > 1 => self.put_documents(
                body,
                serial,
                self.words_in(drawn.shape.input / self.workload.documents()),
            ),
            _ => {
                body.push(b'"');
                self.put_opening(body, caller, keys);
                for turn in self.answered(caller) {
                    self.put_answer(body, caller, turn, serial);
                    self.put_addition(body, caller, turn + 1, serial);
                }
                body.push(b'"');
            }
        }
        body.push(b'}');
        whole
    }

    fn words_in(&self, tokens: u32) -> u32 {
        tokens.saturating_sub(self.overhead).max(1)
    }

    /// The earlier turns whose answers the request holds.
    fn answered(&self, caller: &Caller) -> std::ops::Range<usize> {
        0..if self.carries_answers { caller.turn } else { 0 }
    }

    fn put_string(&self, body: &mut Vec<u8>, key: u64, words: u32) {
        put(body, &["\"", OPENER]);
        self.tokens.put(body, key, words);
        body.push(b'"');
    }

    fn put_documents(&self, body: &mut Vec<u8>, serial: u64, words: u32) {
        for place in 0..self.workload.documents() {
            body.push(if place == 0 { b'[' } else { b',' });
            self.put_string(body, mix(serial, place.into()), words);
        }
        body.push(b']');
    }

    fn put_chat(&self, body: &mut Vec<u8>, caller: &Caller, keys: Keys) {
        let serial = keys.first_serial + caller.number;
        put(body, &[r#"[{"role":"user","content":"#]);
        if let Some(album) = &self.album {
            // The text comes first, so that a shared prefix can still hit.
            put(body, &[r#"[{"type":"text","text":""#]);
            self.put_opening(body, caller, keys);
            put(body, &[r#""}"#]);
            album.put(body, serial);
            put(body, &["]}"]);
        } else {
            body.push(b'"');
            self.put_opening(body, caller, keys);
            put(body, &[r#""}"#]);
        }
        for turn in self.answered(caller) {
            put(body, &[ANSWER]);
            self.put_answer(body, caller, turn, serial);
            put(body, &[r#""},{"role":"user","content":""#, OPENER]);
            self.put_addition(body, caller, turn + 1, serial);
            put(body, &[r#""}"#]);
        }
        body.push(b']');
    }

    /// The first prompt, as inside a JSON string.
    fn put_opening(&self, body: &mut Vec<u8>, caller: &Caller, keys: Keys) {
        let text = self.row(caller.drawn()).and_then(|row| row.text.as_deref());
        if let Some(Text::Prompt(prompt)) = text.map(|text| &text.sent) {
            put(body, &[&tag(keys.trial, caller.drawn()), prompt]);
        } else {
            put(body, &[OPENER]);
            self.put_tokens(body, caller, keys);
        }
    }

    /// One that the server did not give, before the trial or in a request that failed, is made up. So is one for which
    /// the next prompt has too little room.
    fn put_answer(&self, body: &mut Vec<u8>, caller: &Caller, turn: usize, serial: u64) {
        let (asked, next) = (caller.turns[turn].shape, caller.turns[turn + 1].shape);
        let room = next.input.saturating_sub(asked.input);
        if let Some(answer) = caller.answer_to(turn).filter(|_| room >= asked.output) {
            return put(body, &[&escaped(answer)]);
        }
        let opener = if self.api == Api::Chat { OPENER } else { "" };
        put(body, &[opener]);
        let words = (asked.output.min(room.saturating_sub(self.turn_overhead)))
            .saturating_sub(u32::from(!opener.is_empty()));
        self.tokens.put(body, mix(!serial, turn as u64), words);
    }

    /// What a later turn adds to the answer before it.
    fn put_addition(&self, body: &mut Vec<u8>, caller: &Caller, turn: usize, serial: u64) {
        let (previous, own) = (caller.turns[turn - 1].shape, caller.turns[turn].shape);
        let words = own
            .input
            .saturating_sub(previous.input + previous.output + self.turn_overhead);
        self.tokens.put(body, mix(serial, turn as u64), words);
    }

    fn put_tokens(&self, body: &mut Vec<u8>, caller: &Caller, keys: Keys) {
        let turn = caller.turn - self.answered(caller).len();
        let drawn = &caller.turns[turn];
        let (row, mut left) = (self.row(drawn), self.words_in(drawn.shape.input));
        // Unless prompts are meant to be identical, each keeps room to differ from the others.
        let own = drawn
            .shape
            .input
            .saturating_sub(drawn.prefix)
            .min(self.tokens.stamp);
        // What the server adds to a completion stands before it, and so is shared already.
        let added = self.overhead * u32::from(self.api == Api::Completions);
        let shared = drawn
            .prefix
            .saturating_sub(added)
            .min(left.saturating_sub(own));
        self.tokens.put(
            body,
            mix(keys.trial, u64::from(drawn.shape.group) << 32),
            shared,
        );
        left -= shared;
        let salt = caller.drawn().salt;
        let block_tokens = row.map_or(0, |row| row.block_tokens as u32);
        let shared_blocks = drawn.shape.shared.div_ceil(block_tokens.max(1));
        for (block, place) in row.iter().flat_map(|row| &row.blocks).zip(0..) {
            let tokens = left.min(block_tokens);
            let salt = if place < shared_blocks { 0 } else { salt };
            self.tokens.put(
                body,
                mix(pass_key(keys.trial, drawn) ^ salt, *block),
                tokens,
            );
            left -= tokens;
        }
        let serial = keys.first_serial + caller.number;
        let own_key = if turn == 0 {
            serial
        } else {
            mix(serial, turn as u64)
        };
        self.tokens.put(body, own_key ^ salt, left);
    }

    /// A log's own messages, with the server's answers in place of the logged ones.
    fn put_logged(&self, body: &mut Vec<u8>, caller: &Caller, trial: u64) {
        let logged = caller.turns[..=caller.turn]
            .iter()
            .filter_map(|drawn| self.row(drawn)?.messages());
        let logged: Vec<&Messages> = logged.collect();
        put(
            body,
            &[
                &logged[0].before,
                &tag(trial, caller.drawn()),
                &logged[0].after,
            ],
        );
        for (turn, pair) in logged.windows(2).enumerate() {
            let answer = caller.answer_to(turn).unwrap_or(&pair[0].answer);
            put(body, &[ANSWER, &escaped(answer)]);
            put(body, &["\"", &pair[0].calls, "}", &pair[1].after]);
        }
        put(body, &["]", &logged[0].tools]);
    }
}

fn pass_key(trial: u64, drawn: &Drawn) -> u64 {
    mix(mix(trial, drawn.pass), drawn.shape.class.into())
}

/// Stands before a dataset's own text, the same for all of one pass: real cache hits remain, and reuse brings none.
fn tag(trial: u64, drawn: &Drawn) -> String {
    format!("{:06} ", (pass_key(trial, drawn) ^ drawn.salt) % 1_000_000)
}
