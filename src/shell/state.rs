//! What is known at one point of a script, and what is not.
//!
//! Where only running the script could tell a value, the text holds a marker in its place: one private-use character,
//! which names a `Doubt`. Markers pass through variables and nested scripts like any other text. A variable that nothing
//! sets stands as `${NAME}`.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Result, ensure};
use brush_parser::ast::CompoundCommand;
use indexmap::{IndexMap, IndexSet};

const FIRST_MARKER: u32 = 0xF_0000;
const MOST_MARKERS: usize = 0xFFFE;
/// Bytes that a script may expand to and copy. A long real one takes a few million.
const MOST_WORK: usize = 100 << 20;
/// What a word or a variable costs beside its bytes.
pub(super) const ITEM_WORK: usize = 64;

/// What a script can see of the machine or the container that runs it.
pub trait Surroundings {
    fn variable(&self, name: &str) -> Option<String>;
    fn file(&self, path: &Path) -> Option<String>;
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    pub origin: Rc<str>,
    /// 0 outside a file.
    pub line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => f.write_str(&self.origin),
            line => write!(f, "{}, line {line}", self.origin),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Doubt {
    pub place: Place,
    pub cause: String,
    /// Whether it stands for a single value, and not for words that may or may not be there.
    pub is_value: bool,
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.cause)
    }
}

/// A program that the script may run.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub words: Vec<String>,
    /// The variables that the script exports to it.
    pub env: IndexMap<String, String>,
    pub dir: PathBuf,
    pub place: Place,
    /// The marker of something before it that may have set any variable.
    pub unseen: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Variable {
    /// One for a scalar, and none once it is unset.
    pub values: Vec<String>,
    pub is_exported: bool,
}

/// The positional parameters are kept as an array of this name. It is absent where nobody has told them.
pub(super) const ARGUMENTS: &str = "@";

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct State {
    pub variables: IndexMap<String, Variable>,
    pub dir: PathBuf,
    pub exports_all: bool,
    pub unseen: String,
    /// After `exit`, `return` or `break`.
    pub has_left: bool,
}

/// Where a path that has left goes on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Jump {
    Return,
    Break,
    Continue,
}

pub struct Shell {
    pub(super) surroundings: Rc<dyn Surroundings>,
    /// What `local` has hidden in the functions under way.
    pub(super) hidden: Vec<(String, Option<Variable>)>,
    pub(super) state: State,
    pub(super) jumps: Vec<(Jump, State)>,
    pub(super) functions: HashMap<String, (Rc<CompoundCommand>, Rc<str>)>,
    pub(super) place: Place,
    /// Whether the text being read is a file, whose own lines count.
    pub(super) counts_lines: bool,
    pub(super) script: PathBuf,
    pub(super) depth: usize,
    work: usize,
    doubts: Vec<Doubt>,
    pub calls: Vec<Call>,
    /// Variables that nothing sets, whose defaults were taken.
    pub defaulted: IndexSet<String>,
    /// Files that the script writes, so that what they hold now says nothing.
    pub written: IndexSet<PathBuf>,
}

impl Shell {
    pub fn new(surroundings: Rc<dyn Surroundings>, place: Place, dir: &Path) -> Shell {
        Shell {
            surroundings,
            hidden: Vec::new(),
            state: State {
                dir: dir.to_owned(),
                ..State::default()
            },
            jumps: Vec::new(),
            functions: HashMap::new(),
            place,
            counts_lines: false,
            script: PathBuf::new(),
            depth: 0,
            work: 0,
            doubts: Vec::new(),
            calls: Vec::new(),
            defaulted: IndexSet::new(),
            written: IndexSet::new(),
        }
    }

    /// Has `run` begin afresh in other surroundings, such as a container's. Markers keep their meaning.
    pub fn within<T>(
        &mut self,
        surroundings: Rc<dyn Surroundings>,
        dir: &Path,
        run: impl FnOnce(&mut Shell) -> Result<T>,
    ) -> Result<T> {
        let fresh = State {
            dir: dir.to_owned(),
            ..State::default()
        };
        let outer = (
            std::mem::replace(&mut self.surroundings, surroundings),
            std::mem::replace(&mut self.state, fresh),
            std::mem::take(&mut self.functions),
        );
        let outcome = run(self);
        (self.surroundings, self.state, self.functions) = outer;
        outcome
    }

