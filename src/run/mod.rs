//! The loop that carries out what the policy decides, the worker that measures on one server, and where jobs run.

mod cluster;
mod coordinator;
mod earlier;
mod executor;
mod fitting;
pub mod kubernetes;
mod local;
mod prepare;
mod replicas;
mod setups;
pub mod simulated;
mod slurm;
mod worker;
mod workspace;

pub use coordinator::coordinate;
pub use earlier::{Earlier, Relation};
pub use executor::Executor;
pub use local::{LiveFleet, Local};
pub use prepare::{Prepared, fit_dataset, prepare, restore};
pub use setups::prepare_to_predict;
pub use slurm::{Slurm, run_submitted_job};
pub use workspace::{Update, Workspace};
