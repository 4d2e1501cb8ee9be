//! From a model's `config.json` to its matrices and its cache.

use serde_json::{Value, json};

use super::architecture::{Architecture, Cache, Experts, Index, Matrices};
use super::config::{Config, language_model};
use super::families::{is_neutral, is_understood};
use super::part::Part;
use super::quantization::Quantization;

/// Far above any real model's.
const MOST_LAYERS: f64 = 4096.0;

/// Keys of structures that we cannot count.
const BEYOND_US: [&str; 12] = [
    "enable_moe_block",
    "hidden_size_per_layer_input",
    "compress_ratios",
    "expert_dtype",
    "layers_block_type",
    "moe_latent_size",
    "block_configs",
    "attn_layer_period",
    "attn_type_list",
    "linear_attn_config",
    "num_kv_shared_layers",
    "encoder_layers",
];

#[derive(Clone, Copy, PartialEq)]
enum Layer {
    Full,
    Windowed,
    Recurrent,
    Mlp,
    Experts,
}

impl Config<'_> {
    fn need(&self, keys: &[&str]) -> Result<f64, String> {
        self.size(keys)
            .ok_or_else(|| format!("its config has no `{}`", keys[0]))
    }

    fn window(&self) -> Option<f64> {
        self.size(&["sliding_window", "attention_chunk_size"])
            .filter(|_| self.get(&["use_sliding_window"]) != false)
    }

    /// How layer `index` mixes tokens.
    fn mixer(&self, index: usize) -> Result<Layer, String> {
        let is_nth = |key: &str| {
            self.size(&[key])
                .map(|every| (index + 1).is_multiple_of(every as usize))
        };
        Ok(match self.get(&["layer_types"])[index].as_str() {
            Some("full_attention" | "attention") => Layer::Full,
            Some("linear_attention" | "mamba") => Layer::Recurrent,
            Some(other) if !other.starts_with("sliding") && !other.starts_with("chunked") => {
                return Err("its config has a kind of layer that we do not know".to_owned());
            }
            None if is_nth("full_attention_interval") == Some(false) => Layer::Recurrent,
            None if is_nth("sliding_window_pattern") == Some(true) => Layer::Full,
            _ if self.window().is_some() => Layer::Windowed,
            _ => Layer::Full,
        })
    }

    /// The mixing and the feed-forward part of every layer, each on its own.
    fn layers(&self, count: usize, has_experts: bool) -> Result<Vec<Layer>, String> {
        if let Some(pattern) = self.get(&["hybrid_override_pattern"]).as_str() {
            let layer = |sign: char| match sign {
                'M' => Layer::Recurrent,
                '*' => Layer::Full,
                'E' => Layer::Experts,
                _ => Layer::Mlp,
            };
            return Ok(pattern.chars().take(count).map(layer).collect());
        }
        let dense_first = self.size(&["first_k_dense_replace"]).unwrap_or(0.0) as usize;
        let every = self
            .size(&["decoder_sparse_step", "interleave_moe_layer_step"])
            .unwrap_or(1.0) as usize;
        let mut layers = Vec::new();
        for index in 0..count {
            let is_sparse =
                has_experts && index >= dense_first && (index + 1).is_multiple_of(every);
            layers.extend([
                self.mixer(index)?,
                if is_sparse {
                    Layer::Experts
                } else {
                    Layer::Mlp
                },
            ]);
        }
        Ok(layers)
    }

    /// One recurrent layer's parameters, and the bytes of its state.
    fn recurrence(&self, hidden: f64) -> Result<(f64, f64), String> {
        let (inner, state, keys) = match self.size(&["linear_num_value_heads"]) {
            Some(heads) => {
                let state = self.need(&["linear_key_head_dim"])?;
                (
                    heads * self.need(&["linear_value_head_dim"])?,
                    state,
                    self.need(&["linear_num_key_heads"])? * state,
                )
            }
            None => {
                let state = self.need(&["ssm_state_size", "mamba_d_state"])?;
                let inner = self.need(&["mamba_num_heads", "mamba_n_heads"])?
                    * self.need(&["mamba_head_dim", "mamba_d_head"])?;
                (
                    inner,
                    state,
                    self.need(&["n_groups", "mamba_n_groups"])? * state,
                )
            }
        };
        let width = if self.get(&["mamba_ssm_dtype", "mamba_ssm_cache_dtype"]) == "float32" {
            4.0
        } else {
            2.0
        };
        // The convolution remembers three tokens, in 16 bits.
        Ok((
            hidden * (3.0 * inner + 2.0 * keys),
            width * inner * state + 6.0 * (inner + 2.0 * keys),
        ))
    }

    /// One attention layer's matrices, with its part of the cache.
    fn attention(
        &self,
        hidden: f64,
        heads: f64,
        head_width: f64,
        kv_keys: &[&str],
    ) -> Result<([Matrices; 2], Cache), String> {
        let (split, for_cache, kv_heads, head_values) = match self.size(&["kv_lora_rank"]) {
            Some(rank) => {
                let (plain, rotary, value) = (
                    self.need(&["qk_nope_head_dim"])?,
                    self.need(&["qk_rope_head_dim"])?,
                    self.need(&["v_head_dim"])?,
                );
                let query_rank = self.size(&["q_lora_rank"]);
                let each_head = query_rank.unwrap_or(hidden) * (plain + rotary)
                    + rank * (plain + value)
                    + value * hidden;
                (
                    heads * each_head,
                    hidden * (rank + rotary + query_rank.unwrap_or(0.0)),
                    1.0,
                    rank + rotary,
                )
            }
            None => {
                let unsaid = if self.get(&["multi_query"]) == true {
                    1.0
                } else {
                    heads
                };
                let kv_heads = self.size(kv_keys).unwrap_or(unsaid);
                let projections = if self.get(&["attn_output_gate"]) == true {
                    3.0
                } else {
                    2.0
                };
                (
                    projections * hidden * heads * head_width,
                    2.0 * hidden * kv_heads * head_width,
                    kv_heads,
                    2.0 * head_width,
                )
            }
        };
        let matrices = |parameters, most_shards| Matrices {
            part: Part::Attention,
            parameters,
            most_shards,
        };
        Ok((
            [matrices(split, None), matrices(for_cache, Some(kv_heads))],
            Cache {
                kv_heads,
                head_values,
                is_latent: self.size(&["kv_lora_rank"]).is_some(),
                index: self.index(),
                ..Cache::default()
            },
        ))
    }

    fn index(&self) -> Option<Index> {
        Some(Index {
            heads: self.size(&["index_n_heads"])?,
            width: self.size(&["index_head_dim"])?,
            selected: self.size(&["index_topk"])?,
        })
    }

    fn experts(&self) -> Option<Experts> {
        Some(Experts {
            count: self.expert_count()?,
            active: self
                .size(&["num_experts_per_tok", "experts_per_token"])
                .unwrap_or(2.0),
            width: self.size(&["moe_intermediate_size", "intermediate_size"])?,
        })
    }
}

