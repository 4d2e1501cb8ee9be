//! A candidate's roofline, from the model's dimensions and the GPU's data sheet.

use super::architecture::Architecture;
use super::constants::{Constants, errors};
use super::device::Device;
use super::part::Part;
use super::sheets::Generation;
use crate::domain::{Attention, Candidate, Product, Roofline, largest_graph};
use crate::engine::{Knob, Layout};

// No public run has any of these, so they are assumed.
/// The latency of an all-reduce over PCIe, over that over NVLink.
const PCIE_LATENCY: f64 = 5.0;
/// What one GPU copies from the host's memory.
const HOST_BYTES_PER_S: f64 = 25e9;
/// The shares that ROCm's kernels reach, over those of CUDA's.
const INSTINCT_SHARE: f64 = 0.7;
/// The part of a streamed token's cost that a chunk of several pays only once.
const CHUNK_SHARE: f64 = 0.8;
/// What the error may grow by for each thing that the fit never saw, and for kernels that are not CUDA's.
const UNSEEN_ERRORS: (f64, f64) = (0.2, 0.45);

#[derive(Clone, Copy)]
pub struct Speed<'a> {
    pub model: &'a Architecture,
    pub device: &'a Device,
    pub candidate: &'a Candidate,
    pub constants: &'a Constants,
}

/// A GPU's bytes and operations in a second, before the share that a kernel reaches.
struct Peak {
    bytes: f64,
    flops: f64,
}

