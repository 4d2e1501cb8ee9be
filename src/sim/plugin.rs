//! What the simulator does in place of importing the plugin.

use std::path::PathBuf;

use super::engine::Engine;
use super::options::Refusal;
use crate::domain::Variant;
use crate::vllm::plugin::{self, Message};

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
    dir: PathBuf,
    conduct: Conduct,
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

    pub fn answer(&self, engine: &Engine) -> std::io::Result<()> {
        let request: Message =
            serde_json::from_slice(&std::fs::read(plugin::request_file(&self.dir))?)?;
        let (started, ranks) = (engine.options.limits, u64::from(engine.options.ranks));
        let [most_seqs, most_tokens] =
            [started.max_seqs, started.max_tokens].map(|all| u64::from(all) / ranks);
        let asked = if self.conduct == Conduct::Keep {
            Variant::default()
        } else {
            request.limits
        };
        let tokens = asked.tokens.unwrap_or(most_tokens).clamp(1, most_tokens);
        let seqs = asked
            .seqs
            .unwrap_or(most_seqs)
            .clamp(1, most_seqs.min(tokens));
        match self.conduct {
            Conduct::Ignore => return Ok(()),
            Conduct::Obey => engine.state().scheduler.set_limits(
                (seqs * ranks) as u32,
                (tokens * ranks) as u32,
                engine.options.profile.long_prefill(asked.long_prefill),
            ),
            Conduct::Keep | Conduct::Pretend => {}
        }
        let limits = Variant {
            seqs: Some(seqs),
            tokens: Some(tokens),
            ..asked
        };
        let answer = serde_json::to_vec(&Message { limits, ..request })?;
        (0..ranks)
            .try_for_each(|rank| std::fs::write(plugin::answer_file(&self.dir, rank), &answer))
    }
}
