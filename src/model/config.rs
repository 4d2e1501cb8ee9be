//! The one reader of a model's `config.json`.

use serde_json::Value;

use super::architecture::Architecture;
use super::families::Family;
use crate::engine::Pooling;

/// These kinds of RoPE scaling state the length that they reach. The others multiply the stated length.
const SCALED_AS_STATED: [&str; 6] = [
    "su",
    "longrope",
    "llama3",
    "yarn",
    "deepseek_yarn",
    "deepseek_llama_scaling",
];

/// Where a key is looked for, in order.
pub(super) struct Config<'a>(pub Vec<&'a Value>);

/// The part that describes the language model, and that model's family.
pub(super) fn language_model(whole: &Value) -> (&Value, Family<'_>) {
    let text = ["text_config", "llm_config"]
        .into_iter()
        .find_map(|key| whole.get(key))
        .unwrap_or(whole);
    let kind = text["model_type"].as_str().or(whole["model_type"].as_str());
    (text, Family::of(kind.unwrap_or_default()))
}

impl Config<'_> {
    pub const HEADS: [&'static str; 3] = ["num_attention_heads", "n_head", "n_heads"];

    pub fn get(&self, keys: &[&str]) -> &Value {
        let mut values = self
            .0
            .iter()
            .flat_map(|place| keys.iter().map(move |key| &place[key]));
        values
            .find(|value| !value.is_null())
            .unwrap_or(&Value::Null)
    }

    pub fn size(&self, keys: &[&str]) -> Option<f64> {
        self.get(keys)
            .as_f64()
            .filter(|size| (1.0..1e9).contains(size))
    }

    pub fn expert_count(&self) -> Option<f64> {
        self.size(&["num_local_experts", "num_experts", "n_routed_experts"])
            .filter(|count| *count > 1.0)
    }

    /// The RoPE settings, and their kind.
    fn rope(&self) -> (&Value, &str) {
        let rope = self.get(&["rope_scaling", "rope_parameters"]);
        let kind = rope["rope_type"].as_str().or(rope["type"].as_str());
        (rope, kind.unwrap_or_default())
    }

    /// The longest context that vLLM accepts.
    fn longest_context(&self) -> Option<f64> {
        let stated = [
            "max_position_embeddings",
            "n_positions",
            "max_seq_len",
            "seq_length",
            "model_max_length",
            "max_sequence_length",
        ];
        let stated = stated.iter().filter_map(|key| self.size(&[key]));
        let (rope, kind) = self.rope();
        let family = self.get(&["model_type"]).as_str().unwrap_or_default();
        let is_multiplied = !SCALED_AS_STATED.contains(&kind) && !family.contains("gemma3");
        let factor = rope["factor"].as_f64().filter(|_| is_multiplied);
        Some(stated.reduce(f64::min)? * factor.unwrap_or(1.0))
    }

    /// The context that vLLM takes unasked. Under LongRoPE that is the one before stretching.
    pub fn usual_context(&self) -> Option<f64> {
        let ((rope, kind), original) = (self.rope(), "original_max_position_embeddings");
        let unstretched = self.size(&[original]).or(rope[original].as_f64());
        unstretched
            .filter(|_| ["longrope", "su"].contains(&kind))
            .or(self.longest_context())
    }
}

/// What servetune needs from `config.json`.
#[derive(Clone, Debug)]
pub struct ModelConfig {
    /// The context without `max-model-len`, and the most that this flag may ask for.
    pub context: Option<u32>,
    pub longest_context: Option<u32>,
    pub vocab_size: Option<u32>,
    pub attention_heads: Option<u64>,
    pub mixture_of_experts: bool,
    /// Absent for a model that generates.
    pub pooling: Option<Pooling>,
    /// What the safetensors index states.
    pub checkpoint_bytes: Option<u64>,
    /// Or why it cannot be sized.
    pub architecture: Result<Architecture, String>,
}

impl Default for ModelConfig {
    fn default() -> ModelConfig {
        ModelConfig {
            architecture: Err("its config.json cannot be read".to_owned()),
            ..ModelConfig::read(&Value::Null, None, None)
        }
    }
}

impl ModelConfig {
    pub fn read(
        whole: &Value,
        checkpoint_bytes: Option<u64>,
        pooling: Option<Pooling>,
    ) -> ModelConfig {
        let (text, family) = language_model(whole);
        let defaults = family.defaults();
        let config = Config(vec![text, whole, &defaults]);
        ModelConfig {
            context: config.usual_context().map(|length| length as u32),
            longest_context: config.longest_context().map(|length| length as u32),
            vocab_size: config.size(&["vocab_size"]).map(|size| size as u32),
            attention_heads: config.size(&Config::HEADS).map(|heads| heads as u64),
            mixture_of_experts: config.expert_count().is_some(),
            pooling,
            checkpoint_bytes,
            architecture: Architecture::read(whole, checkpoint_bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn rope_scaling_stretches_the_context_as_in_vllm() {
        for (family, rope, usual, longest) in [
            ("llama", json!(null), 8000, 8000),
            ("qwen2", json!({"type": "yarn", "factor": 4}), 8000, 8000),
            (
                "llama",
                json!({"rope_type": "llama3", "factor": 8}),
                8000,
                8000,
            ),
            (
                "llama",
                json!({"type": "linear", "factor": 2}),
                16_000,
                16_000,
            ),
            (
                "llama",
                json!({"rope_type": "dynamic", "factor": 2.5}),
                20_000,
                20_000,
            ),
            (
                "gemma3_text",
                json!({"rope_type": "linear", "factor": 8}),
                8000,
                8000,
            ),
            (
                "phi3",
                json!({"type": "longrope", "original_max_position_embeddings": 500}),
                500,
                8000,
            ),
        ] {
            let whole = json!({"model_type": family, "max_position_embeddings": 8000, "rope_scaling": rope});
            let config = ModelConfig::read(&whole, None, None);
            assert_eq!(
                (config.context, config.longest_context),
                (Some(usual), Some(longest)),
                "{whole}"
            );
        }
    }
}
