//! What `doctor` asks a namespace. None of it takes a GPU.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::kubectl::Kubectl;
use super::manifest::{Order, gpu_resource, quantity};
use super::namespace::Namespace;
use super::phase::Phase;
use crate::domain::{Clock, text};

/// What a check has found that is no problem.
pub enum Finding {
    Fine(String),
    Doubt(String),
}

impl Namespace {
    /// For a Job of this many GPUs.
    pub async fn check_quota(&self, gpus: u32) -> Result<Finding> {
        let Some(resource) = gpu_resource(&self.template) else {
            return Ok(Finding::Fine("the Jobs ask for no GPU".to_owned()));
        };
        let quotas = match self.kubectl().list("resourcequotas", &[]).await {
            Ok(quotas) => quotas,
            Err(failure) => return Ok(Finding::Doubt(format!("it cannot be read: {failure}"))),
        };
        let key = format!("requests.{resource}");
        let limits = quotas.iter().filter_map(|quota| {
            let hard = quantity(&quota["spec"]["hard"][&key])?;
            let used = quantity(&quota["status"]["used"][&key]).unwrap_or(0.0);
            Some((text::word(&quota["metadata"]["name"]), hard, hard - used))
        });
        let Some((name, hard, free)) = limits.min_by(|a, b| a.2.total_cmp(&b.2)) else {
            return Ok(Finding::Fine(format!("none limits {resource}")));
        };
        let found = format!(
            "{name} has {free} of {hard} {resource} free, and the largest candidate needs {gpus}"
        );
        ensure!(
            hard >= f64::from(gpus),
            "{found}; ask for more, or lower the parallel sizes"
        );
        Ok(if free < f64::from(gpus) {
            Finding::Doubt(format!("{found}, so its Job will wait"))
        } else {
            Finding::Fine(found)
        })
    }

    /// `waiting` is kept up to date with what it waits for.
    async fn try_image(
        &self,
        &Order { name, image, .. }: &Order<'_>,
        program: Option<&str>,
        waiting: &mut String,
    ) -> Result<()> {
        let pod = loop {
            match self.phase(name).await? {
                Phase::Running(pod) => break pod,
                Phase::Pending(reason) | Phase::Starting(Some(reason)) => *waiting = reason,
                Phase::Starting(None) | Phase::Absent => {}
                Phase::Stuck(reason) | Phase::Lost(reason) | Phase::OutOfMemory(reason) => {
                    bail!(reason)
                }
            }
            sleep(Duration::from_millis(500)).await;
        };
        self.install(&pod, image).await??;
        if let Some(program) = program {
            let search = self.exec(&pod, &["sh", "-c", r#"command -v "$0""#, program]);
            let output = Kubectl::output(search, &[], self.lease()).await?;
            ensure!(
                output.status.success(),
                "the image {} has no `{program}` on its PATH; choose another, or set server.command",
                self.image(image)
            );
        }
        Ok(())
    }

    /// Starts a pod of the template without a GPU, and looks there for the server's `program`.
    pub async fn check_image(
        &self,
        image: Option<&str>,
        program: Option<&str>,
        deadline: Instant,
    ) -> Result<Finding> {
        const FOR_DELETION: Duration = Duration::from_secs(3);
        let name = format!("servetune-doctor-{:08x}", rand::random::<u32>());
        let order = Order {
            name: &name,
            run: "doctor",
            candidate: "none",
            submitted_at: Clock::default().now(),
            image,
            gpus: None,
        };
        let mut waiting = "a large image takes minutes to pull".to_owned();
        let trial = async {
            self.submit(&order).await?;
            self.try_image(&order, program, &mut waiting).await
        };
        let outcome = timeout_at(deadline - FOR_DELETION, trial).await;
        let _ = timeout(FOR_DELETION, self.remove(&name)).await;
        Ok(match outcome {
            Ok(outcome) => Finding::Fine(
                outcome.map(|()| format!("{} starts, and runs servetune", self.image(image)))?,
            ),
            Err(_) => Finding::Doubt(format!(
                "a pod without GPUs did not start in time ({waiting}); try again"
            )),
        })
    }
}
