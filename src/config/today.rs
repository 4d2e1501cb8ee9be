//! How the model is served today: a command, a script, a `vllm serve --config` file, or a Kubernetes or Compose file.
//! Nothing in them is ever run.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use indexmap::IndexMap;
use regex::{Captures, Regex};

use super::node::{Kind, Node, read_text};
use super::read_flags::{Reader, from_groups, item_words, read_flags};
use super::secret_signs::is_secret;
use super::secrets::Secrets;
use crate::domain::Flags;
use crate::vllm::{command_line, flags, variables};

#[derive(Default)]
pub struct Today {
    pub model: Option<String>,
    /// Without what servetune sets itself, and without secrets.
    pub flags: Flags,
    /// vLLM's own variables.
    pub env: IndexMap<String, String>,
}

const SHELL_SIGNS: [&str; 9] = [">", ">>", "2>", "2>&1", "&>", "&", "&&", "|", ";"];

/// Where vLLM's own words begin: after its program, or else after its image.
fn own_words(words: &[String]) -> Option<usize> {
    let is_image = |place: &usize| {
        let is_value = *place > 0
            && ["--name", "-v", "--volume", "-e", "--env"].contains(&words[place - 1].as_str());
        words[*place].contains("vllm")
            && words[*place].contains(['/', ':'])
            && !words[*place].starts_with('-')
            && !is_value
    };
    let image = || {
        (super::container::engine(words)?.len()..words.len())
            .find(is_image)
            .map(|place| place + 1)
    };
    command_line::program_length(words).or_else(image)
}

/// The words of each line of a script.
fn lines(text: &str, place: &Node) -> Vec<Vec<String>> {
    let joined = text
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace("\\\n", " ");
    let words = |line: &str| place.with(Kind::Scalar(line.into())).words().ok();
    // A quoted value may span lines, and then only the whole can be read.
    let each: Option<Vec<Vec<String>>> = joined.lines().map(words).collect();
    each.unwrap_or_else(|| Vec::from_iter(words(&joined)))
}

/// The first container that runs vLLM, as a script: its variables, and then its command.
fn container(node: &Node) -> Option<Vec<Vec<String>>> {
    let entries = match &node.kind {
        Kind::Map(entries) => entries,
        Kind::List(items) => return items.iter().find_map(container),
        Kind::Scalar(_) => return None,
    };
    let get = |key: &str| {
        entries
            .iter()
            .find(|(name, _)| name == key)
            .map(|(_, node)| node)
    };
    let words = |node: &Node| match &node.kind {
        Kind::List(items) => items
            .iter()
            .filter_map(|item| item_words(item).ok())
            .flatten()
            .collect(),
        _ => node.words().unwrap_or_default(),
    };
    let command: Vec<String> = ["entrypoint", "command", "args"]
        .into_iter()
        .filter_map(get)
        .flat_map(words)
        .collect();
    let scripted = command.iter().map(|word| lines(word, node)).find(|lines| {
        lines
            .iter()
            .any(|line| line.len() > 1 && own_words(line).is_some())
    });
    let mut script = match (scripted, get("image").and_then(|image| image.text().ok())) {
        (Some(script), Some(_)) => script,
        (_, Some(_)) if own_words(&command).is_some() => vec![command],
        (_, Some(image)) if image.contains("vllm") && !command.is_empty() => {
            vec![[vec!["serve".to_owned()], command].concat()]
        }
        _ => return entries.iter().find_map(|(_, node)| container(node)),
    };
    let assignments = match get("env").or(get("environment")).map(Node::json) {
        Some(serde_json::Value::Object(map)) => map
            .iter()
            .map(|(name, value)| format!("{name}={}", flags::word(value)))
            .collect(),
        Some(serde_json::Value::Array(items)) => {
            let named = |item: &serde_json::Value| {
                Some(format!(
                    "{}={}",
                    item["name"].as_str()?,
                    flags::word(item.get("value")?)
                ))
            };
            items
                .iter()
                .filter_map(|item| item.as_str().map(str::to_owned).or(named(item)))
                .collect()
        }
        _ => Vec::new(),
    };
    script.insert(0, assignments);
    Some(script)
}

