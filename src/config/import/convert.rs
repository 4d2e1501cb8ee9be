//! Other tools' inputs as sweep files. Nothing in them is ever run.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};

use super::auto_tune::{RESULT_KEYS, Variables, batch_entries, is_variable, variable_name};
use super::scrapes;
use crate::config::node::{Node, read_text};
use crate::engine::scrape::Scrape;
use crate::engine::vllm::names;

use super::shell_variables;
use crate::config::secret_signs::is_secret;
use crate::config::yaml_text::{self as yaml, item, section};
use crate::domain::text;
use crate::engine::Engine;
use crate::engine::vllm::Vllm;

/// Names that are both a variable of the script and a flag of vLLM.
const AMBIGUOUS: [&str; 4] = [
    "MODEL",
    "MAX_MODEL_LEN",
    "DOWNLOAD_DIR",
    "GPU_MEMORY_UTILIZATION",
];

/// `entry` picks one entry of a batch file, counting from 1. Only scrapes of `/metrics` come in pairs.
pub fn import(
    files: &[PathBuf],
    entry: Option<usize>,
    model: Option<&str>,
    interval_s: Option<f64>,
) -> Result<String> {
    let is_scrape = files.len() > 1 || Scrape::is_one(&scrapes::page(&files[0])?);
    let sweep = if is_scrape {
        scrapes::sweep_file(files, model, interval_s)?
    } else {
        from_script(&files[0], entry, model)?
    };
    for document in sweep.split("\n---\n") {
        crate::config::parse(document, "the converted sweep", "", Path::new("."), &[])
            .with_context(|| files[0].display().to_string())?;
    }
    Ok(sweep)
}

fn from_script(path: &Path, entry: Option<usize>, model: Option<&str>) -> Result<String> {
    let (text, origin) = (read_text(path)?, path.display().to_string());
    Ok(if text.trim_start().starts_with(['[', '{']) {
        from_json(&Node::parse(&text, &origin)?, entry, model)?
    } else {
        without_secrets(shell_variables::read(&text, path)?)
            .sweep_file()
            .with_context(|| origin.clone())?
    })
}

/// A secret stays in the environment, from which the server inherits it.
fn without_secrets(mut variables: Variables) -> Variables {
    variables.0.retain(|name, value| !is_secret(name, value));
    variables
}

fn from_json(root: &Node, entry: Option<usize>, model: Option<&str>) -> Result<String> {
    let named = root.entries().ok().filter(|entries| {
        !entries.is_empty() && entries.iter().all(|(_, node)| node.json().is_object())
    });
    if let Some(named) = named {
        let candidates = named.iter().filter_map(|(name, node)| {
            Some((Some(name.as_str()), node.json().as_object()?.clone()))
        });
        return Ok(from_serve_params(candidates, model));
    }
    let entries = batch_entries(root)?;
    let names = || {
        entries
            .iter()
            .flat_map(Map::keys)
            .map(|key| variable_name(key))
    };
    let has_run = names().any(|name| RESULT_KEYS.contains(&name.to_lowercase().as_str()));
    let is_batch = has_run
        || names().any(|name| is_variable(&name) && !AMBIGUOUS.contains(&name.as_str()))
        || (names().any(|name| name == "MODEL") && names().all(|name| is_variable(&name)));
    if !is_batch {
        return Ok(from_serve_params(
            entries.into_iter().map(|flags| (None, flags)),
            model,
        ));
    } else if let Some(wanted) = entry.filter(|wanted| !(1..=entries.len()).contains(wanted)) {
        bail!(
            "--entry {wanted}: the file's entries are 1 to {}",
            entries.len()
        );
    }
    let mut runs = Vec::new();
    for (fields, number) in entries
        .iter()
        .zip(1..)
        .filter(|(_, number)| entry.is_none_or(|wanted| wanted == *number))
    {
        let run = Variables::default()
            .with_entry(fields)
            .map(without_secrets)
            .and_then(|run| run.sweep_file().map(|_| run));
        runs.push(run.with_context(|| root.error(format!("entry {number}")))?);
    }
    from_batch(&runs)
}

/// Entries that share their servers become one sweep with several workloads, which also saves starts.
fn from_batch(runs: &[Variables]) -> Result<String> {
    let servers = runs
        .iter()
        .map(Variables::server_text)
        .collect::<Result<Vec<_>>>()?;
    if runs.len() == 1 || servers.iter().any(|server| *server != servers[0]) {
        let documents = runs
            .iter()
            .map(Variables::sweep_file)
            .collect::<Result<Vec<_>>>()?;
        let advice = if runs.len() > 1 {
            "# One sweep for each entry. Save each as a file of its own, or pick one \
             with --entry N.\n"
        } else {
            ""
        };
        return Ok(advice.to_owned() + &documents.join("---\n"));
    }
    let workload = |(run, number): (&Variables, usize)| {
        Ok(section(
            &format!("entry-{number}"),
            &[
                run.workload_lines()?,
                vec![section("slo", &run.slo_lines()?)],
            ]
            .concat(),
        ))
    };
    let workloads = runs
        .iter()
        .zip(1..)
        .map(workload)
        .collect::<Result<Vec<_>>>()?;
    Ok(format!(
        "{}{}profile: true\n",
        servers[0],
        section("workloads", &workloads)
    ))
}

fn from_serve_params<'a>(
    candidates: impl Iterator<Item = (Option<&'a str>, Map<String, Value>)>,
    model: Option<&str>,
) -> String {
    let candidate = |(label, mut fields): (Option<&str>, Map<String, Value>)| {
        let own_label = fields
            .shift_remove("_benchmark_name")
            .map(|name| text::word(&name));
        let label = label
            .or(own_label.as_deref())
            .map(|label| format!("label: {}", yaml::text(label)));
        let named = fields.iter().map(|(key, value)| match names::resolve(key) {
            (name, true) => (format!("no-{name}"), value),
            (name, false) => (name, value),
        });
        let public = named.filter(|(name, _)| !Vllm.role(name).is_secret());
        item(
            &label
                .into_iter()
                .chain(public.map(|(name, value)| {
                    format!("{}: [{}]", yaml::text(&name), yaml::value(value))
                }))
                .collect::<Vec<_>>(),
        )
    };
    format!(
        "model: {}\n{}workload: # vllm bench serve's defaults: put your own traffic \
         here\n  input-len: 1024\n  output-len: 128\n",
        model.map_or(
            "MODEL # --serve-params names no model: put yours here".to_owned(),
            yaml::text
        ),
        section("sweep", &candidates.map(candidate).collect::<Vec<_>>())
    )
}
