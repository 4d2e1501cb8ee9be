//! The one reader of shell text. It follows a script as far as that is possible without running anything.

mod commands;
mod conditions;
mod expand;
mod flow;
mod state;
mod syntax;

pub use state::{Call, Doubt, Place, Shell, Surroundings};
pub use syntax::{assignments_as_script, without_comments, words};
