//! What is sent: lengths, arrival times, datasets and prompts.

mod bodies;
mod budget;
mod bursts;
mod caller;
pub mod dataset;
mod draws;
mod fitted;
mod images;
mod length;
pub mod model_files;
mod schedule;
mod spec;
mod tokens;
mod vocabulary;

pub use bodies::{Bodies, Keys, PromptStyle};
pub use budget::TokenBudget;
pub use caller::{Caller, Drawn};
pub use fitted::Workload;
pub use length::Length;
pub use schedule::Schedule;
pub use spec::{
    Api, Arrivals, ClassSpec, Columns, Conversations, Images, Prefix, Prompts, WorkloadSpec,
};
pub use vocabulary::Vocabulary;

pub use bursts::horizon_s;
