//! The performance model's capacity with other limits or speeds than were measured.

use crate::domain::{EngineLimits, Fit, Fleet, Routing};
use crate::performance::{Forecast, Precision};
use crate::rate::Demand;

/// The search begins at the rate `near`. In a fleet, another replica takes `latency_s` for a turn.
pub fn capacity(
    demand: &Demand,
    fit: &Fit,
    precision: Precision,
    (near, latency_s): (f64, f64),
) -> f64 {
    let lengths = demand
        .traffic
        .shapes
        .iter()
        .map(|shape| u64::from(shape.input + shape.output));
    // Without room for its longest request, the performance model would never finish.
    if fit
        .limits
        .kv_tokens
        .is_some_and(|tokens| Some(tokens) < lengths.max())
    {
        return 0.0;
    }
    let forecast = |own: Demand| {
        Forecast::new(&own.slo, &own.traffic, fit, precision).capacity(fit, Some(near))
    };
    demand.settled((near, latency_s), forecast, |rate| {
        Some(*rate).filter(|rate| *rate > 0.0)
    })
}

/// The capacity with these limits, over that with those of the fit, which is near `rate`.
pub fn gain(demand: &Demand, fit: &Fit, limits: EngineLimits, rate: f64) -> f64 {
    if limits == fit.limits {
        return 1.0;
    }
    let [there, here] = [fit.limits, limits].map(|limits| {
        capacity(
            demand,
            &Fit {
                limits,
                ..fit.clone()
            },
            Precision::Coarse,
            (rate, 0.0),
        )
    });
    if there > 0.0 { here / there } else { 1.0 }
}

/// The capacity in another `fleet`, over that in the one that was measured, which is near the rate of `at`.
/// `has_prefixes` says that requests share prefixes of which the traffic does not tell, so that the worst is assumed.
pub fn gain_in_fleet(
    demand: &Demand,
    fit: &Fit,
    (fleet, has_prefixes): (Option<Fleet>, bool),
    at: (f64, f64),
) -> Option<f64> {
    let reach = |fleet: Option<Fleet>| {
        fleet
            .filter(|it| it.routing == Routing::Random)?
            .share_at(at.0)
    };
    let [was, now] = [demand.fleet, fleet].map(|fleet| reach(fleet).map_or(1.0, |it| it.share));
    let mut there = fit.clone();
    if has_prefixes {
        there.ratios.cache_hits *= (now / was).min(1.0);
    }
    let measured = capacity(demand, fit, Precision::Coarse, at);
    let other = capacity(
        &Demand {
            fleet,
            ..demand.clone()
        },
        &there,
        Precision::Coarse,
        at,
    );
    (measured > 0.0 && other > 0.0).then(|| other / measured)
}