/// With the script's or the container's own variables and defaults filled in. Any other reference is left for the run to expand.
fn expand(word: &str, assigned: &IndexMap<String, String>) -> String {
    static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\}|\((\w+)\))").expect("the pattern is valid")
    });
    let value = |found: &Captures| {
        let name = found
            .get(1)
            .or(found.get(2))
            .or(found.get(4))
            .map_or("", |name| name.as_str());
        let default = found
            .get(3)
            .map(|text| text.as_str())
            .filter(|text| !is_secret(name, text));
        assigned
            .get(name)
            .map(String::as_str)
            .or(default)
            .unwrap_or(&found[0])
            .to_owned()
    };
    REFERENCE.replace_all(word, value).into_owned()
}

fn from_script(script: &[Vec<String>], place: &Node) -> Result<(Flags, IndexMap<String, String>)> {
    let found = script
        .iter()
        .enumerate()
        .find_map(|(line, words)| Some((line, own_words(words)?)));
    let first = script.iter().position(|words| !words.is_empty());
    let is_bare = |line: &usize| {
        script[*line]
            .iter()
            .take(2)
            .any(|word| word.starts_with('-'))
    };
    let Some((line, begin)) = found.or(first.filter(is_bare).map(|line| (line, 0))) else {
        return Err(place.error("found neither a file nor a `vllm serve` command; give the command in quotes, or a script, config, Kubernetes or Compose file"));
    };
    let before = script[..line]
        .iter()
        .flatten()
        .chain(&script[line][..begin]);
    let mut assigned = IndexMap::<String, String>::new();
    for (name, value) in before
        .filter_map(|word| word.split_once('='))
        .filter(|(name, value)| !is_secret(name, value))
    {
        assigned.insert(name.to_owned(), expand(value, &assigned));
    }
    // Some scripts put each flag on a line of its own without a backslash, as YAML would fold them.
    let continued = script[line + 1..]
        .iter()
        .take_while(|words| words.first().is_some_and(|word| word.starts_with("--")));
    let words = script[line][begin..].iter().chain(continued.flatten());
    let words: Vec<String> = words
        .take_while(|word| !SHELL_SIGNS.contains(&word.as_str()) && !word.starts_with('>'))
        .map(|word| expand(word, &assigned))
        .collect();
    let (leading, groups) = command_line::split(&words);
    assigned.retain(|name, _| variables::is_own(name));
    Ok((
        read_flags(&from_groups(place, leading.first(), groups))?,
        assigned,
    ))
}

impl Today {
    /// `given` is a file's path, or else the command itself.
    pub fn read(given: &str) -> Result<Today> {
        let (path, place) = (Path::new(given), Node::parse("{}", "--baseline")?);
        let text = if path.is_file() {
            read_text(path)?
        } else {
            given.to_owned()
        };
        let is_yaml = path.is_file()
            && path.extension().is_some_and(|ending| {
                ["yaml", "yml", "json"]
                    .iter()
                    .any(|it| ending.eq_ignore_ascii_case(it))
            });
        let (mut config, mut script) = (None, lines(&text, &place));
        if is_yaml {
            let documents = text
                .split("\n---")
                .map(|document| Node::parse(document, given))
                .collect::<Result<Vec<_>>>()?;
            let is_manifest = |node: &Node| {
                ["kind", "services"]
                    .iter()
                    .any(|key| node.json().get(key).is_some())
            };
            match documents.iter().find_map(container) {
                Some(found) => script = found,
                None if documents.iter().any(is_manifest) => bail!(
                    "{given}: no container in it runs vLLM with arguments; give the command itself"
                ),
                None => (config, script) = (Some(given.to_owned()), vec![vec!["serve".to_owned()]]),
            }
        }
        let (typed, env) = from_script(&script, &place)?;
        let mut reader = Reader {
            dir: Path::new("."),
            secrets: &mut Secrets::default(),
            warnings: &mut Vec::new(),
        };
        let mut flags = reader.resolve(config, vec![typed])?;
        Ok(Today {
            model: flags.shift_remove("model").map(|model| flags::word(&model)),
            flags,
            env,
        })
    }
}
