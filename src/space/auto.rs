//! The settings of `sweep: auto`, and the way from the baseline to a candidate that it chose.

use serde::{Deserialize, Serialize};

use crate::domain::{Candidate, Flags};
use crate::model::{Architecture, Device, Memory};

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
}

impl Auto {
    pub fn memory(&self, candidate: &Candidate) -> Option<Memory> {
        Memory::of(self.model.as_ref()?, self.device.as_ref()?, candidate).ok()
    }

    /// Whether the user has settled this flag, or a field of it.
    pub fn fixes(&self, flag: &str) -> bool {
        self.fixed
            .keys()
            .any(|name| crate::vllm::names::head(name) == flag)
    }

    /// The starts that the search leaves for finalists: one for each workload, and one in case a finalist disappoints.
    pub fn reserved_starts(&self, workloads: usize) -> usize {
        (workloads + 1).min(self.max_starts / 3).max(1)
    }
}

/// Its parent first. A parent always stands before its child.
pub fn ancestors(candidates: &[Candidate], index: usize) -> impl Iterator<Item = usize> {
    let parent = |index: &usize| {
        let id = &candidates[*index].origin.as_ref()?.parent;
        candidates[..*index]
            .iter()
            .position(|other| other.id == *id)
    };
    std::iter::successors(parent(&index), parent)
}
