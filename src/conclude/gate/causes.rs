//! What became worse between two measurements of one candidate.

use serde::Serialize;

use super::cause::{Cause, NOTABLE};
use super::steps::Steps;
use crate::conclude::row::Row;
use crate::domain::{Bottleneck, Fit, Limit, Metric, Slo, Statistic, Traffic, text};
use crate::performance::{Forecast, Precision};

/// The share of the lower capacity at which latencies are compared, so that neither queue is near its limit.
const EQUAL_LOAD: f64 = 0.8;
/// A cache that is this full turns requests away.
const FULL: f64 = 0.9;

/// Medians, old and new, by the performance models.
#[derive(Serialize)]
pub struct EqualLoad {
    pub rate: f64,
    pub ttft_ms: [f64; 2],
    /// Absent where an answer has one token.
    pub tpot_ms: Option<[f64; 2]>,
}

fn of_cache(old: &Row, new: &Row) -> Option<Cause> {
    let [was, now] = [old, new].map(|row| row.state.info()?.kv_tokens);
    let (was, now) = (was?, now?);
    let binds = new
        .estimate
        .as_ref()
        .is_some_and(|estimate| estimate.limited_by == Some(Bottleneck::KvCache))
        || new
            .state
            .trials_of(new.workload)
            .any(|trial| trial.counts.peak_kv_usage > Some(FULL));
    let share = now as f64 / was as f64 - 1.0;
    (binds && share < -NOTABLE).then(|| {
        let text = format!(
            "the KV cache is {:.0}% smaller ({was} -> {now} tokens), and fills up",
            -100.0 * share
        );
        Cause::counted("kv_cache", share, text)
    })
}

/// `sign` is 1 where more is worse.
fn of_points(
    part: &'static str,
    what: &str,
    sign: f64,
    [was, now]: [Option<f64>; 2],
) -> Option<Cause> {
    let (was, now) = (was?, now?);
    (sign * (now - was) > 100.0 * NOTABLE).then(|| {
        Cause::counted(
            part,
            (now - was) / 100.0,
            format!("{what} went from {was:.0}% to {now:.0}%"),
        )
    })
}

fn at_equal_load(rows: [&Row; 2], fits: [&Fit; 2], traffic: &Traffic) -> Option<EqualLoad> {
    let rate = text::significant(EQUAL_LOAD * rows[0].rate()?.min(rows[1].rate()?), 3);
    let limits = [Metric::Ttft, Metric::Tpot].map(|metric| Limit {
        statistic: Statistic::Percentile(50.0),
        metric,
        max_ms: f64::MAX,
        class: None,
    });
    let slo = Slo {
        limits: limits.into(),
        ..Slo::default()
    };
    let [was, now] =
        fits.map(|fit| Forecast::new(&slo, traffic, fit, Precision::Rough).latencies(fit, rate));
    let both = |index: usize| Some([1e3 * was[index]?, 1e3 * now[index]?]);
    Some(EqualLoad {
        rate,
        ttft_ms: both(0)?,
        tpot_ms: both(1),
    })
}

/// The largest cause comes first.
pub fn explain(rows: [&Row; 2], traffic: &Traffic) -> (Vec<Cause>, Option<EqualLoad>) {
    let steps = Steps::of(rows, traffic);
    let mut causes = steps.as_ref().map_or(Vec::new(), Steps::causes);
    let throttled = rows.map(|row| Some(100.0 * row.state.gpu_use.as_ref()?.throttled_share?));
    causes.extend(of_cache(rows[0], rows[1]));
    causes.extend(of_points(
        "cache_hits",
        "cache hits",
        -1.0,
        rows.map(|row| row.metric("cache_hit_pct")),
    ));
    causes.extend(of_points(
        "throttling",
        "the time in which a GPU was throttled",
        1.0,
        throttled,
    ));
    causes.sort_by(|a, b| b.change_pct.abs().total_cmp(&a.change_pct.abs()));
    (
        causes,
        steps.and_then(|steps| at_equal_load(rows, steps.fits(), traffic)),
    )
}
