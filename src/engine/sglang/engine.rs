//! SGLang as an `Engine`.

use serde_json::{Value, json};

use super::{command_line, features, log, metrics, names, server_info};
use crate::domain::{Candidate, EngineName, Flags, Scheduling, ServerInfo};
use crate::engine::log::Phrases;
use crate::engine::{Contract, Drafter, Engine, Features, Gauges, Image, Knob, Role, Takes};

const CONTRACT: Contract = Contract {
    name: EngineName::Sglang,
    release: "SGLang 1.0",
    program: ["sglang", "serve"],
    help: "sglang serve --help",
    version_word: "version",
    model_flag: Some("--model-path"),
    port: 30_000,
    container_words: &["--host", "0.0.0.0"],
    switch_prefixes: &["enable-", "disable-", "skip-", "trust-", "use-"],
    health: "/health",
    ready: Some("/ready"),
    version: "/server_info",
    info: "/server_info",
    metrics: "/metrics",
    tokenize: "/tokenize",
    reset_cache: "/flush_cache?timeout=30",
    reset_advice: "does it have an admin key?",
    profile: ["/stop_profile", "/start_profile"],
    load_gauges: ["sglang:num_running_reqs", "sglang:num_queue_reqs"],
    kv_gauge: "sglang:token_usage",
    // The first would close the route that resets the cache, and the second seeds its search for internal ports.
    unset_variables: &["SGLANG_ADMIN_API_KEY", "SGLANG_PORT"],
    key_variable: "SGLANG_API_KEY",
    reads_key_variable: false,
    cpu_cache_variable: None,
    loopback_variable: Some(MEETING_VARIABLE),
    plugin_variable: None,
};

/// Without it, PyTorch's store for the ranks' first meeting listens on every interface, whatever `--host` says.
const MEETING_VARIABLE: &str = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE";

/// They would all meet in the one file.
fn has_separate_replicas(candidate: &Candidate) -> bool {
    let own = command_line::spelled(&candidate.flags);
    own.get("dp-size").and_then(Value::as_u64) > Some(1)
        && !features::has_ranks_within_group(candidate)
}

pub struct Sglang;

