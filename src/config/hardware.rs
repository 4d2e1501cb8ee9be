//! `server.hardware`: the GPUs, where NVML cannot tell them.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::keys::{self, Section};
use super::node::Node;
use super::units;
use crate::model::{Device, GIB, listed_memory};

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

/// What a GPU's name says of its memory, or else the data sheet.
fn memory_of(gpu: &str) -> Option<f64> {
    gpu.split([' ', '-', '_'])
        .find_map(bytes)
        .or(listed_memory(gpu))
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
        })
    }

    pub fn device(&self) -> Device {
        Device::new(&self.gpu, self.memory_bytes)
    }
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
        gpu,
    })
}
