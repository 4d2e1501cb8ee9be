//! Durations, shares, counts and switches as people type them.

use std::ops::RangeInclusive;

use anyhow::Result;
use jiff::SignedDuration;

use super::node::{Node, canonical_key};
use crate::domain::text;
use crate::model::GIB;

/// Ten years: beyond any real use, and far from any overflow.
const LONGEST_S: f64 = 3.2e8;
/// For what jiff refuses: days, and numbers as a script prints them, such as `13.600000000000001ms` or `5e-2s`.
const UNITS: [(&str, f64); 7] = [
    ("ms", 1e-3),
    ("s", 1.0),
    ("m", 60.0),
    ("h", 3600.0),
    ("d", 86_400.0),
    ("day", 86_400.0),
    ("days", 86_400.0),
];

pub const CURRENCY_SIGNS: [(&str, &str); 3] = [("USD", "$"), ("EUR", "€"), ("GBP", "£")];

pub fn number(text: &str) -> Option<f64> {
    text.trim()
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite())
}

/// Seconds. A bare number is multiplied by `bare_unit_s`.
pub fn seconds(text: &str, bare_unit_s: f64) -> Option<f64> {
    let text = text.trim().to_lowercase();
    let with_unit = || {
        UNITS
            .iter()
            .find_map(|(unit, unit_s)| Some(number(text.strip_suffix(unit)?)? * unit_s))
    };
    // "10:30" could be minutes or hours, and "1,500 ms" one and a half or fifteen hundred.
    let ambiguous = text.matches(':').count() == 1
        || text
            .split_once(',')
            .is_some_and(|(_, rest)| rest.bytes().take_while(u8::is_ascii_digit).count() == 3);
    let friendly = || {
        if ambiguous {
            return None;
        }
        format!("{}{text}", if text.starts_with('.') { "0" } else { "" })
            .parse::<SignedDuration>()
            .ok()
    };
    let seconds = number(&text)
        .map(|number| number * bare_unit_s)
        .or_else(with_unit)
        .or_else(|| friendly().map(|span| span.as_secs_f64()));
    seconds.filter(|seconds| (0.0..=LONGEST_S).contains(seconds))
}

/// A share from 0 upwards. A bare number is read as a fraction or as a percentage, whichever alone is `plausible`.
pub fn share(text: &str, plausible: RangeInclusive<f64>) -> Result<f64, String> {
    let text = text.trim();
    let unreadable = || format!("expected a percentage such as 5%, found `{text}`");
    if let Some(percent) = text.strip_suffix('%') {
        return number(&percent.replace(',', "."))
            .filter(|percent| *percent >= 0.0)
            .map(|percent| percent / 100.0)
            .ok_or_else(unreadable);
    }
    match number(text)
        .filter(|number| *number >= 0.0)
        .ok_or_else(unreadable)?
    {
        bare if bare / 100.0 < *plausible.start() && bare < 1.0 => Ok(bare),
        bare if bare > *plausible.end() => Ok(bare / 100.0),
        bare => Err(format!(
            "`{text}` could mean {bare}% or {}%; write it with a % sign",
            crate::domain::text::figure(bare * 100.0)
        )),
    }
}

pub fn switch(text: &str) -> Option<bool> {
    match text.trim().to_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// A whole number, also as `8k`, `8K` or `128.0`.
pub fn count(text: &str) -> Option<u64> {
    // "1.000" is a thousand in half the world.
    let grouped = text
        .trim()
        .split_once('.')
        .is_some_and(|(_, rest)| rest.len() == 3);
    text::size(text).or_else(|| {
        number(text)
            .filter(|number| number.fract() == 0.0 && *number >= 0.0 && !grouped)
            .map(|number| number as u64)
    })
}

impl Node {
    pub(super) fn positive_duration(&self) -> Result<f64> {
        self.read("a duration above zero, such as 90s, 10m or 6h", |text| {
            seconds(text, 1.0).filter(|seconds| *seconds > 0.0)
        })
    }

    pub(super) fn share(&self, plausible: RangeInclusive<f64>) -> Result<f64> {
        share(&self.text()?, plausible).map_err(|message| self.error(message))
    }

    pub(super) fn switch(&self) -> Result<bool> {
        self.read("true or false", switch)
    }

    pub(super) fn count(&self, allowed: RangeInclusive<u32>) -> Result<u32> {
        let wanted = format!(
            "a whole number from {} to {}",
            allowed.start(),
            allowed.end()
        );
        self.read(&wanted, |text| {
            u32::try_from(count(text)?)
                .ok()
                .filter(|count| allowed.contains(count))
        })
    }

    pub(super) fn number_in(&self, wanted: &str, allowed: RangeInclusive<f64>) -> Result<f64> {
        self.read(wanted, |text| {
            number(text).filter(|number| allowed.contains(number))
        })
    }

    pub(super) fn positive(&self) -> Result<f64> {
        self.read("a number above zero", |text| {
            number(text).filter(|number| *number > 0.0)
        })
    }

    pub(super) fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T> {
        let wanted = choices
            .iter()
            .map(|(word, _)| format!("`{}`", canonical_key(word)))
            .collect::<Vec<_>>()
            .join(" or ");
        self.read(&wanted, |text| {
            choices
                .iter()
                .find(|(word, _)| canonical_key(word) == canonical_key(text))
                .map(|(_, choice)| *choice)
        })
    }
}

/// Such as `96GiB`. Data sheets write GB for GiB.
pub fn bytes(text: &str) -> Option<f64> {
    let (amount, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = match unit.to_lowercase().as_str() {
        "gib" | "gb" | "gi" | "g" => GIB,
        "mib" | "mb" | "mi" => GIB / 1024.0,
        _ => return None,
    };
    Some(number(amount.trim())? * scale).filter(|bytes| (GIB..1e15).contains(bytes))
}

pub fn gb_per_s(node: &Node) -> Result<f64> {
    node.read("a rate such as 900GB/s or 3.35TB/s", |text| {
        let text = text.to_lowercase();
        let (amount, scale) = text
            .strip_suffix("tb/s")
            .map_or((text.trim_end_matches("gb/s"), 1.0), |number| (number, 1e3));
        Some(number(amount)? * scale).filter(|rate| *rate >= 1.0)
    })
}

pub fn percent(node: &Node) -> Result<f64> {
    let text = node.text()?;
    let percent = node.read("a percentage from 0 to 100", |text| {
        number(text.trim_end_matches('%')).filter(|p| (0.0..=100.0).contains(p))
    })?;
    if percent > 0.0 && percent < 1.0 && !text.contains('%') {
        return Err(node.error(format!(
            "this is a percentage; write {}% if that is meant, or {percent}%",
            text::figure(100.0 * percent)
        )));
    }
    Ok(percent)
}
