//! One server configuration to be measured.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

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
}

impl Candidate {
    pub fn number(&self, flag: &str) -> Option<u64> {
        self.flags.get(flag).and_then(Value::as_u64)
    }

    pub fn switch(&self, flag: &str) -> Option<bool> {
        self.flags.get(flag).and_then(Value::as_bool)
    }

    /// The swept value of a key; a key that this candidate does not sweep counts as null.
    pub fn swept_value(&self, key: &str) -> &Value {
        self.swept.get(key).unwrap_or(&Value::Null)
    }
}
