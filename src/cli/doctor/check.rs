//! One line of the report, and what all checks share.

use crate::config::Sweep;
use crate::domain::{Candidate, mask};
use serde::Serialize;
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// Leaves time to end whatever has not answered.
pub const PATIENCE: Duration = Duration::from_secs(28);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// It may not matter, or could not be checked.
    Warning,
    Problem,
}

#[derive(Serialize)]
pub struct Check {
    pub check: &'static str,
    pub status: Status,
    /// What was found, and unless that is fine, the cure.
    pub message: String,
}

impl Check {
    pub fn new(check: &'static str, status: Status, message: impl std::fmt::Display) -> Check {
        Check {
            check,
            status,
            message: mask::masked(&format!("{message:#}")),
        }
    }

    pub fn of(check: &'static str, outcome: anyhow::Result<String>) -> Check {
        match outcome {
            Ok(found) => Check::new(check, Status::Ok, found),
            Err(error) => Check::new(check, Status::Problem, error),
        }
    }
}

pub fn valid(sweep: &Sweep) -> impl Iterator<Item = &Candidate> {
    sweep
        .candidates
        .iter()
        .filter(|candidate| candidate.invalid.is_none())
}

pub async fn within(
    deadline: Instant,
    name: &'static str,
    checks: impl Future<Output = Vec<Check>>,
) -> Vec<Check> {
    let late = |_| {
        vec![Check::new(
            name,
            Status::Warning,
            "no answer came in time; try again",
        )]
    };
    timeout_at(deadline, checks).await.unwrap_or_else(late)
}
