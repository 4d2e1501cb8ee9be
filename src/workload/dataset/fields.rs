//! The columns and fields of a log, under the names and in the spellings that people use.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};

use crate::domain::text;
use crate::workload::Columns;
use crate::workload::budget::MOST_TOKENS;

/// Logs wrap a request and its usage in a few objects, such as `response.body.usage`.
const DEEPEST: usize = 4;

/// Letter case, spaces and punctuation do not matter in a name.
fn bare(name: &str) -> String {
    name.chars()
        .filter(|c| c.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

/// What a row of lengths can give.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Input,
    Output,
    Time,
    Session,
    Cached,
}

impl Role {
    pub const ALL: [(Role, &str); 5] = [
        (Role::Input, "input"),
        (Role::Output, "output"),
        (Role::Time, "time"),
        (Role::Session, "session"),
        (Role::Cached, "cached"),
    ];

    pub fn named(self, columns: &Columns) -> Option<&str> {
        [
            &columns.input,
            &columns.output,
            &columns.time,
            &columns.session,
            &columns.cached,
        ][self as usize]
            .as_deref()
    }

    fn usual_names(self) -> std::str::Split<'static, char> {
        match self {
            Role::Input => "contexttokens requesttokens inputtokens prompttokens inputlength inputlen promptlen promptlength isl input",
            Role::Output => "generatedtokens responsetokens outputtokens completiontokens outputlength outputlen osl output",
            Role::Time => "timestamp time arrivaltime arrivals arrival datetime starttime createdat created",
            Role::Session => "sessionid conversationid threadid chatid session xsessionid",
            Role::Cached => "cachedtokens prompttokensdetailscachedtokens inputtokensdetailscachedtokens cachedprompttokens cachedinputtokens numcachedtokens cachereadtokens cachereadinputtokens promptcachehittokens",
        }
        .split(' ')
    }

    /// Of several columns of times, the lowest is the request's: `timestamp`, then its arrival, then its record's own.
    pub fn time_rank(name: &str) -> u8 {
        match bare(name).as_str() {
            "timestamp" => 0,
            "starttime" | "createdat" | "created" => 2,
            _ => 1,
        }
    }

    /// Whether a column of this name plays the role. It may have been flattened, as in `usage.prompt_tokens`.
    pub fn is_played_by(self, name: &str, columns: &Columns) -> bool {
        match self.named(columns) {
            Some(named) => bare(named) == bare(name),
            None => {
                let name = bare(name);
                self.usual_names()
                    .any(|usual| usual == name.strip_prefix("usage").unwrap_or(&name))
            }
        }
    }
}

pub struct Field<'a> {
    /// Both are bare.
    path: String,
    name: String,
    pub value: &'a Value,
}

impl Field<'_> {
    /// A name such as `input` or `answer` leaves open whether it holds a count or the words.
    pub fn is_named_as_count(&self) -> bool {
        ["token", "len"].iter().any(|part| self.name.contains(part))
            || ["isl", "osl"].contains(&self.name.as_str())
    }
}

/// An object's fields and those of the objects in it, the outermost first.
pub struct Fields<'a>(Vec<Field<'a>>);

impl<'a> Fields<'a> {
    pub fn of(object: &'a Map<String, Value>) -> Fields<'a> {
        let (mut fields, mut level) = (Vec::new(), vec![(String::new(), object)]);
        for _ in 0..DEEPEST {
            for (above, object) in std::mem::take(&mut level) {
                for (key, value) in object {
                    let name = bare(key);
                    let path = format!("{above}{name}");
                    level.extend(value.as_object().map(|inner| (path.clone(), inner)));
                    fields.push(Field { path, name, value });
                }
            }
        }
        Fields(fields)
    }

    /// `name` is bare. A null counts as absent.
    pub fn get(&self, name: &str) -> Option<&'a Value> {
        self.0
            .iter()
            .find(|field| field.name == name && !field.value.is_null())
            .map(|field| field.value)
    }

