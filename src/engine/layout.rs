//! What a candidate's flags say about where the model lies, and in how many bits.

use super::Knob;
use crate::domain::Candidate;

/// Values of `quantization` that only name what the checkpoint is already.
const AS_STORED: &str = "awq gptq marlin compressed-tensors modelopt mxfp4 moe_wna16 fbgemm_fp8";

pub(super) fn is_as_stored(method: &str) -> bool {
    AS_STORED.split(' ').any(|known| method.contains(known))
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub tensor: f64,
    pub pipeline: f64,
    pub data: f64,
    /// The GPUs over which one request's cache is spread.
    pub context_shards: f64,
    pub expert_parallel: bool,
    pub text_only: bool,
    /// Of activations, and of all that nothing narrows.
    pub value_bits: f64,
    pub weight_bits: Option<f64>,
    pub kv_bits: Option<f64>,
}

impl Candidate {
    pub fn layout(&self) -> Layout {
        let size = |flag| self.number(flag).unwrap_or(1).max(1) as f64;
        let eight_if_fp8 = |flag| self.word(flag)?.starts_with("fp8").then_some(8.0);
        Layout {
            tensor: size(Knob::TensorParallel),
            pipeline: size(Knob::PipelineParallel),
            data: self.ranks() as f64,
            context_shards: size(Knob::DecodeContextParallel),
            expert_parallel: self.switch(Knob::ExpertParallel) == Some(true),
            text_only: self.features().is_text_only,
            value_bits: match self.word(Knob::Dtype).as_deref() {
                Some("float" | "float32") => 32.0,
                _ => 16.0,
            },
            weight_bits: eight_if_fp8(Knob::Quantization),
            kv_bits: eight_if_fp8(Knob::KvType),
        }
    }

    /// Its sequence cap and tokens in a step, where the engine's own are `defaults`.
    pub fn limits_or(&self, defaults: (u64, u64)) -> (u64, u64) {
        let own = self.variant();
        let tokens = own.tokens.unwrap_or(defaults.1);
        (own.seqs.unwrap_or(defaults.0.min(tokens)), tokens)
    }
}
