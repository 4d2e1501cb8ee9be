//! The traffic that a saved page of `/metrics` has counted.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use serde_json::Value;

pub use super::samples::{Cache, OUTPUTS, PROMPTS};
use super::samples::{Labels, Sample, server};
use super::sglang::in_vllms_words;
use crate::domain::{EngineName, text};

/// Only the counters that describe traffic, by name and labels.
#[derive(Default)]
pub struct Scrape {
    pub engine: EngineName,
    counters: BTreeMap<(String, Labels), f64>,
    /// By model, when they began to count. vLLM leaves this out when it has several API servers.
    births: BTreeSet<(Option<String>, String)>,
    /// Where its samples have times, as those that Prometheus hands on do.
    pub at_s: Option<f64>,
    caches: Vec<Cache>,
}

pub struct Lengths {
    /// Each bucket's upper end, and the requests in it alone.
    pub buckets: Vec<(f64, f64)>,
    pub requests: f64,
    pub tokens: f64,
}

/// An answer of Prometheus's query API as a page of `/metrics`. Any other text stays as it is.
pub fn as_page(text: String) -> Result<String> {
    let answer: Value = serde_json::from_str(&text).unwrap_or_default();
    ensure!(
        !(answer.is_null() && text.starts_with('{') && text.contains("\"resultType\"")),
        "it is an answer of Prometheus that is cut short; save it again"
    );
    if answer["status"].as_str().is_none()
        || !(answer["data"].is_object() || answer["error"].is_string())
    {
        return Ok(text);
    }
    let line = |series: &Value| {
        let (labels, [time, value]) = (
            series["metric"].as_object()?,
            series["value"].as_array()?.as_slice(),
        ) else {
            return None;
        };
        let others = labels.iter().filter(|(name, _)| *name != "__name__");
        let others: Vec<String> = others
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        let name = labels.get("__name__")?.as_str()?;
        Some(format!(
            "{name}{{{}}} {} {time}\n",
            others.join(","),
            value.as_str()?
        ))
    };
    let page: String = answer["data"]["result"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(line)
        .collect();
    ensure!(
        Scrape::is_one(&page),
        "it is an answer of Prometheus without the present values of vLLM's own series; ask /api/v1/query for {{__name__=~\"vllm.*\"}}, or for those of SGLang"
    );
    Ok(page)
}

/// Whether a label tells who collected a series, and not which server it is of.
fn is_collectors(name: &str, labels: &Labels) -> bool {
    let may_differ = name.trim_end_matches('_').ends_with("replica")
        || ["job", "service", "endpoint"].contains(&name);
    name.starts_with("prometheus") || (server(labels).is_some() && may_differ)
}

impl Scrape {
    pub fn is_one(text: &str) -> bool {
        // A script may well set a variable such as vllm_port.
        let mut samples = text.lines().filter_map(Sample::parse);
        samples.any(|sample| sample.value.parse::<f64>().is_ok())
    }

    /// The pages of several servers may stand one after another.
    pub fn parse(text: &str) -> Result<Scrape> {
        let mut scrape = Scrape::default();
        let mut collected: BTreeMap<(String, Labels), f64> = BTreeMap::new();
        for sample in text.lines().filter_map(Sample::parse) {
            let renamed = in_vllms_words(sample.name).filter(|_| !sample.engine.is_default());
            let name = renamed.as_deref().unwrap_or(sample.name);
            scrape.engine = sample.engine;
            if let Some(cache) = sample.cache() {
                scrape.caches.push(cache);
            } else if name.strip_suffix("_created") == Some(PROMPTS) {
                let model = sample.labels().remove("model_name");
                scrape.births.insert((model, sample.value.to_owned()));
            } else if [PROMPTS, OUTPUTS, "prefix_cache_", "external_prefix_cache_"]
                .iter()
                .any(|start| name.starts_with(start))
                && ["_bucket", "_sum", "_total", "_hits", "_queries"]
                    .iter()
                    .any(|end| name.ends_with(end))
            {
                let value = sample
                    .value
                    .parse::<f64>()
                    .ok()
                    .filter(|value| (0.0..1e18).contains(value));
                ensure!(
                    value.is_some(),
                    "`{}` is no count, in {}:{}",
                    text::excerpt(sample.value, 40),
                    sample.engine.key(),
                    sample.name
                );
                *collected
                    .entry((name.to_owned(), sample.labels()))
                    .or_default() += value.unwrap_or(0.0);
                // Prometheus counts milliseconds, and OpenMetrics seconds.
                scrape.at_s = sample
                    .time
                    .map(|time| if time > 1e11 { time / 1e3 } else { time })
                    .or(scrape.at_s);
            }
        }
        // Two collectors of one server report the same requests, and Ray gives a counter with and without `_total`.
        for ((name, labels), value) in collected {
            let mut own = labels.clone();
            own.retain(|label, _| !is_collectors(label, &labels));
            let counter = scrape
                .counters
                .entry((name.trim_end_matches("_total").to_owned(), own))
                .or_default();
            *counter = counter.max(value);
        }
        Ok(scrape)
    }

    pub fn models(&self) -> BTreeSet<&str> {
        self.counters
            .keys()
            .filter_map(|(_, labels)| Some(labels.get("model_name")?.as_str()))
            .collect()
    }

    fn servers(&self) -> BTreeSet<String> {
        let named = self
            .counters
            .keys()
            .filter_map(|(_, labels)| server(labels));
        named.cloned().collect()
    }

    pub fn keep_model(&mut self, model: &str) {
        let is_alone = self.models().len() <= 1;
        self.counters
            .retain(|(_, labels), _| labels.get("model_name").is_none_or(|name| name == model));
        self.births
            .retain(|(name, _)| name.as_ref().is_none_or(|name| name == model));
        // A cache names no model, so among several only its server tells whose it is.
        let servers = self.servers();
        self.caches.retain(|cache| {
            is_alone
                || cache
                    .server
                    .as_ref()
                    .is_some_and(|own| servers.contains(own))
        });
    }

    /// The smallest.
    pub fn cache(&self) -> Option<&Cache> {
        self.caches
            .iter()
            .min_by_key(|cache| cache.tokens.unwrap_or(u64::MAX))
    }

    /// What was counted since `before`. `None` if a counter has fallen, gone or come, as after a restart.
    pub fn since(&self, before: &Scrape) -> Option<Scrape> {
        let mut counters = self.counters.clone();
        for (series, earlier) in &before.counters {
            *counters.get_mut(series).filter(|now| **now >= *earlier)? -= earlier;
        }
        // SGLang adds a series when it first counts something in it, so there only a new server tells.
        let is_same = match self.engine {
            EngineName::Vllm => counters.len() == before.counters.len(),
            EngineName::Sglang => self.servers() == before.servers(),
        };
        is_same.then(|| Scrape {
            engine: self.engine,
            counters,
            births: BTreeSet::new(),
            at_s: self.at_s,
            caches: self.caches.clone(),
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

    /// The shares of the prompt tokens that were found in the GPU, and through a KV connector.
    pub fn hit_shares(&self) -> Option<(f64, f64)> {
        let sum = |name: &str| self.sum(name.to_owned());
        let external = sum("external_prefix_cache_hits").unwrap_or(0.0);
        let queries = ["prefix_cache_queries", "external_prefix_cache_queries"]
            .into_iter()
            .find_map(|name| sum(name).filter(|queries| *queries > 0.0))?;
        Some((sum("prefix_cache_hits")? / queries, external / queries))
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
        let lengths = Lengths {
            requests: buckets.values().sum(),
            buckets: buckets
                .into_iter()
                .map(|(end, count)| (f64::from_bits(end), count))
                .collect(),
            tokens: self.sum(format!("{histogram}_sum"))?,
        };
        // A sum that lost its last digits is far less than the buckets hold.
        let lows = [0.0]
            .into_iter()
            .chain(lengths.buckets.iter().map(|(end, _)| *end));
        let least: f64 = lows
            .zip(&lengths.buckets)
            .filter(|(low, _)| low.is_finite())
            .map(|(low, (_, count))| low * count)
            .sum();
        (lengths.tokens >= 0.5 * least).then_some(lengths)
    }
}
