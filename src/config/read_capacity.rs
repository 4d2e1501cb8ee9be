//! The `capacity` section, and `report --set` on a finished run.

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::capacity::Capacity;
use super::file::{self, File};
use super::node::{Node, canonical_key, locate};
use super::sweep::{Sweep, Target};
use super::values::At;

pub fn capacity(given: &file::Capacity) -> Capacity {
    Capacity {
        target_rate: given.target_rate.as_deref().copied(),
        headroom: *given.headroom.as_deref().unwrap_or(&0.0),
        prices: given.gpu_hour_cost.as_deref().cloned().unwrap_or_default(),
        peak_factor: given.peak_factor.as_deref().copied(),
        routing: given.routing.unwrap_or_default(),
        spare_replicas: given.spare_replicas.map_or(0, |it| it.0),
    }
}

/// Applies `--set` assignments that change no measurement.
pub fn resize(sweep: &mut Sweep, assignments: &[String]) -> Result<()> {
    let old = sweep.capacity.clone().unwrap_or_default();
    let stored = json!({"capacity": {
        "target-rate": old.target_rate,
        "headroom": format!("{}%", 100.0 * old.headroom),
        "gpu-hour-cost": old.prices.gpu_hour_cost.map_or(json!(old.prices.by_gpu), |price| json!(price)),
        "peak-factor": old.peak_factor,
        "spare-replicas": old.spare_replicas,
        "routing": old.routing,
    }});
    let mut root = Node::parse(&stored.to_string(), "the run's sweep")?;
    for assignment in assignments {
        let key = canonical_key(assignment.split('=').next().unwrap_or_default());
        ensure!(
            key.split('.').next() == Some("capacity")
                || ["server.gpus-per-replica", "baseline-file"].contains(&key.as_str()),
            "report --set takes only capacity.KEY, server.gpus-per-replica and baseline-file, and not {key}. For another budget use --slo, and for anything else `run --extend`"
        );
        root.set(assignment, &|_, _| Ok(()))?;
    }
    let file = At::<File>::read(root)?;
    if let Some(path) = &file.baseline_file {
        sweep.baseline_file = Some(locate(path, &sweep.dir));
    }
    if !assignments.is_empty() {
        sweep.capacity = file.capacity.as_ref().map(capacity).map(|mut new| {
            new.prices.currency = new.prices.currency.or(old.prices.currency);
            new
        });
    }
    match (
        &mut sweep.target,
        file.server
            .as_ref()
            .and_then(|it| it.gpus_per_replica)
            .map(|it| it.0),
    ) {
        (_, None) => {}
        (Target::Url(endpoint), gpus) => endpoint.gpus_per_replica = gpus,
        _ => bail!("--set: server.gpus-per-replica applies only to a run against `server.url`"),
    }
    Ok(())
}
