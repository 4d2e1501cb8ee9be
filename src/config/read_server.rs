//! The `server` and `slurm` sections.

use std::path::Path;

use anyhow::Result;
use indexmap::IndexMap;

use super::file::{self, Server};
use super::flag_values::overlay;
use super::node::locate;
use super::node::{Kind, Node};
use super::read_flags::{Reader, read_flags};
use super::secret_signs::{assigned_secret, is_harmless};
use super::secrets::{Scope, Secrets};
use super::sweep::{Endpoint, Slurm, Target};
use super::values::At;
use super::{read_command, references};
use crate::domain::{EngineName, Flags};
use crate::engine::variables;

/// A folder's full path, or else the name as typed.
pub fn locate_model(model: &str, dir: &Path) -> String {
    let path = locate(model, dir);
    if path.exists() {
        path.to_string_lossy().into_owned()
    } else {
        model.to_owned()
    }
}

pub fn variable(name: &str, node: &Node) -> Result<String> {
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return Err(node.error(format!(
            "`{name}` is not the name of an environment variable"
        )));
    }
    match &node.kind {
        // vLLM reads its switches with int().
        Kind::Scalar(serde_json::Value::Bool(on)) if variables::is_own(name) => {
            Ok(u8::from(*on).to_string())
        }
        _ => node.text().and_then(|text| {
            if text.contains('\0') {
                Err(node.error("a variable cannot hold a NUL byte"))
            } else {
                Ok(text)
            }
        }),
    }
}

/// With the flags that stood in the command.
pub fn target(
    server: &At<Server>,
    engine: EngineName,
    dir: &Path,
    secrets: &mut Secrets,
    scope: Scope,
) -> Result<(Target, Flags)> {
    let ways = ["command", "simulate", "url"];
    if let Some(first) = ways
        .iter()
        .position(|way| server.node.any_of(&[way]).is_some())
    {
        let reason = format!(
            "this cannot be combined with `{}`; keep one of command, simulate and url",
            ways[first]
        );
        server.node.refuse(&ways[first + 1..], &reason)?;
    }
    if let Some(url) = &server.url {
        let of_a_start = [
            "args",
            "config",
            "env",
            "gpus",
            "share-gpus",
            "stop-command",
        ];
        server.node.refuse(
            &of_a_start,
            "this has no effect on a server that is already running; remove it, or remove `url`",
        )?;
        return Ok((
            Target::Url(endpoint(server, url, dir, secrets)?),
            Flags::new(),
        ));
    }
    let of_a_url = [
        "backends",
        "headers",
        "ca-cert",
        "reset-cache",
        "api-key-env",
        "gpus-per-replica",
    ];
    server
        .node
        .refuse(&of_a_url, "this applies only to `server.url`")?;
    if let Some(profile) = &server.simulate {
        let name = match profile.switch() {
            Ok(true) => "h100-8b".to_owned(),
            _ => profile.text()?.to_lowercase(),
        };
        return Ok((Target::Simulate(name), Flags::new()));
    }
    let (mut words, flags) = match &server.command {
        Some(node) => read_command::command(engine.engine(), node, dir, secrets, scope)?,
        None => (
            engine
                .engine()
                .contract()
                .program
                .map(str::to_owned)
                .to_vec(),
            Flags::new(),
        ),
    };
    let stop_words = match &server.stop_command {
        Some(node) => Some(read_command::side_command(node, dir, secrets, scope)?),
        None => super::container::removal(&mut words),
    };
    Ok((Target::Command { words, stop_words }, flags))
}

fn address(url: &Node, typed: String) -> Result<String> {
    let full = if typed.contains("://") {
        typed
    } else {
        format!("http://{typed}")
    };
    let parsed = reqwest::Url::parse(&full)
        .ok()
        .filter(|parsed| ["http", "https"].contains(&parsed.scheme()));
    let parsed = parsed.ok_or_else(|| url.error("expected a URL such as http://127.0.0.1:8000"))?;
    if !parsed.username().is_empty() || parsed.password().is_some() || parsed.query().is_some() {
        return Err(url.error(
            "the URL is stored with the results, so it may hold no password or query; \
             use `api-key-env` or `headers`",
        ));
    }
    Ok(full)
}

fn backends(node: &Node) -> Result<Vec<String>> {
    const MOST: usize = 256;
    let words = node.words()?;
    let typed = words
        .iter()
        .flat_map(|word| word.split(','))
        .filter(|word| !word.is_empty());
    let all = typed.map(|word| address(node, word.trim_end_matches('/').to_owned()));
    let all: Vec<String> = all.collect::<Result<_>>()?;
    if !(1..=MOST).contains(&all.len()) {
        return Err(node.error(format!("expected the URLs of 1 to {MOST} replicas")));
    }
    match (1..all.len()).find(|place| all[..*place].contains(&all[*place])) {
        Some(place) => Err(node.error(format!("{} is listed twice", all[place]))),
        None => Ok(all),
    }
}

