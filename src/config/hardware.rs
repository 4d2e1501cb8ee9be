//! `server.hardware`: the GPUs, where NVML cannot tell them.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::keys::{self, Section};
use super::node::Node;
use super::units;

const GIB: f64 = (1u64 << 30) as f64;

/// The makers' figures in GiB, for the largest version of each.
const MEMORY: [(&str, f64); 14] = [
    ("B300", 288.0),
    ("B200", 180.0),
    ("H200", 141.0),
    ("H100", 80.0),
    ("H20", 96.0),
    ("A100", 80.0),
    ("A10", 24.0),
    ("A10G", 24.0),
    ("L40S", 48.0),
    ("L40", 48.0),
    ("L4", 24.0),
    ("T4", 16.0),
    ("MI300X", 192.0),
    ("MI325X", 256.0),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub gpu: String,
    /// In one machine.
    pub count: usize,
    /// Of each GPU.
    pub memory_bytes: u64,
}

/// Such as `96GiB`. Data sheets write GB for GiB.
fn bytes(text: &str) -> Option<f64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = match unit.to_lowercase().as_str() {
        "gib" | "gb" | "gi" | "g" => GIB,
        "mib" | "mb" | "mi" => GIB / 1024.0,
        _ => return None,
    };
    Some(units::number(number.trim())? * scale).filter(|bytes| (GIB..1e15).contains(bytes))
}

pub fn read(node: &Node) -> Result<Hardware> {
    let section = Section::new(Some(node), keys::HARDWARE)?;
    let gpu = section
        .read("gpu", Node::text)?
        .ok_or_else(|| node.error("`gpu` is missing; name its model, such as H100"))?;
    let words = || gpu.split([' ', '-', '_']);
    let listed = MEMORY
        .iter()
        .find(|(name, _)| words().any(|word| word.eq_ignore_ascii_case(name)));
    let memory = section
        .read("memory", |node| node.read("a size such as 96GiB", bytes))?
        .or(words().find_map(bytes))
        .or(listed.map(|(_, gib)| gib * GIB))
        .ok_or_else(|| {
            node.error(format!(
                "the memory of `{gpu}` is not known; add it, such as `memory: 96GiB`"
            ))
        })?;
    Ok(Hardware {
        count: section
            .read("count", |node| node.count(1..=72))?
            .unwrap_or(1) as usize,
        memory_bytes: memory as u64,
        gpu,
    })
}
