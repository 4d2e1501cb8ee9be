//! vLLM's routes, and what they answer.

use serde_json::Value;

use crate::domain::{ServerInfo, text};

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";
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
    ServerInfo {
        device: config["device_config"]["device"]
            .as_str()
            .map(|device| text::excerpt(device, 20)),
        max_seqs: limit(["max_num_active_seqs", "max_num_seqs"]),
        max_tokens: limit(["max_num_scheduled_tokens", "max_num_batched_tokens"]),
        ..ServerInfo::default()
    }
}
