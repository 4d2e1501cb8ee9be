//! Decides every next step of a run from its journals. Pure.

pub mod auto;
mod closing;
mod decision;
mod failures;
mod guided;
mod jobs;
mod next;
mod planner;
mod records;
mod resumption;
mod search;
mod servers;
mod sharing;
mod situation;
pub mod time_left;
mod timetable;
mod variants;

pub use decision::{Action, Assignment, Decision, Room};
pub use planner::Planner;
pub use resumption::resumption;
pub use servers::Policy;
pub use sharing::Outlook;
pub use timetable::{Timetable, expected_duration_s};
