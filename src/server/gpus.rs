//! NVIDIA GPUs through NVML, which is loaded at run time and is often absent.

use std::sync::LazyLock;

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::{Device, Nvml};

use crate::domain::GpuUse;

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

/// The driver and a desktop hold less than this on a GPU that is otherwise free.
const IDLE_BYTES: u64 = 1536 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    /// For `CUDA_VISIBLE_DEVICES`. An index is in PCI order, as NVML's are.
    pub id: String,
    /// Absent for a GPU that is taken on trust.
    pub uuid: Option<String>,
    pub model: Option<String>,
}

impl Gpu {
    pub fn on_trust(id: &str) -> Gpu {
        Gpu {
            id: id.to_owned(),
            uuid: None,
            model: None,
        }
    }

    /// A UUID may be abbreviated.
    pub fn is_called(&self, name: &str) -> bool {
        self.id == name
            || (name.starts_with("GPU-")
                && self
                    .uuid
                    .as_ref()
                    .is_some_and(|uuid| uuid.starts_with(name)))
    }

    fn device(&self) -> Option<Device<'static>> {
        self.uuid.as_ref()?;
        NVML.as_ref()?.device_by_index(self.id.parse().ok()?).ok()
    }

    pub fn memory_bytes(&self) -> Option<u64> {
        Some(self.device()?.memory_info().ok()?.total)
    }

    /// Who is using it. A process in another container shows only in the memory that it holds.
    pub fn occupant(&self) -> Option<String> {
        let device = self.device()?;
        let process = device
            .running_compute_processes()
            .ok()
            .and_then(|processes| processes.first().map(|process| process.pid));
        let held = device
            .memory_info()
            .ok()
            .map(|memory| memory.used)
            .filter(|used| *used > IDLE_BYTES);
        let by_process = process.map(|pid| format!("GPU {} is in use by process {pid}", self.id));
        by_process.or(held.map(|bytes| format!("GPU {} has {} MiB in use", self.id, bytes >> 20)))
    }
}

/// Every GPU of this machine; none without NVML.
pub fn discover() -> Vec<Gpu> {
    let Some(nvml) = NVML.as_ref() else {
        return Vec::new();
    };
    let gpu = |index: u32| {
        nvml.device_by_index(index).ok().map(|device| Gpu {
            id: index.to_string(),
            uuid: device.uuid().ok(),
            model: device.name().ok(),
        })
    };
    (0..nvml.device_count().unwrap_or(0))
        .filter_map(gpu)
        .collect()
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

    pub fn summary(self) -> Option<GpuUse> {
        let throttled_share =
            (self.samples > 0).then(|| f64::from(self.throttled) / f64::from(self.samples));
        Some(GpuUse {
            throttled_share,
            ..self.seen?
        })
    }
}
