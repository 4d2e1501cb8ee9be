//! The bits of each part of a quantised checkpoint, from its `quantization_config`.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::part::Part;

const LINEAR: [Part; 5] = [
    Part::Attention,
    Part::Recurrence,
    Part::Mlp,
    Part::Experts,
    Part::SharedExperts,
];

/// The first of these that a module's name holds says which part it is. Those of `None` are small, or not loaded.
const MODULES: [(&str, Option<Part>); 17] = [
    ("vis", None),
    ("mtp", None),
    ("norm", None),
    ("router", None),
    ("indexer", None),
    ("conv1d", None),
    ("lm_head", Some(Part::Head)),
    ("shared_expert_gate", None),
    ("shared_expert", Some(Part::SharedExperts)),
    ("experts", Some(Part::Experts)),
    ("in_proj_a", None),
    ("in_proj_b", None),
    ("linear_attn", Some(Part::Recurrence)),
    ("self_attn", Some(Part::Attention)),
    ("gate_proj", Some(Part::Mlp)),
    ("up_proj", Some(Part::Mlp)),
    ("down_proj", Some(Part::Mlp)),
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Quantization {
    /// For each weight, scales included. Later entries win.
    parts: Vec<(Part, f64)>,
    pub kv_bits: Option<f64>,
    /// The columns that share a scale, where vLLM needs each GPU to have whole groups.
    pub group: Option<f64>,
    pub is_tiled: bool,
    /// Absent where only the weights are narrow.
    pub activation_bits: Option<f64>,
    #[serde(default)]
    pub is_integer: bool,
    /// Whether a square of weights shares a scale, which needs kernels of its own.
    #[serde(default)]
    pub is_blockwise: bool,
    /// Whether we do not know the method, so that only the checkpoint's index can tell its size.
    pub is_guess: bool,
}

/// The parts that a list of modules names: by a pattern, or in more than a fifth of the layers.
fn named_parts(modules: &Value, layers: f64) -> Vec<Part> {
    let names = || {
        modules
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
    };
    let part_of = |name: &str| MODULES.iter().find(|(word, _)| name.contains(word))?.1;
    let is_named = |part: &Part| {
        let mut numbered = std::collections::HashSet::new();
        for name in names().filter(|name| part_of(name) == Some(*part)) {
            match name.split('.').find_map(|word| word.parse::<u32>().ok()) {
                Some(layer) => drop(numbered.insert(layer)),
                None => return true,
            }
        }
        numbered.len() as f64 > layers / 5.0
    };
    if names().any(|name| name == "Linear") {
        return LINEAR.to_vec();
    }
    LINEAR
        .into_iter()
        .chain([Part::Head])
        .filter(is_named)
        .collect()
}

/// A group of weights shares a scale: of 8 bits in the floating formats, and else of 16 with a zero point.
fn with_scales(bits: f64, group: &Value, is_float: bool) -> f64 {
    let scale_bits = if is_float { 8.0 } else { 16.0 + bits };
    bits + group
        .as_f64()
        .filter(|size| *size > 0.0)
        .map_or(0.0, |size| scale_bits / size)
}

impl Quantization {
    pub fn read(config: &Value, layers: f64) -> Quantization {
        if config.is_null() {
            return Quantization::default();
        }
        let word = |key: &str| config[key].as_str().unwrap_or_default().to_lowercase();
        let (method, algorithm) = (word("quant_method"), word("quant_algo"));
        let all = |bits: f64| LINEAR.map(|part| (part, bits)).to_vec();
        let groups = config["config_groups"].as_object().into_iter().flatten();
        let by_groups = groups.flat_map(|(_, group)| {
            let weights = &group["weights"];
            let bits = weights["num_bits"]
                .as_f64()
                .map(|bits| with_scales(bits, &weights["group_size"], weights["type"] == "float"));
            named_parts(&group["targets"], layers)
                .into_iter()
                .filter_map(move |part| Some((part, bits?)))
        });
        let mut parts: Vec<(Part, f64)> = by_groups.collect();
        if parts.is_empty() {
            parts = match (
                method.as_str(),
                config["bits"].as_f64().or(config["w_bit"].as_f64()),
            ) {
                ("mxfp4", _) => vec![(Part::Experts, 4.25)],
                ("fp8" | "fbgemm_fp8", _) => all(8.0),
                ("bitsandbytes", _) if config["load_in_4bit"] == true => all(4.5),
                ("bitsandbytes", _) => all(8.0),
                (_, Some(bits)) => all(with_scales(bits, &config["group_size"], false)),
                _ if algorithm.contains("nvfp4") => all(4.5),
                _ if algorithm == "fp8" => all(8.0),
                _ => Vec::new(),
            };
        }
        let is_guess = parts.is_empty();
        if is_guess {
            parts = all(8.0);
        }
        for key in [
            "ignore",
            "modules_to_not_convert",
            "ignored_layers",
            "exclude_modules",
            "llm_int8_skip_modules",
        ] {
            let spared = named_parts(&config[key], layers);
            parts.retain(|(part, _)| !spared.contains(part));
        }
        let has_fp8_cache =
            word("kv_cache_quant_algo") == "fp8" || config["kv_cache_scheme"].is_object();
        let in_groups = config["config_groups"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(_, group)| &group["weights"]);
        // With reordered columns, every GPU keeps all of the scales.
        let places = in_groups
            .chain([config])
            .filter(|it| it["desc_act"] != true && it["actorder"] != "group");
        let sizes = places.flat_map(|it| {
            [
                &it["group_size"],
                &it["q_group_size"],
                &it["weight_block_size"][1],
                &it["block_structure"][1],
            ]
        });
        let groups = || {
            config["config_groups"]
                .as_object()
                .into_iter()
                .flatten()
                .map(|(_, group)| group)
        };
        let stated = groups().filter_map(|group| group["input_activations"]["num_bits"].as_f64());
        let implied = match (method.as_str(), algorithm.as_str()) {
            ("fp8" | "fbgemm_fp8" | "mxfp4", _) | (_, "fp8") => Some(8.0),
            (_, "nvfp4") => Some(4.0),
            _ => None,
        };
        Quantization {
            activation_bits: stated.reduce(f64::min).or(implied),
            is_integer: groups().any(|group| group["input_activations"]["type"] == "int"),
            is_blockwise: config["weight_block_size"].is_array()
                || groups().any(|group| group["weights"]["block_structure"].is_array()),
            group: sizes.filter_map(Value::as_f64).find(|size| *size > 1.0),
            parts,
            kv_bits: has_fp8_cache.then_some(8.0),
            is_tiled: method == "mxfp4",
            is_guess,
        }
    }

    pub fn bits(&self, part: Part) -> Option<f64> {
        self.parts
            .iter()
            .rfind(|(other, _)| *other == part)
            .map(|(_, bits)| *bits)
    }
}
