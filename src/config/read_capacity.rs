//! The `capacity` section, and `report --set` on a finished run.

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::keys::{self, Section};
use super::node::{Node, canonical_key};
use super::read_server::gpus_per_replica;
use super::sweep::{Capacity, Sweep, Target};

/// With the currency that stands before or after it.
fn price(node: &Node) -> Result<(f64, Option<String>)> {
    node.read(
        "a price above zero, such as 2.5, $2.50 or 2.50 EUR",
        |text| {
            let amount = text.trim_matches(|c: char| !c.is_ascii_digit() && !".-".contains(c));
            let name = text.replacen(amount, "", 1).trim().to_uppercase();
            let code = Capacity::SIGNS
                .iter()
                .find(|(_, sign)| *sign == name)
                .map_or(&*name, |(code, _)| code);
            let is_name = code.chars().count() == 3 && code.chars().all(char::is_alphabetic)
                || code.chars().count() <= 1 && code.chars().all(|c| !c.is_ascii());
            let amount = super::units::number(amount).filter(|amount| *amount > 0.0 && is_name)?;
            Some((amount, (!code.is_empty()).then(|| code.to_owned())))
        },
    )
}

pub fn capacity(node: &Node) -> Result<Capacity> {
    let section = Section::new(Some(node), keys::CAPACITY)?;
    let (gpu_hour_cost, currency) = section.read("gpu-hour-cost", price)?.unzip();
    Ok(Capacity {
        target_rate: section.read("target-rate", Node::positive)?,
        headroom: section
            .read("headroom", |node| node.share(0.02..=2.0))?
            .unwrap_or(0.0),
        gpu_hour_cost,
        currency: currency.flatten(),
        peak_factor: section.read("peak-factor", |node| {
            let factor = |text: &str| {
                super::units::number(text.trim_end_matches(['x', '×']))
                    .filter(|factor| (1.0..=1000.0).contains(factor))
            };
            node.read("a factor from 1 to 1000, such as 2.5", factor)
        })?,
        spare_replicas: section
            .read("spare-replicas", |node| node.count(0..=100_000))?
            .unwrap_or(0),
    })
}

/// Applies `--set` assignments that change no measurement.
pub fn resize(sweep: &mut Sweep, assignments: &[String]) -> Result<()> {
    let old = sweep.capacity.clone().unwrap_or_default();
    let stored = json!({"capacity": {
        "target-rate": old.target_rate,
        "headroom": format!("{}%", 100.0 * old.headroom),
        "gpu-hour-cost": old.gpu_hour_cost,
        "peak-factor": old.peak_factor,
        "spare-replicas": old.spare_replicas,
    }});
    let mut root = Node::parse(&stored.to_string(), "the run's sweep")?;
    for assignment in assignments {
        let key = canonical_key(assignment.split('=').next().unwrap_or_default());
        ensure!(
            key.split('.').next() == Some("capacity") || key == "server.gpus-per-replica",
            "report --set takes only capacity.KEY and server.gpus-per-replica, and not {key}. For another budget use --slo, and for anything else `run --extend`"
        );
        root.set(assignment, &|_, _| Ok(()))?;
    }
    let top = Section::new(Some(&root), keys::TOP)?;
    if !assignments.is_empty() {
        sweep.capacity = top.read("capacity", capacity)?.map(|new| Capacity {
            currency: new.currency.or(old.currency),
            ..new
        });
    }
    match (
        &mut sweep.target,
        gpus_per_replica(&Section::new(top.get("server"), keys::SERVER)?)?,
    ) {
        (_, None) => {}
        (Target::Url(endpoint), gpus) => endpoint.gpus_per_replica = gpus,
        _ => bail!("--set: server.gpus-per-replica applies only to a run against `server.url`"),
    }
    Ok(())
}
