//! JSON and JSON lines, read one entry at a time.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufRead, BufReader, Read};

use anyhow::Result;
use serde::Deserializer;
use serde::de::{Error, SeqAccess, Visitor};

use super::reader::Reader;

const MOST_ROW_BYTES: usize = 64 << 20;

/// Fails once a single row has taken too many bytes.
struct RowLimit<'a> {
    source: &'a mut dyn BufRead,
    used: &'a Cell<usize>,
}

impl Read for RowLimit<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.used.set(self.used.get() + count);
        if self.used.get() > MOST_ROW_BYTES {
            return Err(io::Error::other(format!(
                "a row is larger than {} MiB",
                MOST_ROW_BYTES >> 20
            )));
        }
        Ok(count)
    }
}

/// One object after another, usually one on each line.
pub fn read_objects(source: &mut dyn BufRead, reader: &mut Reader) -> Result<()> {
    let used = &Cell::new(0);
    for entry in
        serde_json::Deserializer::from_reader(BufReader::new(RowLimit { source, used })).into_iter()
    {
        used.set(0);
        match entry {
            // A log is often copied while it is being written.
            Err(error) if error.is_eof() && reader.entries > 0 => {
                reader.dataset.remark("last rows left out as cut short", 1)
            }
            entry => {
                if !reader.add(&entry?)? {
                    break;
                }
            }
        }
    }
    Ok(())
}

pub fn read_array(source: &mut dyn BufRead, reader: &mut Reader) -> Result<()> {
    let used = &Cell::new(0);
    let mut parser =
        serde_json::Deserializer::from_reader(BufReader::new(RowLimit { source, used }));
    match parser
        .deserialize_seq(Entries { reader, used })
        .and_then(|()| parser.end())
    {
        // The parser objects to an array that is left unread.
        Err(error) if !reader.dataset.truncated => Err(error.into()),
        _ => Ok(()),
    }
}

struct Entries<'a, 'b> {
    reader: &'a mut Reader<'b>,
    used: &'a Cell<usize>,
}

impl<'de> Visitor<'de> for Entries<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of requests")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(entry) = items.next_element()? {
            self.used.set(0);
            if !self
                .reader
                .add(&entry)
                .map_err(|error| A::Error::custom(format!("{error:#}")))?
            {
                break;
            }
        }
        Ok(())
    }
}
