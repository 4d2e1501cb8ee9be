//! A model of vLLM's scheduler, its fit to a candidate's trials, and its forecast of the long run. Pure.

mod blocks;
mod engine;
mod fitting;
mod forecast;
mod observed;
pub mod scheduler;

pub use fitting::{first_guess, fit};
pub use forecast::{Forecast, Precision};
pub use observed::{Agreement, Observed};
