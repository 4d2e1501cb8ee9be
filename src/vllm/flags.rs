//! The flags of vLLM that mean something to servetune, and their values.

use serde_json::Value;

pub const MAX_SEQS: &str = "max-num-seqs";
pub const MAX_TOKENS: &str = "max-num-batched-tokens";
pub const LONG_PREFILL: &str = "long-prefill-token-threshold";
/// Those that can change on a running server.
pub const LIMITS: [&str; 3] = [MAX_SEQS, MAX_TOKENS, LONG_PREFILL];
/// These lower the first two without changing buffers, graphs or the key of the compile cache.
pub const ACTIVE_SEQS: &str = "max-num-active-seqs";
pub const SCHEDULED_TOKENS: &str = "max-num-scheduled-tokens";
pub const SCHEDULER: &str = "scheduler-cls";
pub const MAX_LEN: &str = "max-model-len";
pub const MEMORY: &str = "gpu-memory-utilization";
pub const PARALLELISM: [&str; 4] = [
    "tensor-parallel-size",
    "pipeline-parallel-size",
    "data-parallel-size",
    "prefill-context-parallel-size",
];

pub const TENSOR_PARALLEL: &str = "tensor-parallel-size";
pub const PIPELINE_PARALLEL: &str = "pipeline-parallel-size";
pub const EXPERT_PARALLEL: &str = "enable-expert-parallel";
pub const LARGEST_GRAPH: &str = "max-cudagraph-capture-size";
pub const SPECULATION: &str = "speculative-config";
pub const API_SERVERS: &str = "api-server-count";
pub const STREAM_INTERVAL: &str = "stream-interval";
pub const QUANTIZATION: &str = "quantization";
pub const PREFIX_CACHING: &str = "enable-prefix-caching";
pub const KV_DTYPE: &str = "kv-cache-dtype";
/// The values of that which lose nothing.
pub const PLAIN_KV_DTYPES: [&str; 3] = ["auto", "float16", "bfloat16"];
pub const SERVED_NAME: &str = "served-model-name";
pub const DOWNLOAD_DIR: &str = "download-dir";
pub const REVISION: &str = "revision";
pub const TOKENIZER: &str = "tokenizer";

/// Flags for which vLLM reads `8k` and `8K`.
pub const SIZES: [&str; 4] = [
    MAX_TOKENS,
    MAX_LEN,
    "kv-cache-memory-bytes",
    SCHEDULED_TOKENS,
];

/// How a switch of another release is told from a flag for which `off` or `no` is an ordinary value.
pub const SWITCH_PREFIXES: [&str; 8] = [
    "enable-", "disable-", "enforce-", "trust-", "skip-", "async-", "use-", "no-",
];

/// Where a server listens. One that is measured gets a free port on loopback, whatever a production file says.
pub const ADDRESS: [&str; 3] = ["host", "port", "uds"];
/// The files of a server's TLS, and its other settings. One that is measured has none.
pub const TLS_FILES: [&str; 3] = ["ssl-keyfile", "ssl-certfile", "ssl-ca-certs"];
const TLS_SETTINGS: [&str; 3] = ["ssl-cert-reqs", "ssl-ciphers", "enable-ssl-refresh"];
pub const API_KEY: &str = "api-key";

/// They decide who may ask what of a server, so every candidate has the baseline's.
pub const PROTECTIVE: [&str; 8] = [
    "middleware",
    "allowed-origins",
    "allowed-methods",
    "allowed-headers",
    "allow-credentials",
    "allowed-media-domains",
    "disable-fastapi-docs",
    "root-path",
];

/// Whether a flag says how a server is reached, and so is left out of a measurement and handed back after it.
pub fn is_about_access(flag: &str) -> bool {
    [ADDRESS, TLS_FILES, TLS_SETTINGS]
        .as_flattened()
        .contains(&flag)
}

/// These go to the server as variables, because a command line is public.
pub const SECRET: [(&str, &str); 2] = [
    (API_KEY, super::variables::API_KEY),
    ("hf-token", "HF_TOKEN"),
];

/// Swept keys that change what the model answers.
pub const CHANGES_ANSWERS: [&str; 5] = [
    "model",
    "quantization",
    "kv-cache-dtype",
    "dtype",
    "revision",
];

/// A whole number as vLLM reads it: `8k` is 8,000 and `8K` is 8,192.
pub fn size(text: &str) -> Option<u64> {
    let text = text.trim();
    let (number, suffix) =
        text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let power = ["k", "m", "g"]
        .iter()
        .position(|unit| unit.eq_ignore_ascii_case(suffix))
        .map(|index| index as u32 + 1);
    match power {
        None if suffix.is_empty() => number.parse().ok(),
        None => None,
        Some(power) if suffix.chars().all(char::is_uppercase) => number
            .trim()
            .parse::<u64>()
            .ok()?
            .checked_mul(1024u64.pow(power)),
        Some(power) => {
            let scaled = number.trim().parse::<f64>().ok()? * 1000f64.powi(power as i32);
            (0.0..1e18)
                .contains(&scaled)
                .then_some(scaled.round() as u64)
        }
    }
}

/// A value as one word of a command line or one cell of a table.
pub fn word(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "default".to_owned(),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_vllm() {
        let read = ["8k", "8K", "1.5k", "1.5K", "2M", "12", "k", "8kb", "-1"].map(size);
        assert_eq!(
            read,
            [
                Some(8000),
                Some(8192),
                Some(1500),
                None,
                Some(2 << 20),
                Some(12),
                None,
                None,
                None
            ]
        );
    }
}
