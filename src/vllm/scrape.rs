//! The traffic that a saved page of `/metrics` has counted.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use regex::Regex;

pub const PROMPTS: &str = "request_prompt_tokens";
pub const OUTPUTS: &str = "request_generation_tokens";

type Labels = BTreeMap<String, String>;

/// Only the counters that describe traffic, by name and labels.
#[derive(Default)]
pub struct Scrape {
    counters: BTreeMap<(String, Labels), f64>,
    /// When they began to count. vLLM leaves this out when it has several API servers.
    births: BTreeSet<String>,
    /// Where its samples have times, as those that Prometheus hands on do.
    pub at_s: Option<f64>,
    pub block_size: Option<f64>,
}

pub struct Lengths {
    /// Each bucket's upper end, and the requests in it alone.
    pub buckets: Vec<(f64, f64)>,
    pub requests: f64,
    pub tokens: f64,
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// Some collectors turn the colon into an underscore, and vLLM 0.10 has `gpu_` before some names.
static SAMPLE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?m)^[ \t]*vllm[:_](?:gpu_)?(\w+)(?:\{(.*)\})?[ \t]+(\S+)(?:[ \t]+(\d\S*))?")
});
static LABEL: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(\w+)\s*=\s*"((?:[^"\\]|\\.)*)""#));

impl Scrape {
    pub fn is_one(text: &str) -> bool {
        // A script may well set a variable such as vllm_port.
        SAMPLE
            .captures_iter(text)
            .any(|sample| sample[3].parse::<f64>().is_ok())
    }

    /// The pages of several servers may stand one after another.
    pub fn parse(text: &str) -> Result<Scrape> {
        let mut scrape = Scrape::default();
        for sample in SAMPLE.captures_iter(text) {
            let (name, labels) = (
                &sample[1],
                sample.get(2).map_or("", |labels| labels.as_str()),
            );
            let labels = || -> Labels {
                LABEL
                    .captures_iter(labels)
                    .map(|label| (label[1].to_owned(), label[2].to_owned()))
                    .collect()
            };
            if name == "cache_config_info" {
                scrape.block_size = labels()
                    .get("block_size")
                    .and_then(|size| size.parse().ok());
            } else if name.strip_suffix("_created") == Some(PROMPTS) {
                scrape.births.insert(sample[3].to_owned());
            } else if [PROMPTS, OUTPUTS, "prefix_cache_"]
                .iter()
                .any(|start| name.starts_with(start))
                && ["_bucket", "_sum", "_total"]
                    .iter()
                    .any(|end| name.ends_with(end))
            {
                let value = sample[3]
                    .parse::<f64>()
                    .ok()
                    .filter(|value| (0.0..1e18).contains(value));
                ensure!(
                    value.is_some(),
                    "`{}` is no count, in vllm:{name}",
                    crate::domain::text::excerpt(&sample[3], 40)
                );
                *scrape
                    .counters
                    .entry((name.to_owned(), labels()))
                    .or_default() += value.unwrap_or(0.0);
                // Prometheus counts milliseconds, and OpenMetrics seconds.
                let time = sample
                    .get(4)
                    .and_then(|time| time.as_str().parse::<f64>().ok());
                scrape.at_s = time
                    .map(|time| if time > 1e11 { time / 1e3 } else { time })
                    .or(scrape.at_s);
            }
        }
        Ok(scrape)
    }

    pub fn models(&self) -> BTreeSet<&str> {
        self.counters
            .keys()
            .filter_map(|(_, labels)| Some(labels.get("model_name")?.as_str()))
            .collect()
    }

    pub fn keep_model(&mut self, model: &str) {
        self.counters
            .retain(|(_, labels), _| labels.get("model_name").is_none_or(|name| name == model));
    }

    /// What was counted since `before`. `None` if a counter has fallen or gone, as after a restart.
    pub fn since(&self, before: &Scrape) -> Option<Scrape> {
        let mut counters = self.counters.clone();
        for (series, earlier) in &before.counters {
            *counters.get_mut(series).filter(|now| **now >= *earlier)? -= earlier;
        }
        Some(Scrape {
            counters,
            births: BTreeSet::new(),
            ..*self
        })
    }

    /// Whether both come from the same server processes, where they tell.
    pub fn is_of_same_start(&self, other: &Scrape) -> Option<bool> {
        (!self.births.is_empty() && !other.births.is_empty()).then(|| self.births == other.births)
    }

    fn series(&self, name: String) -> impl Iterator<Item = (&Labels, f64)> {
        self.counters
            .iter()
            .filter(move |((own, _), _)| *own == name)
            .map(|((_, labels), value)| (labels, *value))
    }

    fn sum(&self, name: String) -> Option<f64> {
        self.series(name)
            .map(|(_, value)| value)
            .reduce(|a, b| a + b)
    }

    pub fn hit_share(&self) -> Option<f64> {
        let [hits, queries] =
            ["hits", "queries"].map(|name| self.sum(format!("prefix_cache_{name}_total")));
        Some(hits? / queries.filter(|queries| *queries > 0.0)?)
    }

    /// Over all engines, whose buckets may end at different contexts.
    pub fn lengths(&self, histogram: &str) -> Option<Lengths> {
        let mut engines: BTreeMap<Labels, Vec<(f64, f64)>> = BTreeMap::new();
        for (labels, count) in self.series(format!("{histogram}_bucket")) {
            let mut labels = labels.clone();
            let end = labels
                .remove("le")?
                .parse()
                .ok()
                .filter(|end| *end >= 0.0)?;
            engines.entry(labels).or_default().push((end, count));
        }
        let mut buckets: BTreeMap<u64, f64> = BTreeMap::new();
        for mut running_totals in engines.into_values() {
            running_totals.sort_by(|a, b| a.0.total_cmp(&b.0));
            running_totals.last().filter(|(end, _)| end.is_infinite())?;
            let mut below = 0.0;
            for (end, total) in running_totals {
                *buckets.entry(end.to_bits()).or_default() += (total - below).max(0.0);
                below = total;
            }
        }
        Some(Lengths {
            requests: buckets.values().sum(),
            buckets: buckets
                .into_iter()
                .map(|(end, count)| (f64::from_bits(end), count))
                .collect(),
            tokens: self.sum(format!("{histogram}_sum"))?,
        })
    }
}
