//! What servetune needs to know of an inference engine.

use std::io;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::{Gauges, Knob};
use crate::domain::{Candidate, Cause, Fault, FaultKind, Flags, ServerInfo, Variant};

/// A `version` is the server's own text. One that is not known counts as new.
pub trait Engine: Sync {
    fn contract(&self) -> &'static Contract;

    /// The setting that a flag controls, and whether this spelling turns it off.
    fn resolve(&self, typed: &str) -> (String, bool);
    /// `None` for a flag that the checked release lacks.
    fn takes(&self, flag: &str) -> Option<Takes>;
    /// Whether any release that we know has the flag.
    fn is_known(&self, flag: &str) -> bool;
    fn nearest(&self, flag: &str) -> Option<&'static str>;
    fn role(&self, flag: &str) -> Role;
    /// How many words of a command name the program, if they show it to be this engine or its simulator.
    fn program_length(&self, words: &[String]) -> Option<usize>;
    /// Splits what follows the program into the words before the first flag, and the flags.
    fn split(&self, words: &[String]) -> (Vec<String>, Vec<Group>);
    /// The flags as words of a command line.
    fn words(&self, flags: &Flags) -> Vec<String>;
    /// A config file that gives the same words, each of which has passed through `fill`.
    fn config_file(
        &self,
        model: &str,
        flags: &Flags,
        fill: &dyn Fn(&str) -> String,
    ) -> anyhow::Result<String>;

    fn features<'a>(&self, candidate: &'a Candidate) -> Features<'a>;
    /// Tokens drafted for each sequence in a step, if the flags say.
    fn drafts(&self, candidate: &Candidate) -> Option<u32>;
    /// The value of `Knob::Speculation` for so many drafts in a step.
    fn speculation(&self, drafter: Drafter, drafts: u32) -> Value;
    /// The value of `Knob::Quantization` that narrows the weights to FP8 as they are loaded.
    fn fp8_weights(&self, version: Option<&str>) -> &'static str;
    fn exposure(&self, flags: &Flags) -> Exposure;
    /// Why it would refuse to start with these flags.
    fn refusal(&self, candidate: &Candidate) -> Option<String>;
    /// The same, for a value that its parser lets through and that a plugin may make valid.
    fn late_refusal(&self, candidate: &Candidate) -> Option<String>;
    fn supports(&self, knob: Knob, version: Option<&str>) -> bool;
    /// Whether it is the release against which our beliefs are checked.
    fn is_checked(&self, version: &str) -> bool;
    /// The sequence cap and the tokens in a step that it takes unasked.
    fn default_limits(&self, gpu: &str, memory_gib: f64) -> (u64, u64);
    /// The values that `auto` tries for `Knob::Memory`, from the largest that this release accepts.
    fn memory_steps(&self, version: Option<&str>) -> &'static [f64];

    fn enable_profiler(&self, candidate: &mut Candidate, version: Option<&str>, dir: String);
    /// Writes the plugin that changes a running server's limits, and returns what to start so that it is loaded.
    fn install_plugin(
        &self,
        dir: &Path,
        launch: &Candidate,
    ) -> io::Result<(Box<dyn Plugin>, Candidate)>;

    /// Reads the answer of `Contract::info`. Limits are those of all data-parallel ranks together.
    fn read_info(&self, reply: &Value) -> ServerInfo;
    /// A knob that this answer reports otherwise, with the value asked for and the value reported.
    fn ignored_knob(&self, reply: &Value, candidate: &Candidate) -> Option<(Knob, u64, u64)>;
    fn read_gauges(&self, page: &str) -> Gauges;
    /// The cause and the cure of a failed start or a crash. `what` says what was observed, and `otherwise` is the kind if
    /// the log names no known cause.
    fn explain(&self, log: &str, what: &str, otherwise: FaultKind) -> Fault;
    /// A limit that a line of the log or a refusal of a request states.
    fn stated_limit(&self, line: &str) -> Option<Cause>;
    fn parser_answer(&self, log: &str) -> Option<ParserAnswer>;
    /// The size of one rank's KV cache.
    fn kv_tokens(&self, log: &str) -> Option<u64>;

    fn image(&self, version: Option<&str>, device: Option<&str>) -> Image;
    /// Whether an image is the makers' own, and not a copy or a build of someone's.
    fn is_official(&self, image: &str) -> bool;
    /// Without the flags that serve only a measurement, or that would take away the metrics on which a fleet is scaled.
    fn deployable(&self, candidate: &Candidate) -> Flags;

    fn setting_name(&self, typed: &str) -> String {
        self.resolve(typed).0
    }
}

/// The names by which an engine is started and spoken to.
pub struct Contract {
    /// With the release against which our beliefs are checked.
    pub release: &'static str,
    pub program: [&'static str; 2],
    pub help: &'static str,
    /// The port in its container image.
    pub port: u16,
    /// How the names of switches begin, by which one of another release is told from a flag whose value may be `off`.
    pub switch_prefixes: &'static [&'static str],

