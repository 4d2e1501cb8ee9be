//! The one reader of an engine's flags, wherever they stand: in `command`, `args`, a config file or `baseline`.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::flag_values::{overlay, setting};
use super::node::locate;
use super::node::{Kind, Node, read_text};
use super::secrets::Secrets;
use super::sweep::Access;
use crate::domain::text;
use crate::domain::{EngineName, Flags, mask};
use crate::engine::Group;
use crate::engine::Knob;
use crate::engine::Knob::MaxLen;
use crate::engine::Role;
use crate::engine::Takes;
use crate::engine::{self, DEFAULT, Engine};

/// One item of a Kubernetes or Compose list. People also write a flag and its value in one, or several flags.
pub fn item_words(item: &Node) -> Result<Vec<String>> {
    let text = item.text()?;
    let (name, rest) = text.split_at(text.find(['=', ' ']).unwrap_or(text.len()));
    let is_json = |value: &str| {
        serde_json::from_str::<Value>(value).is_ok_and(|it| it.is_object() || it.is_array())
    };
    let has_flag = |value: &str| {
        value
            .split(" --")
            .skip(1)
            .any(|next| next.starts_with(char::is_alphabetic))
    };
    match rest.strip_prefix('=') {
        _ if !name.starts_with('-') => Ok(vec![text]),
        Some(value) if is_json(value) || !(value.starts_with(['"', '\'']) || has_flag(value)) => {
            Ok(vec![text])
        }
        None if is_json(rest) => Ok(vec![name.to_owned(), rest.trim().to_owned()]),
        _ => item.words(),
    }
}

/// Flags written as a command line, as a map. The program and the model may stand in front.
pub fn as_map(node: &Node) -> Result<Node> {
    let words = match &node.kind {
        Kind::Map(_) | Kind::Scalar(Value::Null) => return Ok(node.clone()),
        Kind::List(items) => items
            .iter()
            .map(item_words)
            .collect::<Result<Vec<_>>>()?
            .concat(),
        Kind::Scalar(_) => node.words()?,
    };
    let flags_begin = words
        .iter()
        .position(|word| word.starts_with("--"))
        .unwrap_or(words.len());
    let program = engine::started_by(&words[..flags_begin]).map(|(_, length)| length);
    let (front, rest) = words.split_at(program.unwrap_or(0));
    let (leading, groups) = engine::split(rest);
    let is_shell = |word: &&String| {
        [">", ">>", "2>&1", "&>", "&", "&&", "|", ";", "-c"].contains(&word.as_str())
    };
    if let Some(word) = words.iter().find(is_shell) {
        return Err(node.error(format!(
            "`{word}` is for a shell, and none runs the server; keep only the engine's flags"
        )));
    }
    match &leading[..] {
        _ if front.iter().chain(&leading).any(|word| word.contains('=')) => {
            Err(node.error("variables go in `server.env`, not in front of the command"))
        }
        [] => Ok(from_groups(node, None, groups)),
        [model] if program.is_some() || !groups.is_empty() => Ok(from_groups(node, Some(model), groups)),
        _ => Err(node.error(
            format!("expected flags as typed after `vllm serve MODEL`, such as --{MaxLen} 4096, or a map of them"),
        )),
    }
}

/// A map that is said to stand where `node` does.
pub fn from_groups(node: &Node, model: Option<&String>, groups: Vec<Group>) -> Node {
    let model = model.map(|model| ("model".to_owned(), vec![model.clone()]));
    let scalar = |value: Value| node.with(Kind::Scalar(value));
    let entries = model.into_iter().chain(groups).map(|(name, values)| {
        let mut values: Vec<Node> = values
            .into_iter()
            .map(|value| scalar(value.into()))
            .collect();
        let value = match values.len() {
            0 => scalar(true.into()),
            1 => values.remove(0),
            _ => node.with(Kind::List(values)),
        };
        (name, value)
    });
    node.with(Kind::Map(without_repeats(entries)))
}

/// Of repeated flags the last wins, unless vLLM adds them up.
fn without_repeats(entries: impl IntoIterator<Item = (String, Node)>) -> Vec<(String, Node)> {
    let mut kept = indexmap::IndexMap::<String, (String, Node)>::new();
    for (typed, mut node) in entries {
        let name = DEFAULT.setting_name(&typed);
        if let Some((_, earlier)) = kept.shift_remove(&name)
            && (name.ends_with('+') || DEFAULT.takes(&name) == Some(Takes::Repeated))
        {
            let items = [earlier, node.clone()]
                .into_iter()
                .flat_map(|node| match node.kind {
                    Kind::List(items) => items,
                    _ => vec![node],
                });
            node = node.with(Kind::List(items.collect()));
        }
        kept.insert(name, (typed, node));
    }
    kept.into_values().collect()
}

