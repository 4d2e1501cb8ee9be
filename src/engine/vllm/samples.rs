//! The one reader of Prometheus's text format, for the series that vLLM exports.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

pub type Labels = BTreeMap<String, String>;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// Collectors such as Ray's put a name of their own in front and turn the colon into an underscore, and vLLM 0.10 has
/// `gpu_` before some names.
static SAMPLE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"^[ \t]*(?:\w+[:_])?vllm[:_](?:gpu_)?(\w+)(?:\{((?:[^"}]|"(?:[^"\\]|\\.)*")*)\})?[ \t]+(\S+)(?:[ \t]+(\d\S*))?"#,
    )
});
static LABEL: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(\w+)\s*=\s*"((?:[^"\\]|\\.)*)""#));

pub struct Sample<'a> {
    /// Without the `vllm:` in front.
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
            name: part(1),
            label_text: part(2),
            value: part(3),
            time: part(4).parse().ok(),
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
