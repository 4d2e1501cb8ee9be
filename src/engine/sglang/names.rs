//! The names of SGLang's flags, and those of them that are knobs under another name.

use std::sync::LazyLock;

use crate::engine::flag_list::FlagList;
use crate::engine::{Knob, Takes};

pub static OWN: LazyLock<FlagList> = LazyLock::new(|| FlagList::read(include_str!("flags.txt")));

/// They take the same values.
pub const RENAMED: [(Knob, &str); 11] = [
    (Knob::Model, "model-path"),
    (Knob::MaxSeqs, "max-running-requests"),
    (Knob::MaxTokens, "chunked-prefill-size"),
    (Knob::MaxLen, "context-length"),
    (Knob::TensorParallel, "tp-size"),
    (Knob::PipelineParallel, "pp-size"),
    (Knob::DataParallel, "dp-size"),
    (Knob::DecodeContextParallel, "dcp-size"),
    (Knob::QueueLimit, "max-queued-requests"),
    (Knob::ApiServers, "tokenizer-worker-num"),
    (Knob::Tokenizer, "tokenizer-path"),
];
/// Each flag turns its knob off.
pub const OPPOSED: [(Knob, &str); 2] = [
    (Knob::PrefixCaching, "disable-radix-cache"),
    (Knob::AsyncScheduling, "disable-overlap-schedule"),
];
/// `command_line::spelled` makes other flags of these.
const COMPOSED: [(Knob, Takes); 4] = [
    (Knob::Eager, Takes::Switch),
    (Knob::ChunkedPrefill, Takes::Switch),
    (Knob::ExpertParallel, Takes::Switch),
    (Knob::Speculation, Takes::Json),
];
/// Knobs whose values would mean something else, each with the nearest that SGLang has.
const FOREIGN: [(Knob, &str); 10] = [
    (
        Knob::Memory,
        "mem-fraction-static, which covers only the weights and the KV cache, so its values are lower",
    ),
    (Knob::KvBytes, "max-total-tokens, in tokens"),
    (
        Knob::KvOffload,
        "enable-hierarchical-cache with hicache-size",
    ),
    (Knob::LongPrefill, "schedule-policy"),
    (Knob::ActiveSeqs, "max-running-requests-cap"),
    (Knob::ScheduledTokens, "chunked-prefill-size"),
    (Knob::PrefillContextParallel, "attn-cp-size"),
    (Knob::LargestGraph, "cuda-graph-max-bs-decode"),
    (Knob::PrefillGraph, "cuda-graph-max-bs-prefill"),
    (
        Knob::ShutdownTimeout,
        "no limit, and always waits for open requests",
    ),
];
/// Short forms that its docs use, and second names of one flag.
const ALIASES: [(&str, &str); 7] = [
    ("tp", "tp-size"),
    ("pp", "pp-size"),
    ("dp", "dp-size"),
    ("ep", "ep-size"),
    ("expert-parallel-size", "ep-size"),
    ("attention-data-parallel-size", "attn-dp-size"),
    ("speculative-draft-model", "speculative-draft-model-path"),
];

fn of_knob<T: Copy>(table: &[(Knob, T)], key: &str) -> Option<T> {
    let (_, value) = table.iter().find(|(knob, _)| knob.key() == key)?;
    Some(*value)
}

pub fn own_name(key: &str) -> &str {
    of_knob(&RENAMED, key).unwrap_or(key)
}

pub fn opposite(key: &str) -> Option<&'static str> {
    of_knob(&OPPOSED, key)
}

pub fn counterpart(key: &str) -> Option<&'static str> {
    of_knob(&FOREIGN, key)
}

pub fn takes(key: &str) -> Option<Takes> {
    let switch = opposite(key).map(|_| Takes::Switch);
    switch
        .or(of_knob(&COMPOSED, key))
        .or(OWN.takes(own_name(key)))
}

pub fn is_known(key: &str) -> bool {
    takes(key).is_some() || OWN.is_known(key)
}

/// The setting that a flag controls, and whether this spelling turns it off.
pub fn resolve(typed: &str) -> (String, bool) {
    let typed = typed.trim().trim_start_matches('-');
    let (flag, field) = typed.split_at(crate::engine::head(typed).len());
    let lower = flag.replace('_', "-").to_lowercase();
    let (flag, negated) = match lower.strip_prefix("no-") {
        Some(flag) if !OWN.is_known(&lower) => (flag, true),
        _ => (&*lower, false),
    };
    let alias = ALIASES.iter().find(|(alias, _)| *alias == flag);
    let own = match alias {
        Some((_, name)) => name,
        None if is_known(flag) => flag,
        None => OWN.complete(flag).unwrap_or(flag),
    };
    let knob = |table: &[(Knob, &str)]| Some(table.iter().find(|(_, name)| *name == own)?.0);
    match (knob(&RENAMED), knob(&OPPOSED)) {
        (Some(knob), _) => (knob.to_string(), negated),
        (_, Some(knob)) => (knob.to_string(), !negated),
        _ => (format!("{own}{field}"), negated),
    }
}

pub fn setting_name(typed: &str) -> String {
    resolve(typed).0
}
