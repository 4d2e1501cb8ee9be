//! CSV files of lengths or prompts: Azure's and BurstGPT's traces, and any other with named columns.

use std::io::ErrorKind::UnexpectedEof;
use std::io::{BufRead, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ByteRecord, ReaderBuilder};
use serde_json::Value;

use super::fields::{Name, Role, is_text, token_count};
use super::reader::Reader;
use super::row::Row;
use crate::domain::text;
use crate::workload::Columns;

/// Titles and notes may fill this many rows above the header.
const MOST_TITLE_ROWS: usize = 50;
/// A row is refused before it can grow beyond this, as after an unclosed quote.
const MOST_ROW_BYTES: u64 = 16 << 20;

/// More than a spreadsheet's empty rows take.
const MOST_EMPTY_BYTES: u64 = 48 << 20;

struct Header {
    delimiter: u8,
    /// How many records come before the data.
    rows: usize,
    names: Vec<String>,
    input: usize,
    output: Option<usize>,
    time: Option<usize>,
    session: Option<usize>,
    cached: Option<usize>,
    /// Those with more of the prompt's tokens.
    beside_input: Vec<usize>,
    /// Why the time column is in doubt, which matters only to a replay.
    time_doubt: Option<String>,
}

fn builder(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true);
    builder
}

/// The header is the first row that, under some separator, has a column of input lengths.
fn find_header(opening: &[u8], columns: &Columns) -> Result<Header> {
    for delimiter in *b",;\t|" {
        for (row, record) in builder(delimiter)
            .from_reader(opening)
            .byte_records()
            .map_while(Result::ok)
            .take(MOST_TITLE_ROWS)
            .enumerate()
        {
            let names: Vec<String> = record
                .iter()
                .map(|name| String::from_utf8_lossy(name).into_owned())
                .collect();
            let parsed: Vec<Name> = names.iter().map(|name| Name::of(name)).collect();
            let playing = |role: Role| {
                let mut found = Vec::from_iter(
                    (0..names.len()).filter(|index| role.is_played_by(&parsed[*index], columns)),
                );
                if found
                    .iter()
                    .any(|index| parsed[*index].is_at_top_or_in_usage())
                {
                    found.retain(|index| parsed[*index].is_at_top_or_in_usage());
                }
                found
            };
            let (mut inputs, outputs, mut times) = (
                playing(Role::Input),
                playing(Role::Output),
                playing(Role::Time),
            );
            let named = |wanted: &str| {
                names
                    .iter()
                    .position(|name| name.trim().eq_ignore_ascii_case(wanted))
            };
            if inputs.is_empty() && columns.input.is_none() {
                inputs.extend(named("prompt"));
            }
            // A log may well have the time of the request beside others.
            let rank = |index: &usize| Role::time_rank(&parsed[*index]);
            let first_rank = times.iter().map(rank).min();
            times.retain(|index| Some(rank(index)) == first_rank);
            // Under the wrong separator a whole header is one cell, which must not pass for a column.
            let Some(&input) = inputs.first() else {
                continue;
            };
            if names.len() == 1 && names[0].contains([',', ';', '\t', '|']) {
                continue;
            }
            let doubt = |role: &str, found: &[usize]| {
                Some(format!(
                    "both `{}` and `{}` could be the {role} column; name one as workload.columns.{role}",
                    names[*found.first()?],
                    names[*found.get(1)?]
                ))
            };
            if let Some(doubt) = doubt("input", &inputs).or(doubt("output", &outputs)) {
                bail!(doubt);
            }
            for (role, _) in Role::ALL {
                if let Some(named) = role.named(columns)
                    && playing(role).is_empty()
                {
                    bail!(
                        "it has no column `{named}`; its columns are {}",
                        names.join(", ")
                    );
                }
            }
            return Ok(Header {
                delimiter,
                rows: row + 1,
                time_doubt: doubt("time", &times),
                session: playing(Role::Session).first().copied(),
                cached: playing(Role::Cached).first().copied(),
                beside_input: (0..names.len())
                    .filter(|index| parsed[*index].is_beside(&parsed[input]))
                    .collect(),
                names,
                input,
                output: outputs.first().copied(),
                time: times.first().copied(),
            });
        }
    }
    let first_line = String::from_utf8_lossy(opening.trim_ascii_start())
        .lines()
        .next()
        .map(|line| text::excerpt(line, 120))
        .unwrap_or_default();
    let wanted = columns
        .input
        .as_ref()
        .map_or("of input lengths".to_owned(), |name| format!("`{name}`"));
    Err(anyhow!(
        "no column {wanted} was found; it begins `{first_line}`. Name the columns \
         with `columns: {{input: NAME, output: NAME}}`"
    ))
}

