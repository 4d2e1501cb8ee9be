//! A Job, made from production's pod template.

use serde_json::{Map, Value, json};

use crate::config::{Kubernetes, PodTemplate};
use crate::domain::text;

/// A volume of the pod's own, which can be written whoever its user is.
pub const HOME: &str = "/servetune";
pub const BINARY: &str = "/servetune/servetune";
pub const NODE_VARIABLE: &str = "SERVETUNE_NODE";

pub const RUN_LABEL: &str = "servetune/run";
pub const JOB_LABEL: &str = "servetune/job";
pub const CANDIDATE_NOTE: &str = "servetune/candidate";
/// In seconds since the Unix epoch, by the submitter's clock.
pub const SUBMITTED_NOTE: &str = "servetune/submitted-at";

/// How the labels begin that give a pod an identity, a queue or a mesh. Any other may be in some Service's selector.
const KEPT_LABELS: [&str; 3] = [
    "azure.workload.identity/",
    "kueue.x-k8s.io/queue-name",
    "sidecar.istio.io/",
];
/// Production's scrapes would fail here, and the others describe one running pod.
const DROPPED_NOTES: [&str; 3] = [
    "prometheus.io/",
    "kubectl.kubernetes.io/",
    "cni.projectcalico.org/pod",
];
/// With production's priority, a measurement could evict others, and production could not evict it.
const DROPPED_FROM_POD: [&str; 7] = [
    "priority",
    "priorityClassName",
    "preemptionPolicy",
    "hostname",
    "subdomain",
    "activeDeadlineSeconds",
    "ephemeralContainers",
];
const DROPPED_FROM_CONTAINER: [&str; 7] = [
    "args",
    "ports",
    "lifecycle",
    "livenessProbe",
    "readinessProbe",
    "startupProbe",
    "restartPolicy",
];
/// The load shares the server's container, where a limit would throttle both.
const LOAD_CORES: f64 = 2.0;
/// For the binary to arrive over a slow link.
const LEAST_WAIT_S: f64 = 300.0;
/// Long enough to read why a Job has failed.
pub const KEPT_AFTER_END_S: u64 = 60;

/// A number such as `500m` or `12Gi`.
pub fn quantity(value: &Value) -> Option<f64> {
    let typed = text::word(value);
    let digits = typed.trim_end_matches(char::is_alphabetic);
    let unit = &typed[digits.len()..];
    let power = |letter: &str| Some("KMGTPE".find(&letter.to_uppercase())? as i32 + 1);
    let factor = match (unit, unit.strip_suffix('i')) {
        ("", _) => 1.0,
        ("m", _) => 1e-3,
        (_, Some(letter)) => 1024f64.powi(power(letter)?),
        (letter, None) => 1000f64.powi(power(letter)?),
    };
    Some(digits.parse::<f64>().ok()? * factor)
}

/// The resource to ask for. A template without one is either for CPUs, or leaves the GPUs to someone else's patch.
pub fn gpu_resource(template: &PodTemplate) -> Option<&str> {
    let image = template.container["image"].as_str().unwrap_or_default();
    let usual = (!image.contains("cpu")).then_some("nvidia.com/gpu");
    template.gpus().map(|(name, _)| name).or(usual)
}

/// A server of more GPUs than production's gets more cores and memory in proportion.
fn resources(template: &PodTemplate, gpus: u32) -> Value {
    let given = &template.container["resources"];
    let list = |key: &str| given[key].as_object().cloned().unwrap_or_default();
    let (mut limits, mut requests) = (list("limits"), list("requests"));
    let usual_gpus = template.gpus().map_or(1, |(_, count)| count.max(1));
    let factor = (f64::from(gpus) / f64::from(usual_gpus)).max(1.0);
    for (name, per_unit, unit, spare) in [("cpu", 1e3, "m", LOAD_CORES), ("memory", 1.0, "", 0.0)] {
        let limit = limits.get(name).and_then(quantity);
        let request = requests.get(name).and_then(quantity).or(limit);
        let written = |amount: f64| {
            (
                name.to_owned(),
                json!(format!("{:.0}{unit}", amount * per_unit)),
            )
        };
        limits.extend(limit.map(|amount| written(amount * factor + spare)));
        requests.extend(request.map(|amount| written(amount * factor)));
    }
    if let Some(name) = gpu_resource(template) {
        limits.insert(name.to_owned(), gpus.into());
        requests.insert(name.to_owned(), gpus.into());
    }
    json!({"limits": limits, "requests": requests, "claims": given["claims"]})
}

fn without(object: &Value, is_dropped: impl Fn(&str) -> bool) -> Map<String, Value> {
    let mut fields = object.as_object().cloned().unwrap_or_default();
    fields.retain(|key, _| !is_dropped(key));
    fields
}

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

