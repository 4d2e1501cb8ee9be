//! vLLM's completion and chat routes.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use super::engine::Engine;
use super::request::{
    Rejection, Request, VOCABULARY, bad_request, check_length, engine_dead, token,
};
use crate::domain::mix;
use crate::workload::Api;

pub async fn generate(engine: Arc<Engine>, api: Api, body: Bytes) -> Result<Response, Rejection> {
    let options = &engine.options;
    let mut request = Request::parse(&body)?;
    let (salt, mut prompt) = (request.salt(&engine)?, request.tokens(&engine)?);
    let (length, context) = (prompt.len() as u32, options.context);
    let asked = request
        .max_completion_tokens
        .or(request.max_tokens)
        .unwrap_or(if api == Api::Chat { context } else { 16 });
    // Like vLLM 0.35, it cuts the output to what the context leaves, and says nothing.
    let allowed = asked.min(context.saturating_sub(length));
    check_length(prompt.len() + 1, context)?;
    if prompt.is_empty() || asked == 0 {
        return Err(bad_request(
            "The prompt cannot be empty, and max_tokens must be at least 1.",
        ));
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
    prompt.extend(std::iter::repeat_n(token("word"), output as usize));
    let mut tokens = engine.submit(&prompt, output, salt, request.priority);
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
            _ => format!(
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