    /// Says where the text that follows stands.
    pub fn move_to(&mut self, place: Place) {
        self.place = place;
    }

    pub fn export(&mut self, name: &str, value: String) {
        let variable = Variable {
            values: vec![value],
            is_exported: true,
        };
        self.state.variables.insert(name.to_owned(), variable);
    }

    /// Every variable that is set, with the items of an array joined by spaces.
    pub fn variables(&self) -> impl Iterator<Item = (&str, String)> {
        let all = self.state.variables.iter();
        all.filter(|(name, variable)| *name != ARGUMENTS && !variable.values.is_empty())
            .map(|(name, variable)| (name.as_str(), variable.values.join(" ")))
    }

    /// A marker for something that cannot be known here.
    pub fn doubt(&mut self, cause: String, is_value: bool) -> String {
        if self.doubts.len() < MOST_MARKERS {
            self.doubts.push(Doubt {
                place: self.place.clone(),
                cause,
                is_value,
            });
        }
        char::from_u32(FIRST_MARKER + self.doubts.len() as u32 - 1)
            .into_iter()
            .collect()
    }

    pub fn doubts_in(&self, text: &str) -> impl Iterator<Item = &Doubt> {
        text.chars().filter_map(|sign| {
            self.doubts
                .get(u32::from(sign).checked_sub(FIRST_MARKER)? as usize)
        })
    }

    pub(super) fn is_known(&self, text: &str) -> bool {
        !text.contains("${") && self.doubts_in(text).next().is_none()
    }

    pub(super) fn spend(&mut self, work: usize) -> Result<()> {
        self.work += work;
        ensure!(
            self.work <= MOST_WORK,
            "{}: the script expands to more than {} MiB",
            self.place,
            MOST_WORK >> 20
        );
        Ok(())
    }

    pub(super) fn copy_state(&mut self) -> Result<State> {
        let values = self.state.variables.values().flat_map(|it| &it.values);
        let bytes: usize = values.map(|value| value.len() + ITEM_WORK).sum();
        self.spend(bytes + ITEM_WORK * (1 + self.state.variables.len()))?;
        Ok(self.state.clone())
    }

    /// `None` if nothing sets it. The script's own `unset` gives an empty list.
    pub(super) fn values(&self, name: &str) -> Option<Vec<String>> {
        match self.state.variables.get(name) {
            Some(variable) => Some(variable.values.clone()),
            None if name == "PWD" => Some(vec![self.state.dir.display().to_string()]),
            None => self.surroundings.variable(name).map(|value| vec![value]),
        }
    }

    pub(super) fn set(&mut self, name: &str, values: Vec<String>) {
        let is_exported = self.state.exports_all && name != ARGUMENTS;
        let variable = self.state.variables.entry(name.to_owned()).or_default();
        variable.values = values;
        variable.is_exported |= is_exported;
    }

    /// Joins another path to the present one. A variable on which they differ becomes a doubt.
    pub(super) fn merge(&mut self, other: State) {
        if other.has_left {
            return;
        } else if self.state.has_left {
            return self.state = other;
        }
        let names = self.state.variables.keys().chain(other.variables.keys());
        let names: IndexSet<String> = names.cloned().collect();
        for name in names {
            let sides = [&self.state, &other].map(|state| state.variables.get(&name).cloned());
            if sides[0] == sides[1] {
                continue;
            }
            let [own, others] = sides.map(Option::unwrap_or_default);
            let is_value = own
                .values
                .iter()
                .chain(&others.values)
                .all(|value| !value.starts_with('-') && !value.contains(char::is_whitespace));
            let cause = format!(
                "{name} is set under a condition that only running the script could decide"
            );
            let marker = self.doubt(cause, is_value);
            let is_exported = own.is_exported || others.is_exported;
            let (mut values, others) = if own.values.is_empty() {
                (others.values, own.values)
            } else {
                (own.values, others.values)
            };
            let last = values.len().max(1) - 1;
            values.resize(last + 1, String::new());
            for (place, value) in values.iter_mut().enumerate() {
                if place == last || others.get(place) != Some(value) {
                    *value += &marker;
                }
            }
            self.state.variables.insert(
                name,
                Variable {
                    values,
                    is_exported,
                },
            );
        }
        if self.state.unseen.is_empty() {
            self.state.unseen = other.unseen;
        }
    }
}
