//! Where things lie in a run folder, and how they are written.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::domain::{Entry, Event};

#[derive(Clone, Debug)]
pub struct Folder {
    pub path: PathBuf,
    /// False only on the virtual clock, where nothing has to survive a power cut.
    pub durable: bool,
}

impl Folder {
    pub const RUN_JOURNAL: &str = "run.jsonl";
    pub const CANDIDATE_JOURNAL: &str = "journal.jsonl";

    pub fn at(path: impl Into<PathBuf>) -> Folder {
        Folder {
            path: path.into(),
            durable: true,
        }
    }

    /// The folder's full path is handed to other processes, and stored, as text.
    pub fn check_path(&self) -> Result<()> {
        let path = std::path::absolute(&self.path)?;
        ensure!(
            path.to_str().is_some(),
            "the path {} is not valid UTF-8; choose another folder",
            path.display()
        );
        Ok(())
    }

    /// Fails unless the folder is new or empty.
    pub fn check_unused(&self) -> Result<()> {
        self.check_path()?;
        let (path, journal) = (self.path.display(), self.path.join(Folder::RUN_JOURNAL));
        // A full disk may have left a journal without its first line, and so without a run.
        let is_unbegun = fs::read(&journal).is_ok_and(|bytes| !bytes.contains(&b'\n'));
        ensure!(
            is_unbegun || !journal.exists(),
            "{path} already holds a run; choose another --out, or continue it with \
             `servetune resume {path}`"
        );
        ensure!(
            !self.path.exists() || self.path.is_dir(),
            "{path} is a file; --out must be a new or empty folder"
        );
        ensure!(
            !fs::read_dir(&self.path)
                .is_ok_and(|mut entries| entries.nth(is_unbegun.into()).is_some()),
            "{path} is not empty; --out must be a new or empty folder"
        );
        Ok(())
    }

    /// Its own, also where it is reached through a link such as `latest`.
    pub fn name(&self) -> String {
        let path = self.path.canonicalize().unwrap_or(self.path.clone());
        path.file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    }

    /// Whether some process holds the run's lock.
    pub fn is_locked(&self) -> bool {
        let file = File::open(self.path.join(Folder::RUN_JOURNAL));
        file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock)))
    }

    pub fn candidate_dir(&self, id: &str) -> PathBuf {
        self.path.join("candidates").join(id)
    }

    pub fn create_candidate_dir(&self, id: &str) -> Result<PathBuf> {
        let dir = self.candidate_dir(id);
        let create = || {
            fs::create_dir_all(&dir)?;
            if self.durable {
                sync_parent(&dir).and(sync_parent(&self.path.join("candidates")))
            } else {
                Ok(())
            }
        };
        create().with_context(|| format!("cannot create {}", dir.display()))?;
        Ok(dir)
    }

    /// Begins a candidate with the entries, records and log of one in another run. A crash leaves no journal, or all of it.
    pub fn take_over(
        &self,
        id: &str,
        (from, old_id): (&Folder, &str),
        entries: &[Entry<Event>],
    ) -> Result<()> {
        let dir = self.create_candidate_dir(id)?;
        for entry in entries {
            if let Event::Trial { trial } = &entry.event {
                self.copy_measurement(id, (from, old_id), trial.number)?;
            }
        }
        // A candidate that joined another's start has no log.
        let _ = fs::copy(
            from.candidate_dir(old_id).join("server.log"),
            dir.join("server.log"),
        );
        write_atomically(&dir.join(Folder::CANDIDATE_JOURNAL), self.durable, |file| {
            entries
                .iter()
                .try_for_each(|entry| Ok(writeln!(file, "{}", serde_json::to_string(entry)?)?))
        })
    }

    /// Points `latest`, beside this folder, at it.
    pub fn mark_latest(&self) -> Result<()> {
        let (parent, name) = self
            .path
            .parent()
            .zip(self.path.file_name())
            .context("the run folder has no parent")?;
        let (fresh, latest) = (
            parent.join(format!(".latest-{}", std::process::id())),
            parent.join("latest"),
        );
        let link =
            std::os::unix::fs::symlink(name, &fresh).and_then(|()| fs::rename(&fresh, &latest));
        link.with_context(|| format!("cannot write {}", latest.display()))
    }
}

pub(super) fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = File::open(
        path.parent()
            .filter(|parent| !parent.as_os_str().is_empty())
            .unwrap_or(Path::new(".")),
    )?;
    // Not every file system can sync a folder.
    parent.sync_all().or_else(|error| {
        if error.kind() == io::ErrorKind::InvalidInput {
            Ok(())
        } else {
            Err(error)
        }
    })
}

/// Replaces a file in one step, so that a reader or a crash sees the old one or the new one.
pub fn write_atomically(
    path: &Path,
    durable: bool,
    fill: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let write = || -> Result<()> {
        let dir = path
            .parent()
            .filter(|dir| !dir.as_os_str().is_empty())
            .unwrap_or(Path::new("."));
        fs::create_dir_all(dir)?;
        let permissions = path
            .metadata()
            .map_or(Permissions::from_mode(0o666), |old| old.permissions());
        let mut file = BufWriter::new(
            tempfile::Builder::new()
                .permissions(permissions)
                .tempfile_in(dir)?,
        );
        fill(&mut file)?;
        let file = file.into_inner().map_err(io::IntoInnerError::into_error)?;
        if durable {
            file.as_file().sync_all()?;
        }
        file.persist(path)?;
        if durable {
            sync_parent(path)?;
        }
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
