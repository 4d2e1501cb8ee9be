//! servetune finds the `vllm serve` flags and the request rate that carry the most traffic within a latency budget.
//!
//! Its interface is the `servetune` command. The modules here are public only for its own tests and benchmarks, and
//! may change in any release.

pub mod cli;
pub mod conclude;
pub mod config;
pub mod domain;
pub mod engine;
pub mod estimate;
pub mod load;
pub mod model;
pub mod performance;
pub mod policy;
pub mod predict;
pub mod rate;
pub mod report;
pub mod run;
pub mod server;
pub mod share;
pub mod shell;
pub mod sim;
pub mod space;
pub mod stats;
pub mod store;
pub mod workload;
