//! What a model needs of a GPU, by arithmetic on its config: memory, and the time of a step. Pure.

mod architecture;
mod config;
mod constants;
mod device;
mod displacement;
mod families;
mod memory;
mod part;
mod quantization;
mod read;
mod sheets;
mod speculation;
mod speed;
mod splitting;

pub use architecture::Architecture;
pub use config::ModelConfig;
pub use constants::{Constants, FITTED};
pub use device::{Device, GIB, nominal_memory};
pub use displacement::{Sizes, TYPICAL, displaced_kv_tokens};
pub use memory::{Memory, Room};
pub use sheets::{Rates, is_same_model, known_gpus, listed_name};
pub use speculation::{acceptance, acceptance_length};
pub use speed::Speed;
