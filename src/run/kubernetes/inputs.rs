//! What a pod needs from the submitter's machine: the traffic, the files beside the sweep, and secrets.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, BufWriter};
use std::path::{Path, PathBuf};

use anyhow::Result;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::manifest::HOME;
use super::mirror::{Stretch, files, files_in};
use super::protocol::Assignment;
use crate::config::secrets::for_each_text;
use crate::config::{Sweep, locate, references};
use crate::domain::Job;
use crate::engine::Knob;
use crate::run::Workspace;
use crate::workload::Workload;
use crate::workload::dataset::Dataset;

/// Below `HOME`.
pub const RUN_FOLDER: &str = "run";
const DATASETS: &str = "datasets.json.gz";
/// A larger file or folder is a model's weights, which the pod must have by itself.
const MOST_BYTES: u64 = 256 << 20;
const MOST_FILES: usize = 1000;

/// As they were fitted here, so that every pod sends the same requests, and none holds a GPU while it counts tokens.
pub fn pack_datasets(workloads: &[Workload]) -> Result<NamedTempFile> {
    let classes = workloads.iter().flat_map(Workload::classes);
    let datasets: Vec<&Dataset> = classes.filter_map(Workload::dataset).collect();
    let mut file = BufWriter::new(GzEncoder::new(NamedTempFile::new()?, Compression::fast()));
    serde_json::to_writer(&mut file, &datasets)?;
    Ok(file.into_inner().map_err(|it| it.into_error())?.finish()?)
}

pub fn unpack_datasets() -> Result<Vec<Dataset>> {
    let file = std::fs::File::open(Path::new(HOME).join(DATASETS))?;
    Ok(serde_json::from_reader(BufReader::new(GzDecoder::new(
        file,
    )))?)
}

/// The texts that a server, its evaluation or the load may take for a path.
fn texts(sweep: &Sweep, job: &Job) -> BTreeSet<String> {
    let mut flags = job.candidate.flags.clone();
    flags.shift_remove(Knob::ServedName.key());
    let tokenizers: Vec<_> = sweep
        .workloads
        .iter()
        .map(|it| &it.spec.tokenizer)
        .collect();
    let (model, env) = (&job.candidate.model, &job.candidate.env);
    let mut all = json!([
        model,
        flags,
        env,
        sweep.target_of(&job.candidate),
        sweep.quality,
        tokenizers
    ]);
    let mut texts = BTreeSet::new();
    for_each_text("", &mut all, &mut |_, text| {
        texts.insert(text.clone());
    });
    texts
}

/// The files that a word names below the sweep's folder, each with its name in the pod.
fn named_files(dir: &Path, word: &str) -> Option<(PathBuf, Vec<Stretch>)> {
    let path = locate(word, dir);
    let relative = path.strip_prefix(dir).ok()?;
    let is_plain = relative.iter().all(|part| part != "..") && relative != Path::new("");
    // A bare word such as `auto` is a value, even if a file has its name.
    if !is_plain || !word.contains(['/', '.']) {
        return None;
    }
    let mut found = Vec::new();
    for file in files(&path).take(MOST_FILES + 1) {
        let name = Path::new("files").join(file.strip_prefix(dir).ok()?);
        found.push(Stretch::whole(file, name.to_str()?.to_owned()).ok()?);
    }
    let bytes: u64 = found.iter().map(|it| it.bytes.end).sum();
    let fits = (1..=MOST_FILES).contains(&found.len()) && bytes <= MOST_BYTES;
    fits.then(|| (Path::new(HOME).join("files").join(relative), found))
}

fn renamed<T: Serialize + DeserializeOwned>(it: &T, names: &BTreeMap<String, String>) -> Result<T> {
    fn rename(value: &mut Value, names: &BTreeMap<String, String>) {
        match value {
            Value::String(text) => *text = names.get(text).unwrap_or(text).clone(),
            Value::Array(items) => items.iter_mut().for_each(|item| rename(item, names)),
            Value::Object(fields) => {
                // Models' sizes are kept by their names.
                for (key, mut field) in std::mem::take(fields) {
                    rename(&mut field, names);
                    fields.insert(names.get(&key).cloned().unwrap_or(key), field);
                }
            }
            _ => {}
        }
    }
    let mut value = serde_json::to_value(it)?;
    rename(&mut value, names);
    Ok(serde_json::from_value(value)?)
}

/// The files for a new pod, and its job with their paths there. `folders` are its candidates' in the run folder.
pub fn for_pod(
    workspace: &Workspace,
    job: &Job,
    datasets: &Path,
    folders: &[String],
) -> Result<(Vec<Stretch>, Assignment)> {
    let (root, secrets) = (
        std::path::absolute(&workspace.folder.path)?,
        &workspace.sweep.secrets,
    );
    let sweep = Sweep {
        candidates: workspace.candidates()?.into_owned(),
        auto: None,
        kubernetes: None,
        ..workspace.sweep.clone()
    };
    let in_pod = |path: &Path| Some(Path::new(RUN_FOLDER).join(path.strip_prefix(&root).ok()?));
    let mut sent = vec![Stretch::whole(datasets.to_owned(), DATASETS.to_owned())?];
    for path in files_in(&root, folders) {
        let name = in_pod(&path).unwrap_or_default().display().to_string();
        sent.push(Stretch::whole(path, name)?);
    }
    let (mut names, mut variables) = (BTreeMap::new(), secrets.variables());
    for text in texts(&sweep, job) {
        let referred = references::names(&text);
        variables.extend(referred.filter_map(|name| Some((name.to_owned(), secrets.get(name)?))));
        // An adapter is given as NAME=PATH, and an option as --NAME=PATH.
        let (front, word) = text.split_at(text.rfind('=').map_or(0, |at| at + 1));
        // The profiler writes into the run folder.
        let output = in_pod(Path::new(word)).map(|path| (Path::new(HOME).join(path), Vec::new()));
        if let Some((path, found)) = output.or_else(|| named_files(&sweep.dir, word)) {
            names.insert(text.clone(), format!("{front}{}", path.display()));
            sent.extend(found);
        }
    }
    let assignment = Assignment {
        sweep: renamed(&sweep, &names)?,
        job: renamed(job, &names)?,
        variables,
        now: workspace.clock.now(),
    };
    Ok((sent, assignment))
}
