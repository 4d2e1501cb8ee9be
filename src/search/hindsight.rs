//! What a candidate's trials say about a budget that they were not run for.

use super::bracket::Bracket;
use super::calibration::{self, NEAR};
use super::context::rated;
use super::{Context, alone, confirm, listed, saturation, users};
use crate::domain::{Finding, Loads, Purpose, Status, Trial, TrialRun, text};

/// `runs` have been judged under the context's budget, and `earlier` is what their search found. Returns the new
/// finding, and a rate to recommend if an earlier confirmation holds under this budget too.
pub fn reconsider(
    context: &Context,
    runs: &[&TrialRun],
    earlier: &Finding,
) -> (Finding, Option<f64>) {
    let trials: Vec<&Trial> = runs.iter().map(|run| &run.trial).collect();
    let mut finding = match &context.settings.loads {
        _ if earlier.status == Status::Failed => earlier.clone(),
        Loads::Rates { rates, .. } => listed::conclude(context, rates, &trials),
        Loads::AnyUsers | Loads::Users(_) => users::conclude(context, &trials),
        Loads::AnyRate => any_rate(context, runs, &trials, earlier),
    };
    finding.fit = finding.fit.or_else(|| earlier.fit.clone());
    let confirmed = finding
        .ranked()
        .and_then(|estimate| confirm::passed(estimate, &trials));
    (finding, confirmed)
}

fn any_rate(
    context: &Context,
    runs: &[&TrialRun],
    trials: &[&Trial],
    earlier: &Finding,
) -> Finding {
    let alone = runs
        .iter()
        .rfind(|run| run.trial.plan.purpose == Purpose::Alone);
    if let Some((limit, best_s)) = alone
        .filter(|_| !Bracket::new(trials).has_pass())
        .and_then(|run| alone::best_miss(context, run))
    {
        return Finding::without_rate(
            Status::OverBudget,
            format!(
                "a request alone took {}, which misses {limit}",
                text::duration(best_s)
            ),
        );
    } else if saturation::best(trials).is_some_and(|trial| trial.judgement.within_budget()) {
        return saturation::conclude(context, trials);
    }
    // Without a budget there was no rate search, so the twin was neither relied on nor set aside.
    let fit = earlier.trusted_fit().or(earlier
        .fit
        .as_ref()
        .filter(|_| saturation::best(trials).is_some()));
    let own_error = earlier
        .estimate
        .as_ref()
        .map_or(0.05, |estimate| estimate.own_error);
    let Some(mut finding) =
        fit.map(|fit| calibration::under_another_budget(context, fit, runs, own_error))
    else {
        let measured = Bracket::new(trials).conclude(context);
        let note = "no trial was at a rate low enough for this budget, and there is no twin to \
             extrapolate with";
        return if measured.status == Status::Ok {
            measured
        } else {
            Finding::without_rate(Status::Unfinished, note.to_owned())
        };
    };
    if let Some(estimate) = &finding.estimate {
        let apart = |rate: &f64| (rate / estimate.rate).ln().abs();
        let nearest = rated(trials)
            .into_iter()
            .map(|(rate, _)| rate)
            .min_by(|a, b| apart(a).total_cmp(&apart(b)));
        if nearest.is_none_or(|rate| apart(&rate) > NEAR / 2.0) {
            let trial = nearest.map_or("at full load".to_owned(), |rate| {
                format!("at {} req/s", text::figure(rate))
            });
            finding
                .notes
                .push(format!("extrapolation: the nearest trial ran {trial}"));
        }
    }
    finding
}
