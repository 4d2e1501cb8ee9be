//! `run`: every check that can be made before anything is started or written, and then the sweep.

use std::path::{Path, PathBuf};

use anyhow::Context;

use super::exit::{Failure, Outcome};
use super::invocation::{Invocation, Site};
use super::signals;
use crate::config::{self, Sweep};
use crate::domain::{Clock, mask, text};
use crate::engine::Knob::MaxLen;
use crate::run::{Earlier, Relation, prepare};
use crate::server::{ModelTokenizers, Pool, refuse_unknown_flags, strange_flags};
use crate::store::{Folder, Header, Run};
use crate::workload::Workload;

#[derive(clap::Args)]
pub struct SweepFile {
    /// The sweep file, in YAML
    pub file: PathBuf,
    /// Override a key with a YAML value, such as --set 'sweep.max-num-seqs=[64, 128]'
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  servetune run sweep.yaml
  servetune run sweep.yaml --set search.strategy=guided --set search.time-limit=2h
  servetune run sweep.yaml --set slo.p99-e2el=300ms --extend results/sweep/latest
  servetune run nightly.yaml --compare-to results/nightly/reference")]
pub struct Arguments {
    #[command(flatten)]
    sweep: SweepFile,
    /// The run folder, new or empty [default: results/NAME/TIMESTAMP]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Compare with this run at the end, and exit 4 if its winner has regressed
    #[arg(long, value_name = "DIR")]
    compare_to: Option<PathBuf>,
    /// The smallest drop that counts as a regression
    #[arg(long, default_value = "5%", value_parser = super::compare::threshold, requires = "compare_to")]
    threshold: f64,
    /// Exit 4 also when a regression can be neither shown nor ruled out
    #[arg(long, requires = "compare_to")]
    fail_inconclusive: bool,
    /// Start with this run's evidence, and measure only what is missing
    #[arg(long, value_name = "DIR", conflicts_with = "compare_to")]
    extend: Option<PathBuf>,
}

/// A sweep that has passed every check.
pub struct Checked {
    pub header: Header,
    workloads: Vec<Workload>,
    model_tokenizers: ModelTokenizers,
    site: Site,
    began: f64,
}

impl Checked {
    pub async fn new(mut sweep: Sweep, earlier: &[(&Path, Relation)]) -> anyhow::Result<Checked> {
        let earlier = Earlier::read_all(&mut sweep, earlier)?;
        let began = Clock::default().now();
        let site = Site::check(&sweep).await?;
        let mut prepared = prepare(sweep, true).await?;
        match site.pool() {
            Some(pool) => {
                prepared.fit_to(pool);
                prepared.sweep.warnings.extend(pool.warning.clone());
            }
            None => prepared.fit_to(&Pool::for_planning(&prepared.sweep)?),
        }
        let sweep = &mut prepared.sweep;
        // `resume` must find the Jobs again, whichever context is the current one by then.
        if let Site::Kubernetes(namespace) = &site {
            sweep.kubernetes = Some(namespace.settings.clone());
        }
        // This machine may have no vLLM to ask.
        if sweep.is_on_cluster() {
            sweep.warnings.extend(strange_flags(sweep));
        } else if let Some(doubt) = strange_flags(sweep).first() {
            super::console::note(format!("asking the installed engine, because {doubt}"));
            refuse_unknown_flags(sweep).await;
        }
        sweep.check_any_valid()?;
        let typed: Vec<String> = std::env::args_os()
            .skip(1)
            .map(|word| mask::masked(&word.to_string_lossy()))
            .collect();
        let command = text::shell_line(
            ["servetune"]
                .into_iter()
                .chain(typed.iter().map(String::as_str)),
        );
        let mut header = Header::new(prepared.sweep, command);
        let gpu_model = site.pool().and_then(Pool::gpu_model);
        for earlier in earlier {
            earlier.hand_on(&mut header, gpu_model.as_deref())?;
        }
        let workloads = prepared
            .workloads
            .into_iter()
            .collect::<Option<_>>()
            .with_context(|| format!("`input-len: max` needs {MaxLen}"))?;
        Ok(Checked {
            header,
            workloads,
            model_tokenizers: prepared.model_tokenizers,
            site,
            began,
        })
    }

    pub fn begin(self, folder: Folder) -> Result<Invocation, Failure> {
        let (run, journal) =
            Run::create(folder, self.header, self.began).map_err(Failure::unable)?;
        let Checked {
            workloads,
            model_tokenizers,
            site,
            began,
            ..
        } = self;
        Ok(Invocation {
            time_limit_s: run.sweep().time_limit_s,
            run,
            journal,
            workloads,
            model_tokenizers,
            site,
            began,
        })
    }
}

/// Creates `parent/name`, or that with a number if another run has taken it.
pub fn fresh_folder(parent: &Path, name: &str) -> Result<Folder, Failure> {
    let create = || {
        std::fs::create_dir_all(parent)?;
        let mut number = 1;
        loop {
            let path = parent.join(if number == 1 {
                name.to_owned()
            } else {
                format!("{name}_{number}")
            });
            match std::fs::create_dir(&path) {
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => number += 1,
                outcome => return outcome.map(|()| Folder::at(path)),
            }
        }
    };
    create()
        .with_context(|| format!("cannot create a run folder in {}", parent.display()))
        .map_err(Failure::unable)
}

pub async fn run(arguments: Arguments, json: bool) -> Outcome {
    let sweep = config::load(&arguments.sweep.file, &arguments.sweep.set)?;
    let out = arguments.out.map(Folder::at);
    out.iter().try_for_each(Folder::check_unused)?;
    if out.is_none() {
        Folder::at("results").check_path()?;
    }
    let reference = arguments
        .compare_to
        .as_deref()
        .map(|dir| (dir, Relation::Reference(arguments.threshold)));
    let evidence = arguments
        .extend
        .as_deref()
        .map(|dir| (dir, Relation::Evidence));
    let mut checked = Checked::new(
        sweep,
        &Vec::from_iter(reference.into_iter().chain(evidence)),
    )
    .await?;
    let header = &mut checked.header;
    header.fails_inconclusive = arguments.fail_inconclusive;
    header.marks_latest = out.is_none();
    let (stop, now) = (
        signals::listen()?,
        jiff::Timestamp::now()
            .strftime("%Y-%m-%dT%H-%M-%SZ")
            .to_string(),
    );
    let folder = out.map_or_else(
        || fresh_folder(&Path::new("results").join(header.sweep.folder_name()), &now),
        Ok,
    )?;
    Ok(checked.begin(folder)?.see_through(&stop, json).await.0)
}
