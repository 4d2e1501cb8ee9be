//! The namespace in which a sweep runs, and what can be done there with one Job.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use super::kubectl::{Failure, Kubectl};
use super::manifest::{self, BINARY, JOB_LABEL, Order};
use super::phase::{Phase, phase};
use crate::config::{Kubernetes, PodTemplate, Sweep};
use crate::domain::text;

/// By API group, resource and subresource, as in `examples/kubernetes/role.yaml`.
const RIGHTS: [(&str, &str, &str, &[&str]); 4] = [
    (
        "batch",
        "jobs",
        "",
        &["create", "get", "list", "patch", "delete"],
    ),
    ("", "pods", "", &["get", "list"]),
    ("", "pods", "exec", &["create"]),
    ("", "events", "", &["list"]),
];

/// The exit status by which `install` says that the binary came whole, and does not run.
const CANNOT_RUN: i32 = 86;

pub struct Namespace {
    /// With the context and the namespace as they were found.
    pub settings: Kubernetes,
    pub(super) template: PodTemplate,
}

impl Namespace {
    /// Fails unless the API server would take a Job of the template. Creates nothing.
    pub async fn reach(sweep: &Sweep, settings: &Kubernetes) -> Result<Namespace> {
        let (template, mut settings) = (settings.template(&sweep.model)?, settings.clone());
        if settings.context.is_none() {
            let current = Kubectl(&settings)
                .text(&["config", "current-context"], "")
                .await;
            settings.context = current.ok().map(|name| name.trim().to_owned());
        }
        let order = Order {
            name: "servetune-dry-run",
            run: "none",
            candidate: "none",
            submitted_at: 0.0,
            image: None,
            gpus: Some(1),
        };
        let job = manifest::job(&settings, &template, &order);
        let created = match Kubectl(&settings).create(&job, &["--dry-run=server"]).await {
            Ok(created) => created,
            // The run will wait for that.
            Err(Failure::Refused(why)) if why.contains("exceeded quota") => Vec::new(),
            Err(Failure::Refused(why)) => Err(anyhow!(
                "the cluster refuses a Job of this template: {why}; check the template, kubernetes.namespace, and that \
                 you have the rights in examples/kubernetes/role.yaml"
            ))?,
            Err(Failure::Unanswered(why)) => Err(anyhow!(
                "the cluster cannot be reached: {why}; check kubernetes.context and your login"
            ))?,
        };
        let found = created
            .iter()
            .find_map(|it| it["metadata"]["namespace"].as_str());
        settings.namespace = found.map(Into::into).or(settings.namespace);
        Ok(Namespace { settings, template })
    }

