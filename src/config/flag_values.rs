//! One of an engine's flags in one form, however its value was typed.

use anyhow::Result;
use serde_json::Value;

use super::node::{Kind, Node};
use super::secret_signs::{credential_in, holds_password};
use super::{references, units};
use crate::domain::Flags;
use crate::domain::text;
use crate::engine::Engine;
use crate::engine::Knob;
use crate::engine::Takes;

/// One flag as its setting's name and value.
pub fn setting(engine: &dyn Engine, typed: &str, node: &Node) -> Result<(String, Value)> {
    let (name, negated) = engine.resolve(typed);
    let spelled = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
    if name.is_empty() || !name.chars().all(spelled) {
        return Err(node.error(format!(
            "`{typed}` is not the name of a flag; write one `flag: value` on each line"
        )));
    }
    if let Some(own) = engine.counterpart(&name).filter(|_| !node.is_null()) {
        return Err(node.error(format!(
            "`{name}` does not carry over to {}, which has {own}; give each engine its own flag, under `servers` or in a \
             map of the sweep that names its `server`",
            engine.contract().name
        )));
    } else if let Some((knob, on)) = engine.as_switch(&name, node.text().unwrap_or_default().trim())
    {
        return Ok((knob.to_string(), on.into()));
    }
    let value = match value(engine, &name, negated, node)? {
        Value::Bool(on) => Value::Bool(on != negated),
        Value::Null => Value::Null,
        _ if negated => return Err(node.expected("true or false")),
        value => value,
    };
    let field = name.rsplit_once('.').map_or("", |(_, field)| field);
    let credential = credential_in(field, &value)
        .or(holds_password(&text::word(&value)).then_some("the password"));
    if let Some(key) = credential {
        return Err(node.error(format!(
            "`{key}` in `{name}` would be stored with the results; export it, and write \"${{NAME}}\" there"
        )));
    }
    Ok((name, value))
}

fn value(engine: &dyn Engine, name: &str, negated: bool, node: &Node) -> Result<Value> {
    let is_counted = name == Knob::MaxSeqs.key() || Knob::among(Knob::PARALLELISM, name).is_some();
    let typed = node.text().unwrap_or_default();
    let (text, takes) = (typed.trim(), engine.takes(name));
    let is_switch = match takes {
        Some(takes) => matches!(takes, Takes::Switch | Takes::Bare),
        None => {
            negated
                || ["true", "false"].contains(&text.to_lowercase().as_str())
                || engine
                    .contract()
                    .switch_prefixes
                    .iter()
                    .any(|prefix| name.starts_with(prefix))
        }
    };
    match &node.kind {
        _ if node.is_null() => Ok(Value::Null),
        _ if is_counted
            || name == Knob::Memory.key()
            || Knob::among(Knob::SIZES, name).is_some() =>
        {
            amount(name, node)
        }
        Kind::List(items)
            if items.is_empty() && matches!(takes, Some(Takes::List | Takes::Repeated)) =>
        {
            Ok(Value::Null)
        }
        // vLLM splits these at commas, and keeps each part as text.
        Kind::List(items) if name.ends_with('+') => items
            .iter()
            .map(|item| item.text().map(Value::from))
            .collect(),
        Kind::Scalar(_) if name.ends_with('+') => Ok(typed.split(',').collect()),
        Kind::Scalar(_) if is_switch && let Some(on) = units::switch(text) => Ok(on.into()),
        _ if is_switch && takes.is_some() => {
            Err(node.expected("true or false, or on a command line nothing"))
        }
        Kind::List(_) if takes == Some(Takes::Value) => {
            Err(node.error(format!("`{name}` takes one value, but has several")))
        }
        Kind::Scalar(Value::String(_)) if text.starts_with('{') => match serde_json::from_str(text)
        {
            Ok(object) => Ok(object),
            Err(error) if takes == Some(Takes::Json) => Err(node.error(format!(
                "not valid JSON ({error}); it may also be written as a YAML map"
            ))),
            Err(_) => Ok(typed.into()),
        },
        Kind::Scalar(Value::String(_)) if name.contains('.') => Ok(field_value(&typed)),
        Kind::Scalar(Value::String(_)) => Ok(number_or_text(&typed)),
        Kind::List(items)
            if takes == Some(Takes::List) || (takes.is_none() && !name.contains('.')) =>
        {
            let item = |item: &Node| {
                item.text()
                    .map_or(item.json(), |text| number_or_text(&text))
            };
            Ok(items.iter().map(item).collect())
        }
        _ => Ok(node.json()),
    }
}

