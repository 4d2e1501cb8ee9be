//! What predictions need beside the journals, and the forecasts that have been made.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use crate::model::Sizes;
use crate::rate::Demand;

/// The workload, the measured candidate, the length of its journal, and a digest of the limits and step time put in.
type Question = ([usize; 3], u64);

pub struct Predictor {
    pub demands: Vec<Demand>,
    pub(super) sizes: Option<Sizes>,
    forecasts: Mutex<HashMap<Question, f64>>,
}

impl Predictor {
    pub fn new(demands: &[Demand], sizes: Option<Sizes>) -> Predictor {
        Predictor {
            demands: demands.into(),
            sizes,
            forecasts: Mutex::default(),
        }
    }

    pub(super) fn remembered(&self, question: Question, forecast: impl FnOnce() -> f64) -> f64 {
        let mut known = self
            .forecasts
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        *known.entry(question).or_insert_with(forecast)
    }
}
