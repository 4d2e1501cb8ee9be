//! What `resume` lets a run try again.

use super::time_left::is_done;
use crate::domain::Ending;
use crate::store::{Run, RunEvent};

/// The candidates to judge anew, and the entry that begins the new invocation.
///
/// After a signal or a kill, the run goes on as it would have. Whoever resumes a run that came to an end asks for more,
/// so every job may be tried again, and `auto` gets at least one more start. A new time limit reopens the jobs too.
pub fn resumption(run: &Run) -> (Vec<usize>, RunEvent) {
    let had_ended = !matches!(run.ending, None | Some(Ending::Signal(_)));
    let reopens = had_ended || run.sweep().time_limit_s.is_some();
    let again = (0..run.states.len()).filter(|index| {
        let state = &run.states[*index];
        // The policy sets it aside again if the reason still holds.
        state.set_aside.is_some() || (!state.jobs.is_empty() && (reopens || !is_done(run, state)))
    });
    let least = if had_ended {
        run.chosen_starts() + 1
    } else {
        0
    };
    let most_starts = run.most_starts().map(|most| most.max(least));
    (again.collect(), RunEvent::Resumed { most_starts })
}
