//! A whole sweep file.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};
use indexmap::IndexMap;

use super::candidates::Baseline;
use super::file::{Confirm, File, Search, Server};
use super::node::locate;
use super::node::{Kind, Node, canonical_key, read_text};
use super::read_flags::{Reader, as_map};
use super::read_server;
use super::read_servers::{self, Start};
use super::secrets::Secrets;
use super::sweep::{Access, DERIVED, NamedServer, Sweep, Target};
use super::values::At;
use super::{
    Hardware, candidates, container, hardware, kubernetes, read_auto, read_capacity, read_search,
    read_slo, read_workload,
};
use crate::domain::{Candidate, EngineName, Loads};
use crate::rate::Strategy;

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

/// Those of all servers, and each server that has a name.
fn first_candidates(
    file: &At<File>,
    starts: &[Start],
    is_auto: bool,
    reader: &mut Reader,
) -> Result<(Vec<Candidate>, IndexMap<String, NamedServer>)> {
    // Both of these compare with a baseline.
    let needs_baseline = is_auto || file.quality.as_deref().is_some();
    let unsaid = file.node.with(Kind::Scalar(needs_baseline.into()));
    let given = file.baseline.as_deref();
    let node = given
        .filter(|it| !matches!(it.switch(), Ok(false)))
        .unwrap_or(&unsaid);
    let names: Vec<&str> = starts
        .iter()
        .filter_map(|it| it.base.server.as_deref())
        .collect();
    let named = candidates::named_servers(node, &names)?.and_then(|mut names| names.pop());
    let today = starts
        .iter()
        .find(|it| it.base.server == named)
        .unwrap_or(&starts[0]);
    let maps = file
        .sweep
        .as_deref()
        .filter(|_| !is_auto)
        .map_or(Ok(Vec::new()), Node::items)?;
    let (mut all, mut servers) = (Vec::new(), IndexMap::new());
    for Start {
        target,
        image,
        base,
        own_keys,
    } in starts
    {
        let is_todays = base.server == today.base.server;
        let baseline = Baseline {
            node,
            engine: today.base.engine,
            is_todays,
            overridden: if is_todays { &[] } else { own_keys },
        };
        let mut own_maps = Vec::new();
        for map in &maps {
            let named = candidates::named_servers(map, &names)?;
            let applies =
                named.is_none_or(|named| named.iter().any(|it| Some(it) == base.server.as_ref()));
            own_maps.extend(applies.then(|| map.clone()));
        }
        let mut own = match is_auto {
            true => Vec::from_iter(candidates::read_baseline(&baseline, base, &[], reader)?),
            false => candidates::expand(base, &own_maps, &baseline, reader)?,
        };
        let server = NamedServer {
            target: target.clone(),
            image: image.clone(),
            flags: base.flags.clone(),
            baseline: own.iter().find(|it| it.baseline).map(|it| it.id.clone()),
        };
        servers.extend(base.server.clone().map(|name| (name, server)));
        own.iter_mut().for_each(|it| it.baseline &= is_todays);
        all.extend(own);
    }
    let mut ids = HashSet::new();
    if let Some(twice) = all.iter().find(|it| !ids.insert(it.id.to_lowercase())) {
        return Err(file.node.error(format!(
            "two candidates would be called {}; rename a server",
            twice.id
        )));
    } else if all
        .iter()
        .any(|it| it.model.is_empty() || it.model.starts_with('-'))
    {
        return Err(file
            .node
            .error("`model` is missing; give a hub id or a folder"));
    }
    Ok((all, servers))
}

pub(super) fn with_assignments(mut root: Node, assignments: &[String]) -> Result<Node> {
    root.entries()?;
    if let Kind::Map(entries) = &mut root.kind {
        // A bare `slurm:` asks for Slurm with its defaults, and the like.
        for (key, node) in entries.iter_mut().filter(|(_, node)| node.is_null()) {
            if ["slurm", "kubernetes"].contains(&canonical_key(key).as_str()) {
                node.kind = Kind::Map(Vec::new());
            }
        }
    }
    for assignment in assignments {
        root.set(assignment, &|key, node| {
            if key == "args" {
                *node = as_map(node)?;
            }
            Ok(())
        })?;
    }
    Ok(root)
}

