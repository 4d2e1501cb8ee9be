//! Fits a sweep's workloads to its models, before anything is started.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use crate::config::{DERIVED, Logged, NamedWorkload, Sweep, Target, check_against_models};
use crate::domain::{Candidate, mix};
use crate::load::hub_client;
use crate::model::{Device, ModelConfig};
use crate::server::{Control, ModelTokenizer, ModelTokenizers, inputs, model_files};
use crate::sim::Profile;
use crate::workload::dataset::Dataset;
use crate::workload::model_files::ModelFiles;
use crate::workload::{Workload, WorkloadSpec};

/// Rows of text beyond this many add tokenising time and nothing to the measurement.
const MOST_TEXT_ROWS: usize = 20_000;

pub struct Prepared {
    pub sweep: Sweep,
    /// Absent, without the network, for one whose lengths depend on a context that only a server or the hub can tell.
    pub workloads: Vec<Option<Workload>>,
    pub model_tokenizers: ModelTokenizers,
    /// By model.
    pub configs: HashMap<String, ModelConfig>,
    /// The GPU that candidates are sized for, once they have been fitted to any.
    pub device: Option<Device>,
}

/// Every error is the input's fault. Without `online`, the network is not used.
pub async fn prepare(mut sweep: Sweep, online: bool) -> Result<Prepared> {
    let configs = model_configs(&sweep, online).await?;
    let model_tokenizers = ModelTokenizers::default();
    let valid = || {
        sweep
            .candidates
            .iter()
            .filter(|candidate| candidate.invalid.is_none())
    };
    let contexts: Vec<Option<u32>> = valid()
        .map(|candidate| {
            candidate.context(
                configs
                    .get(&candidate.model)
                    .and_then(|config| config.context),
            )
        })
        .collect();
    let mut workloads = Vec::new();
    for index in 0..sweep.workloads.len() {
        let spec = &sweep.workloads[index].spec;
        // All candidates get the same requests. Lengths that adapt fit the shortest context, and fixed ones that
        // fit only some candidates make the others invalid.
        let adapts = spec.has_dataset() || spec.fills_context();
        let context = if adapts {
            contexts.iter().flatten().min().copied()
        } else {
            contexts
                .iter()
                .copied()
                .collect::<Option<Vec<u32>>>()
                .and_then(|all| all.into_iter().max())
        };
        sweep.workloads[index].context = context;
        if context.is_none() && !online && sweep.workloads[index].spec.fills_context() {
            workloads.push(None);
            continue;
        }
        let (workload, warnings) =
            build(&sweep, &sweep.workloads[index], &model_tokenizers, online).await?;
        sweep.workloads[index].fingerprint = fingerprint(&workload);
        sweep.workloads[index].has_own_text = workload.has_text();
        let logs = || workload.classes().iter().filter_map(Workload::dataset);
        sweep.workloads[index].logged = Logged {
            has_conversations: logs().any(Dataset::has_conversations),
            has_prefixes: logs().any(|log| log.rows.iter().any(|row| !row.blocks.is_empty())),
            bursts: workload.bursts(),
        };
        sweep.workloads[index].fleet = sweep.fleet(index, None);

        sweep.warnings.extend(warnings);
        workloads.push(Some(workload));
    }
    check_against_models(
        &mut sweep,
        &workloads.iter().flatten().collect::<Vec<_>>(),
        &configs,
    )?;
    sweep.inputs = Some(inputs(&sweep));
    // An exported key protects the servers that inherit it, and so must protect what is handed back.
    let contracts = sweep.candidates.iter().map(|it| it.engine().contract());
    let mut keys = contracts
        .filter(|it| it.reads_key_variable)
        .map(|it| it.key_variable);
    let has_key = keys.any(|name| sweep.secrets.get(name).is_some());
    sweep.access.keys = sweep.access.keys.max(has_key.into());
    let started = sweep
        .candidates
        .iter()
        .filter(|it| matches!(sweep.target_of(it), Target::Command { .. }));
    let mut open_ports = started.filter_map(|it| it.engine().open_port(it));
    sweep.warnings.extend(open_ports.next().map(str::to_owned));
    Ok(Prepared {
        sweep,
        workloads,
        model_tokenizers,
        configs,
        device: None,
    })
}

