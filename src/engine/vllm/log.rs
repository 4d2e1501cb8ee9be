//! Finds the cause of a failure in vLLM's log.

use std::sync::LazyLock;

use regex::Regex;

use crate::domain::{Cause, Fault, FaultKind, text};
use crate::engine::ParserAnswer;

const GATED: [&str; 2] = ["gated repo", "GatedRepoError"];
const NO_MODEL: [&str; 2] = [
    "Invalid repository ID or local directory",
    "is not a local folder",
];
const CONTEXT_TOO_LONG: &str = "is greater than the derived max_model_len";
/// The first number in brackets after each of these is a limit.
const STATE_SLOTS: &str = "exceeds available Mamba cache";
const UNSPLIT_ITEM: &str = "Chunked MM input disabled";
const UNKNOWN_FLAG: &str = "unrecognized arguments";
const PAST_PARSER: [&str; 2] = ["non-default args", "Starting vLLM server"];
const KV_SIZE: &str = "KV cache size: ";
const BAD_VALUE: &str = "error: argument";

const OUT_OF_MEMORY: [&str; 7] = [
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "HIP out of memory",
    "HIP error: out of memory",
    "not enough GPU memory",
    "RESOURCE_EXHAUSTED",
];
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
static EXCEPTION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^\s*(Value error, |[\w.]*(Error|Exception|error): )")
        .expect("the pattern is valid")
});

/// Every phrase that we look for, so that it can be checked against vLLM's source.
pub fn phrases() -> Vec<&'static str> {
    let causes = CAUSES.iter().flat_map(|(signs, ..)| *signs);
    causes
        .chain(&LOADING)
        .chain(&LOADED)
        .chain(&WRAPPERS)
        .chain(&PAST_PARSER)
        .chain(&[KV_SIZE])
        .copied()
        .collect()
}

fn mentions(line: &str, signs: &[&str]) -> bool {
    let line = line.to_lowercase();
    signs.iter().any(|sign| line.contains(&sign.to_lowercase()))
}

/// The last exception of the first worker that had one, since the processes above it only pass that on. Or the last.
fn deepest_exception(raw: &[&str], lines: &[String]) -> Option<usize> {
    let exceptions = || {
        (0..lines.len()).filter(|&place| {
            EXCEPTION.is_match(&lines[place]) && !mentions(&lines[place], &WRAPPERS)
        })
    };
    let worker = |place: usize| WORKER.find(raw[place]).map(|tag| tag.as_str());
    let first_to_fail = exceptions().find_map(worker);
    exceptions().rfind(|&place| worker(place) == first_to_fail)
}

pub fn explain(log: &str, what: &str, otherwise: FaultKind) -> Fault {
    // Healthy logs have warnings that quote exceptions.
    let raw: Vec<&str> = log
        .lines()
        .filter(|line| !line.contains("WARNING"))
        .collect();
    let lines: Vec<String> = raw
        .iter()
        .map(|line| DECORATION.replace_all(line, "").into_owned())
        .collect();
    let last = |signs: &[&str]| lines.iter().rposition(|line| mentions(line, signs));
    let at = |place: usize, kind, cure: &str| Fault {
        kind,
        cause: cause(&lines[place]),
        message: format!(
            "{what}: {}{cure}",
            text::excerpt(&lines[place], 300).trim_end_matches('.')
        ),
        log_excerpt: excerpt(&lines, place + 3),
    };
    let known = CAUSES
        .iter()
        .find_map(|(signs, kind, cure)| Some((last(signs)?, *kind, cure)));
    let last_words = lines.iter().rposition(|line| !line.trim().is_empty());
    // The weights are loaded before the utilisation counts, so lowering that cannot help.
    if let Some(place) = last(&OUT_OF_MEMORY)
        && last(&LOADING).is_some()
        && last(&LOADED).is_none()
    {
        let cure = "; the model needs more GPUs or quantisation: raise tensor-parallel-size, or use a quantised checkpoint";
        at(place, FaultKind::Refused, cure).because(Cause::Weights)
    } else if let Some((place, kind, cure)) = known {
        at(place, kind, &format!("; {cure}"))
    } else if let Some(place) = deepest_exception(&raw, &lines) {
        at(place, otherwise, "")
    } else if let Some(place) = last_words
        && otherwise == FaultKind::SetUp
    {
        at(place, otherwise, "")
    } else {
        Fault {
            log_excerpt: excerpt(&lines, lines.len()),
            ..Fault::new(otherwise, what)
        }
    }
}

fn named_flags(line: &str) -> Vec<String> {
    let words = line.split([' ', ':', '/', '=', ';', ',']);
    words
        .filter(|word| word.starts_with("--"))
        .map(super::names::setting_name)
        .collect()
}

pub fn stated_limit(line: &str) -> Option<Cause> {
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

fn cause(line: &str) -> Cause {
    let named = named_flags(line);
    let mut about_model = GATED.iter().chain(&NO_MODEL).chain(&[CONTEXT_TOO_LONG]);
    if let Some(limit) = stated_limit(line) {
        limit
    } else if line.contains(UNKNOWN_FLAG) {
        Cause::UnknownFlags(named)
    } else if about_model.any(|sign| line.contains(sign)) {
        Cause::Model
    } else if named.is_empty() || !line.contains(BAD_VALUE) {
        Cause::Unknown
    } else {
        Cause::FlagValues(named)
    }
}

fn excerpt(lines: &[String], end: usize) -> Option<String> {
    let end = end.min(lines.len());
    let shown: Vec<String> = lines[end.saturating_sub(14)..end]
        .iter()
        .map(|line| text::excerpt(line, 300))
        .collect();
    (!shown.is_empty()).then(|| shown.join("\n"))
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

pub fn parser_answer(log: &str) -> Option<ParserAnswer> {
    if let Some(line) = log.lines().rfind(|line| line.contains(UNKNOWN_FLAG)) {
        return Some(ParserAnswer::UnknownFlags(named_flags(line)));
    } else if mentions(log, &PAST_PARSER) {
        return Some(ParserAnswer::Passed);
    }
    let (flag, complaint) = log.rsplit_once(BAD_VALUE)?.1.split_once(": ")?;
    let flag = named_flags(flag).into_iter().next()?;
    Some(ParserAnswer::BadValue(flag, complaint.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_found_above_the_wrapper_and_warnings_are_passed_over() {
        let log = "WARNING 12-25 ulimit OSError: x\n\
            (EngineCore pid=7) ERROR 12-25 19:16:47 [core.py:1] ValueError: To serve at least one request, more is needed\n\
            (APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.\n";
        let fault = explain(log, "it exited", FaultKind::SetUp);
        assert_eq!(fault.kind, FaultKind::Refused);
        assert!(
            fault
                .message
                .starts_with("it exited: ValueError: To serve at least"),
            "{}",
            fault.message
        );
        let unknown = explain(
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
