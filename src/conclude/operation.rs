//! The levels at which to scale and to alert, from the winner's confirmation.

use serde::Serialize;

use crate::conclude::row::Row;
use crate::conclude::summary::Summary;
use crate::domain::{Trial, text};
use crate::engine::Knob;

/// Kubernetes adds no replica until the load is this far above the target.
const SCALING_TOLERANCE: f64 = 1.1;
/// Chosen: with the KV cache this full, the next crowd has requests preempted.
const KV_ALERT: f64 = 0.9;

/// Chosen: the longest request takes up to this many times the confirmation's p99.
const DRAIN_FACTOR: f64 = 3.0;
pub const LEAST_DRAIN_S: f64 = 30.0;

/// For one replica.
#[derive(Serialize)]
pub struct Operation {
    /// The one whose metrics and flags it speaks of.
    #[serde(skip)]
    pub engine: crate::domain::EngineName,
    /// Requests running or waiting, on average, at the recommended rate.
    pub mean_requests: f64,
    pub scaling_target: f64,
    /// The fewest replicas that the rule leaves.
    pub least_replicas: u32,
    /// The time for which a server that is told to stop lets its requests go on.
    pub drain_s: u64,
    pub waiting_alert: Option<f64>,
    /// From 0 to 1.
    pub kv_usage_alert: Option<f64>,
    pub max_num_queued_reqs: Option<u64>,
}

/// By Little's law. The engine's own time leaves out the front end, as its gauges do.
fn mean_requests(row: &Row, trial: &Trial) -> Option<f64> {
    let in_engine_s = trial
        .counts
        .engine_s
        .filter(|seconds| *seconds > 0.0)
        .map(|seconds| seconds / trial.completed as f64);
    Some(
        row.replica_share()
            * row.recommended?.min(trial.judgement.arrival_rate)
            * in_engine_s.unwrap_or(trial.judgement.mean_e2el_s),
    )
}

impl Operation {
    /// With several workloads, it scales as early as any needs, and alerts as late.
    pub fn of(summary: &Summary) -> Option<Operation> {
        let confirmed = summary.deployed().into_iter().map(|(ranking, row)| {
            let trial = row.confirmation(ranking.index)?;
            Some((mean_requests(row, trial)?, trial))
        });
        let confirmed: Vec<(f64, &Trial)> = confirmed.collect::<Option<_>>()?;
        let means = || confirmed.iter().map(|(mean, _)| *mean);
        let peak = |of: fn(&Trial) -> Option<f64>| {
            confirmed
                .iter()
                .filter_map(|(_, trial)| of(trial))
                .reduce(f64::max)
        };
        let (least, most) = (means().reduce(f64::min)?, means().reduce(f64::max)?);
        // Gauges are read once a second and miss the crowds between, which six deviations of a Poisson count cover.
        let crowd = peak(|trial| Some(trial.counts.peak_running? + trial.counts.peak_waiting?))
            .unwrap_or(0.0);
        let each = summary.overall()?.0.replica_share();
        let crowd = (2.0 * each * crowd).max(most + 6.0 * most.sqrt() + 4.0);
        let winner = summary.overall()?.0;
        let version = winner.state.info()?.version.as_deref();
        let can_shed = version.is_some()
            && winner
                .candidate
                .engine()
                .supports(Knob::QueueLimit, version);
        let capacity = summary.run.sweep().capacity.clone().unwrap_or_default();
        // No autoscaler can answer a burst, so room for it has to be there already.
        let burst = summary
            .fleet()
            .filter(|it| it.burst_decides)
            .and_then(|it| it.burst);
        let room = (1.0 + capacity.headroom) * burst.map_or(1.0, |it| it.over_sustained);
        let longest_s =
            peak(|trial| trial.metrics.get("p99_e2el_ms").copied()).unwrap_or(0.0) / 1e3;
        Some(Operation {
            engine: match summary.is_simulated() {
                true => winner.candidate.engine,
                false => winner.state.info()?.engine,
            },
            least_replicas: 1 + capacity.spare_replicas,
            drain_s: (DRAIN_FACTOR * longest_s).max(LEAST_DRAIN_S).ceil() as u64,
            mean_requests: text::significant(least, 3),
            scaling_target: text::significant(least / SCALING_TOLERANCE / room, 3),
            waiting_alert: peak(|trial| trial.counts.peak_waiting)
                .map(|waiting| (each * waiting).ceil().max(1.0)),
            kv_usage_alert: peak(|trial| trial.counts.peak_kv_usage)
                .filter(|usage| *usage > 0.0)
                .map(|usage| text::significant(usage.max(KV_ALERT), 2)),
            max_num_queued_reqs: can_shed.then_some(crowd.ceil() as u64),
        })
    }
}
