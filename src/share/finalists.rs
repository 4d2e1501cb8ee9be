//! What a finalist's dedicated server says about the variants that were screened beside it.

use std::f64::consts::SQRT_2;

use crate::domain::{Candidate, CandidateState, Estimate, Screening, Task};
use crate::estimate::Change;

/// Listed rates and numbers of users move in steps, so a ratio of two says nothing about a third.
fn is_scalable(estimate: &Estimate) -> bool {
    estimate.high.is_some() && estimate.users.is_none()
}

struct Standings<'a> {
    candidates: &'a [Candidate],
    states: &'a [CandidateState],
    workload: usize,
}

impl Standings<'_> {
    /// Present while the candidate's finding comes from a launch.
    fn screened(&self, index: usize) -> Option<&Screening> {
        self.states[index].found_on(self.workload)?;
        self.states[index]
            .screening(self.workload)
            .filter(|screening| is_scalable(&screening.estimate))
    }

    /// The factor for `other`, if `finalist` keeps this share of its screened rate on its dedicated server. A change that noise
    /// can explain was the shared server's luck, and holds for all. Any more came from the launch's graphs or cache, and holds only
    /// for limits that are no larger.
    fn factor(&self, other: usize, finalist: usize, kept: f64) -> Option<f64> {
        let screening = self.states[finalist].screening(self.workload)?;
        let (theirs, its) = (
            self.candidates[other].variant(),
            self.candidates[finalist].variant(),
        );
        if self.screened(other)?.launch != screening.launch
            || !self.candidates[other].is_variant_of(&self.candidates[finalist])
        {
            None
        } else if theirs.seqs <= its.seqs && theirs.tokens <= its.tokens {
            Some(kept)
        } else {
            let noise = Change::new(1.0, SQRT_2 * screening.estimate.own_error);
            Some(kept.max(1.0 + noise.low).min(1.0 + noise.high))
        }
    }

    /// Each candidate that has been both screened and measured on its dedicated server, with the share that it kept.
    fn finalists(&self) -> Vec<(usize, f64)> {
        let kept = |(index, state): (usize, &CandidateState)| {
            let (screening, own) = (
                state.screening(self.workload)?,
                state.ranked(self.workload)?,
            );
            state
                .found_on(self.workload)
                .is_none()
                .then_some((index, own.rate / screening.estimate.rate))
        };
        self.states.iter().enumerate().filter_map(kept).collect()
    }

    fn correction(&self, index: usize, finalists: &[(usize, f64)]) -> Option<f64> {
        let factors = finalists
            .iter()
            .filter_map(|(finalist, kept)| self.factor(index, *finalist, *kept));
        factors.reduce(f64::min)
    }
}

/// The screened candidates whose correction is out of date, each with its new factor.
pub fn corrections(
    candidates: &[Candidate],
    states: &[CandidateState],
    workload: usize,
) -> Vec<(usize, f64)> {
    let standings = Standings {
        candidates,
        states,
        workload,
    };
    let finalists = standings.finalists();
    let outdated = |index: usize| {
        let (screening, factor) = (
            standings.screened(index)?,
            standings.correction(index, &finalists).unwrap_or(1.0),
        );
        (factor != screening.correction).then_some((index, factor))
    };
    (0..states.len()).filter_map(outdated).collect()
}

/// `task` for a candidate's dedicated server, which begins from what its screening found. `share_needed` is the share of
/// another's rate that is enough to lead it.
pub fn finalist_task(
    candidates: &[Candidate],
    states: &[CandidateState],
    index: usize,
    mut task: Task,
    share_needed: impl Fn(usize) -> f64,
) -> Task {
    let (workload, state) = (task.workload, &states[index]);
    // Also once it has a finding of its own, so that a resumed job fits its trials as the first did.
    if let Some(fit) = state.screening(workload).and_then(|it| it.fit.as_ref()) {
        task.background.merge(&fit.background);
        task.prior = Some(fit.clone());
    }
    let (Some(finding), Some(_)) = (state.finding(workload), state.found_on(workload)) else {
        return task;
    };
    let standings = Standings {
        candidates,
        states,
        workload,
    };
    let mut finalists = standings.finalists();
    // It keeps the lead as long as it beats what would be left of the others' rates, however little it keeps itself.
    finalists.push((index, 0.0));
    let rate_left = |other: usize| {
        let now = states[other].ranked(workload)?.rate;
        let rate = match standings
            .screened(other)
            .zip(standings.correction(other, &finalists))
        {
            Some((screening, factor)) => factor * screening.estimate.rate,
            None => now,
        };
        Some(
            share_needed(other) * rate * f64::from(candidates[index].gpus())
                / f64::from(candidates[other].gpus()),
        )
    };
    if task.rate_to_beat.is_some() {
        task.rate_to_beat = (0..states.len())
            .filter(|other| *other != index)
            .filter_map(rate_left)
            .reduce(f64::max);
    }
    task.start_rate = finding
        .estimate
        .as_ref()
        .map(|estimate| estimate.rate)
        .or(task.start_rate);
    task
}
