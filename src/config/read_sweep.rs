//! A whole sweep file.

use std::path::Path;

use anyhow::{Context, Result};

use super::keys::{self, Section};
use super::node::locate;
use super::node::{Kind, Node, read_text};
use super::read_flags::{Reader, as_map};
use super::read_server::{self, locate_model};
use super::secrets::Secrets;
use super::sweep::{Access, DERIVED, Sweep, Target};
use super::{
    Hardware, candidates, container, hardware, read_auto, read_capacity, read_search, read_slo,
    read_workload,
};
use crate::domain::{Candidate, Loads};
use crate::rate::{Settings, Strategy};

/// Reads a sweep file, with `--set` assignments laid over it.
pub fn load(path: &Path, assignments: &[String]) -> Result<Sweep> {
    let absolute =
        std::path::absolute(path).with_context(|| format!("cannot read {}", path.display()))?;
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let sweep = parse(
        &read_text(path)?,
        &path.display().to_string(),
        &stem,
        absolute.parent().unwrap_or(&absolute),
        assignments,
    )?;
    Ok(Sweep {
        file: absolute.to_str().map(Into::into),
        ..sweep
    })
}

/// A bare `slurm:` asks for Slurm with its defaults.
fn slurm_section<'a>(root: &'a Node, assignments: &[String]) -> Result<Option<&'a Node>> {
    let slurm = root.entries()?.iter().find(|(key, node)| {
        key.eq_ignore_ascii_case("slurm")
            && !matches!(node.kind, Kind::Scalar(serde_json::Value::Bool(false)))
    });
    Ok(slurm.map(|(_, node)| node).filter(|node| {
        !(node.is_null() && assignments.iter().any(|set| set.starts_with("slurm=")))
    }))
}

fn search_settings(search: &Section, is_auto: bool) -> Result<Settings> {
    let mut settings = read_search::settings(search)?;
    if is_auto {
        if let Some(node) = search.get("strategy")
            && settings.strategy == Strategy::Grid
        {
            return Err(node.error(
                "`sweep: auto` chooses its own candidates, so it has no grid; remove this, or list the values under `sweep`",
            ));
        }
        settings.strategy = Strategy::Guided;
    }
    Ok(settings)
}

fn first_candidates(
    root: &Node,
    top: &Section,
    base: &Candidate,
    is_auto: bool,
    reader: &mut Reader,
) -> Result<Vec<Candidate>> {
    // Both of these compare with a baseline.
    let needs_baseline = is_auto || top.get("quality").is_some();
    let unsaid = root.with(Kind::Scalar(needs_baseline.into()));
    let baseline = top
        .get("baseline")
        .filter(|node| !matches!(node.switch(), Ok(false)))
        .unwrap_or(&unsaid);
    let candidates = match is_auto {
        true => Vec::from_iter(candidates::read_baseline(baseline, base, &[], reader)?),
        false => candidates::expand(base, top.get("sweep"), baseline, reader)?,
    };
    if candidates
        .iter()
        .any(|candidate| candidate.model.is_empty() || candidate.model.starts_with('-'))
    {
        return Err(root.error("`model` is missing; give a hub id or a folder"));
    }

    Ok(candidates)
}

