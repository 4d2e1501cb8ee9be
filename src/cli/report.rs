//! `report`: the outputs again from stored records, under the same budget or another.

use std::path::PathBuf;

use anyhow::{Result, anyhow};

use super::console;
use super::exit::{Exit, Failure, Outcome};
use crate::config::{override_slo, resize};
use crate::report::{self, Report};
use crate::store::{Folder, Run};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  servetune report results/sweep/latest\n  servetune report \
         results/sweep/latest --slo p99-e2el=300ms --out results/what-if"
)]
pub struct Arguments {
    /// The run folder
    dir: PathBuf,
    /// Change a limit of the budget, or remove it with `null`
    #[arg(long, value_name = "KEY=VALUE")]
    slo: Vec<String>,
    /// Size and price again, such as --set capacity.target-rate=500
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// A new or empty folder for the outputs; needed for another budget
    #[arg(long, value_name = "DIR2")]
    out: Option<PathBuf>,
}

pub fn report(arguments: Arguments, json: bool) -> Outcome {
    let mut run = Run::read(Folder::at(&arguments.dir))?;
    run.warn_of_damage();
    resize(&mut run.header.sweep, &arguments.set)?;
    let workloads = &run.sweep().workloads;
    let budgets = workloads
        .iter()
        .map(|workload| override_slo(&workload.spec, &workload.slo, &arguments.slo))
        .collect::<Result<Vec<_>>>()?;
    let changed = workloads
        .iter()
        .zip(&budgets)
        .any(|(workload, budget)| workload.slo != *budget);
    let out = arguments.out.map(Folder::at);
    out.iter().try_for_each(Folder::check_unused)?;
    match &out {
        None if changed => {
            return Err(anyhow!(
                "another budget needs --out DIR2, so that the run's own outputs are kept"
            )
            .into());
        }
        Some(out) if changed => {
            run = crate::conclude::what_if(&run, budgets, out.clone()).map_err(Failure::unable)?
        }
        _ => {}
    }
    let mut summary = Report::of(&run);
    summary.out = out.map_or(summary.out, |out| out.path);
    if let Err(error) = summary.compare_with_reference() {
        summary.warnings().push(format!(
            "the comparison with the reference run is left out: {error:#}"
        ));
    }
    summary.warnings().iter().for_each(console::warn);
    report::write_outputs(&summary).map_err(Failure::unable)?;
    console::result(if json {
        format!("{:#}", summary.json())
    } else {
        report::terminal(&summary)
    })?;
    Ok(
        match (summary.has_winner(), summary.measured_any() || changed) {
            (true, _) => Exit::SUCCESS,
            (_, true) => Exit::OVER_BUDGET,
            _ => Exit::UNABLE,
        },
    )
}
