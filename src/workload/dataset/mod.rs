//! Traffic files: the requests that they hold, and what of them could not be used.

mod chat;
mod fields;
mod files;
mod fit;
mod json;
mod limits;
mod parquet_rows;
mod reader;
mod row;
mod rows;
mod sample;
mod sessions;
mod table;
mod times;
mod traces;

use std::path::Path;

use anyhow::{Context, Result};

pub use row::{Messages, Row, Text};

use super::spec::WorkloadSpec;
use reader::Reader;
pub use rows::Dataset;

impl Dataset {
    /// `path` is a file, or a folder of them.
    pub fn read(path: &Path, spec: &WorkloadSpec) -> Result<Dataset> {
        let mut reader = Reader::new(spec);
        files::read(path, &mut reader)
            .and_then(|()| reader.finish())
            .with_context(|| format!("dataset {}", path.display()))
    }
}
