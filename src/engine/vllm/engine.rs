//! vLLM as an `Engine`.

use std::io;
use std::path::Path;

use serde_json::{Value, json};

use super::version::{KNOWN_MINOR, Version};
use super::{command_line, features, image, log, metrics, names, plugin, refusals, server_info};
use crate::domain::{Candidate, EngineName, Flags, Scheduling, ServerInfo};
use crate::engine::log::Phrases;
use crate::engine::{
    Contract, Drafter, Engine, Features, Gauges, Image, Knob, Plugin, Role, Takes,
};

const CONTRACT: Contract = Contract {
    name: EngineName::Vllm,
    release: "vLLM 0.35",
    program: ["vllm", "serve"],
    help: "vllm serve --help=all",
    version_word: "--version",
    model_flag: None,
    port: 8000,
    container_words: &[],
    switch_prefixes: &[
        "enable-", "disable-", "enforce-", "trust-", "skip-", "async-", "use-", "no-",
    ],
    health: "/health",
    ready: None,
    version: "/version",
    info: "/server_info?config_format=json",
    metrics: "/metrics",
    tokenize: "/tokenize",
    reset_cache: "/reset_prefix_cache",
    reset_advice: "is VLLM_SERVER_DEV_MODE=1 passed to it?",
    profile: ["/stop_profile", "/start_profile"],
    load_gauges: ["vllm:num_requests_running", "vllm:num_requests_waiting"],
    kv_gauge: "vllm:kv_cache_usage_perc",
    // It seeds a racy scan for internal ports.
    unset_variables: &["VLLM_PORT"],
    key_variable: "VLLM_API_KEY",
    reads_key_variable: true,
    cpu_cache_variable: Some("VLLM_CPU_KVCACHE_SPACE"),
    loopback_variable: None,
    plugin_variable: Some(plugin::IMPORT_PATH),
};

pub struct Vllm;

