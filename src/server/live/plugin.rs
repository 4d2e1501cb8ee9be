//! The plugin's folder, for as long as its server lives.

use std::io;
use std::path::{Path, PathBuf};

use crate::domain::{Candidate, Variant};
use crate::vllm::plugin::{self, Message};

pub struct Plugin {
    dir: PathBuf,
    ranks: u64,
    request: Message,
}

impl Plugin {
    /// Also returns what to start so that it is loaded.
    pub fn install(dir: &Path, launch: &Candidate) -> io::Result<(Plugin, Candidate)> {
        let dir = std::path::absolute(dir)?;
        std::fs::create_dir_all(&dir)?;
        std::fs::write(plugin::module_file(&dir), plugin::SOURCE)?;
        let loading = plugin::loading(launch, &dir);
        Ok((
            Plugin {
                dir,
                ranks: launch.ranks(),
                request: Message::default(),
            },
            loading,
        ))
    }

    /// The server acts on it at the next reset of its cache.
    pub fn request(&mut self, limits: Variant) -> io::Result<()> {
        self.request = Message {
            serial: rand::random::<u32>().into(),
            limits,
            error: None,
        };
        std::fs::write(
            plugin::request_file(&self.dir),
            serde_json::to_vec(&self.request)?,
        )
    }

    /// Fails, with the reason, unless every engine has acknowledged the latest request.
    pub fn check_answers(&self) -> Result<(), String> {
        (0..self.ranks).try_for_each(|rank| {
            let text = std::fs::read(plugin::answer_file(&self.dir, rank)).unwrap_or_default();
            let answer: Message = serde_json::from_slice(&text)
                .map_err(|_| "the server did not acknowledge the limits")?;
            answer.acknowledges(&self.request)
        })
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        std::fs::remove_dir_all(&self.dir).unwrap_or_default();
    }
}
