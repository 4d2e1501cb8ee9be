//! Which candidate next, and the ranking. Pure.

mod neighbours;
mod planner;
mod rank;

pub use neighbours::{Edge, edges};
pub use planner::{Hint, Planner, background};
pub use rank::{ranking, tied, wrongly_pruned};
