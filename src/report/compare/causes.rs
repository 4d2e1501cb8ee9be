//! What became slower between two measurements of one candidate, by their twins.

use serde::Serialize;

use crate::domain::{
    Bottleneck, EngineLimits, Fit, Limit, Metric, Purpose, Slo, Statistic, Traffic, Trial, text,
};
use crate::report::row::Row;
use crate::store::Folder;
use crate::twin::{Forecast, Observed, Pace, Precision, PrefixCache};

/// A part that moved by less than this share is not named. Set on development seeds, above the scatter of equal nights.
const NOTABLE: f64 = 0.06;
/// A short trial needs more: this over the root of its requests. Assumed: three deviations, if single ones scatter by a third.
const SCATTER: f64 = 1.4;
/// The least rise of the front end that is named, as a share of a first token's time.
const FRONT_END_SHARE: f64 = 0.3;
/// Chosen: steps of all kinds have gained the same fixed cost if their gains are within this factor.
const ALIKE: f64 = 1.5;
/// The share of the lower capacity at which latencies are compared, so that neither queue is near its limit.
const EQUAL_LOAD: f64 = 0.8;
/// A cache that is this full turns requests away.
const FULL: f64 = 0.9;

#[derive(Clone, Debug, Serialize)]
pub struct Cause {
    pub part: &'static str,
    /// Of its time or its size; for hits and throttling, in points.
    pub change_pct: f64,
    pub text: String,
}

/// Medians, old and new, by the twins.
#[derive(Serialize)]
pub struct EqualLoad {
    rate: f64,
    ttft_ms: [f64; 2],
    /// Absent where an answer has one token.
    tpot_ms: Option<[f64; 2]>,
}

impl std::fmt::Display for EqualLoad {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let both = |ms: [f64; 2]| ms.map(|ms| text::duration(ms / 1e3)).join(" -> ");
        write!(
            f,
            "At {} req/s, by the fitted models: median TTFT {}",
            text::figure(self.rate),
            both(self.ttft_ms)
        )?;
        self.tpot_ms
            .map_or(Ok(()), |ms| write!(f, ", TPOT {}", both(ms)))
    }
}

/// One run's measurement of the candidate.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub folder: &'a Folder,
    pub row: &'a Row<'a>,
    pub workload: usize,
}

impl Side<'_> {
    fn fit(&self) -> Option<&Fit> {
        self.row.state.finding(self.workload)?.fit.as_ref()
    }

    fn longest_trial(&self) -> Option<&Trial> {
        self.row
            .telling_trials(self.workload)
            .filter(|trial| !trial.client_limited)
            .max_by_key(|trial| trial.completed)
    }

    /// `form` under this side's limits, at the pace of its longest trial.
    fn paced(&self, form: &Fit, traffic: &Traffic) -> Option<Fit> {
        let own = self.fit()?;
        let limits = EngineLimits {
            unusual_graph: form.limits.unusual_graph,
            ..own.limits
        };
        let run = self
            .folder
            .load_run(&self.row.candidate.id, self.longest_trial()?)
            .ok()?;
        let observed = Observed::new(&run, 0..0, PrefixCache::primed(traffic, limits));
        Some(observed.matching_pace(&Fit {
            limits,
            cost: form.cost,
            pipelined: form.pipelined,
            ..own.clone()
        }))
    }

    fn lone_step_s(&self) -> Option<f64> {
        let lone = self
            .row
            .state
            .trials_of(self.workload)
            .rfind(|trial| trial.plan.purpose == Purpose::Alone);
        Some(lone?.metrics.get("mean_tpot_ms")? / 1e3)
    }
}

/// Both in the form of the old fit. Only the whole fits can tell the front end from prefill, and only if it is much slower.
fn twins([old, new]: [Side; 2], traffic: &Traffic) -> Option<[Fit; 2]> {
    let (form, front_end) = (old.fit()?, new.fit()?.cost.front_end);
    let mut later = form.clone();
    if front_end - form.cost.front_end
        > FRONT_END_SHARE * Pace::of(&form.cost, form.limits, traffic, 1.0).first_token_s()
    {
        later.cost.front_end = front_end;
    }
    Some([old.paced(form, traffic)?, new.paced(&later, traffic)?])
}

fn slower(part: &'static str, what: &str, was_s: f64, now_s: f64) -> Cause {
    let change_pct = 100.0 * (now_s / was_s - 1.0);
    Cause {
        part,
        change_pct,
        text: format!(
            "{what} takes {change_pct:.0}% longer ({} -> {})",
            text::duration(was_s),
            text::duration(now_s)
        ),
    }
}

