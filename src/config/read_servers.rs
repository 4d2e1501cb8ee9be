//! `servers`: each is laid over `server`, and has candidates of its own.

use anyhow::Result;
use indexmap::IndexMap;

use super::candidates::slug;
use super::file::{File, Server};
use super::node::{Kind, Node, canonical_key};
use super::read_flags::{Reader, read_flags};
use super::read_server::{self, locate_model};
use super::secrets::Scope;
use super::sweep::Target;
use super::values::At;
use crate::domain::{Candidate, EngineName, text};
use crate::engine::{self, Engine, Role};

const MOST_SERVERS: usize = 16;
const LONGEST_NAME: usize = 32;
/// The keys that say how one engine is started, and so are not taken over by another.
const OF_AN_ENGINE: [&str; 4] = ["command", "stop-command", "config", "image"];

/// How one server is started.
pub struct Start {
    pub target: Target,
    pub image: Option<String>,
    /// The server's name and engine, and the model, flags and variables that all of its candidates begin with.
    pub base: Candidate,
    /// The flags and variables that its own entry sets or removes.
    pub own_keys: Vec<String>,
}

fn own_keys(own: &At<Server>, engine: &dyn Engine) -> Result<Vec<String>> {
    let mut keys = Vec::new();
    if let Some(args) = own.args.as_deref() {
        keys.extend(read_flags(engine, args)?.into_keys());
        if let Some(flag) = keys
            .iter()
            .find(|it| matches!(engine.role(it), Role::Secret(_)))
        {
            return Err(args.error(format!(
                "`{flag}` is the same for all servers; move it to `server.args`"
            )));
        }
    }
    let variables = own.env.as_deref().map_or(Ok(&[][..]), Node::entries)?;
    keys.extend(variables.iter().map(|(name, _)| format!("env.{name}")));
    Ok(keys)
}

/// By its key, or else by its command.
fn engine_of(server: &At<Server>) -> Result<Option<EngineName>> {
    let words = server.command.as_deref().map(Node::words).transpose()?;
    let started = words.and_then(|words| engine::started_by(&words));
    match (server.engine, started) {
        (Some(named), Some((started, _))) if named != started => Err(server.node.error(format!(
            "`command` starts {started}, and `engine` names {named}"
        ))),
        (named, started) => Ok(named.or(started.map(|(engine, _)| engine))),
    }
}

/// All keys of `own` and those of `shared` that it inherits. `args` and `env` are laid over each other later.
fn merged(shared: &At<Server>, own: &At<Server>, is_same_engine: bool) -> Result<At<Server>> {
    let entries = |server: &At<Server>| server.node.entries().unwrap_or_default().to_vec();
    let (mut all, own_entries) = (entries(shared), entries(own));
    all.retain(|(key, _)| {
        let key = canonical_key(key);
        // A stop command belongs to its command.
        let is_replaced = |(other, _): &(String, Node)| {
            [key.as_str(), key.trim_start_matches("stop-")].contains(&&*canonical_key(other))
        };
        !own_entries.iter().any(is_replaced)
            && (is_same_engine || !OF_AN_ENGINE.contains(&key.as_str()))
    });
    all.extend(own_entries);
    At::read(own.node.with(Kind::Map(all)))
}

/// `layers` from the lowest up, and `whole` is all of them together.
fn start(
    file: &File,
    whole: &At<Server>,
    layers: &[&At<Server>],
    reader: &mut Reader,
) -> Result<Start> {
    let scope = match layers {
        [_] => Scope::AllServers,
        _ => Scope::OneServer,
    };
    let (target, in_command) =
        read_server::target(whole, reader.engine, reader.dir, reader.secrets, scope)?;
    let mut env = IndexMap::new();
    for (place, layer) in layers.iter().enumerate() {
        read_server::add_env(&mut env, layer, place == 0, reader.secrets)?;
    }
    let mut flags = read_server::base_flags(whole.config.clone(), in_command, layers, reader)?;
    let configured = flags.shift_remove("model").map(|model| text::word(&model));
    let model = file.model.clone().or(configured);
    Ok(Start {
        target,
        image: whole.image.clone(),
        own_keys: Vec::new(),
        base: Candidate {
            model: model
                .map(|it| locate_model(it.trim(), reader.dir))
                .unwrap_or_default(),
            engine: reader.engine,
            flags,
            env,
            ..Candidate::default()
        },
    })
}

/// Without `servers`, there is one that has no name.
pub fn starts(file: &File, shared: &At<Server>, reader: &mut Reader) -> Result<Vec<Start>> {
    let usual = engine_of(shared)?.unwrap_or_default();
    let Some(servers) = &file.servers else {
        reader.engine = usual;
        return Ok(vec![start(file, shared, &[shared], reader)?]);
    };
    if !(1..=MOST_SERVERS).contains(&servers.len()) {
        return Err(servers
            .node
            .expected(&format!("1 to {MOST_SERVERS} servers by name")));
    }
    let mut starts: Vec<Start> = Vec::new();
    for (name, own) in servers.iter() {
        let is_taken = |it: &Start| {
            it.base
                .server
                .as_ref()
                .is_some_and(|it| it.eq_ignore_ascii_case(name))
        };
        if slug(name) != *name
            || !(1..=LONGEST_NAME).contains(&name.len())
            || name == "baseline"
            || starts.iter().any(is_taken)
        {
            return Err(own.node.error(format!(
                "a server needs a name of its own, of up to {LONGEST_NAME} letters, digits, dots and dashes, and not `baseline`"
            )));
        }
        for (key, node) in own.node.entries()? {
            let key = canonical_key(key);
            if !OF_AN_ENGINE.contains(&key.as_str())
                && !["engine", "args", "env"].contains(&key.as_str())
            {
                return Err(node.error("this is the same for all servers; move it under `server`"));
            }
        }
        reader.engine = engine_of(own)?.unwrap_or(usual);
        let whole = merged(shared, own, reader.engine == usual)?;
        let mut start = start(file, &whole, &[shared, own], reader)?;
        start.base.server = Some(name.clone());
        start.own_keys = own_keys(own, reader.engine.engine())?;
        starts.push(start);
    }
    Ok(starts)
}
