//! `status`: where a run stands, without disturbing it.

use std::path::PathBuf;

use super::console;
use super::exit::Outcome;
use crate::domain::Clock;
use crate::report::Standing;
use crate::store::{Folder, Run};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  servetune status results/sweep/2026-01-15T02-00-00Z --json")]
pub struct Arguments {
    /// The run folder
    dir: PathBuf,
}

pub fn status(arguments: Arguments, json: bool) -> Outcome {
    let folder = Folder::at(arguments.dir);
    // The lock is looked at first, so that a run which ends in between is not taken for dead.
    let is_live = folder.is_locked();
    let standing = Standing::of(&Run::read(folder)?, is_live, Clock::default().now());
    console::result(if json {
        format!("{:#}", serde_json::json!(standing))
    } else {
        standing.to_string()
    })
}
