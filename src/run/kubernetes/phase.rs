//! Where a Job stands, by what the API server says of it, its pod and their events.

use serde_json::Value;

use super::manifest::quantity;
use crate::domain::text;

/// Each with its reason, where it has one.
#[derive(Debug, PartialEq)]
pub enum Phase {
    Absent,
    /// The cluster or the quota has no room for it.
    Pending(String),
    /// It is being scheduled, or its image, volumes and init containers are being got ready.
    Starting(Option<String>),
    /// The image or the template is at fault, so every other Job would fare the same.
    Stuck(String),
    /// In the pod of this name.
    Running(String),
    OutOfMemory(String),
    /// The cluster or someone else has ended it.
    Lost(String),
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A state, a condition or an event in a few words.
fn said(object: &Value) -> String {
    let parts = ["reason", "message"].map(|key| object[key].as_str());
    let parts: Vec<&str> = parts.into_iter().flatten().collect();
    text::excerpt(&parts.join(": "), 400)
}

fn condition<'a>(object: &'a Value, kind: &str, status: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).find(|it| it["type"] == kind && it["status"] == status)
}

fn of_container(pod: &Value, status: &Value, is_init: bool) -> Option<Phase> {
    let (waiting, ended) = (&status["state"]["waiting"], &status["state"]["terminated"]);
    let (name, image) = (text::word(&status["name"]), text::word(&status["image"]));
    let reason = waiting["reason"].as_str().or(ended["reason"].as_str())?;
    Some(match reason {
        "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName" => {
            Phase::Stuck(format!(
                "the image {image} is missing or cannot be pulled ({}); check its name and the pod's imagePullSecrets",
                said(waiting)
            ))
        }
        "CreateContainerConfigError" | "CreateContainerError" => Phase::Stuck(format!(
            "the container {name} cannot be created ({})",
            said(waiting)
        )),
        "StartError" | "ContainerCannotRun" => Phase::Stuck(format!(
            "the image {image} cannot be started ({}); it needs sh, sleep, cat, wc, chmod and mv",
            said(ended)
        )),
        _ if ended.is_null() || (is_init && ended["exitCode"] == 0) => return None,
        _ if is_init => Phase::Stuck(format!(
            "the init container {name} has failed ({})",
            said(ended)
        )),
        "OOMKilled" => {
            let limit = quantity(&pod["spec"]["containers"][0]["resources"]["limits"]["memory"]);
            let limit = limit.map_or("none".to_owned(), |bytes| text::bytes(bytes as u64));
            Phase::OutOfMemory(format!(
                "the pod ran out of host memory and was killed (OOMKilled); raise its memory limit, which is {limit}"
            ))
        }
        _ => Phase::Lost(format!(
            "its container ended with status {} ({})",
            ended["exitCode"],
            said(ended)
        )),
    })
}

/// The status of our container. An admission controller may have added others after it.
fn server(pod: &Value) -> Option<&Value> {
    let name = &pod["spec"]["containers"][0]["name"];
    items(&pod["status"]["containerStatuses"]).find(|it| it["name"] == *name)
}

fn of_pod(pod: &Value, warning: Option<&Value>) -> Phase {
    let status = &pod["status"];
    let disruption = condition(pod, "DisruptionTarget", "True");
    if let Some(cause) = disruption.or(Some(status).filter(|it| it["reason"].is_string())) {
        return Phase::Lost(format!("its pod was evicted ({})", said(cause)));
    } else if pod["metadata"]["deletionTimestamp"].is_string() {
        return Phase::Lost("its pod was deleted".to_owned());
    } else if let Some(cause) = condition(pod, "PodScheduled", "False") {
        return Phase::Pending(said(cause));
    }
    let mut inits = items(&status["initContainerStatuses"]);
    let fault = (server(pod).and_then(|it| of_container(pod, it, false)))
        .or_else(|| inits.find_map(|it| of_container(pod, it, true)));
    match (fault, warning.map(said)) {
        (Some(fault), _) => fault,
        (None, Some(cause)) if cause.starts_with("FailedMount") && cause.contains("not found") => {
            Phase::Stuck(format!("a volume of the pod is missing ({cause})"))
        }
        (None, cause) => Phase::Starting(cause.filter(|it| !it.starts_with("FailedScheduling"))),
    }
}

/// `warning` is the latest such event of the pod, or of a Job that has none.
pub fn phase(job: Option<&Value>, pod: Option<&Value>, warning: Option<&Value>) -> Phase {
    // Also while it is being ended, when it may still have a trial to hand over.
    let runs = |pod: &&Value| {
        pod["status"]["phase"] == "Running"
            && server(pod).is_some_and(|it| it["state"]["running"].is_object())
    };
    if let Some(pod) = pod.filter(runs) {
        return Phase::Running(text::word(&pod["metadata"]["name"]));
    }
    let Some(job) = job else {
        return Phase::Absent;
    };
    let failure = condition(job, "Failed", "True").or(condition(job, "FailureTarget", "True"));
    match (pod, warning.map(said)) {
        _ if job["metadata"]["deletionTimestamp"].is_string() => {
            Phase::Lost("its Job was deleted".to_owned())
        }
        _ if failure.is_some_and(|it| it["reason"] == "DeadlineExceeded") => {
            Phase::Lost("its lease ran out".to_owned())
        }
        _ if job["spec"]["suspend"] == true => {
            Phase::Pending("its queue has not admitted it yet".to_owned())
        }
        (Some(pod), _) => of_pod(pod, warning),
        (None, _) if failure.or(condition(job, "Complete", "True")).is_some() => {
            Phase::Lost("its pod was deleted".to_owned())
        }
        (None, Some(cause)) => of_refusal(&cause),
        (None, None) => Phase::Starting(None),
    }
}

/// For a Job or a pod that the API server would not create.
pub fn of_refusal(cause: &str) -> Phase {
    match cause.split_once("exceeded quota: ") {
        Some((_, quota)) => Phase::Pending(format!("the namespace's quota is full ({quota})")),
        None => Phase::Stuck(format!("the cluster refuses the pod ({cause})")),
    }
}
