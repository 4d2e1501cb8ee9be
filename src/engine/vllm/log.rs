//! What vLLM writes when it fails, and what it says of its KV cache.

use std::sync::LazyLock;

use regex::Regex;

use crate::domain::{Cause, FaultKind};
use crate::engine::log::{BAD_VALUE, GATED, NO_MODEL, OUT_OF_MEMORY, Phrases, UNKNOWN_FLAG};

const CONTEXT_TOO_LONG: &str = "is greater than the derived max_model_len";
/// The first number in brackets after each of these is a limit.
const STATE_SLOTS: &str = "exceeds available Mamba cache";
const UNSPLIT_ITEM: &str = "Chunked MM input disabled";
const PAST_PARSER: [&str; 2] = ["non-default args", "Starting vLLM server"];
const KV_SIZE: &str = "KV cache size: ";

/// Signs that the weights are being loaded, in a message or a traceback.
const LOADING: [&str; 5] = [
    "to load model",
    "load_model",
    "create_weights",
    "Loading weights",
    "checkpoint shards",
];
/// Signs of what follows the weights. The first is missing from a quiet log.
const LOADED: [&str; 4] = [
    "Model loading took",
    "determine_available_memory",
    "warm_up_model",
    "execute_model",
];
/// Errors that only pass on another process's.
const WRAPPERS: [&str; 6] = [
    "root cause",
    "initialization failed",
    "EngineDeadError",
    "WorkerProc failed",
    "died unexpectedly",
    "validation error",
];

/// Words in the log in any letter case, what they mean, and what to try. The first that occurs wins.
const CAUSES: [(&[&str], FaultKind, &str); 14] = [
    (
        &OUT_OF_MEMORY,
        FaultKind::OutOfMemory,
        "lower gpu-memory-utilization, or set it to `auto`",
    ),
    (
        &["is less than desired GPU memory utilization"],
        FaultKind::OutOfMemory,
        "free the GPU, or lower gpu-memory-utilization",
    ),
    (
        &[
            "No available memory for the cache blocks",
            "To serve at least one request",
        ],
        FaultKind::Refused,
        "give the KV cache more memory, or lower max-model-len",
    ),
    (
        &["Error in memory profiling"],
        FaultKind::Crash,
        "another process changed its GPU memory during the start",
    ),
    (&[STATE_SLOTS], FaultKind::Refused, "lower max-num-seqs"),
    (
        &[UNSPLIT_ITEM],
        FaultKind::Refused,
        "raise max-num-batched-tokens",
    ),
    (
        &[
            "must be greater than or equal to max_num_seqs",
            "is smaller than max_model_len",
        ],
        FaultKind::Refused,
        "raise max-num-batched-tokens",
    ),
    (&[CONTEXT_TOO_LONG], FaultKind::SetUp, "lower max-model-len"),
    (
        &[UNKNOWN_FLAG, BAD_VALUE],
        FaultKind::SetUp,
        "check the flag against `vllm serve --help=all`",
    ),
    (
        &GATED,
        FaultKind::SetUp,
        "the model is gated: accept its licence and set HF_TOKEN",
    ),
    (&NO_MODEL, FaultKind::SetUp, "check the model's name"),
    (
        &["Address already in use", "EADDRINUSE"],
        FaultKind::PortTaken,
        "another port will be tried",
    ),
    (
        &["must be divisible by tensor parallel size"],
        FaultKind::Refused,
        "choose another tensor-parallel-size",
    ),
    (
        &["is larger than the number of available GPUs"],
        FaultKind::Refused,
        "lower the parallel sizes, or list more GPUs",
    ),
];

/// Colour codes, and the process and time that vLLM puts before a line.
static DECORATION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"\x1b\[[0-9;]*m|\([\w =]+ pid=\d+\) ?|(ERROR|CRITICAL) (\d\d-\d\d [\d:.]+ \[[^\]]*\] ?)?",
    )
    .expect("the pattern is valid")
});
static WORKER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\(\w*Worker[\w =]* pid=\d+\)").expect("the pattern is valid"));

pub static PHRASES: Phrases = Phrases {
    causes: &CAUSES,
    loading: &LOADING,
    loaded: &LOADED,
    wrappers: &WRAPPERS,
    past_parser: &PAST_PARSER,
    context_too_long: CONTEXT_TOO_LONG,
    decoration: &DECORATION,
    worker: &WORKER,
    setting_name: super::names::setting_name,
    stated_limit,
};

/// Every phrase that we look for, so that it can be checked against vLLM's source.
pub fn phrases() -> Vec<&'static str> {
    [PHRASES.all(), vec![KV_SIZE]].concat()
}

fn stated_limit(line: &str) -> Option<Cause> {
    let number_after = |sign: &str| {
        line.split_once(sign)?
            .1
            .split(['(', ')'])
            .nth(1)?
            .parse()
            .ok()
    };
    number_after(STATE_SLOTS)
        .map(Cause::MostSequences)
        .or(number_after(UNSPLIT_ITEM).map(Cause::LeastTokens))
}

/// The size of one engine's KV cache. Blocks times their size is not that, with sliding windows or Mamba.
pub fn kv_tokens(log: &str) -> Option<u64> {
    log.rsplit_once(KV_SIZE)?
        .1
        .split(' ')
        .next()?
        .replace(',', "")
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_found_above_the_wrapper_and_warnings_are_passed_over() {
        let log = "WARNING 12-25 ulimit OSError: x\n\
            (EngineCore pid=7) ERROR 12-25 19:16:47 [core.py:1] ValueError: To serve at least one request, more is needed\n\
            (APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.\n";
        let fault = PHRASES.explain(log, "it exited", FaultKind::SetUp);
        assert_eq!(fault.kind, FaultKind::Refused);
        assert!(
            fault
                .message
                .starts_with("it exited: ValueError: To serve at least"),
            "{}",
            fault.message
        );
        let unknown = PHRASES.explain(
            &log.replace("To serve at least", "Odd"),
            "it exited",
            FaultKind::SetUp,
        );
        assert_eq!(
            unknown.message,
            "it exited: ValueError: Odd one request, more is needed"
        );
    }

    #[test]
    fn the_kv_size_has_commas() {
        assert_eq!(
            kv_tokens("INFO CPU KV cache size: 262,144 tokens, Maximum concurrency"),
            Some(262_144)
        );
    }
}
