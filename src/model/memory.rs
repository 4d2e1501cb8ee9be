//! How a candidate divides a GPU's memory, and whether it can start.

use std::cmp::Reverse;

use super::architecture::Architecture;
use super::device::{Device, GIB};
use crate::domain::{Candidate, GRAPH_BOUNDS, text};
use crate::engine::Knob;
use crate::engine::Knob::MaxLen;
use crate::engine::Layout;

// These four are read from the logs of vLLM 0.19 on H100s.
/// The sampler holds each logit of a full batch several times.
const LOGIT_BYTES: f64 = 14.2;
/// Outside PyTorch's allocator: alone, and with NCCL's buffers for NVLink.
const RUNTIME_BYTES: (f64, f64) = (0.25 * GIB, 2.1 * GIB);
const GRAPH_BYTES: f64 = GIB;
/// The least share of our count that the weights can be: where we know the family, and where an MLP may lack its gate.
const LEAST_WEIGHTS: (f64, f64) = (0.97, 0.6);

#[derive(Clone, Debug, PartialEq)]
pub enum Room {
    Enough,
    /// By our figures it does not fit, but they may be wrong by as much.
    Doubtful,
    Lacking(String),
}

#[derive(Clone, Debug)]
pub struct Memory {
    /// On each GPU of the pipeline stage that has the least room.
    pub weight_bytes: f64,
    pub kv_bytes: f64,
    /// For the replica: the requests of full length that fit at once, times that length.
    pub kv_tokens: u64,
    /// The longest context that one request could have, up to the one asked for.
    pub longest_context: u64,
    pub room: Room,
    /// That stage's share of the layers.
    stage_share: f64,
}

/// The peak of vLLM's profiling run: a full step through an MLP, or the sampling of a full batch.
fn activation_bytes(model: &Architecture, layout: &Layout, seqs: f64, tokens: f64) -> f64 {
    let width = layout.value_bits / 8.0;
    let forward = tokens * width * (3.0 * model.mlp_width / layout.tensor + 4.0 * model.hidden);
    let sampling = seqs * model.vocabulary * LOGIT_BYTES + tokens * width * 2.0 * model.hidden;
    let routing = model.experts.map_or(0.0, |experts| {
        let widest = model.hidden.max(2.0 * experts.width / layout.tensor);
        tokens * width * experts.active * (widest + model.hidden)
    });
    forward.max(sampling) + routing
}

fn size(bytes: f64) -> String {
    text::bytes(bytes.max(0.0) as u64)
}

impl Memory {
    /// As on vLLM 0.35. The error names a flag whose effect on memory we cannot tell.
    pub fn of(
        model: &Architecture,
        device: &Device,
        candidate: &Candidate,
    ) -> Result<Memory, String> {
        if let Some(flag) = candidate.features().unsizable_flag {
            return Err(format!("we cannot tell what `{flag}` does to its memory"));
        } else if candidate.features().names_stored_quantization
            && !model.is_quantized()
            && model.checkpoint_bytes.is_none()
        {
            return Err(
                "its config does not describe its quantisation, and it has no safetensors index"
                    .to_owned(),
            );
        }
        let stages = model
            .stages(candidate)
            .unwrap_or(vec![model.layers])
            .into_iter()
            .enumerate();
        let each = stages
            .filter(|(_, layers)| *layers > 0.0)
            .map(|stage| Memory::of_stage(model, device, candidate, stage));
        let tightest = each.min_by_key(|it| {
            (
                !matches!(it.room, Room::Lacking(_)),
                it.kv_tokens,
                Reverse(it.weight_bytes as u64),
            )
        });
        let memory = tightest.ok_or("it has no layers")?;
        Ok(match model.refusal(candidate) {
            Some(reason) => Memory {
                room: Room::Lacking(reason),
                kv_tokens: 0,
                kv_bytes: 0.0,
                ..memory
            },
            None => memory,
        })
    }

