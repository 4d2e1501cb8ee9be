//! The `kubernetes` section.

use std::path::Path;

use anyhow::{Result, ensure};

use super::file;
use super::node::{Node, locate};
use super::pod_template::PodTemplate;
use super::sweep::{Kubernetes, Sweep, Target};
use super::values::At;
use crate::domain::{Candidate, EngineName};
use crate::engine;

/// The lease is renewed four times in its length, and each renewal is a call of kubectl.
const LEASE_S: std::ops::RangeInclusive<f64> = 10.0..=86_400.0;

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

/// `image` is that of `server`.
pub fn read(
    given: &At<file::Kubernetes>,
    image: Option<String>,
    sweep: &mut Sweep,
) -> Result<Kubernetes> {
    let (dir, baseline_file) = (&sweep.dir, sweep.baseline_file.as_deref());
    let image = image.or(given.image.clone());
    let of_first = sweep
        .servers
        .values()
        .next()
        .and_then(|it| it.image.clone());
    let image = image.or(of_first.filter(|_| {
        given.pod_from.is_none() && baseline_file.is_none_or(|it| !PodTemplate::is_in(it))
    }));
    let lease_s = *given.lease.as_deref().unwrap_or(&300.0);
    if !LEASE_S.contains(&lease_s) {
        let expected = "expected a time from 10s to 24h";
        given.node.refuse(&["lease"], expected)?;
    }
    let labels = given.labels.as_deref().map_or(Ok(&[][..]), Node::entries)?;
    let labels = labels.iter();
    // With an image of its own, a sweep may have a script or a Compose file as its baseline.
    let from_baseline = baseline_file.filter(|it| image.is_none() || PodTemplate::is_in(it));
    let pod_from = given.pod_from.as_ref().map(|path| locate(path, dir));
    let settings = Kubernetes {
        context: given.context.clone(),
        namespace: given.namespace.clone(),
        pod_from: pod_from.or(from_baseline.map(Path::to_owned)),
        image,
        max_jobs: given.max_jobs.map_or(4, |it| it.0 as usize),
        labels: labels
            .map(|(name, node)| Ok((name.clone(), node.text()?)))
            .collect::<Result<_>>()?,
        lease_s,
        binary: given.binary.as_ref().map(|path| locate(path, dir)),
    };
    let template = settings.template(&sweep.model);
    let template = template.map_err(|error| given.node.error(format!("{error:#}")))?;
    if let Some(object) = template.selecting(&settings.labels) {
        let reason = format!("{object} selects pods with these labels; remove one of them");
        given.node.refuse(&["labels"], &reason)?;
    }
    // On a pod's loopback a server needs no key, and it has one wherever the template gives it one.
    let keys = EngineName::ALL.map(|it| it.engine().contract().key_variable);
    for name in template.variable_names().chain(keys) {
        sweep.secrets.leave_to_server(name);
    }
    // One image is unlikely to hold two engines under their usual names.
    let usual = template.container["image"].to_string();
    let lacks_image = |it: &&Candidate| {
        let is_plain = matches!(sweep.target_of(it), Target::Command { words, .. } if *words == it.engine().contract().program);
        is_plain
            && sweep.image_of(it).is_none()
            && engine::is_named_in(&usual)
            && !usual.contains(&it.engine.key())
    };
    if let Some(candidate) = sweep.candidates.iter().find(lacks_image) {
        return Err(given.node.error(format!(
            "the image {usual} is not one of {}; give that server an `image`, or a `command` if the image does have it",
            candidate.engine
        )));
    }
    Ok(settings)
}
