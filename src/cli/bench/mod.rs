//! `bench`: one load run against a running endpoint.

mod arguments;
mod setup;

use std::io::Write;

use anyhow::{Context, anyhow};
use clap::ValueEnum;
use indicatif::ProgressBar;
use serde_json::{Map, Value, json};

pub use arguments::{Arguments, explain, respell};

use super::exit::{Exit, Failure, Outcome};
use super::progress::bar_style;
use super::{console, signals};
use crate::domain::Cause;
use crate::domain::{Load, Measurement, Purpose, TrialPlan, mix, text};
use crate::load::{Breakdown, Extras, LoadRun, Pace, count_warnings, raise_file_limit};
use crate::report::bench::{Wanted, details, figures, summary};
use crate::server::Listed;
use crate::server::{Control, Session};
use crate::store::write_atomically;
use crate::workload::Workload;

async fn served_model(arguments: &Arguments, control: &Control) -> Result<Listed, Failure> {
    let patience_s = arguments.ready_check_timeout_sec;
    let mut models = control.wait_for_models(patience_s.min(1.0)).await;
    if patience_s > 1.0
        && models
            .as_ref()
            .is_err_and(|fault| fault.cause == Cause::NotReady)
    {
        console::note(format!(
            "waiting up to {} for {}",
            text::duration(patience_s),
            control.connection.url("")
        ));
        models = control.wait_for_models(patience_s - 1.0).await;
    }
    let mut models = models.map_err(Failure::unable)?;
    // A name given for requests is sent as it is, listed or not.
    models.retain(|model| {
        arguments
            .served_model_name
            .as_ref()
            .is_none_or(|name| model.id == *name)
    });
    let wanted = arguments
        .served_model_name
        .as_ref()
        .or(arguments.model.as_ref())
        .or(models.first().map(|model| &model.id));
    let Some(wanted) = wanted else {
        return Err(Failure::unable(anyhow!(
            "{}; or name the model with --model",
            control.why_no_models().await
        )));
    };
    let served = control.choose_model(wanted, &models).context("--model")?;
    Ok(served)
}

/// A send lag beyond this shows in the figures.
const LONG_LAG_S: f64 = 0.25;

pub async fn bench(arguments: Arguments, json: bool) -> Outcome {
    let ((spec, dataset), control) = (arguments.spec()?, Control::new(arguments.connection()?)?);
    let metadata = setup::pairs("--metadata", &arguments.metadata)?;
    let at_once = arguments
        .max_concurrency
        .or(arguments.request_rate.is_infinite().then_some(u32::MAX));
    raise_file_limit(at_once.map_or(0, |streams| streams.min(arguments.num_prompts) as usize))?;

    let patience_s = arguments.ready_check_timeout_sec;
    let served = served_model(&arguments, &control).await?;
    let model = arguments
        .model
        .clone()
        .or(served.root)
        .unwrap_or_else(|| served.id.clone());
    let model_tokenizer = arguments.model_tokenizer(&model, &spec).await;
    let workload = match dataset {
        Some(dataset) => {
            arguments
                .dataset_workload(
                    spec,
                    dataset,
                    served.context,
                    &model_tokenizer,
                    (&control, &served.id),
                )
                .await?
        }
        None => Workload::synthetic(spec, served.context)?,
    };
    let mut session = Session::new(control, served.id, arguments.stall_timeout_sec, false);
    let bodies = session
        .probe(&workload, &model_tokenizer, patience_s)
        .await
        .map_err(Failure::unable)?;
    let tokenizer = { model_tokenizer }.name;
    session.warnings.drain(..).for_each(console::warn);

    let rows = match workload.dataset() {
        Some(dataset) if arguments.no_oversample => dataset.rows.len(),
        _ => usize::MAX,
    };
    let (count, cap) = (
        rows.min(arguments.num_prompts.div_ceil(workload.documents()) as usize),
        arguments.max_concurrency.map(|cap| cap as usize),
    );
    let (stop, warmups) = (signals::listen()?, arguments.num_warmups as usize);
    let mut prime = async |purpose, rate, seed, requests| {
        let plan = TrialPlan::counted(0, purpose, Load::Rate(rate), seed, requests);
        let run = session
            .primed_run(&workload, &bodies, &plan, Pace::Open { rate, cap })
            .await;
        session.skip_serials(requests);
        run.map_err(Failure::unable)
    };
    if warmups > 0 {
        let run = prime(
            Purpose::WarmUp,
            f64::INFINITY,
            mix(arguments.seed, 1),
            warmups,
        )
        .await?;
        run.run(&mut |_| stop.signal().is_some()).await;
    }
    let run = prime(
        Purpose::Decide,
        arguments.request_rate,
        arguments.seed,
        count,
    )
    .await?;
    let bar = if arguments.disable_tqdm {
        ProgressBar::hidden()
    } else {
        ProgressBar::new(count as u64)
            .with_style(bar_style("{bar:30} {pos}/{len} requests, {elapsed}"))
    };
    if arguments.profile {
        session
            .control
            .profile(true)
            .await
            .map_err(Failure::unable)?;
    }
    let before = session.control.gauges().await;
    let mut watch = |so_far: &Measurement| {
        bar.set_position((so_far.completed + so_far.failed) as u64);
        stop.signal().is_some()
    };
    let (mut measurement, extras, breakdown) = LoadRun {
        keep_details: arguments.save_detailed,
        ..run
    }
    .run(&mut watch)
    .await;
    bar.finish_and_clear();
    if let Some(before) = before
        && let Some(after) = session.control.gauges().await
    {
        after.note_gains(&before, &mut measurement.counts);
    }
    if arguments.profile {
        session
            .control
            .profile(false)
            .await
            .unwrap_or_else(console::warn);
    }
    count_warnings(&measurement, &workload, &tokenizer)
        .iter()
        .for_each(console::warn);
    let mut result = heading(&arguments, &model, &tokenizer, count);
    result.extend(
        metadata
            .into_iter()
            .map(|(key, value)| (key.to_owned(), value.into())),
    );
    present(&arguments, result, &measurement, extras, json)?;
    stop.signal().map_or_else(
        || verdict(&measurement, breakdown),
        |number| Ok(Exit::signal(number)),
    )
}