    pub health: &'static str,
    pub version: &'static str,
    pub info: &'static str,
    pub metrics: &'static str,
    pub tokenize: &'static str,
    pub reset_cache: &'static str,
    /// To stop the profiler, and to start it.
    pub profile: [&'static str; 2],

    /// Of requests that run, and of those that wait.
    pub load_gauges: [&'static str; 2],
    pub kv_gauge: &'static str,

    /// The variables that a measured server gets. The first opens the routes that reset the cache and tell the limits.
    pub measuring_variables: &'static [(&'static str, &'static str)],
    /// One that a measured server must not inherit.
    pub unset_variable: &'static str,
    pub key_variable: &'static str,
    /// The size of the KV cache on a CPU, in GiB.
    pub cpu_cache_variable: &'static str,
    /// The one through which the plugin is found.
    pub plugin_variable: &'static str,
}

/// What follows a flag on a command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    Value,
    /// Nothing. `--no-` in front turns it off.
    Switch,
    /// Nothing, and it has no opposite.
    Bare,
    List,
    /// One value, which adds to those of the same flag before it.
    Repeated,
    Json,
}

/// A flag as it was typed, with the words that follow it.
pub type Group = (String, Vec<String>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Where a server listens. One that is measured gets a free port on loopback, whatever a production file says.
    Address,
    TlsFile,
    TlsSetting,
    /// It decides who may ask what of a server, so every candidate has the baseline's.
    Protective,
    /// Its value goes to the server in this variable, because a command line is public.
    Secret(&'static str),
    /// It says how an image or a sound becomes tokens.
    Media,
    Other,
}

impl Role {
    /// Whether it says how a server is reached, and so is left out of a measurement and handed back after it.
    pub fn is_about_access(self) -> bool {
        matches!(self, Role::Address | Role::TlsFile | Role::TlsSetting)
    }

    pub fn is_secret(self) -> bool {
        matches!(self, Role::Secret(_))
    }
}

/// What a model gives that generates no text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pooling {
    Embeddings,
    Scores,
}

/// What a candidate's flags make the engine do, where no one knob says it.
pub struct Features<'a> {
    pub speculates: bool,
    /// The share of the memory that the latest release takes unasked.
    pub usual_memory: f64,
    /// Whether compilation is set as a whole, so that a flag for one of its fields would replace it.
    pub sets_compilation: bool,
    /// Whether drafts are looked up in the text so far, and not made by a model.
    pub drafts_from_prompt: bool,
    pub pooling: Option<Pooling>,
    pub has_dummy_weights: bool,
    pub is_text_only: bool,
    /// Whether the model's config is changed, and whether a longer context than that allows may be accepted.
    pub overrides_config: bool,
    pub may_stretch_context: bool,
    /// Whether all of the checkpoint goes to the GPUs, at its stored size.
    pub loads_weights_as_stored: bool,
    /// Whether `Knob::Quantization` only names what the checkpoint is already.
    pub names_stored_quantization: bool,
    pub fixes_kv_cache: bool,
    pub fixes_graph_sizes: bool,
    /// The layers of each pipeline stage, where they are given. What is no number cannot add up to any count.
    pub pipeline_partition: Option<Vec<f64>>,
    /// A flag that moves or changes the weights or the cache in a way that `Layout` does not describe.
    pub unsizable_flag: Option<&'a str>,
    /// A flag with which the scheduler is not ours to change.
    pub scheduler_flag: Option<&'static str>,
}

/// Who can reach a server.
#[derive(Serialize)]
pub struct Exposure {
    /// Whether only its own machine can.
    pub is_local: bool,
    pub has_tls: bool,
    pub checks_clients: bool,
}

/// How a command ended that was run only to have its flags judged.
pub enum ParserAnswer {
    Passed,
    UnknownFlags(Vec<String>),
    /// The flag, and what the parser said.
    BadValue(String, String),
}

/// It is removed when it is dropped.
pub trait Plugin: Send + Sync {
    /// The server acts on it at the next reset of its cache.
    fn request(&mut self, limits: Variant) -> io::Result<()>;
    /// Fails, with the reason, unless every rank has acknowledged the latest request.
    fn check_answers(&self) -> Result<(), String>;
    /// Whether the message of a failed start blames the plugin.
    fn is_blamed(&self, message: &str) -> bool;
}

pub struct Image {
    pub name: String,
    /// Whether the version is that of a release, and so has a tag.
    pub is_exact: bool,
    /// Kubernetes' name for its GPUs.
    pub resource: Option<&'static str>,
}

/// What proposes the tokens under speculation.
#[derive(Clone, Copy)]
pub enum Drafter<'a> {
    /// The model's layers for multi-token prediction.
    OwnLayers,
    Model(&'a str),
    Prompt,
}
