//! Fits the roofline's constants, by Gauss-Newton on their logarithms with a loss that shrugs off outliers.

use std::collections::HashMap;
use std::mem::discriminant;

use nalgebra::{DMatrix, DVector};
use serde_json::{Map, Value};
use servetune::model::Constants;

use crate::data::{Case, Kind};
use crate::support::in_parallel;

/// Errors beyond this logarithm count less and less, since the runs' flags are not recorded.
const USUAL_ERROR: f64 = 0.12;
const ROUNDS: usize = 12;

/// What was believed before any data, and the deviation of its logarithm. Every fit begins here, so none has seen what it leaves out.
#[rustfmt::skip]
const PRIORS: [(&str, f64, f64); 34] = [
    ("weights_bandwidth", 0.87, 0.3), ("experts_bandwidth", 0.8, 0.4), ("cache_bandwidth", 0.85, 0.3),
    ("matrix_flops", 0.67, 0.3), ("experts_flops", 0.47, 0.5), ("attention_flops", 0.5, 0.5),
    ("gain_8_bits", 1.7, 0.3), ("gain_4_bits", 2.5, 0.4), ("gain_widened", 0.8, 0.4),
    ("blackwell_bandwidth", 1.0, 0.15), ("blackwell_flops", 1.0, 0.15), ("graphics_bandwidth", 1.0, 0.15), ("graphics_flops", 1.0, 0.15),
    ("layer_passes", 20.0, 1.0), ("expert_passes", 4.0, 1.0), ("recurrent_passes", 10.0, 1.0),
    ("routing_spread", 0.85, 0.3), ("expert_imbalance", 1.1, 0.2),
    ("layer_s", 40e-6, 1.0), ("expert_layer_s", 20e-6, 1.0), ("quantized_layer_s", 10e-6, 1.0), ("blockwise_layer_s", 20e-6, 1.0),
    ("step_s", 3e-4, 1.0), ("sample_s", 15e-6, 1.0),
    ("reduce_s", 8e-6, 1.0), ("exchange_s", 30e-6, 1.0), ("link_bandwidth", 0.67, 0.5),
    ("eager_layer_s", 4e-4, 1.0), ("eager_experts_s", 2e-4, 1.0), ("piecewise_layer_s", 1.8e-4, 1.0), ("recurrent_launch_s", 3e-4, 1.0),
    ("streaming_s", 60e-6, 0.5), ("request_s", 5e-3, 1.0), ("tokenizing_s", 2e-6, 1.0),
];

/// Those that an engine's kernels and its host code decide, with the deviation of their logarithms from vLLM's.
#[rustfmt::skip]
const OF_AN_ENGINE: [(&str, f64); 13] = [
    ("experts_bandwidth", 0.15), ("cache_bandwidth", 0.15), ("matrix_flops", 0.15), ("experts_flops", 0.3), ("attention_flops", 0.3),
    ("layer_s", 0.4), ("expert_layer_s", 0.4), ("step_s", 0.7), ("sample_s", 0.7), ("reduce_s", 0.5),
    ("eager_layer_s", 0.5), ("streaming_s", 0.5), ("request_s", 0.7),
];

/// Where a fit begins, and the constants that it may move, each with the deviation of its logarithm.
pub struct Priors {
    values: Map<String, Value>,
    free: Vec<(&'static str, f64)>,
}

impl Priors {
    pub fn before_any_data() -> Priors {
        Priors {
            values: PRIORS
                .iter()
                .map(|it| (it.0.to_owned(), it.1.into()))
                .collect(),
            free: PRIORS.iter().map(|it| (it.0, it.2)).collect(),
        }
    }

    pub fn for_another_engine(vllms: &Constants) -> Priors {
        Priors {
            values: serde_json::from_value(serde_json::to_value(vllms).unwrap()).unwrap(),
            free: OF_AN_ENGINE.into(),
        }
    }

    fn constants(&self, point: &DVector<f64>) -> Constants {
        let mut values = self.values.clone();
        for ((name, _), shift) in self.free.iter().zip(point) {
            values[*name] = (values[*name].as_f64().unwrap() * shift.exp()).into();
        }
        serde_json::from_value(Value::Object(values)).unwrap()
    }
}

/// For each of a case's two errors. One model on one GPU counts for only so many runs, however many there are.
fn weights(cases: &[&Case]) -> Vec<f64> {
    let group = |it: &Case| {
        (
            discriminant(&it.kind),
            it.checkpoint.clone(),
            it.device.name.clone(),
        )
    };
    let mut counts = HashMap::new();
    cases
        .iter()
        .for_each(|it| *counts.entry(group(it)).or_insert(0.0) += 1.0);
    let both = |it: &&Case| {
        let at_most = |runs: f64| (runs / counts[&group(it)]).min(1.0);
        match it.kind {
            Kind::Closed { is_vllm: true, .. } => [at_most(60.0), 0.25 * at_most(60.0)],
            Kind::Closed { .. } => [0.36 * at_most(60.0), 0.0],
            Kind::Saturated { .. } => [1.0, 0.0],
            Kind::Step { is_kernels, .. } => [at_most(if is_kernels { 10.0 } else { 40.0 }), 0.0],
        }
    };
    cases.iter().flat_map(both).collect()
}

fn errors(cases: &[&Case], priors: &Priors, point: &DVector<f64>) -> DVector<f64> {
    let constants = priors.constants(point);
    DVector::from_iterator(
        2 * cases.len(),
        cases.iter().flat_map(|it| it.errors(&constants)),
    )
}

/// How each case's errors follow each constant. Slopes use no measurement, so all fits can share those near the priors.
pub struct Slopes(DMatrix<f64>);

impl Slopes {
    pub fn near(priors: &Priors, cases: &[&Case]) -> Slopes {
        // A long step, because a scheduler's choices make the errors rough.
        const STEP: f64 = 0.15;
        let moved = |place: usize, by: f64| {
            let mut point = DVector::zeros(priors.free.len());
            point[place] = by;
            errors(cases, priors, &point)
        };
        let columns = in_parallel(priors.free.len(), |place| {
            (moved(place, STEP / 2.0) - moved(place, -STEP / 2.0)) / STEP
        });
        Slopes(DMatrix::from_columns(&columns))
    }
}

/// To those of the cases that `counts` picks.
pub fn fitted(
    priors: &Priors,
    cases: &[&Case],
    slopes: &Slopes,
    counts: impl Fn(&Case) -> bool,
) -> Constants {
    let weights: Vec<f64> = weights(cases)
        .iter()
        .enumerate()
        .map(|(row, it)| it * f64::from(counts(cases[row / 2])))
        .collect();
    let stiffness = DMatrix::from_diagonal(&DVector::from_iterator(
        priors.free.len(),
        priors
            .free
            .iter()
            .map(|it| (3.0 * USUAL_ERROR / it.1).powi(2)),
    ));
    let mut point = DVector::zeros(priors.free.len());
    for _ in 0..ROUNDS {
        let found = errors(cases, priors, &point);
        let mut weighed = slopes.0.transpose();
        for (row, mut column) in weighed.column_iter_mut().enumerate() {
            column *= weights[row] / (1.0 + (found[row] / USUAL_ERROR).powi(2) / 2.0);
        }
        let step = (&weighed * &slopes.0 + &stiffness)
            .lu()
            .solve(&(&weighed * found + &stiffness * &point))
            .unwrap();
        point -= step.map(|it| 0.7 * it.clamp(-0.5, 0.5));
    }
    priors.constants(&point)
}
