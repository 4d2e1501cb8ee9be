//! What we believe about vLLM. The simulator and the readers of vLLM's own files use it directly, and all else through `Engine`.

pub mod command_line;
mod engine;
mod features;
pub mod image;
pub mod log;
mod metrics;
pub mod names;
pub mod plugin;
mod refusals;
mod server_info;
mod version;

pub use engine::Vllm;
pub use refusals::KV_CACHE_DTYPES;
