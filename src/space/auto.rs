//! The settings of `sweep: auto`, and the way from the baseline to a candidate that it chose.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::domain::{Candidate, Flags};
use crate::engine::head;
use crate::model::{Architecture, Device, Memory, Sizes};

/// A change that alters the model's answers, and is tried only if the user names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Allowance {
    KvFp8,
    WeightsFp8,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Auto {
    pub allow: Vec<Allowance>,
    pub max_starts: usize,
    pub draft_model: Option<String>,
    /// Each with its dimensions, once those have been read.
    #[serde(default)]
    pub checkpoints: IndexMap<String, Option<Architecture>>,
    pub cpu_cache_gib: Option<f64>,
    /// The flags of `server`, which no move touches.
    pub fixed: Flags,
    /// Whether the baseline is the user's own command, whose layout is not ours to choose.
    pub has_command: bool,
    // The rest is filled in before the run.
    /// How many candidates the run began with.
    pub first: usize,
    /// In one machine, and none on a CPU.
    pub gpus: usize,
    pub device: Option<Device>,
    pub model: Option<Architecture>,
    /// Whether every workload has real text, and whether any shares prefixes.
    pub has_text: bool,
    pub has_prefixes: bool,
    /// Whether answers may end by themselves in every workload.
    #[serde(default)]
    pub heeds_eos: bool,
    /// The engine's, once a server has told it.
    #[serde(skip)]
    pub version: Option<String>,
}

impl Auto {
    /// A typical GPU stands in for one that is not known.
    pub fn sizes(&self, model: &str) -> Option<Sizes> {
        let others = self
            .checkpoints
            .iter()
            .filter_map(|(name, it)| Some((name.clone(), it.clone()?)));
        Some(Sizes {
            device: self.device.clone().unwrap_or_else(Device::h100),
            models: others
                .chain([(model.to_owned(), self.model.clone()?)])
                .collect(),
        })
    }

    pub fn model_of(&self, candidate: &Candidate) -> Option<&Architecture> {
        self.checkpoints
            .get(&candidate.model)
            .unwrap_or(&self.model)
            .as_ref()
    }

    pub fn memory(&self, candidate: &Candidate) -> Option<Memory> {
        Memory::of(self.model_of(candidate)?, self.device.as_ref()?, candidate).ok()
    }

    /// Whether the user has settled this flag, or a field of it.
    pub fn fixes(&self, flag: impl AsRef<str>) -> bool {
        self.fixed.keys().any(|name| head(name) == flag.as_ref())
    }

    /// The starts that the search leaves for finalists: one for each workload, and one in case a finalist disappoints.
    pub fn reserved_starts(&self, workloads: usize) -> usize {
        (workloads + 1).min(self.max_starts / 3).max(1)
    }
}