/// The workloads of a sweep that was prepared before, in another process.
pub async fn restore(sweep: &Sweep, model_tokenizers: &ModelTokenizers) -> Result<Vec<Workload>> {
    let mut workloads = Vec::new();
    for named in &sweep.workloads {
        let (workload, _) = build(sweep, named, model_tokenizers, true).await?;
        ensure!(
            fingerprint(&workload) == named.fingerprint,
            "the dataset of workload `{}`, or its tokenizer, has changed since the \
             run began; restore it, or begin a new run",
            named.name
        );
        workloads.push(workload);
    }
    Ok(workloads)
}

/// The same on a machine that lacks the files. `datasets` are those of all classes that have one, in order, and fitted.
pub fn restore_from(sweep: &Sweep, datasets: Vec<Dataset>) -> Result<Vec<Workload>> {
    let (mut datasets, mut workloads) = (datasets.into_iter(), Vec::new());
    for named in &sweep.workloads {
        let classes = class_specs(sweep, named).map(|spec| match spec.dataset {
            Some(_) => Workload::from_dataset(spec, datasets.next().unwrap_or_default()),
            None => Workload::synthetic(spec, named.context),
        });
        let workload = joined(named, classes.collect::<Result<_>>()?);
        ensure!(
            fingerprint(&workload) == named.fingerprint,
            "the dataset of workload `{}` was damaged on its way",
            named.name
        );
        workloads.push(workload);
    }
    Ok(workloads)
}

fn fingerprint(workload: &Workload) -> Option<String> {
    let datasets = workload.classes().iter().filter_map(Workload::dataset);
    Some(format!(
        "{:016x}",
        datasets.map(Dataset::fingerprint).reduce(mix)?
    ))
}

fn connect(sweep: &Sweep, online: bool) -> Result<Option<Control>> {
    let Target::Url(endpoint) = &sweep.target else {
        return Ok(None);
    };
    let control = Control::of(endpoint, &sweep.secrets)?;
    Ok(online.then_some(control))
}

async fn model_configs(sweep: &Sweep, online: bool) -> Result<HashMap<String, ModelConfig>> {
    let mut configs = HashMap::new();
    for candidate in &sweep.models() {
        let config = match &sweep.target {
            Target::Simulate(profile) if profile == DERIVED => {
                let files = ModelFiles {
                    hub: online.then(hub_client).flatten(),
                    ..model_files(sweep, candidate, false)
                };
                let config = files
                    .config()
                    .await
                    .context("`server.simulate: auto` needs the model's config.json")?;
                if let Err(reason) = &config.architecture {
                    bail!(
                        "{} cannot be simulated: {reason}; choose a profile such as h100-8b",
                        candidate.model
                    );
                }
                config
            }
            Target::Simulate(profile) => {
                let context = Profile::named(profile).context("server.simulate")?.context;
                let config = model_files(sweep, candidate, false)
                    .config()
                    .await
                    .unwrap_or_default();
                ModelConfig {
                    context: config.context.or(Some(context)),
                    ..config
                }
            }
            Target::Command { .. } => model_files(sweep, candidate, online)
                .config()
                .await
                .unwrap_or_default(),
            // A running server's context is its own, whatever the model allows. If it cannot be reached, the run will say so.
            Target::Url(_) => ModelConfig {
                context: served_context(sweep, candidate, online).await?,
                ..ModelConfig::default()
            },
        };
        configs.insert(candidate.model.clone(), config);
    }
    Ok(configs)
}

async fn served_context(sweep: &Sweep, candidate: &Candidate, online: bool) -> Result<Option<u32>> {
    let Some(control) = connect(sweep, online)? else {
        return Ok(None);
    };
    let adapts = sweep
        .workloads
        .iter()
        .any(|named| named.spec.has_dataset() || named.spec.fills_context());
    let models = control
        .wait_for_models(if adapts { sweep.startup_timeout_s } else { 0.0 })
        .await
        .unwrap_or_default();
    Ok(control.choose_model(&candidate.model, &models)?.context)
}

