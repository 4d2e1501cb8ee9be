//! What a candidate that has not been measured should carry. Pure.

mod capacity;
mod evidence;
mod predictor;
mod transfer;
mod unmeasured;

pub use capacity::{gain, gain_in_fleet};
pub use evidence::{Evidence, in_effect};
pub use predictor::Predictor;
pub use transfer::UNMODELLED;
pub use unmeasured::{Interval, Prediction};
