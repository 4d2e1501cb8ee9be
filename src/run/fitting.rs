//! Fits a sweep's candidates to the GPUs, before anything is started.

use indexmap::IndexSet;

use super::prepare::Prepared;
use crate::config::{Hardware, Sweep, Target};
use crate::domain::Candidate;
use crate::model::{Device, Memory, Room, Sizes};
use crate::policy::auto::first_candidates;
use crate::server::Pool;

impl Prepared {
    /// `None` where there is no GPU to size it for, and otherwise the reason if it cannot be sized.
    pub fn memory(&self, candidate: &Candidate) -> Option<Result<Memory, String>> {
        let (usual, config) = (self.device.as_ref()?, self.configs.get(&candidate.model)?);
        let simulated = candidate
            .flags
            .get("sim-gpu")
            .and_then(|gpu| Hardware::named(gpu.as_str()?, 1).ok());
        let device = &simulated.map_or(usual.clone(), |hardware| hardware.device());
        Some(
            config
                .architecture
                .as_ref()
                .map_err(String::clone)
                .and_then(|model| Memory::of(model, device, candidate)),
        )
    }

    fn begin_auto(&mut self, gpus: usize) {
        let sweep = &mut self.sweep;
        let is_sized = !sweep.has_fixed_profile();
        let Some(auto) = &mut sweep.auto else { return };
        let model = sweep.candidates[0].model.clone();
        let workloads = || self.workloads.iter().flatten();
        auto.has_text = workloads().count() > 0 && workloads().all(|workload| workload.has_text());
        auto.has_prefixes = workloads().any(|workload| {
            workload.spec.has_dataset()
                || workload.has_conversations()
                || !workload.primers(None, None).is_empty()
        });
        auto.heeds_eos =
            workloads().all(|workload| workload.spec.classes().all(|class| !class.ignore_eos));
        let sized = |model: &str| {
            self.configs
                .get(model)
                .filter(|_| is_sized)?
                .architecture
                .clone()
                .ok()
        };
        auto.model = sized(&model);
        for (name, model) in &mut auto.checkpoints {
            *model = sized(name);
        }
        (auto.gpus, auto.device) = (gpus, self.device.clone());
        let first_of = |own: Sweep| {
            let baseline = sweep
                .candidates
                .iter()
                .find(|it| it.id == own.candidates[0].id)?;
            Some(first_candidates(&own.auto?, baseline.clone()))
        };
        sweep.candidates = sweep
            .by_server()
            .into_iter()
            .filter_map(first_of)
            .flatten()
            .collect();
        if let Some(auto) = &mut sweep.auto {
            auto.first = sweep.candidates.len();
        }
        if gpus == 0 && sweep.is_on_cluster() {
            sweep.warnings.push(
                "`auto` cannot see the nodes' GPUs, so it keeps the layout; set server.hardware"
                    .to_owned(),
            );
        }
    }

    /// Gives `auto` its first candidates, and makes those invalid that can never run on these GPUs.
    pub fn fit_to(&mut self, pool: &Pool) {
        let declared = self
            .sweep
            .hardware
            .as_ref()
            .map(|hardware| hardware.device());
        let found = pool
            .gpu_model()
            .zip(pool.gpu_bytes())
            .map(|(name, bytes)| Device {
                given: declared.as_ref().and_then(|device| device.given),
                ..Device::new(&name, bytes)
            });
        let starts_servers = !matches!(self.sweep.target, Target::Url(_));
        self.device = found
            .or(declared)
            .filter(|_| starts_servers && !self.sweep.has_fixed_profile());
        let models = self.configs.iter();
        let models =
            models.filter_map(|(name, it)| Some((name.clone(), it.architecture.clone().ok()?)));
        self.sweep.sizes = self.device.clone().map(|device| Sizes {
            device,
            models: models.collect(),
        });
        self.begin_auto(pool.gpu_count());
        let mut doubts = IndexSet::new();
        let needs_speed = self.sweep.auto.is_some() || self.sweep.is_simulated();
        if let Some(device) = self
            .device
            .as_ref()
            .filter(|device| needs_speed && !device.has_known_speed())
        {
            doubts.insert(format!(
                "the speed of the {} is not known, so predictions take an H100's; give memory-bandwidth and tflops under server.hardware",
                device.name
            ));
        }
        if let Some((capacity, device)) = self.sweep.capacity.as_ref().zip(self.device.as_ref())
            && !capacity.prices.by_gpu.is_empty()
            && capacity.prices.of_own(&device.name).is_none()
        {
            doubts.insert(format!(
                "capacity.gpu-hour-cost has no price for the {}, so no cost is given",
                device.name
            ));
        }
        for index in 0..self.sweep.candidates.len() {
            let candidate = &self.sweep.candidates[index];
            let lack = match self.memory(candidate) {
                Some(Ok(Memory {
                    room: Room::Lacking(reason),
                    ..
                })) => Some(reason),
                Some(Err(reason)) => {
                    doubts.insert(format!(
                        "{} cannot be sized, so only starting it can show what fits: {reason}",
                        candidate.model
                    ));
                    None
                }
                _ => None,
            };
            let invalid = candidate
                .invalid
                .clone()
                .or(pool.misfit(candidate.gpus()))
                .or(lack);
            self.sweep.candidates[index].invalid = invalid;
        }
        self.sweep.warnings.extend(doubts);
    }
}
