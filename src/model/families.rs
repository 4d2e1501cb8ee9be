//! What the families of models leave unsaid in their configs.

use serde_json::{Value, json};

/// Values of `model_type` whose every large matrix and cache `read` accounts for.
const FAMILIAR: &str = "llama llama4 mistral ministral mixtral qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe \
    qwen3_vl qwen3_vl_moe qwen3_next qwen3_5 qwen3_5_moe gemma gemma2 gemma3 phi phi3 granite granitemoe \
    granitemoehybrid deepseek_v2 deepseek_v3 kimi_k2 glm4 glm4_moe gpt_oss nemotron nemotron_h olmo2 olmoe cohere \
    cohere2 starcoder2 gpt_neox smollm3 minimax_m2";

/// Those whose MLP has two matrices, and no gate.
const UNGATED: &str = "phi starcoder2 gpt_neox gpt2 gptj gpt_bigcode opt falcon bloom nemotron nemotron_h apertus arcee";

pub struct Family<'a>(&'a str);

impl<'a> Family<'a> {
    pub fn of(model_type: &'a str) -> Family<'a> {
        Family(model_type.trim_end_matches("_text"))
    }

    fn is_among(&self, names: &str) -> bool {
        names.split_whitespace().any(|name| name == self.0)
    }

    pub fn is_familiar(&self) -> bool {
        self.is_among(FAMILIAR)
    }

    pub fn mlp_matrices(&self) -> f64 {
        if self.is_among(UNGATED) { 2.0 } else { 3.0 }
    }

    /// The defaults of its class in transformers, and what its code does without a key, under the usual names.
    pub fn defaults(&self) -> Value {
        match self.0 {
            "gemma" => json!({"tie_word_embeddings": true, "head_dim": 256}),
            "gemma2" => {
                json!({"tie_word_embeddings": true, "head_dim": 256, "sliding_window_pattern": 2})
            }
            "gemma3" => json!({
                "tie_word_embeddings": true, "head_dim": 256, "sliding_window_pattern": 6, "vocab_size": 262_208,
                "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131_072,
            }),
            "cohere2" => json!({"tie_word_embeddings": true, "sliding_window_pattern": 4}),
            "cohere" | "starcoder2" | "gpt2" | "gpt_bigcode" | "opt" | "falcon" | "bloom" => {
                json!({"tie_word_embeddings": true})
            }
            "llama4" => json!({"sliding_window_pattern": 4, "n_shared_experts": 1}),
            "qwen3_next" | "qwen3_5" | "qwen3_5_moe" => {
                json!({"attn_output_gate": true, "full_attention_interval": 4})
            }
            _ => json!({}),
        }
    }
}
