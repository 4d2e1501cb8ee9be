//! The GPUs that servetune knows, by their makers' data sheets.

use serde::{Deserialize, Serialize};

use crate::vllm::default_limits;

pub const GIB: f64 = (1u64 << 30) as f64;

struct Sheet {
    name: &'static str,
    /// Of its largest version: the maker's figure, and about what CUDA reports of that.
    memory_gib: (f64, f64),
    memory_gb_s: f64,
    /// Dense, in 16 bits.
    tflops: f64,
    has_fp8: bool,
    /// To another GPU, in one direction.
    link_gb_s: f64,
}

const fn sheet(
    name: &'static str,
    memory_gib: (f64, f64),
    rates: [f64; 3],
    has_fp8: bool,
) -> Sheet {
    let [memory_gb_s, tflops, link_gb_s] = rates;
    Sheet {
        name,
        memory_gib,
        memory_gb_s,
        tflops,
        has_fp8,
        link_gb_s,
    }
}

/// The first stands in for a GPU that is not listed.
const SHEETS: [Sheet; 17] = [
    sheet("H100", (80.0, 79.19), [3350.0, 989.0, 450.0], true),
    sheet("B300", (288.0, 267.7), [8000.0, 2250.0, 900.0], true),
    sheet("B200", (180.0, 178.4), [8000.0, 2250.0, 900.0], true),
    sheet("H200", (141.0, 139.8), [4800.0, 989.0, 450.0], true),
    sheet("H20", (96.0, 95.0), [4000.0, 148.0, 450.0], true),
    sheet("A100", (80.0, 79.25), [2039.0, 312.0, 300.0], false),
    sheet("A10", (24.0, 22.1), [600.0, 125.0, 32.0], false),
    sheet("A10G", (24.0, 22.1), [600.0, 70.0, 32.0], false),
    sheet("L40S", (48.0, 44.42), [864.0, 362.0, 32.0], true),
    sheet("L40", (48.0, 44.42), [864.0, 181.0, 32.0], true),
    sheet("L4", (24.0, 22.0), [300.0, 121.0, 32.0], true),
    sheet("T4", (16.0, 14.6), [320.0, 65.0, 16.0], false),
    sheet("3090", (24.0, 23.6), [936.0, 71.0, 32.0], false),
    sheet("4090", (24.0, 23.52), [1008.0, 165.0, 32.0], true),
    sheet("5090", (32.0, 31.4), [1792.0, 210.0, 64.0], true),
    sheet("MI300X", (192.0, 191.9), [5300.0, 1307.0, 448.0], true),
    sheet("MI325X", (256.0, 255.9), [6000.0, 1307.0, 448.0], true),
];

fn listed(gpu: &str) -> Option<&'static Sheet> {
    let gpu = gpu.to_uppercase().replace("RTX", " ");
    SHEETS
        .iter()
        .find(|sheet| gpu.split([' ', '-', '_']).any(|word| word == sheet.name))
}

/// The maker's figure, in bytes.
pub fn listed_memory(gpu: &str) -> Option<f64> {
    Some(listed(gpu)?.memory_gib.0 * GIB)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    /// What vLLM can use.
    pub memory_bytes: f64,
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
        }
    }

    pub fn h100() -> Device {
        Device::new("H100", 80 << 30)
    }

    fn sheet(&self) -> &'static Sheet {
        listed(&self.name).unwrap_or(&SHEETS[0])
    }

    /// The sequence cap and the token budget that vLLM takes on it.
    pub fn default_limits(&self) -> (u64, u64) {
        default_limits(&self.name, self.memory_bytes / GIB)
    }

    // The shares of the data sheet's rates that kernels reach are those that reproduce the `h100-8b` profile.

    pub(super) fn bytes_per_s(&self) -> f64 {
        0.87e9 * self.sheet().memory_gb_s
    }

    pub(super) fn flops(&self, in_8_bits: bool) -> f64 {
        let gain = if in_8_bits && self.sheet().has_fp8 {
            1.6
        } else {
            1.0
        };
        0.67e12 * self.sheet().tflops * gain
    }

    pub(super) fn link_bytes_per_s(&self) -> f64 {
        0.67e9 * self.sheet().link_gb_s
    }

    pub(super) fn has_fast_link(&self) -> bool {
        self.sheet().link_gb_s > 100.0
    }
}
