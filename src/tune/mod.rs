//! The coordinator, which decides what is measured next, and the worker, which measures on one server.

mod alike;
mod coordinator;
mod executor;
mod extension;
mod fitting;
mod local;
mod prepare;
pub mod rehearsal;
mod replicas;
mod sharing;
mod slurm;
mod timetable;
mod warm_start;
mod worker;
mod workspace;

pub use coordinator::coordinate;
pub use executor::Executor;
pub use extension::extend;
pub use local::{LiveFleet, Local};
pub use prepare::{Prepared, fit_dataset, prepare, restore};
pub use sharing::Outlook;
pub use slurm::{Cluster, run_submitted_job};
pub use timetable::expected_duration_s;
pub use warm_start::{add_unlisted_winners, hints, inherit_winners};
pub use workspace::{Update, Workspace};
