//! `resume`: continues a run from its folder.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};

use super::console;
use super::exit::{Failure, Outcome};
use super::invocation::{Invocation, Site};
use super::signals;
use crate::config::{self, units};
use crate::domain::{Clock, Entry, Event};
use crate::policy::resumption;
use crate::run::restore;
use crate::server::{ModelTokenizers, inputs};
use crate::store::{Folder, Run};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  servetune resume results/sweep/2026-01-15T02-00-00Z --time-limit 1h"
)]
pub struct Arguments {
    /// The run folder
    dir: PathBuf,
    /// Try the failed candidates again
    #[arg(long)]
    retry_failed: bool,
    /// For this invocation, in place of the sweep's; `none` lifts it
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    time_limit: Option<f64>,
}

fn time_limit(text: &str) -> Result<f64> {
    let limit_s = if text.eq_ignore_ascii_case("none") {
        Some(f64::INFINITY)
    } else {
        units::seconds(text, 1.0)
    };
    limit_s
        .filter(|seconds| *seconds > 0.0)
        .ok_or_else(|| anyhow!("expected a duration such as 90m or 6h, or `none`"))
}

async fn check(run: &Run) -> Result<Site> {
    run.folder.check_path()?;
    let dir = run.folder.path.display();
    ensure!(
        run.header.derived_from.is_none(),
        "{dir} is a what-if report, which cannot be continued; run the sweep with \
         that budget instead"
    );
    let site = Site::check(run.sweep()).await?;
    // With nothing measured, a changed value may well be the cure for a failure.
    if let Some(then) = &run.sweep().inputs
        && run.states.iter().any(|state| !state.trials.is_empty())
    {
        let differences = then.differences(&inputs(run.sweep()));
        ensure!(
            differences.is_empty(),
            "the servers would not be those that the run has measured: {}; restore that, or begin a new run",
            differences.join("; ")
        );
    }
    if let (Site::Here(pool), Some(before)) = (&site, run.first_info(|info| info.gpu_model.clone()))
    {
        let now = pool.gpu_model().unwrap_or("no NVIDIA GPU".to_owned());
        ensure!(
            now == before,
            "the run began on {before}, and this machine has {now}; their rates \
             cannot be ranked together, so begin a new run"
        );
    }
    Ok(site)
}

fn append(
    run: &mut Run,
    candidates: impl IntoIterator<Item = usize>,
    event: &Event,
    at: f64,
) -> Result<()> {
    candidates.into_iter().try_for_each(|index| {
        let event = event.clone();
        run.append(index, Entry { at, event })
    })
}

pub async fn resume(arguments: Arguments, json: bool) -> Outcome {
    let began = Clock::default().now();
    let (mut run, mut journal) = Run::reopen(Folder::at(arguments.dir))?;
    let sweep = &mut run.header.sweep;
    if let Some(again) = sweep
        .file
        .as_ref()
        .and_then(|file| config::load(file, &[]).ok())
    {
        sweep.secrets.restore_from(again.secrets);
    }
    let (site, model_tokenizers) = (check(&run).await?, ModelTokenizers::default());
    let workloads = restore(run.sweep(), &model_tokenizers).await?;
    let stop = signals::listen()?;
    let failed = (0..run.states.len())
        .filter(|index| arguments.retry_failed && run.states[*index].has_failed());
    let mut again: BTreeSet<usize> = failed.collect();
    for (index, damage) in run.damage() {
        console::warn(format!("{damage}; it is measured again"));
        again.insert(index);
    }
    let event = resumption(&run, !again.is_empty());
    run.raise_version().map_err(Failure::unable)?;
    append(&mut run, again, &Event::Retry, began).map_err(Failure::unable)?;
    // The policy sets them aside again if the reason still holds.
    let set_aside: Vec<usize> = (0..run.states.len())
        .filter(|index| run.states[*index].set_aside.is_some())
        .collect();
    append(&mut run, set_aside, &Event::Reinstated, began).map_err(Failure::unable)?;
    let entry = Entry { at: began, event };
    journal.append(&entry).map_err(Failure::unable)?;
    run.apply(entry);
    let time_limit_s = arguments
        .time_limit
        .or(run.sweep().time_limit_s)
        .filter(|seconds| seconds.is_finite());
    Ok(Invocation {
        run,
        journal,
        workloads,
        model_tokenizers,
        site,
        time_limit_s,
        began,
    }
    .see_through(&stop, json)
    .await
    .0)
}
