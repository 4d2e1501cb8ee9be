//! Append-only files of JSON lines. A line is durable once `append` returns, and a torn last line is ignored.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::folder::{Folder, sync_parent};
use super::migrate::upgrade_line;
use crate::domain::{CandidateState, Entry, Event};

/// Reads a journal's entries as they appear.
pub struct Tail<E> {
    path: PathBuf,
    /// The end of the last whole entry.
    offset: u64,
    lines: usize,
    entries: PhantomData<E>,
}

impl<E: DeserializeOwned> Tail<E> {
    pub fn new(path: PathBuf) -> Tail<E> {
        Tail {
            path,
            offset: 0,
            lines: 0,
            entries: PhantomData,
        }
    }

    /// The entries added since the last call. A journal that does not exist yet has none.
    pub fn read(&mut self) -> Result<Vec<Entry<E>>> {
        let unreadable = || format!("cannot read {}", self.path.display());
        let mut file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            file => BufReader::new(file.with_context(unreadable)?),
        };
        file.seek(SeekFrom::Start(self.offset))
            .with_context(unreadable)?;
        let (mut entries, mut line) = (Vec::new(), Vec::new());
        while file.read_until(b'\n', &mut line).with_context(unreadable)? > 0
            && line.ends_with(b"\n")
        {
            let parsed = serde_json::from_slice(&line).and_then(|mut value| {
                upgrade_line(&mut value);
                serde_json::from_value(value)
            });
            match parsed {
                Ok(entry) => entries.push(entry),
                Err(_) if line.trim_ascii().is_empty() => {}
                // After a power cut, the last line may have its end and lack its middle.
                Err(_) if file.fill_buf().is_ok_and(<[u8]>::is_empty) => break,
                Err(error) => bail!(
                    "{}, line {}: the journal is damaged ({error}); remove that line \
                     to go on without it",
                    self.path.display(),
                    self.lines + 1
                ),
            }
            (self.offset, self.lines) = (self.offset + line.len() as u64, self.lines + 1);
            line.clear();
        }
        Ok(entries)
    }
}

/// The one writer of a journal.
pub struct Journal<E> {
    file: File,
    path: PathBuf,
    length: u64,
    durable: bool,
    entries: PhantomData<E>,
}

impl<E> Drop for Journal<E> {
    fn drop(&mut self) {
        // Closing is not enough while a child that has just been forked holds the file too.
        let _ = self.file.unlock();
    }
}

impl<E: Serialize + DeserializeOwned> Journal<E> {
    /// Locks the journal against a second writer, and returns what it already holds.
    pub fn open(path: &Path, durable: bool) -> Result<(Journal<E>, Vec<Entry<E>>)> {
        let unwritable = || format!("cannot write {}", path.display());
        let file = OpenOptions::new()
            .create(true)
            .append(true)
            .open(path)
            .with_context(unwritable)?;
        // Some shared file systems have no locks, which is no reason to refuse them.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!(
                "{} is in use by another servetune; wait for it to end",
                path.parent().unwrap_or(path).display()
            );
        }
        let mut tail = Tail::new(path.to_owned());
        let entries = tail.read()?;
        if durable {
            sync_parent(path).with_context(unwritable)?;
        }
        Ok((
            Journal {
                file,
                path: path.to_owned(),
                length: tail.offset,
                durable,
                entries: PhantomData,
            },
            entries,
        ))
    }

    pub fn append(&mut self, entry: &Entry<E>) -> Result<()> {
        let mut line = serde_json::to_vec(entry)?;
        line.push(b'\n');
        let mut write = || {
            // Whatever a crash or a full disk left after the last whole line goes first.
            self.file.set_len(self.length)?;
            self.file.write_all(&line)?;
            if self.durable {
                self.file.sync_data()
            } else {
                Ok(())
            }
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))?;
        self.length += line.len() as u64;
        Ok(())
    }
}

/// A candidate's journal, with where the candidate stands.
pub struct CandidateJournal {
    journal: Journal<Event>,
    pub state: CandidateState,
}

impl CandidateJournal {
    pub fn open(folder: &Folder, id: &str) -> Result<CandidateJournal> {
        let (journal, entries) = Journal::open(
            &folder
                .create_candidate_dir(id)?
                .join(Folder::CANDIDATE_JOURNAL),
            folder.durable,
        )?;
        let mut state = CandidateState::default();
        entries.into_iter().for_each(|entry| state.apply(entry));
        Ok(CandidateJournal { journal, state })
    }

    pub fn append(&mut self, entry: Entry<Event>) -> Result<()> {
        self.journal.append(&entry)?;
        self.state.apply(entry);
        Ok(())
    }
}

impl Folder {
    pub fn tail(&self, id: &str) -> Tail<Event> {
        Tail::new(self.candidate_dir(id).join(Folder::CANDIDATE_JOURNAL))
    }

    pub fn state(&self, id: &str) -> Result<CandidateState> {
        let mut state = CandidateState::default();
        self.tail(id)
            .read()?
            .into_iter()
            .for_each(|entry| state.apply(entry));
        Ok(state)
    }
}
