//! The `kubernetes` section.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::file;
use super::node::{Node, locate};
use super::pod_template::PodTemplate;
use super::secrets::Secrets;
use super::values::At;

/// The lease is renewed four times in its length, and each renewal is a call of kubectl.
const LEASE_S: std::ops::RangeInclusive<f64> = 10.0..=86_400.0;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Kubernetes {
    /// Both are filled in when a run begins. Inside a cluster there is no context.
    pub context: Option<String>,
    pub namespace: Option<String>,
    /// The template is not stored with the run, because its variables may be secrets.
    pub pod_from: Option<PathBuf>,
    pub image: Option<String>,
    pub max_jobs: usize,
    pub labels: IndexMap<String, String>,
    pub lease_s: f64,
    pub binary: Option<PathBuf>,
}

impl Kubernetes {
    /// `model` chooses among the servers of one file.
    pub fn template(&self, model: &str) -> Result<PodTemplate> {
        let mut template = match &self.pod_from {
            Some(path) => PodTemplate::read(path, model)?,
            None => PodTemplate::bare(),
        };
        if let Some(image) = &self.image {
            template.container["image"] = image.as_str().into();
        }
        ensure!(
            template.container["image"].is_string(),
            "no image is known; set `pod-from` to the manifest of today's server, or set `image`"
        );
        Ok(template)
    }
}

pub fn read(
    given: &At<file::Kubernetes>,
    dir: &Path,
    baseline_file: Option<&Path>,
    model: &str,
    secrets: &mut Secrets,
) -> Result<Kubernetes> {
    let lease_s = *given.lease.as_deref().unwrap_or(&300.0);
    if !LEASE_S.contains(&lease_s) {
        let expected = "expected a time from 10s to 24h";
        given.node.refuse(&["lease"], expected)?;
    }
    let labels = given.labels.as_deref().map_or(Ok(&[][..]), Node::entries)?;
    let labels = labels.iter();
    // With an image of its own, a sweep may have a script or a Compose file as its baseline.
    let from_baseline = baseline_file.filter(|it| given.image.is_none() || PodTemplate::is_in(it));
    let pod_from = given.pod_from.as_ref().map(|path| locate(path, dir));
    let settings = Kubernetes {
        context: given.context.clone(),
        namespace: given.namespace.clone(),
        pod_from: pod_from.or(from_baseline.map(Path::to_owned)),
        image: given.image.clone(),
        max_jobs: given.max_jobs.map_or(4, |it| it.0 as usize),
        labels: labels
            .map(|(name, node)| Ok((name.clone(), node.text()?)))
            .collect::<Result<_>>()?,
        lease_s,
        binary: given.binary.as_ref().map(|path| locate(path, dir)),
    };
    let template = settings.template(model);
    let template = template.map_err(|error| given.node.error(format!("{error:#}")))?;
    if let Some(object) = template.selecting(&settings.labels) {
        let reason = format!("{object} selects pods with these labels; remove one of them");
        given.node.refuse(&["labels"], &reason)?;
    }
    for name in template.variable_names() {
        secrets.leave_to_server(name);
    }
    Ok(settings)
}
