//! The profile `auto`: speed and memory from a model's config, a GPU's data sheet and the flags.

use super::refusal::Refusal;
use crate::domain::largest_graph;
use crate::domain::{Candidate, EngineLimits};
use crate::engine::Knob;
use crate::model::{Architecture, Device, Memory, Speed};
use crate::performance::scheduler::Batch;

/// Assumed: what an API server's core spends on a chunk of a stream, and on each token in it.
const FRONT_END_S: (f64, f64) = (60e-6, 15e-6);
/// Assumed: the chance that a draft is accepted, from the prompt's n-grams and from a model.
const ACCEPTANCE: (f64, f64) = (0.35, 0.8);

#[derive(Clone, Copy, Debug)]
pub struct Derived {
    speed: Speed,
    ranks: u32,
    /// How many times faster than the real thing it runs.
    pace: f64,
    /// For each token that is streamed.
    front_end_s: f64,
    pub drafts: u32,
    pub acceptance: f64,
    pub largest_graph: u32,
}

impl Derived {
    /// The limits are those of one data-parallel rank.
    pub fn new(
        model: &Architecture,
        device: &Device,
        candidate: &Candidate,
        pace: f64,
    ) -> Result<(Derived, EngineLimits), Refusal> {
        let refuse = |message: String| Refusal(1, message);
        let memory = Memory::of(model, device, candidate)
            .map_err(|reason| refuse(format!("ValueError: this cannot be simulated: {reason}")))?;
        if memory.weight_bytes > device.memory_bytes {
            return Err(refuse(
                "ERROR Failed to load model - not enough GPU memory".to_owned(),
            ));
        } else if !model.splits_into(candidate.number(Knob::TensorParallel).unwrap_or(1)) {
            return Err(refuse(
                "ValueError: the attention heads must be divisible by tensor parallel size"
                    .to_owned(),
            ));
        }
        let narrow = |count: u64| count.min(u32::MAX.into()) as u32;
        let (seqs, tokens) = candidate.limits_or(device.default_limits());
        let drafts = candidate.drafts().unwrap_or(0).min(1 << 10);
        let graph = largest_graph(
            seqs,
            drafts,
            candidate.number(Knob::LargestGraph).map(narrow),
        );
        let count = |flag, otherwise| candidate.number(flag).unwrap_or(otherwise).max(1) as f64;
        let is_ngram =
            serde_json::to_string(&candidate.flags).is_ok_and(|flags| flags.contains("ngram"));
        let derived = Derived {
            speed: Speed::of(model, device, candidate),
            ranks: narrow(candidate.ranks()),
            pace,
            front_end_s: (FRONT_END_S.0 / count(Knob::StreamInterval, 1) + FRONT_END_S.1)
                / count(Knob::ApiServers, candidate.ranks()),
            drafts,
            acceptance: if is_ngram { ACCEPTANCE.0 } else { ACCEPTANCE.1 },
            largest_graph: if candidate.is_eager() {
                0
            } else {
                narrow(graph.min(tokens))
            },
        };
        let limits = EngineLimits {
            max_seqs: narrow(seqs),
            max_tokens: narrow(tokens),
            kv_tokens: Some(memory.kv_tokens / candidate.ranks()),
            drafts,
            long_prefill: candidate.variant().long_prefill.map(narrow),
            ..EngineLimits::default()
        };
        Ok((derived, limits))
    }

    pub fn step_s(&self, batch: &Batch) -> f64 {
        let each_rank = Batch {
            prefill_tokens: batch.prefill_tokens.div_ceil(self.ranks),
            decodes: batch.decodes.div_ceil(self.ranks),
            context_tokens: batch.context_tokens / u64::from(self.ranks),
            attention_pairs: batch.attention_pairs / u64::from(self.ranks),
        };
        let on_gpu = self
            .speed
            .batch_s(&each_rank, self.drafts, self.largest_graph);
        on_gpu.max(self.front_end_s * f64::from(batch.decodes)) / self.pace
    }
}
