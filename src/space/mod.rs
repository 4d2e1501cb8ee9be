//! Which candidate next, and the ranking. Pure.

pub mod auto;
mod neighbours;
mod planner;
mod quality;
mod rank;
mod stated_limits;

pub use neighbours::{Edge, edges};
pub use planner::{Hint, Planner, background};
pub use quality::Quality;
pub use rank::{best_lossless, ranking, tie_rule, tied, unproven_leaders, wrongly_pruned};
pub use stated_limits::StatedLimits;
