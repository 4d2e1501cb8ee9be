//! Parquet, read one row at a time.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};

use anyhow::{Result, anyhow};
use parquet::basic::ConvertedType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::Type;

use super::reader::Reader;

pub fn read(file: File, reader: &mut Reader) -> Result<()> {
    // The library panics at types that it lacks, and at some damage.
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| read_rows(file, reader)));
    panic::set_hook(hook);
    outcome.unwrap_or_else(|_| {
        Err(anyhow!("it is damaged, or has a column of a type that cannot be read; export the columns that you need again"))
    })
}

fn read_rows(file: File, reader: &mut Reader) -> Result<()> {
    let file = SerializedFileReader::new(file)?;
    let schema = file.metadata().file_metadata().schema();
    let (intervals, columns): (Vec<_>, Vec<_>) =
        schema.get_fields().iter().cloned().partition(|column| {
            column.get_basic_info().converted_type() == ConvertedType::INTERVAL
        });
    reader
        .dataset
        .remark("columns of intervals that were not read", intervals.len());
    let wanted = Type::group_type_builder(schema.name())
        .with_fields(columns)
        .build()?;
    for row in file.get_row_iter(Some(wanted))? {
        if !reader.add(&row?.to_json_value())? {
            break;
        }
    }
    Ok(())
}
