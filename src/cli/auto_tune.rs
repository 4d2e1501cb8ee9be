//! `auto-tune`: the interface of vLLM's `auto_tune.sh` and `batch_auto_tune.sh` on servetune's search.

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::Value;

use super::exit::{Exit, Failure, Outcome};
use super::run::{Checked, fresh_folder};
use super::{console, signals};
use crate::config;
use crate::config::import::auto_tune::{RESULT_KEYS, Variables, read_batch};
use crate::domain::Stop;
use crate::report::Report;
use crate::report::auto_tune::result_text;
use crate::store::write_atomically;

#[derive(clap::Args)]
#[command(after_help = "\
Settings are the script's environment variables: MODEL, SYSTEM, TP, DOWNLOAD_DIR, INPUT_LEN, OUTPUT_LEN,
MAX_MODEL_LEN, MIN_CACHE_HIT_PCT, MAX_LATENCY_ALLOWED_MS, NUM_SEQS_LIST, NUM_BATCHED_TOKENS_LIST,
GPU_MEMORY_UTILIZATION, VLLM_LOGGING_LEVEL and BASE.

Examples:
  MODEL=Qwen/Qwen3-8B SYSTEM=GPU INPUT_LEN=1800 OUTPUT_LEN=20 MAX_LATENCY_ALLOWED_MS=500 servetune auto-tune
  servetune auto-tune runs.json gs://my-bucket/tuning")]
pub struct Arguments {
    /// An array of objects with the variables in lower case; each gets its result written back
    #[arg(value_name = "BATCH.json")]
    batch: Option<PathBuf>,
    /// Where `gcloud storage rsync` uploads each run's folder
    #[arg(value_name = "GCS_PATH")]
    upload: Option<String>,
    /// Override a key of the sweep that the variables describe
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

struct Tuned {
    exit: Exit,
    folder: PathBuf,
    result: String,
}

async fn tune(
    variables: &Variables,
    sets: &[String],
    stop: &Stop,
    json: bool,
) -> Result<Tuned, Failure> {
    let here = std::env::current_dir().context("cannot read the current folder")?;
    let mut sweep = config::parse(
        &variables.sweep_file()?,
        "the sweep from the variables",
        "auto-tune",
        &here,
        sets,
    )?;
    // The script's own first try.
    sweep.memory_ceiling = Some(0.98);
    let checked = Checked::new(sweep, &[]).await?;
    let parent: PathBuf = here
        .join(variables.get("BASE"))
        .join("auto-benchmark")
        .components()
        .collect();
    let folder = fresh_folder(
        &parent,
        &jiff::ZonedDateTime::now()
            .strftime("%Y_%m_%d_%H_%M")
            .to_string(),
    )?;
    let result_file = folder.path.join("result.txt");
    let announcement = format!("RESULT_FILE={}", result_file.display());
    if json {
        console::note(announcement)
    } else {
        console::result(announcement).map(drop)?
    }
    let (exit, run) = checked.begin(folder)?.see_through(stop, json).await;
    Ok(Tuned {
        exit,
        result: result_text(&Report::of(&run)),
        folder: run.folder.path,
    })
}

fn upload(folder: &Path, destination: &str) -> anyhow::Result<()> {
    let command = duct::cmd!(
        "gcloud",
        "storage",
        "rsync",
        "--recursive",
        folder,
        destination
    );
    command
        .stdin_null()
        .stdout_to_stderr()
        .run()
        .map(drop)
        .with_context(|| format!("cannot upload to {destination}"))
}

pub async fn auto_tune(arguments: Arguments, json: bool) -> Outcome {
    let (defaults, stop) = (Variables::from_environment(), signals::listen()?);
    let Some(path) = &arguments.batch else {
        return Ok(tune(&defaults, &arguments.set, &stop, json).await?.exit);
    };
    let mut entries = read_batch(path)?;
    if arguments.upload.is_some() {
        duct::cmd!("gcloud", "--version")
            .stdin_null()
            .stdout_null()
            .stderr_null()
            .unchecked()
            .run()
            .context("uploading needs `gcloud` on PATH")?;
    }
    // Through a link, the file itself is replaced.
    let (path, mut exit) = (
        path.canonicalize()
            .with_context(|| format!("cannot read {}", path.display()))?,
        Exit::SUCCESS,
    );
    for index in 0..entries.len() {
        console::note(format!("entry {} of {}", index + 1, entries.len()));
        let tuned = async {
            tune(
                &defaults.with_entry(&entries[index])?,
                &arguments.set,
                &stop,
                json,
            )
            .await
        };
        let tuned = tuned.await.map_err(Failure::show).ok();
        if let Some(number) = stop.signal() {
            return Ok(Exit::signal(number));
        }
        // For the script, a run in which nothing meets the budget has succeeded.
        let succeeded = tuned
            .as_ref()
            .is_some_and(|tuned| ![Exit::UNABLE, Exit::BAD_INPUT].contains(&tuned.exit));
        let run_id = tuned
            .as_ref()
            .and_then(|tuned| tuned.folder.file_name())
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let uploaded = arguments
            .upload
            .as_ref()
            .zip(tuned.as_ref())
            .and_then(|(bucket, tuned)| {
                let destination = format!("{}/{run_id}", bucket.trim_end_matches('/'));
                upload(&tuned.folder, &destination)
                    .inspect_err(|error| console::warn(format!("{error:#}")))
                    .ok()
                    .map(|()| destination)
            });
        let outcome = [
            run_id,
            if succeeded { "SUCCESS" } else { "FAILURE" }.to_owned(),
            tuned.map(|tuned| tuned.result).unwrap_or_default(),
        ];
        entries[index].retain(|key, _| !RESULT_KEYS.contains(&key.as_str()));
        entries[index].extend(
            RESULT_KEYS
                .into_iter()
                .map(str::to_owned)
                .zip(outcome.into_iter().chain(uploaded).map(Value::from)),
        );
        write_atomically(&path, true, |file| {
            Ok(writeln!(file, "{:#}", serde_json::json!(entries))?)
        })
        .map_err(Failure::unable)?;
        exit = if succeeded { exit } else { Exit::UNABLE };
    }
    Ok(exit)
}
