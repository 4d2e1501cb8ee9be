//! One candidate's search under one workload. Its next step follows from the trials so far, so it resumes anywhere.

use super::context::{Context, TIE, latency_s, usual_answer};
use super::step::Step;
use super::{alone, confirm, listed, open_loop, saturation, users};
use crate::domain::{
    Finding, Goal, Load, Loads, Purpose, Status, Trial, TrialPlan, TrialRun, Verdict, text,
};

pub struct CandidateSearch {
    context: Context,
    runs: Vec<TrialRun>,
    finding: Option<Finding>,
    /// Whether the finding was made or changed by this search, and whether a confirmation has run since.
    fresh: bool,
    awaits_review: bool,
    /// Whether confirming is over, with a recommendation or without.
    confirmed: bool,
}

impl CandidateSearch {
    pub fn new(context: Context, runs: Vec<TrialRun>, finding: Option<Finding>) -> CandidateSearch {
        let is_final = |finding: &Finding| !finding.cut_short && finding.status != Status::Pruned;
        let finding =
            finding.filter(|finding| is_final(finding) || context.task.goal == Goal::Confirm);
        CandidateSearch {
            context,
            runs,
            finding,
            fresh: false,
            awaits_review: false,
            confirmed: false,
        }
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    pub fn record(&mut self, run: TrialRun) {
        self.awaits_review = run.trial.plan.purpose == Purpose::Confirm;
        self.runs.push(run);
    }

    /// A load that fills the server, to see that it survives that. It comes before the first trial.
    pub fn stress_plan(&self) -> Option<TrialPlan> {
        let in_flight = saturation::filling(&self.context).unwrap_or(256);
        let seed = self.context.seed(Purpose::WarmUp, &[]);
        let plan = TrialPlan::counted(
            self.context.task.workload,
            Purpose::WarmUp,
            Load::Saturate(in_flight),
            seed,
            2 * in_flight as usize,
        );
        self.runs.is_empty().then_some(plan)
    }

    /// The arguments are the seconds left for searching, and for confirming.
    pub fn next(&mut self, search_left_s: f64, confirm_left_s: f64) -> Step {
        let confirming = self.finding.is_some()
            || self
                .runs
                .last()
                .is_some_and(|run| run.trial.plan.purpose == Purpose::Confirm);
        self.context.time_left_s = if confirming {
            confirm_left_s
        } else {
            search_left_s
        };
        if let Some(plan) = self.repeat_for_client()
            && self.has_time()
        {
            return Step::Trial(plan);
        }
        // A confirmation is evidence like any other trial.
        if std::mem::take(&mut self.awaits_review) {
            self.finding = None;
        }
        match self.finding.clone() {
            Some(finding) => self.confirmation(finding),
            None => match self.search() {
                Step::Found(finding) => self.settle(finding),
                Step::Trial(_) if !self.has_time() => self.cut_short(),
                step => step,
            },
        }
    }

    /// Whether a search with all the time it wants would run another trial. Unlike `next`, it fits no model for a result.
    pub fn lacks_trials(&self) -> bool {
        self.repeat_for_client().is_some() || matches!(self.search(), Step::Trial(_))
    }

    fn has_time(&self) -> bool {
        self.context.time_left_s > (5.0 * latency_s(&trials(&usable(&self.runs)))).max(1.0)
    }

    /// A trial that the client could not keep up with says nothing about the server, so it gets a second chance.
    fn repeat_for_client(&self) -> Option<TrialPlan> {
        let (last, earlier) = self
            .runs
            .split_last()
            .filter(|(last, _)| last.trial.client_limited)?;
        let was_repeat = earlier.last().is_some_and(|run| {
            run.trial.client_limited && run.trial.plan.seed == last.trial.plan.seed
        });
        let max_s = last.trial.plan.max_s.min(0.9 * self.context.time_left_s);
        (!was_repeat && (self.finding.is_none() || self.awaits_review)).then_some(TrialPlan {
            max_s,
            ..last.trial.plan
        })
    }

    /// Full load has no pauses in which a history could leave the cache, so it would overrate conversations.
    fn searches_rate(&self) -> bool {
        let demand = &self.context.demand;
        self.context.settings.loads == Loads::AnyRate
            && (!demand.slo.limits.is_empty() || demand.traffic.has_conversations())
    }

    fn search(&self) -> Step {
        let (context, runs) = (&self.context, usable(&self.runs));
        let trials = trials(&runs);
        if let Some(step) =
            alone::opening(context, &runs).filter(|step| !ignores_opening(context, step))
        {
            return step;
        }
        match &context.settings.loads {
            Loads::Rates { rates, saturate } => listed::step(context, rates, *saturate, &trials),
            Loads::AnyUsers => users::step(context, None, &trials),
            Loads::Users(listed) => users::step(context, Some(listed), &trials),
            Loads::AnyRate if self.searches_rate() => open_loop::step(context, &runs),
            Loads::AnyRate => saturation::step(context, &trials),
        }
    }

    /// The best that can be said when time ends the search.
    fn cut_short(&mut self) -> Step {
        let (context, runs) = (&self.context, usable(&self.runs));
        let trials = trials(&runs);
        let finding = match &context.settings.loads {
            Loads::Rates { rates, .. } => listed::conclude(context, rates, &trials),
            Loads::AnyUsers | Loads::Users(_) => users::conclude(context, &trials),
            Loads::AnyRate if self.searches_rate() => open_loop::conclude(context, &runs),
            Loads::AnyRate => saturation::conclude(context, &trials),
        };
        let was_carried = trials
            .iter()
            .any(|trial| trial.plan.purpose != Purpose::Alone && trial.judgement.within_budget());
        let note = "the time limit ended its search".to_owned();
        let mut finding = if finding.status == Status::Ok && was_carried {
            Finding {
                notes: [finding.notes, vec![note]].concat(),
                ..finding
            }
        } else {
            Finding::without_rate(Status::Unfinished, note)
        };
        // With a confirmation behind it, there is nothing left for `resume` to do.
        finding.cut_short =
            !confirm::attempts(&trials).any(|trial| trial.judgement.verdict == Verdict::Pass);
        self.settle(finding)
    }

    fn settle(&mut self, mut finding: Finding) -> Step {
        // Even a performance model that does not give this candidate's rate helps to choose the next candidate.
        let runs = usable(&self.runs);
        if finding.fit.is_none() && finding.estimate.is_some() && self.context.limits.is_some() {
            finding.fit = self
                .context
                .calibrate(&runs)
                .map(|calibration| calibration.fit());
        }
        finding.confirm_s = (finding.estimate.as_ref())
            .map(|it| confirm::duration_s(&self.context, it.rate, &trials(&runs)));
        if let Some(TrialRun { trial: last, .. }) = runs.last()
            && last.was_cut_short()
        {
            let limit = if last.plan.hurried {
                "time-limit"
            } else {
                "max-trial-time"
            };
            finding.notes.push(format!(
                "no rate is recommended: its confirmation ended after only {}; raise {limit}",
                text::count(last.judgement.judged, "request")
            ));
            self.confirmed = true;
        }
        (self.finding, self.fresh) = (Some(finding.clone()), true);
        Step::Found(finding)
    }

    fn confirmation(&mut self, finding: Finding) -> Step {
        let (context, runs) = (&self.context, usable(&self.runs));
        let trials = trials(&runs);
        let (Some(estimate), false) = (finding.ranked(), self.confirmed) else {
            return Step::Done;
        };
        if let Some(rate) = confirm::passed(context, estimate, &trials) {
            if confirm::is_outgrown(rate, estimate, &trials)
                && confirm::duration_s(context, estimate.rate, &trials) < context.time_left_s
            {
                return Step::Trial(confirm::plan(context, estimate, &runs));
            }
            self.confirmed = true;
            return Step::Confirmed(rate);
        }
        let leads_by = |factor: f64| {
            context
                .task
                .rate_to_beat
                .is_none_or(|best| estimate.rate > factor * best)
        };
        let wanted = match context.task.goal {
            Goal::Confirm => !self.fresh || leads_by(1.0 - TIE / 3.0),
            // Once time has ended a search, no other candidate will be started to challenge this one.
            Goal::Search if finding.cut_short => {
                leads_by(1.0 + TIE / 3.0) && context.task.confirm_within_s > 0.0
            }
            // What is left of a wide interval is mostly the luck of this start, which only another start can show.
            Goal::Search
                if !context.task.won_before
                    && estimate.high > Some(estimate.rate * (1.0 + context.settings.tolerance)) =>
            {
                false
            }
            Goal::Search => {
                leads_by(1.0 + TIE / 3.0)
                    && confirm::duration_s(context, estimate.rate, &trials)
                        < context.task.confirm_within_s
            }
        };
        if !wanted || !self.has_time() {
            return Step::Done;
        }
        let attempts = confirm::attempts(&trials).filter(|trial| !trial.was_cut_short());
        if attempts.clone().count() >= confirm::MOST_ATTEMPTS {
            let lowest = attempts
                .map(|trial| trial.judgement.arrival_rate)
                .fold(f64::INFINITY, f64::min);
            let note = format!(
                "it missed the budget in every confirmation, down to {} req/s",
                text::figure(lowest)
            );
            return self.settle(Finding::without_rate(Status::OverBudget, note));
        }
        Step::Trial(confirm::plan(context, estimate, &runs))
    }
}

/// Listed loads are measured exactly as listed, even where an idle server already misses the budget.
fn ignores_opening(context: &Context, step: &Step) -> bool {
    let listed = matches!(
        context.settings.loads,
        Loads::Rates { .. } | Loads::Users(_)
    );
    listed && matches!(step, Step::Found(finding) if finding.status == Status::OverBudget)
}

/// All runs but those that were repeated because of the client, and those whose answers proved short only later.
pub(super) fn usable(runs: &[TrialRun]) -> Vec<&TrialRun> {
    let repeated = |index: usize| {
        runs.get(index + 1)
            .is_some_and(|next| next.trial.plan.seed == runs[index].trial.plan.seed)
    };
    let usual = usual_answer(&runs.iter().map(|run| &run.trial).collect::<Vec<_>>());
    let unflagged = |trial: &Trial| {
        trial.plan.purpose != Purpose::Alone
            && trial.plan.usual_answer == 0.0
            && trial.judgement.falls_short_of(usual)
    };
    runs.iter()
        .enumerate()
        .filter(|(index, run)| {
            !(unflagged(&run.trial) || (run.trial.client_limited && repeated(*index)))
        })
        .map(|(_, run)| run)
        .collect()
}

fn trials<'a>(runs: &[&'a TrialRun]) -> Vec<&'a Trial> {
    runs.iter().map(|run| &run.trial).collect()
}
