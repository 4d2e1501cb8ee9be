//! The columns and fields of a log, under the names and in the spellings that people use.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};

use crate::domain::text;
use crate::workload::Columns;
use crate::workload::budget::MOST_TOKENS;

/// Logs wrap a request and its usage in a few objects, such as `response.body.usage`.
const DEEPEST: usize = 4;

/// Letter case, spaces and punctuation do not matter in a name, nor does more of it than any real one has.
fn bare(name: &str) -> String {
    let letters = name.chars().take(100).filter(|c| c.is_alphanumeric());
    letters.flat_map(char::to_lowercase).collect()
}

/// Of a column or a field. `usage.prompt_tokens` is the same whether it is nested or has been flattened.
#[derive(Clone, Default)]
pub struct Name {
    /// All that stands before `own`, and the last part of that. All three are bare.
    above: String,
    parent: String,
    own: String,
}

impl Name {
    pub fn of(column: &str) -> Name {
        let name = Name::default().inner(column);
        match name
            .own
            .strip_prefix("usage")
            .filter(|_| name.above.is_empty())
        {
            Some(own) => Name::default().inner("usage").inner(own),
            None => name,
        }
    }

    fn inner(&self, key: &str) -> Name {
        let (between, own) = key.rsplit_once('.').unwrap_or(("", key));
        let parent = between.rsplit('.').next().filter(|part| !part.is_empty());
        Name {
            above: bare(&[&self.above, &self.own, between].concat()),
            parent: parent.map_or_else(|| self.own.clone(), bare),
            own: bare(own),
        }
    }

    pub fn is_at_top_or_in_usage(&self) -> bool {
        ["", "usage", "usagedetails"].contains(&self.above.as_str())
    }

    /// Whether this counts prompt tokens that `input` leaves out, as Anthropic, Bedrock and Langfuse do with the cache's.
    pub fn is_beside(&self, input: &Name) -> bool {
        let own = self.own.as_str();
        let of_cache = [
            "cachereadinputtokens",
            "cachecreationinputtokens",
            "cachewriteinputtokens",
        ]
        .contains(&own);
        self.above == input.above
            && match input.own.as_str() {
                // OpenTelemetry's count has them all.
                "inputtokens" => of_cache && !self.above.ends_with("genaiusage"),
                "input" => of_cache || own == "inputcachedtokens",
                _ => false,
            }
    }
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
            Role::Cached => "cachedtokens prompttokensdetailscachedtokens inputtokensdetailscachedtokens inputcachedtokens cachedprompttokens cachedinputtokens numcachedtokens cachereadtokens cachereadinputtokens promptcachehittokens",
        }
        .split(' ')
    }

    /// Of several columns of times, the lowest is the request's: `timestamp`, then its arrival, then its record's own.
    pub fn time_rank(name: &Name) -> u8 {
        match name.own.as_str() {
            "timestamp" => 0,
            "starttime" | "createdat" | "created" => 2,
            _ => 1,
        }
    }

    pub fn is_played_by(self, name: &Name, columns: &Columns) -> bool {
        let is = |above: &str, whole: &str| whole.strip_prefix(above) == Some(&name.own);
        match self.named(columns).map(bare) {
            Some(named) => is("", &named) || is(&name.above, &named),
            // A name as short as `input` means a length only there, and not in a price or a request.
            None if ["input", "output", "time"].contains(&name.own.as_str())
                && !name.is_at_top_or_in_usage() =>
            {
                false
            }
            None => self
                .usual_names()
                .any(|usual| is("", usual) || is(&name.parent, usual)),
        }
    }
}

pub struct Field<'a> {
    name: Name,
    pub value: &'a Value,
}

impl Field<'_> {
    /// A name such as `input` or `answer` leaves open whether it holds a count or the words.
    pub fn is_named_as_count(&self) -> bool {
        ["token", "len"]
            .iter()
            .any(|part| self.name.own.contains(part))
            || ["isl", "osl"].contains(&self.name.own.as_str())
    }
}

/// An object's fields and those of the objects in it, the outermost first.
pub struct Fields<'a>(Vec<Field<'a>>);

impl<'a> Fields<'a> {
    pub fn of(object: &'a Map<String, Value>) -> Fields<'a> {
        let (mut fields, mut level) = (Vec::new(), vec![(Name::default(), object)]);
        for _ in 0..DEEPEST {
            for (above, object) in std::mem::take(&mut level) {
                for (key, value) in object {
                    let name = above.inner(key);
                    level.extend(value.as_object().map(|inner| (name.clone(), inner)));
                    fields.push(Field { name, value });
                }
            }
        }
        Fields(fields)
    }

    /// `name` is bare. A null counts as absent.
    pub fn get(&self, name: &str) -> Option<&'a Value> {
        self.0
            .iter()
            .find(|field| field.name.own == name && !field.value.is_null())
            .map(|field| field.value)
    }

    /// The tokens of the prompt that the count in `input` leaves out.
    pub fn beside_input(&self, input: &Field) -> Result<u32> {
        let beside = self
            .0
            .iter()
            .filter(|field| field.name.is_beside(&input.name));
        beside.map(|field| count_in(Some(field.value))).sum()
    }

    /// The field `name` in the same object as `other`.
    pub fn beside(&self, name: &str, other: &str) -> Option<&'a Value> {
        let named = |name: &str| self.0.iter().find(|field| field.name.own == name);
        let (field, other) = (named(name)?, named(other)?);
        (field.name.above == other.name.above).then_some(field.value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|field| field.name.own == name)
    }

    pub fn playing(&self, role: Role, columns: &Columns) -> Option<&Field<'a>> {
        let is_named = role.named(columns).is_some();
        let plays = |field: &&Field| {
            (is_named || !(field.value.is_object() || field.value.is_array()))
                && role.is_played_by(&field.name, columns)
        };
        let rank = |field: &&Field| match role {
            _ if field.value.is_null() || field.value == "" => u8::MAX,
            Role::Time => Role::time_rank(&field.name),
            Role::Session => 0,
            _ => u8::from(!field.value.is_number() && !field.is_named_as_count()),
        };
        self.0.iter().filter(plays).min_by_key(rank)
    }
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
        _ if ["", "-", "na", "n/a", "null", "nan", "\\n"]
            .contains(&cell.to_lowercase().as_str()) =>
        {
            Ok(0)
        }
        Some(count @ ..=MOST_TOKENS) => Ok(count),
        _ => bail!("`{}` is not a count of tokens", text::excerpt(cell, 40)),
    }
}
