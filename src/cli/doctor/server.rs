//! Whether the server can be started or reached: its command, its flags, and the container engine or Slurm.

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use indexmap::IndexSet;
use tokio::time::Instant;

use super::check::{Check, Status, valid, within};
use crate::config::{Endpoint, Sweep, Target, container};
use crate::domain::text;
use crate::load::Connection;
use crate::run::Slurm;
use crate::server::{Control, check_flags, check_program, strange_flags, version};
use crate::workload::Api;

async fn running_server(sweep: &Sweep, endpoint: &Endpoint) -> Result<String> {
    let control = Control::new(Connection::new(endpoint, &sweep.secrets)?)?;
    let models = control
        .wait_for_models(0.0)
        .await
        .context("start the server, or check server.url")?;
    let model = control.choose_model(&sweep.model, &models)?;
    let api = sweep.workloads[0]
        .spec
        .classes()
        .find_map(|class| class.api);
    control
        .check_access(&model.id, api.unwrap_or(Api::Completions))
        .await?;
    Ok(format!(
        "{} answers, and `{}` will be asked for",
        endpoint.url,
        text::excerpt(&model.id, 80)
    ))
}

pub async fn checks(sweep: &Sweep, deadline: Instant) -> Vec<Check> {
    let servers = sweep.by_server();
    let each = servers.iter().map(|own| checks_of_one(own, deadline));
    join_all(each).await.into_iter().flatten().collect()
}

async fn checks_of_one(sweep: &Sweep, deadline: Instant) -> Vec<Check> {
    let engine = sweep.candidates[0].engine;
    let program = match &sweep.target {
        Target::Url(endpoint) => {
            return within(deadline, "server", async {
                vec![Check::of("server", running_server(sweep, endpoint).await)]
            })
            .await;
        }
        Target::Command { words, .. } => words[0].as_str(),
        Target::Simulate(_) => "the simulator",
    };
    let by_our_list = || {
        strange_flags(sweep)
            .into_iter()
            .map(|text| Check::new("flags", Status::Warning, text))
    };
    // The program is in the image, and its parser needs a GPU.
    if sweep.kubernetes.is_some() {
        return by_our_list().collect();
    } else if let Err(error) = check_program(sweep) {
        // Set-up lines may put the server on a job's PATH.
        let is_elsewhere = sweep
            .slurm
            .as_ref()
            .is_some_and(|slurm| !slurm.setup.is_empty());
        let status = if is_elsewhere {
            Status::Warning
        } else {
            Status::Problem
        };
        return std::iter::once(Check::new("command", status, error))
            .chain(by_our_list())
            .collect();
    }
    let (version, objections) = tokio::join!(
        version(sweep, deadline),
        check_flags(sweep, |_| true, deadline)
    );
    // Another release may have the value.
    let is_other = version
        .as_ref()
        .is_some_and(|it| !engine.engine().is_checked(it));
    let status = if is_other {
        Status::Warning
    } else {
        Status::Problem
    };
    let release = version.map_or(
        "the version shows at the first start".to_owned(),
        |version| format!("{engine} {version}"),
    );
    let mut checks = vec![Check::new(
        "command",
        Status::Ok,
        format!("{program}; {release}"),
    )];
    let late: IndexSet<String> = valid(sweep)
        .filter_map(|it| it.engine().late_refusal(it))
        .collect();
    checks.extend(
        late.iter()
            .map(|reason| Check::new("flags", status, reason)),
    );
    for objection in &objections.found {
        let first = objection
            .candidates
            .first()
            .map_or("", |index| &sweep.candidates[*index].id);
        let others = match objection.candidates.len() {
            0 | 1 => String::new(),
            count => format!(" and {} more", count - 1),
        };
        checks.push(Check::new(
            "flags",
            Status::Problem,
            format!("{first}{others}: {}", objection.reason),
        ));
    }
    match objections.unanswered {
        Some(reason) => {
            let message = format!(
                "{engine} did not judge every flag ({reason}); mend what is shown here, and run doctor again"
            );
            checks.push(Check::new("flags", Status::Warning, message));
            checks.extend(by_our_list());
        }
        None if objections.found.is_empty() => {
            let message = format!(
                "the parser accepts {}",
                text::count(valid(sweep).count(), "candidate")
            );
            checks.push(Check::new("flags", Status::Ok, message));
        }
        None => {}
    }
    checks
}

async fn engine(sweep: &Sweep, words: &[String]) -> Result<String> {
    let question = if container::isolates(words) {
        "info"
    } else {
        "--version"
    };
    let words: Vec<String> = words
        .iter()
        .map(|word| sweep.secrets.expand(word))
        .collect();
    let output = tokio::process::Command::new(&words[0])
        .args(&words[1..])
        .arg(question)
        .current_dir(&sweep.dir)
        .stdin(std::process::Stdio::null())
        .kill_on_drop(true)
        .output()
        .await
        .with_context(|| format!("cannot run {}; install it", words[0]))?;
    ensure!(
        output.status.success(),
        "`{} {question}` failed: {}; start the engine, and check that this user may use it",
        words[0],
        text::excerpt(&String::from_utf8_lossy(&output.stderr), 300)
    );
    Ok(format!("{} answers", words[0]))
}

/// The container engine or Slurm. Under Slurm the engine is on the nodes, where we cannot ask it.
pub async fn launcher(sweep: &Sweep) -> Vec<Check> {
    if let Some(slurm) = &sweep.slurm {
        let gpus = valid(sweep)
            .map(|candidate| candidate.gpus())
            .max()
            .unwrap_or(1);
        let ask = async {
            Slurm::check(slurm).await?;
            Slurm::check_job(slurm, gpus)
                .await
                .context("check the `slurm` section")?;
            Ok(format!(
                "a job of {} would be accepted",
                text::count(gpus as usize, "GPU")
            ))
        };
        return vec![Check::of("slurm", ask.await)];
    }
    let each = join_all(sweep.by_server().iter().map(container_engine)).await;
    each.into_iter().flatten().collect()
}

async fn container_engine(sweep: &Sweep) -> Vec<Check> {
    let Target::Command { words, stop_words } = &sweep.target else {
        return Vec::new();
    };
    let Some(engine_words) = container::engine(words) else {
        return Vec::new();
    };
    let mut checks = vec![Check::of("container", engine(sweep, engine_words).await)];
    if container::isolates(engine_words) {
        let warn = |message| Check::new("container", Status::Warning, message);

        if stop_words.is_none() {
            checks.push(warn("a container can outlive its command; put {id} in its --name, or give a server.stop-command that removes it"));
        }
        if !words
            .iter()
            .any(|word| word == "host" || word.ends_with("=host"))
        {
            checks.push(warn(
                "the server listens on 127.0.0.1, which needs --network host",
            ));
        }
    }
    checks
}
