//! What is known of a running server and its GPUs.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{EngineName, Scheduling};

/// What a started server says about itself. What it does not say is absent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServerInfo {
    #[serde(default, skip_serializing_if = "EngineName::is_default")]
    pub engine: EngineName,
    pub version: Option<String>,
    pub max_seqs: Option<u32>,
    pub max_tokens: Option<u32>,
    pub max_model_len: Option<u32>,
    pub kv_tokens: Option<u64>,
    /// See `EngineLimits`. These three follow from its flags.
    #[serde(default)]
    pub offloaded_tokens: u64,
    #[serde(default)]
    pub ranks: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub long_prefill: Option<u32>,
    pub block_size: Option<u32>,
    pub host: Option<String>,
    /// vLLM's own word for its hardware, such as `cuda`, `cpu` or `tpu`.
    pub device: Option<String>,
    /// The devices given to it.
    pub gpus: Vec<String>,
    /// Those that it says it runs on.
    pub replica_gpus: Option<u32>,
    pub gpu_model: Option<String>,
    pub driver: Option<String>,
    /// Tokens drafted for each sequence in a step.
    #[serde(default)]
    pub drafts: u32,
    /// The tokens in its largest CUDA graph, where that does not follow from its limits by vLLM's usual rule.
    pub unusual_graph: Option<u32>,
    /// Whether it says that it has no CUDA graphs.
    #[serde(default)]
    pub graphless: bool,
    /// Whether it compiles the model, and has limits that the compile cache does not depend on.
    #[serde(default)]
    pub can_share_compilation: bool,
    /// Whether it serves requests by their `priority`.
    #[serde(default)]
    pub by_priority: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduling: Option<Scheduling>,
    /// The part of this start that went on fetching the model.
    #[serde(default)]
    pub download_s: f64,
    /// The variables that its engine reads, and got from our environment and not from the sweep.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub inherited: IndexMap<String, String>,
}

impl ServerInfo {
    /// Absent if the server does not tell its limits.
    pub fn limits(&self) -> Option<super::EngineLimits> {
        let (max_seqs, block_size) = (self.max_seqs?, self.block_size.unwrap_or(16));
        let scheduling = self.scheduling.unwrap_or_default();
        Some(super::EngineLimits {
            scheduling,
            max_seqs,
            max_tokens: scheduling.step_tokens(self.max_tokens?, max_seqs),
            kv_tokens: self.kv_tokens,
            offloaded_tokens: self.offloaded_tokens,
            ranks: self.ranks,
            block_size,
            drafts: self.drafts,
            unusual_graph: self.unusual_graph,
            long_prefill: self.long_prefill,
            by_priority: self.by_priority,
        })
    }
}

/// What NVML saw while one server ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuUse {
    /// On the fullest GPU.
    pub peak_memory_mib: Option<f64>,
    /// Summed over the GPUs.
    pub peak_power_w: Option<f64>,
    /// The share of samples in which heat or a power brake slowed a GPU.
    pub throttled_share: Option<f64>,
}

impl GpuUse {
    /// The higher of each reading.
    pub fn worse(self, other: GpuUse) -> GpuUse {
        let higher = |a: Option<f64>, b| a.into_iter().chain(b).reduce(f64::max);
        GpuUse {
            peak_memory_mib: higher(self.peak_memory_mib, other.peak_memory_mib),
            peak_power_w: higher(self.peak_power_w, other.peak_power_w),
            throttled_share: higher(self.throttled_share, other.throttled_share),
        }
    }
}
