//! The `search` and `capacity` sections.

use anyhow::Result;

use super::keys::{self, Section};
use super::node::Node;
use super::sweep::Capacity;
use super::units;
use crate::domain::Loads;
use crate::rate::{Settings, Strategy};

const MOST_LOADS: usize = 200;

pub fn settings(search: &Section) -> Result<Settings> {
    let defaults = Settings::default();
    let tolerance = |node: &Node| match node.share(0.01..=0.5)? {
        share @ 0.005..=0.5 => Ok(share),
        _ => Err(node.expected("a percentage from 0.5% to 50%")),
    };
    let strategies = [("grid", Strategy::Grid), ("guided", Strategy::Guided)];
    Ok(Settings {
        loads: loads(search)?,
        tolerance: search
            .read("tolerance", tolerance)?
            .unwrap_or(defaults.tolerance),
        strategy: search
            .read("strategy", |node| node.choice(&strategies))?
            .unwrap_or(defaults.strategy),
        max_trial_s: search
            .read("max-trial-time", Node::positive_duration)?
            .unwrap_or(defaults.max_trial_s),
        seed: search
            .read("seed", |node| {
                node.read("a whole number from 0 up", units::count)
            })?
            .unwrap_or(defaults.seed),
    })
}

fn loads(search: &Section) -> Result<Loads> {
    let is_auto = |node: &&Node| {
        node.text()
            .is_ok_and(|text| text.trim().eq_ignore_ascii_case("auto"))
    };
    let listed = |node: &Node| {
        node.items().and_then(|items| {
            if items.len() > MOST_LOADS {
                Err(node.error(format!("the limit is {MOST_LOADS} values")))
            } else {
                Ok(items)
            }
        })
    };
    match (
        search.get("rates").filter(|node| !is_auto(node)),
        search.get("concurrency"),
    ) {
        (None, None) => Ok(Loads::AnyRate),
        (Some(_), Some(node)) => {
            Err(node.error("this cannot be combined with a list of `rates`; keep one"))
        }
        (None, Some(node)) if is_auto(&node) => Ok(Loads::AnyUsers),
        (None, Some(node)) => {
            let mut users = listed(node)?
                .iter()
                .map(|item| item.count(1..=20_000))
                .collect::<Result<Vec<_>>>()?;
            users.sort_unstable();
            users.dedup();
            Ok(Loads::Users(users))
        }
        (Some(node), None) => {
            let rate = |text: &str| {
                text.parse::<f64>()
                    .ok()
                    .filter(|rate| (0.001..=100_000.0).contains(rate) || *rate == f64::INFINITY)
            };
            let mut rates = listed(node)?
                .iter()
                .map(|item| item.read("`auto`, or rates from 0.001 to 100000 or `inf`", rate))
                .collect::<Result<Vec<_>>>()?;
            rates.sort_by(f64::total_cmp);
            rates.dedup();
            let saturate = rates.pop_if(|rate| rate.is_infinite()).is_some();
            Ok(Loads::Rates { rates, saturate })
        }
    }
}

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
    })
}