    fn of_stage(
        model: &Architecture,
        device: &Device,
        candidate: &Candidate,
        (stage, layers): (usize, f64),
    ) -> Memory {
        let layout = candidate.layout();
        let (seqs, tokens) = candidate.limits_or(device.default_limits(candidate));
        let (seqs, tokens) = (seqs as f64, tokens as f64);
        let asked = candidate.number(Knob::MaxLen).or(model.context);
        let context = asked.unwrap_or(1 << 12);
        let need = |context: u64| {
            model.request_bytes(context as f64, tokens, &layout) * layers / model.layers
        };

        let weight_bytes = model.weight_bytes(&layout, stage, layers);
        // A share that is given leaves room for the graphs beyond it.
        let utilization = candidate
            .flags
            .get(Knob::Memory.key())
            .and_then(|share| share.as_f64());
        let allowed =
            device.memory_bytes * utilization.unwrap_or(candidate.features().usual_memory);
        let graphs = if utilization.is_some() || candidate.is_eager() {
            0.0
        } else {
            // Assumed: larger graphs take more, but share most of their buffers.
            GRAPH_BYTES
                * (candidate.asked_graph().unwrap_or(0) as f64 / f64::from(GRAPH_BOUNDS[0]))
                    .max(1.0)
                    .powf(0.75)
        };
        let runtime = if layout.tensor > 1.0 && device.has_fast_link() {
            RUNTIME_BYTES.1
        } else {
            RUNTIME_BYTES.0
        };
        let left = allowed
            - weight_bytes
            - activation_bytes(model, &layout, seqs, tokens)
            - runtime
            - graphs;
        let fixed = candidate.number(Knob::KvBytes).map(|bytes| bytes as f64);
        let kv_bytes = fixed.unwrap_or(left).max(0.0);

        let least_weights = weight_bytes
            * if model.is_weighed() {
                LEAST_WEIGHTS.0
            } else {
                LEAST_WEIGHTS.1
            };
        let reach = if fixed.is_some() {
            device.memory_bytes
        } else {
            allowed
        };
        let most_kv = fixed.unwrap_or(reach - least_weights);
        let is_binding = candidate.features().needs_room_for_context
            && asked.is_some()
            && candidate.setting(Knob::MaxLen) != "auto";
        let gpu = format!("each {}", device.name);
        let room = if least_weights > reach {
            Room::Lacking(format!(
                "its weights take {} of {gpu}, which gives it {}; the model needs more GPUs or quantisation",
                size(weight_bytes),
                size(reach)
            ))
        } else if is_binding && model.is_familiar && LEAST_WEIGHTS.0 * need(context) > most_kv {
            Room::Lacking(format!(
                "one request of {context} tokens needs {} of KV cache, and {} of weights leave about {} of {gpu}; \
                 lower {MaxLen}, or use more GPUs",
                size(need(context)),
                size(weight_bytes),
                size(kv_bytes)
            ))
        } else if kv_bytes < need(if is_binding { context } else { 1 }) {
            Room::Doubtful
        } else {
            Room::Enough
        };

        let (mut longest_context, mut too_long) = (0, context.saturating_add(1));
        while too_long - longest_context > 1 {
            let middle = longest_context.midpoint(too_long);
            *(if need(middle) <= kv_bytes {
                &mut longest_context
            } else {
                &mut too_long
            }) = middle;
        }
        let kv_tokens = (layout.data * kv_bytes / need(context) * context as f64) as u64;
        Memory {
            weight_bytes,
            kv_bytes,
            kv_tokens,
            longest_context,
            room,
            stage_share: layers / model.layers,
        }
    }

    /// For a hybrid, the requests whose states fit on one rank, each kept twice. A cap far above this is refused at the start.
    pub fn most_states(&self, model: &Architecture, candidate: &Candidate) -> Option<u64> {
        let each = 2.0 * self.stage_share * model.cache.recurrent_layers * model.cache.state_bytes
            / candidate.layout().tensor;
        (each > 0.0).then(|| (self.kv_bytes / each) as u64)
    }

    /// The tokens that the replica holds of decoding requests of this length. A window or a state makes that depend on it.
    pub fn tokens_of(&self, model: &Architecture, candidate: &Candidate, context: f64) -> u64 {
        let layout = candidate.layout();
        let each = self.stage_share * model.request_bytes(context, 0.0, &layout);
        (layout.data * self.kv_bytes / each * context) as u64
    }
}
