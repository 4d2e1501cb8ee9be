//! The GPUs that servetune knows, by their makers' data sheets.

use serde::{Deserialize, Serialize};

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Generation {
    Ampere,
    Hopper,
    Blackwell,
    /// NVIDIA's cards without stacked memory, of any age.
    Graphics,
    Instinct,
    Unknown,
}

use Generation::{Ampere, Blackwell, Graphics, Hopper, Instinct};

pub(super) struct Sheet {
    /// A GPU's name must have each of its words.
    pub name: &'static str,
    pub generation: Generation,
    /// The maker's figure, and about what CUDA reports of that.
    pub memory_gib: (f64, f64),
    pub rates: Rates,
    pub has_fp4: bool,
    /// How many one machine usually links. It is 0 for what nobody rents under this name.
    pub per_machine: usize,
}

impl Sheet {
    /// `bits` are those of the narrowest floats that it multiplies.
    const fn new(
        name: &'static str,
        generation: Generation,
        memory_gib: (f64, f64),
        [memory_gb_s, tflops, link_gb_s]: [f64; 3],
        bits: u8,
        per_machine: usize,
    ) -> Sheet {
        let rates = Rates {
            memory_gb_s,
            tflops,
            link_gb_s,
            has_fp8: bits <= 8,
        };
        Sheet {
            name,
            generation,
            memory_gib,
            rates,
            has_fp4: bits <= 4,
            per_machine,
        }
    }
}

/// The first stands in for a GPU that is not listed.
#[rustfmt::skip]
pub(super) const SHEETS: &[Sheet] = &[
    Sheet::new("H100", Hopper, (80.0, 79.19), [3350.0, 989.0, 450.0], 8, 8),
    Sheet::new("H100 NVL", Hopper, (94.0, 93.1), [3900.0, 835.0, 300.0], 8, 2),
    Sheet::new("H100 PCIe", Hopper, (80.0, 79.19), [2000.0, 756.0, 64.0], 8, 8),
    Sheet::new("H200", Hopper, (141.0, 139.8), [4800.0, 989.0, 450.0], 8, 8),
    Sheet::new("H20", Hopper, (96.0, 95.0), [4000.0, 148.0, 450.0], 8, 8),
    Sheet::new("H20 3e", Hopper, (141.0, 139.8), [4800.0, 148.0, 450.0], 8, 8),
    Sheet::new("GH200", Hopper, (96.0, 94.5), [4000.0, 989.0, 450.0], 8, 1),
    Sheet::new("GH200 144G", Hopper, (144.0, 142.5), [4900.0, 989.0, 450.0], 8, 1),
    Sheet::new("B200", Blackwell, (180.0, 178.4), [8000.0, 2250.0, 900.0], 4, 8),
    Sheet::new("B300", Blackwell, (288.0, 267.7), [8000.0, 2250.0, 900.0], 4, 8),
    Sheet::new("GB200", Blackwell, (186.0, 184.0), [8000.0, 2500.0, 900.0], 4, 4),
    Sheet::new("GB300", Blackwell, (279.0, 276.5), [8000.0, 2500.0, 900.0], 4, 4),
    // Its memory is the host's, of which a part must stay with the CPU.
    Sheet::new("GB10", Graphics, (128.0, 107.0), [273.0, 125.0, 25.0], 4, 1),
    // Google's name for the smaller one.
    Sheet::new("A100 Tesla", Ampere, (40.0, 39.4), [1555.0, 312.0, 300.0], 16, 0),
    Sheet::new("A100", Ampere, (80.0, 79.25), [2039.0, 312.0, 300.0], 16, 8),
    Sheet::new("A100 40GB", Ampere, (40.0, 39.4), [1555.0, 312.0, 300.0], 16, 8),
    Sheet::new("A100 PCIe", Ampere, (80.0, 79.25), [1935.0, 312.0, 32.0], 16, 8),
    Sheet::new("A100 PCIe 40GB", Ampere, (40.0, 39.4), [1555.0, 312.0, 32.0], 16, 8),
    Sheet::new("RTX A6000", Graphics, (48.0, 47.4), [768.0, 155.0, 32.0], 16, 8),
    Sheet::new("RTX PRO 6000", Graphics, (96.0, 95.0), [1597.0, 480.0, 64.0], 4, 8),
    Sheet::new("A10", Graphics, (24.0, 22.1), [600.0, 125.0, 32.0], 16, 4),
    Sheet::new("A10G", Graphics, (24.0, 22.1), [600.0, 70.0, 32.0], 16, 8),
    Sheet::new("L40S", Graphics, (48.0, 44.42), [864.0, 362.0, 32.0], 8, 8),
    Sheet::new("L40", Graphics, (48.0, 44.42), [864.0, 181.0, 32.0], 8, 8),
    Sheet::new("L4", Graphics, (24.0, 22.0), [300.0, 121.0, 32.0], 8, 8),
    Sheet::new("T4", Graphics, (16.0, 14.6), [320.0, 65.0, 16.0], 16, 4),
    Sheet::new("RTX 3090", Graphics, (24.0, 23.6), [936.0, 71.0, 32.0], 16, 4),
    Sheet::new("RTX 4090", Graphics, (24.0, 23.52), [1008.0, 165.0, 32.0], 8, 8),
    Sheet::new("RTX 5090", Graphics, (32.0, 31.4), [1792.0, 210.0, 64.0], 4, 8),
    Sheet::new("RTX 4090 Laptop", Graphics, (16.0, 15.6), [576.0, 66.0, 32.0], 8, 0),
    Sheet::new("RTX 5090 Laptop", Graphics, (24.0, 23.5), [896.0, 64.0, 64.0], 4, 0),
    Sheet::new("MI300X", Instinct, (192.0, 191.9), [5300.0, 1307.0, 448.0], 8, 8),
    Sheet::new("MI325X", Instinct, (256.0, 255.9), [6000.0, 1307.0, 448.0], 8, 8),
    Sheet::new("MI355X", Instinct, (288.0, 287.9), [8000.0, 2500.0, 538.0], 4, 8),
];

fn words(name: &str) -> Vec<String> {
    let name = name
        .to_uppercase()
        .replace("RTX", " ")
        .replace("0 GB", "0GB")
        .replace("4 GB", "4GB");
    name.split([' ', '-', '_'])
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect()
}

/// The sheet with the most words, all of which the name has.
pub(super) fn listed(gpu: &str) -> Option<&'static Sheet> {
    let given = words(gpu);
    let has = |wanted: &String| {
        given
            .iter()
            .any(|word| word == wanted || word.strip_suffix('B') == Some(wanted))
    };
    let fitting = SHEETS
        .iter()
        .filter(|sheet| words(sheet.name).iter().all(has));
    fitting.max_by_key(|sheet| words(sheet.name).len())
}

/// Those that can be rented.
pub fn known_gpus() -> impl Iterator<Item = &'static str> {
    SHEETS
        .iter()
        .filter(|sheet| sheet.per_machine > 0)
        .map(|sheet| sheet.name)
}

/// The name of its data sheet.
pub fn listed_name(gpu: &str) -> Option<&'static str> {
    Some(listed(gpu)?.name)
}

/// In any version, so that an "H100 PCIe" is an "H100".
pub fn is_same_model(one: &str, other: &str) -> bool {
    match [one, other].map(|gpu| Some(words(listed(gpu)?.name).remove(0))) {
        [None, None] => {
            one.to_lowercase().contains(&other.to_lowercase())
                || other.to_lowercase().contains(&one.to_lowercase())
        }
        [one, other] => one == other,
    }
}
