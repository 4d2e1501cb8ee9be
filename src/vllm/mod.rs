//! What we believe about vLLM: its flags, defaults, variables, routes, metric names and log phrases.

pub mod command_line;
mod departure;
pub mod flags;
pub mod image;
mod launch;
mod layout;
pub mod log;
mod metrics;
pub mod names;
pub mod plugin;
mod profiler;
mod refusals;
pub mod routes;
mod samples;
pub mod scrape;
mod settings;
pub mod variables;
mod version;

pub use layout::{Layout, default_limits};
pub use metrics::Gauges;
pub use profiler::enable_profiler;
pub use refusals::{KV_CACHE_DTYPES, late_refusal, refusal, refusal_for_model};
pub use settings::{GRAPH_BOUNDS, Pooling, largest_graph, memory_steps};
pub use version::{KNOWN_MINOR, Version};
