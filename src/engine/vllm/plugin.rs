//! The scheduler plugin that changes a running vLLM's limits, and the files through which it is spoken to.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::domain::{Candidate, Variant};
use crate::engine::{Knob, Plugin};

pub const MODULE: &str = "servetune_limits";
const SOURCE: &str = include_str!("servetune_limits.py");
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
fn loading(launch: &Candidate, dir: &Path) -> Candidate {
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
    loading.set(format!("env.{IMPORT_PATH}"), folders.join(":"));
    loading.swept.shift_remove(&format!("env.{IMPORT_PATH}"));
    loading.set("scheduler-cls", SCHEDULER);
    loading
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
            (Knob::MaxSeqs, asked.seqs, told.seqs),
            (Knob::MaxTokens, asked.tokens, told.tokens),
            (Knob::LongPrefill, asked.long_prefill, told.long_prefill),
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

/// The plugin's folder, for as long as its server lives.
struct Installed {
    dir: PathBuf,
    ranks: u64,
    request: Message,
}

pub fn install(dir: &Path, launch: &Candidate) -> io::Result<(Box<dyn Plugin>, Candidate)> {
    let dir = std::path::absolute(dir)?;
    std::fs::create_dir_all(&dir)?;
    std::fs::write(module_file(&dir), SOURCE)?;
    let (loading, ranks, request) = (loading(launch, &dir), launch.ranks(), Message::default());
    Ok((
        Box::new(Installed {
            dir,
            ranks,
            request,
        }),
        loading,
    ))
}

impl Plugin for Installed {
    fn request(&mut self, limits: Variant) -> io::Result<()> {
        self.request = Message {
            serial: rand::random::<u32>().into(),
            limits,
            error: None,
        };
        std::fs::write(request_file(&self.dir), serde_json::to_vec(&self.request)?)
    }

    fn check_answers(&self) -> Result<(), String> {
        (0..self.ranks).try_for_each(|rank| {
            let text = std::fs::read(answer_file(&self.dir, rank)).unwrap_or_default();
            let answer: Message = serde_json::from_slice(&text)
                .map_err(|_| "the server did not acknowledge the limits")?;
            answer.acknowledges(&self.request)
        })
    }

    fn is_blamed(&self, message: &str) -> bool {
        message.contains(MODULE) || message.contains("scheduler-cls")
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        std::fs::remove_dir_all(&self.dir).unwrap_or_default();
    }
}
