//! Finds what servers get from this machine and not from the sweep: variables, and the files of local models.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use indexmap::IndexMap;
use serde_json::Value;

use super::tokenizer::model_files;
use crate::config::secret_signs::{is_harmless, is_secret};
use crate::config::{Inputs, Sweep, Target, container, references, value_digest};
use crate::domain::{Candidate, digest, mix};
use crate::engine::variables;

/// A folder with one of these holds a model or an adapter.
const DESCRIPTIONS: [&str; 3] = ["config.json", "params.json", "adapter_config.json"];
/// Of a larger file, only its length and this much of its middle count. That tells two checkpoints apart at once.
const SAMPLE_BYTES: u64 = 256 << 10;

fn exported(sweep: &Sweep, target: &Target) -> impl Iterator<Item = (String, String)> {
    let all = std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    all.filter(move |(name, _)| {
        let reaches =
            matches!(target, Target::Command { words, .. } if container::inherits(words, name));
        variables::affects_engine(name)
            && reaches
            && sweep.kubernetes.is_none()
            && sweep.secrets.names().all(|given| given != name)
    })
}

/// The variables of this process that a candidate's engine reads. One that may not be stored is a reference to itself.
pub fn inherited(sweep: &Sweep, candidate: &Candidate) -> IndexMap<String, String> {
    let is_overridden = |name: &String| {
        candidate.env.contains_key(name) || candidate.swept.contains_key(&format!("env.{name}"))
    };
    let storable = |(name, value): (String, String)| {
        let value = if is_harmless(&name, &value) {
            value
        } else {
            format!("${{{name}}}")
        };
        (name, value)
    };
    let mut found: IndexMap<_, _> = exported(sweep, sweep.target_of(candidate))
        .filter(|(name, _)| !is_overridden(name))
        .map(storable)
        .collect();
    found.sort_keys();
    found
}

fn file_digest(path: &Path) -> Option<u64> {
    let file = path.is_file().then(|| File::open(path).ok())??;
    let length = file.metadata().ok()?.len();
    let mut sample = vec![0; length.min(SAMPLE_BYTES) as usize];
    let middle = (length - sample.len() as u64) / 2;
    file.read_exact_at(&mut sample, middle).ok()?;
    Some(mix(digest(&sample), length))
}

/// `None` unless the path is a model's.
fn model_digest(path: &Path) -> Option<u64> {
    const ENDINGS: [&str; 7] = ["json", "safetensors", "bin", "pt", "gguf", "jinja", "model"];
    if path.extension().is_some_and(|ending| ending == "gguf") {
        return file_digest(path);
    }
    DESCRIPTIONS.iter().find(|name| path.join(name).is_file())?;
    let mut files: Vec<_> = path
        .read_dir()
        .ok()?
        .flatten()
        .map(|entry| entry.path())
        .collect();
    files.retain(|file| {
        ENDINGS
            .iter()
            .any(|ending| file.extension().is_some_and(|own| own == *ending))
    });
    files.sort();
    files
        .iter()
        .filter_map(|file| file_digest(file))
        .reduce(mix)
}

fn texts_in<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
    match value {
        Value::String(text) => found.push(text),
        Value::Array(items) => items.iter().for_each(|item| texts_in(item, found)),
        Value::Object(fields) => fields.values().for_each(|field| texts_in(field, found)),
        _ => {}
    }
}

pub fn inputs(sweep: &Sweep) -> Inputs {
    let (mut inputs, mut texts) = (Inputs::default(), Vec::new());
    if let Target::Url(_) = sweep.target {
        return inputs;
    }
    for candidate in &sweep.candidates {
        texts.extend(
            candidate
                .env
                .values()
                .chain([&candidate.model])
                .map(String::as_str),
        );
        candidate
            .flags
            .values()
            .for_each(|value| texts_in(value, &mut texts));
        if !inputs.models.contains_key(&candidate.model) {
            let commit = model_files(sweep, candidate, false).cached_commit();
            inputs
                .models
                .extend(commit.map(|commit| (candidate.model.clone(), commit)));
        }
    }
    texts.sort_unstable();
    texts.dedup();
    for text in &texts {
        // An adapter is given as NAME=PATH.
        let expanded = sweep.secrets.expand(text);
        let path = expanded.rsplit('=').next().filter(|path| !path.is_empty());
        let found = path.and_then(|path| model_digest(&sweep.dir.join(path)));
        inputs
            .models
            .extend(found.map(|found| ((*text).to_owned(), format!("{found:016x}"))));
    }
    let targets = || {
        sweep
            .servers
            .values()
            .map(|it| &it.target)
            .chain([&sweep.target])
    };
    for target in targets() {
        if let Target::Command { words, .. } = target {
            texts.extend(words.iter().map(String::as_str));
        }
    }
    // A key may be replaced at any time, and the server stays the same.
    let digest_of = |name: &str, value: &str| {
        if is_secret(name, value) {
            String::new()
        } else {
            value_digest(value)
        }
    };
    for name in texts.into_iter().flat_map(references::names) {
        let value = sweep.secrets.get(name).map(|value| digest_of(name, &value));
        inputs.values.insert(name.to_owned(), value);
    }
    let is_overridden = |name: &String| sweep.candidates.iter().all(|it| it.env.contains_key(name));
    let given = targets()
        .flat_map(|target| exported(sweep, target))
        .filter(|(name, _)| !is_overridden(name))
        .chain(sweep.secrets.variables());
    let settings = given.filter(|(name, value)| !is_secret(name, value));
    inputs.variables = settings
        .map(|(name, value)| (name, value_digest(&value)))
        .collect();
    let template = sweep
        .kubernetes
        .as_ref()
        .map(|it| it.template(&sweep.model));
    inputs.pod = template.and_then(Result::ok).map(|it| it.digest());
    inputs
}
