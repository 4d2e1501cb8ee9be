//! A request as the simulator reads it, its tokenizer, and vLLM's ways of refusing.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};

use super::engine::Engine;
use crate::domain::mix;

pub const VOCABULARY: u32 = 262_144;
/// Tokens that the simulated chat template puts before each message, and after the last.
const TEMPLATE_TOKENS: usize = 4;
/// Whatever its size.
const IMAGE_TOKENS: usize = 256;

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
    tools: Option<Value>,
    add_special_tokens: Option<bool>,
    cache_salt: String,
    pub max_tokens: Option<u32>,
    pub max_completion_tokens: Option<u32>,
    pub min_tokens: u32,
    pub ignore_eos: bool,
    pub stream: bool,
    pub stream_options: Value,
    pub priority: i64,
    /// Of embeddings and reranking.
    pub input: Value,
    pub query: String,
    pub documents: Vec<String>,
}

/// A status, and vLLM's message for it.
pub struct Rejection(pub StatusCode, pub String);

impl Rejection {
    pub fn body(&self) -> Value {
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

pub fn bad_request(message: impl Into<String>) -> Rejection {
    Rejection(StatusCode::BAD_REQUEST, message.into())
}

pub fn check_length(tokens: usize, context: u32) -> Result<(), Rejection> {
    if tokens > context as usize {
        return Err(bad_request(format!(
            "This model's maximum context length is {context} tokens. However, your prompt contains at least {tokens} input tokens."
        )));
    }
    Ok(())
}

pub fn engine_dead() -> Rejection {
    Rejection(
        StatusCode::INTERNAL_SERVER_ERROR,
        "EngineCore encountered an issue. See stack trace (above) for the root cause.".to_owned(),
    )
}

pub fn hash(text: &str) -> u64 {
    text.bytes().fold(0, |hash, byte| mix(hash, byte.into()))
}

/// The simulated tokenizer makes one token of each word.
pub fn words(text: &str) -> Vec<u32> {
    text.split_whitespace().map(token).collect()
}

pub fn token(word: &str) -> u32 {
    (hash(word) % u64::from(VOCABULARY)) as u32
}

fn message_tokens(message: &Value) -> Vec<u32> {
    let part = |part: &Value| match part["image_url"]["url"].as_str() {
        Some(image) => vec![token(image); IMAGE_TOKENS],
        None => words(part["text"].as_str().unwrap_or_default()),
    };
    let mut tokens = vec![if message["role"] == "assistant" { 3 } else { 2 }; TEMPLATE_TOKENS];
    tokens.extend(
        message["content"]
            .as_array()
            .into_iter()
            .flatten()
            .flat_map(part),
    );
    tokens.extend(message["content"].as_str().into_iter().flat_map(words));
    tokens.extend(
        message
            .get("tool_calls")
            .iter()
            .flat_map(|calls| words(&calls.to_string())),
    );
    tokens
}

impl Request {
    /// What sets its blocks in the cache apart from those of equal prompts.
    pub fn salt(&self, engine: &Engine) -> Result<u64, Rejection> {
        let options = &engine.options;
        match &self.model {
            Some(adapter) if options.adapters.contains(adapter) => {
                Ok(mix(hash(&self.cache_salt), hash(adapter)))
            }
            Some(model) if !options.names.contains(model) => Err(Rejection(
                StatusCode::NOT_FOUND,
                format!(
                    "The model `{model}` does not exist. Valid aliases: {}.",
                    options.names.join(", ")
                ),
            )),
            _ => Ok(hash(&self.cache_salt)),
        }
    }

    pub fn parse(body: &[u8]) -> Result<Request, Rejection> {
        serde_json::from_slice(body).map_err(|error| bad_request(error.to_string()))
    }

    /// Text gets BOS before it.
    pub fn tokens(&mut self, engine: &Engine) -> Result<Vec<u32>, Rejection> {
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
                let tools = self
                    .tools
                    .iter()
                    .flat_map(|tools| words(&tools.to_string()));
                Ok(tools
                    .chain(self.messages.iter().flat_map(message_tokens))
                    .chain([3; TEMPLATE_TOKENS])
                    .collect())
            }
        }
    }
}
