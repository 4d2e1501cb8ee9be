//! The `server` and `slurm` sections.

use std::path::Path;

use anyhow::Result;
use indexmap::IndexMap;

use super::flag_values::overlay;
use super::keys::{self, Section};
use super::node::locate;
use super::node::{Kind, Node};
use super::read_flags::{Reader, read_flags};
use super::secret_signs::{assigned_secret, is_harmless};
use super::secrets::Secrets;
use super::sweep::{Endpoint, Slurm, Target};
use super::{read_command, references};
use crate::domain::Flags;
use crate::vllm::flags;
use crate::vllm::variables;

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
pub fn target(server: &Section, dir: &Path, secrets: &mut Secrets) -> Result<(Target, Flags)> {
    let chosen: Vec<(&str, &Node)> = ["command", "simulate", "url"]
        .into_iter()
        .filter_map(|key| Some((key, server.get(key)?)))
        .collect();
    let misplaced = |keys: &[&str], reason: &str| {
        keys.iter()
            .find_map(|key| server.get(key))
            .map_or(Ok(()), |node| Err(node.error(reason)))
    };
    if let [(first, _), (_, second), ..] = chosen[..] {
        return Err(second.error(format!(
            "this cannot be combined with `{first}`; keep one of command, simulate and url"
        )));
    } else if let Some(url) = server.get("url") {
        misplaced(
            &[
                "args",
                "config",
                "env",
                "gpus",
                "share-gpus",
                "stop-command",
            ],
            "this has no effect on a server that is already running; remove it, or remove `url`",
        )?;
        return Ok((
            Target::Url(endpoint(server, url, dir, secrets)?),
            Flags::new(),
        ));
    }
    misplaced(
        &[
            "headers",
            "ca-cert",
            "reset-cache",
            "api-key-env",
            "gpus-per-replica",
        ],
        "this applies only to `server.url`",
    )?;
    if let Some(profile) = server.get("simulate") {
        let name = if profile.switch().is_ok_and(|on| on) {
            "h100-8b".to_owned()
        } else {
            profile.text()?.to_lowercase()
        };
        return Ok((Target::Simulate(name), Flags::new()));
    }
    let (mut words, flags) = server
        .read("command", |node| read_command::command(node, dir, secrets))?
        .unwrap_or_else(|| (vec!["vllm".to_owned(), "serve".to_owned()], Flags::new()));
    let stop_words = server.read("stop-command", |node| {
        read_command::side_command(node, dir, secrets)
    })?;
    let stop_words = stop_words.or_else(|| super::container::removal(&mut words));
    Ok((Target::Command { words, stop_words }, flags))
}

pub fn gpus_per_replica(server: &Section) -> Result<Option<u32>> {
    server.read("gpus-per-replica", |node| node.count(1..=4096))
}

