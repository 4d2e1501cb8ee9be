//! What a candidate's trials say about a budget that they were not run for.

use super::candidate::usable;
use super::{Context, alone, confirm, listed, open_loop, saturation, users};
use crate::domain::{Estimate, Finding, Loads, Purpose, Status, Trial, TrialRun, text};

/// A search ends with a trial closer to its rate than this factor.
const NEAR: f64 = 1.12;

/// `runs` have been judged under the context's budget, and `earlier` is what their search found. Returns the new
/// finding, and a rate to recommend if an earlier confirmation holds under this budget too.
pub fn reconsider(
    context: &Context,
    runs: &[TrialRun],
    earlier: &Finding,
) -> (Finding, Option<f64>) {
    let runs = usable(runs);
    let trials: Vec<&Trial> = runs.iter().map(|run| &run.trial).collect();
    let mut finding = match &context.settings.loads {
        _ if earlier.status == Status::Failed => earlier.clone(),
        Loads::Rates { rates, .. } => listed::conclude(context, rates, &trials),
        Loads::AnyUsers | Loads::Users(_) => users::conclude(context, &trials),
        Loads::AnyRate => any_rate(context, &runs, &trials),
    };
    finding.fit = finding.fit.or_else(|| earlier.fit.clone());
    let confirmed = finding
        .ranked()
        .and_then(|estimate| confirm::passed(context, estimate, &trials));
    (finding, confirmed)
}

/// The capacity by the performance model, whatever loads the trials had.
pub fn calibrated(context: &Context, runs: &[TrialRun]) -> Option<Estimate> {
    open_loop::conclude(context, &usable(runs)).estimate
}

fn any_rate(context: &Context, runs: &[&TrialRun], trials: &[&Trial]) -> Finding {
    let lone = runs
        .iter()
        .rfind(|run| run.trial.plan.purpose == Purpose::Alone);
    if let Some(finding) = lone.and_then(|run| alone::hopeless(context, run))
        && !trials.iter().any(|trial| trial.judgement.within_budget())
    {
        return finding;
    } else if saturation::best(trials).is_some_and(|trial| trial.judgement.within_budget()) {
        return saturation::conclude(context, trials);
    }
    let mut finding = open_loop::conclude(context, runs);
    if let Some(estimate) = &finding.estimate {
        let apart = |rate: &f64| (rate / estimate.rate).ln().abs();
        let nearest = trials
            .iter()
            .filter_map(|trial| trial.plan.load.rate())
            .min_by(|a, b| apart(a).total_cmp(&apart(b)));
        if nearest.is_none_or(|rate| apart(&rate) > NEAR.ln()) {
            let load = nearest.map_or("at no steady rate".to_owned(), |rate| {
                format!("at {} req/s", text::figure(rate))
            });
            finding
                .notes
                .push(format!("extrapolation: the nearest trial ran {load}"));
        }
    }
    finding
}
