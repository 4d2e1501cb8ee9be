//! Changes the user's own deployment file into the winner, and leaves all else in it as it is.
//!
//! No format is written here. Small edits of the text are proposed, and one is kept only if the reader of deployments then
//! finds that very setting changed and no other.

mod additions;
mod diff;
mod edit;
mod faults;
mod removals;
mod setting;
mod steps;

pub use faults::faults;
pub use steps::{Patch, Wanted, patch};
