//! What SGLang writes when it fails.

use std::sync::LazyLock;

use regex::Regex;

use crate::domain::FaultKind;
use crate::engine::log::{BAD_VALUE, GATED, NO_MODEL, OUT_OF_MEMORY, Phrases, UNKNOWN_FLAG};

const CONTEXT_TOO_LONG: &str = "is greater than the derived context_length";
const LESS_MEMORY: &str = "lower mem-fraction-static or chunked-prefill-size";

/// Colour codes, and the time and rank before a line.
static DECORATION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\x1b\[[0-9;]*m|^\[\d{4}-\d\d-\d\d [^\]]*\] ?").expect("the pattern is valid")
});
static WORKER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r" (TP|PID)\d+\]").expect("the pattern is valid"));

/// After any of these it kills itself, so its exit status says nothing.
pub static PHRASES: Phrases = Phrases {
    causes: &[
        (
            &["leave no GPU memory", "Not enough memory"],
            FaultKind::Refused,
            "raise mem-fraction-static, or use more GPUs",
        ),
        (&OUT_OF_MEMORY, FaultKind::OutOfMemory, LESS_MEMORY),
        (
            &["Prefill out of memory", "Decode out of memory"],
            FaultKind::OutOfMemory,
            "raise schedule-conservativeness",
        ),
        (
            &["Capture cuda graph failed"],
            FaultKind::Refused,
            "lower mem-fraction-static or cuda-graph-max-bs-decode",
        ),
        (
            &["memory capacity is unbalanced"],
            FaultKind::Crash,
            "another process holds memory on one of its GPUs",
        ),
        (&[CONTEXT_TOO_LONG], FaultKind::SetUp, "lower max-model-len"),
        (
            &[UNKNOWN_FLAG, BAD_VALUE],
            FaultKind::SetUp,
            "check the flag against `sglang serve --help`",
        ),
        (
            &GATED,
            FaultKind::SetUp,
            "the model is gated: accept its licence and set HF_TOKEN",
        ),
        (&NO_MODEL, FaultKind::SetUp, "check the model's name"),
        (
            &["Address already in use", "is used by a process"],
            FaultKind::PortTaken,
            "another port will be tried",
        ),
    ],
    loading: &["Load weight begin"],
    loaded: &["Load weight end"],
    wrappers: &["scheduler died during initialization"],
    past_parser: &["server_args="],
    context_too_long: CONTEXT_TOO_LONG,
    decoration: &DECORATION,
    worker: &WORKER,
    setting_name: super::names::setting_name,
    stated_limit: |_| None,
};
