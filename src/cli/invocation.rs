//! One invocation of a run, new or resumed: from its first job to its outputs and its exit code.

use std::rc::Rc;

use anyhow::Result;

use super::console;
use super::exit::{Exit, Failure, Outcome};
use super::progress::Progress;
use crate::config::{self, Sweep};
use crate::domain::{Ending, Stop, text};
use crate::report::{self, Report};
use crate::run::kubernetes::{Jobs, Namespace};
use crate::run::{LiveFleet, Local, Slurm, Update, Workspace, coordinate};
use crate::server::{self, ModelTokenizers, Pool, check_program};
use crate::store::{Journal, Run, RunEvent};
use crate::workload::Workload;

/// Where the jobs will run.
pub enum Site {
    Here(Pool),
    Slurm(config::Slurm),
    Kubernetes(Box<Namespace>),
}

impl Site {
    /// Fails if servers cannot be started or reached as the sweep says.
    pub async fn check(sweep: &Sweep) -> Result<Site> {
        sweep.secrets.check_present()?;
        // Set-up lines may put the server on a job's PATH.
        if sweep.slurm.as_ref().is_none_or(|it| it.setup.is_empty()) {
            check_program(sweep)?;
        }
        Ok(if let Some(slurm) = &sweep.slurm {
            Slurm::check(slurm).await?;
            Site::Slurm(slurm.clone())
        } else if let Some(settings) = &sweep.kubernetes {
            let namespace = Namespace::reach(sweep, settings).await?;
            namespace.check_rights().await?;
            Site::Kubernetes(Box::new(namespace))
        } else {
            Site::Here(Pool::new(sweep)?)
        })
    }

    /// Absent where the GPUs are on other machines.
    pub fn pool(&self) -> Option<&Pool> {
        match self {
            Site::Here(pool) => Some(pool),
            _ => None,
        }
    }
}

pub struct Invocation {
    pub run: Run,
    pub journal: Journal<RunEvent>,
    pub workloads: Vec<Workload>,
    pub model_tokenizers: ModelTokenizers,
    pub site: Site,
    pub time_limit_s: Option<f64>,
    /// When the command was given, in seconds since the Unix epoch.
    pub began: f64,
}

impl Invocation {
    /// Also returns the run as it then stands.
    pub async fn see_through(self, stop: &Stop, json: bool) -> (Exit, Run) {
        let Invocation {
            mut run,
            mut journal,
            workloads,
            model_tokenizers,
            site,
            time_limit_s,
            began,
        } = self;
        let (progress, sweep) = (
            Progress::new(),
            Sweep {
                time_limit_s,
                ..run.sweep().clone()
            },
        );
        let workspace = Workspace::new(
            sweep.clone(),
            &workloads,
            run.folder.clone(),
            stop.clone(),
            progress.observer(),
        );
        let simulated = if sweep.is_simulated() {
            ", SIMULATED"
        } else {
            ""
        };
        workspace.tell(Update::Note(&format!(
            "{}{simulated}, in {}",
            match &sweep.auto {
                Some(auto) => format!(
                    "choosing candidates within {}",
                    text::count(auto.max_starts, "start")
                ),
                None => text::count(sweep.candidates.len(), "candidate"),
            },
            run.folder.path.display()
        )));
        run.warnings
            .iter()
            .for_each(|warning| progress.warn(warning));
        let measuring = async {
            match site {
                Site::Here(pool) => {
                    let site = Rc::new(server::Site {
                        sweep,
                        workloads,
                        model_tokenizers,
                        stop: stop.clone(),
                        note: progress.notes(),
                    });
                    let local = Local {
                        workspace: &workspace,
                        pool,
                        fleet: LiveFleet {
                            site,
                            folder: run.folder.clone(),
                        },
                    };
                    coordinate(&workspace, &local, &mut run, &mut journal, began).await
                }
                Site::Slurm(settings) => {
                    let cluster = Slurm::cluster(&workspace, &settings, &run).await?;
                    coordinate(&workspace, &cluster, &mut run, &mut journal, began).await
                }
                Site::Kubernetes(namespace) => {
                    let cluster = Jobs::cluster(&workspace, *namespace, &workloads, &run).await?;
                    coordinate(&workspace, &cluster, &mut run, &mut journal, began).await
                }
            }
        };
        let ending = tokio::select! {
            ending = measuring => ending,
            never = progress.follow(workspace.folder.clone()) => match never {},
        };
        progress.clear();
        let outcome = match ending {
            Ok(Ending::Refused(reason)) => Err(anyhow::anyhow!(reason).into()),
            Ok(ending) => conclude(&run, &ending, &progress, json),
            Err(error) => Err(Failure::unable(error)),
        };
        if !matches!(run.ending, Some(Ending::Complete | Ending::Refused(_))) {
            let retry = if matches!(run.ending, Some(Ending::Abandoned(_))) {
                " --retry-failed"
            } else {
                ""
            };
            console::note(format!(
                "To continue: {}{retry}",
                text::shell_line(["servetune", "resume", &run.folder.path.to_string_lossy()])
            ));
        }
        // A signal comes first, whatever else went wrong.
        let exit = outcome.unwrap_or_else(Failure::show);
        (stop.signal().map_or(exit, Exit::signal), run)
    }
}

fn conclude(run: &Run, ending: &Ending, progress: &Progress, json: bool) -> Outcome {
    let mut summary = Report::of(run);
    let compared = summary.compare_with_reference();
    summary
        .warnings()
        .iter()
        .for_each(|warning| progress.warn(warning));
    report::write_outputs(&summary).map_err(Failure::unable)?;
    let finished = matches!(ending, Ending::Complete | Ending::TimeLimit);
    let is_provisional = summary
        .overall()
        .is_some_and(|(row, _)| row.found_on.is_some() || row.awaits_score);
    if run.header.marks_latest && finished && summary.has_winner() && !is_provisional {
        run.folder.mark_latest().map_err(Failure::unable)?;
    }
    let shown = summary.comparison.as_ref();
    if json {
        console::result(format!("{:#}", summary.json()))?;
    } else {
        console::result(
            shown
                .map(|comparison| format!("{comparison}\n\n"))
                .unwrap_or_default()
                + &report::terminal(&summary),
        )?;
    }
    compared.map_err(Failure::unable)?;
    Ok(match shown {
        _ if !summary.measured_any() => Exit::UNABLE,
        Some(comparison) if comparison.fails(run.header.fails_inconclusive) => Exit::REGRESSION,
        // Waiting for GPUs is the one other thing that can end a run after something was measured.
        _ if *ending != Ending::Complete => Exit::TIME_LIMIT,
        _ if !summary.has_winner() => Exit::OVER_BUDGET,
        _ => Exit::SUCCESS,
    })
}
