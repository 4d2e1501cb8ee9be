//! The concurrency search: how many simultaneous users stay within the budget.

use super::context::{Context, latency_s};
use super::gauges;
use super::saturation::{self, MOST_IN_FLIGHT};
use super::step::Step;
use crate::domain::{Finding, Load, Purpose, Status, Trial, Verdict};

fn tried<'a>(trials: &[&'a Trial]) -> impl Iterator<Item = (u32, &'a Trial)> + Clone {
    trials
        .iter()
        .filter(|trial| trial.plan.purpose != Purpose::Alone)
        .filter_map(|trial| match trial.plan.load {
            Load::Users(users) => Some((users, *trial)),
            _ => None,
        })
}

fn within(trial: &Trial) -> bool {
    trial.judgement.verdict != Verdict::Fail && trial.judgement.within_budget()
}

/// The most users seen within the budget and the fewest seen outside it.
fn bracket<'a>(trials: &[&'a Trial]) -> [Option<(u32, &'a Trial)>; 2] {
    let tried = tried(trials);
    let over = tried
        .clone()
        .filter(|(_, trial)| !within(trial))
        .min_by_key(|(users, _)| *users);
    let under =
        tried.filter(|(users, trial)| within(trial) && over.is_none_or(|(over, _)| *users < over));
    [
        under.max_by_key(|(users, trial)| (*users, trial.judgement.judged)),
        over,
    ]
}

/// `listed` holds the numbers of users to measure; without it they are searched.
pub fn step(context: &Context, listed: Option<&[u32]>, trials: &[&Trial]) -> Step {
    let tried = |users: u32| {
        trials.iter().any(|trial| {
            trial.plan.load == Load::Users(users) && trial.plan.purpose != Purpose::Alone
        })
    };
    let next = match (
        listed,
        bracket(trials).map(|end| end.map(|(users, _)| users)),
    ) {
        (Some(listed), _) => listed.iter().copied().find(|users| !tried(*users)),
        (None, [None, None]) => Some(
            context
                .task
                .start_rate
                .map_or(8, |rate| (rate * latency_s(trials)) as u32)
                .clamp(1, MOST_IN_FLIGHT),
        ),
        (None, [Some(under), None]) => {
            (under < MOST_IN_FLIGHT).then(|| (3 * under).min(MOST_IN_FLIGHT))
        }
        (None, [None, Some(over)]) => (over > 1).then(|| (over / 3).max(1)),
        (None, [Some(under), Some(over)]) => {
            let open =
                f64::from(over - under) > (context.settings.tolerance * f64::from(under)).max(1.0);
            open.then(|| {
                ((f64::from(under) * f64::from(over)).sqrt().round() as u32)
                    .clamp(under + 1, over - 1)
            })
        }
    };
    next.map_or_else(
        || Step::Found(conclude(context, trials)),
        |users| Step::Trial(context.deciding(Load::Users(users), trials)),
    )
}

pub fn conclude(context: &Context, trials: &[&Trial]) -> Finding {
    let [under, over] = bracket(trials);
    let carried = tried(trials)
        .filter(|(users, trial)| within(trial) && Some(*users) <= under.map(|it| it.0));
    let Some(trial) = saturation::fullest(carried.map(|(_, trial)| trial)) else {
        return Finding::without_rate(
            Status::OverBudget,
            "no number of users that was tried meets the budget".to_owned(),
        );
    };
    let mut estimate = saturation::from_throughput(context, trial);
    estimate.users = trial.plan.load.in_flight();
    let note = match over {
        Some((_, over)) => {
            estimate.limited_by = gauges::bottleneck(over, context.limits);
            gauges::binding_note(over)
        }
        None => Some("no number of users failed, so there may be room for more".to_owned()),
    };
    Finding {
        binding: over.and_then(|(_, trial)| gauges::binding(trial)),
        ..Finding::capacity(estimate, note.into_iter().collect())
    }
}
