//! The variables of vLLM's `auto_tune.sh`, and the sweep that they describe.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use serde_json::{Map, Value};

use crate::config::node::{Node, read_text};
use crate::config::units;
use crate::config::yaml_text::{self as yaml, section};
use crate::domain::text;
use crate::engine::Knob;

/// The script's value for "no budget".
const NO_BUDGET_MS: f64 = 1e11;

/// With the script's defaults.
pub const VARIABLES: [(&str, &str); 14] = [
    ("MODEL", "meta-llama/Llama-3.1-8B-Instruct"),
    ("SYSTEM", "TPU"),
    ("TP", "1"),
    ("DOWNLOAD_DIR", ""),
    ("INPUT_LEN", "4000"),
    ("OUTPUT_LEN", "16"),
    ("MAX_MODEL_LEN", "4096"),
    ("MIN_CACHE_HIT_PCT", "0"),
    ("MAX_LATENCY_ALLOWED_MS", "100000000000"),
    ("NUM_SEQS_LIST", "128 256"),
    ("NUM_BATCHED_TOKENS_LIST", "512 1024 2048 4096"),
    ("GPU_MEMORY_UTILIZATION", ""),
    ("VLLM_LOGGING_LEVEL", "INFO"),
    ("BASE", "."),
];

/// What the batch script adds to an entry.
pub const RESULT_KEYS: [&str; 4] = ["run_id", "status", "results", "gcs_results"];

/// It becomes `server.gpus`, because each server gets its own value.
pub const DEVICES: &str = "CUDA_VISIBLE_DEVICES";

pub fn is_variable(name: &str) -> bool {
    VARIABLES.iter().any(|(known, _)| *known == name)
}

/// A batch file's key as a variable's name.
pub fn variable_name(key: &str) -> String {
    key.trim()
        .trim_start_matches('-')
        .replace(['-', ' '], "_")
        .to_uppercase()
}

/// The variables that were set. Any that are not the script's own go to the server.
#[derive(Clone, Debug, Default)]
pub struct Variables(pub IndexMap<String, String>);

impl Variables {
    pub fn from_environment() -> Variables {
        Variables(
            VARIABLES
                .iter()
                .filter_map(|(name, _)| Some(((*name).to_owned(), std::env::var(name).ok()?)))
                .collect(),
        )
    }

    /// Lays one entry of a batch file over these.
    pub fn with_entry(&self, entry: &Map<String, Value>) -> Result<Variables> {
        let (mut variables, mut given) = (self.clone(), Vec::new());
        for (key, value) in entry.iter().filter(|(key, value)| {
            !RESULT_KEYS.contains(&key.to_lowercase().as_str()) && !value.is_null()
        }) {
            let name = variable_name(key);
            let close = |known: &&str| {
                strsim::damerau_levenshtein(known, &name) <= known.len() / 4
                    || known.strip_suffix("_LIST") == Some(&name)
            };
            if let Some(meant) =
                text::nearest(&name, VARIABLES.map(|(known, _)| known)).filter(close)
                && !is_variable(&name)
            {
                bail!(
                    "unknown key `{key}`; did you mean `{}`?",
                    meant.to_lowercase()
                );
            }
            ensure!(!given.contains(&name), "`{key}` is given twice; keep one");
            let words = value.as_array().map_or_else(
                || text::word(value),
                |items| items.iter().map(text::word).collect::<Vec<_>>().join(" "),
            );
            ensure!(
                value.as_array().is_none_or(|items| !items.is_empty()),
                "`{key}` is an empty list; give at least one value"
            );
            variables.0.insert(name.clone(), words);
            given.push(name);
        }
        Ok(variables)
    }

    /// An empty variable counts as unset, as in the script.
    pub fn get(&self, name: &str) -> &str {
        let default = VARIABLES
            .iter()
            .find(|(known, _)| *known == name)
            .map_or("", |(_, default)| default);
        self.0
            .get(name)
            .map(|value| value.trim())
            .filter(|value| !value.is_empty())
            .unwrap_or(default)
    }

    /// Reads a variable with the sweep file's own rules, so that a mistake is named as it was typed.
    fn node(&self, name: &str) -> Result<Node> {
        Ok(Node::parse("", name)?.with(crate::config::node::Kind::Scalar(self.get(name).into())))
    }

    fn count(&self, name: &str) -> Result<u32> {
        self.node(name)?.count(1..=u32::MAX)
    }

    fn counts(&self, name: &str) -> Result<String> {
        let node = self.node(name)?;
        let bare = node.with(crate::config::node::Kind::Scalar(
            self.get(name)
                .trim_matches(['(', ')', '[', ']'])
                .trim()
                .into(),
        ));
        Ok(yaml::list(
            bare.items()?
                .iter()
                .map(|item| item.count(1..=u32::MAX))
                .collect::<Result<Vec<_>>>()?,
        ))
    }

