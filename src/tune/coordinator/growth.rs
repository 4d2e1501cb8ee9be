//! Under `sweep: auto`: adds candidates during the run, within its starts.

use anyhow::Result;

use super::Coordinator;
use crate::domain::{Candidate, CandidateState, Event, Sharing, Status};
use crate::share::is_unsupported;
use crate::space::auto::Scope;
use crate::space::unproven_leaders;
use crate::store::{Run, RunEvent};
use crate::tune::sharing::obstacle;
use crate::tune::{Executor, Update};

/// Without those that were lost, which must cost neither the search nor the winner's confirmation anything.
pub(super) fn chosen_starts(run: &Run) -> usize {
    run.starts()
        .saturating_sub(run.states.iter().map(CandidateState::lost_starts).sum())
}

impl<E: Executor> Coordinator<'_, E> {
    /// A running job's starts are read only when it ends, and it has made at least one.
    pub(super) fn starts_left(&self) -> usize {
        self.most_starts
            .saturating_sub(chosen_starts(self.run) + self.running.len())
    }

    /// Those that are not kept for finalists.
    pub(super) fn spare_starts(&self) -> usize {
        let (sweep, workloads) = (&self.workspace.sweep, self.workspace.demands.len());
        let reserved = sweep
            .auto
            .as_ref()
            .map_or(0, |auto| auto.reserved_starts(workloads));
        self.starts_left()
            .saturating_sub(reserved + usize::from(sweep.profile))
    }

    pub(super) fn is_added(&self, index: usize) -> bool {
        self.workspace
            .sweep
            .auto
            .as_ref()
            .is_some_and(|auto| index >= auto.first)
    }

    /// What the run began with may take a finalist's start, and what it has begun all but the last.
    pub(super) fn has_start_for(&self, index: usize) -> bool {
        self.starts_left()
            > if self.is_added(index) {
                self.workspace.demands.len()
            } else {
                0
            }
    }

    /// Its index, which it may have already.
    fn add(&mut self, candidate: Candidate) -> Result<usize> {
        let known = self
            .candidates()
            .iter()
            .position(|other| other.changes_from(&candidate).is_empty());
        if known.is_none() {
            self.record(RunEvent::Added {
                candidate: Box::new(candidate),
            })?;
            self.planner.adopt(&self.run.sweep().candidates);
        }
        Ok(known.unwrap_or(self.run.states.len() - 1))
    }

    /// The candidates for the next start, if one is worth it.
    pub(super) async fn grow(&mut self) -> Result<Vec<usize>> {
        let sweep = &self.workspace.sweep;
        if sweep.auto.is_none() {
            return Ok(Vec::new());
        }
        let scope = Scope {
            starts: self.spare_starts(),
            under_way: self.variants.keys().copied().collect(),
            can_share: sweep.reuse_server
                && !is_unsupported(&self.run.states, Sharing::Start)
                && obstacle(sweep, self.candidate(0), &self.workspace.folder.path).is_none(),
            quality: sweep.quality.clone(),
        };
        let has_starts = scope.starts > 0;
        let Some(Some(proposal)) = self
            .plan(move |planner, states| planner.propose(states, &scope))
            .await?
        else {
            return Ok(Vec::new());
        };
        // A job may have ended meanwhile, and have made more than one start.
        if !has_starts || self.spare_starts() == 0 {
            let text =
                "auto.max-starts ended the search while changes were still worth trying".to_owned();
            if self.running.is_empty() {
                self.warn_once(text)?;
            }
            return Ok(Vec::new());
        }
        for link in proposal.links {
            self.add(link)?;
        }
        let mut members = Vec::new();
        for member in proposal.members {
            members.push(self.add(member)?);
        }
        members.retain(|index| !self.taken.contains(index));
        Ok(members)
    }

    pub(super) fn announce(&self, index: usize) {
        let candidate = self.candidate(index);
        if let Some(origin) = candidate
            .origin
            .as_ref()
            .filter(|origin| !origin.why.is_empty())
        {
            self.workspace.tell(Update::Note(&format!(
                "{}: chosen because {}",
                candidate.id, origin.why
            )));
        }
    }

    /// A leader needs a start for its confirmation anyway, so a simpler one that ties with it costs none more.
    pub(super) async fn simplification(&mut self) -> Result<Option<usize>> {
        let (sweep, workloads) = (&self.workspace.sweep, self.workspace.demands.len());
        let finalists = workloads + usize::from(workloads > 1) + usize::from(sweep.profile);
        if sweep.auto.is_none() || self.starts_left() <= finalists || !self.has_time_to_search() {
            return Ok(None);
        }
        let Some(Some(simpler)) = self
            .plan(|planner, states| planner.simplify(states))
            .await?
        else {
            return Ok(None);
        };
        let index = self.add(simpler)?;
        Ok(self.revived.insert(index).then_some(index))
    }

    pub(super) fn pass_over_unproven(&mut self) -> Result<()> {
        for workload in 0..self.workspace.demands.len() {
            for index in unproven_leaders(self.candidates(), &self.run.states, workload) {
                let reason = "auto.max-starts left no start to confirm it".to_owned();
                self.append(
                    index,
                    Event::SetAside {
                        status: Status::Unfinished,
                        reason,
                    },
                )?;
            }
        }
        Ok(())
    }
}