pub fn read_flags(engine: &dyn Engine, node: &Node) -> Result<Flags> {
    let mut flags = Flags::new();
    for (typed, node) in as_map(node)?.entries()? {
        let (name, value) = setting(engine, typed, node)?;
        if flags
            .insert(name.clone(), value.clone())
            .is_some_and(|earlier| earlier != value)
        {
            return Err(node.error(format!(
                "`{name}` is set twice, to different values; keep one"
            )));
        }
    }
    Ok(flags)
}

/// What reading flags needs, and what it yields beside them.
pub struct Reader<'a> {
    pub engine: EngineName,
    pub dir: &'a Path,
    pub secrets: &'a mut Secrets,
    pub access: &'a mut Access,
    pub warnings: &'a mut Vec<String>,
}

impl Reader<'_> {
    /// The flags that `vllm serve --config` takes from a file.
    pub fn config_file(&mut self, text: &str, path: &Path) -> Result<Flags> {
        let file = Node::parse_as_vllm_does(text, &path.display().to_string())?;
        let mut entries = Vec::new();
        for (key, node) in file.entries()? {
            match (&node.kind, key.split_once('=')) {
                (Kind::Scalar(Value::Bool(false)), _) if key.starts_with("enable") => self.warnings.push(format!(
                    "vLLM ignores `{key}: false` in {}, so servetune does too; to turn it off, write `no-{key}: true`",
                    path.display()
                )),
                (Kind::Scalar(Value::Bool(false)), _) => {}
                (Kind::List(items), _) if items.is_empty() => {}
                (Kind::Scalar(Value::Bool(true)), Some((name, value))) => {
                    entries.push((name.to_owned(), node.with(Kind::Scalar(value.into()))))
                }
                _ => entries.push((key.clone(), node.clone())),
            }
        }
        read_flags(
            self.engine.engine(),
            &file.with(Kind::Map(without_repeats(entries))),
        )
    }

    /// `layers` from the lowest up, over the config file that is given or that they name. What says how the server is reached
    /// goes to `access`, and secrets to `secrets`. A null is kept, to remove the flag from whatever these are laid over.
    pub fn resolve(&mut self, config: Option<String>, mut layers: Vec<Flags>) -> Result<Flags> {
        let named = layers
            .iter_mut()
            .filter_map(|layer| layer.shift_remove("config"));
        if let Some(path) = config.or(named.fold(None, |_, path| Some(text::word(&path)))) {
            let path = locate(&path, self.dir);
            layers.insert(0, self.config_file(&read_text(&path)?, &path)?);
        }
        let mut merged = Flags::new();
        for layer in &layers {
            overlay(&mut merged, layer);
        }
        let removed = layers
            .pop()
            .into_iter()
            .flatten()
            .filter(|(_, value)| value.is_null());
        merged.extend(removed);
        // Under `servers`, one engine's credential may stand in the arguments of all.
        let role = |flag: &str| {
            let mut all = EngineName::ALL.into_iter().map(|it| it.engine().role(flag));
            all.find(|role| role.is_secret())
                .unwrap_or(self.engine.engine().role(flag))
        };
        for (flag, value) in &mut merged {
            if let Role::Credential(variable) = role(flag)
                && !value.is_null()
            {
                let given = text::word(value);
                if !given.starts_with('$') {
                    mask::add(&given);
                }
                *value = format!("${{{variable}}}").into();
            }
        }
        let engine = self.engine.engine();
        let about_access = merged.extract_if(.., |flag, _| role(flag).is_about_access());
        overlay(&mut self.access.flags, &about_access.collect());
        self.access.keys = match merged.get(Knob::ApiKey.key()) {
            Some(Value::Array(keys)) => keys.len(),
            Some(Value::Null) | None => self.access.keys,
            Some(_) => 1,
        };
        for (flag, value) in merged.extract_if(.., |flag, _| engine.role(flag).is_secret()) {
            if let Role::Secret(variable) = engine.role(&flag)
                && !value.is_null()
                && !value.is_boolean()
            {
                self.secrets
                    .keep_or_need(variable, text::word(value.get(0).unwrap_or(&value)));
            }
        }
        Ok(merged)
    }
}
