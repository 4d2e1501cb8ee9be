//! Finds the cause of a failure in the log of an engine that is written in Python.

use std::sync::LazyLock;

use regex::Regex;

use crate::domain::{Cause, Fault, FaultKind, text};

// These are the words of PyTorch, argparse and the hub's library.
pub const GATED: [&str; 2] = ["gated repo", "GatedRepoError"];
pub const NO_MODEL: [&str; 2] = [
    "Invalid repository ID or local directory",
    "is not a local folder",
];
pub const UNKNOWN_FLAG: &str = "unrecognized arguments";
pub const BAD_VALUE: &str = "error: argument";
pub const OUT_OF_MEMORY: [&str; 7] = [
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "HIP out of memory",
    "HIP error: out of memory",
    "not enough GPU memory",
    "RESOURCE_EXHAUSTED",
];

static EXCEPTION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^\s*(Value error, |[\w.]*(Error|Exception|error): )")
        .expect("the pattern is valid")
});

/// What one engine writes. Letter case does not count.
pub struct Phrases {
    /// Words, what they mean, and what to try. The first that occurs wins.
    pub causes: &'static [(&'static [&'static str], FaultKind, &'static str)],
    /// Signs that the weights are being loaded, in a message or a traceback, and signs of what follows that.
    pub loading: &'static [&'static str],
    pub loaded: &'static [&'static str],
    /// Errors that only pass on another process's.
    pub wrappers: &'static [&'static str],
    pub past_parser: &'static [&'static str],
    pub context_too_long: &'static str,
    /// What stands before a line's own words, and the part of it that names a worker.
    pub decoration: &'static LazyLock<Regex>,
    pub worker: &'static LazyLock<Regex>,
    pub setting_name: fn(&str) -> String,
    /// A limit that a line of the log or a refusal of a request states.
    pub stated_limit: fn(&str) -> Option<Cause>,
}

fn mentions(line: &str, signs: &[&str]) -> bool {
    let line = line.to_lowercase();
    signs.iter().any(|sign| line.contains(&sign.to_lowercase()))
}

fn excerpt(lines: &[String], end: usize) -> Option<String> {
    let end = end.min(lines.len());
    let shown: Vec<String> = lines[end.saturating_sub(14)..end]
        .iter()
        .map(|line| text::excerpt(line, 300))
        .collect();
    (!shown.is_empty()).then(|| shown.join("\n"))
}

impl Phrases {
    /// So that they can be checked against the engine's source.
    pub fn all(&self) -> Vec<&'static str> {
        let causes = self.causes.iter().flat_map(|(signs, ..)| *signs);
        let others = [self.loading, self.loaded, self.wrappers, self.past_parser];
        causes
            .chain(others.into_iter().flatten())
            .copied()
            .collect()
    }

    /// The last exception of the first worker that had one, since the processes above it only pass that on. Or the last.
    fn deepest_exception(&self, raw: &[&str], lines: &[String]) -> Option<usize> {
        let exceptions = || {
            (0..lines.len()).filter(|&place| {
                EXCEPTION.is_match(&lines[place]) && !mentions(&lines[place], self.wrappers)
            })
        };
        let worker = |place: usize| self.worker.find(raw[place]).map(|tag| tag.as_str());
        let first_to_fail = exceptions().find_map(worker);
        exceptions().rfind(|&place| worker(place) == first_to_fail)
    }

    /// The cause and the cure of a failed start or a crash. `what` says what was observed, and `otherwise` is the kind if
    /// the log names no known cause.
    pub fn explain(&self, log: &str, what: &str, otherwise: FaultKind) -> Fault {
        // Healthy logs have warnings that quote exceptions.
        let is_harmless =
            |line: &&str| line.contains("WARNING") || line.contains("Ignore import error");
        let raw: Vec<&str> = log.lines().filter(|line| !is_harmless(line)).collect();
        let lines: Vec<String> = raw
            .iter()
            .map(|line| self.decoration.replace_all(line, "").into_owned())
            .collect();
        let last = |signs: &[&str]| lines.iter().rposition(|line| mentions(line, signs));
        let at = |place: usize, kind, cure: &str| Fault {
            kind,
            cause: self.cause(&lines[place]),
            message: format!(
                "{what}: {}{cure}",
                text::excerpt(&lines[place], 300).trim_end_matches('.')
            ),
            log_excerpt: excerpt(&lines, place + 3),
        };
        let mut causes = self.causes.iter();
        let known = causes.find_map(|(signs, kind, cure)| Some((last(signs)?, *kind, cure)));
        let last_words = lines.iter().rposition(|line| !line.trim().is_empty());
        // The weights are loaded before the utilisation counts, so lowering that cannot help.
        if let Some(place) = last(&OUT_OF_MEMORY)
            && last(self.loading).is_some()
            && last(self.loaded).is_none()
        {
            let cure = "; the model needs more GPUs or quantisation: raise tensor-parallel-size, or use a quantised checkpoint";
            at(place, FaultKind::Refused, cure).because(Cause::Weights)
        } else if let Some((place, kind, cure)) = known {
            at(place, kind, &format!("; {cure}"))
        } else if let Some(place) = self.deepest_exception(&raw, &lines) {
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

    fn named_flags(&self, line: &str) -> Vec<String> {
        let words = line.split([' ', ':', '/', '=', ';', ',']);
        let flags = words.filter(|word| word.starts_with("--"));
        flags.map(self.setting_name).collect()
    }

    fn cause(&self, line: &str) -> Cause {
        let named = self.named_flags(line);
        let mut about_model = GATED
            .into_iter()
            .chain(NO_MODEL)
            .chain([self.context_too_long]);
        if let Some(limit) = (self.stated_limit)(line) {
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

    pub fn parser_answer(&self, log: &str) -> Option<ParserAnswer> {
        if let Some(line) = log.lines().rfind(|line| line.contains(UNKNOWN_FLAG)) {
            return Some(ParserAnswer::UnknownFlags(self.named_flags(line)));
        } else if mentions(log, self.past_parser) {
            return Some(ParserAnswer::Passed);
        }
        let (flag, complaint) = log.rsplit_once(BAD_VALUE)?.1.split_once(": ")?;
        let flag = self.named_flags(flag).into_iter().next()?;
        Some(ParserAnswer::BadValue(flag, complaint.to_owned()))
    }
}

/// How a command ended that was run only to have its flags judged.
pub enum ParserAnswer {
    Passed,
    UnknownFlags(Vec<String>),
    /// The flag, and what the parser said.
    BadValue(String, String),
}
