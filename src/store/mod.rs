//! The run folder: journals, per-request records, and the format's version.

mod damage;
mod folder;
mod journal;
mod log;
mod migrate;
mod records;
mod run;
mod traffic;

pub use folder::{Folder, write_atomically};
pub use journal::{CandidateJournal, Journal, Tail};
pub use migrate::FORMAT_VERSION;
pub use run::{Header, Run, RunEvent};

pub use log::read_log;
