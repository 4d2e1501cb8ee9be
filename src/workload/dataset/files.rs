//! A dataset's files, recognised by their content and read as a stream.

use std::fs::File;
use std::io::ErrorKind::UnexpectedEof;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::limits::Unpacker;
use super::reader::Reader;
use super::{json, parquet_rows, table};

const GZIP: &[u8] = b"\x1f\x8b";
const PARQUET: &[u8] = b"PAR1";
/// A folder may hold a README or a licence beside the files with these endings.
const ENDINGS: [&str; 7] = ["json", "jsonl", "ndjson", "csv", "tsv", "gz", "parquet"];

pub fn read(path: &Path, reader: &mut Reader) -> Result<()> {
    if !path.is_dir() {
        return read_file(path, reader);
    }
    let mut files = path
        .read_dir()?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<PathBuf>>>()?;
    let name = |file: &Path| {
        file.file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    files.retain(|file| !name(file).starts_with('.'));
    files.sort();
    let is_traffic = |file: &PathBuf| {
        file.is_file()
            && ENDINGS.iter().any(|ending| {
                file.extension()
                    .is_some_and(|own| own.eq_ignore_ascii_case(ending))
            })
    };
    let (files, others): (Vec<_>, Vec<_>) = files.into_iter().partition(is_traffic);
    ensure!(
        !files.is_empty(),
        "the folder has no file that ends in .{}",
        ENDINGS.join(", .")
    );
    if let Some(other) = others.first() {
        reader.dataset.remark(
            &format!(
                "other files and folders, such as {}, that were not read",
                name(other)
            ),
            others.len(),
        );
    }
    for file in files {
        read_file(&file, reader).with_context(|| name(&file))?;
    }
    Ok(())
}

fn read_file(path: &Path, reader: &mut Reader) -> Result<()> {
    reader.entries = 0;
    let mut file = BufReader::new(File::open(path)?);
    let bytes: Box<dyn Read> = match file.fill_buf()? {
        start if start.starts_with(PARQUET) => {
            return parquet_rows::read(file.into_inner(), reader).context("as Parquet");
        }
        start if start.starts_with(GZIP) => {
            let mut unpacked = BufReader::new(Unpacker::new(file));
            if unpacked.fill_buf()?.starts_with(PARQUET) {
                // Parquet is read from its end.
                let mut copy = tempfile::tempfile()?;
                io::copy(&mut unpacked, &mut copy)?;
                return parquet_rows::read(copy, reader).context("as Parquet");
            }
            Box::new(unpacked)
        }
        _ => Box::new(file),
    };
    let decoder = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes);
    let (mut rest, mut opening) = (BufReader::with_capacity(1 << 16, decoder), Vec::new());
    match rest.by_ref().take(1 << 16).read_to_end(&mut opening) {
        // The format's reader meets that end again, after the whole rows.
        Err(error) if error.kind() != UnexpectedEof => return Err(error.into()),
        _ => {}
    }
    let whole: &mut dyn BufRead = &mut opening.as_slice().chain(rest);
    match opening.trim_ascii_start().first() {
        None => bail!("it is empty"),
        Some(b'[') => json::read_array(whole, reader),
        Some(b'{') => json::read_objects(whole, reader),
        Some(_) => table::read(whole, &opening, reader),
    }
}
