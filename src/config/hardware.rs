//! `server.hardware`: the GPUs, where NVML cannot tell them.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::file;
use super::units::bytes;
use super::values::At;
use crate::model::{Device, Rates, is_same_model, nominal_memory};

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

/// What a GPU's name says of its memory, or else the data sheet.
fn memory_of(gpu: &str) -> Option<f64> {
    let gpu = &gpu.replace("0 GB", "0GB").replace("4 GB", "4GB");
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

/// A GPU that is not listed needs the first two, and has neither NVLink nor FP8 unless the user says so.
fn rates(given: &At<file::Hardware>, device: &Device) -> Result<Option<Rates>> {
    let [memory, link] =
        [&given.memory_bandwidth, &given.link_bandwidth].map(|it| it.as_deref().copied());
    let tflops = given.tflops.as_deref().copied();
    if memory.or(link).or(tflops).is_none() && given.fp8.is_none() {
        return Ok(None);
    }
    let listed = device.has_known_speed().then(|| device.rates());
    let missing = || {
        given
            .node
            .error("give both `memory-bandwidth` and `tflops`")
    };
    Ok(Some(Rates {
        memory_gb_s: memory
            .or(listed.map(|it| it.memory_gb_s))
            .ok_or_else(missing)?,
        tflops: tflops.or(listed.map(|it| it.tflops)).ok_or_else(missing)?,
        link_gb_s: link.unwrap_or(listed.map_or(32.0, |it| it.link_gb_s)),
        has_fp8: given.fp8.unwrap_or(listed.is_some_and(|it| it.has_fp8)),
    }))
}

pub fn read(given: &At<file::Hardware>) -> Result<Hardware> {
    let Some(gpu) = given.gpu.clone() else {
        return Err(given
            .node
            .error("`gpu` is missing; name its model, such as H100"));
    };
    let Some(memory) = given.memory.as_deref().copied().or(memory_of(&gpu)) else {
        return Err(given.node.error(format!(
            "the memory of `{gpu}` is not known; add it, such as `memory: 96GiB`"
        )));
    };
    Ok(Hardware {
        count: given.count.map_or(1, |it| it.0 as usize),
        memory_bytes: memory as u64,
        rates: rates(given, &Device::new(&gpu, memory as u64))?,
        gpu,
    })
}
