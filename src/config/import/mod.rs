//! Readers of other tools' files. They know those tools' own spellings, vLLM's among them.

pub mod auto_tune;
mod convert;
mod footprint;
mod patch;
mod scrapes;
mod shell_variables;
pub(super) mod today;

pub use convert::import;

pub use patch::{Patch, Wanted, faults, patch};
