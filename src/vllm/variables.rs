//! vLLM's environment variables.

pub const API_KEY: &str = "VLLM_API_KEY";

/// Dev mode opens the routes that reset the cache and tell the limits.
pub const FOR_MEASURING: [(&str, &str); 2] =
    [("VLLM_SERVER_DEV_MODE", "1"), ("PYTHONUNBUFFERED", "1")];

/// It seeds a racy scan for internal ports, so a server must not inherit it.
pub const PORT: &str = "VLLM_PORT";

/// In GiB. Other backends ignore it.
pub const CPU_KV_CACHE: &str = "VLLM_CPU_KVCACHE_SPACE";

pub fn is_own(name: &str) -> bool {
    name.starts_with("VLLM_")
}
