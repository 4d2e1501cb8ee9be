//! vLLM's flags in one form, however they were typed.

use anyhow::Result;
use serde_json::Value;

use super::node::{Kind, Node};
use super::units;
use crate::domain::Flags;
use crate::vllm::flags;
use crate::vllm::flags::setting_name;

/// One flag as its setting's name and value.
pub fn setting(typed: &str, node: &Node) -> Result<(String, Value)> {
    let (name, setting) = (flags::canonical_name(typed), setting_name(typed));
    let spelled = |c: char| c.is_ascii_alphanumeric() || "-_.+".contains(c);
    if setting.is_empty() || !name.chars().all(spelled) {
        return Err(node.error(format!(
            "`{typed}` is not the name of a flag; write one `flag: value` on each line"
        )));
    }
    let value = match value(&name, node)? {
        Value::Bool(on) if name != setting => Value::Bool(!on),
        Value::Null => Value::Null,
        _ if name != setting => return Err(node.expected("true or false")),
        value => value,
    };
    Ok((setting, value))
}

fn value(name: &str, node: &Node) -> Result<Value> {
    let whole = |wanted: &str, read: fn(&str) -> Option<u64>| {
        node.read(wanted, |text| {
            read(text)
                .filter(|n| (1..1 << 50).contains(n))
                .map(Value::from)
        })
    };
    let text = node.text().unwrap_or_default();
    let text = text.trim();
    match &node.kind {
        _ if node.is_null() => Ok(Value::Null),
        _ if name == flags::MAX_LEN && ["-1", "auto"].contains(&text) => Ok("auto".into()),
        _ if flags::SIZES.contains(&name) => whole(
            "a whole number above zero, such as 8192, 8K or 8k",
            units::count,
        ),
        _ if name == flags::MAX_SEQS || flags::PARALLELISM.contains(&name) => {
            whole("a whole number above zero", |text| {
                units::number(text)
                    .and(units::count(text))
                    .filter(|count| *count <= 1 << 20)
            })
        }
        _ if name == flags::MEMORY && text.eq_ignore_ascii_case("auto") => Ok("auto".into()),
        _ if name == flags::MEMORY => node.read("a share such as 0.9 or 90%, or `auto`", |text| {
            let share = text
                .strip_suffix('%')
                .map_or(units::number(text), |percent| {
                    Some(units::number(percent)? / 100.0)
                });
            share
                .filter(|share| *share > 0.0 && *share <= 1.0)
                .map(|share| crate::domain::text::significant(share, 6).into())
        }),
        Kind::Scalar(Value::String(_)) if text.starts_with('{') => serde_json::from_str(text)
            .map_err(|error| {
                node.error(format!(
                    "not valid JSON ({error}); it may also be written as a YAML map"
                ))
            }),
        Kind::Scalar(Value::String(_)) => {
            let is_switch = flags::SWITCH_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix))
                || ["true", "false"].contains(&text.to_lowercase().as_str());
            // Only a number that prints back the same becomes one, so that a revision such as 1e5 stays as typed.
            let number = text
                .parse::<serde_json::Number>()
                .ok()
                .filter(|number| number.to_string() == text);
            let switch = if is_switch { units::switch(text) } else { None };
            Ok(switch
                .map(Value::Bool)
                .or(number.map(Value::Number))
                .unwrap_or_else(|| text.into()))
        }
        Kind::List(items) => items.iter().map(|item| value("", item)).collect(),
        _ => Ok(node.json()),
    }
}

/// Flags written as a command line, as a map.
pub fn as_map(node: &Node) -> Result<Node> {
    if node.is_null() || matches!(node.kind, Kind::Map(_)) {
        return Ok(node.clone());
    }
    let stray = |_| {
        node.error(
            "expected flags as typed after `vllm serve MODEL`, such as --max-model-len \
             4096, or a map of them",
        )
    };
    let words: Vec<String> = match &node.kind {
        // A list may hold "--flag value" in one item.
        Kind::List(items) => items
            .iter()
            .map(|item| {
                if item.text()?.starts_with('-') {
                    item.words()
                } else {
                    Ok(vec![item.text()?])
                }
            })
            .collect::<Result<Vec<_>>>()?
            .concat(),
        _ => node.words()?,
    };
    let mut entries: Vec<(String, Node)> = Vec::new();
    for (name, values) in flags::split_words(&words).map_err(stray)? {
        let mut values: Vec<Node> = values
            .into_iter()
            .map(|value| node.with(Kind::Scalar(value.into())))
            .collect();
        let value = match values.len() {
            0 => node.with(Kind::Scalar(true.into())),
            1 => values.remove(0),
            _ => node.with(Kind::List(values)),
        };
        // On a command line the last of repeated flags wins.
        entries.retain(|(other, _)| setting_name(other) != setting_name(&name));
        entries.push((name, value));
    }
    Ok(node.with(Kind::Map(entries)))
}

pub fn read_flags(node: &Node) -> Result<Flags> {
    let mut flags = Flags::new();
    for (typed, node) in as_map(node)?.entries()? {
        let (name, value) = setting(typed, node)?;
        if flags
            .insert(name.clone(), value.clone())
            .is_some_and(|earlier| earlier != value)
        {
            return Err(node.error(format!(
                "`{name}` is set twice, to different values; keep one"
            )));
        }
    }
    Ok(flags)
}

/// Lays `upper` over `lower`. A whole JSON value replaces dotted keys, and a dotted key goes inside a whole value,
/// because vLLM would let the dotted keys replace it.
pub fn overlay(lower: &mut Flags, upper: &Flags) {
    for (name, value) in upper {
        let parts: Vec<&str> = name.split('.').collect();
        match lower
            .get_mut(parts[0])
            .filter(|whole| parts.len() > 1 && whole.is_object() && !name.ends_with('+'))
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
        ([last], Some(object)) => drop(object.insert((*last).to_owned(), value.clone())),
        ([first, rest @ ..], Some(object)) => {
            set_field(object.entry(*first).or_insert(Value::Null), rest, value)
        }
        _ => {}
    }
}
