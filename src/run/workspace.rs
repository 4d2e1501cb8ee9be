//! What the coordinator and the workers of one process share.

use std::borrow::Cow;

use anyhow::Result;
use tokio::sync::watch;

use crate::config::Sweep;
use crate::domain::{Candidate, Clock, Event, Stop, TrialPlan};
use crate::rate::Demand;
use crate::store::{Folder, Run};
use crate::workload::Workload;

/// What a progress display is told. Candidates are named by id.
pub enum Update<'a> {
    Event(&'a str, &'a Event),
    TrialBegan(&'a str, &'a TrialPlan),
    /// Requests completed in the trial under way.
    Completed(&'a str, usize),

    Note(&'a str),
}

pub struct Workspace {
    pub sweep: Sweep,
    pub demands: Vec<Demand>,
    pub folder: Folder,
    pub clock: Clock,
    /// The user's signals.
    pub stop: Stop,
    /// The coordinator's own reason to end the workers.
    pub halt: Stop,
    pub observer: Box<dyn Fn(Update)>,
    /// False while `folder` is a copy that has entries which the run's own folder lacks.
    pub is_delivered: watch::Sender<bool>,
}

impl Workspace {
    pub fn new(
        sweep: Sweep,
        workloads: &[Workload],
        folder: Folder,
        stop: Stop,
        observer: Box<dyn Fn(Update)>,
    ) -> Workspace {
        let demands = sweep
            .workloads
            .iter()
            .zip(workloads)
            .map(|(named, workload)| named.demand(workload));
        Workspace {
            demands: demands.collect(),
            sweep,
            folder,
            clock: Clock::default(),
            stop,
            halt: Stop::default(),
            observer,
            is_delivered: watch::Sender::new(true),
        }
    }

    /// With those that `auto` has added by now, which `sweep` lacks.
    pub fn candidates(&self) -> Result<Cow<'_, [Candidate]>> {
        Ok(match self.sweep.auto {
            Some(_) => Run::read_header(&self.folder)?.sweep.candidates.into(),
            None => (&self.sweep.candidates).into(),
        })
    }

    pub fn tell(&self, update: Update) {
        (self.observer)(update);
    }

    pub async fn delivered(&self) {
        // The channel cannot close while `self` holds its sender.
        let _ = self.is_delivered.subscribe().wait_for(|it| *it).await;
    }

    pub async fn interrupted(&self) {
        tokio::select! {
            () = self.stop.requested() => {}
            () = self.halt.requested() => {}
        }
    }

    pub fn is_interrupted(&self) -> bool {
        self.stop.signal().or(self.halt.signal()).is_some()
    }
}
