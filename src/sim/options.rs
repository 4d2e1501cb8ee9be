//! The simulator's command line: vLLM's flags, refused in vLLM's words, and `--sim-` flags of its own.

use std::collections::HashMap;
use std::path::PathBuf;
use std::str::FromStr;

use clap::ValueEnum;
use serde_json::Value;

use super::derived::Derived;
use super::plugin::{Conduct, Plugin};
use super::profiles::Profile;
use super::refusal::Refusal;
use crate::config::{DERIVED, Hardware};
use crate::domain::text;
use crate::domain::{Candidate, EngineLimits, EngineName, Flags, Scheduling};
use crate::engine::Knob;
use crate::engine::vllm::{command_line, names, plugin};
use crate::model::Device;
use crate::workload::model_files::ModelFiles;

/// vLLM's flags that the simulator does not model are accepted too, and have no effect.
const OWN_FLAGS: &str = "sim-profile sim-speed sim-start-time sim-version sim-crash-after sim-hang-after \
     sim-refuse-every sim-oom-above sim-fault-once sim-plugin sim-gpu sim-gpu-bytes sim-gpu-rates sim-scheduler";

pub const HELP: &str = "\
Besides vLLM's flags it takes:
  --sim-profile NAME      h100-8b (default) or h100x4-70b
  --sim-scheduler NAME    vllm (default), sglang, or sglang-mixed
  --sim-speed FACTOR      run this many times as fast
  --sim-start-time S      seconds until it listens
  --sim-version TEXT      what /version answers
  --sim-crash-after N     the engine dies at request N
  --sim-refuse-every N    answer every Nth request with HTTP 503
  --sim-hang-after N      the engine freezes at request N
  --sim-fault-once FILE   crash or hang only if FILE is missing, and create it
  --sim-oom-above SHARE   run out of memory under load above this utilisation

Example:
  servetune sim serve my-model --port 8000 --max-num-seqs 128";

#[derive(Clone, Debug)]
pub struct Options {
    pub model: String,
    pub names: Vec<String>,
    pub adapters: Vec<String>,
    pub host: String,
    pub port: u16,
    pub api_keys: Vec<String>,
    pub dev_mode: bool,
    pub version: String,
    /// With the flags' effects on speed worked in.
    pub profile: Profile,
    pub limits: EngineLimits,
    /// The tensor-parallel and the pipeline-parallel size.
    pub split: (u32, u32),
    /// Data-parallel engines, of which `limits` is the sum.
    pub ranks: u32,
    /// `max-num-seqs` and `max-num-batched-tokens` as given, which other flags may have lowered.
    pub given_limits: [Option<u32>; 2],
    pub context: u32,
    pub chunked_prefill: bool,
    pub prefix_caching: bool,
    pub has_tokenizer: bool,
    pub has_metrics: bool,
    pub stream_interval: u32,
    pub max_queued: Option<usize>,
    pub profiler_dir: Option<PathBuf>,
    pub plugin: Option<Plugin>,
    /// Whether it says that it compiles the model.
    pub compiles: bool,
    pub start_s: f64,
    pub shutdown_s: u64,
    /// Faults to simulate, by the number of requests received.
    pub crash_after: Option<u64>,
    pub hang_after: Option<u64>,
    pub refuse_every: Option<u32>,
    pub oom_under_load: bool,
    /// With a path, the crash or hang happens only if that file is missing, and creates it.
    pub fault_once: Option<PathBuf>,
}

struct Given(HashMap<String, Vec<String>>);

impl Given {
    fn parse(words: &[String]) -> Result<Given, Refusal> {
        let mut given = Given(HashMap::new());
        let (mut unrecognized, groups) = crate::engine::split(words);
        for (typed, values) in groups {
            let (name, negated) = names::resolve(&typed);
            if !names::is_known(&name) && !OWN_FLAGS.split(' ').any(|own| own == name) {
                unrecognized.push(typed);
            }
            given.0.insert(
                name,
                if negated {
                    vec!["false".to_owned()]
                } else {
                    values
                },
            );
        }
        if !unrecognized.is_empty() {
            return Err(Refusal(
                2,
                format!(
                    "vllm: error: unrecognized arguments: {}",
                    unrecognized.join(" ")
                ),
            ));
        }
        if let Some(path) = given.value::<PathBuf>("config")? {
            let file = crate::config::read_text(&path)
                .and_then(|text| Ok(serde_saphyr::from_str::<Flags>(&text)?));
            let mut file = file.map_err(|error| Refusal(2, format!("vllm: error: {error:#}")))?;
            // As in vLLM, `false` in a file does nothing.
            file.retain(|_, value| *value != false);
            for (name, values) in Given::parse(&command_line::words(&file))?.0 {
                given.0.entry(name).or_insert(values);
            }
        }
        Ok(given)
    }

