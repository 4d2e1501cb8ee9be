//! A container, however it was described, and the servers that it starts.

use std::path::PathBuf;

use indexmap::IndexMap;

use super::files::Mounts;
use crate::shell::Place;

#[derive(Clone, Default)]
pub struct Container {
    pub place: Place,
    pub image: Option<String>,
    /// Whether that is only what it is built from.
    pub is_built: bool,
    /// Absent where the image's own is used.
    pub entrypoint: Option<Vec<String>>,
    pub args: Vec<String>,
    pub env: IndexMap<String, String>,
    pub mounts: Mounts,
    pub dir: Option<PathBuf>,
    pub deployment: Deployment,
}

/// What the file says of a server beside its command.
#[derive(Clone, Default)]
pub struct Deployment {
    pub image: Option<String>,
    /// In a Compose file.
    pub service: Option<String>,
    pub replicas: Option<u32>,
    pub gpu: Option<String>,
    pub gpus: Option<u32>,
    /// The address of the host on which its port is published, if that is not every one.
    pub published_on: Option<String>,
    /// A Secret of which every key becomes a variable.
    pub secret: Option<String>,
    /// The markers of anything else that may have set variables.
    pub unseen: String,
}

/// The host's address in `ADDRESS:PORT:PORT`.
pub fn published_address(mapping: &str) -> Option<String> {
    let address = mapping.rsplitn(3, ':').nth(2)?;
    Some(address.trim_matches(['[', ']']).to_owned()).filter(|address| !address.is_empty())
}
