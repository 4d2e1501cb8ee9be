//! The GPUs that servetune knows, by their makers' data sheets.

use crate::engine::DEFAULT;
use serde::{Deserialize, Serialize};

pub const GIB: f64 = (1u64 << 30) as f64;

/// What decides a GPU's speed, as its data sheet has it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    pub memory_gb_s: f64,
    /// Dense, in 16 bits.
    pub tflops: f64,
    /// To another GPU, in one direction.
    pub link_gb_s: f64,
    pub has_fp8: bool,
}

struct Sheet {
    /// A GPU's name must have each of these words.
    name: &'static str,
    /// Of its largest version: the maker's figure, and about what CUDA reports of that.
    memory_gib: (f64, f64),
    rates: Rates,
}

const fn sheet(
    name: &'static str,
    memory_gib: (f64, f64),
    [memory_gb_s, tflops, link_gb_s]: [f64; 3],
    has_fp8: bool,
) -> Sheet {
    Sheet {
        name,
        memory_gib,
        rates: Rates {
            memory_gb_s,
            tflops,
            link_gb_s,
            has_fp8,
        },
    }
}

/// The first stands in for a GPU that is not listed.
const SHEETS: &[Sheet] = &[
    sheet("H100", (80.0, 79.19), [3350.0, 989.0, 450.0], true),
    sheet("H100 NVL", (94.0, 93.1), [3900.0, 835.0, 300.0], true),
    sheet("H100 PCIE", (80.0, 79.19), [2000.0, 756.0, 64.0], true),
    sheet("GH200", (96.0, 94.5), [4000.0, 989.0, 450.0], true),
    sheet("GH200 144G", (144.0, 142.5), [4900.0, 989.0, 450.0], true),
    sheet("GB200", (186.0, 184.0), [8000.0, 2500.0, 900.0], true),
    // Its memory is the host's, of which a part must stay with the CPU.
    sheet("GB10", (128.0, 107.0), [273.0, 125.0, 25.0], true),
    sheet("B300", (288.0, 267.7), [8000.0, 2250.0, 900.0], true),
    sheet("B200", (180.0, 178.4), [8000.0, 2250.0, 900.0], true),
    sheet("H200", (141.0, 139.8), [4800.0, 989.0, 450.0], true),
    sheet("H20", (96.0, 95.0), [4000.0, 148.0, 450.0], true),
    sheet("H20 3E", (141.0, 139.8), [4800.0, 148.0, 450.0], true),
    // Google's name for the smaller one.
    sheet("A100 TESLA", (40.0, 39.4), [1555.0, 312.0, 300.0], false),
    sheet("A100", (80.0, 79.25), [2039.0, 312.0, 300.0], false),
    sheet("A100 40GB", (40.0, 39.4), [1555.0, 312.0, 300.0], false),
    sheet("A100 PCIE", (80.0, 79.25), [1935.0, 312.0, 32.0], false),
    sheet("A100 PCIE 40GB", (40.0, 39.4), [1555.0, 312.0, 32.0], false),
    sheet("A6000", (48.0, 47.4), [768.0, 155.0, 32.0], false),
    sheet("PRO 6000", (96.0, 95.0), [1597.0, 480.0, 64.0], true),
    sheet("A10", (24.0, 22.1), [600.0, 125.0, 32.0], false),
    sheet("A10G", (24.0, 22.1), [600.0, 70.0, 32.0], false),
    sheet("L40S", (48.0, 44.42), [864.0, 362.0, 32.0], true),
    sheet("L40", (48.0, 44.42), [864.0, 181.0, 32.0], true),
    sheet("L4", (24.0, 22.0), [300.0, 121.0, 32.0], true),
    sheet("T4", (16.0, 14.6), [320.0, 65.0, 16.0], false),
    sheet("3090", (24.0, 23.6), [936.0, 71.0, 32.0], false),
    sheet("4090", (24.0, 23.52), [1008.0, 165.0, 32.0], true),
    sheet("5090", (32.0, 31.4), [1792.0, 210.0, 64.0], true),
    sheet("4090 LAPTOP", (16.0, 15.6), [576.0, 66.0, 32.0], true),
    sheet("5090 LAPTOP", (24.0, 23.5), [896.0, 64.0, 64.0], true),
    sheet("MI300X", (192.0, 191.9), [5300.0, 1307.0, 448.0], true),
    sheet("MI325X", (256.0, 255.9), [6000.0, 1307.0, 448.0], true),
    sheet("MI355X", (288.0, 287.9), [8000.0, 2500.0, 538.0], true),
];

/// The sheet with the most words, all of which the name has.
fn listed(gpu: &str) -> Option<&'static Sheet> {
    let gpu = gpu.to_uppercase().replace("RTX", " ");
    let has = |wanted: &str| {
        gpu.split([' ', '-', '_'])
            .any(|word| word == wanted || word.strip_suffix('B') == Some(wanted))
    };
    let fitting = SHEETS.iter().filter(|sheet| sheet.name.split(' ').all(has));
    fitting.max_by_key(|sheet| sheet.name.split(' ').count())
}

pub fn is_same_model(one: &str, other: &str) -> bool {
    match [one, other].map(|gpu| listed(gpu).and_then(|sheet| sheet.name.split(' ').next())) {
        [None, None] => {
            one.to_lowercase().contains(&other.to_lowercase())
                || other.to_lowercase().contains(&one.to_lowercase())
        }
        [one, other] => one == other,
    }
}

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

    /// The sequence cap and the token budget that vLLM takes on it.
    pub fn default_limits(&self) -> (u64, u64) {
        DEFAULT.default_limits(&self.name, self.memory_bytes / GIB)
    }

    // The shares of the data sheet's rates that kernels reach are those that reproduce the `h100-8b` profile.

    pub(super) fn bytes_per_s(&self) -> f64 {
        0.87e9 * self.rates().memory_gb_s
    }

    pub(super) fn flops(&self, in_8_bits: bool) -> f64 {
        let gain = if in_8_bits && self.rates().has_fp8 {
            1.6
        } else {
            1.0
        };
        0.67e12 * self.rates().tflops * gain
    }

    pub(super) fn link_bytes_per_s(&self) -> f64 {
        0.67e9 * self.rates().link_gb_s
    }

    pub(super) fn has_fast_link(&self) -> bool {
        self.rates().link_gb_s > 100.0
    }
}
