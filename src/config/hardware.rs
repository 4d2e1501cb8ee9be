//! `server.hardware`: the GPUs, where NVML cannot tell them.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::keys::{self, Section};
use super::node::Node;
use super::units;
use crate::model::{Device, GIB, Rates, is_same_model, nominal_memory};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub gpu: String,
    /// In one machine.
    pub count: usize,
    /// Of each GPU.
    pub memory_bytes: u64,
    /// Where the user gives any of the figures.
    pub rates: Option<Rates>,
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

/// What a GPU's name says of its memory, or else the data sheet.
fn memory_of(gpu: &str) -> Option<f64> {
    // A part of a GPU comes last: `MIG-3g.40gb`, or the virtual GPU `A10-12Q`.
    let size = |word: &str| match word.strip_suffix(['Q', 'C']) {
        Some(gib) => bytes(&format!("{gib}GiB")),
        None => bytes(word.rsplit("g.").next()?),
    };
    nominal_memory(gpu, gpu.rsplit([' ', '-', '_']).find_map(size))
}

impl Hardware {
    pub fn named(gpu: &str, count: usize) -> Result<Hardware> {
        let memory = memory_of(gpu).ok_or_else(|| {
            anyhow!(
                "the memory of `{gpu}` is not known; add it to the name, such as \"{gpu} 96GB\""
            )
        })?;
        Ok(Hardware {
            gpu: gpu.to_owned(),
            count,
            memory_bytes: memory as u64,
            rates: None,
        })
    }

    /// Whether another name is for the same model, as "H100" and "nvidia-h100-80gb" are for an "NVIDIA H100 80GB HBM3".
    pub fn is_like(&self, gpu: &str) -> bool {
        is_same_model(&self.gpu, gpu)
    }

    pub fn device(&self) -> Device {
        Device {
            given: self.rates,
            ..Device::new(&self.gpu, self.memory_bytes)
        }
    }
}

fn gb_per_s(node: &Node) -> Result<f64> {
    node.read("a rate such as 900GB/s or 3.35TB/s", |text| {
        let text = text.to_lowercase();
        let (number, scale) = text
            .strip_suffix("tb/s")
            .map_or((text.trim_end_matches("gb/s"), 1.0), |number| (number, 1e3));
        Some(units::number(number)? * scale).filter(|rate| *rate >= 1.0)
    })
}

/// A GPU that is not listed needs the first two, and has neither NVLink nor FP8 unless the user says so.
fn rates(node: &Node, section: &Section, device: &Device) -> Result<Option<Rates>> {
    if section
        .any_of(&["memory-bandwidth", "tflops", "link-bandwidth", "fp8"])
        .is_none()
    {
        return Ok(None);
    }
    let listed = device.has_known_speed().then(|| device.rates());
    let memory_gb_s = section
        .read("memory-bandwidth", gb_per_s)?
        .or(listed.map(|it| it.memory_gb_s));
    let tflops = section
        .read("tflops", Node::positive)?
        .or(listed.map(|it| it.tflops));
    let (memory_gb_s, tflops) = memory_gb_s
        .zip(tflops)
        .ok_or_else(|| node.error("give both `memory-bandwidth` and `tflops`"))?;
    Ok(Some(Rates {
        memory_gb_s,
        tflops,
        link_gb_s: section
            .read("link-bandwidth", gb_per_s)?
            .unwrap_or(listed.map_or(32.0, |it| it.link_gb_s)),
        has_fp8: section
            .read("fp8", Node::switch)?
            .unwrap_or(listed.is_some_and(|it| it.has_fp8)),
    }))
}

pub fn read(node: &Node) -> Result<Hardware> {
    let section = Section::new(Some(node), keys::HARDWARE)?;
    let gpu = section
        .read("gpu", Node::text)?
        .ok_or_else(|| node.error("`gpu` is missing; name its model, such as H100"))?;
    let memory = section
        .read("memory", |node| node.read("a size such as 96GiB", bytes))?
        .or(memory_of(&gpu))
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
        rates: rates(node, &section, &Device::new(&gpu, memory as u64))?,
        gpu,
    })
}
