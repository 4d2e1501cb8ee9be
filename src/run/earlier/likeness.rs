//! Whether what an earlier run measured holds for a new one.

use crate::config::comparable::traffic_differences;
use crate::config::{Inputs, Sweep};
use crate::domain::Candidate;
use crate::store::Run;

/// What keeps all of `old`'s evidence from holding. `gpu_model` is this machine's, where servers run on it.
pub fn differences(old: &Run, new: &Sweep, gpu_model: Option<&str>) -> Vec<String> {
    let (was, mut found) = (old.sweep(), traffic_differences(old.sweep(), new));
    let names = |sweep: &Sweep| {
        sweep
            .workloads
            .iter()
            .map(|it| it.name.clone())
            .collect::<Vec<_>>()
    };
    let old_gpu = old
        .states
        .iter()
        .find_map(|state| state.info()?.gpu_model.clone());
    found.extend(
        (was.model != new.model)
            .then(|| format!("the model was {} and is now {}", was.model, new.model)),
    );
    found.extend(
        old_gpu
            .zip(gpu_model)
            .filter(|(was, now)| was != now)
            .map(|(was, now)| format!("the GPU was {was} and is now {now}")),
    );
    let now = new.inputs.clone().unwrap_or_default();
    match &was.inputs {
        Some(then) => found.extend(then.differences(&now)),
        None if now == Inputs::default() => {}
        None => found.push(
            "it does not record the variables and the model's files that its servers got"
                .to_owned(),
        ),
    }
    let sections = [
        (
            "the order of the workloads",
            found.is_empty() && new.workloads.len() > 1 && names(was) != names(new),
        ),
        (
            "the server's command, profile or URL",
            !has_same_servers(was, new),
        ),
        ("server.hardware", was.hardware != new.hardware),
        ("quality", was.quality != new.quality),
    ];
    found.extend(
        sections
            .into_iter()
            .filter(|(_, differs)| *differs)
            .map(|(what, _)| format!("{what} has changed")),
    );
    found
}

/// A server that only one of the two has costs the others nothing.
fn has_same_servers(was: &Sweep, now: &Sweep) -> bool {
    let mut both = now
        .servers
        .iter()
        .filter_map(|(name, now)| Some((was.servers.get(name)?, now)));
    both.all(|(was, now)| was.target.is_same_server(&now.target) && was.image == now.image)
        && (!now.servers.is_empty() || was.target.is_same_server(&now.target))
}

/// The place in `old` of the same server, if that was measured.
pub fn measured_as(old: &Run, candidate: &Candidate) -> Option<usize> {
    let mut all = old.sweep().candidates.iter().zip(&old.states);
    all.position(|(other, state)| state.entries > 0 && other.is_same(candidate))
}