/// Only a number that prints back the same becomes one, so that a revision such as 1e5 stays as typed.
fn number_or_text(text: &str) -> Value {
    match text.parse::<serde_json::Number>() {
        Ok(number) if number.to_string() == text => Value::Number(number),
        _ => text.into(),
    }
}

/// A dotted flag's value as vLLM reads it, so that it means the same inside a whole JSON value.
fn field_value(text: &str) -> Value {
    match serde_json::from_str(text) {
        Ok(Value::String(_) | Value::Null) => text.into(),
        Ok(value) => value,
        Err(_) => text::size(text).map_or(text.into(), Value::from),
    }
}

/// A flag that servetune computes with. A variable in it is read now, because the ranking depends on it.
fn amount(name: &str, node: &Node) -> Result<Value> {
    let typed = node.text()?;
    let text = references::whole_value(typed.trim()).map_err(|error| node.error(error))?;
    let node = node.with(Kind::Scalar(text.as_str().into()));
    let whole = |wanted: &str, read: fn(&str) -> Option<u64>| {
        node.read(wanted, |text| {
            read(text)
                .filter(|n| (1..1 << 50).contains(n))
                .map(Value::from)
        })
    };
    match Knob::among([Knob::MaxLen, Knob::Memory], name) {
        Some(Knob::MaxLen) if ["-1", "auto"].contains(&text.as_str()) => Ok("auto".into()),
        Some(Knob::Memory) if text.eq_ignore_ascii_case("auto") => Ok("auto".into()),
        Some(Knob::Memory) => node.read("a share such as 0.9 or 90%, or `auto`", |text| {
            let share = text
                .strip_suffix('%')
                .map_or(units::number(text), |percent| {
                    Some(units::number(percent)? / 100.0)
                });
            share
                .filter(|share| *share > 0.0 && *share <= 1.0)
                .map(|share| crate::domain::text::significant(share, 6).into())
        }),
        _ if Knob::among(Knob::SIZES, name).is_some() => whole(
            "a whole number above zero, such as 8192, 8K or 8k",
            units::count,
        ),
        _ => whole("a whole number above zero", |text| {
            units::number(text)
                .and(units::count(text))
                .filter(|count| *count <= 1 << 20)
        }),
    }
}

/// Lays `upper` over `lower`. A whole JSON value replaces dotted keys, and a dotted key goes inside a whole value,
/// because vLLM would let the dotted keys replace it.
pub fn overlay(lower: &mut Flags, upper: &Flags) {
    for (name, value) in upper {
        let parts: Vec<&str> = name.split('.').collect();
        match lower
            .get_mut(parts[0])
            .filter(|whole| parts.len() > 1 && whole.is_object())
        {
            Some(whole) => set_field(whole, &parts[1..], value),
            None => {
                lower.retain(|other, _| {
                    !other
                        .strip_prefix(name.as_str())
                        .is_some_and(|rest| rest.starts_with('.'))
                });
                lower.insert(name.clone(), value.clone());
            }
        }
    }
    lower.retain(|_, value| !value.is_null());
}

fn set_field(target: &mut Value, path: &[&str], value: &Value) {
    if !target.is_object() {
        *target = Value::Object(serde_json::Map::new());
    }
    match (path, target.as_object_mut()) {
        ([last], Some(object)) if value.is_null() => drop(object.shift_remove(*last)),
        ([last], Some(object)) => match last.strip_suffix('+') {
            Some(list) => {
                let list = object.entry(list).or_insert(Value::Null);
                *list = [&*list, value]
                    .into_iter()
                    .filter_map(Value::as_array)
                    .flatten()
                    .cloned()
                    .collect();
            }
            None => drop(object.insert((*last).to_owned(), value.clone())),
        },
        ([first, rest @ ..], Some(object)) => {
            set_field(object.entry(*first).or_insert(Value::Null), rest, value)
        }
        _ => {}
    }
}
