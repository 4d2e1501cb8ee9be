//! The names of vLLM's flags, what each takes, and the other ways to spell them.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::LazyLock;

use crate::domain::text;
use crate::engine::{Takes, head};

/// The flags of vLLM 0.35 by what they take, and as `None` some that only other releases have.
static KNOWN: LazyLock<BTreeMap<&str, Option<Takes>>> = LazyLock::new(|| {
    let (mut known, mut takes) = (BTreeMap::new(), None);
    for word in include_str!("flags.txt").split_whitespace() {
        match word {
            "value:" => takes = Some(Takes::Value),
            "switch:" => takes = Some(Takes::Switch),
            "bare:" => takes = Some(Takes::Bare),
            "list:" => takes = Some(Takes::List),
            "repeated:" => takes = Some(Takes::Repeated),
            "json:" => takes = Some(Takes::Json),
            "older:" => takes = None,
            name => drop(known.insert(name, takes)),
        }
    }
    known
});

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
    *KNOWN.get(name)?
}

/// Whether any release that we know has the flag.
pub fn is_known(name: &str) -> bool {
    KNOWN.contains_key(head(name))
}

pub fn nearest(name: &str) -> Option<&'static str> {
    let current = KNOWN.keys().filter(|name| takes(name).is_some());
    text::nearest(head(name), current.copied())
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
        .find_map(|(own, other)| complete(&format!("{other}{}", flag.strip_prefix(own)?)))
        .filter(|name| takes(name) == Some(Takes::Switch));
    match (complete(flag), opposite) {
        (Some(name), _) => (format!("{name}{field}"), negated),
        (None, Some(name)) => (format!("{name}{field}"), !negated),
        (None, None) => (format!("{flag}{field}"), negated),
    }
}

/// The flag of this name, or else the only one that begins with it.
fn complete(start: &str) -> Option<&'static str> {
    let mut longer = KNOWN
        .range::<str, _>((Bound::Included(start), Bound::Unbounded))
        .map(|(name, _)| *name)
        .take_while(|name| name.starts_with(start));
    let first = longer.next()?;
    (first == start || longer.next().is_none()).then_some(first)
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