impl Speed<'_> {
    fn peak(&self) -> Peak {
        let (it, rates) = (self.constants, self.device.rates());
        let (bandwidth, flops) = match self.device.generation() {
            Generation::Blackwell => (it.blackwell_bandwidth, it.blackwell_flops),
            Generation::Graphics => (it.graphics_bandwidth, it.graphics_flops),
            Generation::Instinct => (INSTINCT_SHARE, INSTINCT_SHARE),
            Generation::Hopper | Generation::Ampere | Generation::Unknown => (1.0, 1.0),
        };
        Peak {
            bytes: 1e9 * bandwidth * rates.memory_gb_s,
            flops: 1e12 * flops * rates.tflops,
        }
    }

    /// The bits in which a part is multiplied, if the GPU can do that in fewer than 16.
    fn narrow_bits(&self, part: Part, layout: &Layout) -> Option<f64> {
        let stored = &self.model.quantization;
        let activations = if self.model.is_quantized() {
            stored.activation_bits
        } else {
            layout.weight_bits
        };
        let bits = activations?.max(4.0 * (self.model.bits(part, layout) / 4.0).floor());
        let is_native = match self.model.bits(part, layout) {
            16.0.. => false,
            8.0.. => self.device.rates().has_fp8 || stored.is_integer,
            _ => self.device.has_fp4(),
        };
        is_native.then_some(bits)
    }

    fn add_matrices(&self, roofline: &mut Roofline, layout: &Layout) {
        let (it, model, peak) = (self.constants, self.model, self.peak());
        let routed = model
            .experts
            .map_or(0.0, |experts| (experts.active / experts.count).min(0.999));
        let is_uneven = layout.expert_parallel && layout.tensor * layout.data > 1.0;
        let imbalance = if is_uneven { it.expert_imbalance } else { 1.0 };
        (roofline.routing, roofline.spread) = (-(1.0 - routed).ln(), it.routing_spread);
        for matrices in &model.matrices {
            let gain = match (
                self.narrow_bits(matrices.part, layout),
                model.bits(matrices.part, layout),
            ) {
                (Some(..8.0), _) => it.gain_4_bits,
                (Some(_), _) => it.gain_8_bits,
                (None, ..16.0) => it.gain_widened,
                (None, bits) => 16.0 / bits,
            };
            let (product, bandwidth, flops) = match matrices.part {
                Part::Embedding | Part::Vision => continue,
                Part::Experts => (
                    &mut roofline.experts,
                    it.experts_bandwidth / imbalance,
                    it.experts_flops / imbalance / routed.max(1e-9),
                ),
                Part::Head => (&mut roofline.head, it.weights_bandwidth, it.matrix_flops),
                _ => (&mut roofline.dense, it.weights_bandwidth, it.matrix_flops),
            };
            product.read_s += model.bytes(matrices, layout) / (bandwidth * peak.bytes);
            product.per_token_s +=
                2.0 * model.parameters(matrices, layout) / (gain * flops * peak.flops);
        }
    }

    fn add_attention(&self, roofline: &mut Roofline, layout: &Layout) {
        let (it, model, cache, peak) = (self.constants, self.model, &self.model.cache, self.peak());
        let (bytes_per_s, flops) = (
            it.cache_bandwidth * peak.bytes,
            it.attention_flops * peak.flops,
        );
        let heads = model.heads / layout.tensor;
        // Under latent attention each head multiplies all of the latent, once as its key and once as its value.
        let decoding_s =
            heads * cache.head_values * if cache.is_latent { 4.0 } else { 2.0 } / flops;
        let attention = |layers: f64, bytes: f64| Attention {
            per_context_token_s: layers * (bytes / bytes_per_s).hypot(decoding_s),
            per_pair_s: layers * 4.0 * heads * model.head_width / flops,
        };
        let [in_full, in_window] = model.token_bytes(layout);
        (roofline.full, roofline.windowed, roofline.window) = (
            attention(cache.full_layers, in_full),
            attention(cache.window_layers, in_window),
            cache.window,
        );
        if let Some(index) = cache.index {
            (roofline.windowed, roofline.window) = (roofline.full, index.selected);
            roofline.full = Attention {
                per_context_token_s: cache.full_layers * index.width / bytes_per_s,
                per_pair_s: cache.full_layers * index.heads * index.width / flops,
            };
        }
        roofline.per_loaded_token_s = model.offloaded_bytes(layout) / HOST_BYTES_PER_S;
        // A state is read and written back.
        roofline.per_sample_s +=
            2.0 * cache.recurrent_layers * cache.state_bytes / layout.tensor / bytes_per_s;
    }

    fn add_links(&self, roofline: &mut Roofline, layout: &Layout) {
        let (it, model) = (self.constants, self.model);
        let latency = if self.device.has_fast_link() {
            1.0
        } else {
            PCIE_LATENCY
        };
        let bytes_per_s = 1e9 * it.link_bandwidth * self.device.rates().link_gb_s;
        let reduce = |gpus: f64| {
            let bytes = model.hidden * layout.value_bits / 8.0 * 2.0 * (gpus - 1.0) / gpus;
            (
                latency * it.reduce_s * gpus.log2().sqrt(),
                bytes / bytes_per_s,
            )
        };
        let exchanging = if layout.data > 1.0 {
            model.expert_layers()
        } else {
            0.0
        };
        let (within, across) = (reduce(layout.tensor), reduce(layout.tensor * layout.data));
        let reduces = 2.0 * model.layers - exchanging;
        roofline.fixed_s += reduces * within.0
            + exchanging * (across.0 + latency * it.exchange_s)
            + 2.0 * model.cache.full_layers * reduce(layout.context_shards).0;
        roofline.per_token_s += reduces * within.1;
        roofline.per_exchanged_token_s += exchanging * across.1;
    }

    /// What does not depend on the size of a matrix.
    fn add_overheads(&self, roofline: &mut Roofline, layout: &Layout) {
        let (it, model, candidate) = (self.constants, self.model, self.candidate);
        let (sparse, recurrent) = (model.expert_layers(), model.cache.recurrent_layers);
        let main = if model.has_experts() {
            Part::Experts
        } else {
            Part::Mlp
        };
        let is_narrow = self.narrow_bits(main, layout).is_some() && !model.quantization.is_tiled;
        let quantizing_s = it.quantized_layer_s
            + f64::from(model.quantization.is_blockwise) * it.blockwise_layer_s;
        roofline.fixed_s += it.step_s
            + model.layers * (it.layer_s + f64::from(is_narrow) * quantizing_s)
            + sparse * it.expert_layer_s;
        let pass_s = model.hidden * layout.value_bits / 8.0 / self.peak().bytes;
        roofline.per_token_s += pass_s
            * (model.layers * it.layer_passes + recurrent * it.recurrent_passes / layout.tensor);
        let holders = if layout.expert_parallel {
            layout.tensor * layout.data
        } else {
            1.0
        };
        let active = model.experts.map_or(0.0, |experts| experts.active);
        roofline.per_exchanged_token_s += pass_s * sparse * active * it.expert_passes / holders;
        roofline.per_sample_s += it.sample_s;
        let recurrent_s = recurrent * it.recurrent_launch_s;
        roofline.piecewise_s =
            (model.layers * it.piecewise_layer_s + recurrent_s) / layout.pipeline;
        roofline.eager_s =
            (model.layers * it.eager_layer_s + sparse * it.eager_experts_s + recurrent_s)
                / layout.pipeline;
        let count = |knob, otherwise| candidate.number(knob).unwrap_or(otherwise).max(1) as f64;
        roofline.streaming_s = it.streaming_s
            * (1.0 - CHUNK_SHARE + CHUNK_SHARE / count(Knob::StreamInterval, 1))
            / count(Knob::ApiServers, candidate.ranks());
    }

    pub fn roofline(&self) -> Roofline {
        let (candidate, layout) = (self.candidate, self.candidate.layout());
        let (seqs, _) = candidate.limits_or(self.device.default_limits(candidate));
        let drafts = candidate.drafts().unwrap_or(0).min(1 << 10);
        let asked = candidate
            .asked_graph()
            .map(|size| size.min(u32::MAX.into()) as u32);
        let graph = largest_graph(seqs, drafts, asked);
        let mut it = Roofline {
            largest_graph: if candidate.is_eager() {
                0.0
            } else {
                graph as f64
            },
            drafts: drafts.into(),
            ranks: layout.data,
            ..Roofline::default()
        };
        self.add_matrices(&mut it, &layout);
        self.add_attention(&mut it, &layout);
        self.add_links(&mut it, &layout);
        self.add_overheads(&mut it, &layout);
        if !candidate.features().drafts_from_prompt {
            // Each draft goes through one layer and the head.
            it.drafting = Product {
                read_s: it.drafts
                    * (it.head.read_s + (it.dense.read_s + it.fixed_s) / self.model.layers),
                per_token_s: it.drafts * it.head.per_token_s,
            };
        }
        // Assumed: the stages of a pipeline overlap by half.
        for time in [
            &mut it.per_token_s,
            &mut it.dense.per_token_s,
            &mut it.experts.per_token_s,
        ] {
            *time /= layout.pipeline.sqrt();
        }
        it
    }

    /// A request's time outside the engine.
    pub fn front_end_s(&self, prompt_tokens: f64) -> f64 {
        self.constants.request_s + self.constants.tokenizing_s * prompt_tokens
    }

    /// What it has that none of the fit's whole servers had.
    pub fn unseen(&self) -> Vec<&'static str> {
        let (candidate, device, layout) = (self.candidate, self.device, self.candidate.layout());
        let all = [
            (
                !matches!(
                    device.generation(),
                    Generation::Hopper | Generation::Blackwell
                ),
                "this family of GPUs",
            ),
            (
                candidate.gpus() > 1 && !device.has_fast_link(),
                "PCIe between GPUs",
            ),
            (
                layout.tensor * layout.data > device.per_machine() as f64,
                "more GPUs than one machine usually links",
            ),
            (layout.pipeline > 1.0, "a pipeline"),
            (layout.context_shards > 1.0, "context parallelism"),
            (candidate.features().speculates, "speculation"),
            (candidate.is_eager(), "eager mode"),
            (self.model.cache.index.is_some(), "sparse attention"),
            (!self.model.is_familiar, "this family of models"),
        ];
        all.into_iter()
            .filter_map(|(has, what)| has.then_some(what))
            .collect()
    }

    /// The half-width of a step time's 90% interval, as a logarithm.
    pub fn error(&self) -> f64 {
        let is_foreign = matches!(
            self.device.generation(),
            Generation::Instinct | Generation::Unknown
        );
        errors(self.candidate.engine)[usize::from(self.model.has_experts())]
            .hypot(UNSEEN_ERRORS.0 * (self.unseen().len() as f64).sqrt())
            .hypot(UNSEEN_ERRORS.1 * f64::from(is_foreign))
    }
}
