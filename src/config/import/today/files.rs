//! The files and variables that a script can see: this machine's, or those mounted in a container.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::texts::read_text;
use crate::config::secret_signs::is_secret;
use crate::shell::{self, Shell, Surroundings};

#[derive(Clone, Debug)]
pub enum Source {
    Host(PathBuf),
    /// A key of a ConfigMap.
    Text(String),
}

/// By the path inside the container.
pub type Mounts = Vec<(PathBuf, Source)>;

#[derive(Debug, Default)]
pub enum Files {
    #[default]
    Host,
    Container(Mounts),
}

impl Files {
    fn source(&self, path: &Path) -> Option<Source> {
        let Files::Container(mounts) = self else {
            return Some(Source::Host(path.to_owned()));
        };
        mounts.iter().rev().find_map(|(inside, source)| {
            match (source, path.strip_prefix(inside).ok()?) {
                (_, rest) if rest.as_os_str().is_empty() => Some(source.clone()),
                (Source::Host(outside), rest) => Some(Source::Host(outside.join(rest))),
                (Source::Text(_), _) => None,
            }
        })
    }

    /// Where this machine has it, if it does.
    pub fn on_host(&self, path: &Path) -> Option<PathBuf> {
        match self.source(path)? {
            Source::Host(path) if path.exists() => Some(path.components().collect()),
            _ => None,
        }
    }
}

impl Surroundings for Files {
    /// What may be a secret stays a reference, since it would be written to the sweep file.
    fn variable(&self, name: &str) -> Option<String> {
        let value = std::env::var(name)
            .ok()
            .filter(|_| matches!(self, Files::Host))?;
        let is_withheld = is_secret(name, &value) || value.contains("://");
        Some(if is_withheld {
            format!("${{{name}}}")
        } else {
            value
        })
    }

    fn file(&self, path: &Path) -> Option<String> {
        match self.source(path)? {
            Source::Host(path) => path.is_file().then(|| read_text(&path).ok())?,
            Source::Text(text) => Some(text),
        }
    }
}

/// The variables of an env file on this machine.
pub fn env_file(shell: &mut Shell, path: &Path) -> anyhow::Result<IndexMap<String, String>> {
    let script = shell::assignments_as_script(&read_text(path)?, |_, _| true);
    shell.within(
        std::rc::Rc::new(Files::Host),
        path.parent().unwrap_or(path),
        |shell| {
            shell.follow_file(&script, path, &path.display().to_string())?;
            // A line without a value passes on a variable of the shell.
            shell.calls.retain(|call| call.words.len() > 1);
            Ok(shell
                .variables()
                .map(|(name, value)| (name.to_owned(), value))
                .collect())
        },
    )
}