    /// The tokens of the prompt that the count in `input` leaves out.
    pub fn beside_input(&self, input: &Field) -> Result<u32> {
        let beside = self.0.iter().filter(|field| {
            field.name.starts_with("cache") && is_beside_input(&input.name, &field.name)
        });
        beside.map(|field| count_in(Some(field.value))).sum()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|field| field.name == name)
    }

    pub fn playing(&self, role: Role, columns: &Columns) -> Option<&Field<'a>> {
        let named = role.named(columns).map(bare);
        let plays = |field: &&Field| match &named {
            Some(named) => field.path == *named || field.name == *named,
            // A name as short as `input` means a length only at the top or in the usage, and not in a price or a request.
            None if ["input", "output", "time"].contains(&field.name.as_str())
                && !["", "usage"].contains(&field.path.trim_end_matches(&field.name)) =>
            {
                false
            }
            None => {
                !field.value.is_object()
                    && !field.value.is_array()
                    && role.usual_names().any(|usual| usual == field.name)
            }
        };
        let is_telling = |field: &&Field| {
            role == Role::Time
                || field.value.is_number()
                || field.is_named_as_count() && !field.value.is_null()
        };
        let mut playing = self.0.iter().filter(plays);
        playing.clone().find(is_telling).or(playing.next())
    }
}

/// Anthropic's `input_tokens` leaves out what was read from the cache or written to it, and these say how much.
pub fn is_beside_input(input: &str, name: &str) -> bool {
    let ends = |name: &str, end: &str| bare(name).trim_start_matches("usage") == end;
    ends(input, "inputtokens")
        && (ends(name, "cachereadinputtokens") || ends(name, "cachecreationinputtokens"))
}

/// Whether it is words, and not a count that is mistyped.
pub fn is_text(cell: &str) -> bool {
    let is_in_numbers = |c: char| c.is_ascii_digit() || c.is_whitespace() || ",.'_+-".contains(c);
    token_count(cell).is_err() && !cell.chars().all(is_in_numbers)
}

pub fn count_in(value: Option<&Value>) -> Result<u32> {
    match value {
        Some(Value::String(text)) => token_count(text),
        Some(Value::Number(number)) => match number.as_f64() {
            Some(count) if count.fract() == 0.0 => token_count(&format!("{count}")),
            _ => bail!("{number} is not a count of tokens"),
        },
        None | Some(Value::Null) => Ok(0),
        Some(_) => bail!("a count of tokens must be a number"),
    }
}

/// A token count as people write it. An empty cell is 0.
pub fn token_count(cell: &str) -> Result<u32> {
    let cell = cell.trim();
    if let Ok(count @ ..=MOST_TOKENS) = cell.parse::<u32>() {
        return Ok(count);
    }
    // A count is whole, so a mark before three digits groups thousands, and a mark before other zeros is a decimal point.
    let groups: Vec<&str> = cell
        .trim_start_matches('+')
        .split([',', '.', ' ', '\'', '_', '\u{a0}', '\u{202f}'])
        .collect();
    let groups = match groups.split_last() {
        Some((last, rest))
            if !rest.is_empty() && last.len() != 3 && last.bytes().all(|digit| digit == b'0') =>
        {
            rest
        }
        _ => &groups[..],
    };
    ensure!(
        !(groups.len() == 2 && groups[1] == "000" && cell.contains('.')),
        "`{cell}` could be {} or {}000; write counts without a point",
        groups[0],
        groups[0]
    );
    let grouped = groups.len() == 1
        || (groups[0].len() <= 3
            && !groups[0].starts_with('0')
            && groups[1..].iter().all(|group| group.len() == 3));
    let scientific = || {
        cell.parse::<f64>()
            .ok()
            .filter(|n| cell.contains(['e', 'E']) && n.fract() == 0.0 && *n >= 0.0)
            .map(|n| n as u32)
    };
    let whole = if grouped {
        groups.concat().parse::<u32>().ok()
    } else {
        None
    };
    match whole.or_else(scientific) {
        _ if ["", "-", "na", "n/a", "null", "nan"].contains(&cell.to_lowercase().as_str()) => Ok(0),
        Some(count @ ..=MOST_TOKENS) => Ok(count),
        _ => bail!("`{}` is not a count of tokens", text::excerpt(cell, 40)),
    }
}
