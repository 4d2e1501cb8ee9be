//! What a fleet has to carry, and the fleet in which a replica is measured for that.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::domain::{Burst, Fleet, Routing};
use crate::model::{is_same_model, listed_name};
use crate::workload::{Arrivals, WorkloadSpec};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    pub target_rate: Option<f64>,
    /// As a share: 0.2 is 20%.
    pub headroom: f64,
    #[serde(flatten)]
    pub prices: Prices,
    /// The peak rate over the target rate.
    pub peak_factor: Option<f64>,
    #[serde(default)]
    pub spare_replicas: u32,
    #[serde(default)]
    pub routing: Routing,
}

/// For an hour of one GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prices {
    /// Of any GPU.
    pub gpu_hour_cost: Option<f64>,
    #[serde(
        default,
        rename = "gpu_hour_costs",
        skip_serializing_if = "IndexMap::is_empty"
    )]
    pub by_gpu: IndexMap<String, f64>,
    /// As it stood beside the cost.
    pub currency: Option<String>,
}

impl Prices {
    /// Of this very version of a GPU.
    pub fn of(&self, gpu: &str) -> Option<f64> {
        let is_named =
            |name: &str| listed_name(name) == listed_name(gpu) && is_same_model(name, gpu);
        let named = self.by_gpu.iter().find(|(name, _)| is_named(name));
        named.map(|(_, price)| *price).or(self.gpu_hour_cost)
    }

    /// Of the GPU at hand, whose owner may have named only its model.
    pub fn of_own(&self, gpu: &str) -> Option<f64> {
        let similar = self
            .by_gpu
            .iter()
            .find(|(name, _)| is_same_model(name, gpu));
        self.of(gpu).or(similar.map(|(_, price)| *price))
    }

    pub fn currency(&self) -> &str {
        self.currency.as_deref().unwrap_or("USD")
    }
}

/// What sizing needs to know of a workload's datasets. It is filled in before the run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Logged {
    pub has_conversations: bool,
    /// Whether its rows share prefixes of their own.
    pub has_prefixes: bool,
    pub bursts: Vec<Burst>,
}

impl Capacity {
    /// With `peak-factor` the target is taken for the mean rate, and without it for the highest that lasts.
    pub fn factor_of(&self, burst: &Burst) -> f64 {
        match self.peak_factor {
            Some(_) => burst.over_mean,
            None => burst.over_sustained,
        }
    }

    /// What the replicas that are not spare must carry. Replayed arrivals have their bursts in them already.
    pub fn peak_rate(&self, spec: &WorkloadSpec, burst: Option<&Burst>) -> Option<f64> {
        let burst = burst.filter(|_| spec.arrivals != Arrivals::Trace);
        let factor = burst
            .map_or(1.0, |it| self.factor_of(it))
            .max(self.peak_factor.unwrap_or(1.0));
        Some(self.target_rate? * factor * (1.0 + self.headroom))
    }

    /// `None` without a target, and where a replica in the fleet meets the same traffic as one alone.
    pub fn fleet(&self, spec: &WorkloadSpec, logged: &Logged, routing: Routing) -> Option<Fleet> {
        let is_random = spec.arrivals == Arrivals::Gamma(1.0);
        let any = |has: fn(&WorkloadSpec) -> bool| spec.classes().any(has);
        let differs = match routing {
            Routing::Random => {
                !is_random
                    || logged.has_prefixes
                    || logged.has_conversations
                    || any(|it| it.conversations.is_some())
            }
            // A router keeps those of a log's rows together that share a prefix, as they are in the log.
            Routing::Sticky => {
                !logged.has_prefixes && (!is_random || any(|it| it.prefix_groups > 1))
            }
        };
        let bursts = logged.bursts.iter().map(Some).chain([None]);
        let rate = bursts
            .filter_map(|burst| self.peak_rate(spec, burst))
            .reduce(f64::max)?;
        differs.then_some(Fleet {
            routing,
            rate,
            is_replayed: spec.arrivals == Arrivals::Trace,
        })
    }
}
