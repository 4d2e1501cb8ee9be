//! What the roofline takes from real GPUs. `cargo bench --bench predict -- fit` prints these values, and the part `accuracy`
//! judges them on the models and GPUs that it leaves out.

use serde::{Deserialize, Serialize};

use crate::domain::EngineName;

/// None is for one model. Shares are of a data sheet's rates, and times are in seconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Constants {
    /// The shares of the memory's bandwidth at which weights, experts and the KV cache are read.
    pub weights_bandwidth: f64,
    pub experts_bandwidth: f64,
    pub cache_bandwidth: f64,
    /// The shares of the arithmetic in 16 bits.
    pub matrix_flops: f64,
    pub experts_flops: f64,
    pub attention_flops: f64,
    /// The factors on it in 8 bits, in 4 bits, and where narrow weights are widened first.
    pub gain_8_bits: f64,
    pub gain_4_bits: f64,
    pub gain_widened: f64,
    /// The factors on all of those shares for a generation. Hopper has 1.
    pub blackwell_bandwidth: f64,
    pub blackwell_flops: f64,
    pub graphics_bandwidth: f64,
    pub graphics_flops: f64,
    /// How often a token's hidden state goes through memory: in a layer, for each of its experts, and in a recurrent layer.
    pub layer_passes: f64,
    pub expert_passes: f64,
    pub recurrent_passes: f64,
    /// See `Roofline::spread`.
    pub routing_spread: f64,
    /// The busiest GPU's work on whole experts, over the mean.
    pub expert_imbalance: f64,
    /// What a layer's kernels cost whatever their size, and what experts, quantised activations and scales by block add.
    pub layer_s: f64,
    pub expert_layer_s: f64,
    pub quantized_layer_s: f64,
    pub blockwise_layer_s: f64,
    pub step_s: f64,
    pub sample_s: f64,
    /// Over NVLink: an all-reduce between two GPUs, a layer's exchange between data-parallel ranks, and the share of the bandwidth.
    pub reduce_s: f64,
    pub exchange_s: f64,
    pub link_bandwidth: f64,
    /// The host's time to launch a layer: beyond the graphs, what experts add to that, within them, and what recurrence adds.
    pub eager_layer_s: f64,
    pub eager_experts_s: f64,
    pub piecewise_layer_s: f64,
    pub recurrent_launch_s: f64,
    /// An API server's time for a streamed token, a request, and a token of its prompt.
    pub streaming_s: f64,
    pub request_s: f64,
    pub tokenizing_s: f64,
}

pub const FITTED: Constants = Constants {
    weights_bandwidth: 0.809,
    experts_bandwidth: 0.803,
    cache_bandwidth: 0.74,
    matrix_flops: 0.763,
    experts_flops: 0.352,
    attention_flops: 0.508,
    gain_8_bits: 1.57,
    gain_4_bits: 2.34,
    gain_widened: 0.683,
    blackwell_bandwidth: 0.99,
    blackwell_flops: 0.913,
    graphics_bandwidth: 1.08,
    graphics_flops: 1.08,
    layer_passes: 26.4,
    expert_passes: 8.1,
    recurrent_passes: 10.2,
    routing_spread: 0.813,
    expert_imbalance: 1.17,
    layer_s: 4.65e-5,
    expert_layer_s: 1.66e-5,
    quantized_layer_s: 9.95e-6,
    blockwise_layer_s: 2.81e-5,
    step_s: 0.000282,
    sample_s: 1.52e-5,
    reduce_s: 2.99e-6,
    exchange_s: 3.56e-5,
    link_bandwidth: 0.55,
    eager_layer_s: 0.000709,
    eager_experts_s: 0.000136,
    piecewise_layer_s: 0.000191,
    recurrent_launch_s: 0.000286,
    streaming_s: 7.37e-5,
    request_s: 0.00511,
    tokenizing_s: 2.71e-6,
};

/// Those that an engine's kernels and its host code decide, fitted anew to SGLang's runs by the part `fit-sglang`.
const FITTED_SGLANG: Constants = Constants {
    experts_bandwidth: 0.787,
    cache_bandwidth: 0.741,
    matrix_flops: 0.77,
    experts_flops: 0.348,
    attention_flops: 0.507,
    layer_s: 4.61e-5,
    expert_layer_s: 1.73e-5,
    step_s: 0.000282,
    sample_s: 1.46e-5,
    reduce_s: 2.98e-6,
    eager_layer_s: 0.000616,
    streaming_s: 7.2e-5,
    request_s: 0.00514,
    ..FITTED
};

impl Constants {
    pub fn of(engine: EngineName) -> &'static Constants {
        match engine {
            EngineName::Vllm => &FITTED,
            EngineName::Sglang => &FITTED_SGLANG,
        }
    }
}

/// Nine in ten runs of a model that the fit left out are within this logarithm of the prediction: dense, and with experts.
pub fn errors(engine: EngineName) -> [f64; 2] {
    match engine {
        EngineName::Vllm => [0.15, 0.27],
        EngineName::Sglang => [0.26, 0.37],
    }
}