fn pod_spec(template: &PodTemplate, &Order { image, gpus, .. }: &Order, lease_s: f64) -> Value {
    let mut spec = json!(without(&template.spec, |key| DROPPED_FROM_POD.contains(&key)));
    let mut container = json!(without(&template.container, |key| DROPPED_FROM_CONTAINER
        .contains(&key)));
    // A queue may admit the Job long after its submitter has gone.
    // Kubernetes reads `$$` as `$`.
    let seconds = lease_s.max(LEAST_WAIT_S).ceil();
    let wait = format!(
        "trap 'exit 143' TERM; n=0; until [ -x {BINARY} ]; do n=$$((n+1)); [ $n -le {seconds} ] || exit 1; sleep 1; done; exec {BINARY} pod"
    );
    if let Some(image) = image {
        container["image"] = image.into();
    }
    container["command"] = json!(["sh", "-c", wait]);
    container["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
    let node = json!({"fieldRef": {"fieldPath": "spec.nodeName"}});
    push(
        &mut container["env"],
        json!({"name": NODE_VARIABLE, "valueFrom": node}),
    );

    let mut mounts = container["volumeMounts"].as_array().into_iter().flatten();
    let has_shared_memory = spec["hostIPC"] == true
        || mounts.any(|it| {
            it["mountPath"]
                .as_str()
                .is_some_and(|it| it.starts_with("/dev/shm"))
        });
    let mut mount = |name: &str, path: &str, volume: Value| {
        push(
            &mut spec["volumes"],
            json!({"name": name, "emptyDir": volume}),
        );
        push(
            &mut container["volumeMounts"],
            json!({"name": name, "mountPath": path}),
        );
    };
    mount("servetune", HOME, json!({}));
    // A container's 64 MiB are too little for the workers of several GPUs.
    if !has_shared_memory && gpus > Some(1) {
        mount("servetune-shm", "/dev/shm", json!({"medium": "Memory"}));
    }
    match gpus {
        Some(gpus) => container["resources"] = resources(template, gpus),
        None => {
            let small = json!({"cpu": "100m", "memory": "256Mi"});
            let limits = json!({"cpu": 1, "memory": "256Mi"});
            container["resources"] = json!({"requests": small, "limits": limits});
            // They may download the whole model.
            spec["initContainers"] = Value::Null;
        }
    }
    spec["containers"] = json!([container]);
    // A Service named vllm-server would set variables that pass for settings of vLLM.
    spec["enableServiceLinks"] = false.into();
    spec["restartPolicy"] = "Never".into();
    spec["terminationGracePeriodSeconds"] = 30.into();
    // Nothing ever sets this condition, so no Service takes the pod, whatever it selects.
    spec["readinessGates"] = json!([{"conditionType": "servetune/never-ready"}]);
    spec
}

/// What sets one Job apart from the others of its template.
pub struct Order<'a> {
    pub name: &'a str,
    pub run: &'a str,
    pub candidate: &'a str,
    pub submitted_at: f64,
    /// In place of the template's.
    pub image: Option<&'a str>,
    /// Without a number, the Job only tries the image.
    pub gpus: Option<u32>,
}

pub fn job(settings: &Kubernetes, template: &PodTemplate, order: &Order) -> Value {
    let begins = |key: &str, starts: &[&str]| starts.iter().any(|start| key.starts_with(start));
    let mut labels = without(&template.metadata["labels"], |key| {
        !begins(key, &KEPT_LABELS)
    });
    let given = settings
        .labels
        .iter()
        .map(|(name, value)| (name.as_str(), value.as_str()));
    for (name, value) in given.chain([(RUN_LABEL, order.run), (JOB_LABEL, order.name)]) {
        labels.insert(name.to_owned(), value.into());
    }
    let mut notes = without(&template.metadata["annotations"], |key| {
        begins(key, &DROPPED_NOTES)
    });
    // An autoscaler would otherwise move a measurement to empty its node.
    notes.insert(
        "cluster-autoscaler.kubernetes.io/safe-to-evict".to_owned(),
        "false".into(),
    );
    notes.insert("karpenter.sh/do-not-disrupt".to_owned(), "true".into());
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": order.name,
            "labels": labels,
            "annotations": {CANDIDATE_NOTE: order.candidate, SUBMITTED_NOTE: order.submitted_at.to_string()},
        },
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": settings.lease_s.ceil() as u64,
            "ttlSecondsAfterFinished": KEPT_AFTER_END_S,
            "template": {
                "metadata": {"labels": labels, "annotations": notes},
                "spec": pod_spec(template, order, settings.lease_s),
            },
        },
    })
}
