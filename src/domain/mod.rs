//! The nouns that every other folder shares. Times are seconds unless a name says otherwise.

mod candidate;
mod clock;
mod engine_name;
mod event;
mod fault;
mod finding;
mod fit;
mod fleet;
mod histogram;
mod job;
mod launch;
pub mod mask;
mod measurement;
mod record;
mod roofline;
mod seam;
mod server_info;
mod slo;
mod state;
mod stop;
pub mod text;
mod traffic;
mod trial;

pub use candidate::{BaselineDiff, Candidate, Flags, Origin, ancestors};
pub use clock::Clock;
pub use engine_name::EngineName;
pub use event::{Ending, Entry, Event};
pub use fault::{Cause, Fault, FaultKind};
pub use finding::{Basis, Bottleneck, Estimate, Finding, Status};
pub use fit::{
    Answer, Background, EngineLimits, Failures, Fit, GRAPH_BOUNDS, Ratios, Scheduling, Stalls,
    StepCost, largest_graph,
};
pub use histogram::Histogram;
pub use job::{Gate, Goal, Hint, Job, JobKind, Loads, Scoring, Task};
pub use launch::{Launch, Sharing, SharingFailure, Variant};
pub use measurement::{ClassTotals, Measurement, ReplicaCounts, ServerCounts, Silence};
pub use record::{Outcome, Record};
pub use seam::{Server, Watch};
pub use server_info::GpuUse;
pub use server_info::ServerInfo;
pub use slo::{Class, Limit, Metric, Slo, Statistic};
pub use state::{CandidateState, Screening, WorkloadState};
pub use stop::Stop;
pub use traffic::{Shape, Traffic, digest, mix, uniform};
pub use trial::{
    FEWEST_TO_PASS, Flaw, Judgement, Load, Metrics, Purpose, RAMP_LATENCIES, Trial, TrialPlan,
    TrialRun, Verdict,
};

pub use fit::Timed;
pub use fleet::{Burst, Fleet, FleetShare, Routing};
pub use roofline::{Attention, Batch, Product, Roofline};
