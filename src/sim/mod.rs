//! The model of vLLM's scheduler as a server: behind vLLM's HTTP interface, or on a virtual clock.

mod derived;
mod engine;
mod lengths;
mod metrics;
mod options;
mod plugin;
mod pooling;
mod profiles;
mod refusal;
mod request;
mod routes;
mod streaming;
mod virtual_server;

pub use options::HELP;
pub use profiles::Profile;
pub use routes::serve;
pub use virtual_server::{Hardware, VirtualEngine, VirtualServer};
