//! YAML as a tree in which every value knows where it was written.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_saphyr::{NonFiniteFloatPolicy, Spanned};

use crate::domain::text;
use crate::engine::DEFAULT;
use crate::shell::{self, Place};
use std::path::PathBuf;

const MOST_BYTES: u64 = 1 << 20;
const MOST_DEPTH: usize = 32;
const MOST_NODES: usize = 200_000;

/// Reads a hand-written file, of a size that such a file can have.
pub fn read_text(path: &Path) -> Result<String> {
    read_text_up_to(path, MOST_BYTES >> 20)
}

pub fn read_text_up_to(path: &Path, most_mib: u64) -> Result<String> {
    let read = || -> Result<String> {
        let mut text = String::new();
        DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(File::open(path)?)
            .take((most_mib << 20) + 1)
            .read_to_string(&mut text)?;
        ensure!(
            text.len() as u64 <= most_mib << 20,
            "it is larger than the limit of {most_mib} MiB; is it the right file?"
        );
        Ok(text)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Kind {
    Scalar(Value),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

impl Default for Kind {
    fn default() -> Kind {
        Kind::Scalar(Value::Null)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Node {
    pub kind: Kind,
    /// A file, or an option of the command line.
    origin: Rc<str>,
    /// For an entry of a map, the line of its key. 0 outside a file.
    line: u64,
    path: String,
}

enum Raw {
    Scalar(Value),
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Raw)>),
}

struct RawVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Raw, E> {
            Ok(Raw::Scalar(value.into()))
        }
    )*};
}

