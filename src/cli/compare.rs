//! `compare` and `history`: runs against each other.

use std::path::PathBuf;

use super::console;
use super::exit::{Exit, Failure, Outcome};
use crate::conclude::gate;
use crate::config::units;
use crate::report::{History, Report};
use crate::store::{Folder, Run};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  servetune compare results/nightly/reference results/nightly/latest \
         --threshold 10%"
)]
pub struct Arguments {
    /// The reference run's folder
    old: PathBuf,
    /// The folder of the run to judge
    new: PathBuf,
    /// The smallest drop that counts as a regression
    #[arg(long, default_value = "5%", value_parser = threshold)]
    threshold: f64,
    /// Exit 4 also when a regression can be neither shown nor ruled out
    #[arg(long)]
    fail_inconclusive: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  servetune history results/nightly")]
pub struct HistoryArguments {
    /// The folder above the runs
    folder: PathBuf,
    /// Where to write the files [default: FOLDER]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn threshold(text: &str) -> Result<f64, String> {
    units::share(text, 0.01..=0.9).and_then(|share| {
        if share < 1.0 {
            Ok(share)
        } else {
            Err("expected less than 100%".to_owned())
        }
    })
}

pub fn compare(arguments: Arguments, json: bool) -> Outcome {
    let (old, new) = (
        Run::read_whole(Folder::at(&arguments.old))?,
        Run::read_whole(Folder::at(&arguments.new))?,
    );
    let comparison = gate::compare(&Report::of(&old), &Report::of(&new), arguments.threshold)?;
    console::result(if json {
        format!("{:#}", serde_json::json!(comparison))
    } else {
        comparison.to_string()
    })?;
    Ok(if comparison.fails(arguments.fail_inconclusive) {
        Exit::REGRESSION
    } else {
        Exit::SUCCESS
    })
}

pub fn history(arguments: HistoryArguments, json: bool) -> Outcome {
    let history = History::read(&arguments.folder)?;
    history.warnings.iter().for_each(console::warn);
    let out = arguments.out.unwrap_or(arguments.folder);
    history.write(&out).map_err(Failure::unable)?;
    console::note(format!(
        "wrote history.csv, history.svg and history.png in {}",
        out.display()
    ));
    console::result(if json {
        format!("{:#}", serde_json::json!(history.rows))
    } else {
        [vec![history.table(), String::new()], history.remarks]
            .concat()
            .join("\n")
            .trim_end()
            .to_owned()
    })
}
