//! What makes two candidates the same server, and what sets one apart from another.

use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::Knob;
use crate::domain::{BaselineDiff, Candidate};

/// The values of `Knob::KvType` that lose nothing.
const PLAIN_KV_TYPES: [&str; 4] = ["auto", "float16", "bfloat16", "bf16"];

impl Candidate {
    /// The keys whose values change what the model answers.
    pub const CHANGES_ANSWERS: [&str; 5] = [
        "model",
        Knob::Quantization.key(),
        Knob::KvType.key(),
        Knob::Dtype.key(),
        Knob::Revision.key(),
    ];

    /// Equal for candidates that give the engine the same model, variables and flags, but for the flags that `ignores` picks.
    pub fn identity(&self, ignores: impl Fn(&str) -> bool) -> String {
        let mut flags = self.flags.clone();
        flags.retain(|name, _| !ignores(name));
        let mut all = json!([self.model, self.env, flags]);
        if self.server.is_some() || !self.engine.is_default() {
            all = json!([all, self.server, self.engine]);
        }
        all.sort_all_objects();
        all.to_string()
    }

    /// Whether the two have the same `identity`, found without writing it.
    pub fn is_same_but_for(&self, other: &Candidate, ignores: impl Fn(&str) -> bool) -> bool {
        let mut names = self.flags.keys().chain(other.flags.keys());
        (&self.model, &self.server, self.engine) == (&other.model, &other.server, other.engine)
            && self.env == other.env
            && names.all(|name| ignores(name) || self.flags.get(name) == other.flags.get(name))
    }

    pub fn is_same(&self, other: &Candidate) -> bool {
        self.is_same_but_for(other, |_| false)
    }

    pub fn same_apart_from_limits(&self, other: &Candidate) -> bool {
        self.is_same_but_for(other, Knob::is_batch_limit)
    }

    /// Whether the two put the same weights on each GPU.
    pub fn has_same_weights(&self, other: &Candidate) -> bool {
        use Knob::*;
        let without_effect = [MaxSeqs, MaxTokens, MaxLen, Memory, KvType, PrefixCaching];
        self.is_same_but_for(other, |key| Knob::among(without_effect, key).is_some())
    }

    /// Its settings that differ from those of `other`.
    pub fn changes_from(&self, other: &Candidate) -> IndexMap<String, Value> {
        let variables = self.env.keys().chain(other.env.keys());
        let mut keys = IndexSet::from(["server", "model"].map(str::to_owned));
        keys.extend(self.flags.keys().chain(other.flags.keys()).cloned());
        keys.extend(variables.map(|name| format!("env.{name}")));
        keys.retain(|key| self.setting(key) != other.setting(key));
        keys.iter()
            .map(|key| (key.clone(), self.setting(key)))
            .collect()
    }

    pub fn has_plain_kv(&self) -> bool {
        let given = self.word(Knob::KvType);
        given.is_none_or(|given| PLAIN_KV_TYPES.contains(&given.as_str()))
    }

    /// Equal for candidates whose answers differ only by rounding.
    pub fn answers(&self) -> [Value; 5] {
        Candidate::CHANGES_ANSWERS.map(|key| {
            let value = self.setting(key);
            let is_plain = value == "auto" || (key == Knob::KvType.key() && self.has_plain_kv());
            if is_plain { Value::Null } else { value }
        })
    }

    /// Whether it has to show under `quality` that it answers as well as today's.
    pub fn needs_score(&self) -> bool {
        self.diff.lossy || self.diff.other_server
    }

    pub fn diff_from(&self, baseline: &Candidate) -> BaselineDiff {
        let mut answers = self.answers().into_iter().zip(baseline.answers());
        BaselineDiff {
            lossy: baseline.diff.lossy
                || answers.any(|(own, usual)| !own.is_null() && own != usual),
            other_server: baseline.diff.other_server || self.server != baseline.server,
            changes: self.changes_from(baseline).len(),
        }
    }

    /// Where no candidate is the baseline, one model or revision is as good as another, and the server of `first` is today's.
    pub fn diff_without_baseline(&self, first: &Candidate) -> BaselineDiff {
        let other_server = self.server != first.server;
        let mut answers = Candidate::CHANGES_ANSWERS.into_iter().zip(self.answers());
        let narrows = |key| {
            Knob::among([Knob::Quantization, Knob::KvType], key).is_some()
                && (self.swept.contains_key(key)
                    || (other_server && self.setting(key) != first.setting(key)))
        };
        let is_change = |(key, value): &(&String, &Value)| *key != "label" && !value.is_null();
        BaselineDiff {
            lossy: answers.any(|(key, value)| narrows(key) && !value.is_null()),
            other_server,
            changes: self.swept.iter().filter(is_change).count(),
        }
    }
}
