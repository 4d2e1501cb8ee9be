//! From a candidate's flags to SGLang's.

use serde_json::Value;

use super::names;
use crate::domain::{Flags, text::word};
use crate::engine::{Knob, Takes};

/// The methods of `Knob::Speculation` that SGLang has, with its names for them.
pub const METHODS: [(&str, &str); 5] = [
    ("mtp", "NEXTN"),
    ("eagle", "EAGLE"),
    ("eagle3", "EAGLE3"),
    ("draft_model", "STANDALONE"),
    ("ngram", "NGRAM"),
];
/// The knobs for which another name is not enough.
const TRANSLATED: [Knob; 11] = {
    use Knob::*;
    [
        Eager,
        ChunkedPrefill,
        MaxTokens,
        MaxSeqs,
        TensorParallel,
        DataParallel,
        ExpertParallel,
        Speculation,
        KvType,
        MaxLen,
        ServedName,
    ]
};
pub const SPECULATION_FIELDS: [&str; 3] = ["method", "model", "num_speculative_tokens"];

/// How many words name the program, if they show it to be SGLang.
pub fn program_length(words: &[String]) -> Option<usize> {
    let is_program = |word: &str| word.rsplit('/').next() == Some("sglang");
    let last = (0..words.len()).find(|&place| {
        words[place] == "sglang.launch_server"
            || (words[place] == "serve" && place > 0 && is_program(&words[place - 1]))
    })?;
    Some(last + 1)
}

pub fn algorithm(config: &Value) -> Option<&'static str> {
    let (_, name) = METHODS
        .iter()
        .find(|(method, _)| config["method"] == *method)?;
    Some(name)
}

/// One chain of drafts, which is verified together with the token before it.
fn speculation(config: &Value) -> Vec<(&'static str, Value)> {
    let drafts = config["num_speculative_tokens"].as_u64();
    let chain = drafts.filter(|_| config["method"] != "ngram");
    vec![
        ("speculative-algorithm", algorithm(config).into()),
        ("speculative-draft-model-path", config["model"].clone()),
        ("speculative-num-steps", chain.into()),
        ("speculative-eagle-topk", chain.map(|_| 1).into()),
        (
            "speculative-num-draft-tokens",
            drafts.map(|it| it.saturating_add(1)).into(),
        ),
    ]
}

/// Under SGLang's own names. Flags that have them already stay as they are.
pub fn spelled(flags: &Flags) -> Flags {
    let size = |knob: Knob| flags.get(knob.key()).and_then(Value::as_u64).unwrap_or(1);
    let is = |knob: Knob, on: bool| flags.get(knob.key()) == Some(&on.into());
    // Ranks that share experts lie within SGLang's tensor-parallel group, and divide its limits among them.
    let sharing = if is(Knob::ExpertParallel, true) {
        size(Knob::DataParallel)
    } else {
        1
    };
    let group = size(Knob::TensorParallel).saturating_mul(sharing);
    let mut own = Flags::new();
    for (key, value) in flags {
        let of_all = || {
            value
                .as_u64()
                .map_or(value.clone(), |each| each.saturating_mul(sharing).into())
        };
        let name = names::own_name(key);
        let made = match Knob::among(TRANSLATED, key) {
            _ if let Some(flag) = names::opposite(key) => vec![(flag, (*value == false).into())],
            Some(Knob::Eager) => vec![
                ("disable-decode-cuda-graph", value.clone()),
                ("disable-prefill-cuda-graph", value.clone()),
            ],
            Some(Knob::ChunkedPrefill) => vec![(
                "chunked-prefill-size",
                (*value == false).then_some(-1).into(),
            )],
            Some(Knob::MaxTokens) if is(Knob::ChunkedPrefill, false) => {
                vec![("max-prefill-tokens", value.clone())]
            }
            Some(Knob::MaxSeqs | Knob::MaxTokens) => vec![(name, of_all())],
            Some(Knob::TensorParallel) if sharing > 1 => Vec::new(),
            Some(Knob::DataParallel) if sharing > 1 => {
                vec![("tp-size", group.into()), ("attn-dp-size", sharing.into())]
            }
            Some(Knob::ExpertParallel) => {
                vec![("ep-size", (*value == true).then_some(group).into())]
            }
            Some(Knob::Speculation) => speculation(value),
            Some(Knob::KvType) if value == "fp8" => vec![(name, "fp8_e4m3".into())],
            // The model's own context is its default.
            Some(Knob::MaxLen) if value == "auto" => Vec::new(),
            Some(Knob::ServedName) => vec![(name, value.get(0).unwrap_or(value).clone())],
            _ => vec![(name, value.clone())],
        };
        let is_said = |(name, value): &(&str, Value)| {
            !value.is_null() && (*value != false || names::OWN.takes(name) == Some(Takes::Switch))
        };
        own.extend(
            made.into_iter()
                .filter(is_said)
                .map(|(name, value)| (name.to_owned(), value)),
        );
    }
    own
}

pub fn words(flags: &Flags) -> Vec<String> {
    let each = spelled(flags)
        .into_iter()
        .map(|(name, value)| match (&value, word(&value)) {
            (Value::Bool(true), _) => vec![format!("--{name}")],
            (Value::Bool(false), _) => vec![format!("--no-{name}")],
            (Value::Array(items), _) if names::OWN.takes(&name) != Some(Takes::Value) => {
                [format!("--{name}")]
                    .into_iter()
                    .chain(items.iter().map(word))
                    .collect()
            }
            (Value::String(_), text) if text.starts_with('-') => vec![format!("--{name}={text}")],
            (_, text) => vec![format!("--{name}"), text],
        });
    each.flatten().collect()
}

pub fn config_file(
    model: &str,
    flags: &Flags,
    fill: &dyn Fn(&str) -> String,
) -> anyhow::Result<String> {
    let mut entries = Flags::from([(names::own_name(Knob::Model.key()).to_owned(), model.into())]);
    let filled = |value: &Value| match value {
        Value::String(_) | Value::Object(_) => fill(&word(value)).into(),
        _ => value.clone(),
    };
    for (name, value) in spelled(flags) {
        let items = value
            .as_array()
            .map(|items| items.iter().map(filled).collect());
        entries.insert(name, items.unwrap_or_else(|| filled(&value)));
    }
    Ok(serde_saphyr::to_string(&entries)?)
}
