//! From a candidate's trials to a distribution of its capacity. Pure.
//!
//! The performance model replays each trial at the speed that reproduces it (`calibration`). Those speeds give a distribution of the
//! machine's speed in the long run (`speed`), which the performance model carries through to a rate (`capacity`).

mod calibration;
mod capacity;
mod change;
mod speed;

pub use calibration::{Calibration, Evidence};
pub use capacity::Capacity;
pub use change::{Change, Outcome};
pub use speed::{DRIFT_S, Standing};
