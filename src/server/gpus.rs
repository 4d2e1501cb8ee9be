//! NVIDIA GPUs through NVML, which is loaded at run time and is often absent.

use std::sync::LazyLock;

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::{Device, Nvml};
use procfs::{Current, Meminfo};

use crate::domain::GpuUse;

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

/// The driver and a desktop hold less than this on a GPU that is otherwise free.
pub const IDLE_BYTES: u64 = 1536 << 20;
/// A process that computes holds more than this for its CUDA context alone. The MPS daemon and a desktop hold less.
const BYSTANDER_BYTES: u64 = 300 << 20;

/// Chosen: of memory that the GPU shares with the host, this much can be used without starving the CPU.
const HOST_SHARE: f64 = 0.9;

/// How two GPUs reach each other, from the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    /// Also where NVML does not say.
    AcrossSockets,
    ThroughCpu,
    PcieSwitch,
    /// NVLink, with or without a switch.
    Direct,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    /// For `CUDA_VISIBLE_DEVICES`: an index in PCI order, as NVML's are, or the UUID of a MIG instance.
    pub id: String,
    /// For a MIG instance, its GPU's index and its own.
    pub instance: Option<(u32, u32)>,
    /// Absent for a GPU that is taken on trust.
    pub uuid: Option<String>,
    pub model: Option<String>,
}

impl Gpu {
    pub fn on_trust(id: &str) -> Gpu {
        Gpu {
            id: id.to_owned(),
            instance: None,
            uuid: None,
            model: None,
        }
    }

    /// A UUID may be abbreviated. As for CUDA, the index of a divided GPU names its first instance.
    pub fn is_called(&self, name: &str) -> bool {
        self.id == name
            || self
                .instance
                .is_some_and(|(gpu, _)| gpu.to_string() == name)
            || (name.contains('-')
                && self
                    .uuid
                    .as_ref()
                    .is_some_and(|uuid| uuid.starts_with(name)))
    }

    fn device(&self) -> Option<Device<'static>> {
        self.uuid.as_ref()?;
        let nvml = NVML.as_ref()?;
        match self.instance {
            Some((gpu, place)) => nvml
                .device_by_index(gpu)
                .ok()?
                .mig_device_by_index(place)
                .ok(),
            None => nvml.device_by_index(self.id.parse().ok()?).ok(),
        }
    }

    /// A GB10 has no memory of its own, and NVML gives none for it.
    pub fn memory_bytes(&self) -> Option<u64> {
        let own = self.device()?.memory_info().ok().map(|memory| memory.total);
        let is_integrated = self
            .model
            .as_ref()
            .is_some_and(|model| model.contains("GB10"));
        let shared = || {
            Some((HOST_SHARE * Meminfo::current().ok()?.mem_total as f64) as u64)
                .filter(|_| is_integrated)
        };
        own.or_else(shared)
    }

    pub fn used_bytes(&self) -> Option<u64> {
        Some(self.device()?.memory_info().ok()?.used)
    }

    /// Who is using it. A process in another container shows only in the memory that it holds.
    pub fn occupant(&self) -> Option<String> {
        let device = self.device()?;
        let drawing = device.running_graphics_processes().unwrap_or_default();
        let mut computing = device
            .running_compute_processes()
            .unwrap_or_default()
            .into_iter();
        let neighbour = computing.find(|process| {
            let is_small = matches!(
                process.used_gpu_memory,
                UsedGpuMemory::Used(1..BYSTANDER_BYTES)
            );
            !is_small && drawing.iter().all(|other| other.pid != process.pid)
        });
        match (neighbour, self.used_bytes()) {
            (Some(process), _) => Some(format!(
                "GPU {} is in use by process {}",
                self.id, process.pid
            )),
            (_, Some(bytes)) if bytes > IDLE_BYTES => {
                Some(format!("GPU {} has {} MiB in use", self.id, bytes >> 20))
            }
            _ => None,
        }
    }

    pub fn link(&self, other: &Gpu) -> Link {
        /// The most that NVML numbers.
        const NVLINKS: u32 = 18;
        let Some((own, other)) = self.device().zip(other.device()) else {
            return Link::AcrossSockets;
        };
        let address = other.pci_info().map(|pci| pci.bus_id).ok();
        let mut peers =
            (0..NVLINKS).filter_map(|number| own.link_wrapper_for(number).remote_pci_info().ok());
        let by_switch = own.p2p_status(&other, P2pCapabilitiesIndex::NvLink);
        if matches!(by_switch, Ok(P2pStatus::Ok)) || peers.any(|peer| Some(peer.bus_id) == address)
        {
            return Link::Direct;
        }
        match own.topology_common_ancestor(other) {
            Ok(TopologyLevel::Internal | TopologyLevel::Single | TopologyLevel::Multiple) => {
                Link::PcieSwitch
            }
            Ok(TopologyLevel::HostBridge | TopologyLevel::Node) => Link::ThroughCpu,
            _ => Link::AcrossSockets,
        }
    }
}

