//! Ends a trial as soon as it has told what it was run for.

use crate::domain::{Measurement, Purpose, Slo, TrialPlan, Verdict};
use crate::stats::{judge, steady_window};

/// Chosen: a failure seen in fewer requests than this may be one bad moment.
const FEWEST_TO_FAIL: usize = 20;
/// Chosen: a trial with this many requests unanswered has no chance, and must not exhaust the client.
const MOST_IN_FLIGHT: usize = 20_000;

pub struct Stopper<'a> {
    plan: TrialPlan,
    slo: &'a Slo,
    next_look: usize,
}

impl<'a> Stopper<'a> {
    pub fn new(plan: TrialPlan, slo: &'a Slo) -> Stopper<'a> {
        Stopper {
            plan,
            slo,
            next_look: 1,
        }
    }

    pub fn should_stop(&mut self, measurement: &Measurement) -> bool {
        let plan = &self.plan;
        let finished = measurement.completed + measurement.failed;
        let swamped = plan.load.rate().is_some() && measurement.in_flight() > MOST_IN_FLIGHT;
        if plan.send_exactly.is_some() {
            return false;
        } else if swamped || (measurement.elapsed_s >= plan.max_s && finished > 0) {
            return true;
        } else if finished < self.next_look {
            return false;
        }
        // Looking at growing intervals keeps the work linear, and limits how often chance gets to decide.
        let judged = steady_window(measurement, plan, self.slo).len();
        let to_goal = [plan.min_requests, plan.max_requests]
            .into_iter()
            .find_map(|goal| goal.checked_sub(judged).filter(|left| *left > 0));
        self.next_look = finished
            + (finished / 5)
                .min(to_goal.unwrap_or(0))
                .max(1 + finished / 100);

        let judgement = judge(measurement, plan, self.slo);
        // The performance model learns from a trial that is somewhat over budget as much as from any other.
        let far_over = judgement.growing
            || judgement.erring
            || judgement.flaw.is_some()
            || judgement
                .budget_share
                .is_some_and(|budget_share| budget_share > 1.5);
        let only_growing = !judgement.erring
            && judgement.flaw.is_none()
            && judgement
                .budget_share
                .map_or(plan.purpose == Purpose::Confirm, |budget_share| {
                    budget_share <= 1.0
                });
        match judgement.verdict {
            _ if judged >= plan.max_requests => true,
            Verdict::Error => measurement.failed >= FEWEST_TO_FAIL,
            // The performance model needs several failures to tell at which load they begin.
            Verdict::Fail if judgement.erring && measurement.failed < FEWEST_TO_FAIL / 4 => false,
            // A burst can look like a growing queue, and nothing would correct that verdict at a listed rate.
            Verdict::Fail if plan.purpose == Purpose::Decide && only_growing => {
                judged >= plan.min_requests.min(200)
            }
            // Given its whole length, a confirmation outlasts a burst.
            Verdict::Fail if plan.purpose == Purpose::Confirm && only_growing => false,
            Verdict::Fail => {
                judged >= FEWEST_TO_FAIL
                    && (far_over || plan.purpose != Purpose::Calibrate)
                    && (far_over || 2 * judged >= plan.min_requests)
            }
            Verdict::Pass => judged >= plan.min_requests && judgement.is_clear,
            Verdict::Undecided => false,
        }
    }
}
