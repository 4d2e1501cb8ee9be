//! A candidate's knobs, and what follows from them on any engine.

use super::sglang::Sglang;
use super::vllm::Vllm;
use super::{Engine, Features, Knob, Role};
use crate::domain::{Candidate, EngineName, Flags, Scheduling, largest_graph};

/// The engine of a sweep that names none.
pub const DEFAULT: &dyn Engine = &Vllm;

impl EngineName {
    pub fn engine(self) -> &'static dyn Engine {
        match self {
            EngineName::Vllm => &Vllm,
            EngineName::Sglang => &Sglang,
        }
    }
}

/// Whether an image's name or a command mentions an engine.
pub fn is_named_in(text: &str) -> bool {
    EngineName::ALL
        .iter()
        .any(|name| text.contains(&name.key()))
}

/// The engine that a command starts, and how many of its words name the program.
pub fn started_by(words: &[String]) -> Option<(EngineName, usize)> {
    let mut all = EngineName::ALL.into_iter();
    all.find_map(|name| Some((name, name.engine().program_length(words)?)))
}

impl Candidate {
    pub fn engine(&self) -> &'static dyn Engine {
        self.engine.engine()
    }

    /// What follows the program, with these flags in place of its own.
    pub fn arguments(&self, flags: &Flags) -> Vec<String> {
        let engine = self.engine();
        let model = engine
            .contract()
            .model_flag
            .into_iter()
            .chain([self.model.as_str()]);
        model
            .map(str::to_owned)
            .chain(engine.words(flags))
            .collect()
    }

    pub fn scheduling(&self) -> Scheduling {
        self.engine().scheduling(self)
    }

    pub fn features(&self) -> Features<'_> {
        self.engine().features(self)
    }

    pub fn gpus(&self) -> u32 {
        let is_within = self.engine().has_ranks_within_group(self);
        let sizes = Knob::PARALLELISM
            .iter()
            .filter(|knob| !is_within || **knob != Knob::DataParallel)
            .filter_map(|knob| self.number(knob));
        sizes
            .fold(1u64, u64::saturating_mul)
            .clamp(1, u32::MAX.into()) as u32
    }

    /// Schedulers that each have the batching limits to themselves.
    pub fn ranks(&self) -> u64 {
        self.number(Knob::DataParallel).unwrap_or(1)
    }

    /// A limit of one rank as that of all of them together.
    pub fn over_ranks(&self, limit: Option<u64>) -> Option<u32> {
        u32::try_from(limit?.checked_mul(self.ranks())?).ok()
    }

    pub fn chunks_prefill(&self) -> bool {
        self.switch(Knob::ChunkedPrefill) != Some(false)
    }

    pub fn caches_prefixes(&self) -> bool {
        self.switch(Knob::PrefixCaching) != Some(false)
    }

    pub fn is_eager(&self) -> bool {
        self.switch(Knob::Eager) == Some(true)
    }

    /// Whether a chunk of the stream holds several steps' tokens.
    pub fn groups_tokens(&self) -> bool {
        self.number(Knob::StreamInterval) > Some(1)
    }

    /// The tokens in its largest CUDA graph, if its flags say.
    pub fn asked_graph(&self) -> Option<u64> {
        self.number(Knob::PrefillGraph)
            .or(self.number(Knob::LargestGraph))
    }

    pub fn drafts(&self) -> Option<u32> {
        self.engine().drafts(self)
    }

    /// Whether the memory utilisation is to be found by trying.
    pub fn finds_memory(&self) -> bool {
        self.setting(Knob::Memory) == "auto"
    }

    /// This candidate with `auto` replaced by a value.
    pub fn with_memory(&self, utilization: Option<f64>) -> Candidate {
        let mut resolved = self.clone();
        if let Some(utilization) = utilization {
            resolved.set(Knob::Memory, utilization);
        }
        resolved
    }

    /// Whether `max-num-batched-tokens` is so small that prefills run in CUDA graphs too. `reported` is by a server like it.
    pub fn is_all_graphed(&self, reported: Option<u32>) -> bool {
        let limits = self.number(Knob::MaxSeqs).zip(self.number(Knob::MaxTokens));
        let largest = |seqs| largest_graph(seqs, self.drafts().unwrap_or(0), reported);
        !self.is_eager() && limits.is_some_and(|(seqs, tokens)| tokens <= largest(seqs))
    }

    /// Whether an image or a sound has as many tokens for the one as for the other.
    pub fn takes_same_media(&self, other: &Candidate) -> bool {
        let mut changed = self.changes_from(other).into_keys();
        changed.all(|key| self.engine().role(&key) != Role::Media)
    }

    /// Its context length, if that can be known before it starts. `model_context` is what the model's config allows.
    pub fn context(&self, model_context: Option<u32>) -> Option<u32> {
        let given = self
            .number(Knob::MaxLen)
            .map(|length| length.min(u32::MAX.into()) as u32);
        given.or_else(|| model_context.filter(|_| !self.features().overrides_config))
    }

    /// Why the engine would refuse to start with these flags.
    pub fn refusal(&self) -> Option<String> {
        self.engine().refusal(self)
    }

    /// The same, for what depends on the model: its attention heads, and the context that it gets.
    pub fn refusal_for_model(&self, heads: Option<u64>, context: Option<u32>) -> Option<String> {
        if let Some((parts, heads)) = self.number(Knob::TensorParallel).zip(heads)
            && heads % parts != 0
        {
            return Some(format!(
                "the model's {heads} attention heads cannot be divided by tensor-parallel-size {parts}"
            ));
        }
        let (tokens, context) = (self.number(Knob::MaxTokens)?, context?);
        (self.features().needs_room_for_context
            && !self.chunks_prefill()
            && tokens < u64::from(context))
        .then(|| {
            format!(
                "without chunked prefill, max-num-batched-tokens {tokens} must be at least \
                 the context of {context}"
            )
        })
    }
}
