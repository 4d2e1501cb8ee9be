//! What `resume` lets a run try again.

use super::time_left::has_unfinished_search;
use crate::domain::Ending;
use crate::store::{Run, RunEvent};

/// The entry that begins the new invocation. `retries` says whether failed or damaged candidates are measured again.
///
/// After a signal or a kill, the run goes on as it would have. Whoever resumes a run that came to an end asks for more,
/// so every job may be tried again, and `auto` gets at least one more start. A new time limit reopens the jobs too.
pub fn resumption(run: &Run, retries: bool) -> RunEvent {
    let had_ended = !matches!(run.ending, None | Some(Ending::Signal(_)));
    let had_time_limit = run.sweep().time_limit_s.is_some() || has_unfinished_search(run);
    let least = if had_ended {
        let each = run.sweep().server_names().into_iter();
        each.map(|name| run.of_server(&name).0.chosen_starts() + 1)
            .max()
            .unwrap_or(1)
    } else {
        0
    };
    RunEvent::Resumed {
        most_starts: run.most_starts().map(|most| most.max(least)),
        reopens: had_ended || had_time_limit || retries,
    }
}
