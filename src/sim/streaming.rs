//! vLLM's completion and chat routes.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::engine::Engine;
use crate::domain::mix;
use crate::workload::Api;

const VOCABULARY: u32 = 262_144;
/// Tokens that the simulated chat template puts before each message, and after the last.
const TEMPLATE_TOKENS: usize = 4;

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Ids(Vec<u32>),
    Text(String),
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Request {
    model: Option<String>,
    prompt: Option<Prompt>,
    messages: Vec<Value>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    min_tokens: u32,
    ignore_eos: bool,
    stream: bool,
    stream_options: Value,
    cache_salt: String,
    add_special_tokens: Option<bool>,
}

/// A status, and vLLM's message for it.
pub struct Rejection(pub StatusCode, pub String);

impl Rejection {
    fn body(&self) -> Value {
        let kind = match self.0.as_u16() {
            400 => "BadRequestError",
            404 => "NotFoundError",
            503 => "ServiceUnavailableError",
            _ => "InternalServerError",
        };
        json!({"error": {"message": self.1, "type": kind, "param": null, "code": self.0.as_u16()}})
    }
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        (self.0, Json(self.body())).into_response()
    }
}

fn bad_request(message: impl Into<String>) -> Rejection {
    Rejection(StatusCode::BAD_REQUEST, message.into())
}

fn engine_dead() -> Rejection {
    Rejection(
        StatusCode::INTERNAL_SERVER_ERROR,
        "EngineCore encountered an issue. See stack trace (above) for the root cause.".to_owned(),
    )
}

fn hash(text: &str) -> u64 {
    text.bytes().fold(0, |hash, byte| mix(hash, byte.into()))
}

impl Request {
    pub fn parse(body: &[u8]) -> Result<Request, Rejection> {
        serde_json::from_slice(body).map_err(|error| bad_request(error.to_string()))
    }

    /// The simulated tokenizer makes one token of each word, and puts BOS first.
    pub fn tokens(&mut self, engine: &Engine) -> Result<Vec<u32>, Rejection> {
        let words = |text: &str| {
            text.split_whitespace()
                .map(|word| (hash(word) % u64::from(VOCABULARY)) as u32)
                .collect::<Vec<_>>()
        };
        let bos = vec![1; usize::from(self.add_special_tokens != Some(false))];
        match self.prompt.take() {
            Some(Prompt::Ids(ids)) => Ok(ids),
            _ if !engine.options.has_tokenizer => Err(bad_request(
                "Tokenizer not available when `skip_tokenizer_init=True`",
            )),
            Some(Prompt::Text(text)) => Ok([bos, words(&text)].concat()),
            None if self.messages.is_empty() => {
                Err(bad_request("Either prompt or messages must be provided."))
            }
            None => {
                let message = |message: &Value| {
                    let parts = message["content"]
                        .as_array()
                        .into_iter()
                        .flatten()
                        .filter_map(|part| part["text"].as_str());
                    let texts = parts.chain(message["content"].as_str());
                    [2; TEMPLATE_TOKENS]
                        .into_iter()
                        .chain(texts.flat_map(words))
                        .collect::<Vec<_>>()
                };
                Ok(self
                    .messages
                    .iter()
                    .flat_map(message)
                    .chain([3; TEMPLATE_TOKENS])
                    .collect())
            }
        }
    }
}

