//! The servers that have been found so far in a deployment file.

use super::server::Server;
use crate::shell::Shell;

/// Gathers the servers that a file may start.
pub struct Search {
    pub shell: Shell,
    pub servers: Vec<Server>,
    /// Why something that may be a server could not be read.
    pub obstacles: Vec<String>,
}
