//! What the simulator does in place of importing the plugin.

use std::path::PathBuf;

use super::refusal::Refusal;
use crate::engine::vllm::plugin::{self};

/// The values of `--sim-plugin`, for rehearsing a vLLM that has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Conduct {
    #[default]
    Obey,
    /// It never answers.
    Ignore,
    /// It keeps the limits of its start, and says so.
    Keep,
    /// It keeps them, and acknowledges those asked for.
    Pretend,
}

#[derive(Clone, Debug)]
pub struct Plugin {
    pub dir: PathBuf,
    pub conduct: Conduct,
}

impl Plugin {
    /// Looks where Python would.
    pub fn import(conduct: Conduct) -> Result<Plugin, Refusal> {
        let path = std::env::var_os(plugin::IMPORT_PATH).unwrap_or_default();
        let found = std::env::split_paths(&path).find(|dir| plugin::module_file(dir).is_file());
        found.map(|dir| Plugin { dir, conduct }).ok_or_else(|| {
            Refusal(
                1,
                format!("ModuleNotFoundError: No module named '{}'", plugin::MODULE),
            )
        })
    }
}