pub async fn generate(engine: Arc<Engine>, api: Api, body: Bytes) -> Result<Response, Rejection> {
    let options = &engine.options;
    let mut request = Request::parse(&body)?;
    if let Some(model) = request
        .model
        .as_ref()
        .filter(|model| !options.names.contains(model))
    {
        return Err(Rejection(
            StatusCode::NOT_FOUND,
            format!(
                "The model `{model}` does not exist. Valid aliases: {}.",
                options.names.join(", ")
            ),
        ));
    }
    let prompt = request.tokens(&engine)?;
    let (length, context) = (prompt.len() as u32, options.context);
    let asked = request
        .max_completion_tokens
        .or(request.max_tokens)
        .unwrap_or(if api == Api::Chat { context } else { 16 });
    // Like vLLM 0.35, it cuts the output to what the context leaves, and says nothing.
    let allowed = asked.min(context.saturating_sub(length));
    if prompt.is_empty() || asked == 0 {
        return Err(bad_request(
            "The prompt cannot be empty, and max_tokens must be at least 1.",
        ));
    } else if length >= context {
        return Err(bad_request(format!(
            "This model's maximum context length is {context} tokens. However, your \
             prompt contains at least {length} input tokens."
        )));
    } else if request.min_tokens > allowed {
        return Err(bad_request(format!(
            "min_tokens must be less than or equal to max_tokens={allowed}, got {}.",
            request.min_tokens
        )));
    } else if let Some(id) = prompt.iter().find(|id| **id >= VOCABULARY) {
        let error = bad_request(format!("Token id {id} is out of vocabulary"));
        return if request.stream {
            Ok(event_stream(Body::from(format!(
                "data: {}\n\ndata: [DONE]\n\n",
                error.body()
            ))))
        } else {
            Err(error)
        };
    }
    let queued =
        Some(engine.state()).map(|state| state.scheduler.running() + state.scheduler.waiting());
    if options.max_queued.is_some() && queued >= options.max_queued {
        return Err(Rejection(
            StatusCode::SERVICE_UNAVAILABLE,
            "The server is at its limit of queued requests.".to_owned(),
        ));
    }

    // A model left to itself stops somewhere in the second half of its allowance.
    let prompt_hash = prompt
        .iter()
        .fold(0, |hash, token| mix(hash, (*token).into()));
    let output = if request.ignore_eos {
        allowed
    } else {
        (allowed - (prompt_hash % u64::from(allowed / 2 + 1)) as u32)
            .max(request.min_tokens)
            .max(1)
    };
    let mut tokens = engine.submit(&prompt, hash(&request.cache_salt), output);
    let asks = |option: &str| request.stream_options[option] == true;
    let writer = Writer {
        api,
        head: format!(
            r#"{{"id":"cmpl-{prompt_hash:016x}","object":"{}","created":1798218496,"model":{},"choices":["#,
            if api == Api::Chat {
                "chat.completion.chunk"
            } else {
                "text_completion"
            },
            Value::from(options.names[0].as_str())
        ),
        word: if options.has_tokenizer { " word" } else { "" },
        prompt: length,
        output,
        finish: if output == allowed {
            r#""length""#
        } else {
            r#""stop""#
        },
        final_usage: asks("include_usage"),
        running_usage: asks("include_usage") && asks("continuous_usage_stats"),
    };
    if !request.stream {
        while tokens.recv().await.ok_or_else(engine_dead)? < output {}
        return Ok((
            [(header::CONTENT_TYPE, "application/json")],
            writer.chunk("message", output, output, true),
        )
            .into_response());
    }
    let events = futures_util::stream::unfold(
        (tokens, writer, Some(0)),
        async |(mut tokens, writer, sent)| {
            let sent = sent?;
            let (text, sent) = match tokens.recv().await {
                Some(total) => (
                    writer.events(sent, total),
                    Some(total).filter(|total| *total < writer.output),
                ),
                None => (
                    format!("data: {}\n\ndata: [DONE]\n\n", engine_dead().body()),
                    None,
                ),
            };
            Some((Ok::<_, Infallible>(text), (tokens, writer, sent)))
        },
    );
    Ok(event_stream(Body::from_stream(events)))
}

fn event_stream(body: Body) -> Response {
    (
        [(header::CONTENT_TYPE, "text/event-stream; charset=utf-8")],
        body,
    )
        .into_response()
}

struct Writer {
    api: Api,
    head: String,
    word: &'static str,
    prompt: u32,
    output: u32,
    finish: &'static str,
    final_usage: bool,
    running_usage: bool,
}

impl Writer {
    fn usage(&self, total: u32) -> String {
        format!(
            r#","usage":{{"prompt_tokens":{},"total_tokens":{},"completion_tokens":{total}}}"#,
            self.prompt,
            self.prompt + total
        )
    }

    /// `chat_field` is where a chat answer's content goes.
    fn chunk(&self, chat_field: &str, new: u32, total: u32, with_usage: bool) -> String {
        let (head, text) = (&self.head, self.word.repeat(new as usize));
        let finish = if total == self.output {
            self.finish
        } else {
            "null"
        };
        let usage = if with_usage {
            self.usage(total)
        } else {
            String::new()
        };
        match self.api {
            Api::Chat => format!(
                r#"{head}{{"index":0,"{chat_field}":{{"content":"{text}"}},"logprobs":null,"finish_reason":{finish},"token_ids":null}}]{usage}}}"#
            ),
            Api::Completions => format!(
                r#"{head}{{"index":0,"text":"{text}","logprobs":null,"finish_reason":{finish},"stop_reason":null,"prompt_token_ids":null,"token_ids":null}}]{usage}}}"#
            ),
        }
    }

    fn events(&self, sent: u32, total: u32) -> String {
        let mut events = format!(
            "data: {}\n\n",
            self.chunk("delta", total - sent, total, self.running_usage)
        );
        if sent == 0 && self.api == Api::Chat {
            let role = r#"{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}"#;
            events.insert_str(0, &format!("data: {}{role}]}}\n\n", self.head));
        }
        if total == self.output {
            events.extend(
                self.final_usage
                    .then(|| format!("data: {}]{}}}\n\n", self.head, self.usage(total))),
            );
            events.push_str("data: [DONE]\n\n");
        }
        events
    }
}
