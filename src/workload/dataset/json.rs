//! JSON and JSON lines, read one entry at a time.

use std::cell::Cell;
use std::fmt;
use std::io::ErrorKind::UnexpectedEof;
use std::io::{BufRead, BufReader};

use anyhow::Result;
use serde::Deserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde_json::Value;

use super::limits::BoundedJson;
use super::limits::CUT_SHORT;
use super::reader::Reader;

fn add(entry: &Value, reader: &mut Reader, parsed: &Cell<usize>) -> Result<()> {
    let before = reader.requests;
    reader.add(entry)?;
    if reader.requests > before {
        parsed.set(0);
    }
    Ok(())
}

/// One object after another, usually one on each line.
pub fn read_objects(source: &mut dyn BufRead, reader: &mut Reader) -> Result<()> {
    let parsed = &Cell::new(0);
    let source = BufReader::new(BoundedJson { source, parsed });
    for entry in serde_json::Deserializer::from_reader(source).into_iter() {
        match entry {
            Err(error)
                if reader.entries > 0
                    && (error.is_eof() || error.io_error_kind() == Some(UnexpectedEof)) =>
            {
                reader.dataset.remark(CUT_SHORT, 1);
                break;
            }
            entry => add(&entry?, reader, parsed)?,
        }
    }
    Ok(())
}

pub fn read_array(source: &mut dyn BufRead, reader: &mut Reader) -> Result<()> {
    let parsed = &Cell::new(0);
    let mut parser =
        serde_json::Deserializer::from_reader(BufReader::new(BoundedJson { source, parsed }));
    parser.deserialize_seq(Entries { reader, parsed })?;
    Ok(parser.end()?)
}

struct Entries<'a, 'b> {
    reader: &'a mut Reader<'b>,
    parsed: &'a Cell<usize>,
}

impl<'de> Visitor<'de> for Entries<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of requests")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(entry) = items.next_element()? {
            add(&entry, self.reader, self.parsed)
                .map_err(|error| A::Error::custom(format!("{error:#}")))?;
        }
        Ok(())
    }
}