fn endpoint(server: &Server, url: &Node, dir: &Path, secrets: &mut Secrets) -> Result<Endpoint> {
    let mut headers = IndexMap::new();
    for (name, node) in server
        .headers
        .as_deref()
        .map_or(Ok(&[][..]), Node::entries)?
    {
        let mut value = node.text()?;
        if reqwest::header::HeaderName::try_from(name).is_err()
            || reqwest::header::HeaderValue::try_from(&value).is_err()
        {
            return Err(node.error(
                "a header's name may hold only letters, digits and dashes, and its \
                     value no line break",
            ));
        } else if references::names(&value).next().is_none() && !is_harmless(name, &value) {
            value = secrets.keep_as(&format!("header-{name}"), &value);
        }
        references::needed(&value)
            .iter()
            .for_each(|name| secrets.need(name));
        headers.insert(name.clone(), value);
    }
    let is_name = |text: &str| {
        text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && !text.chars().any(|c| c.is_ascii_lowercase())
            || std::env::var_os(text).is_some()
    };
    let api_key_env = server.api_key_env.as_ref().map(|node| {
        let name = node.text()?.trim_matches(['$', '{', '}']).to_owned();
        // The value is not quoted back, in case it is the key itself.
        if is_name(&name) {
            Ok(name)
        } else {
            Err(node.error(
                "expected the name of a variable, such as OPENAI_API_KEY, and not the key itself",
            ))
        }
    });
    let api_key_env = api_key_env.transpose()?;
    api_key_env.iter().for_each(|name| secrets.need(name));
    Ok(Endpoint {
        url: address(url, url.text()?)?,
        backends: server
            .backends
            .as_deref()
            .map(backends)
            .transpose()?
            .unwrap_or_default(),
        api_key_env,
        headers,
        ca_cert: server.ca_cert.as_ref().map(|path| locate(path, dir)),
        reset_cache: server.reset_cache.unwrap_or(false),
        gpus_per_replica: server.gpus_per_replica.map(|it| it.0),
    })
}

/// The `args` of each of `servers`, over the command's own flags, over `config`.
pub fn base_flags(
    config: Option<String>,
    in_command: Flags,
    servers: &[&At<Server>],
    reader: &mut Reader,
) -> Result<Flags> {
    let mut layers = vec![in_command];
    for args in servers.iter().filter_map(|server| server.args.as_deref()) {
        layers.push(read_flags(reader.engine.engine(), args)?);
    }
    let mut flags = Flags::new();
    overlay(&mut flags, &reader.resolve(config, layers)?);
    Ok(flags)
}

/// A null removes a variable. Secrets go to all servers under their own names, so that of one server gets another name.
pub fn add_env(
    env: &mut IndexMap<String, String>,
    server: &Server,
    is_shared: bool,
    secrets: &mut Secrets,
) -> Result<()> {
    for (name, node) in server.env.as_deref().map_or(Ok(&[][..]), Node::entries)? {
        if node.is_null() {
            env.shift_remove(name);
            continue;
        } else if variables::DEVICES.contains(&name.as_str()) {
            return Err(
                node.error("servetune sets this for each server; list the GPUs as `server.gpus`")
            );
        }
        let value = variable(name, node)?;
        if is_harmless(name, &value) {
            env.insert(name.clone(), value);
        } else if is_shared {
            secrets.keep_or_need(name, value);
        } else {
            env.insert(name.clone(), secrets.keep_as(name, &value));
        }
    }
    Ok(())
}

pub fn slurm(given: &file::Slurm, secrets: &mut Secrets) -> Result<Slurm> {
    let mut storable = |node: Option<&Node>, are_words: bool| -> Result<Vec<String>> {
        let Some(node) = node else {
            return Ok(Vec::new());
        };
        let texts = match node.kind {
            Kind::List(_) => node.words()?,
            _ => vec![node.text()?],
        };
        if let Some(name) = texts.iter().find_map(|text| assigned_secret(text)) {
            return Err(node.error(format!(
                "this is stored with the results; move {name} to `server.env`, where \
                 it is kept secret"
            )));
        }
        let texts = if are_words { node.words()? } else { texts };
        Ok(texts
            .iter()
            .map(|text| secrets.keep_from_word(text, Scope::AllServers))
            .collect())
    };
    let named = [
        ("partition", given.partition.as_ref()),
        ("account", given.account.as_ref()),
        ("time", given.time.as_deref()),
    ];
    let named = named
        .into_iter()
        .filter_map(|(key, value)| Some(format!("--{key}={}", value?)));
    Ok(Slurm {
        sbatch_args: named
            .chain(storable(given.sbatch_args.as_deref(), true)?)
            .collect(),
        max_jobs: given.max_jobs.map_or(8, |it| it.0 as usize),
        setup: storable(given.setup.as_deref(), false)?,
    })
}
