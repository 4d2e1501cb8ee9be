//! What a deployment file can say, and the places in its text that may say it.

use std::ops::Range;
use std::sync::LazyLock;

use indexmap::{IndexMap, IndexSet};
use regex::Regex;
use serde_json::Value;

use super::edit::{Edit, line, pattern};
use crate::config::Today;
use crate::config::units::count;
use crate::domain::{Candidate, EngineName, Flags, text};
use crate::engine::vllm::command_line;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Setting {
    Model,
    Flag(String),
    Variable(String),
    Gpus,
    Replicas,
}

pub type Settings = IndexMap<Setting, Value>;

static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"-{0,2}[A-Za-z_][\w.+-]*"));
static NUMBER: LazyLock<Regex> = LazyLock::new(|| pattern(r"\b\d[\w.]*"));

/// Flags have the names that they have in a file, which are the engine's own.
pub fn of_candidate(candidate: &Candidate) -> Settings {
    let flags = candidate.engine().spelled(&candidate.flags).into_iter();
    let flags = flags.map(|(name, value)| (Setting::Flag(name), value));
    let variables = candidate
        .env
        .iter()
        .map(|(name, value)| (Setting::Variable(name.clone()), value.as_str().into()));
    flags.chain(variables).collect()
}

pub fn of_file(today: &Today) -> Settings {
    let mut all = of_candidate(&Candidate {
        env: today.env.clone(),
        ..today.candidate()
    });
    all.insert(Setting::Model, today.model.clone().into());
    all.insert(Setting::Gpus, today.gpus.into());
    all.insert(Setting::Replicas, today.replicas.into());
    all.retain(|_, value| !value.is_null());
    all
}

/// A flag and its values, as words of a command.
pub fn words(flag: &str, value: &Value) -> Vec<String> {
    command_line::words(&Flags::from([(flag.to_owned(), value.clone())]))
}

/// What each engine that has such a flag calls it.
fn own_names(typed: &str) -> IndexSet<String> {
    let of = |engine: EngineName| {
        let (name, negated) = engine.engine().resolve(typed);
        let known = engine
            .engine()
            .is_known(&name)
            .then(|| (name, (!negated).into()));
        engine
            .engine()
            .spelled(&Flags::from_iter(known))
            .into_keys()
    };
    EngineName::ALL.into_iter().flat_map(of).collect()
}

/// Each word that may be a flag, with its setting's name.
pub fn flags_in(text: &str) -> impl Iterator<Item = (Range<usize>, String)> {
    let is_code = |start: usize| !text[line(text, start).start..start].contains('#');
    let all = WORD
        .find_iter(text)
        .filter(move |word| is_code(word.start()));
    // Without dashes it is a key of a config file.
    let all = all.filter(|word| {
        word.as_str().starts_with('-')
            || text[word.end()..]
                .trim_start_matches(['"', '\''])
                .starts_with(':')
    });
    all.flat_map(|word| {
        own_names(word.as_str())
            .into_iter()
            .map(move |name| (word.range(), name))
    })
}

impl Setting {
    /// Where its name stands.
    pub fn places(&self, text: &str) -> Vec<Range<usize>> {
        match self {
            Setting::Flag(name) => flags_in(text)
                .filter(|(_, own)| own == name)
                .map(|(range, _)| range)
                .collect(),
            Setting::Variable(name) => WORD
                .find_iter(text)
                .filter(|word| word.as_str() == name)
                .map(|word| word.range())
                .collect(),
            _ => Vec::new(),
        }
    }

    /// What the user has to do to give it this value.
    pub fn instruction(&self, value: &Value) -> String {
        match (self, value) {
            (Setting::Flag(name), Value::Null) => format!("remove --{name}"),
            (Setting::Flag(name), _) => format!(
                "give {}",
                text::shell_line(words(name, value).iter().map(String::as_str))
            ),
            (Setting::Variable(name), Value::Null) => format!("unset {name}"),
            (Setting::Variable(name), _) => format!(
                "set {name}={}",
                text::shell_line([text::word(value).as_str()])
            ),
            (Setting::Model, _) => format!("serve the model {}", text::word(value)),
            (Setting::Gpus, _) => format!(
                "give each replica {}",
                text::count(value.as_u64().unwrap_or(1) as usize, "GPU")
            ),
            (Setting::Replicas, _) => format!(
                "run {}",
                text::count(value.as_u64().unwrap_or(1) as usize, "replica")
            ),
        }
    }
}

/// One edit for each place at which `old` stands, however a number is spelled there.
pub fn replacements(text: &str, old: &Value, new: &Value) -> Vec<Edit> {
    let (word, new) = (text::word(old), text::word(new));
    let is_plain = |sign: char| sign.is_ascii_alphanumeric() || "-_./:+".contains(sign);
    let places: Vec<Range<usize>> = match old.as_f64() {
        _ if word.is_empty() || new.is_empty() || !new.chars().all(is_plain) => Vec::new(),
        Some(number) => {
            let is_equal = |typed: &str| {
                typed.parse() == Ok(number)
                    || count(typed).is_some_and(|it| Some(it) == old.as_u64())
            };
            NUMBER
                .find_iter(text)
                .filter(|it| is_equal(it.as_str()))
                .map(|it| it.range())
                .collect()
        }
        None => text
            .match_indices(&word)
            .map(|(at, _)| at..at + word.len())
            .collect(),
    };
    places
        .into_iter()
        .map(|range| Edit {
            range,
            new: new.clone(),
        })
        .collect()
}
