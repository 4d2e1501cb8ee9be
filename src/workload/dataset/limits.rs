//! Bounds on what a file unpacks to, checked while it is read.

use std::cell::Cell;
use std::io::{self, BufRead, Read};

use flate2::bufread::MultiGzDecoder;

/// Logs shrink by a factor of 5 to 50. Only one row repeated shrinks more than this.
const MOST_SHRINKAGE: u64 = 300;
/// Whatever it shrank by, this much is read in a few seconds.
const ALWAYS_UNPACKED: u64 = 300 << 20;
/// A row takes as long to read as this many bytes.
const ROW_BYTES: u64 = 600;
/// The memory that parsed JSON may take without giving a request.
const MOST_PARSED: usize = 380 << 20;

pub fn check_shrinkage(packed: u64, unpacked: u64, rows: u64) -> io::Result<()> {
    let effort = unpacked.saturating_add(rows.saturating_mul(ROW_BYTES));
    if effort > ALWAYS_UNPACKED && unpacked / MOST_SHRINKAGE > packed {
        return Err(io::Error::other(format!(
            "it unpacks to over {MOST_SHRINKAGE} times its size, as no log does; if it is one, save it unpacked"
        )));
    }
    Ok(())
}

/// Unpacks gzip.
pub struct Unpacker<R> {
    /// The `Take` counts what has been read.
    decoder: MultiGzDecoder<io::Take<R>>,
    unpacked: u64,
    rows: u64,
}

impl<R: BufRead> Unpacker<R> {
    pub fn new(packed: R) -> Unpacker<R> {
        Unpacker {
            decoder: MultiGzDecoder::new(packed.take(u64::MAX)),
            unpacked: 0,
            rows: 0,
        }
    }
}

impl<R: BufRead> Read for Unpacker<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer)?;
        self.unpacked += count as u64;
        self.rows += memchr::memchr2_iter(b'\n', b'{', &buffer[..count]).count() as u64;
        let packed = u64::MAX - self.decoder.get_ref().limit();
        check_shrinkage(packed, self.unpacked, self.rows)?;
        Ok(count)
    }
}

/// Fails before JSON can take too much memory. Whoever finds a request sets `parsed` back to 0.
pub struct BoundedJson<'a> {
    pub source: &'a mut dyn BufRead,
    pub parsed: &'a Cell<usize>,
}

impl Read for BoundedJson<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        // In bytes, as serde_json holds them.
        let memory = |byte: &u8| match byte {
            b'{' | b'[' => 400,
            b',' | b':' => 100,
            _ => 6,
        };
        let added: usize = buffer[..count].iter().map(memory).sum();
        self.parsed.set(self.parsed.get() + added);
        if self.parsed.get() > MOST_PARSED {
            return Err(io::Error::other(
                "a row is larger than 60 MiB or 3 million values, or no request came in as much",
            ));
        }
        Ok(count)
    }
}

/// A log is often copied while it is being written.
pub const CUT_SHORT: &str = "last rows left out as cut short";
