//! The layouts that vLLM refuses for a model, and how a pipeline divides its layers.

use super::architecture::Architecture;
use super::part::Part;
use crate::domain::Candidate;
use crate::engine::Knob;
use crate::engine::Knob::{DecodeContextParallel, ExpertParallel, TensorParallel};

/// vLLM 0.35 divides the blocks of routed experts further, down to this many columns.
const FINEST_EXPERT_BLOCK: f64 = 32.0;

impl Architecture {
    /// Whether vLLM can split its attention over this many ranks.
    pub fn splits_into(&self, ranks: u64) -> bool {
        let (heads, kv_heads) = (self.heads as u64, self.cache.kv_heads as u64);
        heads.is_multiple_of(ranks)
            && (kv_heads.is_multiple_of(ranks) || ranks.is_multiple_of(kv_heads))
    }

    /// The layers of each stage. vLLM gives those that are left over to the stages before the last.
    pub(super) fn stages(&self, candidate: &Candidate) -> Result<Vec<f64>, String> {
        let (count, layers) = (candidate.layout().pipeline as usize, self.layers as usize);
        if count > layers {
            return Err(format!(
                "the model's {layers} layers cannot fill {count} pipeline stages"
            ));
        }
        match candidate.features().pipeline_partition {
            Some(given) if given.len() == count && given.iter().sum::<f64>() == self.layers => {
                Ok(given)
            }
            Some(_) => Err(format!(
                "the pipeline's partition must have {count} numbers that add up to the model's {layers} layers"
            )),
            None => {
                let has_extra = |stage: usize| (2..layers % count + 2).contains(&(count - stage));
                Ok((0..count)
                    .map(|stage| (layers / count + usize::from(has_extra(stage))) as f64)
                    .collect())
            }
        }
    }

    /// The GPUs that would each hold a copy of the same KV head, and can share it out.
    pub fn most_context_shards(&self, tensor: f64) -> f64 {
        if self.cache.is_latent {
            tensor
        } else {
            (tensor / self.cache.kv_heads).floor().max(1.0)
        }
    }

    fn context_refusal(&self, tensor: f64, shards: f64) -> Option<String> {
        let (kv_heads, most) = (self.cache.kv_heads, self.most_context_shards(tensor));
        let divides = tensor % shards == 0.0
            && (self.cache.is_latent || (self.heads / kv_heads).floor() % shards == 0.0);
        (shards > most || !divides).then(|| {
            format!("with {kv_heads} KV heads and {TensorParallel} {tensor}, {DecodeContextParallel} must divide {most}, and is {shards}")
        })
    }

    /// Quantised weights share their scales in groups, and no group can lie on two GPUs.
    fn group_refusal(&self, candidate: &Candidate) -> Option<String> {
        let (layout, group) = (candidate.layout(), self.quantization.group?);
        let is_split = |part: Part| {
            self.quantization.bits(part).is_some()
                && self
                    .matrices
                    .iter()
                    .any(|it| it.part == part && it.parameters > 0.0)
        };
        let experts = self
            .experts
            .filter(|_| !layout.expert_parallel)
            .map_or(0.0, |experts| experts.width);
        let widths = [
            (
                Part::Mlp,
                "MLP",
                self.mlp_width,
                layout.tensor,
                group,
                format!("another {TensorParallel}"),
            ),
            (
                Part::Experts,
                "experts",
                experts,
                layout.tensor * layout.data,
                group.min(FINEST_EXPERT_BLOCK),
                ExpertParallel.to_string(),
            ),
        ];
        widths.into_iter().find_map(|(part, name, width, ranks, unit, cure)| {
            (ranks > 1.0 && is_split(part) && (width / ranks) % unit != 0.0).then(|| {
                format!("the {width} columns of its {name} are quantised in groups of {group}, which cannot be divided over {ranks} GPUs; use {cure}")
            })
        })
    }

    /// Why vLLM would refuse to lay the model over the GPUs in this way.
    pub fn refusal(&self, candidate: &Candidate) -> Option<String> {
        let layout = candidate.layout();
        if !self.splits_into(layout.tensor as u64) {
            return Some(format!(
                "the model's {} attention heads and {} KV heads cannot be divided by {TensorParallel} {}",
                self.heads, self.cache.kv_heads, layout.tensor
            ));
        }
        let for_context = self
            .context_refusal(layout.tensor, layout.context_shards)
            .filter(|_| candidate.number(Knob::PrefillContextParallel) <= Some(1));
        self.stages(candidate)
            .err()
            .or(for_context)
            .or_else(|| self.group_refusal(candidate))
    }
}
