//! What servetune needs to know of an inference engine.

use std::io;
use std::net::IpAddr;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::log::Phrases;
use super::{Gauges, Knob};
use crate::domain::{Candidate, EngineName, Flags, Scheduling, ServerInfo, Variant, text};

/// A `version` is the server's own text. One that is not known counts as new.
pub trait Engine: Sync {
    fn contract(&self) -> &'static Contract;
    /// What its log says when it fails.
    fn phrases(&self) -> &'static Phrases;

    /// The setting that a flag controls, and whether this spelling turns it off.
    fn resolve(&self, typed: &str) -> (String, bool);
    /// The knob that a value such as -1 turns on or off, in place of setting the flag.
    fn as_switch(&self, _flag: &str, _value: &str) -> Option<(Knob, bool)> {
        None
    }
    /// `None` for a flag that the checked release lacks.
    fn takes(&self, flag: &str) -> Option<Takes>;
    /// Whether any release that we know has the flag.
    fn is_known(&self, flag: &str) -> bool;
    fn nearest(&self, flag: &str) -> Option<&'static str>;
    /// For a knob whose values do not carry over, what it has instead.
    fn counterpart(&self, _flag: &str) -> Option<&'static str> {
        None
    }
    fn role(&self, flag: &str) -> Role;
    /// How many words of a command name the program, if they show it to be this engine or its simulator.
    fn program_length(&self, words: &[String]) -> Option<usize>;
    /// The flags under its own names.
    fn spelled(&self, flags: &Flags) -> Flags {
        flags.clone()
    }
    /// The flags as words of a command line.
    fn words(&self, flags: &Flags) -> Vec<String>;
    /// A config file that gives the same words, each of which has passed through `fill`.
    fn config_file(
        &self,
        model: &str,
        flags: &Flags,
        fill: &dyn Fn(&str) -> String,
    ) -> anyhow::Result<String>;

    /// Adds what a measured server needs. The last of its `names` is the one that only this start has.
    fn measuring_flags(&self, flags: &mut Flags, names: Vec<Value>);
    /// `scratch_file` is a path that only this start has, and that is removed after it.
    fn measuring_variables(
        &self,
        candidate: &Candidate,
        scratch_file: &str,
    ) -> Vec<(&'static str, String)>;
    /// A warning, if it would listen beyond loopback whatever it is told.
    fn open_port(&self, _candidate: &Candidate) -> Option<&'static str> {
        None
    }

    fn features<'a>(&self, candidate: &'a Candidate) -> Features<'a>;
    fn scheduling(&self, candidate: &Candidate) -> Scheduling;
    /// Whether its data-parallel ranks take no GPUs beyond the tensor-parallel ones.
    fn has_ranks_within_group(&self, _candidate: &Candidate) -> bool {
        false
    }
    /// Tokens drafted for each sequence in a step, if the flags say.
    fn drafts(&self, candidate: &Candidate) -> Option<u32>;
    /// The value of `Knob::Speculation` for so many drafts in a step.
    fn speculation(&self, drafter: Drafter, drafts: u32) -> Value;
    /// The value of `Knob::Quantization` that narrows the weights to FP8 as they are loaded.
    fn fp8_weights(&self, version: Option<&str>) -> &'static str;
    /// Why it would refuse to start with these flags.
    fn refusal(&self, candidate: &Candidate) -> Option<String>;
    /// The same, for a value that its parser lets through and that a plugin may make valid.
    fn late_refusal(&self, _candidate: &Candidate) -> Option<String> {
        None
    }
    fn supports(&self, knob: Knob, version: Option<&str>) -> bool;
    /// Whether it is the release against which our beliefs are checked.
    fn is_checked(&self, version: &str) -> bool;
    /// The sequence cap and the tokens in a step that it takes unasked.
    fn default_limits(&self, gpu: &str, memory_gib: f64) -> (u64, u64);
    /// The values that `auto` tries for `Knob::Memory`, from the largest that this release accepts.
    fn memory_steps(&self, _version: Option<&str>) -> &'static [f64] {
        &[1.0]
    }

    fn enable_profiler(&self, candidate: &mut Candidate, version: Option<&str>, dir: String);
    /// Writes the plugin that changes a running server's limits, and returns what to start so that it is loaded.
    fn install_plugin(
        &self,
        _dir: &Path,
        _launch: &Candidate,
    ) -> io::Result<(Box<dyn Plugin>, Candidate)> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Reads the answer of `Contract::info`. Limits are those of all data-parallel ranks together.
    fn read_info(&self, reply: &Value) -> ServerInfo;
    /// A knob that this answer reports otherwise, with the value asked for and the value reported.
    fn ignored_knob(&self, reply: &Value, candidate: &Candidate) -> Option<(Knob, u64, u64)>;
    fn read_gauges(&self, page: &str) -> Gauges;
    /// The size of one rank's KV cache, where its log knows that better than its routes.
    fn kv_tokens(&self, _log: &str) -> Option<u64> {
        None
    }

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
    pub name: EngineName,
    /// With the release against which our beliefs are checked.
    pub release: &'static str,
    pub program: [&'static str; 2],
    pub help: &'static str,
    /// In place of the program's second word, it has the version printed.
    pub version_word: &'static str,
    pub model_flag: Option<&'static str>,
    /// The port in its container image, and what makes it listen on every address there.
    pub port: u16,
    pub container_words: &'static [&'static str],
    /// How the names of switches begin, by which one of another release is told from a flag whose value may be `off`.
    pub switch_prefixes: &'static [&'static str],

    pub health: &'static str,
    /// For an engine that lists its model before it can serve.
    pub ready: Option<&'static str>,
    pub version: &'static str,
    pub info: &'static str,
    pub metrics: &'static str,
    pub tokenize: &'static str,
    pub reset_cache: &'static str,
    /// What to look at if that is refused.
    pub reset_advice: &'static str,
    /// To stop the profiler, and to start it.
    pub profile: [&'static str; 2],

    /// Of requests that run, and of those that wait.
    pub load_gauges: [&'static str; 2],
    pub kv_gauge: &'static str,

    /// Those that a measured server must not inherit.
    pub unset_variables: &'static [&'static str],
    /// If the engine does not read it, a measured server goes without a key, and a deployed one gets it by a flag.
    pub key_variable: &'static str,
    pub reads_key_variable: bool,
    /// The size of the KV cache on a CPU, in GiB.
    pub cpu_cache_variable: Option<&'static str>,
    /// The one without which it listens on other interfaces too.
    pub loopback_variable: Option<&'static str>,
    /// The one through which the plugin is found.
    pub plugin_variable: Option<&'static str>,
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
    /// A secret that only production needs. It is handed back as a reference to this variable.
    Credential(&'static str),
    /// It says how an image or a sound becomes tokens.
    Media,
    Other,
}

impl Role {
    /// Whether it says how a server is reached, and so is left out of a measurement and handed back after it.
    pub fn is_about_access(self) -> bool {
        matches!(
            self,
            Role::Address | Role::TlsFile | Role::TlsSetting | Role::Credential(_)
        )
    }

    pub fn is_secret(self) -> bool {
        matches!(self, Role::Secret(_) | Role::Credential(_))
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
    /// Whether it refuses to start if a request of the full context would not fit.
    pub needs_room_for_context: bool,
    /// The layers of each pipeline stage, where they are given. What is no number cannot add up to any count.
    pub pipeline_partition: Option<Vec<f64>>,
    /// A flag that moves or changes the weights or the cache in a way that `Layout` does not describe.
    pub unsizable_flag: Option<&'a str>,
    /// A setting with which the scheduler is not ours to change.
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

impl Exposure {
    /// Both engines pass these flags on to uvicorn.
    pub fn of(flags: &Flags) -> Exposure {
        let given = |flag: &str| flags.get(flag).map(text::word);
        let is_loopback = |host: String| {
            host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        Exposure {
            is_local: given("uds").is_some() || given("host").is_some_and(is_loopback),
            has_tls: given("ssl-certfile").is_some(),
            checks_clients: given("ssl-cert-reqs").is_some_and(|wanted| wanted == "2"),
        }
    }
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
