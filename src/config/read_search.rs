//! The `search` section.

use anyhow::Result;

use super::keys::Section;
use super::node::Node;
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
