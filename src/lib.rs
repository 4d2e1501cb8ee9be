//! servetune finds the `vllm serve` flags and the request rate that carry the most traffic within a latency budget.
//!
//! Its interface is the `servetune` command. The modules here are public only for its own tests and benchmarks, and
//! may change in any release.

#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod conclude;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod domain;
#[doc(hidden)]
pub mod estimate;
#[doc(hidden)]
pub mod load;
#[doc(hidden)]
pub mod model;
#[doc(hidden)]
pub mod performance;
#[doc(hidden)]
pub mod policy;
#[doc(hidden)]
pub mod rate;
#[doc(hidden)]
pub mod report;
#[doc(hidden)]
pub mod run;
#[doc(hidden)]
pub mod server;
#[doc(hidden)]
pub mod share;
#[doc(hidden)]
pub mod shell;
#[doc(hidden)]
pub mod sim;
#[doc(hidden)]
pub mod space;
#[doc(hidden)]
pub mod stats;
#[doc(hidden)]
pub mod store;
#[doc(hidden)]
pub mod vllm;
#[doc(hidden)]
pub mod workload;
