//! A pool's GPUs, as a person wants to be told of them.

use super::gpus::{self, Link};
use super::pool::Pool;
use crate::domain::text;

pub struct Survey {
    /// `None` without any GPU.
    pub summary: Option<String>,
    pub memory_bytes: Option<u64>,
    /// One line for each GPU that someone else holds.
    pub holders: Vec<String>,
}

impl Pool {
    pub fn describe(&self) -> Survey {
        let first = self.gpus.first();
        let memory_bytes = first.and_then(|gpu| gpu.memory_bytes());
        let summary = first.map(|gpu| {
            let ids: Vec<&str> = self.gpus.iter().map(|gpu| gpu.id.as_str()).collect();
            let facts = [
                Some(format!(
                    "{} × {} ({})",
                    ids.len(),
                    gpu.model.as_deref().unwrap_or("GPU"),
                    ids.join(",")
                )),
                memory_bytes.map(|bytes| format!("{} each", text::bytes(bytes))),
                Some(match gpu.uuid.as_ref().and(gpus::driver_version()) {
                    Some(version) => format!("driver {version}"),
                    None => "taken on trust".to_owned(),
                }),
            ];
            facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
        });
        let holders = self
            .gpus
            .iter()
            .filter_map(|gpu| self.lock(gpu).err().or_else(|| gpu.occupant()));
        Survey {
            summary,
            memory_bytes,
            holders: holders.collect(),
        }
    }

    /// Where servers of this many GPUs would run, and how their GPUs are joined, if NVML says.
    pub fn describe_links(&self, count: u32) -> Option<String> {
        self.gpus.first()?.uuid.as_ref()?;
        let how = match self.links.best(count as usize)? {
            Link::Direct => "NVLink",
            Link::PcieSwitch => "a PCIe switch",
            Link::ThroughCpu => "PCIe through the CPU",
            Link::AcrossSockets => "PCIe across sockets, or an unknown link",
        };
        let ids = |group: Vec<usize>| {
            group
                .into_iter()
                .map(|place| self.gpus[place].id.as_str())
                .collect::<Vec<_>>()
                .join(",")
        };
        let groups: Vec<String> = self
            .links
            .groups(count as usize)
            .into_iter()
            .map(ids)
            .collect();
        Some(format!(
            "servers of {count} GPUs run on {}, joined by {how}",
            groups.join(" and ")
        ))
    }
}