    pub(super) fn kubectl(&self) -> Kubectl<'_> {
        Kubectl(&self.settings)
    }

    /// A server's own, or else the template's.
    pub(super) fn image(&self, own: Option<&str>) -> String {
        own.map_or(text::word(&self.template.container["image"]), str::to_owned)
    }

    pub(super) fn lease(&self) -> Duration {
        Duration::from_secs_f64(self.settings.lease_s)
    }

    pub async fn check_rights(&self) -> Result<()> {
        let (mut names, mut reviews) = (Vec::new(), Vec::new());
        for (group, resource, part, verbs) in RIGHTS {
            for verb in verbs {
                names.push(format!(
                    "{verb} {}",
                    [resource, part].join("/").trim_end_matches('/')
                ));
                reviews.push(json!({
                    "apiVersion": "authorization.k8s.io/v1",
                    "kind": "SelfSubjectAccessReview",
                    "spec": {"resourceAttributes": {
                        "namespace": self.settings.namespace, "group": group, "resource": resource, "subresource": part, "verb": verb,
                    }},
                }));
            }
        }
        let list = json!({"apiVersion": "v1", "kind": "List", "items": reviews});
        // Its validation would list the cluster's custom resources, which takes more rights.
        let answers = self.kubectl().create(&list, &["--validate=false"]).await?;
        let denied = names
            .into_iter()
            .zip(answers)
            .filter(|(_, it)| it["status"]["allowed"] != true);
        let denied: Vec<String> = denied.map(|(name, _)| name).collect();
        ensure!(
            denied.is_empty(),
            "these rights are missing in the namespace: {}; ask for the Role in examples/kubernetes/role.yaml",
            denied.join(", ")
        );
        Ok(())
    }

    pub(super) async fn submit(&self, order: &Order<'_>) -> Result<(), Failure> {
        let job = manifest::job(&self.settings, &self.template, order);
        self.kubectl().create(&job, &[]).await.map(drop)
    }

    /// The Jobs and pods that have this label.
    pub(super) async fn labelled(&self, label: &str, value: &str) -> Result<Vec<Value>, Failure> {
        let selector = format!("--selector={label}={value}");
        self.kubectl().list("jobs,pods", &[&selector]).await
    }

    pub(super) async fn phase(&self, name: &str) -> Result<Phase, Failure> {
        let objects = self.labelled(JOB_LABEL, name).await?;
        let newest = |kind: &str| {
            let all = objects.iter().filter(|it| it["kind"] == kind);
            all.max_by_key(|it| it["metadata"]["creationTimestamp"].as_str())
        };
        let (job, pod) = (newest("Job"), newest("Pod"));
        let known = phase(job, pod, None);
        let (Phase::Starting(_) | Phase::Stuck(_), Some(subject)) = (&known, pod.or(job)) else {
            return Ok(known);
        };
        let uid = text::word(&subject["metadata"]["uid"]);
        let filter = format!("--field-selector=involvedObject.uid={uid}");
        let events = self.kubectl().list("events", &[&filter]).await?;
        // Times are in whole seconds, and a warning follows from the event that shares its time.
        let latest = events
            .iter()
            .max_by_key(|it| (it["lastTimestamp"].as_str(), it["type"] == "Warning"));
        Ok(phase(job, pod, latest))
    }

    pub(super) fn exec(&self, pod: &str, words: &[&str]) -> tokio::process::Command {
        let container = text::word(&self.template.container["name"]);
        self.kubectl().exec(pod, &container, words)
    }

    /// Copies servetune into a pod that lacks it, whose first process then becomes it. The inner error is the connection's.
    pub(super) async fn install(
        &self,
        pod: &str,
        image: Option<&str>,
    ) -> Result<Result<(), Failure>> {
        // This path holds even if the binary is replaced during the night.
        let path = self
            .settings
            .binary
            .as_deref()
            .unwrap_or(Path::new("/proc/self/exe"));
        let unreadable = || format!("cannot read {}", path.display());
        let file = std::fs::File::open(path).with_context(unreadable)?;
        let (size, version) = (file.metadata()?.len(), env!("CARGO_PKG_VERSION"));
        let script = format!(
            r#"[ ! -e {BINARY} ] || exit 0
            copy={BINARY}.$$; cat >$copy && [ $(wc -c <$copy) = {size} ] && chmod +x $copy || exit 1
            said=$($copy --version 2>&1); [ "$said" = "servetune {version}" ] || {{ echo "$said"; exit {CANNOT_RUN}; }}
            [ -e {BINARY} ] || mv $copy {BINARY}"#
        );
        let mut command = self.exec(pod, &["sh", "-c", &script]);
        command.stdin(file);
        let patience = self.lease().max(Duration::from_secs(60));
        let output = match Kubectl::output(command, &[], patience).await {
            Ok(output) => output,
            Err(failure) => return Ok(Err(failure)),
        };
        ensure!(
            output.status.code() != Some(CANNOT_RUN),
            "the image {} cannot run this servetune, which is {version} for {} with glibc: {}; build it for the nodes' \
             processor on a system no newer than the image, and name that build in kubernetes.binary",
            self.image(image),
            std::env::consts::ARCH,
            text::excerpt(&String::from_utf8_lossy(&output.stdout), 300)
        );
        Ok(output
            .status
            .success()
            .then_some(())
            .ok_or_else(|| Failure::of(&output.stderr)))
    }

    /// Returns once the Job and its pods are gone, however long the cluster stays silent.
    pub(super) async fn remove(&self, name: &str) {
        let (mut is_deleted, mut pause) = (false, Duration::from_millis(250));
        loop {
            is_deleted = is_deleted || self.kubectl().delete_job(name).await.is_ok();
            tokio::time::sleep(pause).await;
            if self
                .labelled(JOB_LABEL, name)
                .await
                .is_ok_and(|left| left.is_empty())
            {
                return;
            }
            pause = (pause * 2).min(Duration::from_secs(2));
        }
    }
}
