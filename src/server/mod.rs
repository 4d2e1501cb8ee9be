//! Real servers: processes, GPUs, ports, and calls to vLLM's control routes.

mod command;
mod control;

mod gpus;
pub mod guardian;
mod lexicon;
mod live;

mod pool;
mod ports;
mod probe;
mod process;
mod session;
mod tree;

pub use command::{check_program, display_command};
pub use control::Control;
pub use lexicon::{Lexicon, Lexicons, model_files};
pub use live::{LiveServer, Site};
pub use pool::{Claim, Lease, Pool};
pub use session::Session;