impl Header {
    /// The line of a row that a cell has swallowed, counted from the cell's own.
    fn swallowed_row(&self, record: &ByteRecord) -> Option<usize> {
        let is_row = |line: &[u8]| {
            let cells: Vec<&[u8]> = line.split(|byte| *byte == self.delimiter).collect();
            cells.len() == self.names.len()
                && token_count(&String::from_utf8_lossy(cells[self.input]))
                    .is_ok_and(|count| count > 0)
        };
        memchr::memchr(b'\n', record.as_slice())?;
        record
            .iter()
            .find_map(|cell| cell.split(|byte| *byte == b'\n').skip(1).position(is_row))
    }
}

pub fn read(source: &mut dyn BufRead, opening: &[u8], rows: &mut Reader) -> Result<()> {
    let columns = rows.columns;
    let header = find_header(opening, columns)?;
    rows.timed |= header.time.is_some();
    rows.times.distrust(header.time_doubt.clone());
    let mut reader = builder(header.delimiter).from_reader(source.take(MOST_ROW_BYTES));
    let (mut record, mut seen, mut holds_text) = (ByteRecord::new(), 0, None);
    // The reader ends a record at the CR of a CRLF, and counts that line only with the next record.
    let unread_line_feed = u64::from(memchr::memmem::find(opening, b"\r\n").is_some());
    let (mut requests, mut last_request_at) = (rows.requests, 0);
    loop {
        match reader.read_byte_record(&mut record) {
            Err(error) if matches!(error.kind(), csv::ErrorKind::Io(cause) if cause.kind() == UnexpectedEof) =>
            {
                rows.dataset.remark(super::limits::CUT_SHORT, 1);
                return Ok(());
            }
            Ok(false) if reader.get_ref().limit() > 0 => return Ok(()),
            read => read?,
        };
        let line = record.position().map_or(0, csv::Position::line) + unread_line_feed;
        ensure!(
            reader.get_ref().limit() > 0,
            "line {line} runs on for more than {} MiB; is a quote left open?",
            MOST_ROW_BYTES >> 20
        );
        reader.get_mut().set_limit(MOST_ROW_BYTES);
        if rows.requests > requests {
            (requests, last_request_at) = (rows.requests, reader.position().byte());
        }
        ensure!(
            reader.position().byte() - last_request_at <= MOST_EMPTY_BYTES,
            "no request came in the {} MiB before line {line}; is it a log?",
            MOST_EMPTY_BYTES >> 20
        );
        seen += 1;
        let cell = |index: usize| String::from_utf8_lossy(record.get(index).unwrap_or_default());
        let filled = record
            .iter()
            .filter(|cell| !cell.trim_ascii().is_empty())
            .count();
        // Joined files repeat their header.
        if seen <= header.rows
            || filled == 0
            || (cell(header.input).parse::<u32>().is_err()
                && Role::Input.is_played_by(&Name::of(&cell(header.input)), columns))
        {
            continue;
        }
        if *holds_text.get_or_insert_with(|| is_text(&cell(header.input))) {
            let cells = header
                .names
                .iter()
                .enumerate()
                .map(|(index, name)| (name.clone(), Value::from(cell(index))));
            rows.add(&cells.collect())?;
            continue;
        }
        let parse = || -> Result<Option<Row>> {
            ensure!(
                header.swallowed_row(&record).is_none(),
                "a quote is left open, and swallows the rows after it; close or remove it"
            );
            let overflows = record
                .iter()
                .skip(header.names.len())
                .any(|cell| !cell.trim_ascii().is_empty());
            ensure!(
                !overflows,
                "it has {} cells under {} columns; is a separator inside a value unquoted?",
                record.len(),
                header.names.len()
            );
            let first = cell(0).trim().to_lowercase();
            ensure!(
                !["total", "totals", "sum", "grand total"].contains(&first.as_str()),
                "it is a row of totals, not a request; delete it"
            );
            let count =
                |index: Option<usize>| index.map_or(Ok(0), |index| token_count(&cell(index)));
            let inputs = header.beside_input.iter().chain([&header.input]);
            let row = Row {
                input: inputs
                    .map(|index| count(Some(*index)))
                    .sum::<Result<u32>>()?,
                output: count(header.output)?,
                cached: count(header.cached)?,
                session: header.session.map_or(0, |index| rows.session(&cell(index))),
                ..Row::default()
            };
            Ok((row.input > 0).then_some(row))
        };
        match parse().with_context(|| format!("line {line}"))? {
            None => rows.dataset.empty += 1,
            Some(row) => rows.push(row, header.time.map(cell).as_deref(), || {
                format!("line {line}")
            }),
        }
        rows.dataset.format = "CSV of lengths";
    }
}