    fn read<T>(&self, name: &str, read: impl Fn(&str) -> Option<T>) -> Result<Option<T>, Refusal> {
        let Some(values) = self.0.get(name) else {
            return Ok(None);
        };
        let invalid = || {
            Refusal(
                2,
                format!(
                    "vllm serve: error: argument --{name}: invalid value: '{}'",
                    values.join(" ")
                ),
            )
        };
        match &values[..] {
            [value] => read(value).map(Some).ok_or_else(invalid),
            _ => Err(invalid()),
        }
    }

    fn value<T: FromStr>(&self, name: &str) -> Result<Option<T>, Refusal> {
        self.read(name, |value| value.parse().ok())
    }

    fn size(&self, name: &str) -> Result<Option<u32>, Refusal> {
        self.read(name, |value| {
            u32::try_from(text::size(value)?)
                .ok()
                .filter(|size| *size > 0)
        })
    }

    fn share(&self, name: &str) -> Result<Option<f64>, Refusal> {
        self.read(name, |value| {
            value
                .parse()
                .ok()
                .filter(|share: &f64| *share >= 0.0 && *share <= 1e6)
        })
    }

    /// As a sweep would hold them.
    fn flags(&self) -> Flags {
        let value = |name: &str, words: &[String]| match words {
            [] => true.into(),
            [word, ..] if Knob::among(Knob::SIZES, name).is_some() => {
                text::size(word).map_or("auto".into(), Value::from)
            }
            [word, ..] => serde_json::from_str(word).unwrap_or(word.as_str().into()),
        };
        self.0
            .iter()
            .map(|(name, words)| (name.clone(), value(name, words)))
            .collect()
    }

    fn list(&self, name: &str) -> Option<Vec<String>> {
        self.0.get(name).filter(|words| !words.is_empty()).cloned()
    }

    fn switch(&self, name: &str, default: bool) -> bool {
        self.0.get(name).map_or(default, |values| {
            values.first().is_none_or(|value| value != "false")
        })
    }
}

impl Options {
    /// `words` follow `serve`.
    pub async fn parse(words: &[String]) -> Result<Options, Refusal> {
        // Flags of the simulator's own may stand before the model, as the end of a sweep's `command`.
        let own = words
            .chunks(2)
            .take_while(|pair| pair[0].starts_with("--sim-") && !pair[0].contains('='))
            .count()
            * 2;
        let mut words = words.to_vec();
        let positional = words
            .get(own)
            .is_some_and(|word| !word.starts_with('-'))
            .then(|| words.remove(own));
        let given = Given::parse(&words)?;
        let model = positional
            .or(given.value("model")?)
            .ok_or_else(|| Refusal(2, "vllm serve: error: a model is required".to_owned()))?;

        let name = given.value("sim-profile")?.unwrap_or("h100-8b".to_owned());
        let (base, derived_limits) = match name.as_str() {
            DERIVED => derive(&given, &model)
                .await
                .map(|(profile, limits)| (profile, Some(limits)))?,
            name => (
                Profile::named(name).map_err(|error| Refusal(2, error.to_string()))?,
                None,
            ),
        };
        let auto_context = given
            .0
            .get(Knob::MaxLen.key())
            .is_some_and(|values| values == &["auto"] || values == &["-1"]);
        let context = if auto_context {
            None
        } else {
            given.size(Knob::MaxLen.key())?
        }
        .unwrap_or(base.context);
        let longest = base.context;
        let (profile, limits) = match derived_limits {
            Some(limits) => (base, limits),
            None => machine(&given, base, context)?,
        };
        let scheduling = given.read("sim-scheduler", scheduling)?.unwrap_or_default();
        let limits = EngineLimits {
            scheduling,
            ..limits
        };
        let chunked_prefill = given.switch("enable-chunked-prefill", true);
        let context = check(&limits, (context, auto_context), longest, chunked_prefill)?;

        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let profiler = given
            .value::<Value>("profiler-config")?
            .and_then(|config| config["torch_profiler_dir"].as_str().map(str::to_owned));
        let utilization = given.share(Knob::Memory.key())?.unwrap_or(0.9);
        let conduct = given.read("sim-plugin", |word| Conduct::from_str(word, true).ok())?;
        let plugin = match given.value::<String>("scheduler-cls")? {
            Some(class) if class == plugin::SCHEDULER => {
                Some(Plugin::import(conduct.unwrap_or_default())?)
            }
            _ => None,
        };
        Ok(Options {
            names: given
                .list("served-model-name")
                .unwrap_or(vec![model.clone()]),
            model,
            adapters: given
                .list("lora-modules")
                .into_iter()
                .flatten()
                .filter_map(|module| Some(module.split_once('=')?.0.to_owned()))
                .collect(),
            host: given.value("host")?.unwrap_or("127.0.0.1".to_owned()),
            port: given.value("port")?.unwrap_or(8000),
            api_keys: given
                .list("api-key")
                .unwrap_or_else(|| variable("VLLM_API_KEY").into_iter().collect()),
            dev_mode: variable("VLLM_SERVER_DEV_MODE").is_some_and(|value| value != "0"),
            version: given
                .value("sim-version")?
                .or(variable("SERVETUNE_SIM_VERSION"))
                .unwrap_or("0.35.0+simulated".to_owned()),
            profile,
            limits: EngineLimits {
                by_priority: given.value("scheduling-policy")? == Some("priority".to_owned()),
                ..limits
            },
            ranks: given.size("data-parallel-size")?.unwrap_or(1),
            split: (
                given.size("tensor-parallel-size")?.unwrap_or(1),
                given.size("pipeline-parallel-size")?.unwrap_or(1),
            ),
            given_limits: [
                given.size(Knob::MaxSeqs.key())?,
                given.size(Knob::MaxTokens.key())?,
            ],
            context,
            chunked_prefill,
            prefix_caching: given.switch("enable-prefix-caching", true),
            has_tokenizer: !given.switch("skip-tokenizer-init", false),
            has_metrics: !given.switch("disable-log-stats", false),
            stream_interval: given.size("stream-interval")?.unwrap_or(1),
            max_queued: given.value("max-num-queued-reqs")?,
            profiler_dir: profiler
                .or(variable("VLLM_TORCH_PROFILER_DIR"))
                .map(PathBuf::from),
            plugin,
            compiles: given
                .0
                .keys()
                .any(|name| name.starts_with("compilation-config")),
            start_s: given.share("sim-start-time")?.unwrap_or(0.0),
            shutdown_s: given.value("shutdown-timeout")?.unwrap_or(0),
            crash_after: given.value("sim-crash-after")?,
            refuse_every: given.size("sim-refuse-every")?,
            hang_after: given.value("sim-hang-after")?,
            oom_under_load: given
                .share("sim-oom-above")?
                .is_some_and(|highest| utilization > highest),
            fault_once: given.value("sim-fault-once")?,
        })
    }
}

