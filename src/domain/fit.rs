//! What the twin knows about one server.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EngineLimits {
    pub max_seqs: u32,
    pub max_tokens: u32,
    pub kv_tokens: Option<u64>,
    pub block_size: u32,
}

/// The time of one engine step, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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
}

/// Pauses in which the engine did nothing, and how long it was watched for them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stalls {
    pub lengths_s: Vec<f32>,
    pub watched_s: f64,
}

impl Stalls {
    pub fn merge(&mut self, other: &Stalls) {
        self.lengths_s.extend(&other.lengths_s);
        self.watched_s += other.watched_s;
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fit {
    pub limits: EngineLimits,
    pub cost: StepCost,
    /// Whether each step is planned while the one before it runs, as under vLLM's async scheduling.
    pub pipelined: bool,
    /// Those seen in this candidate's own trials.
    pub stalls: Stalls,
}
