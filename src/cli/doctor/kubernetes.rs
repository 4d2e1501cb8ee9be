//! Whether a namespace would run the sweep's Jobs.

use std::path::Path;

use anyhow::Result;
use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use super::check::{Check, Status, valid, within};
use crate::config::{Sweep, Target};
use crate::run::kubernetes::{Finding, Namespace};

fn check(name: &'static str, finding: Result<Finding>) -> Check {
    match finding {
        Ok(Finding::Fine(found)) => Check::new(name, Status::Ok, found),
        Ok(Finding::Doubt(found)) => Check::new(name, Status::Warning, found),
        Err(error) => Check::new(name, Status::Problem, error),
    }
}

pub async fn checks(sweep: &Sweep, deadline: Instant) -> Vec<Check> {
    let Some(settings) = &sweep.kubernetes else {
        return Vec::new();
    };
    let reach = async {
        let namespace = Namespace::reach(sweep, settings).await?;
        let rights = namespace.check_rights().await;
        anyhow::Ok((namespace, rights))
    };
    let (namespace, rights) = match timeout_at(deadline, reach).await {
        Ok(Ok(reached)) => reached,
        Ok(Err(error)) => return vec![Check::new("template", Status::Problem, error)],
        Err(_) => {
            let message = "the cluster does not answer; check kubernetes.context";
            return vec![Check::new("template", Status::Problem, message)];
        }
    };
    let name = namespace.settings.namespace.clone().unwrap_or_default();
    let accepted = format!("the namespace {name} would accept a Job of it");
    let may_submit = rights.is_ok();
    let mut checks = vec![
        Check::new("template", Status::Ok, accepted),
        Check::of("rights", rights.map(|()| "all are there".to_owned())),
    ];
    let gpus = valid(sweep).map(|it| it.gpus()).max().unwrap_or(1);
    let quota = async { vec![check("quota", namespace.check_quota(gpus).await)] };
    checks.extend(within(deadline, "quota", quota).await);
    let image = async |own: Sweep| {
        // A script beside the sweep file is copied into the pod.
        let program = match &own.target {
            Target::Command { words, .. } if !Path::new(&words[0]).starts_with(&own.dir) => {
                Some(words[0].as_str())
            }
            _ => None,
        };
        let image = own.image_of(&own.candidates[0]);
        check(
            "image",
            namespace.check_image(image, program, deadline).await,
        )
    };
    if may_submit {
        checks.extend(join_all(sweep.by_server().into_iter().map(image)).await);
    }
    checks
}
