//! What an earlier run hands on to a new one.

mod candidates;
mod evidence;
mod hints;
mod likeness;
mod relation;

pub use evidence::carry_over;
pub use relation::{Earlier, Relation};
