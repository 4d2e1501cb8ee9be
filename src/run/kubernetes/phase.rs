//! Where a Job stands, by what the API server says of it, its pod and their events.

use serde_json::Value;

use super::manifest::{NODE_VARIABLE, quantity};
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
            let limit = quantity(&ours(pod)?["resources"]["limits"]["memory"]);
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

/// A service mesh may have added other containers, also in front.
fn ours(pod: &Value) -> Option<&Value> {
    let is_ours = |it: &&Value| items(&it["env"]).any(|it| it["name"] == NODE_VARIABLE);
    items(&pod["spec"]["containers"]).find(is_ours)
}

/// The status of our container.
fn server(pod: &Value) -> Option<&Value> {
    let name = &ours(pod)?["name"];
    items(&pod["status"]["containerStatuses"]).find(|it| it["name"] == *name)
}

fn warning(event: Option<&Value>) -> Option<String> {
    event.filter(|it| it["type"] == "Warning").map(said)
}

fn of_pod(pod: &Value, event: Option<&Value>) -> Phase {
    let status = &pod["status"];
    let disruption = condition(pod, "DisruptionTarget", "True");
    if let Some(cause) = disruption.or(Some(status).filter(|it| it["reason"].is_string())) {
        return Phase::Lost(format!("its pod was evicted ({})", said(cause)));
    } else if pod["metadata"]["deletionTimestamp"].is_string() {
        return Phase::Lost("its pod was deleted".to_owned());
    } else if let Some(cause) = condition(pod, "PodScheduled", "False") {
        let cause = said(cause);
        return match cause.contains("persistentvolumeclaim \"") && cause.contains("not found") {
            true => Phase::Stuck(format!("a volume of the pod is missing ({cause})")),
            false => Phase::Pending(cause),
        };
    }
    let mut inits = items(&status["initContainerStatuses"]);
    let fault = (server(pod).and_then(|it| of_container(pod, it, false)))
        .or_else(|| inits.find_map(|it| of_container(pod, it, true)));
    let is_pulling = event.is_some_and(|it| it["reason"] == "Pulling");
    match (fault, warning(event)) {
        // While a pull is tried again, the container still shows why the last one failed.
        (None | Some(Phase::Stuck(_)), _) if is_pulling => Phase::Starting(None),
        (Some(fault), _) => fault,
        (None, Some(cause))
            if cause.starts_with("FailedMount") && cause.ends_with("\" not found") =>
        {
            Phase::Stuck(format!("a volume of the pod is missing ({cause})"))
        }
        (None, Some(cause)) if cause.contains("Multi-Attach") => Phase::Pending(format!(
            "another node has its volume; use a claim that several nodes can mount ({cause})"
        )),
        (None, cause) => Phase::Starting(cause.filter(|it| !it.starts_with("FailedScheduling"))),
    }
}

/// `event` is the latest of the pod, or of a Job that has none.
pub fn phase(job: Option<&Value>, pod: Option<&Value>, event: Option<&Value>) -> Phase {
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
    match (pod, warning(event)) {
        _ if job["metadata"]["deletionTimestamp"].is_string() => {
            Phase::Lost("its Job was deleted".to_owned())
        }
        _ if failure.is_some_and(|it| it["reason"] == "DeadlineExceeded") => {
            Phase::Lost("its lease ran out".to_owned())
        }
        _ if job["spec"]["suspend"] == true => {
            Phase::Pending("its queue has not admitted it yet".to_owned())
        }
        (Some(pod), _) => of_pod(pod, event),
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

/// What a single node without a mesh, a registry or a storage driver cannot show.
#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn seen(state: Value, conditions: Value, event: Value) -> Phase {
        let containers =
            json!([{"name": "proxy"}, {"name": "vllm", "env": [{"name": NODE_VARIABLE}]}]);
        let statuses =
            json!([{"name": "proxy", "state": {"running": {}}}, {"name": "vllm", "state": state}]);
        let pod = json!({"spec": {"containers": containers}, "status": {"phase": "Running", "containerStatuses": statuses, "conditions": conditions}});
        phase(Some(&json!({})), Some(&pod), Some(&event))
    }

    #[test]
    fn a_proxy_in_front_does_not_hide_the_servers_end() {
        let killed = json!({"terminated": {"reason": "OOMKilled"}});
        assert!(matches!(
            seen(killed, Value::Null, Value::Null),
            Phase::OutOfMemory(_)
        ));
    }

    #[test]
    fn only_a_fault_that_will_last_stops_the_run() {
        let waiting = |reason: &str| json!({"waiting": {"reason": reason}});
        let warned = |reason: &str, message: &str| {
            let event = json!({"type": "Warning", "reason": reason, "message": message});
            seen(waiting("ContainerCreating"), Value::Null, event)
        };
        let pull = |event: &str| {
            seen(
                waiting("ImagePullBackOff"),
                Value::Null,
                json!({"reason": event}),
            )
        };
        let unscheduled = |message: &str| {
            let condition = json!({"type": "PodScheduled", "status": "False", "message": message});
            seen(Value::Null, json!([condition]), Value::Null)
        };
        let lasting = [
            pull("BackOff"),
            warned("FailedMount", "secret \"token\" not found"),
            unscheduled("persistentvolumeclaim \"models\" not found. preemption: none"),
        ];
        assert!(lasting.iter().all(|it| matches!(it, Phase::Stuck(_))));
        let passing = [
            pull("Pulling"),
            warned(
                "FailedMount",
                "driver name efs not found in the list of registered CSI drivers",
            ),
            warned("FailedAttachVolume", "Multi-Attach error for volume"),
            unscheduled("2 Insufficient nvidia.com/gpu"),
        ];
        assert!(!passing.iter().any(|it| matches!(it, Phase::Stuck(_))));
    }
}
