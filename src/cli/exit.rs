//! Exit codes, and errors that know theirs.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit(pub u8);

impl Exit {
    pub const SUCCESS: Exit = Exit(0);
    /// Nothing could be measured, or the run folder cannot be written.
    pub const UNABLE: Exit = Exit(1);
    pub const BAD_INPUT: Exit = Exit(2);
    pub const OVER_BUDGET: Exit = Exit(3);
    pub const REGRESSION: Exit = Exit(4);
    pub const TIME_LIMIT: Exit = Exit(5);

    pub fn signal(number: i32) -> Exit {
        Exit(128 + number as u8)
    }
}

pub struct Failure(pub Exit, pub anyhow::Error);

pub type Outcome = Result<Exit, Failure>;

impl Failure {
    pub fn unable(error: impl Into<anyhow::Error>) -> Failure {
        Failure(Exit::UNABLE, error.into())
    }
}

/// An error is the input's fault unless it is marked otherwise.
impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Failure {
        Failure(Exit::BAD_INPUT, error)
    }
}
