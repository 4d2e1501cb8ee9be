//! Has answers scored where they may have changed, and keeps those that score too low from winning.

use anyhow::Result;

use super::Coordinator;
use crate::domain::{Event, Goal, Scoring, Status};
use crate::space::Quality;
use crate::tune::Executor;

impl<E: Executor> Coordinator<'_, E> {
    pub(super) fn scoring(&self, index: usize, goal: Goal) -> Scoring {
        let (sweep, candidate) = (&self.workspace.sweep, self.candidate(index));
        let is_unknown =
            || Quality::score_for(self.candidates(), &self.run.states, candidate).is_none();
        if sweep.quality.is_none() || !(candidate.baseline || candidate.is_lossy()) {
            Scoring::Never
        } else if candidate.baseline || goal == Goal::Confirm {
            Scoring::AtOnce
        } else if sweep.auto.is_some() && is_unknown() {
            Scoring::IfLeading
        } else {
            Scoring::BeforeConfirming
        }
    }

    pub(super) fn enforce_quality(&mut self) -> Result<()> {
        let Some(quality) = &self.workspace.sweep.quality else {
            return Ok(());
        };
        for index in 0..self.run.states.len() {
            let state = &self.run.states[index];

            let is_idle = state.starts == 0 && self.is_added(index)
                || self.candidate(index).invalid.is_some();
            if self.is_held(index)
                || is_idle
                || state.failure.is_some()
                || state.set_aside.is_some()
            {
                continue;
            }
            if let Some(reason) =
                quality.objection(self.candidates(), &self.run.states, self.candidate(index))
            {
                self.append(
                    index,
                    Event::SetAside {
                        status: Status::LowQuality,
                        reason,
                    },
                )?;
            }
        }
        Ok(())
    }
}
