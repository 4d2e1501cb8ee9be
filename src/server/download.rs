//! A model that the server fetches while it starts. vLLM logs nothing of that, so the cache's size is watched.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::Instant;

use super::tokenizer::model_files;
use crate::config::Sweep;
use crate::domain::{Candidate, text};

const POLL: Duration = Duration::from_millis(250);
const TELL_EVERY: Duration = Duration::from_secs(30);

pub struct Download {
    folder: Option<PathBuf>,
    /// When it was first and last seen to grow.
    growing: Option<(Instant, Instant)>,
}

impl Download {
    pub fn of(sweep: &Sweep, candidate: &Candidate) -> Download {
        Download {
            folder: model_files(sweep, candidate, false).repository(),
            growing: None,
        }
    }

    /// Bytes on disk, because a file may be given its full length before it is filled. A finished one may become a link.
    pub fn bytes(&self) -> u64 {
        let blobs = self
            .folder
            .iter()
            .flat_map(|folder| std::fs::read_dir(folder.join("blobs")));
        blobs
            .flatten()
            .filter_map(|file| Some(file.ok()?.path().metadata().ok()?.blocks() * 512))
            .sum()
    }

    pub fn lasted_s(&self) -> f64 {
        self.growing
            .map_or(0.0, |(first, last)| (last - first).as_secs_f64())
    }

    /// Returns once nothing has been fetched for this long.
    pub async fn idle_for(&mut self, seconds: f64, tell: impl Fn(&str)) {
        let (mut most, mut idle_since, mut next_line) =
            (self.bytes(), Instant::now(), Instant::now());
        while idle_since.elapsed().as_secs_f64() < seconds {
            tokio::time::sleep(POLL).await;
            let bytes = self.bytes();
            if bytes <= most {
                continue;
            }
            (most, idle_since) = (bytes, Instant::now());
            self.growing.get_or_insert((idle_since, idle_since)).1 = idle_since;
            if idle_since >= next_line {
                tell(&format!(
                    "downloading the model, {} so far",
                    text::bytes(bytes)
                ));
                next_line = idle_since + TELL_EVERY;
            }
        }
    }
}