/// Every GPU of this machine, with its instances in place of one that MIG divides. None without NVML.
pub fn discover() -> Vec<Gpu> {
    let Some(nvml) = NVML.as_ref() else {
        return Vec::new();
    };
    let mut found = Vec::new();
    for index in 0..nvml.device_count().unwrap_or(0) {
        let Ok(device) = nvml.device_by_index(index) else {
            continue;
        };
        if !device.mig_mode().is_ok_and(|mode| mode.current == 1) {
            found.push(Gpu {
                id: index.to_string(),
                instance: None,
                uuid: device.uuid().ok(),
                model: device.name().ok(),
            });
            continue;
        }
        found.extend(
            (0..device.mig_device_count().unwrap_or(0)).filter_map(|place| {
                let instance = device.mig_device_by_index(place).ok()?;
                let uuid = instance.uuid().ok()?;
                Some(Gpu {
                    id: uuid.clone(),
                    instance: Some((index, place)),
                    uuid: Some(uuid),
                    model: instance.name().ok(),
                })
            }),
        );
    }
    found
}

pub fn driver_version() -> Option<String> {
    NVML.as_ref()?.sys_driver_version().ok()
}

/// Memory, power and throttling of one server's GPUs.
#[derive(Default)]
pub struct Monitor {
    seen: Option<GpuUse>,
    samples: u32,
    throttled: u32,
    trial_power_w: Vec<f64>,
}

impl Monitor {
    pub fn sample(&mut self, gpus: &[Gpu]) {
        // Running into the power limit is how a busy GPU normally works, so that is not counted.
        let harmful = ThrottleReasons::HW_SLOWDOWN
            | ThrottleReasons::SW_THERMAL_SLOWDOWN
            | ThrottleReasons::HW_THERMAL_SLOWDOWN
            | ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN;
        let Some(devices) = gpus
            .iter()
            .map(Gpu::device)
            .collect::<Option<Vec<_>>>()
            .filter(|devices| !devices.is_empty())
        else {
            return;
        };
        let memory = devices
            .iter()
            .filter_map(|device| device.memory_info().ok())
            .map(|memory| (memory.used >> 20) as f64);
        let power_w = devices
            .iter()
            .map(|device| {
                device
                    .power_usage()
                    .ok()
                    .map(|milliwatts| f64::from(milliwatts) / 1e3)
            })
            .sum::<Option<f64>>();
        let now = GpuUse {
            peak_memory_mib: memory.reduce(f64::max),
            peak_power_w: power_w,
            throttled_share: None,
        };
        self.seen = Some(self.seen.take().unwrap_or_default().worse(now));
        self.trial_power_w.extend(power_w);
        let reasons = devices
            .iter()
            .filter_map(|device| device.current_throttle_reasons().ok());
        if let Some(reasons) = reasons.reduce(ThrottleReasons::union) {
            self.samples += 1;
            self.throttled += u32::from(reasons.intersects(harmful));
        }
    }

    /// The mean since the last call.
    pub fn take_mean_power_w(&mut self) -> Option<f64> {
        crate::stats::sample::mean(self.trial_power_w.drain(..))
    }

    pub fn summary(&self) -> Option<GpuUse> {
        let throttled_share =
            (self.samples > 0).then(|| f64::from(self.throttled) / f64::from(self.samples));
        Some(GpuUse {
            throttled_share,
            ..self.seen.clone()?
        })
    }
}
