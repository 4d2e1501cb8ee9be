//! What a deployment file says of the server that runs today.

use crate::domain::{EngineName, Flags};
use indexmap::IndexMap;

#[derive(Default)]
pub struct Today {
    pub engine: EngineName,
    pub model: Option<String>,
    /// With references in place of its keys.
    pub flags: Flags,
    /// The variables that the engine reads.
    pub env: IndexMap<String, String>,
    pub image: Option<String>,
    pub replicas: Option<u32>,
    /// The GPU's name as a scheduler knows it, and how many a replica has.
    pub gpu: Option<String>,
    pub gpus: Option<u32>,
    /// As it was typed, if it is one that could be patched.
    pub file: Option<String>,
    /// The arguments of the servers of other models in the same files.
    pub others: Vec<Vec<String>>,
    /// The variables that are not in `env`.
    pub other_variables: Vec<String>,
    /// What was assumed or left out.
    pub remarks: Vec<String>,
}
