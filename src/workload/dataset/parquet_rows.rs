//! Parquet, read one row at a time.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};

use anyhow::{Result, anyhow, ensure};
use parquet::basic::ConvertedType;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::Type;
use serde_json::Value;

use super::limits::check_shrinkage;
use super::reader::Reader;

const MOST_ROW_BYTES: u64 = 60 << 20;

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

/// From what the file says of itself, since a page is unpacked as a whole.
fn check_size(metadata: &ParquetMetaData, packed: u64) -> Result<()> {
    let (mut unpacked, mut rows) = (0u64, 0u64);
    for group in metadata.row_groups() {
        // Values that repeat take no room in the file, and a JSON value's once they are read.
        let size = |column: &ColumnChunkMetaData| {
            let values = column.num_values().unsigned_abs();
            column
                .uncompressed_size()
                .unsigned_abs()
                .max(values.saturating_mul(20))
        };
        let bytes = group
            .columns()
            .iter()
            .map(size)
            .fold(0, u64::saturating_add);
        let own_rows = group.num_rows().unsigned_abs();
        ensure!(
            bytes / own_rows.max(1) <= MOST_ROW_BYTES,
            "a row is larger than {} MiB",
            MOST_ROW_BYTES >> 20
        );
        (unpacked, rows) = (
            unpacked.saturating_add(bytes),
            rows.saturating_add(own_rows),
        );
    }
    // All of it may be one row, which is copied several times on its way.
    Ok(check_shrinkage(packed, unpacked.saturating_mul(5), rows)?)
}

fn text_bytes(value: &Value) -> u64 {
    match value {
        Value::String(text) => text.len() as u64,
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.values().map(text_bytes).sum(),
        _ => 0,
    }
}

fn read_rows(file: File, reader: &mut Reader) -> Result<()> {
    let packed = file.metadata()?.len();
    let file = SerializedFileReader::new(file)?;
    check_size(file.metadata(), packed)?;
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
    // A dictionary gives each row a copy of its value, which the file's own sizes do not tell.
    let mut unpacked = 0;
    for row in file.get_row_iter(Some(wanted))? {
        let entry = row?.to_json_value();
        unpacked += text_bytes(&entry);
        check_shrinkage(packed, unpacked, 0)?;
        reader.add(&entry)?;
    }
    Ok(())
}
