//! The seam between a worker and its server. Real processes implement it, and so does an engine on a virtual clock.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Candidate, Class, GpuUse, Histogram, Record, Shape, TrialPlan, Variant};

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

/// Wall-clock time that advances with tokio's clock, which tests pause.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    origin: Instant,
    origin_epoch_s: f64,
}

impl Default for Clock {
    fn default() -> Clock {
        let since_epoch = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        Clock {
            origin: Instant::now(),
            origin_epoch_s: since_epoch.as_secs_f64(),
        }
    }
}

impl Clock {
    /// Seconds since the Unix epoch.
    pub fn now(&self) -> f64 {
        self.origin_epoch_s + self.origin.elapsed().as_secs_f64()
    }

    /// Never returns without a deadline.
    pub async fn reach(&self, deadline: Option<f64>) {
        match deadline
            .and_then(|deadline| Duration::try_from_secs_f64((deadline - self.now()).max(0.0)).ok())
        {
            Some(left) => tokio::time::sleep(left).await,
            None => std::future::pending().await,
        }
    }
}

/// What a started server says about itself. What it does not say is absent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServerInfo {
    pub version: Option<String>,
    pub max_seqs: Option<u32>,
    pub max_tokens: Option<u32>,
    pub max_model_len: Option<u32>,
    pub kv_tokens: Option<u64>,
    pub block_size: Option<u32>,
    pub host: Option<String>,
    /// vLLM's own word for its hardware, such as `cuda`, `cpu` or `tpu`.
    pub device: Option<String>,
    /// The devices given to it.
    pub gpus: Vec<String>,
    /// Those that it says it runs on.
    pub replica_gpus: Option<u32>,
    pub gpu_model: Option<String>,
    pub driver: Option<String>,
    /// Tokens drafted for each sequence in a step.
    #[serde(default)]
    pub drafts: u32,
    /// The tokens in its largest CUDA graph, where that does not follow from its limits by vLLM's usual rule.
    pub unusual_graph: Option<u32>,
    /// Whether it says that it has no CUDA graphs.
    #[serde(default)]
    pub graphless: bool,
    /// Whether it compiles the model, and has limits that the compile cache does not depend on.
    #[serde(default)]
    pub can_share_compilation: bool,
    /// Whether it serves requests by their `priority`.
    #[serde(default)]
    pub by_priority: bool,
    /// The part of this start that went on fetching the model.
    #[serde(default)]
    pub download_s: f64,
    /// The variables that its engine reads, and got from our environment and not from the sweep.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub inherited: IndexMap<String, String>,
}

impl ServerInfo {
    /// Absent if the server does not tell its limits.
    pub fn limits(&self) -> Option<super::EngineLimits> {
        let (max_seqs, block_size) = (self.max_seqs?, self.block_size.unwrap_or(16));
        Some(super::EngineLimits {
            max_seqs,
            max_tokens: self.max_tokens?.max(max_seqs),
            kv_tokens: self.kv_tokens,
            block_size,
            drafts: self.drafts,
            unusual_graph: self.unusual_graph,
            long_prefill: None,
            by_priority: self.by_priority,
        })
    }
}

/// The server's own view of one trial.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServerCounts {
    pub prompt_tokens: Option<f64>,
    pub cache_queries: Option<f64>,
    pub cache_hits: Option<f64>,
    pub preemptions: Option<f64>,
    pub peak_running: Option<f64>,
    pub peak_waiting: Option<f64>,
    /// From 0 to 1.
    pub peak_kv_usage: Option<f64>,
    pub mean_step_tokens: Option<f64>,
    /// Tokens a step under speculative decoding.
    pub acceptance_length: Option<f64>,
    /// The seconds that finished requests spent running or waiting in the engine, summed.
    pub engine_s: Option<f64>,
    /// Summed over the candidate's GPUs.
    pub mean_power_w: Option<f64>,
}

/// A stretch in which requests were decoding and no token arrived.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Silence {
    pub start_s: f64,
    pub length_s: f32,
}

impl Silence {
    /// Adds itself to a trial's longest silences, which stay in order of falling length.
    pub fn keep_if_long(self, longest: &mut Vec<Silence>) {
        const KEPT: usize = 48;
        if longest
            .get(KEPT - 1)
            .is_none_or(|shortest| shortest.length_s < self.length_s)
        {
            longest.truncate(KEPT - 1);
            longest.insert(
                longest.partition_point(|kept| kept.length_s >= self.length_s),
                self,
            );
        }
    }
}

