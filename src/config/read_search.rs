//! The `search` section.

use anyhow::Result;

use super::file::Search;
use super::node::Node;
use super::values::At;
use crate::domain::Loads;
use crate::rate::{Settings, Strategy};

const MOST_LOADS: usize = 200;

pub fn settings(search: &At<Search>, is_auto: bool) -> Result<Settings> {
    if is_auto && search.strategy == Some(Strategy::Grid) {
        search.node.refuse(&["strategy"], "`sweep: auto` chooses its own candidates, so it has no grid; remove this, or list the values under `sweep`")?;
    }
    let usual = Settings::default();
    Ok(Settings {
        loads: loads(search)?,
        tolerance: *search.tolerance.as_deref().unwrap_or(&usual.tolerance),
        strategy: search
            .strategy
            .or(is_auto.then_some(Strategy::Guided))
            .unwrap_or(usual.strategy),
        max_trial_s: *search
            .max_trial_time
            .as_deref()
            .unwrap_or(&usual.max_trial_s),
        seed: *search.seed.as_deref().unwrap_or(&usual.seed),
    })
}

fn loads(search: &Search) -> Result<Loads> {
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
        search.rates.as_deref().filter(|node| !is_auto(node)),
        search.concurrency.as_deref(),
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
