//! A model's dimensions, and the bytes that its weights and one request's cache take on each GPU.

use serde::{Deserialize, Serialize};

use super::device::GIB;
use super::part::Part;
use super::quantization::Quantization;
use crate::domain::Candidate;
use crate::engine::{Knob, Layout};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Matrices {
    pub part: Part,
    pub parameters: f64,
    /// Beyond this many tensor-parallel ranks they are copied, and no longer split.
    pub most_shards: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Experts {
    pub count: f64,
    pub active: f64,
    pub width: f64,
}

/// Under sparse attention, small keys in 8 bits choose the tokens that are attended to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Index {
    pub heads: f64,
    pub width: f64,
    pub selected: f64,
}

/// What the layers remember of a request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Cache {
    pub full_layers: f64,
    pub window_layers: f64,
    pub window: f64,
    pub recurrent_layers: f64,
    /// Of one recurrent layer, for one request.
    pub state_bytes: f64,
    /// Latent attention has one, which every rank holds.
    pub kv_heads: f64,
    /// The values that one head keeps for a token: its key and its value.
    pub head_values: f64,
    /// These two for the layers of full attention, where they differ from those with a window.
    pub full_heads: Option<(f64, f64)>,
    #[serde(default)]
    pub is_latent: bool,
    pub index: Option<Index>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Architecture {
    /// Whether we know its family. Any other is sized as if it were built like Llama.
    pub is_familiar: bool,
    /// The context that vLLM gives it unasked.
    pub context: Option<u64>,
    /// Layers for multi-token prediction, which are loaded only to speculate.
    pub draft_layers: f64,
    pub(super) layers: f64,
    pub(super) hidden: f64,
    pub(super) vocabulary: f64,
    pub(super) heads: f64,
    pub(super) head_width: f64,
    pub(super) mlp_width: f64,
    pub(super) ties_embeddings: bool,
    /// Of an unquantised weight in the checkpoint.
    pub(super) stored_bits: f64,
    pub(super) matrices: Vec<Matrices>,
    pub(super) experts: Option<Experts>,
    pub(super) cache: Cache,
    pub(super) quantization: Quantization,
    /// By the checkpoint's own index.
    pub(super) checkpoint_bytes: Option<f64>,
}

/// An index up to this factor above our count corrects it. Some state the size before quantisation, which is beyond.
const CREDIBLE_INDEX: f64 = 1.25;

impl Architecture {
    pub fn has_experts(&self) -> bool {
        self.experts.is_some()
    }

    pub(super) fn expert_layers(&self) -> f64 {
        let weights = self.matrices.iter().find(|it| it.part == Part::Experts);
        let layers = |(all, experts): (&Matrices, Experts)| {
            all.parameters / (3.0 * self.hidden * experts.count * experts.width)
        };
        weights.zip(self.experts).map_or(0.0, layers)
    }

    pub fn is_quantized(&self) -> bool {
        self.quantization != Quantization::default()
    }

    fn counted_bytes(&self) -> f64 {
        let bytes = |matrices: &Matrices| {
            let copies = match matrices.part {
                Part::Head if self.ties_embeddings => 0.0,
                Part::Head | Part::Embedding | Part::Vision => 1.0,
                _ => 1.0 + self.draft_layers / self.layers,
            };
            let bits = self
                .quantization
                .bits(matrices.part)
                .unwrap_or(self.stored_bits);
            copies * matrices.parameters * bits / 8.0
        };
        self.matrices.iter().map(bytes).sum()
    }

    /// The index's size over our count, if it is to be believed.
    fn correction(&self) -> Option<f64> {
        let ratio = self.checkpoint_bytes? / self.counted_bytes();
        let is_guess = !self.is_familiar || self.quantization.is_guess;
        (is_guess || ratio < CREDIBLE_INDEX).then_some(ratio)
    }

    /// Whether its weights are known to a few percent.
    pub(super) fn is_weighed(&self) -> bool {
        match self.checkpoint_bytes {
            Some(_) => self.is_familiar && self.correction().is_some(),
            None => self.is_familiar,
        }
    }

    pub fn stored_bytes(&self) -> f64 {
        self.counted_bytes() * self.correction().unwrap_or(1.0)
    }

    /// The parameters on one rank, in all pipeline stages together.
    pub(super) fn parameters(&self, matrices: &Matrices, layout: &Layout) -> f64 {
        let ranks = match matrices.part {
            Part::Experts => layout.tensor * layout.data,
            _ => layout.tensor,
        };
        matrices.parameters / matrices.most_shards.map_or(ranks, |most| ranks.min(most))
    }

