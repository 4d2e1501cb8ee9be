//! What a workload's requests have besides lengths: images, adapters and more fields.

use anyhow::Result;
use serde_json::{Map, Value};

use super::node::{Kind, Node};
use super::read_lengths::{range, shares_of};
use super::units;
use crate::workload::Images;

const MOST_ADAPTERS: usize = 1000;

fn size(node: &Node) -> Result<(u32, u32)> {
    let wanted = format!(
        "a width and a height such as 1024x768, each from {} to {}",
        Images::SIDES.start(),
        Images::SIDES.end()
    );
    let side = |text: &str| {
        u32::try_from(units::count(text.trim())?)
            .ok()
            .filter(|side| Images::SIDES.contains(side))
    };
    node.read(&wanted, |text| {
        let (width, height) = text
            .split_once(['x', 'X', '\u{d7}', '*'])
            .unwrap_or((text, text));
        side(width).zip(side(height))
    })
}

pub fn image_count(node: &Node) -> Result<(u32, u32)> {
    range(node, Images::MOST)
        .ok_or_else(|| node.expected(&format!("a number from 1 to {}, or a range", Images::MOST)))
}

pub fn image_sizes(node: &Node) -> Result<Vec<((u32, u32), f64)>> {
    match &node.kind {
        Kind::Map(sizes) if sizes.len() > Images::MOST_SIZES => {
            Err(node.error(format!("give at most {} sizes", Images::MOST_SIZES)))
        }
        Kind::Map(_) => shares_of(node, size),
        _ => Ok(vec![(size(node)?, 1.0)]),
    }
}

pub fn adapters(node: &Node) -> Result<Vec<(String, f64)>> {
    let adapters = if let Kind::Map(_) = node.kind {
        shares_of(node, Node::text)?
    } else {
        let texts = node
            .items()?
            .iter()
            .map(Node::text)
            .collect::<Result<Vec<_>>>()?
            .join(",");
        let names: Vec<&str> = texts
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty())
            .collect();
        names
            .iter()
            .map(|name| ((*name).to_owned(), 1.0 / names.len() as f64))
            .collect()
    };
    if !(1..=MOST_ADAPTERS).contains(&adapters.len()) {
        return Err(node.error(format!("expected from 1 to {MOST_ADAPTERS} names")));
    }
    Ok(adapters)
}

pub fn extra_body(node: &Node) -> Result<Map<String, Value>> {
    let value = node.text().map_or_else(
        |_| Some(node.json()),
        |text| serde_json::from_str(&text).ok(),
    );
    let Some(Value::Object(fields)) = value else {
        return Err(node.expected("a map, or a JSON object in quotes"));
    };
    match [
        "prompt",
        "messages",
        "stream",
        "max_tokens",
        "max_completion_tokens",
    ]
    .iter()
    .find(|field| fields.contains_key(**field))
    {
        Some(field) => Err(node.error(format!(
            "servetune sets `{field}` itself; use input-len and output-len"
        ))),
        None => Ok(fields),
    }
}