fn endpoint(server: &Section, url: &Node, dir: &Path, secrets: &mut Secrets) -> Result<Endpoint> {
    let typed = url.text()?;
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
    let mut headers = IndexMap::new();
    for (name, node) in server.get("headers").map_or(Ok(&[][..]), Node::entries)? {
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
    let api_key_env = server.read("api-key-env", |node| {
        let name = node.text()?.trim_matches(['$', '{', '}']).to_owned();
        // The value is not quoted back, in case it is the key itself.
        if is_name(&name) {
            Ok(name)
        } else {
            Err(node.error(
                "expected the name of a variable, such as OPENAI_API_KEY, and not the key itself",
            ))
        }
    })?;
    api_key_env.iter().for_each(|name| secrets.need(name));
    Ok(Endpoint {
        url: full,
        api_key_env,
        headers,
        ca_cert: server.read("ca-cert", |node| Ok(locate(&node.text()?, dir)))?,
        reset_cache: server.read("reset-cache", Node::switch)?.unwrap_or(false),
        gpus_per_replica: gpus_per_replica(server)?,
    })
}

/// `args` over the command's own flags over `config`, and the model if any of them names one.
pub fn base_flags(
    server: &Section,
    in_command: Flags,
    reader: &mut Reader,
) -> Result<(Flags, Option<String>)> {
    let args = server.read("args", read_flags)?.unwrap_or_default();
    let mut flags = Flags::new();
    overlay(
        &mut flags,
        &reader.resolve(server.read("config", Node::text)?, vec![in_command, args])?,
    );
    let model = flags.shift_remove("model").map(|model| flags::word(&model));
    Ok((flags, model))
}

pub fn base_env(server: &Section, secrets: &mut Secrets) -> Result<IndexMap<String, String>> {
    let mut env = IndexMap::new();
    for (name, node) in server
        .get("env")
        .map_or(Ok(&[][..]), Node::entries)?
        .iter()
        .filter(|(_, node)| !node.is_null())
    {
        if variables::DEVICES.contains(&name.as_str()) {
            return Err(
                node.error("servetune sets this for each server; list the GPUs as `server.gpus`")
            );
        }
        let value = variable(name, node)?;
        if is_harmless(name, &value) {
            env.insert(name.clone(), value);
        } else {
            secrets.keep_or_need(name, value);
        }
    }
    Ok(env)
}

pub fn gpus(node: &Node) -> Result<Vec<String>> {
    let is_device = |text: &str| {
        text.parse::<u16>().is_ok() || text.starts_with("GPU-") || text.starts_with("MIG-")
    };
    let mut devices = Vec::new();
    for item in node.items()? {
        let device = item.read("a GPU's index or UUID", |text| {
            is_device(text).then(|| text.to_owned())
        })?;
        if devices.contains(&device) {
            return Err(item.error(format!("GPU {device} is listed twice")));
        }
        devices.push(device);
    }
    Ok(devices)
}

pub fn slurm(node: &Node, secrets: &mut Secrets) -> Result<Slurm> {
    let section = Section::new(
        Some(node).filter(|node| node.switch().is_err()),
        keys::SLURM,
    )?;
    let mut sbatch_args = Vec::new();
    for key in ["partition", "account"] {
        sbatch_args.extend(
            section
                .read(key, Node::text)?
                .map(|value| format!("--{key}={value}")),
        );
    }
    let time = section.read("time", |node| match node.text()? {
        // Slurm's own forms, in which a bare number is minutes.
        text if text.chars().all(|c| c.is_ascii_digit() || ":-".contains(c)) => Ok(text),
        _ => Ok((node.positive_duration()? / 60.0).ceil().to_string()),
    })?;
    sbatch_args.extend(time.map(|time| format!("--time={time}")));
    for node in ["sbatch-args", "setup"]
        .into_iter()
        .filter_map(|key| section.get(key))
    {
        let texts = node
            .json()
            .as_array()
            .cloned()
            .unwrap_or_else(|| vec![node.json()]);
        if let Some(name) = texts
            .iter()
            .find_map(|text| assigned_secret(&flags::word(text)))
        {
            return Err(node.error(format!(
                "this is stored with the results; move {name} to `server.env`, where \
                 it is kept secret"
            )));
        }
    }
    sbatch_args.extend(
        section
            .read("sbatch-args", Node::words)?
            .unwrap_or_default(),
    );
    let lines = |node: &Node| {
        if matches!(node.kind, Kind::List(_)) {
            node.words()
        } else {
            Ok(vec![node.text()?])
        }
    };
    let mut storable = |texts: Vec<String>| {
        texts
            .iter()
            .map(|text| secrets.keep_from_word(text))
            .collect()
    };
    Ok(Slurm {
        sbatch_args: storable(sbatch_args),
        max_jobs: section
            .read("max-jobs", |node| node.count(1..=10_000))?
            .unwrap_or(8) as usize,
        setup: storable(section.read("setup", lines)?.unwrap_or_default()),
    })
}
