//! Results go to stdout, and everything else to stderr. A reader that has gone away is no reason to fail.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use super::exit::{Exit, Failure, Outcome};
use crate::domain::mask;

/// Without the control characters by which someone else's text could command a terminal.
pub fn harmless(text: impl Display) -> String {
    text.to_string()
        .replace(|c: char| c.is_control() && !"\n\t".contains(c), "\u{fffd}")
}

pub fn result(text: impl Display) -> Outcome {
    match writeln!(std::io::stdout(), "{}", harmless(text).trim_end()) {
        Err(error) if error.kind() == ErrorKind::StorageFull => Err(Failure::unable(
            anyhow::Error::from(error).context("cannot write the result"),
        )),
        _ => Ok(Exit::SUCCESS),
    }
}

pub fn note(text: impl Display) {
    let _ = writeln!(
        std::io::stderr(),
        "{}",
        harmless(mask::masked(&text.to_string()))
    );
}

pub fn warn(text: impl Display) {
    note(format!("warning: {text}"));
}

impl Failure {
    pub fn show(self) -> Exit {
        note(format!("error: {:#}", self.1));
        self.0
    }
}
