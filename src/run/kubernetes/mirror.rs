//! Copies a folder's files to another machine, and then whatever is added to them.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::protocol::{Chunk, Listing};
use crate::domain::{digest, mix};
use crate::store::Folder;

const CHUNK_BYTES: u64 = 1 << 20;
/// Ends a walk through links that lead in a circle.
const MOST_DEPTH: usize = 8;

/// The files at or below a path. Hidden ones are half written, and a plugin's belong to one running server.
pub fn files(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut open = vec![(path.to_owned(), 0)];
    std::iter::from_fn(move || {
        loop {
            let (path, depth) = open.pop()?;
            if path.is_file() {
                return Some(path);
            }
            let entries = path.read_dir().into_iter().flatten().flatten();
            let shown = entries.filter(|entry| {
                let name = entry.file_name().to_string_lossy().into_owned();
                depth < MOST_DEPTH && !name.starts_with('.') && !name.ends_with(".plugin")
            });
            open.extend(shown.map(|entry| (entry.path(), depth + 1)));
        }
    })
}

fn name_in(root: &Path, path: &Path) -> String {
    let relative = path.strip_prefix(root).unwrap_or(path);
    relative.to_string_lossy().into_owned()
}

/// Of the first `length` bytes.
fn file_digest(path: &Path, length: u64) -> io::Result<u64> {
    let (mut file, mut hash, mut bytes) = (File::open(path)?.take(length), 0, Vec::new());
    while file.by_ref().take(CHUNK_BYTES).read_to_end(&mut bytes)? > 0 {
        hash = mix(hash, digest(&bytes));
        bytes.clear();
    }
    Ok(hash)
}

pub fn files_in(root: &Path, folders: &[String]) -> impl Iterator<Item = PathBuf> {
    folders.iter().flat_map(|folder| files(&root.join(folder)))
}

pub fn listing(root: &Path, folders: &[String]) -> io::Result<Listing> {
    let all = files_in(root, folders);
    all.map(|path| {
        let length = path.metadata()?.len();
        Ok((name_in(root, &path), (length, file_digest(&path, length)?)))
    })
    .collect()
}

/// A stretch of a file that is to be sent, and the file's name at the other end.
pub struct Stretch {
    pub path: PathBuf,
    pub name: String,
    pub bytes: Range<u64>,
}

impl Stretch {
    pub fn whole(path: PathBuf, name: String) -> io::Result<Stretch> {
        let bytes = 0..path.metadata()?.len();
        Ok(Stretch { path, name, bytes })
    }

    pub fn is_of_journal(&self) -> bool {
        self.name.ends_with(Folder::CANDIDATE_JOURNAL)
    }

    /// An empty file has one too.
    pub fn chunks(&self) -> impl Iterator<Item = io::Result<Chunk>> {
        let Range { start, end } = self.bytes;
        (start..end.max(start + 1))
            .step_by(CHUNK_BYTES as usize)
            .map(move |offset| {
                let (mut file, mut bytes) = (File::open(&self.path)?, Vec::new());
                file.seek(SeekFrom::Start(offset))?;
                file.take((end - offset).min(CHUNK_BYTES))
                    .read_to_end(&mut bytes)?;
                Ok(Chunk {
                    path: self.name.clone(),
                    offset,
                    length: end,
                    base64: BASE64_STANDARD.encode(bytes),
                })
            })
    }
}

/// Writes a chunk below `root`, durably, and returns the file.
pub fn put(root: &Path, chunk: &Chunk) -> io::Result<File> {
    let mut parts = Path::new(&chunk.path).components();
    if !parts.all(|part| matches!(part, Component::Normal(_))) {
        return Err(io::Error::other("the path leads out of the folder"));
    }
    let bytes = BASE64_STANDARD
        .decode(&chunk.base64)
        .map_err(io::Error::other)?;
    let path = root.join(&chunk.path);
    let dir = path.parent().unwrap_or(root);
    std::fs::create_dir_all(dir)?;
    let file = OpenOptions::new()
        .create(true)
        .write(true)
        .truncate(false)
        .open(&path)?;
    if file.metadata()?.len() > chunk.length {
        file.set_len(chunk.length)?;
    }
    file.write_all_at(&bytes, chunk.offset)?;
    file.sync_data()?;
    Ok(file)
}

/// What the other end has of a folder in which files only grow, or are replaced as a whole.
pub struct Mirror {
    root: PathBuf,
    /// The inode and the length of each file.
    sent: HashMap<String, (u64, u64)>,
}

impl Mirror {
    pub fn empty(root: PathBuf) -> Mirror {
        let sent = HashMap::new();
        Mirror { root, sent }
    }

    /// `None` if the other end has a journal that is not the beginning of ours.
    pub fn new(root: PathBuf, theirs: &Listing) -> Option<Mirror> {
        let mut sent = HashMap::new();
        for (name, &(length, hash)) in theirs {
            let path = root.join(name);
            match path.metadata() {
                Ok(found) if file_digest(&path, length).is_ok_and(|own| own == hash) => {
                    sent.insert(name.clone(), (found.ino(), length));
                }
                _ if length > 0 && name.ends_with(Folder::CANDIDATE_JOURNAL) => return None,
                _ => {}
            }
        }
        Some(Mirror { root, sent })
    }

    /// What is new in these files since the last call. Journals come last, so that no entry arrives before its records.
    pub fn news(&mut self, files: impl Iterator<Item = PathBuf>) -> Vec<Stretch> {
        let mut news = Vec::new();
        for path in files {
            let Ok(found) = path.metadata() else { continue };
            let name = name_in(&self.root, &path);
            let start = match self.sent.insert(name.clone(), (found.ino(), found.len())) {
                Some(before) if before == (found.ino(), found.len()) => continue,
                Some((inode, length)) if inode == found.ino() && length < found.len() => length,
                _ => 0,
            };
            let bytes = start..found.len();
            news.push(Stretch { path, name, bytes });
        }
        news.sort_by_key(Stretch::is_of_journal);
        news
    }
}
