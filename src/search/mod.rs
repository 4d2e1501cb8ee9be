//! Which load next, which candidate next, and the ranking. Pure.

mod alone;
mod bracket;
mod calibration;
mod candidate;
mod confirm;
mod context;
mod gauges;
mod hindsight;
mod listed;
mod neighbours;
mod planner;
mod rank;
mod saturation;
mod stopper;
mod users;
mod with_twin;

pub use candidate::{CandidateSearch, Step};
pub use confirm::CONFIRM_REQUESTS;
pub use context::{Context, Demand, Settings, Strategy};
pub use hindsight::reconsider;
pub use neighbours::{Edge, edges};
pub use planner::{Hint, Planner};
pub use rank::{best_trial, ranking, tied, wrongly_pruned};
pub use stopper::Stopper;
