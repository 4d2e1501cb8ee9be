//! A model of vLLM's scheduler, its fit to a candidate's trials, and its forecast of the long run. Pure.

mod arrivals;
mod background;
mod blocks;
mod cache;
mod conversations;
mod engine;
mod failures;
mod fitting;
mod forecast;
mod histories;
mod observed;
mod offloaded;
mod open_requests;
mod pace;
mod rank;
mod request;
pub mod scheduler;
mod served;
mod step;

pub use background::{resampled, with_background};
pub use cache::{PrefixCache, kept_over_ranks};
pub use conversations::{LONG_PAUSE_S, Resumed, retention_s, under_way};
pub use failures::fit_failures;
pub use fitting::{first_guess, fit, fit_limits};
pub use forecast::{Binding, Forecast, Precision};
pub use observed::{Observed, Reading, Stretch};
pub use pace::Pace;
pub use served::Served;
pub use step::slowed;
