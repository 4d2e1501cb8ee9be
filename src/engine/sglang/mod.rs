//! What we believe about SGLang. All else reaches it through `Engine`.

mod command_line;
mod engine;
mod features;
mod log;
mod metrics;
mod names;
mod server_info;

pub use engine::Sglang;
pub use metrics::{SERIES, in_vllms_words};
