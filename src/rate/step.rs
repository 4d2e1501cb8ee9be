//! What a search asks for next.

use crate::domain::{Finding, TrialPlan};

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "only one exists at a time")]
pub enum Step {
    /// Run this, and `record` it.
    Trial(TrialPlan),
    Found(Finding),
    Confirmed(f64),
    Done,
}
