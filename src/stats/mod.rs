//! Records to metrics to a verdict. Pure.

mod growth;
mod metrics;
pub mod sample;
mod uncertainty;
mod verdict;
mod window;

pub use metrics::{latency_metrics, summarize};
pub use verdict::{is_buffered, judge};
pub use window::steady_window;

/// The normal quantile of a two-sided 90% interval.
pub const Z90: f64 = 1.645;
