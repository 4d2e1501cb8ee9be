//! A whole run on the virtual clock, through the coordinator, worker and store that ship. For tests and benchmarks.

use std::cell::Cell;
use std::path::Path;

use anyhow::{Context, Result};

use super::coordinator::coordinate;
use super::earlier::{Earlier, Relation};
use super::local::{Fleet, Local};
use super::prepare::prepare;
use super::workspace::Workspace;
use crate::config::Sweep;
use crate::domain::{Candidate, Stop};
use crate::server::{Lease, Pool};
use crate::sim::{Hardware, VirtualServer};
use crate::store::{Folder, Header, Run};
use crate::workload::Workload;

struct VirtualFleet<F> {
    hardware: F,
    workloads: Vec<Workload>,
    made: Cell<u64>,
}

impl<H: Hardware, F: Fn(u64) -> H> Fleet for VirtualFleet<F> {
    type Server = VirtualServer<H, Lease>;

    fn server(&self, _: &Candidate, lease: Lease, _: usize) -> Self::Server {
        VirtualServer::new(
            (self.hardware)(self.made.replace(self.made.get() + 1)),
            self.workloads.clone(),
            lease,
        )
    }
}

/// Runs a sweep whose server is `simulate`d. `hardware` is given a number that is new for each server.
pub fn simulate_run<H: Hardware>(
    mut sweep: Sweep,
    dir: &Path,
    earlier: &[(&Path, Relation)],
    hardware: impl Fn(u64) -> H,
) -> Result<Run> {
    let earlier = Earlier::read_all(&mut sweep, earlier)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()?;
    runtime.block_on(async {
        let mut prepared = prepare(sweep, false).await?;
        let pool = Pool::new(&prepared.sweep)?;
        prepared.fit_to(&pool);
        let workloads: Vec<Workload> = prepared
            .workloads
            .into_iter()
            .collect::<Option<_>>()
            .context("a workload needs the context length")?;
        let folder = Folder {
            path: dir.to_owned(),
            durable: false,
        };
        let mut header = Header::new(prepared.sweep, String::new());
        for earlier in earlier {
            earlier.hand_on(&mut header, None)?;
        }
        let workspace = Workspace::new(
            header.sweep.clone(),
            &workloads,
            folder.clone(),
            Stop::default(),
            Box::new(|_| ()),
        );
        let began = workspace.clock.now();
        let (mut run, mut journal) = Run::create(folder, header, began)?;
        let executor = Local {
            workspace: &workspace,
            pool,
            fleet: VirtualFleet {
                hardware,
                workloads,
                made: Cell::new(0),
            },
        };
        coordinate(&workspace, &executor, &mut run, &mut journal, began).await?;
        Ok(run)
    })
}