/// A vision tower, counted as a plain transformer.
fn vision_parameters(config: &Config) -> Option<f64> {
    let hidden = config.size(&["embed_dim", "hidden_size"])?;
    let mlp = config.size(&["intermediate_size"]).unwrap_or(4.0 * hidden);
    let mlp_matrices = if config.get(&["hidden_act"]) == "silu" {
        3.0
    } else {
        2.0
    };
    Some(
        config.size(&["num_hidden_layers", "depth"])?
            * hidden
            * (4.0 * hidden + mlp_matrices * mlp),
    )
}

fn check_understood(text: &Value, config: &Config, is_familiar: bool) -> Result<(), String> {
    let keys = text
        .as_object()
        .into_iter()
        .flatten()
        .filter(|_| !is_familiar);
    let strange = keys
        .filter(|(key, value)| !is_understood(key, value))
        .map(|(key, _)| key.as_str());
    let beyond = BEYOND_US
        .into_iter()
        .filter(|key| !is_neutral(key, config.get(&[key])));
    if let Some(key) = beyond.chain(strange).next() {
        return Err(format!(
            "we cannot count what `{key}` in its config describes"
        ));
    }
    Ok(())
}

fn shared_expert_width(config: &Config, routed_width: f64) -> f64 {
    let stated = config.size(&[
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
    ]);
    let counted = config
        .size(&["n_shared_experts", "num_shared_experts"])
        .unwrap_or(0.0)
        * routed_width;
    stated.unwrap_or(counted)
}

