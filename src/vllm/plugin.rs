//! The scheduler plugin that changes a running vLLM's limits, and the files through which it is spoken to.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::flags;
use crate::domain::{Candidate, Variant};

pub const MODULE: &str = "servetune_limits";
pub const SOURCE: &str = include_str!("servetune_limits.py");
/// The value of `scheduler-cls`.
pub const SCHEDULER: &str = "servetune_limits.scheduler";
pub const IMPORT_PATH: &str = "PYTHONPATH";

/// Each engine reads the request at every reset of the prefix cache, and answers with what is then in force.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// Tells an answer from that to an earlier request.
    pub serial: u64,
    pub limits: Variant,
    pub error: Option<String>,
}

/// `dir` is the folder of the module.
pub fn module_file(dir: &Path) -> PathBuf {
    dir.join(format!("{MODULE}.py"))
}

pub fn request_file(dir: &Path) -> PathBuf {
    dir.join("request.json")
}

pub fn answer_file(dir: &Path, rank: u64) -> PathBuf {
    dir.join(format!("answer-{rank}.json"))
}

/// The launch with the flag and the variable that load the module from `dir`.
pub fn loading(launch: &Candidate, dir: &Path) -> Candidate {
    let mut loading = launch.clone();
    let is_swept_away = launch
        .swept
        .get(&format!("env.{IMPORT_PATH}"))
        .is_some_and(|value| value.is_null());
    let inherited = if is_swept_away {
        None
    } else {
        std::env::var(IMPORT_PATH).ok()
    };
    let others = launch.env.get(IMPORT_PATH).cloned().or(inherited);
    let folders: Vec<String> = [dir.display().to_string()]
        .into_iter()
        .chain(others.filter(|path| !path.is_empty()))
        .collect();
    loading
        .env
        .insert(IMPORT_PATH.to_owned(), folders.join(":"));
    loading.swept.shift_remove(&format!("env.{IMPORT_PATH}"));
    loading
        .flags
        .insert(flags::SCHEDULER.to_owned(), SCHEDULER.into());
    loading
}

/// Whether the message of a failed start blames the plugin.
pub fn is_blamed(message: &str) -> bool {
    message.contains(MODULE) || message.contains(flags::SCHEDULER)
}

impl Message {
    /// Fails, with the reason, unless this answers `request` with every limit that it gives.
    pub fn acknowledges(&self, request: &Message) -> Result<(), String> {
        if let Some(error) = &self.error {
            return Err(format!("the server refused the limits: {error}"));
        } else if self.serial != request.serial {
            return Err("the server did not acknowledge the limits".to_owned());
        }
        let (asked, told) = (request.limits, self.limits);
        let limits = [
            (flags::MAX_SEQS, asked.seqs, told.seqs),
            (flags::MAX_TOKENS, asked.tokens, told.tokens),
            (flags::LONG_PREFILL, asked.long_prefill, told.long_prefill),
        ];
        for (flag, asked, told) in limits {
            if let Some(asked) = asked
                && told != Some(asked)
            {
                let told = told.map_or("none".to_owned(), |told| told.to_string());
                return Err(format!(
                    "the server was given {flag} {asked}, and acknowledged {told}"
                ));
            }
        }
        Ok(())
    }
}
