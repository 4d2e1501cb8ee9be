//! The performance model's capacity with other limits or speeds than were measured.

use crate::domain::{EngineLimits, Fit};
use crate::performance::{Forecast, Precision};
use crate::rate::Demand;

pub fn capacity(demand: &Demand, fit: &Fit, precision: Precision, near: f64) -> f64 {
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
    Forecast::new(&demand.slo, &demand.traffic, fit, precision).capacity(fit, Some(near))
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
            rate,
        )
    });
    if there > 0.0 { here / there } else { 1.0 }
}
