//! What `plan` expects of memory, and what `auto` may go on to do.

use serde_json::{Value, json};

use crate::domain::{Candidate, text};
use crate::engine::Knob;
use crate::model::{GIB, Room};
use crate::policy::auto::layouts;
use crate::policy::auto::possible_moves;
use crate::run::Prepared;

/// Every field is null for a candidate that cannot be sized.
pub fn json(prepared: &Prepared, candidate: &Candidate) -> Value {
    let memory = prepared.memory(candidate).and_then(Result::ok);
    let memory = memory.as_ref();
    json!({
        "weights_gib": memory.map(|memory| text::significant(memory.weight_bytes / GIB, 4)),
        "kv_tokens": memory.map(|memory| memory.kv_tokens),
        "fits": memory.map(|memory| !matches!(memory.room, Room::Lacking(_))),
        "doubtful": memory.map(|memory| memory.room == Room::Doubtful),
        "kv_gib": memory.map(|memory| text::significant(memory.kv_bytes / GIB, 4)),
    })
}

pub fn line(prepared: &Prepared, candidate: &Candidate) -> Option<String> {
    let memory = prepared.memory(candidate)?.ok()?;
    let sizes = format!(
        "about {} of weights on each GPU, and a KV cache of {} tokens",
        text::bytes(memory.weight_bytes as u64),
        memory.kv_tokens / 100 * 100
    );
    Some(match memory.room {
        Room::Enough => sizes,
        Room::Doubtful => sizes + "; it may not fit",
        Room::Lacking(reason) => format!("cannot fit: {reason}"),
    })
}

fn first(prepared: &Prepared) -> &Candidate {
    &prepared.sweep.candidates[prepared.sweep.candidates.len() - 1]
}

pub fn auto_json(prepared: &Prepared) -> Option<Value> {
    let auto = prepared.sweep.auto.as_ref()?;
    let layout = |it: &Candidate| json!({"gpus": it.gpus(), "tensor_parallel_size": it.number(Knob::TensorParallel).unwrap_or(1), "expected": json(prepared, it)});
    let moves = possible_moves(auto, first(prepared)).into_iter();
    Some(json!({
        "max_starts": auto.max_starts,
        "layouts": layouts(auto, first(prepared)).iter().map(layout).collect::<Vec<_>>(),
        "moves": moves.map(|(flag, when)| json!({"flag": flag.key(), "when": when})).collect::<Vec<_>>(),
    }))
}

pub fn auto_lines(prepared: &Prepared) -> Vec<String> {
    let Some(auto) = &prepared.sweep.auto else {
        return Vec::new();
    };
    let layout = |it: &Candidate| {
        Some(format!(
            "  {:<8}{}",
            text::count(it.gpus() as usize, "GPU") + ":",
            line(prepared, it)?
        ))
    };
    let mut lines: Vec<String> = layouts(auto, first(prepared))
        .iter()
        .filter_map(layout)
        .collect();
    if !lines.is_empty() {
        lines.insert(0, "\nLayouts".to_owned());
    }
    lines.push(format!(
        "\nMoves that may follow, within {} in all",
        text::count(auto.max_starts, "start")
    ));
    let moves = possible_moves(auto, first(prepared)).into_iter();
    lines.extend(moves.map(|(flag, when)| format!("  {flag:<30}{when}")));
    lines
}
