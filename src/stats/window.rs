//! Which of a trial's requests are judged.

use std::ops::Range;

use super::sample::mean;
use crate::domain::{
    Limit, Load, Measurement, Metric, Outcome, RAMP_LATENCIES, Record, Slo, Statistic, TrialPlan,
};

/// The requests sent after the ramp, and early enough that slow ones have finished as well as quick ones. Where time
/// ended the trial, open requests count too, as far as each has shown what it does to the budget.
pub fn steady_window(measurement: &Measurement, plan: &TrialPlan, slo: &Slo) -> Range<usize> {
    let records = &measurement.records;
    let cut_off =
        measurement.elapsed_s >= plan.max_s && plan.load.rate().is_some() && !slo.limits.is_empty();
    let is_known = |record: &&Record| {
        let age_s = measurement.elapsed_s - record.scheduled_s;
        record.outcome != Outcome::Open
            || (cut_off
                && slo
                    .limits
                    .iter()
                    .all(|limit| !limit.covers(record.class) || has_shown(record, age_s, limit)))
    };
    let end = records.iter().take_while(is_known).count();
    if plan.send_exactly.is_some() {
        return 0..end;
    }
    let ramp = match plan.load {
        Load::Users(1) => 0,
        // The first wave starts all at once, as no later request does.
        Load::Users(users) | Load::Saturate(users) => users as usize,
        Load::Rate(_) => {
            let latencies = records
                .iter()
                .filter_map(|record| record.value(Metric::E2el));
            let ramp_s = RAMP_LATENCIES * mean(latencies.map(f64::from)).unwrap_or(0.0);
            records.partition_point(|record| record.scheduled_s < ramp_s)
        }
    };
    ramp.min(end / 2)..end
}

/// An open request's age is only a lower bound, which settles a percentile once it is beyond the limit.
fn has_shown(record: &Record, age_s: f64, limit: &Limit) -> bool {
    let has_missed = limit.statistic != Statistic::Mean && age_s > limit.max_s();
    match limit.metric {
        Metric::Ttft => record.chunks > 0 || has_missed,
        Metric::E2el => has_missed,
        Metric::Tpot | Metric::Itl => record.chunks > 1,
    }
}