fn of_time([old, new]: [Side; 2], [was, now]: &[Fit; 2], traffic: &Traffic) -> Vec<Cause> {
    let sequences = old
        .row
        .metric("mean_concurrency")
        .unwrap_or(1.0)
        .min(was.limits.max_seqs.into())
        .max(1.0);
    let [was, now] =
        [was.cost, now.cost].map(|cost| Pace::of(&cost, was.limits, traffic, sequences));
    let requests = [old, new].map(|side| side.longest_trial().map_or(1, |trial| trial.completed));
    let notable = NOTABLE.max(SCATTER / (requests[0].min(requests[1]) as f64).sqrt());
    let decode_gain_s = now.decode_s - was.decode_s;
    let decode_is_slower = was.decodes && decode_gain_s > notable * was.decode_s;
    let is_alike = |gain_s: f64| (1.0 / ALIKE..ALIKE).contains(&(gain_s / decode_gain_s));
    let lone_gain_s = new
        .lone_step_s()
        .zip(old.lone_step_s())
        .map(|(now_s, was_s)| now_s - was_s);
    let mut causes = Vec::new();
    let mixed_is_slower = now.mixed_s > (1.0 + notable) * was.mixed_s;
    if decode_is_slower
        && mixed_is_slower
        && is_alike(now.mixed_s - was.mixed_s)
        && lone_gain_s.is_some_and(is_alike)
    {
        let cause = slower("step", "a decode step", was.decode_s, now.decode_s);
        causes.push(Cause {
            text: format!(
                "every step has a fixed cost of {} more, so {}",
                text::duration(decode_gain_s),
                cause.text
            ),
            ..cause
        });
    } else {
        // A short prompt's prefill is read from a TTFT that is mostly something else.
        let prefill_is_slower = now.prefill_s - was.prefill_s > notable * was.first_token_s();
        causes.extend(prefill_is_slower.then(|| {
            slower(
                "prefill",
                "prefill of a mean prompt",
                was.prefill_s,
                now.prefill_s,
            )
        }));
        causes.extend(
            decode_is_slower.then(|| slower("decode", "a decode step", was.decode_s, now.decode_s)),
        );
    }
    causes.extend((now.front_end_s > was.front_end_s).then(|| {
        slower(
            "front_end",
            "the front end",
            was.front_end_s,
            now.front_end_s,
        )
    }));
    causes
}

fn of_cache(old: &Row, new: &Row, workload: usize) -> Option<Cause> {
    let [was, now] = [old, new].map(|row| row.state.info()?.kv_tokens);
    let (was, now) = (was?, now?);
    let binds = new
        .estimate
        .as_ref()
        .is_some_and(|estimate| estimate.limited_by == Some(Bottleneck::KvCache))
        || new
            .state
            .trials_of(workload)
            .any(|trial| trial.counts.peak_kv_usage > Some(FULL));
    let share = now as f64 / was as f64 - 1.0;
    (binds && share < -NOTABLE).then(|| Cause {
        part: "kv_cache",
        change_pct: 100.0 * share,
        text: format!(
            "the KV cache is {:.0}% smaller ({was} -> {now} tokens), and fills up",
            -100.0 * share
        ),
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
    (sign * (now - was) > 100.0 * NOTABLE).then(|| Cause {
        part,
        change_pct: now - was,
        text: format!("{what} went from {was:.0}% to {now:.0}%"),
    })
}

fn at_equal_load(rows: [&Row; 2], twins: [Fit; 2], traffic: &Traffic) -> Option<EqualLoad> {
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
        twins.map(|fit| Forecast::new(&slo, traffic, &fit, Precision::Rough).latencies(&fit, rate));
    let both = |index: usize| Some([1e3 * was[index]?, 1e3 * now[index]?]);
    Some(EqualLoad {
        rate,
        ttft_ms: both(0)?,
        tpot_ms: both(1),
    })
}

/// The largest cause comes first.
pub fn explain(sides: [Side; 2], traffic: &Traffic) -> (Vec<Cause>, Option<EqualLoad>) {
    let (rows, twins) = (sides.map(|side| side.row), twins(sides, traffic));
    let mut causes = twins
        .as_ref()
        .map_or(Vec::new(), |twins| of_time(sides, twins, traffic));
    let throttled = rows.map(|row| Some(100.0 * row.state.gpu_use.as_ref()?.throttled_share?));
    causes.extend(of_cache(rows[0], rows[1], sides[1].workload));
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
        twins.and_then(|twins| at_equal_load(rows, twins, traffic)),
    )
}
