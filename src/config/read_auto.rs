//! The `auto` and `quality` sections.

use std::path::Path;

use anyhow::Result;

use super::keys::{self, Section};
use super::node::{Kind, Node};
use super::read_command;
use super::secrets::Secrets;
use crate::domain::Flags;
use crate::space::Allowance;
use crate::space::Auto;
use crate::space::Quality;

fn allowances(node: &Node) -> Result<Vec<Allowance>> {
    let names = [
        ("kv-fp8", Some(Allowance::KvFp8)),
        ("weights-fp8", Some(Allowance::WeightsFp8)),
        ("none", None),
    ];
    let mut allowed = Vec::new();
    for word in node
        .words()?
        .iter()
        .flat_map(|word| word.split(','))
        .filter(|word| !word.is_empty())
    {
        allowed.extend(
            node.with(Kind::Scalar(word.replace('_', "-").into()))
                .choice(&names)?,
        );
    }
    Ok(allowed)
}

/// `None` unless the sweep is `auto`. `fixed` are the flags of `server`.
pub fn auto(top: &Section, fixed: &Flags) -> Result<Option<Auto>> {
    let word = top
        .get("sweep")
        .and_then(|node| Some((node, node.text().ok()?)));
    match (word, top.get("auto")) {
        (Some((node, word)), _) if !word.trim().eq_ignore_ascii_case("auto") => {
            Err(node.expected("`auto`, or a map of `flag: [values]` lines"))
        }
        (None, Some(node)) => {
            Err(node.error("this applies only to `sweep: auto`; add that, or remove this"))
        }
        (None, None) => Ok(None),
        (Some(_), node) => {
            let section = Section::new(node, keys::AUTO)?;
            Ok(Some(Auto {
                allow: section.read("allow", allowances)?.unwrap_or_default(),
                max_starts: section
                    .read("max-starts", |node| node.count(1..=200))?
                    .unwrap_or(10) as usize,
                fixed: fixed.clone(),
                has_command: top
                    .get("baseline")
                    .is_some_and(|node| node.switch().is_err()),
                ..Auto::default()
            }))
        }
    }
}

pub fn quality(node: &Node, dir: &Path, secrets: &mut Secrets) -> Result<Quality> {
    let section = Section::new(Some(node), keys::QUALITY)?;
    let words = section.read("command", |node| {
        read_command::side_command(node, dir, secrets)
    })?;
    Ok(Quality {
        words: words.ok_or_else(|| {
            node.error("`command` is missing; give one whose last line of output is a score")
        })?,
        max_drop: section
            .read("max-drop", |node| node.share(0.001..=0.2))?
            .unwrap_or(0.01),
        timeout_s: section
            .read("timeout", Node::positive_duration)?
            .unwrap_or(7200.0),
    })
}
