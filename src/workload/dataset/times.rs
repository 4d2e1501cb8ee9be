//! A trace's times, as numbers or as dates in the common spellings. Only the gaps between them matter.

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;

use super::rows::Dataset;
use super::sample::Entry;
use crate::domain::text;

const NAMED_MONTHS: [&str; 8] = [
    "%d %b %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%d %B %Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
    "%Y%m%d",
];
/// The years 2009 to 2064.
const SPREADSHEET_DAYS: std::ops::Range<f64> = 40_000.0..60_000.0;
const DAY_S: f64 = 86_400.0;
const CLOCKS: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"];

/// Reads one column. A date such as 01/02/2024 is kept in both readings until the column shows which is meant.
#[derive(Default)]
pub struct Times {
    month_first_impossible: bool,
    day_first_impossible: bool,
    example: Option<String>,
    /// The first row whose time is missing or unreadable.
    fault: Option<String>,
}

impl Times {
    /// Seconds from any fixed origin: with the day first where that is open, and with the month first. `place` names
    /// the row.
    pub fn read(&mut self, cell: Option<&str>, place: impl Fn() -> String) -> (f64, Option<f64>) {
        let seconds = cell.map_or_else(|| Err(anyhow!("it has no time")), |cell| self.parse(cell));
        seconds.unwrap_or_else(|error| {
            self.fault
                .get_or_insert_with(|| format!("{}: {error}", place()));
            (0.0, None)
        })
    }

    pub fn distrust(&mut self, reason: Option<String>) {
        self.fault = self.fault.take().or(reason);
    }

    /// Only a replay needs the times, so a fault in them costs the dataset its times and no more.
    pub fn settle(mut self, entries: &mut [Entry], dataset: &mut Dataset, in_ms: bool) {
        dataset.time_fault = self
            .fault
            .take()
            .or_else(|| Some(self.choose_order(entries).err()?.to_string()));
        let times = || entries.iter().map(|entry| entry.row.at_s);
        let is_near_whole = |number: f64, within: f64| (number - number.round()).abs() < within;
        // A spreadsheet counts days from 1900, and needs many decimals for a whole second.
        let could_be_days = times().all(|time| SPREADSHEET_DAYS.contains(&time))
            && times().any(|time| !is_near_whole(time * 1e3, 1e-4));
        let are_days = could_be_days && times().all(|time| is_near_whole(time * DAY_S, 0.05));
        dataset.remark(
            "times read as seconds, though they could be a spreadsheet's days; if so, save them as dates",
            entries.len() * usize::from(could_be_days && !are_days),
        );
        // In seconds, a number of twelve digits would be thousands of years off, so it counts in a finer unit.
        let first = times().next().unwrap_or(0.0);
        let finer = [(1e17, 1e9), (1e14, 1e6), (1e11, 1e3)]
            .into_iter()
            .find(|(from, _)| first >= *from);
        let per_second = finer.map_or(if in_ms { 1e3 } else { 1.0 }, |(_, per_second)| per_second);
        for Entry { row, .. } in entries {
            row.at_s = match dataset.time_fault {
                Some(_) => 0.0,
                None if are_days => (row.at_s * DAY_S).round(),
                None => row.at_s / per_second,
            };
        }
    }

    fn parse(&mut self, cell: &str) -> Result<(f64, Option<f64>)> {
        let cell = cell.trim();
        let unreadable = || {
            anyhow!(
                "`{}` is not a time; write a number, or a date such as 2024-03-01 18:15:46.5",
                text::excerpt(cell, 40)
            )
        };
        let (day_first, month_first) = readings(cell).ok_or_else(unreadable)?;
        self.day_first_impossible |= day_first.is_none();
        self.month_first_impossible |= month_first.is_none();
        if day_first != month_first {
            self.example.get_or_insert_with(|| cell.to_owned());
        }
        Ok((
            day_first.or(month_first).ok_or_else(unreadable)?,
            month_first,
        ))
    }

    fn choose_order(self, entries: &mut [Entry]) -> Result<()> {
        let Some(example) = self.example else {
            return Ok(());
        };
        let shift = |entry: &Entry| {
            entry
                .month_first_s
                .map_or(0.0, |time| time - entry.row.at_s)
        };
        match (self.day_first_impossible, self.month_first_impossible) {
            (true, true) => {
                bail!("its dates mix day/month and month/day; write them as 2024-03-01")
            }
            (true, false) => entries
                .iter_mut()
                .for_each(|entry| entry.row.at_s += shift(entry)),
            (false, false)
                if entries
                    .iter()
                    .any(|entry| (shift(entry) - shift(&entries[0])).abs() > 1.0) =>
            {
                bail!(
                    "`{example}` could be day/month or month/day, and the gaps differ; write dates as 2024-03-01"
                )
            }
            (false, _) => {}
        }
        Ok(())
    }
}

fn readings(cell: &str) -> Option<(Option<f64>, Option<f64>)> {
    let plain = cell
        .parse::<f64>()
        .ok()
        .or_else(|| cell.replacen(',', ".", 1).parse().ok())
        .filter(|number| number.is_finite());
    if let Some(seconds) =
        plain.or_else(|| Some(cell.parse::<Timestamp>().ok()?.as_duration().as_secs_f64()))
    {
        return Some((Some(seconds), Some(seconds)));
    }
    let cell = cell.trim_end_matches(" UTC").trim_end_matches(" +00:00");
    let hours_end = cell.find(':').unwrap_or(cell.len());
    let clock_start = if hours_end == cell.len() {
        hours_end
    } else {
        cell[..hours_end]
            .trim_end_matches(|c: char| c.is_ascii_digit())
            .len()
    };
    let (date, clock) = (
        cell[..clock_start].trim_end_matches([' ', 'T', 't', ',']),
        cell[clock_start..].replace(',', "."),
    );
    let time = if clock.is_empty() {
        Time::midnight()
    } else {
        CLOCKS
            .iter()
            .find_map(|format| Time::strptime(format, &clock).ok())?
    };
    let seconds = |date: Option<Date>| {
        Some(
            TimeZone::UTC
                .to_timestamp(date?.to_datetime(time))
                .ok()?
                .as_duration()
                .as_secs_f64(),
        )
    };

    let parts: Vec<&str> = date.split(['-', '/', '.']).map(str::trim).collect();
    let numbers: Option<Vec<i16>> = parts.iter().map(|part| part.parse().ok()).collect();
    let on = |year: i16, month: i16, day: i16| {
        Date::new(
            if year < 100 { year + 2000 } else { year },
            month.try_into().ok()?,
            day.try_into().ok()?,
        )
        .ok()
    };
    let (day_first, month_first) = match numbers.as_deref() {
        Some(&[year, month, day]) if parts[0].len() == 4 => {
            (on(year, month, day), on(year, month, day))
        }
        Some(&[first, second, year]) => (on(year, second, first), on(year, first, second)),
        _ if date.is_empty() && !clock.is_empty() => (on(0, 1, 1), on(0, 1, 1)),
        _ => {
            let named = NAMED_MONTHS
                .iter()
                .find_map(|format| Date::strptime(format, date).ok());
            (named, named)
        }
    };
    Some((seconds(day_first), seconds(month_first)))
}
