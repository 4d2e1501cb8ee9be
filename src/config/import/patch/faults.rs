//! What would go wrong in production with a user's own file. The patch leaves these as they are.

use crate::domain::{Candidate, Routing};
use crate::engine::Knob;

/// `text` is all of the deployment's files, and `served` what they start.
pub fn faults(text: &str, served: &Candidate, routing: Routing) -> Vec<&'static str> {
    let code: Vec<&str> = text
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'))
        .collect();
    let code = code.join("\n").replace(['"', '\''], "");
    let has = |words: &[&str]| words.iter().any(|word| code.contains(word));
    let (is_pod, is_compose) = (
        has(&["containers:"]),
        has(&["services:"]) && !has(&["containers:"]),
    );
    let is_deployment = has(&["kind: Deployment"]);
    let is_scaled = has(&["kind: ScaledObject"]);
    let downloads = !served.model.starts_with(['/', '.']);
    let all = [
        (
            !served.has(Knob::ShutdownTimeout)
                && served.engine().supports(Knob::ShutdownTimeout, None),
            "Without --shutdown-timeout, vLLM cuts every open stream when it is stopped. Set it to the time of your longest request.",
        ),
        (
            is_pod && !has(&["preStop"]),
            "Without a preStop sleep of about 10 s, requests are still sent to a pod that has begun to stop.",
        ),
        (
            is_pod && !has(&["terminationGracePeriodSeconds"]),
            "The pod is killed 30 s after it is told to stop. Set terminationGracePeriodSeconds above the preStop sleep and --shutdown-timeout together.",
        ),
        (
            is_compose && !has(&["stop_grace_period"]),
            "The container is killed 10 s after it is told to stop. Set stop_grace_period above --shutdown-timeout.",
        ),
        (
            is_deployment && !has(&["maxUnavailable", "Recreate"]),
            "With up to three replicas and no free GPU, the default update strategy never finishes. Set maxUnavailable to 1.",
        ),
        (
            is_pod && !has(&["nodeSelector", "nodeAffinity"]),
            "The pod may get another model of GPU than was measured. Add a nodeSelector.",
        ),
        (
            is_pod && !(has(&["cpu:"]) && has(&["memory:"])),
            "Without requests for CPU and memory, the pod may get too little CPU, and is among the first to be evicted.",
        ),
        (
            (is_pod || is_compose)
                && downloads
                && !has(&[".cache", "HF_HOME", "HF_HUB_CACHE", "download-dir"]),
            "No volume keeps the downloaded model, so a container that is restarted downloads it again.",
        ),
        (
            is_pod && has(&["livenessProbe"]) && !has(&["startupProbe"]),
            "Without a startupProbe, the liveness probe may kill a server that is still downloading or loading.",
        ),
        (
            (is_pod || is_compose) && served.has(Knob::KvOffload) && !has(&["hostIPC", "ipc:"]),
            "All of --kv-offloading-size goes into /dev/shm. Check that it has that much room beside 2 GiB for each GPU.",
        ),
        (
            served.switch("disable-log-stats") == Some(true),
            "With --disable-log-stats there are no metrics to scale or alert on.",
        ),
        (
            is_scaled && !has(&["ignoreNullValues: false"]),
            "KEDA takes missing metrics for no load, and shrinks the fleet. Set ignoreNullValues to \"false\", and add a fallback.",
        ),
        (
            is_scaled && !has(&["minReplicaCount"]),
            "Without minReplicaCount, KEDA may take away every replica, the spare ones too.",
        ),
        (
            is_pod && has(&["prometheus.io/scrape"]) && !has(&["PodMonitor", "ServiceMonitor"]),
            "The Prometheus Operator does not read scrape annotations. If you use it, add a PodMonitor.",
        ),
        (
            routing == Routing::Sticky && !has(&["router", "InferencePool"]),
            "The fleet is sized for a cache-aware router, and this file has none. deploy/kubernetes.yaml has one to copy.",
        ),
    ];
    all.into_iter()
        .filter_map(|(applies, fault)| applies.then_some(fault))
        .collect()
}
