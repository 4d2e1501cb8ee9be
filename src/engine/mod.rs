//! All that is particular to an inference engine, behind `Engine`, and the knobs that servetune turns on any engine.

mod candidate;
mod changes;
mod gauges;
mod interface;
mod knob;
mod layout;
mod limits;
pub mod variables;
pub mod vllm;

pub use candidate::{DEFAULT, is_named_in};
pub use gauges::Gauges;
pub use interface::{
    Contract, Drafter, Engine, Exposure, Features, Group, Image, ParserAnswer, Plugin, Pooling,
    Role, Takes,
};
pub use knob::{Knob, head};
pub use layout::Layout;
