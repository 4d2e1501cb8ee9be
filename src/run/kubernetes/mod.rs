//! Runs each job as a Kubernetes Job. The pod gets this same binary, and its journals come back through `kubectl exec`.

mod attempt;
mod checks;
mod inputs;
mod jobs;
mod kubectl;
mod link;
mod manifest;
mod mirror;
mod namespace;
mod phase;
mod pod;
mod protocol;

pub use checks::Finding;
pub use jobs::Jobs;
pub use namespace::Namespace;
pub use pod::{relay, run_pod};
