//! Lengths, ranges, and the shares in which things occur.

use anyhow::Result;
use serde_json::Value;

use super::node::{Kind, Node, canonical_key};
use super::units;
use crate::domain::text;
use crate::workload::Length;

pub const LONGEST: u32 = 16 << 20;

/// One number, or both ends.
pub fn range(node: &Node, most: u32) -> Option<(u32, u32)> {
    let ends: Vec<Node> = match &node.kind {
        Kind::List(items) => items.clone(),
        Kind::Map(entries) if entries.len() == 2 => ["min", "max"]
            .iter()
            .map(|end| {
                Some(
                    entries
                        .iter()
                        .find(|(key, _)| canonical_key(key) == *end)?
                        .1
                        .clone(),
                )
            })
            .collect::<Option<_>>()?,
        Kind::Scalar(Value::String(text))
            if let Some((low, high)) = ["..=", "..", "-", "\u{2013}", " to "]
                .iter()
                .find_map(|mark| text.split_once(mark)) =>
        {
            [low, high]
                .map(|end| node.with(Kind::Scalar(end.into())))
                .to_vec()
        }
        _ => vec![node.clone()],
    };
    match ends
        .iter()
        .map(|end| end.count(1..=most).ok())
        .collect::<Option<Vec<_>>>()?[..]
    {
        [only] => Some((only, only)),
        [low, high] if low <= high => Some((low, high)),
        _ => None,
    }
}

/// `what` says what it counts, and which other forms it may have.
pub fn length(node: &Node, most: u32, what: &str) -> Result<Length> {
    let wanted = format!(
        "a number of {what} from 1 to {most}, a range such as 10-200, or shares such as {{10-50: 70%, 200: 30%}}"
    );
    match (range(node, most), &node.kind) {
        (Some((low, high)), _) => Ok(Length::Between(low, high)),
        (None, Kind::Map(_)) => Ok(Length::Shares(shares_of(node, |key| {
            range(key, most).ok_or_else(|| key.expected(&wanted))
        })?)),
        (None, _) => Err(node.expected(&wanted)),
    }
}

/// A map from things to their shares. Those with a share of 0 are left out.
pub fn shares_of<T>(node: &Node, read_key: impl Fn(&Node) -> Result<T>) -> Result<Vec<(T, f64)>> {
    let entries = node.entries()?;
    let keys = entries
        .iter()
        .map(|(key, value)| read_key(&value.with(Kind::Scalar(key.as_str().into()))));
    let keys = keys.collect::<Result<Vec<T>>>()?;
    let all = keys
        .into_iter()
        .zip(shares(node, entries.iter().map(|(_, value)| value))?);
    Ok(all.filter(|(_, share)| *share > 0.0).collect())
}

/// Percentages or fractions, which add up to the whole but for rounding.
pub fn shares<'a>(whole: &Node, parts: impl Iterator<Item = &'a Node>) -> Result<Vec<f64>> {
    let part = |node: &Node| {
        let share = node.read("a share such as 30%", |text| {
            units::number(text.trim().trim_end_matches('%')).filter(|share| *share >= 0.0)
        })?;
        Ok((share, node.text()?.contains('%')))
    };
    let parts = parts.map(part).collect::<Result<Vec<(f64, bool)>>>()?;
    let are_percentages = parts
        .iter()
        .any(|(share, is_marked)| !is_marked && *share > 1.0);
    let shares = parts.iter().map(|(share, is_marked)| {
        if *is_marked || are_percentages {
            share / 100.0
        } else {
            *share
        }
    });
    let sum: f64 = shares.clone().sum();
    if (sum - 1.0).abs() > 0.015 {
        return Err(whole.error(format!(
            "the shares add up to {}%; make that 100%",
            text::figure(100.0 * sum)
        )));
    }
    Ok(shares.map(|share| share / sum).collect())
}
