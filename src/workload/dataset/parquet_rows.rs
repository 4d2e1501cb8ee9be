//! Parquet, read one row at a time.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};

use anyhow::{Result, anyhow, ensure};
use parquet::basic::ConvertedType;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::Type;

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
                .max(values.saturating_mul(16))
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
    Ok(check_shrinkage(packed, unpacked, rows)?)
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
    for row in file.get_row_iter(Some(wanted))? {
        reader.add(&row?.to_json_value())?;
    }
    Ok(())
}
