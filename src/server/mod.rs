//! Real servers: processes, GPUs, ports, and calls to vLLM's control routes.

mod command;
mod control;
mod download;
mod flag_check;
mod gpus;
mod inputs;
mod links;
mod live;
mod pool;
mod ports;
mod probe;
mod process;
mod session;
pub mod supervisor;
mod survey;
mod tokenizer;
mod tree;

pub use command::{check_program, display_command};
pub use control::Control;
pub use download::Download;
pub use flag_check::{
    Objection, Objections, check_flags, refuse_unknown_flags, strange_flags, version,
};
pub use inputs::inputs;
pub use live::{LiveServer, Site};
pub use pool::{Claim, Lease, Pool};
pub use session::Session;
pub use survey::Survey;
pub use tokenizer::{ModelTokenizer, ModelTokenizers, model_files};

pub use control::Listed;
