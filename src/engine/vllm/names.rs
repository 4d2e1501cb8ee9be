//! The names of vLLM's flags, what each takes, and the other ways to spell them.

use std::sync::LazyLock;

use crate::engine::flag_list::FlagList;
use crate::engine::{Takes, head};

static KNOWN: LazyLock<FlagList> = LazyLock::new(|| FlagList::read(include_str!("flags.txt")));

const ALIASES: [(&str, &str); 25] = [
    ("asc", "api-server-count"),
    ("q", "quantization"),
    ("pp", "pipeline-parallel-size"),
    ("n", "nnodes"),
    ("r", "node-rank"),
    ("tp", "tensor-parallel-size"),
    ("dcp", "decode-context-parallel-size"),
    ("pcp", "prefill-context-parallel-size"),
    ("dp", "data-parallel-size"),
    ("dpn", "data-parallel-rank"),
    ("dpr", "data-parallel-start-rank"),
    ("dpl", "data-parallel-size-local"),
    ("dpa", "data-parallel-address"),
    ("dpp", "data-parallel-rpc-port"),
    ("dpb", "data-parallel-backend"),
    ("dph", "data-parallel-hybrid-lb"),
    ("dpe", "data-parallel-external-lb"),
    ("dpm", "data-parallel-multi-port-external-lb"),
    ("ep", "enable-expert-parallel"),
    ("sc", "speculative-config"),
    ("dc", "diffusion-config"),
    ("cc", "compilation-config"),
    ("ac", "attention-config"),
    ("O", "optimization-level"),
    ("device-memory-utilization", "gpu-memory-utilization"),
];

/// `None` for a flag that vLLM 0.35 lacks.
pub fn takes(name: &str) -> Option<Takes> {
    KNOWN.takes(name)
}

/// Whether any release that we know has the flag.
pub fn is_known(name: &str) -> bool {
    KNOWN.is_known(name)
}

pub fn nearest(name: &str) -> Option<&'static str> {
    KNOWN.nearest(name)
}

/// The setting that a flag controls, and whether this spelling turns it off.
///
/// As for vLLM, `_` is `-` up to the first dot, and a name may be cut short while only one flag begins so.
pub fn resolve(typed: &str) -> (String, bool) {
    let typed = typed.trim().trim_start_matches('-');
    let (flag, field) = typed.split_at(head(typed).len());
    let lower = flag.replace('_', "-").to_lowercase();
    if let Some((_, name)) = ALIASES
        .iter()
        .find(|(alias, _)| *alias == flag || *alias == lower)
    {
        return (format!("{name}{field}"), false);
    }
    let (flag, negated) = lower
        .strip_prefix("no-")
        .map_or((&*lower, false), |flag| (flag, true));
    let opposite = [("enable-", "disable-"), ("disable-", "enable-")]
        .into_iter()
        .find_map(|(own, other)| KNOWN.complete(&format!("{other}{}", flag.strip_prefix(own)?)))
        .filter(|name| takes(name) == Some(Takes::Switch));
    match (KNOWN.complete(flag), opposite) {
        (Some(name), _) => (format!("{name}{field}"), negated),
        (None, Some(name)) => (format!("{name}{field}"), !negated),
        (None, None) => (format!("{flag}{field}"), negated),
    }
}

pub fn setting_name(typed: &str) -> String {
    resolve(typed).0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_leads_to_one_setting() {
        for (typed, setting, negated) in [
            (
                "--compilation_config.pass_config",
                "compilation-config.pass_config",
                false,
            ),
            ("-tp", "tensor-parallel-size", false),
            ("--tensor-par", "tensor-parallel-size", false),
            ("--max-num", "max-num", false),
            ("--watermark", "watermark", false),
            ("--disable-prefix-caching", "enable-prefix-caching", true),
            (
                "--no-disable-sliding-window",
                "disable-sliding-window",
                true,
            ),
            ("--enable-sliding-window", "disable-sliding-window", true),
            ("--disable-log-requests", "disable-log-requests", false),
        ] {
            assert_eq!(resolve(typed), (setting.to_owned(), negated));
        }
    }
}
