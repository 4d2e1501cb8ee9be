//! One server configuration to be measured.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{EngineName, Variant, text};

/// Flags by canonical name, without dashes in front.
pub type Flags = IndexMap<String, Value>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    /// Made from the swept values alone, and safe as a folder name.
    pub id: String,
    pub model: String,
    /// Its name under `servers`, in a sweep that has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<String>,
    #[serde(default, skip_serializing_if = "EngineName::is_default")]
    pub engine: EngineName,
    /// What sets this candidate apart: flags, `model`, `env.NAME` and `label`.
    pub swept: IndexMap<String, Value>,
    /// Every flag of its command line.
    pub flags: Flags,
    pub env: IndexMap<String, String>,
    /// Why vLLM would refuse it.
    pub invalid: Option<String>,
    /// Whether the others' gain is stated against this one.
    pub baseline: bool,
    #[serde(rename = "departure")]
    pub diff: BaselineDiff,
    /// Present if `sweep: auto` added it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// The reference run's winner, where the sweep no longer lists it. It is measured, and cannot win.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub only_compared: bool,
}

/// How far a candidate is from the baseline, or else from the flags that all candidates share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BaselineDiff {
    /// Whether it may change the model's answers.
    pub lossy: bool,
    /// Whether it takes another engine, release or image.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub other_server: bool,
    pub changes: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// The id of the candidate that it is a change of, and what was seen there that called for the change.
    pub parent: String,
    pub why: String,
    /// The limits that vLLM takes where the flags give none. Knowing them lets it share a start with any other limits.
    pub defaults: Variant,
}

impl Candidate {
    /// The value of a knob or of another key of the sweep, swept or not. It is null where it is left to the engine.
    pub fn setting(&self, key: impl AsRef<str>) -> Value {
        match (key.as_ref(), key.as_ref().strip_prefix("env.")) {
            (_, Some(name)) => self.env.get(name).cloned().into(),
            ("model", _) => self.model.as_str().into(),
            ("server", _) => self.server.clone().into(),
            (flag, _) => self.flags.get(flag).cloned().unwrap_or_default(),
        }
    }

    /// Null removes a flag or a variable.
    pub fn set(&mut self, key: impl AsRef<str>, value: impl Into<Value>) {
        match (
            key.as_ref(),
            key.as_ref().strip_prefix("env."),
            value.into(),
        ) {
            (_, Some(name), Value::Null) => drop(self.env.shift_remove(name)),
            (_, Some(name), value) => drop(self.env.insert(name.to_owned(), text::word(&value))),
            ("model", _, value) => self.model = text::word(&value),
            (flag, _, Value::Null) => drop(self.flags.shift_remove(flag)),
            (flag, _, value) => drop(self.flags.insert(flag.to_owned(), value)),
        }
    }

    pub fn has(&self, flag: impl AsRef<str>) -> bool {
        self.flags.contains_key(flag.as_ref())
    }

    pub fn number(&self, flag: impl AsRef<str>) -> Option<u64> {
        self.flags.get(flag.as_ref())?.as_u64()
    }

    pub fn switch(&self, flag: impl AsRef<str>) -> Option<bool> {
        self.flags.get(flag.as_ref())?.as_bool()
    }

    pub fn word(&self, flag: impl AsRef<str>) -> Option<String> {
        self.flags.get(flag.as_ref()).map(text::word)
    }

    /// A name that follows from its flags, made different from those of other servers' candidates.
    pub fn with_server_in(&self, name: &str) -> String {
        match &self.server {
            Some(server) => format!("{server}_{name}"),
            None => name.to_owned(),
        }
    }

    pub fn is_lossy(&self) -> bool {
        self.diff.lossy
    }

    /// The swept value of a key; a key that this candidate does not sweep counts as null.
    pub fn swept_value(&self, key: &str) -> &Value {
        self.swept.get(key).unwrap_or(&Value::Null)
    }
}

/// Its parent first. A parent always stands before its child.
pub fn ancestors(candidates: &[Candidate], index: usize) -> impl Iterator<Item = usize> {
    let parent = |index: &usize| {
        let id = &candidates[*index].origin.as_ref()?.parent;
        candidates[..*index]
            .iter()
            .position(|other| other.id == *id)
    };
    std::iter::successors(parent(&index), parent)
}
