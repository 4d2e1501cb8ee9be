//! What a model needs of a GPU, by arithmetic on its config: memory, and the time of a step. Pure.

mod architecture;
mod config;
mod device;
mod displacement;
mod families;
mod memory;
mod part;
mod quantization;
mod read;
mod speed;
mod splitting;

pub use architecture::Architecture;
pub use config::ModelConfig;
pub use device::{Device, GIB, Rates, is_same_model, nominal_memory};
pub use displacement::{Sizes, TYPICAL, displaced_kv_tokens};
pub use memory::{Memory, Room};
pub use speed::Speed;