fn heading(
    arguments: &Arguments,
    model: &str,
    tokenizer: &str,
    count: usize,
) -> Map<String, Value> {
    let backend = arguments
        .backend
        .to_possible_value()
        .map(|value| value.get_name().to_owned());
    let or_inf = |number: f64| {
        if number.is_finite() {
            json!(number)
        } else {
            json!("inf")
        }
    };
    let fields = [
        (
            "date",
            json!(
                jiff::ZonedDateTime::now()
                    .strftime("%Y%m%d-%H%M%S")
                    .to_string()
            ),
        ),
        ("endpoint_type", json!(backend)),
        ("backend", json!(backend)),
        ("label", json!(arguments.label)),
        ("model_id", json!(model)),
        ("tokenizer_id", json!(tokenizer)),
        ("num_prompts", json!(count)),
        ("request_rate", or_inf(arguments.request_rate)),
        ("burstiness", or_inf(arguments.burstiness)),
        ("max_concurrency", json!(arguments.max_concurrency)),
    ];
    fields
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

fn present(
    arguments: &Arguments,
    mut result: Map<String, Value>,
    measurement: &Measurement,
    extras: Extras,
    json: bool,
) -> Result<(), Failure> {
    let wanted = Wanted {
        metrics: arguments.percentile_metrics.clone(),
        percentiles: arguments.metric_percentiles.clone(),
        goodput: arguments.goodput.clone(),
    };
    result.extend(figures(measurement, &extras, &wanted));
    let shown = summary(&result, &wanted);
    if arguments.save_detailed {
        result.extend(details(measurement, extras));
    }
    let result = Value::Object(result);
    console::result(if json { format!("{result:#}") } else { shown })?;
    if arguments.save_result || arguments.append_result {
        save(arguments, &result).map_err(Failure::unable)
    } else {
        Ok(())
    }
}

fn save(arguments: &Arguments, result: &Value) -> anyhow::Result<()> {
    let word = |key: &str| text::word(&result[key]);
    let (label, model) = (
        arguments
            .label
            .clone()
            .unwrap_or_else(|| word("backend"))
            .replace('/', "-"),
        word("model_id"),
    );
    let cap = arguments
        .max_concurrency
        .map(|cap| format!("-concurrency{cap}"))
        .unwrap_or_default();
    let usual = format!(
        "{label}-{}qps{cap}-{}-{}.json",
        word("request_rate"),
        model
            .trim_end_matches('/')
            .rsplit('/')
            .next()
            .unwrap_or_default(),
        word("date")
    );
    let path = arguments
        .result_dir
        .clone()
        .unwrap_or_default()
        .join(arguments.result_filename.clone().unwrap_or(usual.into()));
    if arguments.append_result && path.exists() {
        let append = || {
            let mut file = std::fs::OpenOptions::new().append(true).open(&path)?;
            let separator = if file.metadata()?.len() > 0 { "\n" } else { "" };
            file.write_all(format!("{separator}{result}").as_bytes())
        };
        append().with_context(|| format!("cannot write {}", path.display()))?;
    } else {
        write_atomically(&path, false, |file| Ok(write!(file, "{result}")?))?;
    }
    console::note(format!("saved {}", path.display()));
    Ok(())
}

fn verdict(measurement: &Measurement, breakdown: Option<Breakdown>) -> Outcome {
    let first_error = measurement.first_error.as_deref().unwrap_or_default();
    if let Some(breakdown) = breakdown {
        return Err(Failure::unable(anyhow!("the run ended early: {breakdown}")));
    } else if measurement.completed == 0 {
        return Err(Failure::unable(anyhow!(
            "every request failed: {first_error}"
        )));
    } else if measurement.failed > 0 {
        console::warn(format!(
            "{} failed; the first: {first_error}",
            text::count(measurement.failed, "request")
        ));
    }
    if measurement.client_pause_s > LONG_LAG_S {
        console::warn(format!(
            "client-limited: this process fell behind by {}, which the latencies include",
            text::duration(measurement.client_pause_s)
        ));
    }
    Ok(Exit::SUCCESS)
}