impl Engine for Sglang {
    fn contract(&self) -> &'static Contract {
        &CONTRACT
    }

    fn phrases(&self) -> &'static Phrases {
        &log::PHRASES
    }

    fn resolve(&self, typed: &str) -> (String, bool) {
        names::resolve(typed)
    }

    fn as_switch(&self, flag: &str, value: &str) -> Option<(Knob, bool)> {
        (flag == Knob::MaxTokens.key() && value == "-1").then_some((Knob::ChunkedPrefill, false))
    }

    fn takes(&self, flag: &str) -> Option<Takes> {
        names::takes(flag)
    }

    fn is_known(&self, flag: &str) -> bool {
        names::is_known(flag)
    }

    fn nearest(&self, flag: &str) -> Option<&'static str> {
        names::OWN.nearest(flag)
    }

    fn counterpart(&self, flag: &str) -> Option<&'static str> {
        names::counterpart(flag)
    }

    fn role(&self, flag: &str) -> Role {
        match flag {
            "host" | "port" | "grpc-port" => Role::Address,
            "ssl-keyfile" | "ssl-certfile" | "ssl-ca-certs" => Role::TlsFile,
            "enable-ssl-refresh" => Role::TlsSetting,
            "allowed-media-domains" | "fastapi-root-path" => Role::Protective,
            "allow-local-media-files" | "allow-private-media-hosts" => Role::Protective,
            "api-key" => Role::Secret(CONTRACT.key_variable),
            "hf-token" => Role::Secret("HF_TOKEN"),
            "admin-api-key" => Role::Credential("SGLANG_ADMIN_API_KEY"),
            "ssl-keyfile-password" => Role::Credential("SGLANG_KEYFILE_PASSWORD"),
            _ if flag
                .split('-')
                .any(|word| ["mm", "model", "media", "revision"].contains(&word)) =>
            {
                Role::Media
            }
            _ => Role::Other,
        }
    }

    fn program_length(&self, words: &[String]) -> Option<usize> {
        command_line::program_length(words)
    }

    fn spelled(&self, flags: &Flags) -> Flags {
        command_line::spelled(flags)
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

    /// It has only one name, and answers a request for any other too.
    fn measuring_flags(&self, flags: &mut Flags, mut names: Vec<Value>) {
        flags.insert(Knob::ServedName.to_string(), names.pop().into());
        flags.insert("enable-metrics".to_owned(), true.into());
    }

    fn measuring_variables(
        &self,
        candidate: &Candidate,
        scratch_file: &str,
    ) -> Vec<(&'static str, String)> {
        let fixed = [
            ("PYTHONUNBUFFERED", "1"),
            // It would wait for open requests without a limit.
            ("SGLANG_FORCE_SHUTDOWN", "1"),
            // All of its processes are on one machine.
            ("GLOO_SOCKET_IFNAME", "lo"),
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("SGLANG_HOST_IP", "127.0.0.1"),
        ];
        let meeting = (!has_separate_replicas(candidate))
            .then(|| (MEETING_VARIABLE, format!("file://{scratch_file}")));
        fixed
            .into_iter()
            .map(|(name, value)| (name, value.to_owned()))
            .chain(meeting)
            .collect()
    }

    fn open_port(&self, candidate: &Candidate) -> Option<&'static str> {
        has_separate_replicas(candidate).then_some(
            "with data-parallel replicas, SGLang opens an internal port for each on all interfaces, which cannot be prevented; \
             run it behind a firewall, or in a network namespace",
        )
    }

    fn features<'a>(&self, candidate: &'a Candidate) -> Features<'a> {
        features::of(candidate)
    }

    fn scheduling(&self, candidate: &Candidate) -> Scheduling {
        features::scheduling(candidate.switch(Knob::MixedSteps) == Some(true))
    }

    fn has_ranks_within_group(&self, candidate: &Candidate) -> bool {
        features::has_ranks_within_group(candidate)
    }

    fn drafts(&self, candidate: &Candidate) -> Option<u32> {
        features::drafts(candidate)
    }

    fn speculation(&self, drafter: Drafter, drafts: u32) -> Value {
        match drafter {
            Drafter::OwnLayers => json!({"method": "mtp", "num_speculative_tokens": drafts}),
            // SGLang has to be told the method, which such a checkpoint has in its name.
            Drafter::Model(name) => {
                let named = ["eagle3", "eagle"]
                    .into_iter()
                    .find(|it| name.to_lowercase().contains(it));
                json!({"method": named.unwrap_or("draft_model"), "model": name, "num_speculative_tokens": drafts})
            }
            Drafter::Prompt => json!({"method": "ngram", "num_speculative_tokens": drafts}),
        }
    }

    fn fp8_weights(&self, _version: Option<&str>) -> &'static str {
        "fp8"
    }

    fn refusal(&self, candidate: &Candidate) -> Option<String> {
        features::refusal(candidate)
    }

    fn supports(&self, knob: Knob, _version: Option<&str>) -> bool {
        names::is_known(knob.key()) && knob != Knob::DecodeContextParallel
    }

    fn is_checked(&self, version: &str) -> bool {
        version.starts_with("1.0.")
    }

    /// Its cap follows from the KV cache, and is at least this.
    fn default_limits(&self, _gpu: &str, memory_gib: f64) -> (u64, u64) {
        let tokens = match memory_gib {
            160.0.. => 16_384,
            60.0.. => 8192,
            20.0.. => 4096,
            _ => 2048,
        };
        (2048, tokens)
    }

    fn enable_profiler(&self, candidate: &mut Candidate, _version: Option<&str>, dir: String) {
        candidate.set("env.SGLANG_TORCH_PROFILER_DIR", dir);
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

    fn image(&self, version: Option<&str>, device: Option<&str>) -> Image {
        let release = version.filter(|it| {
            it.split('.')
                .all(|part| part.trim_start_matches("post").parse::<u32>().is_ok())
        });
        let is_cpu = device == Some("cpu");
        Image {
            name: format!(
                "lmsysorg/sglang:{}",
                release.map_or("latest".to_owned(), |it| format!("v{it}"))
            ),
            is_exact: release.is_some() && !is_cpu,
            resource: (!is_cpu).then_some("nvidia.com/gpu"),
        }
    }

    fn is_official(&self, image: &str) -> bool {
        image
            .trim_start_matches("docker.io/")
            .starts_with("lmsysorg/sglang")
    }

    fn deployable(&self, candidate: &Candidate) -> Flags {
        let mut flags = candidate.flags.clone();
        flags.retain(|name, value| name != "load-format" || value != "dummy");
        flags.insert("enable-metrics".to_owned(), true.into());
        flags
    }
}
