//! What a workload's requests have besides lengths: turns, images and adapters.

use anyhow::Result;

use super::keys::{self, Section};
use super::node::{Kind, Node};
use super::read_lengths::{LONGEST, length, range, shares_of};
use super::units;
use crate::workload::{Conversations, Images};

const MOST_TURNS: u32 = 10_000;
const MOST_ADAPTERS: usize = 1000;
/// A day. No trial lasts as long.
const LONGEST_PAUSE_S: f64 = 86_400.0;

/// `true` asks for a dataset's turns with nothing more to say.
pub fn conversations(node: &Node, has_dataset: bool) -> Result<Option<Conversations>> {
    let switch = node.switch().ok();
    if switch == Some(false) {
        return Ok(None);
    }
    let section = Section::new(Some(node).filter(|_| switch.is_none()), keys::CONVERSATIONS)?;
    let turns = section.read("turns", |node| length(node, MOST_TURNS, "turns"))?;
    let turn_len = section.read("turn-len", |node| length(node, LONGEST, "tokens"))?;
    if let Some(node) = section
        .any_of(&["turns", "turn-len"])
        .filter(|_| has_dataset)
    {
        return Err(node.error("the dataset gives the turns; remove this"));
    } else if !has_dataset && (turns.is_none() || turn_len.is_none()) {
        return Err(
            node.error("give `turns` and `turn-len`, as in {turns: 2-12, turn-len: 50-400}")
        );
    }
    let pause = |node: &Node| {
        node.read("a pause of up to a day, such as 5s", |text| {
            units::seconds(text, 1.0).filter(|seconds| *seconds <= LONGEST_PAUSE_S)
        })
    };
    Ok(Some(Conversations {
        turns: turns.zip(turn_len),
        think_s: section.read("think-time", pause)?,
        max_pause_s: section.read("max-pause", pause)?,
    }))
}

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

pub fn images(node: &Node) -> Result<Images> {
    let section = Section::new(Some(node), keys::IMAGES)?;
    let count = section.read("count", |node| {
        range(node, Images::MOST).ok_or_else(|| {
            node.expected(&format!("a number from 1 to {}, or a range", Images::MOST))
        })
    })?;
    let sizes = section.read("size", |node| match &node.kind {
        Kind::Map(sizes) if sizes.len() > Images::MOST_SIZES => {
            Err(node.error(format!("give at most {} sizes", Images::MOST_SIZES)))
        }
        Kind::Map(_) => shares_of(node, size),
        _ => Ok(vec![(size(node)?, 1.0)]),
    })?;
    Ok(Images {
        count: count.unwrap_or((1, 1)),
        sizes: sizes
            .ok_or_else(|| node.error("`size` is missing; add, for example, `size: 1024x768`"))?,
    })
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