impl<'de> Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_str: &str);

    fn visit_f64<E>(self, value: f64) -> Result<Raw, E> {
        Ok(Raw::Scalar(if value.is_finite() {
            value.into()
        } else {
            value.to_string().into()
        }))
    }

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Scalar(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Raw, E> {
        Ok(Raw::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Raw::Map)
    }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Raw, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

/// Our keys ignore letter case, and the difference between `-` and `_`.
pub fn canonical_key(key: &str) -> String {
    key.trim()
        .trim_start_matches('-')
        .replace(['_', ' '], "-")
        .to_lowercase()
}

impl Node {
    pub fn parse(yaml: &str, origin: &str) -> Result<Node> {
        Node::parse_with(&super::folded::clean_commands(yaml), origin, true)
    }

    /// As YAML 1.1, in which `no` and `off` are false.
    pub fn parse_as_vllm_does(yaml: &str, origin: &str) -> Result<Node> {
        Node::parse_with(yaml, origin, false)
    }

    fn options(strict_booleans: bool) -> serde_saphyr::Options {
        serde_saphyr::options! {
            strict_booleans: strict_booleans,
            leading_zero_numbers_as_strings: true,
            non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
            // A snippet would print the lines around the error, secrets included.
            with_snippet: false,
            budget: serde_saphyr::budget! { max_depth: MOST_DEPTH, max_nodes: MOST_NODES, enforce_alias_anchor_ratio: false },
        }
    }

    fn parse_with(yaml: &str, origin: &str, strict_booleans: bool) -> Result<Node> {
        let raw = serde_saphyr::from_str_with_options(yaml, Node::options(strict_booleans))
            .map_err(|error| anyhow!("{origin}: not valid YAML: {error}"))?;
        Ok(Node::from_raw(raw, &origin.into(), 0, String::new()))
    }

    /// Each document of another tool's file.
    pub fn parse_documents(yaml: &str, origin: &str) -> Result<Vec<Node>> {
        let documents: Vec<Raw> =
            serde_saphyr::from_multiple_with_options(yaml, Node::options(true))
                .map_err(|error| anyhow!("{origin}: not valid YAML: {error}"))?;
        let node = |raw| Node::from_raw(raw, &origin.into(), 0, String::new());
        Ok(documents.into_iter().map(node).collect())
    }

    /// As kubectl does, for which `0755` is octal and `yes` is true.
    pub fn parse_manifests(yaml: &str, origin: &str) -> Result<Vec<Value>> {
        let mut options = Node::options(false);
        options.leading_zero_numbers_as_strings = false;
        options.legacy_octal_numbers = true;
        serde_saphyr::from_multiple_with_options(yaml, options)
            .map_err(|error| anyhow!("{origin}: not valid YAML: {error}"))
    }

    /// An empty value, for errors about what stands at a place in a script.
    pub fn at(place: &Place) -> Node {
        Node {
            kind: Kind::Scalar(Value::Null),
            origin: place.origin.clone(),
            line: place.line as u64,
            path: String::new(),
        }
    }

    pub fn place(&self) -> Place {
        Place {
            origin: self.origin.clone(),
            line: self.line as usize,
        }
    }

    /// The value under these keys, spelled exactly. A null counts as absent.
    pub fn find(&self, keys: &[&str]) -> Option<&Node> {
        let found = keys.iter().try_fold(self, |node, key| {
            let mut entries = node.entries().ok()?.iter();
            entries.find(|(name, _)| name == key).map(|(_, node)| node)
        });
        found.filter(|node| !node.is_null())
    }

    /// The first of these keys of ours that is given, however it is spelled. One without a value counts as absent.
    pub fn any_of(&self, keys: &[&str]) -> Option<&Node> {
        let given = || {
            self.entries()
                .unwrap_or_default()
                .iter()
                .filter(|(_, node)| !node.is_null())
        };
        keys.iter()
            .find_map(|key| Some(&given().find(|(typed, _)| canonical_key(typed) == *key)?.1))
    }

    /// Fails if any of these keys is given.
    pub fn refuse(&self, keys: &[&str], reason: &str) -> Result<()> {
        self.any_of(keys)
            .map_or(Ok(()), |node| Err(node.error(reason)))
    }

    pub fn text_at(&self, keys: &[&str]) -> Option<String> {
        self.find(keys)?.text().ok()
    }

    /// The items of the list under these keys, or none.
    pub fn list_at(&self, keys: &[&str]) -> &[Node] {
        match self.find(keys).map(|node| &node.kind) {
            Some(Kind::List(items)) => items,
            _ => &[],
        }
    }

    fn from_raw(raw: Raw, origin: &Rc<str>, line: u64, path: String) -> Node {
        let line_of = |location: serde_saphyr::Location| {
            if origin.starts_with("--") {
                0
            } else {
                location.line()
            }
        };
        let kind = match raw {
            Raw::Scalar(value) => Kind::Scalar(value),
            Raw::List(items) => Kind::List(
                items
                    .into_iter()
                    .map(|item| {
                        Node::from_raw(item.value, origin, line_of(item.defined), path.clone())
                    })
                    .collect(),
            ),
            Raw::Map(entries) => {
                let entry = |(key, value): (Spanned<String>, Raw)| {
                    let path = if path.is_empty() {
                        key.value.clone()
                    } else {
                        format!("{path}.{}", key.value)
                    };
                    (
                        key.value,
                        Node::from_raw(value, origin, line_of(key.defined), path),
                    )
                };
                Kind::Map(entries.into_iter().map(entry).collect())
            }
        };
        Node {
            kind,
            origin: origin.clone(),
            line,
            path,
        }
    }

    /// Another value, said to stand where this one does.
    pub fn with(&self, kind: Kind) -> Node {
        Node {
            kind,
            origin: self.origin.clone(),
            line: self.line,
            path: self.path.clone(),
        }
    }

    pub fn error(&self, message: impl fmt::Display) -> Error {
        let line = if self.line > 0 {
            format!(", line {}", self.line)
        } else {
            String::new()
        };
        let path = if self.path.is_empty() {
            String::new()
        } else {
            format!("{}: ", self.path)
        };
        anyhow!("{}{line}: {path}{message}", self.origin)
    }

    /// An error that says what was wanted and what was found.
    pub fn expected(&self, wanted: &str) -> Error {
        let found = match &self.kind {
            Kind::Scalar(Value::Null) => "nothing".to_owned(),
            Kind::Scalar(_) => format!("`{}`", text::excerpt(&self.text().unwrap_or_default(), 60)),
            Kind::List(_) => "a list".to_owned(),
            Kind::Map(_) => "a map".to_owned(),
        };
        self.error(format!("expected {wanted}, found {found}"))
    }

    pub fn is_null(&self) -> bool {
        matches!(self.kind, Kind::Scalar(Value::Null))
    }

    pub fn text(&self) -> Result<String> {
        match &self.kind {
            Kind::Scalar(value) if !value.is_null() => Ok(text::word(value)),
            _ => Err(self.expected("a single value")),
        }
    }

    /// Reads a single value with `read`, which returns `None` for anything but what `wanted` describes.
    pub fn read<T>(&self, wanted: &str, read: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        self.text()
            .ok()
            .and_then(|text| read(text.trim()))
            .ok_or_else(|| self.expected(wanted))
    }

    pub fn entries(&self) -> Result<&[(String, Node)]> {
        match &self.kind {
            Kind::Map(entries) => Ok(entries),
            Kind::Scalar(Value::Null) => Ok(&[]),
            _ => Err(self.expected("a map of `key: value` lines")),
        }
    }

    /// A list's items. One value is a list of one, and a string of numbers is a list of them.
    pub fn items(&self) -> Result<Vec<Node>> {
        let items = match &self.kind {
            Kind::List(items) => items.clone(),
            Kind::Scalar(Value::String(text)) => {
                let words: Vec<&str> = text
                    .split([' ', ',', '\t'])
                    .filter(|word| !word.is_empty())
                    .collect();
                let numeric = |word: &&str| {
                    word.trim_end_matches('%').parse::<f64>().is_ok() || text::size(word).is_some()
                };
                if words.len() < 2 || !words.iter().all(numeric) {
                    return Ok(vec![self.clone()]);
                } else if words.len() == 2
                    && !text.contains(' ')
                    && words[0].len() <= 2
                    && words[1].len() == 3
                    || words
                        .iter()
                        .any(|word| word.len() > 1 && word.starts_with('0') && !word.contains('.'))
                {
                    return Err(self.error(format!(
                        "`{text}` could be one number or several; write a list such as \
                         [128, 256], or a number without separators"
                    )));
                }
                words
                    .into_iter()
                    .map(|word| self.with(Kind::Scalar(word.into())))
                    .collect()
            }
            _ => vec![self.clone()],
        };
        if items.is_empty() {
            Err(self.error("the list is empty; give at least one value, or remove the key"))
        } else {
            Ok(items)
        }
    }

    /// A list of words, or one string that is split as a shell would split it.
    pub fn words(&self) -> Result<Vec<String>> {
        match &self.kind {
            Kind::List(items) => items.iter().map(Node::text).collect(),
            _ => shell::words(&self.text()?).map_err(|error| self.error(error)),
        }
    }

    pub fn json(&self) -> Value {
        match &self.kind {
            Kind::Scalar(value) => value.clone(),
            Kind::List(items) => items.iter().map(Node::json).collect(),
            Kind::Map(entries) => Value::Object(
                entries
                    .iter()
                    .map(|(key, node)| (key.clone(), node.json()))
                    .collect(),
            ),
        }
    }

    /// Applies one `--set KEY=VALUE`. `prepare` may first turn a value on the path into a map.
    pub fn set(
        &mut self,
        assignment: &str,
        prepare: &dyn Fn(&str, &mut Node) -> Result<()>,
    ) -> Result<()> {
        let Some((path, yaml)) = assignment
            .split_once('=')
            .filter(|(path, _)| !path.trim().is_empty())
        else {
            bail!("--set takes KEY=VALUE, such as --set workload.input-len=512");
        };
        let mut value = Node::parse(yaml, "--set")?;
        value.path = path.to_owned();
        let steps: Vec<&str> = path.trim().split('.').collect();
        ensure!(
            steps.len() <= MOST_DEPTH,
            "--set {path}: the path is too deep"
        );
        self.set_at(&steps, "", &value, prepare)
    }

    fn set_at(
        &mut self,
        steps: &[&str],
        parent: &str,
        value: &Node,
        prepare: &dyn Fn(&str, &mut Node) -> Result<()>,
    ) -> Result<()> {
        prepare(parent, self)?;
        if self.is_null() {
            self.kind = Kind::Map(Vec::new());
        }
        let entries = match &mut self.kind {
            Kind::Map(entries) => entries,
            Kind::List(items) => {
                return match steps[0]
                    .parse::<usize>()
                    .ok()
                    .map(|index| items.get_mut(index))
                {
                    Some(None) => Err(value.error("the list is not that long")),
                    Some(Some(item)) if steps.len() == 1 => {
                        *item = value.clone();
                        Ok(())
                    }
                    Some(Some(item)) => item.set_at(&steps[1..], parent, value, prepare),
                    None => items
                        .iter_mut()
                        .try_for_each(|item| item.set_at(steps, parent, value, prepare)),
                };
            }
            Kind::Scalar(_) => {
                return Err(value.error(format!(
                    "`{parent}` holds a single value, so it has no key `{}`",
                    steps[0]
                )));
            }
        };
        let same = |a: &str, b: &str| match parent {
            "env" | "extra-body" => a == b,
            "args" | "sweep" | "baseline" => DEFAULT.setting_name(a) == DEFAULT.setting_name(b),
            _ => canonical_key(a) == canonical_key(b),
        };
        // Swept keys such as `env.NAME`, vLLM's dotted flags and `p99.9-ttft` have dots of their own.
        let descends = entries
            .iter()
            .any(|(key, node)| same(key, steps[0]) && matches!(node.kind, Kind::Map(_)));
        let whole = if ["sweep", "args", "slo", "baseline"].contains(&parent) && !descends {
            steps.len()
        } else {
            1
        };
        let (key, rest) = (steps[..whole].join("."), &steps[whole..]);
        let place = entries
            .iter()
            .position(|(other, _)| same(other, &key))
            .unwrap_or_else(|| {
                entries.push((key.clone(), value.with(Kind::Scalar(Value::Null))));
                entries.len() - 1
            });
        if rest.is_empty() {
            entries[place] = (key, value.clone());
            return Ok(());
        }
        entries[place]
            .1
            .set_at(rest, &canonical_key(&key), value, prepare)
    }
}

/// A path as the sweep file means it.
pub fn locate(path: &str, dir: &Path) -> PathBuf {
    match path.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => dir.join(path).components().collect(),
    }
}
