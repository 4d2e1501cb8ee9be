//! vLLM's flags: their names, their values and their place on a command line.

use serde_json::Value;

use crate::domain::Flags;

pub const MAX_SEQS: &str = "max-num-seqs";
pub const MAX_TOKENS: &str = "max-num-batched-tokens";
pub const MAX_LEN: &str = "max-model-len";
pub const MEMORY: &str = "gpu-memory-utilization";
pub const PARALLELISM: [&str; 4] = [
    "tensor-parallel-size",
    "pipeline-parallel-size",
    "data-parallel-size",
    "prefill-context-parallel-size",
];

pub const TENSOR_PARALLEL: &str = "tensor-parallel-size";
pub const SERVED_NAME: &str = "served-model-name";
pub const DOWNLOAD_DIR: &str = "download-dir";
pub const REVISION: &str = "revision";
pub const TOKENIZER: &str = "tokenizer";
/// Every flag of `vllm serve`, separated by white space.
pub const ALL: &str = include_str!("flags.txt");

/// Flags for which vLLM reads `8k` and `8K`.
pub const SIZES: [&str; 4] = [
    MAX_TOKENS,
    MAX_LEN,
    "kv-cache-memory-bytes",
    "max-num-scheduled-tokens",
];

/// In other flags, `off` or `no` may be an ordinary value.
pub const SWITCH_PREFIXES: [&str; 8] = [
    "enable-", "disable-", "enforce-", "trust-", "skip-", "async-", "use-", "no-",
];

/// Each server gets a free port on loopback, whatever a production file says.
pub const RESERVED: [&str; 6] = [
    "host",
    "port",
    "uds",
    "ssl-keyfile",
    "ssl-certfile",
    "ssl-ca-certs",
];

/// These go to the server as variables, because a command line is public.
pub const SECRET: [(&str, &str); 2] = [
    ("api-key", super::variables::API_KEY),
    ("hf-token", "HF_TOKEN"),
];

/// Swept keys that change what the model answers.
pub const CHANGES_ANSWERS: [&str; 5] = [
    "model",
    "quantization",
    "kv-cache-dtype",
    "dtype",
    "revision",
];

const SHORT_NAMES: [(&str, &str); 9] = [
    ("tp", "tensor-parallel-size"),
    ("pp", "pipeline-parallel-size"),
    ("dp", "data-parallel-size"),
    ("pcp", "prefill-context-parallel-size"),
    ("dcp", "decode-context-parallel-size"),
    ("ep", "enable-expert-parallel"),
    ("q", "quantization"),
    ("cc", "compilation-config"),
    ("O", "optimization-level"),
];

/// Flags that are off unless given, and whose `--no-` form some releases refuse.
const WITHOUT_NEGATION: [&str; 4] = [
    "disable-log-stats",
    "disable-log-requests",
    "headless",
    "aggregate-engine-logging",
];

/// One spelling for a flag: no leading dashes, and `-` for `_` up to the first dot, as vLLM reads it.
pub fn canonical_name(typed: &str) -> String {
    let typed = typed.trim().trim_start_matches('-');
    let (head, tail) = typed.split_at(typed.find('.').unwrap_or(typed.len()));
    let long = SHORT_NAMES
        .iter()
        .find(|(short, _)| *short == head)
        .map(|(_, long)| (*long).to_owned());
    long.unwrap_or_else(|| head.replace('_', "-").to_lowercase()) + tail
}

/// The setting that a flag controls: `no-X` and `X` are one.
pub fn setting_name(typed: &str) -> String {
    let name = canonical_name(typed);
    name.strip_prefix("no-").map_or(name.clone(), str::to_owned)
}

/// A whole number as vLLM reads it: `8k` is 8,000 and `8K` is 8,192.
pub fn size(text: &str) -> Option<u64> {
    let text = text.trim();
    let (number, suffix) =
        text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let power = ["k", "m", "g"]
        .iter()
        .position(|unit| unit.eq_ignore_ascii_case(suffix))
        .map(|index| index as u32 + 1);
    match power {
        None if suffix.is_empty() => number.parse().ok(),
        None => None,
        Some(power) if suffix.chars().all(char::is_uppercase) => number
            .trim()
            .parse::<u64>()
            .ok()?
            .checked_mul(1024u64.pow(power)),
        Some(power) => {
            let scaled = number.trim().parse::<f64>().ok()? * 1000f64.powi(power as i32);
            (0.0..1e18)
                .contains(&scaled)
                .then_some(scaled.round() as u64)
        }
    }
}

/// A value as one word of a command line or one cell of a table.
pub fn word(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "default".to_owned(),
        other => other.to_string(),
    }
}

/// The name under which a switch is turned off, if it needs turning off.
pub fn negation(name: &str) -> Option<String> {
    (!WITHOUT_NEGATION.contains(&name)).then(|| format!("no-{name}"))
}

pub fn command_words(flags: &Flags) -> Vec<String> {
    let mut words = Vec::new();
    for (name, value) in flags {
        match value {
            Value::Null => {}
            // A dotted key sets a field of a JSON flag, which always takes a value.
            _ if name.contains('.') => words.extend([format!("--{name}"), word(value)]),
            Value::Bool(true) => words.push(format!("--{name}")),
            Value::Bool(false) => words.extend(negation(name).map(|name| format!("--{name}"))),
            Value::Array(items) => {
                words.push(format!("--{name}"));
                words.extend(items.iter().map(word));
            }
            Value::String(text) if text.starts_with('-') => words.push(format!("--{name}={text}")),
            _ => words.extend([format!("--{name}"), word(value)]),
        }
    }
    words
}

/// Splits words as typed after `vllm serve MODEL` into flags and their raw values.
///
/// Fails with the first word that belongs to no flag.
pub fn split_words(words: &[String]) -> Result<Vec<(String, Vec<String>)>, String> {
    let mut flags: Vec<(String, Vec<String>)> = Vec::new();
    for word in words {
        if let Some(level) = word
            .strip_prefix("-O")
            .filter(|level| level.parse::<u8>().is_ok())
        {
            flags.push(("O".to_owned(), vec![level.to_owned()]));
        } else if word.starts_with('-') && word.parse::<f64>().is_err() {
            match word.split_once('=') {
                Some((name, value)) => flags.push((name.to_owned(), vec![value.to_owned()])),
                None => flags.push((word.clone(), Vec::new())),
            }
        } else {
            flags
                .last_mut()
                .ok_or_else(|| word.clone())?
                .1
                .push(word.clone());
        }
    }
    Ok(flags)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_vllm() {
        let read = ["8k", "8K", "1.5k", "1.5K", "2M", "12", "k", "8kb", "-1"].map(size);
        assert_eq!(
            read,
            [
                Some(8000),
                Some(8192),
                Some(1500),
                None,
                Some(2 << 20),
                Some(12),
                None,
                None,
                None
            ]
        );
    }

    #[test]
    fn underscores_survive_after_a_dot() {
        assert_eq!(
            canonical_name("--compilation_config.pass_config"),
            "compilation-config.pass_config"
        );
        assert_eq!(canonical_name("-tp"), "tensor-parallel-size");
    }
}
