//! What a job does on its node.

use std::rc::Rc;

use anyhow::Result;

use super::DONE_FILE;
use crate::domain::Stop;
use crate::run::cluster::read_job;
use crate::run::worker::work;
use crate::run::{Update, Workspace, restore};
use crate::server::{Lease, LiveServer, ModelTokenizers, Site};
use crate::store::{Folder, Run, write_atomically};

/// The body of the hidden `work` command, which a Slurm job runs on its node.
pub async fn run_submitted_job(
    folder: Folder,
    id: &str,
    stop: Stop,
    observer: Box<dyn Fn(Update)>,
    note: Box<dyn Fn(&str)>,
) -> Result<()> {
    let (sweep, dir) = (Run::read_header(&folder)?.sweep, folder.candidate_dir(id));
    let job = read_job(&dir)?;
    let model_tokenizers = ModelTokenizers::default();
    let workloads = restore(&sweep, &model_tokenizers).await?;
    let workspace = Workspace::new(sweep.clone(), &workloads, folder, stop.clone(), observer);
    let lease = Lease::inherited(sweep.hardware.as_ref(), "SLURMD_NODENAME");
    let site = Rc::new(Site {
        sweep,
        workloads,
        model_tokenizers,
        stop,
        note,
    });
    work(
        &workspace,
        &job,
        &mut LiveServer::new(site, lease, dir.join("server.log")),
    )
    .await?;
    if workspace.is_interrupted() {
        Ok(())
    } else {
        write_atomically(&dir.join(DONE_FILE), true, |_| Ok(()))
    }
}