impl Engine for Vllm {
    fn contract(&self) -> &'static Contract {
        &CONTRACT
    }

    fn phrases(&self) -> &'static Phrases {
        &log::PHRASES
    }

    fn resolve(&self, typed: &str) -> (String, bool) {
        names::resolve(typed)
    }

    fn takes(&self, flag: &str) -> Option<Takes> {
        names::takes(flag)
    }

    fn is_known(&self, flag: &str) -> bool {
        names::is_known(flag)
    }

    fn nearest(&self, flag: &str) -> Option<&'static str> {
        names::nearest(flag)
    }

    fn role(&self, flag: &str) -> Role {
        let is_about_media = |word| ["mm", "model", "media", "hf", "revision"].contains(&word);
        match flag {
            "host" | "port" | "uds" => Role::Address,
            "ssl-keyfile" | "ssl-certfile" | "ssl-ca-certs" => Role::TlsFile,
            "ssl-cert-reqs" | "ssl-ciphers" | "enable-ssl-refresh" => Role::TlsSetting,
            "middleware" | "allowed-origins" | "allowed-methods" | "allowed-headers" => {
                Role::Protective
            }
            "allow-credentials" | "allowed-media-domains" => Role::Protective,
            "disable-fastapi-docs" | "root-path" => Role::Protective,
            "api-key" => Role::Secret(CONTRACT.key_variable),
            "hf-token" => Role::Secret("HF_TOKEN"),
            _ if flag.split(['-', '.']).any(is_about_media) => Role::Media,
            _ => Role::Other,
        }
    }

    fn program_length(&self, words: &[String]) -> Option<usize> {
        command_line::program_length(words)
    }

    fn words(&self, flags: &Flags) -> Vec<String> {
        command_line::words(flags)
    }

    fn config_file(
        &self,
        model: &str,
        flags: &Flags,
        fill: &dyn Fn(&str) -> String,
    ) -> anyhow::Result<String> {
        command_line::config_file(model, flags, fill)
    }

    fn measuring_flags(&self, flags: &mut Flags, names: Vec<Value>) {
        flags.insert(Knob::ServedName.to_string(), names.into());
    }

    /// The first opens the routes that reset the cache and tell the limits.
    fn measuring_variables(&self, _: &Candidate, _: &str) -> Vec<(&'static str, String)> {
        let names = ["VLLM_SERVER_DEV_MODE", "PYTHONUNBUFFERED"];
        names.map(|name| (name, "1".to_owned())).into()
    }

    fn scheduling(&self, _: &Candidate) -> Scheduling {
        Scheduling::MIXED
    }

    fn features<'a>(&self, candidate: &'a Candidate) -> Features<'a> {
        features::of(candidate)
    }

    fn drafts(&self, candidate: &Candidate) -> Option<u32> {
        let whole = || candidate.setting(Knob::Speculation)["num_speculative_tokens"].as_u64();
        let field = candidate.number("speculative-config.num_speculative_tokens");
        let count = field.or(candidate.number("spec-tokens")).or_else(whole)?;
        count.try_into().ok()
    }

    fn speculation(&self, drafter: Drafter, drafts: u32) -> Value {
        match drafter {
            Drafter::OwnLayers => json!({"method": "mtp", "num_speculative_tokens": drafts}),
            // vLLM tells the method from the checkpoint.
            Drafter::Model(name) => json!({"model": name, "num_speculative_tokens": drafts}),
            Drafter::Prompt => {
                json!({"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 4})
            }
        }
    }

    /// The older name works in every release, with a warning from 0.35.
    fn fp8_weights(&self, version: Option<&str>) -> &'static str {
        if version.is_none() || Version::of(version).is_before(35) {
            "fp8"
        } else {
            "fp8_per_tensor"
        }
    }

    fn refusal(&self, candidate: &Candidate) -> Option<String> {
        refusals::refusal(candidate)
    }

    fn late_refusal(&self, candidate: &Candidate) -> Option<String> {
        refusals::late_refusal(candidate)
    }

    fn supports(&self, knob: Knob, version: Option<&str>) -> bool {
        let first_minor = match knob {
            Knob::StaticMemory | Knob::MixedSteps => return false,
            Knob::ApiServers => 10,
            Knob::LargestGraph | Knob::Speculation | Knob::StreamInterval => 12,
            Knob::ShutdownTimeout => 19,
            Knob::QueueLimit | Knob::PrefillGraph => 35,
            Knob::DecodeContextParallel => 11,
            Knob::KvOffload => 12,
            _ => 0,
        };
        !Version::of(version).is_before(first_minor)
    }

    fn is_checked(&self, version: &str) -> bool {
        Version::of(Some(version)).minor() == Some(KNOWN_MINOR)
    }

    fn default_limits(&self, gpu: &str, memory_gib: f64) -> (u64, u64) {
        let is_slow = ["A100", "GB10"]
            .iter()
            .any(|name| gpu.to_uppercase().contains(name));
        match memory_gib {
            160.0.. => (1024, 16_384),
            70.0.. if !is_slow => (1024, 8192),
            _ => (256, 2048),
        }
    }

    /// From 0.35 the default is all of the memory, which an earlier release refuses before it loads anything.
    fn memory_steps(&self, version: Option<&str>) -> &'static [f64] {
        const STEPS: [f64; 12] = [
            1.0, 0.98, 0.97, 0.96, 0.95, 0.94, 0.93, 0.92, 0.91, 0.90, 0.85, 0.80,
        ];
        &STEPS[usize::from(Version::of(version).is_before(35))..]
    }

    /// Release 0.13 replaced the variable by a flag.
    fn enable_profiler(&self, candidate: &mut Candidate, version: Option<&str>, dir: String) {
        if Version::of(version).is_before(13) {
            candidate.set("env.VLLM_TORCH_PROFILER_DIR", dir);
        } else {
            let config = json!({"profiler": "torch", "torch_profiler_dir": dir});
            candidate.set("profiler-config", config);
        }
    }

    fn install_plugin(
        &self,
        dir: &Path,
        launch: &Candidate,
    ) -> io::Result<(Box<dyn Plugin>, Candidate)> {
        plugin::install(dir, launch)
    }

    fn read_info(&self, reply: &Value) -> ServerInfo {
        server_info::read(reply)
    }

    fn ignored_knob(&self, reply: &Value, candidate: &Candidate) -> Option<(Knob, u64, u64)> {
        server_info::ignored_knob(reply, candidate)
    }

    fn read_gauges(&self, page: &str) -> Gauges {
        metrics::read(page)
    }

    fn kv_tokens(&self, log: &str) -> Option<u64> {
        log::kv_tokens(log)
    }

    fn image(&self, version: Option<&str>, device: Option<&str>) -> Image {
        image::of(version, device)
    }

    fn is_official(&self, image: &str) -> bool {
        image
            .trim_start_matches("docker.io/")
            .starts_with("vllm/vllm-openai")
    }

    fn deployable(&self, candidate: &Candidate) -> Flags {
        let mut flags = candidate.flags.clone();
        flags.retain(|name, value| match crate::engine::head(name) {
            "load-format" => value != "dummy",
            "profiler-config" | "disable-log-stats" => false,
            _ => true,
        });
        flags
    }
}
