//! A roofline for one engine step. It runs the simulator, and tells `auto` roughly what a change will do.

use super::architecture::Architecture;
use super::device::Device;
use super::part::Part;
use crate::domain::Candidate;
use crate::performance::scheduler::Batch;

// Assumed, for each layer: what its kernels cost whatever their size, the gaps between them outside a CUDA graph, and
// the time that the host needs to launch them one by one.
const LAYER_S: f64 = 45e-6;
const LAYER_GAPS_S: f64 = 20e-6;
const LAYER_LAUNCH_S: f64 = 300e-6;
/// Assumed: the latency of one all-reduce, over NVLink and over PCIe.
const REDUCE_S: (f64, f64) = (8e-6, 30e-6);

/// Seconds, for one data-parallel rank.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    /// Of every step, without the experts.
    pub step_s: f64,
    /// Reading all experts. A step reads those that its tokens are routed to.
    pub experts_s: f64,
    pub per_token_s: f64,
    /// On top of that, for a token that is sampled.
    pub per_sample_s: f64,
    pub per_context_token_s: f64,
    pub per_attention_pair_s: f64,
    /// The chance that a token passes over a given expert.
    unrouted: f64,
    layers: f64,
}

impl Speed {
    pub fn of(model: &Architecture, device: &Device, candidate: &Candidate) -> Speed {
        let layout = candidate.layout();
        let routed = model
            .experts
            .map_or(0.0, |experts| (experts.active / experts.count).min(1.0));
        let attending = model.cache.full_layers + 0.25 * model.cache.window_layers;
        let [in_full, in_window] = model.token_bytes(&layout);
        let context_bytes =
            model.cache.full_layers * in_full + 0.25 * model.cache.window_layers * in_window;
        let mut speed = Speed {
            step_s: model.layers * LAYER_S,
            experts_s: 0.0,
            per_token_s: 0.0,
            per_sample_s: 0.0,
            per_context_token_s: context_bytes / device.bytes_per_s(),
            per_attention_pair_s: 4.0 * attending * model.heads * model.head_width
                / layout.tensor
                / device.flops(false),
            unrouted: 1.0 - routed,
            layers: model.layers,
        };
        for matrices in &model.matrices {
            let read_s = model.bytes(matrices, &layout) / device.bytes_per_s();
            let flops = device.flops(model.bits(matrices.part, &layout) == 8.0);
            let compute_s = 2.0 * model.parameters(matrices, &layout) / flops;
            match matrices.part {
                Part::Embedding | Part::Vision => {}
                Part::Head => {
                    (speed.step_s, speed.per_sample_s) = (speed.step_s + read_s, compute_s)
                }
                Part::Experts => {
                    speed.experts_s = read_s;
                    speed.per_token_s += routed * layout.data * compute_s;
                }
                _ => {
                    speed.step_s += read_s;
                    speed.per_token_s += compute_s;
                }
            }
        }
        if layout.tensor > 1.0 {
            let reduces = 2.0 * model.layers;
            let bytes = model.hidden * layout.value_bits / 8.0 * 2.0 * (layout.tensor - 1.0)
                / layout.tensor;
            speed.step_s += reduces
                * if device.has_fast_link() {
                    REDUCE_S.0
                } else {
                    REDUCE_S.1
                };
            speed.per_token_s += reduces * bytes / device.link_bytes_per_s();
        }
        // Assumed: the stages of a pipeline overlap by half.
        speed.per_token_s /= layout.pipeline.sqrt();
        speed
    }

    /// `drafts` are verified for each decoding sequence, and a step of more than `largest_graph` tokens runs eagerly.
    pub fn batch_s(&self, batch: &Batch, drafts: u32, largest_graph: u32) -> f64 {
        let sampled = f64::from(batch.decodes) * f64::from(1 + drafts);
        let tokens = f64::from(batch.prefill_tokens) + sampled;
        let on_gpu = self.step_s
            + self.experts_s * (1.0 - self.unrouted.powf(tokens))
            + self.per_token_s * tokens
            + self.per_sample_s * sampled
            + self.per_context_token_s * batch.context_tokens as f64
            + self.per_attention_pair_s * batch.attention_pairs as f64;
        if tokens <= largest_graph.into() {
            on_gpu
        } else {
            (on_gpu + self.layers * LAYER_GAPS_S).max(self.layers * LAYER_LAUNCH_S)
        }
    }
}
