//! The profile `auto`: speed and memory from a model's config, a GPU's data sheet and the flags.

use super::refusal::Refusal;
use crate::domain::{Batch, Candidate, EngineLimits, Roofline};
use crate::engine::Knob;
use crate::model::{Architecture, Constants, Device, Memory, Speed, acceptance};

#[derive(Clone, Debug)]
pub struct Derived {
    pub roofline: Roofline,
    /// How many times faster than the real thing it runs.
    pace: f64,
    /// By draft position.
    pub acceptance: Vec<f64>,
}

impl Derived {
    /// The cap, the tokens in a step and the KV cache are those of one data-parallel rank.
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
        let (seqs, tokens) = candidate.limits_or(device.default_limits(candidate));
        let speed = Speed {
            model,
            device,
            candidate,
            constants: Constants::of(candidate.engine),
        };
        let derived = Derived {
            roofline: speed.roofline(),
            pace,
            acceptance: acceptance(candidate),
        };
        let limits = EngineLimits {
            max_seqs: narrow(seqs),
            max_tokens: narrow(tokens),
            kv_tokens: Some(memory.kv_tokens / candidate.ranks()),
            offloaded_tokens: model.offloaded_tokens(candidate),
            ranks: narrow(candidate.ranks()),
            drafts: derived.acceptance.len() as u32,
            long_prefill: candidate.long_prefill(),
            ..EngineLimits::default()
        };
        Ok((derived, limits))
    }

    pub fn step_s(&self, batch: &Batch) -> f64 {
        self.roofline.step_s(batch) / self.pace
    }
}
