//! Traces that give prefix blocks in place of text: Mooncake's, Bailian's and Weka's.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::fields::count_in;
use super::row::Row;
use crate::domain::mix;

const MOONCAKE_BLOCK_TOKENS: f32 = 512.0;

/// `scope` keeps apart the ids of files that number their blocks on their own.
pub fn blocks(ids: &Value, scope: Option<u64>) -> Result<Box<[u64]>> {
    let block = |id: &Value| {
        let number = id
            .as_f64()
            .or_else(|| id.as_str()?.parse().ok())
            .context("hash_ids must be numbers")?;
        // An id of 64 bits does not survive being a float.
        let id = id
            .as_u64()
            .filter(|id| *id > 1 << 53)
            .unwrap_or(number.to_bits());
        Ok(scope.map_or(id, |scope| mix(scope, id)))
    };
    ids.as_array()
        .context("hash_ids must be a list")?
        .iter()
        .map(block)
        .collect()
}

/// For rows that do not state it: the size at which nearly all have one id for each block, or else Mooncake's.
pub fn settle_block_size(rows: &mut [Row]) {
    let is_open =
        |row: &Row| row.block_tokens == 0.0 && row.text.is_none() && !row.blocks.is_empty();
    let open = || rows.iter().filter(|row| is_open(row)).take(1000);
    let suits = |size: &f32| {
        let agreeing =
            open().filter(|row| (row.input as f32 / size - row.blocks.len() as f32).abs() < 1.0);
        10 * agreeing.count() >= 9 * open().count()
    };
    let mut sizes = [MOONCAKE_BLOCK_TOKENS]
        .into_iter()
        .chain((0..=12).map(|power| (1 << power) as f32));
    let size = sizes.find(suits).unwrap_or(MOONCAKE_BLOCK_TOKENS);
    rows.iter_mut()
        .filter(|row| is_open(row))
        .for_each(|row| row.block_tokens = size);
}

/// A Weka trace's conversation, and then one for each of its sub-agents. `place` tells it from other traces.
pub fn weka(trace: &Value, place: u64) -> Result<Vec<Vec<Row>>> {
    let block_tokens = count_in(trace.get("block_size"))? as f32;
    let scope = (trace["hash_id_scope"] != "global").then_some(place);
    let (mut agents, mut conversations) = (vec![trace], Vec::new());
    while let Some(agent) = agents.pop() {
        let (mut turns, mut previous) = (Vec::new(), None::<&Value>);
        for (request, number) in agent["requests"].as_array().into_iter().flatten().zip(1..) {
            if request["requests"].is_array() {
                agents.push(request);
                continue;
            }
            let turn = || -> Result<Row> {
                ensure!(request.get("in").is_some(), "it has no field `in`");
                Ok(Row {
                    input: count_in(request.get("in"))?,
                    output: count_in(request.get("out"))?,
                    blocks: request
                        .get("hash_ids")
                        .map_or(Ok(Box::default()), |ids| blocks(ids, scope))?,
                    block_tokens,
                    pause_s: previous.and_then(|previous| pause_s(previous, request)),
                    ..Row::default()
                })
            };
            turns.push(turn().with_context(|| format!("request {number}"))?);
            previous = Some(request);
        }
        conversations.push(turns);
    }
    Ok(conversations)
}

/// A recorded `think_time` can reach back beyond the request before.
fn pause_s(previous: &Value, request: &Value) -> Option<f32> {
    let gap_s = request["t"]
        .as_f64()
        .zip(previous["t"].as_f64())
        .map(|(now, then)| now - then);
    let pause_s = match request["think_time"].as_f64() {
        Some(think_s) => think_s.min(gap_s.unwrap_or(think_s)),
        None => gap_s? - previous["api_time"].as_f64().unwrap_or(0.0),
    };
    Some(pause_s.max(0.0) as f32)
}