fn scheduling(name: &str) -> Option<Scheduling> {
    let (name, mixes) = name
        .strip_suffix("-mixed")
        .map_or((name, false), |name| (name, true));
    let mut candidate = Candidate {
        engine: EngineName::ALL.into_iter().find(|it| it.key() == name)?,
        ..Candidate::default()
    };
    candidate.set(Knob::MixedSteps, mixes);
    Some(candidate.scheduling())
}

async fn derive(given: &Given, model: &str) -> Result<(Profile, EngineLimits), Refusal> {
    let unusable = |reason: String| {
        Refusal(
            2,
            format!("the profile `{DERIVED}` cannot be derived: {reason}"),
        )
    };
    let files = ModelFiles {
        model: model.to_owned(),
        revision: given.value(Knob::Revision.key())?,
        ..ModelFiles::default()
    };
    let config = files
        .config()
        .await
        .map_err(|error| unusable(format!("{error:#}")))?;
    let architecture = config.architecture.map_err(unusable)?;
    let gpu = given.value("sim-gpu")?.unwrap_or("H100".to_owned());
    let device = match given.value("sim-gpu-bytes")? {
        Some(bytes) => Device {
            given: given
                .value::<String>("sim-gpu-rates")?
                .and_then(|rates| serde_json::from_str(&rates).ok()),
            ..Device::new(&gpu, bytes)
        },
        None => Hardware::named(&gpu, 1)
            .map_err(|error| unusable(error.to_string()))?
            .device(),
    };
    let candidate = Candidate {
        flags: given.flags(),
        ..Candidate::default()
    };
    let ranks = given.size("data-parallel-size")?.unwrap_or(1);
    given.size(Knob::TensorParallel.key())?;
    let pace = given.share("sim-speed")?.unwrap_or(1.0).max(1e-3);
    let (derived, each) = Derived::new(&architecture, &device, &candidate, pace)?;
    let limits = EngineLimits {
        max_seqs: given
            .size(Knob::ActiveSeqs.key())?
            .or(given.size(Knob::MaxSeqs.key())?)
            .unwrap_or(each.max_seqs)
            .saturating_mul(ranks),
        max_tokens: given
            .size(Knob::ScheduledTokens.key())?
            .unwrap_or(each.max_tokens)
            .saturating_mul(ranks),
        kv_tokens: each
            .kv_tokens
            .map(|tokens| tokens.saturating_mul(ranks.into())),
        block_size: given.size("block-size")?.unwrap_or(64),
        ..each
    };
    let context = architecture.context.map_or(4096, |tokens| tokens as u32);
    Ok((Profile::derived(derived, context), limits))
}