impl Architecture {
    /// `checkpoint_bytes` is what the safetensors index states. The error says why the model cannot be sized.
    pub fn read(whole: &Value, checkpoint_bytes: Option<u64>) -> Result<Architecture, String> {
        let (text, family) = language_model(whole);
        let defaults = family.defaults();
        let config = Config(vec![text, whole, &defaults]);
        check_understood(text, &config, family.is_familiar())?;
        let hidden = config.need(&["hidden_size", "n_embd", "dim"])?;
        let layers = config.need(&["num_hidden_layers", "n_layer", "n_layers"])?;
        let heads = config.need(&Config::HEADS)?;
        let vocabulary = config.need(&["vocab_size"])?;
        if layers > MOST_LAYERS {
            return Err(format!("its config has more than {MOST_LAYERS} layers"));
        }
        let head_width = config
            .size(&["head_dim", "v_head_dim"])
            .unwrap_or(hidden / heads);
        let mlp_width = config
            .size(&[
                "intermediate_size_mlp",
                "intermediate_size",
                "ffn_dim",
                "n_inner",
                "hidden_dim",
            ])
            .unwrap_or(4.0 * hidden);
        let experts = config.experts();
        let kinds = config.layers(layers as usize, experts.is_some())?;
        let count = |kind: Layer| kinds.iter().filter(|other| **other == kind).count() as f64;

        let kv_keys = [
            "num_global_key_value_heads",
            "num_key_value_heads",
            "n_kv_heads",
        ];
        let (windowed, cache) = config.attention(hidden, heads, head_width, &kv_keys[1..])?;
        let (full, full_cache) = config.attention(
            hidden,
            heads,
            config.size(&["global_head_dim"]).unwrap_or(head_width),
            &kv_keys,
        )?;
        let attention = [(full, Layer::Full), (windowed, Layer::Windowed)]
            .into_iter()
            .flat_map(|(both, kind)| {
                both.map(|matrices| Matrices {
                    parameters: matrices.parameters * count(kind),
                    ..matrices
                })
            });
        let (recurrence, state_bytes) = if count(Layer::Recurrent) > 0.0 {
            config.recurrence(hidden)?
        } else {
            (0.0, 0.0)
        };
        let mlp = |width: f64| family.mlp_matrices() * hidden * width;
        let (routed, shared) = experts.map_or((0.0, 0.0), |experts| {
            let shared = shared_expert_width(&config, experts.width);
            (experts.count * mlp(experts.width), mlp(shared))
        });
        let split = [
            (Part::Embedding, vocabulary * hidden),
            (Part::Head, vocabulary * hidden),
            (Part::Recurrence, count(Layer::Recurrent) * recurrence),
            (Part::Mlp, count(Layer::Mlp) * mlp(mlp_width)),
            (Part::Experts, count(Layer::Experts) * routed),
            (Part::SharedExperts, count(Layer::Experts) * shared),
            (
                Part::Vision,
                vision_parameters(&Config(vec![&whole["vision_config"]])).unwrap_or(0.0),
            ),
        ];
        let split = split.map(|(part, parameters)| Matrices {
            part,
            parameters,
            most_shards: None,
        });

        let quantization = Quantization::read(config.get(&["quantization_config"]), layers);
        if quantization.is_guess && checkpoint_bytes.is_none() {
            return Err(
                "we do not know its quantisation, and it has no safetensors index".to_owned(),
            );
        }
        Ok(Architecture {
            is_familiar: family.is_familiar(),
            context: config.usual_context().map(|length| length as u64),
            draft_layers: config
                .size(&["num_nextn_predict_layers", "mtp_num_hidden_layers"])
                .unwrap_or(0.0),
            layers,
            hidden,
            vocabulary,
            heads,
            head_width,
            mlp_width,
            ties_embeddings: config.get(&["tie_word_embeddings"]) == true,
            stored_bits: if config.get(&["dtype", "torch_dtype"]) == "float32" {
                32.0
            } else {
                16.0
            },
            matrices: split.into_iter().chain(attention).collect(),
            experts,
            cache: Cache {
                full_layers: count(Layer::Full),
                window_layers: count(Layer::Windowed),
                window: config.window().unwrap_or(0.0),
                recurrent_layers: count(Layer::Recurrent),
                state_bytes,
                full_heads: Some((full_cache.kv_heads, full_cache.head_values)),
                ..cache
            },
            quantization,
            checkpoint_bytes: checkpoint_bytes
                .filter(|bytes| *bytes > 0)
                .map(|bytes| bytes as f64),
        })
    }

    /// Llama 3 8B, which stands in where only the ratio of two speeds is needed.
    pub fn typical() -> Architecture {
        let config = json!({
            "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
            "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256,
        });
        Architecture::read(&config, None).expect("it has every key")
    }
}
