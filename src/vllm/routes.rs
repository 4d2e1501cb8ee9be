//! vLLM's routes, and what they answer.

use serde_json::Value;

use super::{flags, largest_graph};
use crate::domain::{Candidate, ServerInfo, text};

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";
pub const EMBEDDINGS: &str = "/v1/embeddings";
pub const RERANK: &str = "/v1/rerank";
pub const MODELS: &str = "/v1/models";
pub const HEALTH: &str = "/health";
pub const VERSION: &str = "/version";
pub const METRICS: &str = "/metrics";
pub const TOKENIZE: &str = "/tokenize";
pub const START_PROFILE: &str = "/start_profile";
pub const STOP_PROFILE: &str = "/stop_profile";
/// These two exist only in dev mode.
pub const RESET_CACHE: &str = "/reset_prefix_cache";
pub const SERVER_INFO: &str = "/server_info?config_format=json";

/// Limits are those of all data-parallel ranks together.
pub fn read_server_info(reply: &Value) -> ServerInfo {
    let config = &reply["vllm_config"];
    let ranks = config["parallel_config"]["data_parallel_size"]
        .as_u64()
        .unwrap_or(1);
    let limit = |names: [&str; 2]| {
        let value = names
            .iter()
            .find_map(|name| config["scheduler_config"][name].as_u64())?;
        u32::try_from(value.checked_mul(ranks)?)
            .ok()
            .filter(|limit| *limit > 0)
    };
    let whole = |value: &Value| u32::try_from(value.as_u64()?).ok();
    let drafts = whole(&config["speculative_config"]["num_speculative_tokens"])
        .unwrap_or(0)
        .min(1 << 10);
    let (graphs, scheduler) = (&config["compilation_config"], &config["scheduler_config"]);
    let sizes = graphs["cudagraph_capture_sizes"]
        .as_array()
        .into_iter()
        .flatten();
    let largest = whole(&graphs["max_cudagraph_capture_size"]).or(sizes.filter_map(whole).max());
    let own = |name: &str| scheduler[name].as_u64().unwrap_or(u64::MAX);
    let usual = largest_graph(own("max_num_seqs"), drafts, None).min(own("max_num_batched_tokens"));
    let sizes = flags::PARALLELISM
        .iter()
        .filter_map(|flag| whole(&config["parallel_config"][flag.replace('-', "_")]));
    ServerInfo {
        drafts,
        replica_gpus: sizes.reduce(u32::saturating_mul).filter(|gpus| *gpus > 0),
        // Sizes go in steps of up to 16. A server without graphs has no cliff to place.
        unusual_graph: largest
            .filter(|largest| *largest > 0 && u64::from(*largest).abs_diff(usual) >= 16),
        graphless: largest == Some(0)
            || graphs["cudagraph_mode"] == 0
            || graphs["cudagraph_mode"] == "NONE",
        can_share_compilation: graphs["mode"].as_u64() > Some(0)
            && scheduler.get("max_num_active_seqs").is_some(),
        by_priority: scheduler["policy"] == "priority",
        device: config["device_config"]["device"]
            .as_str()
            .map(|device| text::excerpt(device, 20)),
        max_seqs: limit(["max_num_active_seqs", "max_num_seqs"]),
        max_tokens: limit(["max_num_scheduled_tokens", "max_num_batched_tokens"]),
        ..ServerInfo::default()
    }
}

/// A flag whose value the server reports otherwise, with the value asked for and the value reported.
pub fn ignored_flag(reply: &Value, candidate: &Candidate) -> Option<(&'static str, u64, u64)> {
    let reported =
        |section: &str, flag: &str| reply["vllm_config"][section][flag.replace('-', "_")].as_u64();
    let limits = [flags::MAX_SEQS, flags::MAX_TOKENS].map(|flag| {
        Some((
            flag,
            candidate.number(flag)?,
            reported("scheduler_config", flag)?,
        ))
    });
    let layout = flags::PARALLELISM.map(|flag| {
        Some((
            flag,
            candidate.number(flag).unwrap_or(1),
            reported("parallel_config", flag)?,
        ))
    });
    // Each engine of a dense model may take itself for the only one.
    let is_ignored = |&(flag, asked, reported): &(&str, u64, u64)| {
        asked != reported && (flag, reported) != ("data-parallel-size", 1)
    };
    limits.into_iter().chain(layout).flatten().find(is_ignored)
}
