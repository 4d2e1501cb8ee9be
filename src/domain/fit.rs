//! What the performance model knows about one server.

use serde::{Deserialize, Serialize};

use super::roofline::Roofline;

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

impl EngineLimits {
    /// The tokens in which a prefix or a history can be found again.
    pub fn cached_tokens(&self) -> Option<u64> {
        Some(self.kv_tokens?.max(self.offloaded_tokens))
    }

    /// Of each rank.
    pub fn largest_graph(&self) -> u64 {
        let seqs = self.max_seqs / self.ranks.max(1);
        largest_graph(seqs.into(), self.drafts, self.unusual_graph)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EngineLimits {
    pub max_seqs: u32,
    pub max_tokens: u32,
    pub kv_tokens: Option<u64>,
    /// What the host's memory keeps of the contexts that were computed, whether or not the GPU still has them.
    #[serde(default)]
    pub offloaded_tokens: u64,
    /// Data-parallel ranks, each with an equal part of the limits above. 0 is 1.
    #[serde(default)]
    pub ranks: u32,
    pub block_size: u32,
    /// Under speculation, what a decoding sequence takes from the token budget beyond its own token.
    #[serde(default)]
    pub drafts: u32,
    /// Of each rank. See `ServerInfo`.
    pub unusual_graph: Option<u32>,
    /// The most tokens that one prompt gets in a step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub long_prefill: Option<u32>,
    #[serde(default)]
    pub by_priority: bool,
    #[serde(default, skip_serializing_if = "Scheduling::is_default")]
    pub scheduling: Scheduling,
}

/// Where one engine's scheduler differs from another's. The default is vLLM's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scheduling {
    /// Whether a prefill goes first and has its step to itself, so that decoding waits.
    pub prefills_alone: bool,
    /// With a value, a request is admitted only if there is room for its answer, and for this share of what is left of the others'.
    pub reserved_share: Option<f32>,
}

impl Scheduling {
    pub const MIXED: Scheduling = Scheduling {
        prefills_alone: false,
        reserved_share: None,
    };
    /// No answer counts for more tokens in a reservation.
    pub const MOST_RESERVED: u32 = 4096;
    /// Where answers may end by themselves, SGLang lowers its share to this within 600 steps.
    const SHARE_OF_OPEN_ANSWERS: f32 = 0.098;

    fn is_default(&self) -> bool {
        *self == Scheduling::MIXED
    }

    pub fn with_open_answers(self) -> Scheduling {
        Scheduling {
            reserved_share: self
                .reserved_share
                .map(|_| Scheduling::SHARE_OF_OPEN_ANSWERS),
            ..self
        }
    }

    /// The tokens in a step, given that every decoding sequence must get its own where they count.
    pub fn step_tokens(self, max_tokens: u32, max_seqs: u32) -> u32 {
        max_tokens.max(if self.prefills_alone { 1 } else { max_seqs })
    }
}

/// The time of one engine step, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepCost {
    /// The fixed part of a step that only decodes.
    pub decode_step: f64,
    /// The fixed part of a step that also prefills.
    pub prefill_step: f64,
    pub per_prefill_token: f64,
    pub per_decode: f64,
    /// For each token of context that a decoding sequence reads.
    pub per_context_token: f64,
    /// For each pair of a prefilled token and a token before it.
    pub per_attention_pair: f64,
    /// Added to each request outside the engine: HTTP, parsing, detokenising.
    pub front_end: f64,
    /// A step's first tokens cost less, while reading the weights hides them: these shares of `per_prefill_token`,
    /// for the first 128 and the next 256.
    pub early_shares: [f64; 2],
    /// The tokens that a decoding sequence counts for in a step that also prefills.
    #[serde(default)]
    pub decode_tokens: f64,
    /// Added to a step that is too large for any CUDA graph.
    #[serde(default)]
    pub ungraphed: f64,
    /// For the logarithm of the sequences in a step that only decodes: in a mixture of experts the first cost most.
    #[serde(default)]
    pub per_decode_log: f64,
}

/// Where the time of a step comes from.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Timed {
    /// From the `StepCost`.
    #[default]
    ByTrials,
    /// From that, times the second roofline over the first, which is that of the candidate that was measured.
    ByAnother(Box<[Roofline; 2]>),
    /// From this alone, times a factor.
    ByRoofline(Box<Roofline>, f64),
}

/// Pauses in which the engine did nothing, and how long it was watched for them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stalls {
    pub lengths_s: Vec<f32>,
    pub watched_s: f64,
}

/// The tokens that were asked for, the tokens that came, and the steps that they took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Answer(pub u32, pub u32, pub u32);

/// What belongs to the host and the model more than to the limits, so that candidates can pool it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Background {
    pub stalls: Stalls,
    /// The log-likelihood of each level of drift that the estimator considers.
    #[serde(default)]
    pub drift: Vec<f64>,
    /// Empty where every answer had the length asked for, at a token a step.
    #[serde(default)]
    pub answers: Vec<Answer>,
}

impl Background {
    pub fn merge(&mut self, other: &Background) {
        self.stalls.lengths_s.extend(&other.stalls.lengths_s);
        self.stalls.watched_s += other.stalls.watched_s;
        self.drift
            .resize(self.drift.len().max(other.drift.len()), 0.0);
        for (own, other) in self.drift.iter_mut().zip(&other.drift) {
            *own += other;
        }
        self.answers.extend(&other.answers);
    }
}

/// The share of requests that fail, among those that find fewer than `from_open` others open and among the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Failures {
    pub from_open: usize,
    pub share_below: f64,
    pub share_above: f64,
}

/// Where the server departs from the workload: measured over expected.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ratios {
    pub prompt_tokens: f64,
    pub cache_hits: f64,
}

impl Default for Ratios {
    fn default() -> Ratios {
        Ratios {
            prompt_tokens: 1.0,
            cache_hits: 1.0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fit {
    pub limits: EngineLimits,
    pub cost: StepCost,
    /// Whether each step is planned while the one before it runs, as under vLLM's async scheduling.
    pub pipelined: bool,
    /// From this candidate's own trials.
    #[serde(flatten)]
    pub background: Background,
    #[serde(default)]
    pub ratios: Ratios,
    /// In a mix, each class's own ratio of prompt tokens, since only some may have images.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub class_prompts: Vec<f64>,
    pub failures: Option<Failures>,
    /// The standard deviation of the logarithm of its speed, over minutes.
    #[serde(default)]
    pub wander: f64,
    #[serde(skip)]
    pub timed: Timed,
}

impl Fit {
    /// The data-parallel ranks of the server whose steps `cost` describes.
    pub fn measured_ranks(&self) -> f64 {
        match &self.timed {
            Timed::ByAnother(both) => both[0].ranks,
            _ => self.limits.ranks.max(1).into(),
        }
    }

    pub fn new(limits: EngineLimits, cost: StepCost) -> Fit {
        Fit {
            limits,
            cost,
            pipelined: false,
            background: Background::default(),
            ratios: Ratios::default(),
            class_prompts: Vec::new(),
            failures: None,
            wander: 0.0,
            timed: Timed::ByTrials,
        }
    }
}
