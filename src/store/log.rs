//! The end of a server's log.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

/// How much of the log's end is read.
const TAIL_BYTES: u64 = 2 << 20;

/// The log from `start`, which is where this server's part of it begins.
pub fn read_log(path: &Path, start: u64) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|mut file| {
        file.seek(SeekFrom::Start(
            start.max(file.metadata()?.len().saturating_sub(TAIL_BYTES)),
        ))?;
        file.take(TAIL_BYTES).read_to_end(&mut bytes)
    });
    String::from_utf8_lossy(&bytes).into_owned()
}
