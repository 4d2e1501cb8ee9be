//! What a candidate's flags make vLLM do.

use super::flags;
use super::version::Version;
use crate::domain::Candidate;

/// The largest CUDA graph that vLLM captures unasked, before Blackwell and on it.
pub const GRAPH_BOUNDS: [u32; 2] = [512, 1024];

/// vLLM captures CUDA graphs for steps of up to twice the tokens that a full batch decodes, and at most 512. Blackwell
/// and the user's own flags give other sizes, which only the server can tell.
pub fn largest_graph(max_seqs: u64, drafts: u32, reported: Option<u32>) -> u64 {
    let usual = max_seqs
        .saturating_mul(2 * (1 + u64::from(drafts)))
        .min(GRAPH_BOUNDS[0].into());
    reported.map_or(usual, u64::from)
}

/// The values that `gpu-memory-utilization: auto` tries. From 0.35 vLLM's default is all of the memory, which an
/// earlier release refuses before it loads anything.
pub fn memory_steps(version: Option<&str>) -> &'static [f64] {
    const STEPS: [f64; 12] = [
        1.0, 0.98, 0.97, 0.96, 0.95, 0.94, 0.93, 0.92, 0.91, 0.90, 0.85, 0.80,
    ];
    &STEPS[usize::from(Version::of(version).is_before(35))..]
}

/// What a model gives that generates no text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pooling {
    Embeddings,
    Scores,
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
        self.switch(flags::PREFIX_CACHING) != Some(false)
    }

    pub fn is_eager(&self) -> bool {
        self.switch("enforce-eager") == Some(true)
    }

    pub fn speculates(&self) -> bool {
        self.flags
            .keys()
            .any(|flag| flag.starts_with("speculative-config") || flag.starts_with("spec-"))
    }

    /// Tokens drafted for each sequence in a step, if the flags say.
    pub fn drafts(&self) -> Option<u32> {
        let whole = || self.flags.get("speculative-config")?["num_speculative_tokens"].as_u64();
        let count = self
            .number("speculative-config.num_speculative_tokens")
            .or(self.number("spec-tokens"));
        count.or_else(whole)?.try_into().ok()
    }

    /// Whether its token budget is so small that prefills run in CUDA graphs too. `reported` is by a server like it.
    pub fn is_all_graphed(&self, reported: Option<u32>) -> bool {
        let limits = self
            .number(flags::MAX_SEQS)
            .zip(self.number(flags::MAX_TOKENS));
        let largest = |seqs| largest_graph(seqs, self.drafts().unwrap_or(0), reported);
        !self.is_eager() && limits.is_some_and(|(seqs, tokens)| tokens <= largest(seqs))
    }

    /// Whether the two put the same weights on each GPU.
    pub fn has_same_weights(&self, other: &Candidate) -> bool {
        const WITHOUT_EFFECT: [&str; 6] = [
            flags::MAX_SEQS,
            flags::MAX_TOKENS,
            flags::MAX_LEN,
            flags::MEMORY,
            "kv-cache-dtype",
            flags::PREFIX_CACHING,
        ];
        let mut names = self.flags.keys().chain(other.flags.keys());
        self.model == other.model
            && self.env == other.env
            && names.all(|name| {
                WITHOUT_EFFECT.contains(&name.as_str())
                    || self.flags.get(name) == other.flags.get(name)
            })
    }

    /// Whether an image or a sound has as many tokens for the one as for the other.
    pub fn takes_same_media(&self, other: &Candidate) -> bool {
        let is_about_media = |key: &String| {
            key.split(['-', '.'])
                .any(|word| ["mm", "model", "media", "hf", "revision"].contains(&word))
        };
        !self.changes_from(other).keys().any(is_about_media)
    }

    /// Whether its flags make the model one that embeds or scores.
    pub fn pooling_api(&self) -> Option<Pooling> {
        let mut words = ["task", "convert", "runner"]
            .into_iter()
            .filter_map(|flag| self.flags.get(flag)?.as_str());
        words.find_map(|word| match word {
            "score" | "classify" => Some(Pooling::Scores),
            "embed" | "embedding" | "pooling" => Some(Pooling::Embeddings),
            _ => None,
        })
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

    fn overrides_config(&self) -> bool {
        self.flags
            .keys()
            .any(|flag| flag.starts_with("hf-overrides") || flag == "rope-scaling")
    }

    /// Whether vLLM may accept a longer context than the model's config allows.
    pub fn may_stretch_context(&self) -> bool {
        const ALLOWING: &str = "VLLM_ALLOW_LONG_MAX_MODEL_LEN";
        self.overrides_config()
            || self.env.contains_key(ALLOWING)
            || std::env::var_os(ALLOWING).is_some()
    }

    /// Whether all of the checkpoint goes to the GPUs, at its stored size.
    pub fn loads_weights_as_stored(&self) -> bool {
        let changes = |flag: &String| {
            flag.starts_with("quantization") || flag.contains("offload") || flag == "dtype"
        };
        !self.overrides_config() && !self.flags.keys().any(changes)
    }

    /// Its context length, if that can be known before it starts. `model_context` is what the model's config allows.
    pub fn context(&self, model_context: Option<u32>) -> Option<u32> {
        let given = self
            .number(flags::MAX_LEN)
            .map(|length| length.min(u32::MAX.into()) as u32);
        if self.overrides_config() {
            given
        } else {
            given.or(model_context)
        }
    }

    /// Without the flags that serve only a measurement, or that would take away the metrics on which a fleet is scaled.
    pub fn for_deployment(mut self) -> Candidate {
        if self.has_dummy_weights() {
            self.flags.shift_remove("load-format");
        }
        self.flags
            .retain(|name, _| !name.starts_with("profiler-config") && name != "disable-log-stats");
        self
    }
}
