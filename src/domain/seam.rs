//! The seam between a worker and its server. Real processes implement it, and so does an engine on a virtual clock.

use super::fault::{Fault, FaultKind};
use super::measurement::Measurement;
use super::server_info::ServerInfo;
use super::{Candidate, GpuUse, TrialPlan, Variant};

/// One instance serves one slot, and is called by one worker at a time. Dropping a call's future cancels it;
/// only `stop` may follow that.
#[allow(async_fn_in_trait)]
pub trait Server {
    /// Returns once the server is ready and is known to be ours.
    async fn start(&mut self, candidate: &Candidate) -> Result<ServerInfo, Fault>;

    /// As `start`, with the plugin that `set_limits` needs.
    async fn start_shared(&mut self, launch: &Candidate) -> Result<ServerInfo, Fault>;

    /// Waits until the server is idle, and returns once it has acknowledged these very limits.
    async fn set_limits(&mut self, variant: Variant) -> Result<(), Fault>;

    /// Sends one real request of the workload.
    async fn probe(&mut self, workload: usize) -> Result<(), Fault>;

    /// Waits until the server is idle, and empties its prefix cache.
    async fn reset(&mut self) -> Result<(), Fault>;

    /// Primes the shared prefixes, then sends load until the plan is exhausted or `watch` ends it.
    async fn run(&mut self, plan: &TrialPlan, watch: Watch<'_>) -> Result<Measurement, Fault>;

    /// Switches vLLM's profiler on or off.
    async fn profile(&mut self, _on: bool) -> Result<(), Fault> {
        Err(Fault::new(
            FaultKind::Refused,
            "this server has no profiler",
        ))
    }

    /// Runs `quality.command` against the server. The inner error says why it gave no score.
    async fn score(&mut self) -> Result<Result<f64, String>, Fault> {
        Ok(Err("this server gives no answers to score".to_owned()))
    }

    /// Takes what has been worth a warning since the last call.
    fn take_warnings(&mut self) -> Vec<String> {
        Vec::new()
    }

    /// What the GPUs have shown since the start.
    fn gpu_use(&self) -> Option<GpuUse> {
        None
    }

    /// Returns once every process is gone. Does nothing if none was started.
    async fn stop(&mut self) -> Option<GpuUse>;
}

/// Sees a trial's records as they arrive, and returns true to end it.
pub type Watch<'a> = &'a mut dyn FnMut(&Measurement) -> bool;
