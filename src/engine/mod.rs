//! All that is particular to an inference engine, behind `Engine`, and the knobs that servetune turns on any engine.

mod arguments;
mod candidate;
mod changes;
mod flag_list;
mod gauges;
mod interface;
mod knob;
mod layout;
mod limits;
pub mod log;
mod samples;
pub mod scrape;
pub mod sglang;
pub mod variables;
pub mod vllm;

pub use arguments::{Group, split};
pub use candidate::{DEFAULT, is_named_in, started_by};
pub use gauges::Gauges;
pub use interface::{
    Contract, Drafter, Engine, Exposure, Features, Image, Plugin, Pooling, Role, Takes,
};
pub use knob::{Knob, head};
pub use layout::Layout;
pub use log::ParserAnswer;
