//! Request bodies. All rendering and tokenising is done beforehand; making a body only copies slices, so memory
//! follows the requests in flight however long the run.

use std::io::Write;

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

use super::dataset::{Row, Text};
use super::draws::{Drawn, Workload};
use super::spec::Api;
use super::vocabulary::{OPENER, Vocabulary};
use crate::domain::mix;

const POOL_TOKENS: usize = 1 << 15;

#[derive(Clone, Debug)]
pub struct PromptStyle {
    pub vocabulary: Vocabulary,
    /// Tokens that the server counts beyond the words sent: the opener, BOS, a chat template.
    pub overhead: u32,
}

pub struct Bodies {
    workload: Workload,
    api: Api,
    words: bool,
    overhead: u32,
    /// Everything before the number of tokens to generate.
    head: Vec<u8>,
    /// Random tokens as they stand in a body. The first `distinct` all differ.
    pool: Vec<u8>,
    offsets: Vec<u32>,
    distinct: u64,
    /// Tokens that spell out a key, so that prompts with different keys differ within their first block.
    stamp_tokens: u32,
}

impl Bodies {
    pub fn new(workload: &Workload, model: &str, style: &PromptStyle) -> Bodies {
        let api = workload.api();
        let mut fields = Map::new();
        fields.insert("model".to_owned(), model.into());
        fields.insert("stream".to_owned(), true.into());
        fields.insert("stream_options".to_owned(), json!({"include_usage": true}));
        if workload.spec.ignore_eos {
            fields.insert("ignore_eos".to_owned(), true.into());
        }
        fields.extend(workload.spec.extra_body.clone());
        fields.retain(|_, value| !value.is_null());
        let mut head = Value::Object(fields).to_string().into_bytes();
        head.pop();
        head.extend(
            if api == Api::Chat {
                r#","max_completion_tokens":"#
            } else {
                r#","max_tokens":"#
            }
            .bytes(),
        );

        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let mut tokens = style.vocabulary.rendered();
        tokens.shuffle(&mut rng);
        let (mut pool, mut offsets) = (Vec::new(), vec![0]);
        for place in 0..POOL_TOKENS {
            pool.extend(
                tokens
                    .get(place)
                    .unwrap_or_else(|| &tokens[rng.random_range(0..tokens.len())])
                    .bytes(),
            );
            offsets.push(pool.len() as u32);
        }
        let distinct = tokens.len().clamp(2, POOL_TOKENS) as u64;
        Bodies {
            workload: workload.clone(),
            api,
            words: matches!(style.vocabulary, Vocabulary::Words(_)),
            overhead: style.overhead,
            head,
            pool,
            offsets,
            distinct,
            stamp_tokens: (1u64 << 36).ilog(distinct) + 1,
        }
    }

    /// `trial` keys the shared prefixes, and `serial` the request's own tokens. Both must be new each time.
    pub fn body(&self, drawn: &Drawn, trial: u64, serial: u64) -> Vec<u8> {
        let row = drawn
            .row
            .and_then(|index| self.workload.dataset()?.rows.get(index));
        let mut body = Vec::with_capacity(
            self.head.len() + 96 + drawn.shape.input as usize * (self.pool.len() / POOL_TOKENS + 1),
        );
        body.extend(&self.head);
        // Writing to a vector cannot fail.
        let _ = write!(body, "{}", drawn.shape.output);
        let pass = mix(trial, drawn.pass.into());
        match (
            row.and_then(|row| row.text.as_deref()),
            self.api,
            self.words,
        ) {
            (Some(text), ..) => self.put_text(&mut body, text, pass),
            (None, Api::Completions, false) => {
                body.extend(br#","prompt":"#);
                let first_separator = body.len();
                self.put_tokens(&mut body, drawn, row, (trial, pass, serial));
                body[first_separator] = b'[';
                body.extend(b"]}");
            }
            (None, api, _) => {
                let (open, close) = enclosure(api);
                body.extend(open.bytes().chain(OPENER.bytes()));
                self.put_tokens(&mut body, drawn, row, (trial, pass, serial));
                body.extend(close.bytes());
            }
        }
        body
    }

    fn put_tokens(
        &self,
        body: &mut Vec<u8>,
        drawn: &Drawn,
        row: Option<&Row>,
        (trial, pass, serial): (u64, u64, u64),
    ) {
        let mut left = drawn.shape.input.saturating_sub(self.overhead).max(1);
        // Unless prompts are meant to be identical, each keeps room to differ from the others.
        let own = if drawn.prefix < drawn.shape.input {
            (drawn.shape.input - drawn.prefix).min(self.stamp_tokens)
        } else {
            0
        };
        let shared = drawn.prefix.min(left.saturating_sub(own));
        self.put_run(body, mix(trial, u64::from(drawn.shape.group) << 32), shared);
        left -= shared;
        for block in row.iter().flat_map(|row| &row.blocks) {
            let tokens = left.min(row.map_or(0, |row| row.block_tokens as u32));
            self.put_run(body, mix(pass, *block), tokens);
            left -= tokens;
        }
        self.put_run(body, serial, left);
    }

    /// The first `count` tokens of the endless sequence that belongs to `key`.
    fn put_run(&self, body: &mut Vec<u8>, key: u64, count: u32) {
        let mut digits = key;
        for _ in 0..count.min(self.stamp_tokens) {
            body.extend(self.slice((digits % self.distinct) as usize, 1));
            digits /= self.distinct;
        }
        let mut left = count.saturating_sub(self.stamp_tokens) as usize;
        let mut start = mix(key, 0) as usize % POOL_TOKENS;
        while left > 0 {
            let taken = left.min(POOL_TOKENS - start);
            body.extend(self.slice(start, taken));
            (left, start) = (left - taken, 0);
        }
    }

    fn slice(&self, start: usize, tokens: usize) -> &[u8] {
        &self.pool[self.offsets[start] as usize..self.offsets[start + tokens] as usize]
    }

    /// A dataset's own text, behind a tag that all of one pass share: real cache hits remain, and reuse brings none.
    fn put_text(&self, body: &mut Vec<u8>, text: &Text, pass: u64) {
        let (open, close) = match text {
            Text::Prompt(_) => enclosure(self.api),
            Text::Messages { .. } => (r#","messages":"#, "}"),
        };
        let (before, after) = text.json_around_start();
        body.extend(open.bytes().chain(before.bytes()));
        let _ = write!(body, "{:06} ", pass % 1_000_000);
        body.extend(after.bytes().chain(close.bytes()));
    }
}

fn enclosure(api: Api) -> (&'static str, &'static str) {
    match api {
        Api::Completions => (r#","prompt":""#, r#""}"#),
        Api::Chat => (r#","messages":[{"role":"user","content":""#, r#""}]}"#),
    }
}
