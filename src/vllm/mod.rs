//! What we believe about vLLM: its flags, defaults, variables, routes, metric names and log phrases.

pub mod flags;
pub mod log;
mod metrics;
mod profiler;
mod refusals;
pub mod routes;
mod settings;
pub mod variables;

pub use metrics::Gauges;
pub use profiler::enable_profiler;
pub use refusals::{refusal, refusal_for_model};

pub use settings::largest_graph;
