//! The loop that carries out what the policy decides, the worker that measures on one server, and where jobs run.

mod coordinator;
mod executor;
mod extension;
mod fitting;
mod local;
mod prepare;
mod replicas;
pub mod simulated;
mod slurm;
mod warm_start;
mod worker;
mod workspace;

pub use coordinator::coordinate;
pub use executor::Executor;
pub use extension::extend;
pub use local::{LiveFleet, Local};
pub use prepare::{Prepared, fit_dataset, prepare, restore};
pub use slurm::{Cluster, run_submitted_job};
pub use warm_start::{add_unlisted_winners, hints, inherit_winners};
pub use workspace::{Update, Workspace};
