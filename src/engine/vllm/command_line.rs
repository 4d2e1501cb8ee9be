//! From the words of a vLLM command to flags, and back.

use serde_json::Value;

use super::names;
use crate::domain::Flags;
use crate::domain::text::word;
use crate::engine::{Group, Takes};

/// How many words name the program, if they show it to be vLLM or the simulator.
pub fn program_length(words: &[String]) -> Option<usize> {
    let is_program = |word: &str| matches!(word.rsplit('/').next(), Some("vllm" | "sim"));
    let last = (0..words.len()).find(|&place| {
        words[place].starts_with("vllm.entrypoints.")
            || (words[place] == "serve" && (place == 0 || is_program(&words[place - 1])))
    })?;
    Some(last + 1)
}

/// One setting as vLLM is given it. Both the measured command and a config file are made of these.
fn groups(name: &str, value: &Value) -> Vec<Group> {
    let single = |text: String| {
        if text.starts_with('-') && text.parse::<f64>().is_err() {
            (format!("{name}={text}"), Vec::new())
        } else {
            (name.to_owned(), vec![text])
        }
    };
    // Some releases refuse the `--no-` form of this one.
    let has_opposite = names::takes(name) != Some(Takes::Bare) && name != "disable-log-requests";
    match (value, names::takes(name)) {
        (Value::Null, _) => Vec::new(),
        (Value::Array(items), _) if name.ends_with('+') => {
            vec![single(items.iter().map(word).collect::<Vec<_>>().join(","))]
        }
        _ if name.contains('.') => vec![single(word(value))],
        (Value::Bool(true), _) => vec![(name.to_owned(), Vec::new())],
        (Value::Bool(false), _) if has_opposite => vec![(format!("no-{name}"), Vec::new())],
        (Value::Bool(false), _) => Vec::new(),
        (Value::Array(items), Some(Takes::Repeated)) => {
            items.iter().map(|item| single(word(item))).collect()
        }
        (Value::Array(items), Some(Takes::List) | None) => {
            vec![(name.to_owned(), items.iter().map(word).collect())]
        }
        _ => vec![single(word(value))],
    }
}

pub fn words(flags: &Flags) -> Vec<String> {
    let groups = flags.iter().flat_map(|(name, value)| groups(name, value));
    groups
        .flat_map(|(name, values)| std::iter::once(format!("--{name}")).chain(values))
        .collect()
}

/// A file that `vllm serve --config` turns into the same words, each of which has passed through `fill`.
pub fn config_file(
    model: &str,
    flags: &Flags,
    fill: impl Fn(&str) -> String,
) -> anyhow::Result<String> {
    let scalar = |text: &String| match text.parse::<serde_json::Number>() {
        Ok(number) if number.to_string() == *text && !text.contains('e') => Value::Number(number),
        _ => text.as_str().into(),
    };
    let mut entries = Flags::from([("model".to_owned(), model.into())]);
    for (setting, value) in flags {
        let groups = groups(setting, value);
        for (name, values) in &groups {
            let values: Vec<String> = values.iter().map(|value| fill(value)).collect();
            let (key, value) = match &values[..] {
                [] => (name.clone(), true.into()),
                // A key cannot be repeated, but it can carry its value.
                [value] if groups.len() > 1 => (format!("{name}={value}"), true.into()),
                [value] => (name.clone(), scalar(value)),
                _ => (name.clone(), values.iter().map(scalar).collect()),
            };
            entries.insert(key, value);
        }
    }
    Ok(serde_saphyr::to_string(&entries)?)
}