/// `origin` names the text in errors, and relative paths start at `dir`.
pub fn parse(
    yaml: &str,
    origin: &str,
    default_name: &str,
    dir: &Path,
    assignments: &[String],
) -> Result<Sweep> {
    let file = At::<File>::read(with_assignments(Node::parse(yaml, origin)?, assignments)?)?;
    let (no_server, no_search) = Default::default();
    let server = file.server.as_ref().unwrap_or(&no_server);
    let search = file.search.as_ref().unwrap_or(&no_search);

    let (mut secrets, mut warnings) = (Secrets::default(), read_slo::bare_seconds(&file.node));
    let mut access = Access::default();
    let mut reader = Reader {
        engine: EngineName::default(),
        dir,
        secrets: &mut secrets,
        access: &mut access,
        warnings: &mut warnings,
    };
    let mut starts = read_servers::starts(&file, server, &mut reader)?;
    let auto = read_auto::auto(&file, &starts[0].base.flags, dir)?;
    let (candidates, servers) = first_candidates(&file, &starts, auto.is_some(), &mut reader)?;
    let Start { target, base, .. } = starts.swap_remove(0);
    let model = Some(base.model).filter(|model| !model.is_empty());
    let settings = read_search::settings(search, auto.is_some())?;
    let derives = target == Target::Simulate(DERIVED.to_owned());
    let hardware = server.hardware.as_ref().map(hardware::read);
    let usual_start_s = if server.url.is_some() { 120.0 } else { 1200.0 };
    let slurm = file.slurm.as_ref().and_then(|it| it.0.as_ref());
    let quality = file
        .quality
        .as_ref()
        .map(|it| read_auto::quality(it, dir, &mut secrets));
    let mut sweep = Sweep {
        name: file.name.as_deref().unwrap_or(default_name).to_owned(),
        model: model.unwrap_or_else(|| candidates[0].model.clone()),
        dir: dir.to_owned(),
        file: None,
        inputs: None,
        sizes: None,
        access,
        baseline_image: file.baseline_image.clone(),
        baseline_replicas: file.baseline_replicas.map(|it| it.0),
        baseline_file: file.baseline_file.as_ref().map(|path| locate(path, dir)),
        gpus: server.gpus.as_deref().cloned(),
        hardware: hardware
            .or(derives.then(|| Hardware::named("H100", 1)))
            .transpose()?,
        share_gpus: server.share_gpus.unwrap_or(false),
        parallel: server.parallel.map(|it| it.0 as usize),
        wait_for_gpus_s: *server.wait_for_gpus.as_deref().unwrap_or(&600.0),
        startup_timeout_s: *server.startup_timeout.as_deref().unwrap_or(&usual_start_s),
        memory_ceiling: None,
        workloads: read_workload::workloads(&file, dir)?,
        reuse_server: search
            .reuse_server
            .unwrap_or(settings.strategy == Strategy::Guided),
        search: settings,
        stall_timeout_s: *search.stall_timeout.as_deref().unwrap_or(&120.0),
        time_limit_s: search.time_limit.as_deref().copied(),
        warm_start: search.warm_start.as_ref().map(|path| locate(path, dir)),
        confirm_full_node: search.confirm == Some(Confirm::FullNode),
        capacity: file.capacity.as_ref().map(read_capacity::capacity),
        profile: file.profile.unwrap_or(false),
        slurm: slurm
            .map(|it| read_server::slurm(it, &mut secrets))
            .transpose()?,
        kubernetes: None,
        quality: quality.transpose()?,
        auto,
        target,
        servers,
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
    sweep.note_diffs();
    check_combinations(&sweep, &file, server, search)?;
    if let Some(given) = file.kubernetes.as_ref().and_then(|it| it.0.as_ref()) {
        sweep.kubernetes = Some(kubernetes::read(given, server.image.clone(), &mut sweep)?);
    }
    for mut own in sweep.by_server() {
        own.warnings.clear();
        let blamed = file
            .servers
            .as_ref()
            .map(|it| &it.node)
            .or(server.command.as_deref());
        let checked = container::check_variables(&mut own);
        checked.map_err(|problem| blamed.unwrap_or(&file.node).error(problem))?;
        sweep.warnings.extend(own.warnings);
    }
    Ok(sweep)
}

fn check_combinations(
    sweep: &Sweep,
    file: &At<File>,
    server: &At<Server>,
    search: &At<Search>,
) -> Result<()> {
    if server.url.is_some() {
        let mut keys = vec![
            "sweep",
            "baseline",
            "baseline-file",
            "quality",
            "servers",
            "slurm",
            "kubernetes",
        ];
        keys.extend(sweep.profile.then_some("profile"));
        file.node.refuse(
            &keys,
            "this needs servers that servetune starts; remove it, or remove `server.url`",
        )?;
    }
    let has_kubernetes = file.kubernetes.as_ref().is_some_and(|it| it.0.is_some());
    let each = file.servers.iter().flat_map(|it| it.values());
    for server in each.chain([server]).filter(|_| !has_kubernetes) {
        let reason = "this applies only under `kubernetes`; elsewhere, name the image in a `command` that runs a container";
        server.node.refuse(&["image"], reason)?;
    }
    if has_kubernetes && sweep.slurm.is_some() {
        file.node.refuse(
            &["slurm"],
            "this cannot be combined with `kubernetes`; keep one",
        )?;
    }
    if has_kubernetes || sweep.slurm.is_some() {
        server
            .node
            .refuse(&["gpus"], "the cluster chooses the GPUs; remove this")?;
        if sweep.confirm_full_node {
            search.node.refuse(&["confirm"], "`full-node` is not available in a cluster; under Slurm, add --exclusive to sbatch-args for a quiet node")?;
        }
    }
    let lacks_budget = sweep.workloads.iter().any(|it| it.slo.limits.is_empty());
    if sweep.search.loads == Loads::AnyUsers && lacks_budget {
        search.node.refuse(&["concurrency"], "without a latency budget any number of users passes; add `slo`, or list the numbers to measure")?;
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
