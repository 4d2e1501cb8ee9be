//! What a candidate that has not been measured should carry. Pure.

mod capacity;
mod evidence;
mod predictor;
mod transfer;

pub use capacity::{gain, gain_in_fleet};
pub use evidence::{Evidence, UNMODELLED, in_effect};
pub use predictor::Predictor;
