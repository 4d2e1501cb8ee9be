//! One candidate's search under one workload. Its next step follows from the trials so far, so it resumes anywhere.

use super::bracket::{self, Bracket};
use super::calibration::{self, Calibration, MISS};
use super::context::{Context, latency_s};
use super::{alone, confirm, listed, saturation, users, with_twin};
use crate::domain::{
    Basis, Finding, Goal, Load, Loads, Purpose, Status, Trial, TrialPlan, TrialRun, Verdict, text,
};

#[derive(Clone, Debug)]
pub enum Step {
    /// Run this, and `record` it.
    Trial(TrialPlan),
    Found(Finding),
    Confirmed(f64),
    Done,
}

pub struct CandidateSearch {
    context: Context,
    runs: Vec<TrialRun>,
    twin: Calibration,
    finding: Option<Finding>,
    /// Whether the finding was made or changed by this search, and whether a confirmation has run since.
    fresh: bool,
    awaits_review: bool,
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
            twin: Calibration::default(),
            finding,
            fresh: false,
            awaits_review: false,
            confirmed: false,
        }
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
        if let Some(plan) = self.repeat_for_client().filter(|_| self.has_time()) {
            return Step::Trial(plan);
        }
        if std::mem::take(&mut self.awaits_review) && !self.confirmation_agrees() {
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

    fn search(&mut self) -> Step {
        let (context, runs) = (&self.context, usable(&self.runs));
        let trials = trials(&runs);
        if let Some(step) =
            alone::opening(context, &runs).filter(|step| !ignores_opening(context, step))
        {
            return step;
        }
        match &context.settings.loads {
            Loads::Rates { rates, saturate } => {
                return listed::step(context, rates, *saturate, &trials);
            }
            Loads::AnyUsers => return users::step(context, None, &trials),
            Loads::Users(listed) => return users::step(context, Some(listed), &trials),
            Loads::AnyRate if context.slo().limits.is_empty() => {
                return saturation::step(context, &trials);
            }
            Loads::AnyRate => {}
        }
        self.twin.catch_up(context, &runs);
        if confirm::attempts(&trials)
            .filter(|trial| trial.judgement.verdict != Verdict::Pass)
            .count()
            >= 3
        {
            self.twin
                .abandon("three confirmations missed the budget".to_owned());
        }
        let step = with_twin::step(context, &mut self.twin, &trials)
            .unwrap_or_else(|| bracket::step(context, &trials));
        let nearly_idle = |plan: &TrialPlan| {
            plan.load
                .rate()
                .is_some_and(|rate| rate * latency_s(&trials) < 0.3)
        };
        let missed = trials.iter().any(|trial| trial.plan.load.rate().is_some());
        match &step {
            Step::Trial(plan)
                if missed && nearly_idle(plan) && !Bracket::new(&trials).has_pass() =>
            {
                alone::last_resort(context, &runs).unwrap_or(step)
            }
            _ => step,
        }
    }

    /// The best that can be said when time ends the search.
    fn cut_short(&mut self) -> Step {
        let (context, runs) = (&self.context, usable(&self.runs));
        let trials = trials(&runs);
        let bracket = Bracket::new(&trials);
        let trusted = self.twin.abandoned.is_none()
            && self
                .twin
                .answer
                .as_ref()
                .is_some_and(|answer| answer.distance <= calibration::NEAR);
        let finding = match &context.settings.loads {
            Loads::Rates { rates, .. } => listed::conclude(context, rates, &trials),
            Loads::AnyUsers | Loads::Users(_) => users::conclude(context, &trials),
            Loads::AnyRate if context.slo().limits.is_empty() => {
                saturation::conclude(context, &trials)
            }
            Loads::AnyRate => self
                .twin
                .finding(context)
                .filter(|_| trusted && bracket.has_pass())
                .unwrap_or_else(|| bracket.conclude(context)),
        };
        let note = "the time limit ended its search".to_owned();
        let mut finding = if finding.status == Status::Ok {
            finding
        } else {
            Finding::without_rate(Status::Unfinished, String::new())
        };
        finding.notes.retain(|note| !note.is_empty());
        finding.notes.push(note);
        finding.cut_short = true;
        self.settle(finding)
    }

    fn settle(&mut self, mut finding: Finding) -> Step {
        let runs = usable(&self.runs);
        let measured = finding
            .ranked()
            .is_some_and(|estimate| estimate.basis == Basis::Measured);
        let searches_rate =
            self.context.settings.loads == Loads::AnyRate && !self.context.slo().limits.is_empty();
        if let Some(reason) = self
            .twin
            .abandoned
            .as_ref()
            .filter(|_| measured && searches_rate)
        {
            finding
                .notes
                .push(format!("the twin was set aside: {reason}"));
        }
        // Even a twin that does not give this candidate's rate helps to choose the next candidate.
        self.twin.catch_up(&self.context, &runs);
        let under_load = runs
            .iter()
            .any(|run| run.trial.plan.purpose != Purpose::Alone);
        finding.fit = self
            .twin
            .answer
            .as_ref()
            .filter(|_| under_load)
            .map(|answer| answer.fit.clone());
        (self.finding, self.fresh) = (Some(finding.clone()), true);
        Step::Found(finding)
    }

    /// Whether the confirmation just run leaves the finding as it is.
    fn confirmation_agrees(&self) -> bool {
        let (Some(run), Some(finding)) = (self.runs.last(), &self.finding) else {
            return true;
        };
        let calibrated = finding
            .ranked()
            .is_some_and(|estimate| estimate.basis == Basis::Calibrated);
        let predicted = finding
            .fit
            .as_ref()
            .filter(|_| calibrated)
            .is_none_or(|fit| calibration::predicts(&self.context, fit, run, MISS / 4.0));
        run.trial.judgement.verdict == Verdict::Pass && predicted
    }

    fn confirmation(&mut self, finding: Finding) -> Step {
        let (context, runs) = (&self.context, usable(&self.runs));
        let trials = trials(&runs);
        let Some(estimate) = finding.ranked().filter(|_| !self.confirmed) else {
            return Step::Done;
        };
        if let Some(rate) = confirm::passed(estimate, &trials) {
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
            Goal::Confirm => !self.fresh || leads_by(0.99),
            // Once time has ended a search, no other candidate will be started to challenge this one.
            Goal::Search if finding.cut_short => {
                leads_by(1.01) && context.task.confirm_within_s > 0.0
            }
            Goal::Search => {
                leads_by(1.01)
                    && confirm::duration_s(context, estimate.rate, &trials)
                        < context.task.confirm_within_s
            }
        };
        if !wanted || !self.has_time() {
            return Step::Done;
        }
        let attempts = confirm::attempts(&trials);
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
        Step::Trial(confirm::plan(context, &finding, estimate, &runs))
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

/// All runs but those that were repeated because of the client.
fn usable(runs: &[TrialRun]) -> Vec<&TrialRun> {
    let repeated = |index: usize| {
        runs.get(index + 1)
            .is_some_and(|next| next.trial.plan.seed == runs[index].trial.plan.seed)
    };
    runs.iter()
        .enumerate()
        .filter(|(index, run)| !(run.trial.client_limited && repeated(*index)))
        .map(|(_, run)| run)
        .collect()
}

fn trials<'a>(runs: &[&'a TrialRun]) -> Vec<&'a Trial> {
    runs.iter().map(|run| &run.trial).collect()
}
