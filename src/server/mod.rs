//! Real servers: processes, GPUs, ports, and calls to vLLM's control routes.

mod command;
mod control;
mod download;
mod flag_check;
mod gpus;
pub mod guardian;
mod inputs;
mod lexicon;
mod links;
mod live;
mod pool;
mod ports;
mod probe;
mod process;
mod session;
mod survey;
mod tree;

pub use command::{check_program, display_command};
pub use control::Control;
pub use download::Download;
pub use flag_check::{
    Objection, Objections, check_flags, refuse_unknown_flags, strange_flags, version,
};
pub use inputs::inputs;
pub use lexicon::{Lexicon, Lexicons, model_files};
pub use live::{LiveServer, Site};
pub use pool::{Claim, Lease, Pool};
pub use session::Session;
pub use survey::Survey;
