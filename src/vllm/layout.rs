//! What a candidate's flags say about where the model lies, and in how many bits.

use super::flags;
use crate::domain::Candidate;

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

/// Values of `quantization` that only name what the checkpoint is already.
const AS_STORED: [&str; 8] = [
    "awq",
    "gptq",
    "marlin",
    "compressed-tensors",
    "modelopt",
    "mxfp4",
    "moe_wna16",
    "fbgemm_fp8",
];

/// The sequence cap and the token budget that vLLM 0.35 takes on a GPU.
pub fn default_limits(gpu: &str, memory_gib: f64) -> (u64, u64) {
    match memory_gib {
        160.0.. => (1024, 16_384),
        70.0..
            if !["A100", "GB10"]
                .iter()
                .any(|name| gpu.to_uppercase().contains(name)) =>
        {
            (1024, 8192)
        }
        _ => (256, 2048),
    }
}

impl Candidate {
    fn word(&self, flag: &str) -> Option<String> {
        self.flags.get(flag).map(flags::word)
    }

    pub fn layout(&self) -> Layout {
        let size = |flag| self.number(flag).unwrap_or(1).max(1) as f64;
        let eight_if_fp8 = |flag| self.word(flag)?.starts_with("fp8").then_some(8.0);
        Layout {
            tensor: size(flags::TENSOR_PARALLEL),
            pipeline: size(flags::PIPELINE_PARALLEL),
            data: self.ranks() as f64,
            context_shards: size("decode-context-parallel-size"),
            expert_parallel: self.switch(flags::EXPERT_PARALLEL) == Some(true),
            text_only: self.switch("language-model-only") == Some(true),
            value_bits: match self.word("dtype").as_deref() {
                Some("float" | "float32") => 32.0,
                _ => 16.0,
            },
            weight_bits: eight_if_fp8(flags::QUANTIZATION),
            kv_bits: eight_if_fp8(flags::KV_DTYPE),
        }
    }

    /// The layers of each pipeline stage, where they are given. What is no number cannot add up to any count.
    pub fn pipeline_partition(&self) -> Option<Vec<f64>> {
        let name = super::variables::PIPELINE_PARTITION;
        let given = self
            .env
            .get(name)
            .cloned()
            .or(std::env::var(name).ok())
            .filter(|text| !text.contains('$'))?;
        Some(
            given
                .split(',')
                .map(|count| count.trim().parse::<u32>().map_or(f64::NAN, f64::from))
                .collect(),
        )
    }

    pub fn splits_prefill(&self) -> bool {
        self.number("prefill-context-parallel-size") > Some(1)
    }

    pub fn names_stored_quantization(&self) -> bool {
        self.word(flags::QUANTIZATION)
            .is_some_and(|value| AS_STORED.iter().any(|method| value.contains(method)))
    }

    /// A flag that moves or changes the weights or the cache in a way that `layout` does not describe.
    pub fn unsizable_flag(&self) -> Option<&str> {
        let is_beyond_us = |(name, value): &(&String, &serde_json::Value)| {
            let value = flags::word(value);
            match super::names::head(name) {
                flags::QUANTIZATION => {
                    !value.starts_with("fp8") && !self.names_stored_quantization()
                }
                flags::KV_DTYPE => {
                    !value.starts_with("fp8") && !flags::PLAIN_KV_DTYPES.contains(&value.as_str())
                }
                "load-format" => ["gguf", "bitsandbytes"].contains(&value.as_str()),
                "cpu-offload-gb" | "offload-group-size" => value.parse() != Ok(0.0),
                "hf-overrides"
                | "hf-config-path"
                | "quantization-config"
                | "num-gpu-blocks-override"
                | "disable-sliding-window"
                | "prefill-context-parallel-size" => true,
                _ => false,
            }
        };
        self.flags
            .iter()
            .find(is_beyond_us)
            .map(|(name, _)| name.as_str())
    }

    /// Its sequence cap and token budget, where vLLM's own are `defaults`.
    pub fn limits_or(&self, defaults: (u64, u64)) -> (u64, u64) {
        let own = self.variant();
        let tokens = own.tokens.unwrap_or(defaults.1);
        (own.seqs.unwrap_or(defaults.0.min(tokens)), tokens)
    }

    pub fn fixed_kv_bytes(&self) -> Option<f64> {
        self.number("kv-cache-memory-bytes")
            .map(|bytes| bytes as f64)
    }

    pub fn fits_context_to_memory(&self) -> bool {
        self.flags
            .get(flags::MAX_LEN)
            .is_some_and(|value| value == "auto")
    }
}
