//! `init` and `import`: two ways to a first sweep file.

use std::path::PathBuf;

use super::console;
use super::exit::Outcome;
use crate::config;
use crate::load::hub_client;
use crate::server::Pool;
use crate::workload::model_files::ModelFiles;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  servetune init meta-llama/Llama-3.1-8B-Instruct > sweep.yaml")]
pub struct InitArguments {
    /// A hub id or a folder
    model: String,
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  servetune import auto_tune.sh > sweep.yaml\n  servetune import \
         serve_params.json --model Qwen/Qwen3-8B > sweep.yaml"
)]
pub struct ImportArguments {
    /// It is read, and never run
    file: PathBuf,
    /// Convert only this entry of a batch file, counting from 1
    #[arg(long, value_name = "N")]
    entry: Option<usize>,
    /// The model, for a --serve-params file
    #[arg(long)]
    model: Option<String>,
}

pub async fn init(arguments: InitArguments) -> Outcome {
    // The sweep file may be saved anywhere, so a folder is named in full.
    let folder = std::path::absolute(&arguments.model)
        .ok()
        .filter(|path| path.is_dir());
    let model = folder.map_or(arguments.model, |path| path.to_string_lossy().into_owned());
    let files = ModelFiles {
        model,
        hub: hub_client(),
        ..ModelFiles::default()
    };
    let found = files.config().await.inspect_err(|error| {
        console::warn(format!(
            "the model's config could not be read, so its context is a guess: {error:#}"
        ))
    });
    let (gpus, gpu_bytes) = Pool::survey();
    console::result(config::starter::starter(
        &files.model,
        &found.unwrap_or_default(),
        gpus,
        gpu_bytes,
    ))
}

pub fn import(arguments: ImportArguments) -> Outcome {
    console::result(config::import::import(
        &arguments.file,
        arguments.entry,
        arguments.model.as_deref(),
    )?)
}
