//! The candidates that are confirmed beside each workload's winner, and those that cannot be.

use super::rank::tied;
use super::requirement::{Requirement, standings};
use crate::store::Run;

/// The candidate whose worst share of a workload's best rate per GPU is highest, with that share. With a target, the
/// GPUs that its most demanding workload needs come first.
pub fn best_for_all(run: &Run) -> Option<(usize, f64)> {
    let workloads = run.sweep().workloads.len();
    let (candidates, states) = (&run.sweep().candidates, &run.states);
    let orders: Vec<Vec<usize>> = (0..workloads)
        .map(|workload| standings(run, workload))
        .collect();
    let share = |index: usize, workload: usize| {
        let rate = |index: usize| {
            Some(states[index].ranked(workload)?.rate / f64::from(candidates[index].gpus()))
        };
        let winner = *orders[workload].first()?;
        // A winner that leads on a tie stays ahead of the higher rates.
        let most = if index == winner { 1.0 } else { 0.9999 };
        Some((rate(index)? / rate(winner)?).min(most))
    };
    let worst = orders.first()?.iter().filter_map(|index| {
        let mut shares = (0..workloads).map(|workload| share(*index, workload));
        Some((
            *index,
            shares.try_fold(1.0f64, |worst, share| Some(worst.min(share?)))?,
        ))
    });
    let needed: Vec<Requirement> = (0..workloads)
        .filter(|_| workloads > 1)
        .filter_map(|it| Requirement::of(run.sweep(), states, it))
        .collect();
    let is_settled = |index: usize| {
        run.ending.is_none() || (0..workloads).all(|it| states[index].confirmed(it).is_some())
    };
    let gpus = |index: usize| {
        let most = needed
            .iter()
            .filter_map(|it| it.gpus(&candidates[index], &states[index]))
            .max();
        most.map(|most| (!is_settled(index), most))
    };
    worst.min_by(|a, b| gpus(a.0).cmp(&gpus(b.0)).then(b.1.total_cmp(&a.1)))
}

/// Where the winner can change the model's answers, the best that cannot. Among ties, a confirmed one comes first.
pub fn best_lossless(run: &Run, workload: usize) -> Option<usize> {
    let (candidates, states) = (&run.sweep().candidates, &run.states);
    let order = standings(run, workload);
    order
        .first()
        .filter(|winner| candidates[**winner].is_lossy())?;
    let mut lossless = order
        .into_iter()
        .filter(|index| !candidates[*index].is_lossy());
    let best = lossless.clone().next()?;
    let rate = |index: usize| Some((states[index].ranked(workload)?, candidates[index].gpus()));
    let will_do = |index: &usize| {
        states[*index].confirmed(workload).is_some()
            && rate(best)
                .zip(rate(*index))
                .is_some_and(|(best, own)| tied(best, own))
    };
    lossless.find(will_do).or(Some(best))
}

/// The leaders that cannot win once no start is left. The winner is then a confirmed candidate that ties with the
/// first, or else the best that has had its dedicated server.
pub fn unproven_leaders(run: &Run, workload: usize) -> Vec<usize> {
    let (candidates, states) = (&run.sweep().candidates, &run.states);
    let mut order = standings(run, workload);
    let rate = |index: usize| Some((states[index].ranked(workload)?, candidates[index].gpus()));
    let is_confirmed_tie = |index: usize| {
        let pair = rate(order[0]).zip(rate(index));
        states[index].confirmed(workload).is_some()
            && pair.is_some_and(|(leader, own)| tied(leader, own))
    };
    // One that is confirmed under another workload must not be set aside.
    let is_proven = |index: &usize| {
        let state = &states[*index];
        (state.workloads.keys()).any(|any| state.confirmed(*any).is_some())
    };
    let had_dedicated_server = |index: &usize| states[*index].found_on(workload).is_none();
    let winner = order
        .iter()
        .position(is_proven)
        .filter(|place| is_confirmed_tie(order[*place]))
        .or_else(|| order.iter().position(had_dedicated_server));
    order.truncate(winner.unwrap_or(0));
    order
}