async fn build(
    sweep: &Sweep,
    named: &NamedWorkload,
    model_tokenizers: &ModelTokenizers,
    online: bool,
) -> Result<(Workload, Vec<String>)> {
    let place = if sweep.workloads.len() > 1 {
        format!("workloads.{}", named.name)
    } else {
        "workload".to_owned()
    };
    let (mut classes, mut warnings) = (Vec::new(), Vec::new());
    let names = named
        .spec
        .mix
        .iter()
        .map(|class| format!(".mix.{}", class.name));
    for (spec, name) in class_specs(sweep, named).zip(names.chain([String::new()])) {
        let (class, own) = build_class(sweep, spec, named.context, model_tokenizers, online)
            .await
            .with_context(|| format!("{place}{name}"))?;
        classes.push(class);
        warnings.extend(own);
    }
    Ok((joined(named, classes), warnings))
}

fn class_specs(sweep: &Sweep, named: &NamedWorkload) -> impl Iterator<Item = WorkloadSpec> {
    named.spec.classes().map(|spec| {
        let mut spec = WorkloadSpec {
            tokenizer: named.spec.tokenizer.clone(),
            prompts: named.spec.prompts,
            ..spec.clone()
        };
        sweep.secrets.expand_in(&mut spec.extra_body);
        spec
    })
}

fn joined(named: &NamedWorkload, mut classes: Vec<Workload>) -> Workload {
    if named.spec.mix.is_empty() {
        classes.remove(0)
    } else {
        Workload::mix(named.spec.clone(), classes)
    }
}

async fn build_class(
    sweep: &Sweep,
    spec: WorkloadSpec,
    context: Option<u32>,
    model_tokenizers: &ModelTokenizers,
    online: bool,
) -> Result<(Workload, Vec<String>)> {
    let Some(path) = &spec.dataset else {
        return Ok((Workload::synthetic(spec, context)?, Vec::new()));
    };
    let mut dataset = Dataset::read(path, &spec)?;
    dataset.thin_text(MOST_TEXT_ROWS);
    let candidate = &sweep.candidates[0];
    let model_tokenizer = if dataset.texts().is_empty() {
        None
    } else {
        Some(model_tokenizers.get(sweep, candidate, &spec, online).await)
    };
    let mut server = None;
    if let Some(control) = connect(sweep, online)?
        && model_tokenizer.is_some()
    {
        let models = control.wait_for_models(0.0).await.unwrap_or_default();
        server = Some((control.choose_model(&candidate.model, &models)?.id, control));
    }
    let server = server
        .as_ref()
        .map(|(model, control)| (control, model.as_str()));
    let (dataset, warnings) =
        fit_dataset(dataset, &spec, context, model_tokenizer.as_deref(), server).await?;
    Ok((Workload::from_dataset(spec, dataset)?, warnings))
}

/// Counts a dataset's text with the local tokenizer, or else the server's, and fits its rows to the context.
pub async fn fit_dataset(
    mut dataset: Dataset,
    spec: &WorkloadSpec,
    context: Option<u32>,
    model_tokenizer: Option<&ModelTokenizer>,
    server: Option<(&Control, &str)>,
) -> Result<(Dataset, Vec<String>)> {
    let (texts, mut warnings) = (dataset.texts(), Vec::new());
    let mut counts = if texts.is_empty() {
        Some(Vec::new())
    } else {
        model_tokenizer.and_then(|model_tokenizer| model_tokenizer.count(&texts))
    };
    if let Some((control, model)) = server
        && counts.is_none()
    {
        counts = control.count_tokens(model, &texts).await;
    }
    let counts = counts.unwrap_or_else(|| {
        warnings.push(
            "the dataset's lengths are estimated at four characters a token, for want of \
             a tokenizer; set workload.tokenizer"
                .to_owned(),
        );
        texts
            .iter()
            .map(|text| text.len().div_ceil(4) as u32)
            .collect()
    });
    dataset.fit(&counts, spec, context)?;
    warnings.extend(
        dataset
            .lost_anything()
            .then(|| format!("dataset: {}", dataset.summary())),
    );
    Ok((dataset, warnings))
}
