//! What is sent: lengths, arrival times, datasets and prompts.

mod bodies;
mod budget;
pub mod dataset;
mod draws;
pub mod model_files;
mod spec;
mod vocabulary;

pub use bodies::{Bodies, PromptStyle};
pub use budget::TokenBudget;
pub use draws::{Drawn, Workload};
pub use spec::{Api, Arrivals, Columns, Length, Prefix, WorkloadSpec};
pub use vocabulary::{COMMON_WORDS, OPENER, Vocabulary};
