//! Which trial next for one candidate, and its confirmation. Pure.

mod alone;
mod candidate;
mod confirm;
mod context;
mod gauges;
mod hindsight;
mod listed;
mod open_loop;
mod saturation;
mod step;
mod stopper;
mod users;

pub use candidate::CandidateSearch;
pub use confirm::CONFIRM_REQUESTS;
pub use context::{Context, Demand, Settings, Strategy, TIE};
pub use hindsight::{calibrated, reconsider};
pub use step::Step;
pub use stopper::Stopper;
