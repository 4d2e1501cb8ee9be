//! `predict`: which GPUs, how many and at what cost, before any is rented.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::console;
use super::exit::{Exit, Failure, Outcome};
use super::run::SweepFile;
use crate::conclude::predicted::Predicted;
use crate::config::{self, Hardware, Sweep, slug};
use crate::domain::{Candidate, text};
use crate::engine::Knob::MaxLen;
use crate::model::{known_gpus, listed_name};
use crate::report::predicted::{LABEL, Predictions};
use crate::run::prepare_to_predict;
use crate::store::write_atomically;

/// Far above all layouts on all known GPUs. Each takes some hundredths of a second.
const MOST_SETUPS: usize = 20_000;
const SETTLING: &str = "settle-";

#[derive(clap::Args)]
#[command(after_help = help())]
pub struct Arguments {
    #[command(flatten)]
    sweep: SweepFile,
    /// A GPU to predict for; repeat it for more [default: server.hardware, or else all that are known]
    #[arg(long, value_name = "NAME")]
    gpu: Vec<String>,
    /// The folder for the tables, the chart and the sweeps that settle close calls [default: results/NAME/prediction]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

fn help() -> String {
    format!(
        "Known GPUs: {}. Describe any other under server.hardware.\n\n\
         Examples:\n  servetune predict sweep.yaml\n  \
         servetune predict sweep.yaml --gpu H100 --gpu L40S --set 'capacity.gpu-hour-cost={{H100: 2.50, L40S: 0.90}}'",
        known_gpus().collect::<Vec<_>>().join(", ")
    )
}

fn machine(sweep: &Sweep, name: &str) -> Result<Hardware> {
    let is_declared =
        |it: &&Hardware| it.is_like(name) && listed_name(&it.gpu) == listed_name(name);
    if let Some(declared) = sweep.hardware.as_ref().filter(is_declared) {
        ensure!(
            declared.device().has_known_speed(),
            "the speed of the {} is not known; give memory-bandwidth and tflops under server.hardware",
            declared.gpu
        );
        return Ok(declared.clone());
    } else if listed_name(name).is_none() {
        let hint = text::nearest(name, known_gpus())
            .map_or(String::new(), |near| format!(" Did you mean {near}?"));
        bail!(
            "the GPU `{name}` is not known.{hint} `servetune predict --help` lists the known ones, and server.hardware describes any other"
        );
    }
    let one = Hardware::named(name, 1)?;
    Ok(Hardware {
        count: one.device().per_machine(),
        ..one
    })
}

fn machines(sweep: &Sweep, asked: &[String]) -> Result<Vec<Hardware>> {
    let names: Vec<&str> = match (asked, &sweep.hardware) {
        ([], Some(declared)) => vec![&declared.gpu],
        ([], None) => known_gpus().collect(),
        _ => asked
            .iter()
            .flat_map(|it| it.split(','))
            .map(str::trim)
            .collect(),
    };
    let mut all = Vec::new();
    for name in names {
        let hardware = machine(sweep, name)?;
        all.extend((!all.contains(&hardware)).then_some(hardware));
    }
    Ok(all)
}

fn price_doubts(sweep: &Sweep, machines: &[Hardware]) -> Vec<String> {
    let Some(prices) = sweep.capacity.as_ref().map(|it| &it.prices) else {
        return Vec::new();
    };
    let is_strange =
        |name: &&String| listed_name(name).is_none() && !machines.iter().any(|it| it.is_like(name));
    let strange = prices
        .by_gpu
        .keys()
        .filter(is_strange)
        .map(|name| format!("capacity.gpu-hour-cost names `{name}`, which is no known GPU"));
    let shared = (prices.gpu_hour_cost.is_some() && machines.len() > 1)
        .then(|| "one price stands for every GPU; give each its own, as in `gpu-hour-cost: {H100: 2.50, L40S: 0.90}`".to_owned());
    strange.chain(shared).collect()
}

/// One sweep for each GPU that may be the best, the likeliest first. Returns their paths.
fn write_settling(
    all: &Predictions,
    machines: &[Hardware],
    file: &SweepFile,
    out: &Path,
) -> Result<Vec<String>> {
    // Those of an earlier prediction would be taken for this one's.
    for entry in std::fs::read_dir(out).into_iter().flatten().flatten() {
        let is_ours = || {
            std::fs::read_to_string(entry.path())
                .is_ok_and(|text| text.starts_with(&format!("# {LABEL}")))
        };
        if entry.file_name().to_string_lossy().starts_with(SETTLING) && is_ours() {
            std::fs::remove_file(entry.path())?;
        }
    }
    let close = || {
        all.workloads
            .iter()
            .flat_map(|it| &it.choices)
            .filter(|it| it.is_close)
            .map(|it| it.setup)
    };
    let mut paths = Vec::new();
    for hardware in
        close().filter_map(|setup| machines.iter().find(|it| it.gpu == setup.device.name))
    {
        let path = out.join(format!(
            "{SETTLING}{}.yaml",
            slug(&hardware.gpu).to_lowercase()
        ));
        if !paths.contains(&path) {
            let own: Vec<&Candidate> = close()
                .filter(|it| it.device.name == hardware.gpu)
                .map(|it| &it.candidate)
                .collect();
            let body = config::narrowed(all.sweep, (&file.file, &file.set), hardware, &own)?;
            let text = format!(
                "# {LABEL}. These set-ups may be the best. Run this on that GPU to settle it.\n{body}"
            );
            write_atomically(&path, false, |file| Ok(file.write_all(text.as_bytes())?))?;
            paths.push(path);
        }
    }
    Ok(paths
        .iter()
        .map(|path| path.display().to_string())
        .collect())
}

pub async fn predict(arguments: Arguments, json: bool) -> Outcome {
    let mut sweep = config::load(&arguments.sweep.file, &arguments.sweep.set)?;
    let machines = machines(&sweep, &arguments.gpu)?;
    sweep.warnings.extend(price_doubts(&sweep, &machines));
    let out = arguments.out.unwrap_or(
        Path::new("results")
            .join(sweep.folder_name())
            .join("prediction"),
    );
    if out.join("run.jsonl").exists() {
        return Err(anyhow!(
            "{} holds a run, whose chart would be lost; choose another --out",
            out.display()
        )
        .into());
    }
    let prepared = prepare_to_predict(sweep).await?;
    let (sweep, setups) = (&prepared.sweep, prepared.setups(&machines));
    if setups.len() * sweep.workloads.len() > MOST_SETUPS {
        return Err(anyhow!("this asks for over {MOST_SETUPS} predictions; name fewer GPUs with --gpu, or list fewer candidates").into());
    }
    sweep.warnings.iter().for_each(console::warn);
    let mut workloads = Vec::new();
    for (index, (named, workload)) in sweep.workloads.iter().zip(&prepared.workloads).enumerate() {
        let workload = workload
            .as_ref()
            .with_context(|| format!("`input-len: max` needs {MaxLen}"))?;
        let predicted = Predicted::of(sweep, index, &named.demand(workload), &setups);
        if let ([], Some((setup, reason))) = (&predicted.choices[..], predicted.left_out.last()) {
            return Err(anyhow!(
                "no set-up can run. On the {}, {}: {reason}",
                setup.device.name,
                setup.candidate.id
            )
            .into());
        }
        workloads.push(predicted);
    }
    let all = Predictions { sweep, workloads };
    let settling =
        write_settling(&all, &machines, &arguments.sweep, &out).map_err(Failure::unable)?;
    all.write(&out, &settling).map_err(Failure::unable)?;
    console::result(if json {
        format!("{:#}", all.json(&settling))
    } else {
        all.terminal(&out, &settling)
    })?;
    Ok(if all.workloads.iter().all(|it| it.best().is_some()) {
        Exit::SUCCESS
    } else {
        Exit::OVER_BUDGET
    })
}
