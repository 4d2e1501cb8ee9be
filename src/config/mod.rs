//! The sweep file and other tools' inputs, turned into a validated `Sweep`.

pub mod auto_tune;
mod candidates;
mod cautions;
pub mod container;
mod flag_values;
mod folded;
mod hardware;
pub mod import;
mod keys;
mod node;
mod read_auto;
mod read_command;
mod read_flags;
mod read_search;
mod read_server;
mod read_sweep;
mod read_workload;
mod references;
pub mod secret_signs;
pub mod secrets;
mod shell_variables;
pub mod starter;
mod sweep;
mod today;
pub mod units;
mod yaml_text;

pub use candidates::slug;
pub use cautions::check_against_models;
pub use hardware::Hardware;
pub use keys::json_schema;
pub use node::read_text;
pub use read_sweep::{load, parse};
pub use read_workload::override_slo;
pub use sweep::{Capacity, DERIVED, Endpoint, NamedWorkload, Slurm, Sweep, Target};
pub use today::Today;
