//! The sweep file and other tools' inputs, turned into a validated `Sweep`.

mod candidates;
mod capacity;
mod cautions;
pub mod comparable;
pub mod container;
mod deserializer;
mod file;
mod flag_values;
mod folded;
mod hardware;
pub mod import;
mod inputs;
mod kubernetes;
mod narrowed;
mod node;
mod pod_template;
mod read_auto;
mod read_capacity;
mod read_command;
mod read_flags;
mod read_lengths;
mod read_requests;
mod read_search;
mod read_server;
mod read_servers;
mod read_slo;
mod read_sweep;
mod read_workload;
pub mod references;
mod schema;
pub mod secret_signs;
pub mod secrets;
mod sweep;
pub mod units;
mod values;
pub mod yaml_text;

pub use candidates::slug;
pub use cautions::check_against_models;
pub use hardware::Hardware;
pub use import::today::{Today, container_image};
pub use inputs::{Inputs, value_digest};
pub use node::{locate, read_text};
pub use pod_template::PodTemplate;
pub use read_capacity::resize;
pub use read_slo::override_slo;
pub use read_sweep::{load, parse};
pub use schema::json_schema;
pub use sweep::{
    Access, DERIVED, Endpoint, Kubernetes, NamedServer, NamedWorkload, Slurm, Sweep, Target,
};

pub use capacity::{Capacity, Logged};
pub use narrowed::narrowed;
