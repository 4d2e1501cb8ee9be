//! `deploy/baseline.patch`, and the note beside it.

use crate::conclude::Row;
use crate::config::import::{Wanted, faults, patch};
use crate::report::best::deployed_flags;

/// Which image or installation to move to is more than a file's flags can say.
fn change_of_server(row: &Row) -> Option<String> {
    let (sweep, winner) = (row.run.sweep(), row.candidate);
    let name = winner
        .server
        .as_ref()
        .filter(|_| winner.diff.other_server)?;
    let version = row.state.info().and_then(|info| info.version.as_deref());
    let release = || format!("{} {}", winner.engine, version.unwrap_or("of its release"));
    let what = sweep
        .image_of(winner)
        .map_or_else(release, |image| format!("the image {image}"));
    Some(format!("move to {what}, as the server `{name}` has it"))
}

/// The patch, which is absent if no file changes, and the note.
pub fn files(row: &Row, replicas: Option<u64>) -> Option<(Option<String>, String)> {
    let sweep = row.run.sweep();
    let (file, winner) = (sweep.baseline_file.as_ref()?, row.resolved());
    let wanted = Wanted {
        winner: &winner,
        deployed: &deployed_flags(row),
        baseline: sweep.candidates.iter().find(|it| it.baseline),
        replicas,
    };
    let (name, id) = (
        file.strip_prefix(&sweep.dir).unwrap_or(file).display(),
        &winner.id,
    );
    let made = match patch(file, &sweep.dir, &wanted) {
        Ok(mut made) => {
            made.by_hand.extend(change_of_server(row));
            made
        }
        Err(error) => {
            return Some((
                None,
                format!(
                    "There is no patch, because {name} cannot be read as a server of this winner: {error:#}\n"
                ),
            ));
        }
    };
    let list = |heading: String, items: &[&str]| {
        let lines: String = items.iter().map(|item| format!("- {item}\n")).collect();
        (!lines.is_empty()).then(|| format!("{heading}\n{lines}"))
    };
    let routing = sweep
        .capacity
        .as_ref()
        .map(|it| it.routing)
        .unwrap_or_default();
    let [done, by_hand] =
        [&made.done, &made.by_hand].map(|all| all.iter().map(String::as_str).collect::<Vec<_>>());
    let parts = [
        (done.is_empty() && by_hand.is_empty())
            .then(|| format!("{name} already runs {id}, so there is no patch.\n")),
        list(
            format!(
                "To turn {name} into {id}, apply baseline.patch with `git apply` in {}. Its changes are:",
                made.dir.display()
            ),
            &done,
        ),
        list(
            format!(
                "Make these changes by hand, since {name} has no line for them that a patch can safely hold:"
            ),
            &by_hand,
        ),
        list(
            format!("The patch leaves these faults of {name} as they are:"),
            &faults(&made.text, &made.served, routing),
        ),
    ];
    let note = parts.into_iter().flatten().collect::<Vec<_>>().join("\n");
    // `git apply` passes over what stands before the first file.
    let warning: String = by_hand
        .iter()
        .map(|change| format!("# This patch is not complete. Also {change}.\n"))
        .collect();
    Some(((!made.diff.is_empty()).then(|| warning + &made.diff), note))
}
