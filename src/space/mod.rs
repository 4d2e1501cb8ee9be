//! The candidates of a sweep: which are neighbours, which are ruled out, and what `auto` may change. Pure.

mod auto;
mod background;
pub mod neighbours;
mod quality;
pub mod stated_limits;

pub use auto::{Allowance, Auto};
pub use background::background;
pub use quality::Quality;
pub use stated_limits::StatedLimits;
