//! Logged messages, in OpenAI's form or ShareGPT's, as the turns of a conversation.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::fields::Fields;
use super::row::{Messages, Row, Text, Written};
use crate::domain::digest;
use crate::domain::text;

pub struct Chat {
    /// In OpenAI's form.
    messages: Vec<Value>,
    tools: Option<Value>,
}

fn is_answer(message: &Value) -> bool {
    message["role"] == "assistant"
}

fn content(message: &Value) -> String {
    match &message["content"] {
        Value::Array(parts) => parts
            .iter()
            .filter_map(|part| part["text"].as_str())
            .collect(),
        other => other.as_str().unwrap_or_default().to_owned(),
    }
}

/// Its content and its calls. Templates leave the reasoning of earlier answers out of the prompt.
fn words(message: &Value) -> String {
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    let functions = calls
        .map(|call| &call["function"])
        .chain(message.get("function_call"));
    let calls = functions
        .flat_map(|function| [&function["name"], &function["arguments"]])
        .filter(|part| !part.is_null());
    let parts = [content(message)].into_iter().chain(calls.map(text::word));
    parts
        .filter(|part| !part.is_empty())
        .collect::<Vec<_>>()
        .join("\n")
}

/// All that the model wrote for an answer.
pub fn generated(message: &Value) -> Option<String> {
    let reasoning = message["reasoning_content"]
        .as_str()
        .or(message["reasoning"].as_str());
    let parts = [reasoning.unwrap_or_default().to_owned(), words(message)];
    Some(parts.join("\n").trim().to_owned()).filter(|words| !words.is_empty())
}

fn joined(messages: &[Value]) -> String {
    messages.iter().map(words).collect::<Vec<_>>().join("\n")
}

fn listed(messages: &[Value]) -> String {
    messages
        .iter()
        .map(|message| format!(",{message}"))
        .collect()
}

impl Chat {
    /// Anthropic's form has `system` beside the messages, and calls and their results among the parts of a content.
    pub fn openai(messages: &Value, system: Option<&Value>, tools: Option<&Value>) -> Result<Chat> {
        let mut messages = messages
            .as_array()
            .cloned()
            .context("`messages` must be a list")?;
        ensure!(
            messages.iter().all(|message| message["role"].is_string()),
            "each message needs a `role`"
        );
        let system = system.filter(|system| {
            system.is_array() || system.as_str().is_some_and(|text| !text.is_empty())
        });
        if let Some(system) = system.filter(|_| {
            messages
                .first()
                .is_none_or(|first| first["role"] != "system")
        }) {
            messages.insert(0, json!({"role": "system", "content": system}));
        }
        let contents = messages
            .iter_mut()
            .filter_map(|message| message.get_mut("content")?.as_array_mut());
        for part in contents.flatten() {
            let text = match part["type"].as_str() {
                Some("tool_use") => part["input"].to_string(),
                Some("tool_result") => content(part),
                _ => continue,
            };
            *part = json!({"type": "text", "text": text});
        }
        let tools = tools.filter(|tools| tools.as_array().is_some_and(|tools| !tools.is_empty()));
        Ok(Chat {
            messages,
            tools: tools.cloned(),
        })
    }

    pub fn sharegpt(turns: &Value, system: Option<&str>) -> Result<Chat> {
        let system = system.filter(|text| !text.is_empty());
        let mut messages: Vec<Value> = system
            .iter()
            .map(|text| json!({"role": "system", "content": text}))
            .collect();
        for turn in turns.as_array().context("`conversations` must be a list")? {
            let fields = Fields::of(turn.as_object().context("each turn must be an object")?);
            let text = |names: [&str; 2]| names.iter().find_map(|name| fields.get(name)?.as_str());
            let role = match text(["from", "role"])
                .unwrap_or_default()
                .to_lowercase()
                .as_str()
            {
                "system" => "system",
                "human" | "user" | "tool" | "observation" => "user",
                "gpt" | "assistant" => "assistant",
                // The many other names for a model, or for people, take turns.
                _ if messages.last().is_some_and(|last| last["role"] == "user") => "assistant",
                _ => "user",
            };
            messages.push(
                json!({"role": role, "content": text(["value", "content"]).unwrap_or_default()}),
            );
        }
        Ok(Chat {
            messages,
            tools: None,
        })
    }

    /// For a log that keeps the answer apart from the request.
    pub fn answered_by(&mut self, answer: Option<&Value>) {
        if !self.messages.last().is_some_and(is_answer) {
            self.messages
                .extend(answer.filter(|answer| is_answer(answer)).cloned());
        }
    }

    pub fn has_media(&self) -> bool {
        let mut parts = self
            .messages
            .iter()
            .filter_map(|message| message["content"].as_array())
            .flatten();
        parts.any(|part| !part["text"].is_string())
    }