/// What a `Measurement` has for all requests, for one class.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClassTotals {
    pub gaps: Histogram,
    pub sent_input: u64,
}

/// Everything seen in one trial so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measurement {
    /// In the order of the schedule. Stored in a file of their own.
    #[serde(skip)]
    pub records: Vec<Record>,
    pub elapsed_s: f64,
    pub completed: usize,
    pub failed: usize,
    pub gaps: Histogram,
    pub silences: Vec<Silence>,
    /// The longest time for which the client itself did not run.
    pub client_pause_s: f64,
    /// Requests whose token counts are estimates, because the server sent no usage.
    pub estimated: usize,
    /// Requests that began with an empty chunk which may or may not have been a token.
    #[serde(default)]
    pub doubtful_starts: usize,
    /// Output tokens asked of the requests that succeeded, and prompt tokens sent in them.
    pub asked_output: u64,
    pub sent_input: u64,
    pub first_error: Option<String>,
    pub counts: ServerCounts,
    /// Empty unless the traffic is a mix.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<ClassTotals>,
}

impl Measurement {
    pub fn of_classes(count: usize) -> Measurement {
        Measurement {
            classes: vec![ClassTotals::default(); count],
            ..Measurement::default()
        }
    }

    pub fn gaps_of(&self, class: Option<Class>) -> &Histogram {
        let own = class.and_then(|class| self.classes.get(usize::from(class.index)));
        own.map_or(&self.gaps, |totals| &totals.gaps)
    }

    /// Counts the lengths of a request that succeeded.
    pub fn count_asked(&mut self, shape: &Shape) {
        self.asked_output += u64::from(shape.output);
        self.sent_input += u64::from(shape.input);
        if let Some(totals) = self.classes.get_mut(usize::from(shape.class)) {
            totals.sent_input += u64::from(shape.input);
        }
    }

    pub fn count_gap(&mut self, class: u8, gap_s: f32) {
        self.gaps.add(gap_s, 1);
        if let Some(totals) = self.classes.get_mut(usize::from(class)) {
            totals.gaps.add(gap_s, 1);
        }
    }

    pub fn in_flight(&self) -> usize {
        self.records.len() - self.completed - self.failed
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    /// The process ended, or its engine did.
    Crash,
    /// No token came for the stall time-out.
    Hang,
    OutOfMemory,
    PortTaken,
    /// Another try would end the same way, because of this candidate's limits or sizes.
    Refused,
    /// Another try would end the same way, and other candidates may well share the cause.
    SetUp,
    /// The server is not the release that the run began with. That is no fault of the candidate.
    Changed,
}

/// What is to blame for a fault, where that is known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    #[default]
    Unknown,
    /// The server's program cannot be run.
    Program,
    /// The model is missing or gated, or does not allow the context.
    Model,
    /// These flags do not exist.
    UnknownFlags(Vec<String>),
    /// These flags do not take their values.
    FlagValues(Vec<String>),
    NotReady,
    /// The weights alone do not fit the GPUs.
    Weights,
    /// Someone else held the GPUs, so nothing is known of the candidate.
    GpusBusy,
    /// The plugin did not load, or the server did not take the limits that it was given.
    Plugin,
    /// A hybrid model has only this many slots for its state.
    MostSequences(u64),
    /// One image or sound has this many tokens, and cannot be split over steps.
    LeastTokens(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub kind: FaultKind,
    #[serde(default)]
    pub cause: Cause,
    pub message: String,
    /// The lines of the server's log around the cause.
    pub log_excerpt: Option<String>,
}

impl Fault {
    pub fn new(kind: FaultKind, message: impl Into<String>) -> Fault {
        Fault {
            kind,
            cause: Cause::Unknown,
            message: super::mask::masked(&message.into()),
            log_excerpt: None,
        }
    }

    /// Whether vLLM has named a limit that the flags were beyond.
    pub fn states_limit(&self) -> bool {
        matches!(self.cause, Cause::MostSequences(_) | Cause::LeastTokens(_))
    }

    pub fn because(self, cause: Cause) -> Fault {
        Fault { cause, ..self }
    }
}
