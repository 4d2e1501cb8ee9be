//! What sets one candidate apart from another.

use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

use super::flags;
use crate::domain::{Candidate, Departure};

impl Candidate {
    /// The value of a key of the sweep, swept or not. It is null where it is left to vLLM.
    pub fn setting(&self, key: &str) -> Value {
        match key.strip_prefix("env.") {
            Some(name) => self.env.get(name).cloned().into(),
            None if key == "model" => self.model.as_str().into(),
            None => self.flags.get(key).cloned().unwrap_or_default(),
        }
    }

    /// Its settings that differ from those of `other`.
    pub fn changes_from(&self, other: &Candidate) -> IndexMap<String, Value> {
        let variables = self
            .env
            .keys()
            .chain(other.env.keys())
            .map(|name| format!("env.{name}"));
        let flags = self.flags.keys().chain(other.flags.keys()).cloned();
        let keys: IndexSet<String> = ["model".to_owned()]
            .into_iter()
            .chain(flags)
            .chain(variables)
            .collect();
        let changed = keys
            .into_iter()
            .filter(|key| self.setting(key) != other.setting(key));
        changed
            .map(|key| {
                let value = self.setting(&key);
                (key, value)
            })
            .collect()
    }

    pub fn has_plain_kv(&self) -> bool {
        self.flags
            .get(flags::KV_DTYPE)
            .is_none_or(|dtype| flags::PLAIN_KV_DTYPES.iter().any(|plain| dtype == plain))
    }

    /// Equal for candidates whose answers differ only by rounding.
    pub fn answers(&self) -> [Value; 5] {
        flags::CHANGES_ANSWERS.map(|key| {
            let value = self.setting(key);
            let is_plain = value == "auto" || (key == flags::KV_DTYPE && self.has_plain_kv());
            if is_plain { Value::Null } else { value }
        })
    }

    pub fn departure_from(&self, baseline: &Candidate) -> Departure {
        let mut answers = self.answers().into_iter().zip(baseline.answers());
        Departure {
            lossy: answers.any(|(own, usual)| !own.is_null() && own != usual),
            changes: self.changes_from(baseline).len(),
        }
    }

    /// Where no candidate is the baseline, one model or revision is as good as another.
    pub fn departure_without_baseline(&self) -> Departure {
        let mut answers = flags::CHANGES_ANSWERS.into_iter().zip(self.answers());
        let narrows = |key| {
            [flags::QUANTIZATION, flags::KV_DTYPE].contains(&key) && self.swept.contains_key(key)
        };
        let is_change = |(key, value): &(&String, &Value)| *key != "label" && !value.is_null();
        Departure {
            lossy: answers.any(|(key, value)| narrows(key) && !value.is_null()),
            changes: self.swept.iter().filter(is_change).count(),
        }
    }
}
