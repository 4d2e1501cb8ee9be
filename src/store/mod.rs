//! The run folder: journals, per-request records, and the format's version.

mod damage;
mod folder;
mod journal;
mod records;
mod run;
mod traffic;

pub use folder::{Folder, write_atomically};
pub use journal::{CandidateJournal, Journal, Tail};
pub use run::{FORMAT_VERSION, Header, Run, RunEvent};