/// The flags' effects on speed and room. Apart from the scheduler's limits these are plausible guesses, not measurements.
fn machine(given: &Given, base: Profile, context: u32) -> Result<(Profile, EngineLimits), Refusal> {
    let tensor_split = given
        .size("tensor-parallel-size")?
        .map_or(1.0, |size| f64::from(size) / f64::from(base.gpus));
    let (stages, replicas) = (
        given.size("pipeline-parallel-size")?.unwrap_or(1),
        given.size("data-parallel-size")?.unwrap_or(1),
    );
    let packing = if given
        .value::<String>("kv-cache-dtype")?
        .is_some_and(|dtype| dtype.starts_with("fp8"))
    {
        2.0
    } else {
        1.0
    };
    let speed = given.share("sim-speed")?.unwrap_or(1.0).max(1e-3) * tensor_split.powf(0.7);
    let [step, prefill, decode, read] = base.step_ms.map(|ms| ms / speed);
    let launch = if given.switch("enforce-eager", false) {
        1.6
    } else {
        1.0
    };
    let shared = f64::from(replicas) * f64::from(stages).sqrt();
    let profile = Profile {
        step_ms: [
            step * launch,
            prefill / shared,
            decode / shared,
            read / shared / packing,
        ],
        ..base
    };

    let block_size = given.size("block-size")?.unwrap_or(64);
    // Weights and activations take about a quarter of the memory.
    let room = (given.share(Knob::Memory.key())?.unwrap_or(0.9) * tensor_split * f64::from(stages)
        - 0.25)
        .max(0.0)
        / 0.65;
    let by_bytes = given
        .read("kv-cache-memory-bytes", text::size)?
        .map(|bytes| (bytes / base.kv_bytes_per_token) as f64);
    let by_blocks = given
        .size("num-gpu-blocks-override")?
        .map(|blocks| f64::from(blocks) * f64::from(block_size));
    let kv_tokens = by_blocks.unwrap_or(by_bytes.unwrap_or(base.kv_tokens as f64 * room) * packing)
        * f64::from(replicas);

    let (seqs, tokens) = (
        given.read(Knob::MaxSeqs.key(), |value| {
            value.parse().ok().filter(|seqs: &u32| *seqs > 0)
        })?,
        given.size(Knob::MaxTokens.key())?,
    );
    let max_tokens = tokens.unwrap_or(
        8192.max(seqs.unwrap_or(0))
            .min(seqs.unwrap_or(1024).saturating_mul(context)),
    );
    let max_seqs = given
        .size(Knob::ActiveSeqs.key())?
        .or(seqs)
        .unwrap_or(max_tokens.min(1024));
    let max_tokens = given
        .size(Knob::ScheduledTokens.key())?
        .unwrap_or(max_tokens);
    let limits = EngineLimits {
        max_seqs: max_seqs.saturating_mul(replicas),
        max_tokens: max_tokens.saturating_mul(replicas),
        kv_tokens: Some(kv_tokens as u64),
        ranks: replicas,
        long_prefill: given.value(Knob::LongPrefill.key())?,
        block_size,
        ..EngineLimits::default()
    };
    Ok((profile, limits))
}

/// The context that it serves, or vLLM's refusal of these limits.
fn check(
    limits: &EngineLimits,
    (context, auto_context): (u32, bool),
    most_context: u32,
    chunked_prefill: bool,
) -> Result<u32, Refusal> {
    let invalid = |message: String| Refusal(1, format!("ValueError: {message}"));
    let kv_tokens = limits
        .kv_tokens
        .map(|all| all / u64::from(limits.ranks.max(1)))
        .unwrap_or(0)
        .saturating_sub(2 * u64::from(limits.block_size));
    if context > most_context {
        return Err(invalid(format!(
            "User-specified max_model_len ({context}) is greater than the derived \
                 max_model_len ({most_context})"
        )));
    } else if limits.max_tokens < limits.max_seqs && limits.scheduling == Scheduling::MIXED {
        return Err(invalid(format!(
            "max_num_batched_tokens ({}) must be greater than or equal to max_num_seqs ({}).",
            limits.max_tokens, limits.max_seqs
        )));
    } else if limits.max_tokens < context && !chunked_prefill {
        return Err(invalid(format!(
            "max_num_batched_tokens ({}) is smaller than max_model_len ({context}).",
            limits.max_tokens
        )));
    } else if kv_tokens == 0 {
        return Err(invalid(
            "No available memory for the cache blocks. Try increasing \
                 `gpu_memory_utilization`."
                .to_owned(),
        ));
    } else if kv_tokens < context.into() && !auto_context {
        return Err(invalid(format!(
            "To serve at least one request with the model's max seq len \
                 ({context}), more KV cache is needed than the {kv_tokens} tokens \
                 available."
        )));
    }
    Ok(context.min(kv_tokens.min(u32::MAX.into()) as u32))
}
