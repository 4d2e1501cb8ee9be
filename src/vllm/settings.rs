//! What a candidate's flags make vLLM do.

use super::flags;
use crate::domain::Candidate;

/// vLLM captures CUDA graphs for steps of up to twice the sequence cap, and at most 512 tokens.
pub fn largest_graph(max_seqs: u64) -> u64 {
    max_seqs.saturating_mul(2).min(512)
}

impl Candidate {
    pub fn gpus(&self) -> u32 {
        let sizes = flags::PARALLELISM
            .iter()
            .filter_map(|flag| self.number(flag));
        sizes
            .fold(1u64, u64::saturating_mul)
            .clamp(1, u32::MAX.into()) as u32
    }

    pub fn chunks_prefill(&self) -> bool {
        self.switch("enable-chunked-prefill") != Some(false)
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

    /// Engines that each have the batching limits to themselves.
    pub fn ranks(&self) -> u64 {
        self.number("data-parallel-size").unwrap_or(1)
    }

    pub fn caches_prefixes(&self) -> bool {
        self.switch("enable-prefix-caching") != Some(false)
    }

    pub fn is_eager(&self) -> bool {
        self.switch("enforce-eager") == Some(true)
    }

    pub fn speculates(&self) -> bool {
        self.flags
            .keys()
            .any(|flag| flag.starts_with("speculative-config"))
    }

    pub fn has_dummy_weights(&self) -> bool {
        self.flags
            .get("load-format")
            .is_some_and(|format| format == "dummy")
    }

    /// Whether a chunk of the stream holds several steps' tokens.
    pub fn groups_tokens(&self) -> bool {
        self.number("stream-interval") > Some(1)
    }

    /// Its context length, if that can be known before it starts. `model_context` is what the model's config allows.
    pub fn context(&self, model_context: Option<u32>) -> Option<u32> {
        let overridden = self
            .flags
            .keys()
            .any(|flag| flag.starts_with("hf-overrides") || flag == "rope-scaling");
        let given = self
            .number(flags::MAX_LEN)
            .map(|length| length.min(u32::MAX.into()) as u32);
        if overridden {
            given
        } else {
            given.or(model_context)
        }
    }

    /// Without the flags that serve only a measurement.
    pub fn for_deployment(mut self) -> Candidate {
        if self.has_dummy_weights() {
            self.flags.shift_remove("load-format");
        }
        self.flags
            .retain(|name, _| !name.starts_with("profiler-config"));
        self
    }
}
