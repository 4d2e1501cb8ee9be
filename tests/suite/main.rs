//! Behaviour through the binary, and decisions on the virtual clock. One program, so that it is linked once.
//!
//! Tests that need vLLM, Slurm, Chromium or public data are ignored by default; `.ci/run` shows how to run them.

mod architecture;
mod auto;
mod baselines;
mod browser;
mod chaos;
mod commands;
mod containers;
mod contract;
mod conversations;
mod damage;
mod datasets;
mod decisions;
mod deploy;
mod doctor;
mod endpoints;
mod engines;
mod estimator;
mod extending;
mod fleets;
mod formats;
mod gpus;
mod handover;
mod init;
mod kubernetes;
mod kubernetes_jobs;
mod layouts;
mod lengths;
mod load;
mod logs;
mod measuring;
mod memory;
mod mixes;
mod nights;
mod paced_vllm;
mod patches;
mod performance;
mod predict;
mod predictions;
mod prompts;
mod pure;
mod quality;
mod real_vllm;
mod reports;
mod requests;
mod resume;
mod scrapes;
mod secrets;
mod servers;
mod shared_servers;
#[path = "../../benches/support/mod.rs"]
mod simulated;
mod slurm;
mod slurm_commands;
mod starts;
mod support;
mod sweep_file;
mod sweeps;
mod switching;
mod ties;

mod policy;
