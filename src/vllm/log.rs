//! Finds the cause of a failure in vLLM's log.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use crate::domain::{Cause, Fault, FaultKind, text};

/// How much of the log's end is searched.
const TAIL_BYTES: u64 = 2 << 20;

const GATED: [&str; 2] = ["gated repo", "GatedRepoError"];
const NO_MODEL: [&str; 2] = [
    "Invalid repository ID or local directory",
    "is not a local folder",
];
const CONTEXT_TOO_LONG: &str = "is greater than the derived max_model_len";
const UNKNOWN_FLAG: &str = "unrecognized arguments";

/// Words in the log, what they mean, and what to try. The first that occurs wins.
const CAUSES: [(&[&str], FaultKind, &str); 14] = [
    // The weights are loaded before the utilisation counts, so lowering that cannot help.
    (
        &["Failed to load model - not enough GPU memory"],
        FaultKind::Refused,
        "raise tensor-parallel-size, or quantise the model",
    ),
    (
        &[
            "CUDA out of memory",
            "CUDA error: out of memory",
            "CUBLAS_STATUS_ALLOC_FAILED",
            "HIP out of memory",
            "HIP error: out of memory",
            "not enough GPU memory",
            "RESOURCE_EXHAUSTED",
        ],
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
    (
        &["exceeds available Mamba cache"],
        FaultKind::Refused,
        "lower max-num-seqs",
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
        &[UNKNOWN_FLAG, "error: argument"],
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
        &["Address already in use"],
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
        r"\x1b\[[0-9;]*m|\(\w+ pid=\d+\) ?|(ERROR|CRITICAL) (\d\d-\d\d [\d:.]+ \[[^\]]*\] ?)?",
    )
    .expect("the pattern is valid")
});
static EXCEPTION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^\s*(Value error, |[\w.]*(Error|Exception|error): )")
        .expect("the pattern is valid")
});

/// The log from `start`, which is where this server's part of it begins.
pub fn read_from(path: &Path, start: u64) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|mut file| {
        file.seek(SeekFrom::Start(
            start.max(file.metadata()?.len().saturating_sub(TAIL_BYTES)),
        ))?;
        file.take(TAIL_BYTES).read_to_end(&mut bytes)
    });
    String::from_utf8_lossy(&bytes).into_owned()
}

/// `what` says what was observed, and `otherwise` is the kind if the log names no known cause.
pub fn explain(log: &str, what: &str, otherwise: FaultKind) -> Fault {
    // Healthy logs have warnings that quote exceptions.
    let lines: Vec<String> = log
        .lines()
        .filter(|line| !line.contains("WARNING"))
        .map(|line| DECORATION.replace_all(line, "").into_owned())
        .collect();
    let known = CAUSES.iter().find_map(|(signs, kind, cure)| {
        Some((
            lines
                .iter()
                .rposition(|line| signs.iter().any(|sign| line.contains(sign)))?,
            *kind,
            format!("; {cure}"),
        ))
    });
    let is_wrapper = |line: &str| {
        [
            "Engine core initialization failed",
            "EngineDeadError",
            "validation error",
        ]
        .iter()
        .any(|sign| line.contains(sign))
    };
    let exception = || {
        lines
            .iter()
            .rposition(|line| EXCEPTION.is_match(line) && !is_wrapper(line))
    };
    let last_words = || {
        if otherwise != FaultKind::SetUp {
            return None;
        }
        lines.iter().rposition(|line| !line.trim().is_empty())
    };
    let Some((place, kind, cure)) = known.or_else(|| {
        exception()
            .or_else(last_words)
            .map(|place| (place, otherwise, String::new()))
    }) else {
        return Fault {
            log_excerpt: excerpt(&lines, lines.len()),
            ..Fault::new(otherwise, what)
        };
    };
    Fault {
        kind,
        cause: cause(&lines[place]),
        message: format!(
            "{what}: {}{cure}",
            text::excerpt(&lines[place], 300).trim_end_matches('.')
        ),
        log_excerpt: excerpt(&lines, place + 3),
    }
}

fn cause(line: &str) -> Cause {
    let words = line.split([' ', ':', '/', '=', ';', ',']);
    let named: Vec<String> = words
        .filter(|word| word.starts_with("--"))
        .map(super::flags::setting_name)
        .collect();
    let mut about_model = GATED.iter().chain(&NO_MODEL).chain(&[CONTEXT_TOO_LONG]);
    if line.contains(UNKNOWN_FLAG) {
        Cause::UnknownFlags(named)
    } else if about_model.any(|sign| line.contains(sign)) {
        Cause::Model
    } else if named.is_empty() {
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

/// The size of the KV cache, which older releases give only here.
pub fn kv_tokens(log: &str) -> Option<u64> {
    log.rsplit_once("KV cache size: ")?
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