    /// The places of the answers that the model gave to something.
    pub fn answers(&self) -> Vec<usize> {
        let is_reply = |place: &usize| {
            let (asked, message) = (&self.messages[place - 1], &self.messages[*place]);
            is_answer(message) && !is_answer(asked) && asked["role"] != "system"
        };
        (1..self.messages.len()).filter(is_reply).collect()
    }

    fn reply(&self, place: usize) -> Option<String> {
        generated(self.messages.get(place)?)
    }

    /// All before the first answer, as one plain prompt.
    pub fn first_prompt(&self) -> Option<Row> {
        let end = *self.answers().first()?;
        Some(Row::opening(Written::prompt(
            joined(&self.messages[..end]),
            self.reply(end),
        )))
    }

    /// The request that was logged: a closing message by the assistant is its answer.
    pub fn last_request(&self) -> Option<Row> {
        let end = self.asked();
        (end > 0).then(|| Row::opening(self.request(0, end)))
    }

    /// The number of messages in that request.
    pub fn asked(&self) -> usize {
        self.messages.len() - usize::from(self.messages.last().is_some_and(is_answer))
    }

    /// Whether it is far too short to have had so many tokens.
    pub fn is_redacted(&self, tokens: u32) -> bool {
        let tools = self
            .tools
            .as_ref()
            .map_or(0, |tools| tools.to_string().len());
        !self.has_media() && tokens as usize > 100 + tools + joined(&self.messages).len()
    }

    /// Tells whether another request begins with the same messages.
    pub fn digest_of_first(&self, messages: usize) -> Option<u64> {
        Some(digest(joined(self.messages.get(..messages)?).as_bytes()))
    }

    /// The request that was logged, as the turn after one of `messages` messages and its answer.
    pub fn turn_after(&self, messages: usize) -> Option<Row> {
        let end = self.asked();
        (messages + 1 < end && is_answer(&self.messages[messages])).then(|| Row {
            text: Some(Box::new(self.request(messages + 1, end))),
            ..Row::default()
        })
    }

    /// One request for each answer, and one more if the log ends with a question.
    pub fn turns(&self) -> Vec<Row> {
        let mut ends = self.answers();
        ends.extend(
            self.messages
                .last()
                .is_some_and(|last| !is_answer(last))
                .then_some(self.messages.len()),
        );
        let starts = [0].into_iter().chain(ends.iter().map(|end| end + 1));
        let turn = |(start, end): (usize, &usize)| {
            let text = self.request(start, *end);
            // An empty answer is the one token that ends it.
            let output = u32::from(*end < self.messages.len() && text.reply.is_none());
            let row = if start == 0 {
                Row::opening(text)
            } else {
                Row {
                    text: Some(Box::new(text)),
                    ..Row::default()
                }
            };
            Row { output, ..row }
        };
        starts.zip(&ends).map(turn).collect()
    }

    fn request(&self, start: usize, end: usize) -> Written {
        const MARK: &str = "\u{f8ff}start\u{f8ff}";
        let (mut sent, mut prompt) = (Messages::default(), joined(&self.messages[start..end]));
        if start == 0 {
            let mut first = self.messages[0].clone();
            match &mut first["content"] {
                Value::Array(parts) => parts.insert(0, json!({"type": "text", "text": MARK})),
                other => *other = format!("{MARK}{}", other.as_str().unwrap_or_default()).into(),
            }
            let rendered = format!("[{first}{}", listed(&self.messages[1..end]));
            let (before, after) = rendered.split_once(MARK).unwrap_or_default();
            (sent.before, sent.after) = (before.to_owned(), after.to_owned());
            if let Some(tools) = &self.tools {
                (sent.tools, prompt) =
                    (format!(r#","tools":{tools}"#), format!("{tools}\n{prompt}"));
            }
        } else {
            sent.after = listed(&self.messages[start..end]);
        }
        if let Some(answer) = self.messages.get(end) {
            sent.answer = generated(answer).unwrap_or_default();
            // The server's answer stands for the arguments, and the next turn needs only the ids.
            let hollow = |call: &Value| json!({"id": call["id"], "type": "function", "function": {"name": call["function"]["name"], "arguments": "{}"}});
            let calls = answer["tool_calls"]
                .as_array()
                .filter(|calls| !calls.is_empty());
            sent.calls.extend(calls.map(|calls| {
                format!(
                    r#","tool_calls":{}"#,
                    calls.iter().map(hollow).collect::<Value>()
                )
            }));
        }
        Written {
            sent: Text::Messages(Box::new(sent)),
            prompt,
            reply: self.reply(end),
            messages: end + 1,
        }
    }
}
