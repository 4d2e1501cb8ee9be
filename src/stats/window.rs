//! Which of a trial's requests are judged.

use std::ops::Range;

use super::sample::mean;
use crate::domain::{Load, Measurement, Outcome, TrialPlan};

/// The queue starts empty, and takes about this many mean latencies to fill.
const RAMP_LATENCIES: f64 = 1.5;

/// The requests sent after the ramp, and early enough that slow ones have finished as well as quick ones.
pub fn steady_window(measurement: &Measurement, plan: &TrialPlan) -> Range<usize> {
    let records = &measurement.records;
    let finished = || {
        records
            .iter()
            .filter(|record| record.is_ok())
            .map(|record| f64::from(record.e2el_s))
    };
    let first_open = records
        .iter()
        .position(|record| record.outcome == Outcome::Open)
        .unwrap_or(records.len());
    // A request that never ends must not hold the window back: past twice the slowest answer it is judged by its age.
    let overdue_before = finished()
        .reduce(f64::max)
        .map_or(0.0, |slowest| measurement.elapsed_s - 2.0 * slowest);
    let end = first_open.max(records.partition_point(|record| record.scheduled_s < overdue_before));
    if plan.send_exactly.is_some() {
        return 0..end;
    }
    let ramp = match plan.load {
        Load::Users(1) => 0,
        // The first wave starts all at once, as no later request does.
        Load::Users(users) | Load::Saturate(users) => users as usize,
        Load::Rate(_) => {
            let ramp_s = RAMP_LATENCIES * mean(finished()).unwrap_or(0.0);
            records.partition_point(|record| record.scheduled_s < ramp_s)
        }
    };
    ramp.min(end / 2)..end
}