    pub(super) fn bits(&self, part: Part, layout: &Layout) -> f64 {
        let is_linear = !matches!(part, Part::Embedding | Part::Head | Part::Vision);
        let asked = layout
            .weight_bits
            .filter(|_| is_linear && !self.is_quantized());
        self.quantization
            .bits(part)
            .or(asked)
            .unwrap_or(layout.value_bits)
    }

    /// On one rank, in all pipeline stages together.
    pub(super) fn bytes(&self, matrices: &Matrices, layout: &Layout) -> f64 {
        let padding = match self.experts {
            // The kernels for mxfp4 work on tiles of 128.
            Some(experts) if matrices.part == Part::Experts && self.quantization.is_tiled => {
                let padded = |length: f64| (length / 128.0).ceil() * 128.0 / length;
                let shards = if layout.expert_parallel {
                    1.0
                } else {
                    layout.tensor * layout.data
                };
                padded(self.hidden) * padded(experts.width / shards)
            }
            _ => 1.0,
        };
        let bits = self.bits(matrices.part, layout) * padding * self.correction().unwrap_or(1.0);
        self.parameters(matrices, layout) * bits / 8.0
    }

    /// On each GPU of one stage. In a pipeline, the first has the embedding and the last the head.
    pub(super) fn weight_bytes(&self, layout: &Layout, stage: usize, layers: f64) -> f64 {
        let (is_first, is_last) = (stage == 0, stage as f64 + 1.0 == layout.pipeline);
        let share = |part: Part| match part {
            Part::Head => f64::from(is_last && !(self.ties_embeddings && is_first)),
            Part::Vision => f64::from(is_first && !layout.text_only),
            Part::Embedding => f64::from(is_first),
            _ => layers / self.layers,
        };
        self.matrices
            .iter()
            .map(|matrices| share(matrices.part) * self.bytes(matrices, layout))
            .sum()
    }

    /// What one token takes on one GPU, in a layer of full attention and in one with a window.
    pub(super) fn token_bytes(&self, layout: &Layout) -> [f64; 2] {
        let usual = (self.cache.kv_heads, self.cache.head_values);
        let bits = layout
            .kv_bits
            .or(self.quantization.kv_bits)
            .unwrap_or(layout.value_bits);
        [self.cache.full_heads.unwrap_or(usual), usual].map(|(heads, values)| {
            ((heads / layout.tensor).max(1.0) * values * bits / 8.0
                + self.cache.index.map_or(0.0, |it| it.width))
                / layout.context_shards
        })
    }

    /// What the host's memory holds for all of a candidate's ranks. Each rank has the size to itself, for all of its GPUs' copies.
    pub fn offloaded_tokens(&self, candidate: &Candidate) -> u64 {
        let (layout, gib) = (
            candidate.layout(),
            candidate.setting(Knob::KvOffload).as_f64().unwrap_or(0.0),
        );
        (layout.data * gib * GIB / (layout.tensor * self.offloaded_bytes(&layout))) as u64
    }

    /// Of one token on one GPU. All layers are kept, also those with a window.
    pub(super) fn offloaded_bytes(&self, layout: &Layout) -> f64 {
        let [in_full, in_window] = self.token_bytes(layout);
        (self.cache.full_layers * in_full + self.cache.window_layers * in_window).max(1.0)
    }

    /// The cache that vLLM sets aside on one rank for a request of `context` tokens, in all pipeline stages together.
    pub(super) fn request_bytes(&self, context: f64, budget: f64, layout: &Layout) -> f64 {
        let cache = &self.cache;
        // vLLM forms groups of equally many layers of one kind, and pads the last of each kind.
        let kinds = [
            cache.full_layers,
            cache.window_layers,
            cache.recurrent_layers,
        ];
        let present = || kinds.into_iter().filter(|layers| *layers > 0.0);
        let (fewest, most) = (
            present().fold(f64::MAX, f64::min),
            present().fold(0.0, f64::max),
        );
        let group = if most < 1.25 * fewest { most } else { fewest };
        let [full, windowed, recurrent] = kinds.map(|layers| (layers / group).ceil() * group);
        // A window must also hold the chunk that is being prefilled, and a state is kept twice for the prefix cache.
        let [in_full, in_window] = self.token_bytes(layout);
        let tokens =
            full * in_full * context + windowed * in_window * context.min(cache.window + budget);
        let states = 2.0 * recurrent * cache.state_bytes / layout.tensor;
        tokens + states
    }
}