/// `origin` names the text in errors, and relative paths start at `dir`.
pub fn parse(
    yaml: &str,
    origin: &str,
    default_name: &str,
    dir: &Path,
    assignments: &[String],
) -> Result<Sweep> {
    let mut root = Node::parse(yaml, origin)?;
    root.entries()?;
    for assignment in assignments {
        root.set(assignment, &|key, node| {
            if key == "args" {
                *node = as_map(node)?;
            }
            Ok(())
        })?;
    }
    let top = Section::new(Some(&root), keys::TOP)?;
    let (server, search) = (
        Section::new(top.get("server"), keys::SERVER)?,
        Section::new(top.get("search"), keys::SEARCH)?,
    );

    let (mut secrets, mut warnings) = (Secrets::default(), read_slo::bare_seconds(&root));
    let (target, in_command) = read_server::target(&server, dir, &mut secrets)?;
    let env = read_server::base_env(&server, &mut secrets)?;
    let mut access = Access::default();
    let mut reader = Reader {
        dir,
        secrets: &mut secrets,
        access: &mut access,
        warnings: &mut warnings,
    };
    let (flags, configured_model) = read_server::base_flags(&server, in_command, &mut reader)?;
    let model = top
        .read("model", Node::text)?
        .or(configured_model)
        .map(|model| locate_model(model.trim(), dir))
        .unwrap_or_default();
    let base = Candidate {
        model: model.clone(),
        flags,
        env,
        ..Candidate::default()
    };
    let auto = read_auto::auto(&top, &base.flags)?;
    let candidates = first_candidates(&root, &top, &base, auto.is_some(), &mut reader)?;
    let slurm = slurm_section(&root, assignments)?;
    let settings = search_settings(&search, auto.is_some())?;
    let derives = target == Target::Simulate(DERIVED.to_owned());
    let mut sweep = Sweep {
        name: top
            .read("name", Node::text)?
            .unwrap_or_else(|| default_name.to_owned()),
        model: if model.is_empty() {
            candidates[0].model.clone()
        } else {
            model
        },
        dir: dir.to_owned(),
        file: None,
        inputs: None,
        sizes: None,
        access,
        baseline_image: top.read("baseline-image", Node::text)?,
        baseline_replicas: top.read("baseline-replicas", |node| node.count(1..=100_000))?,
        gpus: server.read("gpus", read_server::gpus)?,
        hardware: server.read("hardware", hardware::read)?.or(if derives {
            Some(Hardware::named("H100", 1)?)
        } else {
            None
        }),
        share_gpus: server.read("share-gpus", Node::switch)?.unwrap_or(false),
        parallel: server
            .read("parallel", |node| node.count(1..=1024))?
            .map(|count| count as usize),
        wait_for_gpus_s: server
            .read("wait-for-gpus", Node::duration)?
            .unwrap_or(600.0),
        startup_timeout_s: server
            .read("startup-timeout", Node::positive_duration)?
            .unwrap_or(if server.get("url").is_some() {
                120.0
            } else {
                1200.0
            }),
        memory_ceiling: None,
        workloads: read_workload::workloads(&top, &root, dir)?,
        reuse_server: search
            .read("reuse-server", Node::switch)?
            .unwrap_or(settings.strategy == Strategy::Guided),
        search: settings,
        stall_timeout_s: search
            .read("stall-timeout", Node::positive_duration)?
            .unwrap_or(120.0),
        time_limit_s: search.read("time-limit", Node::positive_duration)?,
        warm_start: search.read("warm-start", |node| Ok(locate(&node.text()?, dir)))?,
        confirm_full_node: search
            .read("confirm", |node| {
                node.choice(&[("quiet", false), ("full-node", true)])
            })?
            .unwrap_or(false),
        capacity: top.read("capacity", read_capacity::capacity)?,
        profile: top.read("profile", Node::switch)?.unwrap_or(false),
        slurm: slurm
            .map(|node| read_server::slurm(node, &mut secrets))
            .transpose()?,
        quality: top.read("quality", |node| {
            read_auto::quality(node, dir, &mut secrets)
        })?,
        auto,
        target,
        candidates,
        secrets,
        warnings,
    };
    for workload in &mut sweep.workloads {
        sweep.secrets.keep_from(&mut workload.spec.extra_body);
        for class in &mut workload.spec.mix {
            sweep.secrets.keep_from(&mut class.spec.extra_body);
        }
    }
    sweep.measure_departures();
    check_combinations(&sweep, &top, &server, &search)?;
    if let Some(command) = server.get("command") {
        container::check_variables(&mut sweep).map_err(|problem| command.error(problem))?;
    }
    Ok(sweep)
}

fn check_combinations(
    sweep: &Sweep,
    top: &Section,
    server: &Section,
    search: &Section,
) -> Result<()> {
    let refuse =
        |node: Option<&Node>, reason: &str| node.map_or(Ok(()), |node| Err(node.error(reason)));
    if matches!(sweep.target, Target::Url(_)) {
        let starts_servers = ["sweep", "baseline", "quality", "slurm"]
            .iter()
            .find_map(|key| top.get(key))
            .or(if sweep.profile {
                top.get("profile")
            } else {
                None
            });
        refuse(
            starts_servers,
            "this needs servers that servetune starts; remove it, or remove `server.url`",
        )?;
    }
    if sweep.slurm.is_some() {
        refuse(server.get("gpus"), "Slurm chooses the GPUs; remove this")?;
        if sweep.confirm_full_node {
            refuse(
                search.get("confirm"),
                "`full-node` is not available with `slurm`; add --exclusive to \
                 sbatch-args for a quiet node",
            )?;
        }
    }
    if sweep.search.loads == Loads::AnyUsers
        && sweep
            .workloads
            .iter()
            .any(|workload| workload.slo.limits.is_empty())
    {
        refuse(
            search.get("concurrency"),
            "without a latency budget any number of users passes; add `slo`, or list \
             the numbers to measure",
        )?;
    }
    Ok(())
}

impl Sweep {
    /// The name as it stands in paths.
    pub fn folder_name(&self) -> String {
        Some(candidates::slug(&self.name))
            .filter(|slug| !slug.is_empty())
            .map_or("sweep".to_owned(), |slug| slug.chars().take(100).collect())
    }
}
