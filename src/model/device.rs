//! One GPU: its memory and its speed.

use serde::{Deserialize, Serialize};

use super::sheets::{Generation, Rates, SHEETS, listed};
use crate::domain::Candidate;

pub const GIB: f64 = (1u64 << 30) as f64;

/// In bytes. `stated` is the size in its name, which for a superchip such as the "GH200 480GB" is that of its CPU.
pub fn nominal_memory(gpu: &str, stated: Option<f64>) -> Option<f64> {
    let sheet = listed(gpu);
    let is_superchip = sheet.is_some_and(|sheet| sheet.name.starts_with('G'));
    stated
        .filter(|_| !is_superchip)
        .or(sheet.map(|sheet| sheet.memory_gib.0 * GIB))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    /// What vLLM can use.
    pub memory_bytes: f64,
    /// The user's own figures, in place of a data sheet's.
    pub given: Option<Rates>,
}

impl Device {
    /// A whole number of GiB is the maker's figure, of which the driver keeps a part. Any other is a driver's.
    pub fn new(name: &str, memory_bytes: u64) -> Device {
        let (nominal, usable) = listed(name).unwrap_or(&SHEETS[0]).memory_gib;
        let share = if memory_bytes.is_multiple_of(1 << 30) {
            usable / nominal
        } else {
            1.0
        };
        Device {
            name: name.to_owned(),
            memory_bytes: memory_bytes as f64 * share,
            given: None,
        }
    }

    pub fn h100() -> Device {
        Device::new("H100", 80 << 30)
    }

    pub fn has_known_speed(&self) -> bool {
        self.given.is_some() || listed(&self.name).is_some()
    }

    /// A MIG instance has about the share of the GPU that it has of its memory.
    pub fn rates(&self) -> Rates {
        let sheet = listed(&self.name).unwrap_or(&SHEETS[0]);
        let share = if self.name.contains("MIG") {
            (self.memory_bytes / GIB / sheet.memory_gib.1).min(1.0)
        } else {
            1.0
        };
        self.given.unwrap_or(Rates {
            memory_gb_s: share * sheet.rates.memory_gb_s,
            tflops: share * sheet.rates.tflops,
            ..sheet.rates
        })
    }

    /// The sequence cap and the token budget that the candidate's engine takes on it.
    pub fn default_limits(&self, candidate: &Candidate) -> (u64, u64) {
        candidate
            .engine()
            .default_limits(&self.name, self.memory_bytes / GIB)
    }

    /// How many of them one machine usually links.
    pub fn per_machine(&self) -> usize {
        listed(&self.name).map_or(8, |sheet| sheet.per_machine.max(1))
    }

    pub(super) fn generation(&self) -> Generation {
        listed(&self.name).map_or(Generation::Unknown, |sheet| sheet.generation)
    }

    pub(super) fn has_fp4(&self) -> bool {
        listed(&self.name).is_some_and(|sheet| sheet.has_fp4)
    }

    pub(super) fn has_fast_link(&self) -> bool {
        self.rates().link_gb_s > 100.0
    }
}
