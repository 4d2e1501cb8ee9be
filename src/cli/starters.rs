//! `init` and `import`: two ways to a first sweep file.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};

use super::console;
use super::exit::Outcome;
use super::starter_file::Starter;
use crate::config::{self, Hardware, PodTemplate, Today, references};
use crate::load::hub_client;
use crate::server::Pool;
use crate::workload::model_files::ModelFiles;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  servetune init meta-llama/Llama-3.1-8B-Instruct > sweep.yaml
  servetune init openai/gpt-oss-120b --gpu H100 --gpus 8 > sweep.yaml
  servetune init --baseline 'vllm serve Qwen/Qwen3-32B -tp 4' > sweep.yaml")]
pub struct InitArguments {
    /// A hub id or a folder [default: the baseline's]
    #[arg(required_unless_present = "baseline")]
    model: Option<String>,
    /// The GPU's model, such as H100 [default: this machine's]
    #[arg(long, value_name = "NAME")]
    gpu: Option<String>,
    /// How many one machine has [default: all of this machine's, or 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=72))]
    gpus: Option<u8>,
    /// Today's command, or a script, unit, Dockerfile, config, Compose or Kubernetes file that holds it
    #[arg(long, value_name = "COMMAND", allow_hyphen_values = true)]
    baseline: Option<String>,
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  servetune import auto_tune.sh > sweep.yaml\n  servetune import \
         serve_params.json --model Qwen/Qwen3-8B > sweep.yaml\n  servetune import metrics-before.txt metrics-after.txt > sweep.yaml"
)]
pub struct ImportArguments {
    /// It is read, and never run
    file: PathBuf,
    /// A second scrape of /metrics, for the traffic between the two
    later: Option<PathBuf>,
    /// The time between the scrapes, such as 10m [default: by their samples' times, or the files' dates]
    #[arg(long, value_name = "TIME", requires = "later", value_parser = interval)]
    interval: Option<f64>,
    /// Convert only this entry of a batch file, counting from 1
    #[arg(long, value_name = "N")]
    entry: Option<usize>,
    /// The model, for a --serve-params file or for metrics of several
    #[arg(long)]
    model: Option<String>,
}

fn interval(text: &str) -> Result<f64, &'static str> {
    config::units::seconds(text, 1.0)
        .filter(|seconds| *seconds > 0.0)
        .ok_or("expected a time such as 90s or 10m")
}

/// The GPUs to plan for, and whether the sweep file has to name them.
fn hardware(
    gpu: Option<&str>,
    count: Option<usize>,
    found: Option<Hardware>,
    today: Option<&Today>,
) -> Result<(Option<Hardware>, bool)> {
    let needed = today.map(|today| today.gpus.unwrap_or(1).max(today.candidate().gpus()) as usize);
    let (has, wanted) = (
        found.as_ref().map(|found| found.count),
        count.or(needed).unwrap_or(1),
    );
    let in_production = today.and_then(|today| today.gpu.as_deref());
    Ok(match (gpu, in_production, found) {
        (Some(gpu), ..) => (
            Some(Hardware::named(gpu, count.or(has).unwrap_or(wanted)).context("--gpu")?),
            true,
        ),
        // Where this machine has other GPUs than production, `run` then says so.
        (_, Some(gpu), found)
            if let Ok(named) = Hardware::named(gpu, count.or(has).unwrap_or(wanted))
                && found.as_ref().is_none_or(|found| !found.is_like(gpu)) =>
        {
            (Some(named), true)
        }
        (.., Some(found)) if count <= has => (
            Some(Hardware {
                count: count.unwrap_or(found.count),
                ..found
            }),
            false,
        ),
        _ if count.is_some() => bail!(
            "this machine has fewer GPUs than --gpus says; add --gpu with their model, such as H100"
        ),
        _ => (None, false),
    })
}

pub async fn init(arguments: InitArguments) -> Outcome {
    let read = |given: &str| Today::read(given, arguments.model.as_deref());
    let today = arguments.baseline.as_deref().map(read).transpose()?;
    let named = arguments
        .model
        .or(today.as_ref().and_then(|today| today.model.clone()));
    let named = named.context("the baseline names no model; give one after `init`")?;
    if let Some(variable) = references::names(&named).next() {
        Err(anyhow!(
            "the baseline's model is in {variable}, which nothing here sets; export it, or give the model after `init`"
        ))?;
    }
    // The sweep file may be saved anywhere, so a folder is named in full.
    let folder = std::path::absolute(&named)
        .ok()
        .filter(|path| path.is_dir());
    let model = folder.map_or(named, |path| path.to_string_lossy().into_owned());

    let (found, ids) = Pool::discover().unzip();
    let manifest = today.as_ref().and_then(|today| today.file.as_ref());
    let pod = manifest
        .filter(|_| found.is_none())
        .and_then(|file| PodTemplate::read(file.as_ref(), &model).ok());
    let (hardware, is_told) = hardware(
        arguments.gpu.as_deref(),
        arguments.gpus.map(usize::from),
        found,
        today.as_ref(),
    )?;
    let count = hardware.as_ref().map_or(1, |hardware| hardware.count);

    let files = ModelFiles {
        model,
        hub: hub_client(),
        ..ModelFiles::default()
    };
    let config = files.config().await.inspect_err(|error| {
        console::warn(format!(
            "the model's config could not be read, so what fits is not known: {error:#}"
        ))
    });
    let starter = Starter {
        model: files.model,
        config: config.unwrap_or_default(),
        hardware,
        is_told,
        chosen_gpus: ids
            .filter(|ids| ids.len() > count)
            .map(|ids| ids[..count].to_vec()),
        today,
        pod,
    };
    let (file, cautions) = starter.write();
    cautions.iter().for_each(console::warn);
    console::result(file)
}

pub fn import(arguments: ImportArguments) -> Outcome {
    console::result(config::import::import(
        &Vec::from_iter([arguments.file].into_iter().chain(arguments.later)),
        arguments.entry,
        arguments.model.as_deref(),
        arguments.interval,
    )?)
}
