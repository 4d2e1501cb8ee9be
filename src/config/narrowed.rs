//! The user's sweep file, narrowed to some candidates on one kind of GPU.

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::hardware::Hardware;
use super::node::{Node, canonical_key, locate, read_text};
use super::read_sweep::with_assignments;
use super::secrets::for_each_text;
use super::sweep::Sweep;
use super::yaml_text;
use crate::domain::{Candidate, mask};

/// The keys whose value may be a path that does not look like one.
const PATHS: [&str; 6] = [
    "model",
    "dataset",
    "tokenizer",
    "config",
    "baseline-file",
    "warm-start",
];

fn entry(candidate: &Candidate) -> Value {
    let mut settings = candidate.swept.clone();
    settings.shift_remove("label");
    settings.extend(
        candidate
            .server
            .clone()
            .map(|name| ("server".to_owned(), name.into())),
    );
    settings.extend(candidate.flags.clone());
    settings
        .into_iter()
        .map(|(key, value)| {
            (
                key,
                if value.is_array() {
                    json!([value])
                } else {
                    value
                },
            )
        })
        .collect()
}

fn take(map: &mut Map<String, Value>, key: &str) -> Option<Value> {
    let typed = map
        .keys()
        .find(|typed| canonical_key(typed) == key)?
        .clone();
    map.shift_remove(&typed)
}

/// It can stand in any folder, and holds no secret. `sweep` is what `file` and `assignments` were read as.
pub fn narrowed(
    sweep: &Sweep,
    (file, assignments): (&Path, &[String]),
    hardware: &Hardware,
    candidates: &[&Candidate],
) -> Result<String> {
    let root = with_assignments(
        Node::parse(&read_text(file)?, &file.display().to_string())?,
        assignments,
    )?;
    let mut top = root.json().as_object().cloned().unwrap_or_default();
    top.retain(|key, _| {
        !["sweep", "auto", "baseline"].contains(&canonical_key(key).as_str())
            && !key.starts_with("x-")
    });
    if let Some(Value::Object(mut servers)) = take(&mut top, "servers") {
        servers.retain(|name, _| candidates.iter().any(|it| it.server.as_ref() == Some(name)));
        top.insert("servers".to_owned(), servers.into());
    }
    let mut server = take(&mut top, "server")
        .and_then(|it| it.as_object().cloned())
        .unwrap_or_default();
    let declared =
        take(&mut server, "hardware").filter(|_| sweep.hardware.as_ref() == Some(hardware));
    let count = candidates.iter().map(|it| it.gpus()).max();
    let mut machine = declared
        .and_then(|it| it.as_object().cloned())
        .unwrap_or_default();
    for (key, value) in [("gpu", json!(hardware.gpu)), ("count", json!(count))] {
        take(&mut machine, key);
        machine.insert(key.to_owned(), value);
    }
    server.insert("hardware".to_owned(), machine.into());
    top.insert("server".to_owned(), server.into());
    top.insert(
        "sweep".to_owned(),
        candidates.iter().map(|it| entry(it)).collect(),
    );

    let (mut whole, secrets) = (Value::Object(top), sweep.secrets.variables());
    for_each_text("", &mut whole, &mut |key, text| {
        for (name, value) in secrets
            .iter()
            .filter(|(_, value)| value.len() >= 4 || value == text)
            .cloned()
            .collect::<Vec<_>>()
        {
            *text = text.replace(&value, &format!("${{{name}}}"));
        }
        *text = mask::masked(text);
        let is_path = PATHS.contains(&canonical_key(key).as_str())
            || text.starts_with("./")
            || text.starts_with("../");
        let path = locate(text, &sweep.dir);
        if is_path && path.exists() {
            *text = path.to_string_lossy().into_owned();
        }
    });
    Ok(yaml_text::printable(&serde_saphyr::to_string(&whole)?))
}