    /// The flags that every candidate gets.
    pub(super) fn flag_lines(&self) -> Result<Vec<String>> {
        let on_gpu =
            self.node("SYSTEM")?
                .choice(&[("gpu", true), ("tpu", false), ("cpu", true)])?;
        let memory = match self.get("GPU_MEMORY_UTILIZATION") {
            "" => (!on_gpu).then(|| "auto".to_owned()),
            _ => Some(text::word(
                &crate::config::flag_values::setting(
                    crate::engine::DEFAULT,
                    Knob::Memory.key(),
                    &self.node("GPU_MEMORY_UTILIZATION")?,
                )?
                .1,
            )),
        };
        let lines = [
            Some(format!("tensor-parallel-size: {}", self.count("TP")?)),
            Some(format!("max-model-len: {}", self.count("MAX_MODEL_LEN")?)),
            Some("enable-prefix-caching: true".to_owned()),
            Some("load-format: dummy".to_owned()),
            memory.map(|memory| format!("gpu-memory-utilization: {memory}")),
            Some(self.get("DOWNLOAD_DIR"))
                .filter(|dir| !dir.is_empty())
                .map(|dir| format!("download-dir: {}", yaml::text(dir))),
        ];
        Ok(lines.into_iter().flatten().collect())
    }

    pub(super) fn env_lines(&self) -> Vec<String> {
        let passed = self
            .0
            .keys()
            .map(String::as_str)
            .filter(|name| !is_variable(name) && *name != DEVICES)
            .chain(["VLLM_LOGGING_LEVEL"]);
        passed
            .map(|name| format!("{}: {}", yaml::text(name), yaml::word(self.get(name))))
            .collect()
    }

    pub(super) fn sweep_lines(&self) -> Result<Vec<String>> {
        Ok(vec![
            format!("max-num-seqs: {}", self.counts("NUM_SEQS_LIST")?),
            format!(
                "max-num-batched-tokens: {}",
                self.counts("NUM_BATCHED_TOKENS_LIST")?
            ),
        ])
    }

    pub(super) fn workload_lines(&self) -> Result<Vec<String>> {
        let hits = units::percent(&self.node("MIN_CACHE_HIT_PCT")?)?;
        Ok(vec![
            format!("input-len: {}", self.count("INPUT_LEN")?),
            format!("output-len: {}", self.count("OUTPUT_LEN")?),
            format!("cache-hit-pct: {hits}%"),
        ])
    }

    pub(super) fn slo_lines(&self) -> Result<Vec<String>> {
        let read = |text: &str| {
            units::number(text)
                .or_else(|| Some(text::significant(1e3 * units::seconds(text, 1e-3)?, 9)))
                .filter(|ms| *ms > 0.0)
        };
        let ms = self
            .node("MAX_LATENCY_ALLOWED_MS")?
            .read("a number of milliseconds above zero", read)?;
        Ok((ms < NO_BUDGET_MS)
            .then(|| format!("p99-e2el: {ms}ms"))
            .into_iter()
            .collect())
    }

    pub(super) fn server_text(&self) -> Result<String> {
        let gpus = Some(self.get(DEVICES)).filter(|gpus| !gpus.is_empty());
        let gpus = gpus
            .map(|gpus| format!("gpus: {}", yaml::word(gpus)))
            .unwrap_or_default();
        let server = section(
            "server",
            &[
                gpus,
                section("args", &self.flag_lines()?),
                section("env", &self.env_lines()),
            ],
        );
        Ok(format!(
            "model: {}\n{server}{}",
            yaml::text(self.get("MODEL")),
            section("sweep", &self.sweep_lines()?)
        ))
    }

    pub(super) fn load_text(&self) -> Result<String> {
        Ok(section("workload", &self.workload_lines()?) + &section("slo", &self.slo_lines()?))
    }

    pub fn sweep_file(&self) -> Result<String> {
        Ok(format!(
            "{}{}profile: true\n",
            self.server_text()?,
            self.load_text()?
        ))
    }
}

/// The entries of a file for `batch_auto_tune.sh`.
pub fn read_batch(path: &Path) -> Result<Vec<Map<String, Value>>> {
    batch_entries(&Node::parse(
        &read_text(path)?,
        &path.display().to_string(),
    )?)
}

pub(super) fn batch_entries(root: &Node) -> Result<Vec<Map<String, Value>>> {
    let entry = |node: &Node| {
        node.json().as_object().cloned().with_context(|| {
            node.expected("an object such as {\"model\": \"NAME\", \"input_len\": 1800}")
        })
    };
    root.items()?.iter().map(entry).collect()
}
