//! The one reader of Prometheus's text format, for the series that the engines export.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::domain::EngineName;

/// The histograms of the requests' lengths, by vLLM's names.
pub const PROMPTS: &str = "request_prompt_tokens";
pub const OUTPUTS: &str = "request_generation_tokens";

pub type Labels = BTreeMap<String, String>;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// Collectors such as Ray's put a name of their own in front and turn the colon into an underscore, and vLLM 0.10 has
/// `gpu_` before some names.
static SAMPLE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"^[ \t]*(?:\w+[:_])?(vllm|sglang)[:_](?:gpu_)?(\w+)(?:\{((?:[^"}]|"(?:[^"\\]|\\.)*")*)\})?[ \t]+(\S+)(?:[ \t]+(\d\S*))?"#,
    )
});
static LABEL: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(\w+)\s*=\s*"((?:[^"\\]|\\.)*)""#));

pub struct Sample<'a> {
    pub engine: EngineName,
    /// Without the engine's in front.
    pub name: &'a str,
    pub label_text: &'a str,
    pub value: &'a str,
    pub time: Option<f64>,
}

impl<'a> Sample<'a> {
    pub fn parse(line: &'a str) -> Option<Sample<'a>> {
        let parts = SAMPLE.captures(line)?;
        let part = |index| parts.get(index).map_or("", |part| part.as_str());
        Some(Sample {
            engine: if part(1) == "sglang" {
                EngineName::Sglang
            } else {
                EngineName::Vllm
            },
            name: part(2),
            label_text: part(3),
            value: part(4),
            time: part(5).parse().ok(),
        })
    }

    pub fn labels(&self) -> Labels {
        LABEL
            .captures_iter(self.label_text)
            .map(|label| (label[1].to_owned(), label[2].to_owned()))
            .collect()
    }

    /// One engine's KV cache, if this is the sample that describes it.
    pub fn cache(&self) -> Option<Cache> {
        if self.engine == EngineName::Sglang && self.name == "max_total_num_tokens" {
            return Some(Cache {
                server: server(&self.labels()).cloned(),
                block_size: Some(1),
                tokens: self.value.parse::<f64>().ok().map(|tokens| tokens as u64),
            });
        }
        let labels = (self.name == "cache_config_info").then(|| self.labels())?;
        let label = |key: &str| labels.get(key)?.parse::<u64>().ok();
        let is_uniform = label("sliding_window")
            .or(label("mamba_block_size"))
            .is_none();
        let in_blocks = || label("num_gpu_blocks")?.checked_mul(label("block_size")?);
        Some(Cache {
            server: server(&labels).cloned(),
            block_size: label("block_size").and_then(|size| size.try_into().ok()),
            tokens: label("kv_cache_size_tokens").or(in_blocks().filter(|_| is_uniform)),
        })
    }
}

#[derive(Clone)]
pub struct Cache {
    pub(super) server: Option<String>,
    pub block_size: Option<u32>,
    pub tokens: Option<u64>,
}

/// The server that a collector says a series is of.
pub fn server(labels: &Labels) -> Option<&String> {
    labels.get("instance").or(labels.get("pod"))
}
