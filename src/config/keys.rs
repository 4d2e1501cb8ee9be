//! The keys of a sweep file. One table serves both the check for unknown keys and the JSON Schema.

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::node::{Node, canonical_key};
use crate::domain::text;

pub enum Holds {
    /// JSON Schema types, separated by spaces.
    Types(&'static str),
    OneOf(&'static [&'static str]),
    Section(&'static [Key]),
    /// A section, or `true` for one with its defaults and `false` for none.
    Optional(&'static [Key]),
    /// A map from names to sections.
    Sections(&'static [Key]),
    /// A map from names to workloads that are no mix themselves.
    Classes,
}

pub struct Key(&'static str, Holds, &'static str);

use Holds::{Classes, OneOf, Optional, Section as Of, Sections, Types};

const TEXT: Holds = Types("string");
const AMOUNT: Holds = Types("string number");
const SWITCH: Holds = Types("boolean");
const LENGTH: Holds = Types("integer string array object");

pub const TOP: &[Key] = &[
    Key(
        "name",
        TEXT,
        "Names the run's folder. Default: the file's stem.",
    ),
    Key("model", TEXT, "A hub id or a folder."),
    Key(
        "server",
        Of(SERVER),
        "How the server is started or reached.",
    ),
    Key(
        "sweep",
        Types("object array string"),
        "`auto` lets servetune choose. Or lists of values by vLLM flag, `model`, `env.NAME` or `label`; or a list of such maps.",
    ),
    Key("auto", Of(AUTO), "What `sweep: auto` may change and spend."),
    Key(
        "quality",
        Of(QUALITY),
        "Your own evaluation, for candidates that may change the model's answers.",
    ),
    Key(
        "baseline",
        Types("boolean object string"),
        "Adds a candidate to state the gain against: true for no swept flag, or today's flags.",
    ),
    Key(
        "baseline-image",
        TEXT,
        "The container image that runs today, for the deploy files.",
    ),
    Key(
        "baseline-replicas",
        Types("integer"),
        "The replicas that run today. Without capacity.target-rate, the deploy files carry as much as they do.",
    ),
    Key("workload", Of(WORKLOAD), "The traffic."),
    Key(
        "workloads",
        Sections(WORKLOAD),
        "Several workloads by name, which share each server start.",
    ),
    Key(
        "slo",
        Types("object"),
        "Limits such as `p99-e2el: 500ms`, and `error-rate`. Omit it to maximise throughput.",
    ),
    Key(
        "search",
        Of(SEARCH),
        "How rates and candidates are searched.",
    ),
    Key(
        "capacity",
        Of(CAPACITY),
        "Turns the winner's rate into replicas, GPUs and cost.",
    ),
    Key(
        "profile",
        SWITCH,
        "Starts the winner once more and saves a profiler trace.",
    ),
    Key(
        "slurm",
        Optional(SLURM),
        "Runs each candidate as a Slurm job.",
    ),
];

pub const SERVER: &[Key] = &[
    Key(
        "command",
        Types("string array"),
        "Default: vllm serve. May hold {port}, {gpus}, {id} and {env}.",
    ),
    Key(
        "stop-command",
        Types("string array"),
        "Ends what a signal cannot reach, such as a container.",
    ),
    Key(
        "config",
        TEXT,
        "A `vllm serve --config` file to start from.",
    ),
    Key(
        "args",
        Types("object string array"),
        "Flags for every candidate.",
    ),
    Key("env", Types("object"), "Variables for every candidate."),
    Key(
        "gpus",
        Types("array string integer"),
        "The GPUs to use. Default: every visible one.",
    ),
    Key(
        "hardware",
        Of(HARDWARE),
        "The GPUs, where NVML cannot tell them. Default: what it reports.",
    ),
    Key(
        "share-gpus",
        SWITCH,
        "Whether to use GPUs that hold someone else's process. Default: false.",
    ),
    Key(
        "parallel",
        Types("integer"),
        "The most servers to run at once.",
    ),
    Key(
        "wait-for-gpus",
        AMOUNT,
        "How long to wait for GPUs that someone else is using. Default: 10m.",
    ),
    Key("startup-timeout", AMOUNT, "Default: 20m."),
    Key(
        "simulate",
        TEXT,
        "In place of a command: a profile of the bundled simulator, or `auto` to derive one from the model and `hardware`.",
    ),
    Key("url", TEXT, "A running server, in place of a command."),
    Key("api-key-env", TEXT, "The variable that holds the API key."),
    Key(
        "headers",
        Types("object"),
        "Sent with every request. Values may hold ${VARIABLE}.",
    ),
    Key("ca-cert", TEXT, "A PEM file of certificates to trust."),
    Key(
        "reset-cache",
        SWITCH,
        "Whether a running server's prefix cache may be reset. Default: false.",
    ),
    Key(
        "gpus-per-replica",
        Types("integer"),
        "With url, for sizing. Default: what the server reports, or else 1.",
    ),
];

pub const AUTO: &[Key] = &[
    Key(
        "allow",
        Types("array string"),
        "Changes that alter the answers: kv-fp8, weights-fp8. Default: none.",
    ),
    Key(
        "max-starts",
        Types("integer"),
        "The most server starts, the winner's included. Default: 10.",
    ),
];

pub const QUALITY: &[Key] = &[
    Key(
        "command",
        Types("string array"),
        "Its last line of output is a score; higher is better. May hold {url} and {model}.",
    ),
    Key(
        "max-drop",
        AMOUNT,
        "A candidate that scores this share below the baseline cannot win. Default: 1%.",
    ),
    Key("timeout", AMOUNT, "For one evaluation. Default: 2h."),
];

pub const HARDWARE: &[Key] = &[
    Key("gpu", TEXT, "Its model, such as H100."),
    Key(
        "count",
        Types("integer"),
        "How many one machine has. Default: 1.",
    ),
    Key(
        "memory",
        TEXT,
        "Of each, such as 96GiB. Needed for a model that servetune does not know.",
    ),
    Key(
        "memory-bandwidth",
        AMOUNT,
        "Such as 3.35TB/s. Default: the data sheet's.",
    ),
    Key(
        "tflops",
        Types("number"),
        "Dense, in 16 bits. Default: the data sheet's.",
    ),
    Key(
        "link-bandwidth",
        AMOUNT,
        "To another GPU, in one direction. Default: the data sheet's, or PCIe 4.",
    ),
    Key(
        "fp8",
        SWITCH,
        "Whether it computes in FP8. Default: as the data sheet says, or false.",
    ),
];

pub const WORKLOAD: &[Key] = &[
    Key(
        "input-len",
        LENGTH,
        "The whole prompt in tokens: a number, a range such as 100-2000, shares such as {100-500: 70%, 8000: 30%}, or max.",
    ),
    Key(
        "output-len",
        LENGTH,
        "A number, a range or shares. It overrides a dataset's.",
    ),
    Key(
        "cache-hit-pct",
        AMOUNT,
        "The share of each prompt that is a shared prefix. Default: 0.",
    ),
    Key(
        "prefix-groups",
        Types("integer"),
        "How many different prefixes there are. Default: 1.",
    ),
    Key(
        "dataset",
        TEXT,
        "A traffic file or a folder of them, in place of input-len.",
    ),
    Key(
        "columns",
        Of(COLUMNS),
        "The dataset's column names, where they are unusual.",
    ),
    Key(
        "api",
        OneOf(&["completions", "chat", "embeddings", "rerank"]),
        "Default: completions, or chat for a chat log, conversations and images.",
    ),
    Key(
        "arrivals",
        OneOf(&["poisson", "constant", "trace"]),
        "Default: poisson.",
    ),
    Key(
        "burstiness",
        Types("number"),
        "The shape of Gamma gaps: 1 is Poisson, less is burstier.",
    ),
    Key(
        "ignore-eos",
        SWITCH,
        "Default: true. False lets the model stop by itself.",
    ),
    Key("temperature", Types("number"), "Default: the server's."),
    Key(
        "extra-body",
        Types("object string"),
        "More fields for every request.",
    ),
    Key(
        "prompts",
        OneOf(&["text", "random-words", "token-ids"]),
        "What made-up prompts consist of. Default: text.",
    ),
    Key(
        "tokenizer",
        TEXT,
        "A hub id or a folder. Default: the model's.",
    ),
    Key("slo", Types("object"), "Its own budget."),
    Key(
        "conversations",
        Optional(CONVERSATIONS),
        "Each turn follows an answer, and carries the history. With a dataset, all its turns are sent.",
    ),
    Key(
        "images",
        Of(IMAGES),
        "Generated images in each request, all different.",
    ),
    Key(
        "adapters",
        Types("array object string"),
        "LoRA names: a list for equal shares, or a map of shares.",
    ),
    Key(
        "documents",
        Types("integer"),
        "The texts in one request to embed or rerank. Default: 1.",
    ),
    Key(
        "mix",
        Classes,
        "In place of the other keys: classes by name that arrive together, each with a `share`.",
    ),
    Key(
        "share",
        AMOUNT,
        "In a mix: this class's part of the requests. Default: equal parts.",
    ),
];

pub const CONVERSATIONS: &[Key] = &[
    Key(
        "turns",
        LENGTH,
        "Requests in a conversation: a number, a range or shares.",
    ),
    Key("turn-len", LENGTH, "New input tokens in each later turn."),
    Key(
        "think-time",
        AMOUNT,
        "The mean pause after an answer. Default: as recorded, or 5s.",
    ),
    Key(
        "max-pause",
        AMOUNT,
        "Recorded pauses are cut to this. Default: they are not cut.",
    ),
];

pub const IMAGES: &[Key] = &[
    Key(
        "count",
        LENGTH,
        "In each request: a number or a range. Default: 1.",
    ),
    Key(
        "size",
        Types("string integer object"),
        "Width and height, such as 1024x768, or shares of sizes.",
    ),
];

pub const COLUMNS: &[Key] = &[
    Key("input", TEXT, "Prompt tokens."),
    Key("output", TEXT, "Generated tokens."),
    Key("time", TEXT, "Arrival times."),
    Key(
        "session",
        TEXT,
        "An id that the turns of one conversation share.",
    ),
    Key("cached", TEXT, "Prompt tokens that came from the cache."),
];

pub const SEARCH: &[Key] = &[
    Key(
        "rates",
        Types("string array number"),
        "auto, or the rates to measure, such as [0.5, 1, inf].",
    ),
    Key(
        "concurrency",
        Types("string array integer"),
        "auto, or numbers of users, in place of rates.",
    ),
    Key(
        "tolerance",
        AMOUNT,
        "The half-width that a contender's interval should reach. Default: 5%.",
    ),
    Key(
        "strategy",
        OneOf(&["grid", "guided"]),
        "grid measures every candidate, guided only those that may win.",
    ),
    Key(
        "reuse-server",
        SWITCH,
        "Measures candidates that differ only in batching limits on one shared server. Default: on for guided.",
    ),
    Key("warm-start", TEXT, "An earlier run's folder to begin from."),
    Key(
        "confirm",
        OneOf(&["quiet", "full-node"]),
        "Whether the winner is confirmed alone or with a loaded replica in every slot.",
    ),
    Key(
        "max-trial-time",
        AMOUNT,
        "Default: 10m. The confirmation may take twice this.",
    ),
    Key(
        "stall-timeout",
        AMOUNT,
        "No token for this long ends a trial. Default: 2m.",
    ),
    Key(
        "time-limit",
        AMOUNT,
        "For one invocation, confirmation and shutdown included.",
    ),
    Key("seed", Types("integer"), "Default: 0."),
];

pub const CAPACITY: &[Key] = &[
    Key(
        "target-rate",
        Types("number"),
        "The traffic to carry, in requests a second.",
    ),
    Key(
        "headroom",
        AMOUNT,
        "Spare capacity on top of it. Default: 0%.",
    ),
    Key(
        "gpu-hour-cost",
        AMOUNT,
        "In US dollars, or with another currency, as in 2.50 EUR.",
    ),
    Key(
        "peak-factor",
        Types("number"),
        "The peak rate over target-rate. Default: 1.",
    ),
    Key(
        "spare-replicas",
        Types("integer"),
        "Replicas beyond those that the peak needs. Default: 0.",
    ),
];

pub const SLURM: &[Key] = &[
    Key("partition", TEXT, "For sbatch."),
    Key("account", TEXT, "For sbatch."),
    Key("time", AMOUNT, "Each job's limit: 2h, or Slurm's 02:00:00."),
    Key(
        "max-jobs",
        Types("integer"),
        "The most jobs at once. Default: 8.",
    ),
    Key(
        "sbatch-args",
        Types("string array"),
        "More arguments for sbatch.",
    ),
    Key(
        "setup",
        Types("string array"),
        "Shell lines that each job runs first, such as `module load cuda`.",
    ),
];

/// Whether it is a key of the sweep file, at its top or under `server`.
pub fn is_own(key: &str) -> bool {
    TOP.iter().chain(SERVER).any(|known| known.0 == key)
}

/// A map whose keys have all been checked.
pub struct Section<'a> {
    entries: Vec<(String, &'a Node)>,
}

impl<'a> Section<'a> {
    pub fn new(node: Option<&'a Node>, keys: &[Key]) -> Result<Section<'a>> {
        let mut entries: Vec<(String, &Node)> = Vec::new();
        for (typed, node) in node.map_or(Ok(&[][..]), Node::entries)? {
            let key = canonical_key(typed);
            // Keys that begin with `x-` or a dot hold anchors for use elsewhere in the file.
            if key.starts_with("x-") || key.starts_with('.') {
                continue;
            } else if !keys.iter().any(|known| known.0 == key) {
                return Err(node.error(format!("unknown key; {}", advice(&key, keys))));
            } else if entries.iter().any(|(other, _)| *other == key) {
                return Err(node.error("this key is given twice; keep one"));
            }
            entries.push((key, node));
        }
        Ok(Section { entries })
    }

    /// A key without a value counts as absent.
    pub fn get(&self, key: &str) -> Option<&'a Node> {
        self.entries
            .iter()
            .find(|(other, node)| other == key && !node.is_null())
            .map(|(_, node)| *node)
    }

    /// The first of these keys that is given.
    pub fn any_of(&self, keys: &[&str]) -> Option<&'a Node> {
        keys.iter().find_map(|key| self.get(key))
    }

    pub fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(&'a Node) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }
}

fn advice(key: &str, keys: &[Key]) -> String {
    let sections = [
        ("the top level", TOP),
        ("`server`", SERVER),
        ("`workload`", WORKLOAD),
        ("`search`", SEARCH),
        ("`capacity`", CAPACITY),
        ("`auto`", AUTO),
        ("`quality`", QUALITY),
        ("`workload.conversations`", CONVERSATIONS),
    ];
    if let Some((place, _)) = sections
        .iter()
        .find(|(_, keys)| keys.iter().any(|known| known.0 == key))
    {
        return format!("it belongs under {place}");
    } else if [
        "max-num-",
        "max-model-",
        "gpu-memory-",
        "tensor-parallel-",
        "enable-",
        "kv-cache-",
    ]
    .iter()
    .any(|start| key.starts_with(start))
    {
        return "flags of vLLM belong under `server.args` or `sweep`".to_owned();
    }
    let names = || keys.iter().map(|known| known.0);
    match text::nearest(key, names()) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None => format!(
            "the keys here are {}",
            names().collect::<Vec<_>>().join(", ")
        ),
    }
}

fn section_schema<'a>(keys: impl IntoIterator<Item = &'a Key>) -> Value {
    let mut properties = Map::new();
    let mut patterns = Map::from_iter([("^(x-|\\.)".to_owned(), json!({}))]);
    for Key(name, holds, description) in keys {
        let mut schema = match holds {
            Types(types) => json!({"type": types.split(' ').chain(["null"]).collect::<Vec<_>>()}),
            OneOf(words) => json!({"enum": words}),
            Of(keys) => section_schema(*keys),
            Optional(keys) => {
                let mut schema = section_schema(*keys);
                schema["type"] = json!(["object", "boolean", "null"]);
                schema
            }
            Classes => {
                let keys: Vec<&Key> = WORKLOAD
                    .iter()
                    .filter(|key| !matches!(key.1, Classes))
                    .collect();
                json!({"type": ["object", "null"], "additionalProperties": section_schema(keys)})
            }
            Sections(keys) => {
                json!({"type": "object", "additionalProperties": section_schema(*keys)})
            }
        };
        // Keys spelled with `_` are accepted too, but an editor should not offer them.
        if name.contains('-') {
            patterns.insert(format!("^{}$", name.replace('-', "[-_]")), schema.clone());
        }
        schema["description"] = (*description).into();
        properties.insert((*name).to_owned(), schema);
    }

    json!({"type": ["object", "null"], "properties": properties, "patternProperties": patterns, "additionalProperties": false})
}

pub fn json_schema() -> Value {
    let mut schema = json!({"$schema": "http://json-schema.org/draft-07/schema#", "title": "servetune sweep file"});
    if let (Value::Object(schema), Value::Object(top)) = (&mut schema, section_schema(TOP)) {
        schema.extend(top);
    }
    schema
}
