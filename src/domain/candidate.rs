//! One server configuration to be measured.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::flags::{self, Flags};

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

    pub fn chunks_prefill(&self) -> bool {
        self.switch("enable-chunked-prefill") != Some(false)
    }

    pub fn gpus(&self) -> u32 {
        let sizes = flags::PARALLELISM
            .iter()
            .filter_map(|flag| self.number(flag));
        sizes
            .fold(1u64, u64::saturating_mul)
            .clamp(1, u32::MAX.into()) as u32
    }

    /// Whether the memory utilisation is to be found by trying.
    pub fn finds_memory(&self) -> bool {
        self.flags
            .get(flags::MEMORY)
            .is_some_and(|value| value == "auto")
    }

    /// This candidate with `auto` replaced by a value.
    pub fn with_memory(&self, utilization: Option<f64>) -> Candidate {
        let mut resolved = self.clone();
        if let Some(utilization) = utilization {
            resolved
                .flags
                .insert(flags::MEMORY.to_owned(), utilization.into());
        }
        resolved
    }

    /// The swept value of a key; a key that this candidate does not sweep counts as null.
    pub fn swept_value(&self, key: &str) -> &Value {
        self.swept.get(key).unwrap_or(&Value::Null)
    }

    /// Whether the two differ in nothing but the sequence cap and the token budget.
    pub fn same_apart_from_limits(&self, other: &Candidate) -> bool {
        let covers = |a: &Candidate, b: &Candidate| {
            let mut others = a
                .flags
                .iter()
                .filter(|(name, _)| ![flags::MAX_SEQS, flags::MAX_TOKENS].contains(&name.as_str()));
            others.all(|(name, value)| b.flags.get(name) == Some(value))
        };
        self.model == other.model
            && self.env == other.env
            && covers(self, other)
            && covers(other, self)
    }
}
