//! What the families of models leave unsaid in their configs.

use serde_json::{Value, json};

/// Values of `model_type` whose every large matrix and cache `read` accounts for.
const FAMILIAR: &str = "llama llama4 mistral ministral mixtral qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe \
    qwen3_vl qwen3_vl_moe qwen3_next qwen3_5 qwen3_5_moe gemma gemma2 gemma3 gemma4 phi phi3 granite granitemoe \
    granitemoehybrid deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt_oss \
    nemotron nemotron_h olmo2 olmoe cohere cohere2 starcoder2 gpt_neox smollm3 minimax_m2";

/// Those whose MLP has two matrices, and no gate.
const UNGATED: &str = "phi starcoder2 gpt_neox gpt2 gptj gpt_bigcode opt falcon bloom nemotron nemotron_h apertus arcee";

/// Parts of the names of keys that `read` counts, or that take no memory. In a family that we do not know, any other
/// number may describe a structure that changes the weights or the cache.
const UNDERSTOOD: &str = "hidden_size n_embd num_hidden_layers n_layer num_attention_heads n_head num_key_value_heads n_kv_heads \
    vocab_size intermediate_size hidden_dim ffn_dim n_inner max_position n_positions n_ctx seq_len max_length layer_types \
    sliding_window max_window_layers num_experts num_local_experts routed_experts shared_experts experts_per_tok \
    first_k_dense sparse_step _lora_rank nextn mtp_ vision_config quantization_config dropout pdrop eps token_id _token rope \
    rotary theta init bias loss scal router topk_group n_group _tp cap multiplier label temperature top_ summary_ \
    task_specific auto_map architectures clip moe_layer_freq ep_size penalty beam min_length no_repeat chunk_size_feed num_return";
const UNDERSTOOD_WHOLE: &str = "dim head_dim v_head_dim qk_nope_head_dim";

/// Whether a key of this name and value cannot describe more than we count.
pub fn is_understood(key: &str, value: &Value) -> bool {
    let is_word = matches!(value, Value::String(_) | Value::Bool(_)) && !key.ends_with("_dtype");
    is_word
        || is_neutral(key, value)
        || key == "torch_dtype"
        || UNDERSTOOD.split(' ').any(|part| key.contains(part))
        || UNDERSTOOD_WHOLE.split(' ').any(|name| key == name)
}

/// Whether the value says that the structure of this key is not there.
pub fn is_neutral(key: &str, value: &Value) -> bool {
    match value {
        // In MiniMax's list, 1 is ordinary attention.
        Value::Array(items) => items
            .iter()
            .all(|item| key == "attn_type_list" && item == 1),
        other => other.is_null() || other == false || other == 0,
    }
}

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
            "gemma4" => {
                json!({"tie_word_embeddings": true, "head_dim": 256, "global_head_dim": 512})
            }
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
