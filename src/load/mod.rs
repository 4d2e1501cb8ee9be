//! Sends one trial's requests, and yields one record for each.

mod cautions;
mod connection;
mod request;
mod runner;
mod stream;
mod tally;

pub use cautions::count_warnings;
pub use connection::{Connection, describe, hub_client, raise_file_limit};
pub use request::{Failure, send_once};
pub use runner::{Breakdown, LoadRun, Pace};
pub use tally::{Detail, Extras};
