//! One server configuration to be measured.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Variant;

/// Flags by canonical name, without dashes in front.
pub type Flags = IndexMap<String, Value>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    /// Made from the swept values alone, and safe as a folder name.
    pub id: String,
    pub model: String,
    /// What sets this candidate apart: flags, `model`, `env.NAME` and `label`.
    pub swept: IndexMap<String, Value>,
    /// Every flag of its command line.
    pub flags: Flags,
    pub env: IndexMap<String, String>,
    /// Why vLLM would refuse it.
    pub invalid: Option<String>,
    /// Whether the others' gain is stated against this one.
    pub baseline: bool,
    pub departure: Departure,
    /// Present if `sweep: auto` added it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// The reference run's winner, where the sweep no longer lists it. It is measured, and cannot win.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub only_compared: bool,
}

/// How far a candidate is from the baseline, or else from the flags that all candidates share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Departure {
    /// Whether it may change the model's answers.
    pub lossy: bool,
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
    pub fn number(&self, flag: &str) -> Option<u64> {
        self.flags.get(flag).and_then(Value::as_u64)
    }

    pub fn switch(&self, flag: &str) -> Option<bool> {
        self.flags.get(flag).and_then(Value::as_bool)
    }

    pub fn is_lossy(&self) -> bool {
        self.departure.lossy
    }

    /// The swept value of a key; a key that this candidate does not sweep counts as null.
    pub fn swept_value(&self, key: &str) -> &Value {
        self.swept.get(key).unwrap_or(&Value::Null)
    }
}
