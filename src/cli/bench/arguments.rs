//! The flags of `vllm bench serve`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use serde_json::{Map, Value};

use crate::domain::Metric;

/// Far above real use. A run keeps about 50 bytes for each request.
const MOST_PROMPTS: i64 = 20_000_000;
const LONGEST: i64 = 16 << 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Backend {
    Vllm,
    Openai,
    OpenaiChat,
    OpenaiEmbeddings,
    VllmRerank,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum DatasetName {
    Random,
    #[value(name = "random-mm", alias = "random_mm")]
    RandomMm,
    #[value(name = "random-rerank", alias = "random_rerank")]
    RandomRerank,
    PrefixRepetition,
    Sharegpt,
    Burstgpt,
    /// Any traffic file, recognised by its content
    Custom,
}

fn tokens() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=LONGEST)
}

fn above_zero(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number| *number >= 1e-4)
        .ok_or("expected a number above zero, or inf")
}

fn within(low: f64, high: f64) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        text.trim()
            .parse()
            .ok()
            .filter(|number| (low..=high).contains(number))
            .ok_or(format!("expected a number from {low} to {high}"))
    }
}

fn metric(text: &str) -> Result<Metric, &'static str> {
    Metric::parse(&text.trim().to_lowercase()).ok_or("expected ttft, tpot, itl or e2el")
}

fn goodput(text: &str) -> Result<(Metric, f64), &'static str> {
    let limit = text
        .split_once(':')
        .and_then(|(name, ms)| metric(name).ok().zip(ms.parse().ok()));
    limit
        .filter(|(metric, ms)| *metric != Metric::Itl && *ms >= 0.0)
        .ok_or("expected ttft, tpot or e2el with milliseconds, such as ttft:1000")
}

#[derive(Clone, Copy, serde::Deserialize)]
pub struct RangeRatios {
    pub input: f64,
    pub output: f64,
}

fn range_ratios(text: &str) -> Result<RangeRatios, &'static str> {
    let both = |ratio| RangeRatios {
        input: ratio,
        output: ratio,
    };
    let ratios = text
        .trim()
        .parse()
        .map(both)
        .ok()
        .or_else(|| serde_json::from_str(text).ok());
    ratios
        .filter(|it| {
            [it.input, it.output]
                .iter()
                .all(|ratio| (0.0..1.0).contains(ratio))
        })
        .ok_or(r#"expected a number from 0 to below 1, or two as in {"input": 0.3, "output": 0.5}"#)
}

fn object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

#[derive(clap::Args)]
#[command(
    infer_long_args = true,
    args_override_self = true,
    allow_negative_numbers = true,
    after_help = "\
Flags take _ or -, and unique abbreviations. OPENAI_API_KEY is sent as the bearer token.

Examples:
  servetune bench --model Qwen/Qwen3-8B --num-prompts 200 --request-rate 5 --goodput ttft:1000 tpot:100
  servetune bench --base-url https://gateway.example --backend openai-chat --dataset-name sharegpt --dataset-path chats.json"
)]
pub struct Arguments {
    #[arg(long, value_enum, default_value = "openai", help_heading = "Server")]
    pub backend: Backend,
    /// In place of --host and --port
    #[arg(long, value_name = "URL", help_heading = "Server")]
    pub base_url: Option<String>,
    #[arg(long, default_value = "127.0.0.1", help_heading = "Server")]
    pub host: String,
    #[arg(long, default_value_t = 8000, help_heading = "Server")]
    pub port: u16,
    /// The route [default: that of the backend]
    #[arg(long, value_name = "PATH", help_heading = "Server")]
    pub endpoint: Option<String>,
    /// Sent with every request
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., help_heading = "Server")]
    pub header: Vec<String>,
    /// Each request's X-Request-Id is this and a number
    #[arg(long, value_name = "TEXT", help_heading = "Server")]
    pub request_id_prefix: Option<String>,
    /// A PEM file of certificates to trust
    #[arg(long, value_name = "FILE", help_heading = "Server")]
    pub ca_cert: Option<PathBuf>,
    /// Accept any certificate
    #[arg(long, help_heading = "Server")]
    pub insecure: bool,
    /// How long to wait for the server
    #[arg(long, value_name = "S", default_value = "120", value_parser = within(0.0, 1e6), help_heading = "Server")]
    pub ready_check_timeout_sec: f64,
    /// Give up when no token has come for this long
    #[arg(long, value_name = "S", default_value = "600", value_parser = within(0.1, 1e6), help_heading = "Server")]
    pub stall_timeout_sec: f64,
    /// Names the tokenizer, and the model if the server lists several
    #[arg(long, help_heading = "Model")]
    pub model: Option<String>,
    /// The model's name in requests [default: from /v1/models]
    #[arg(long, value_name = "NAME", help_heading = "Model")]
    pub served_model_name: Option<String>,
    /// Adapters that the server has; each request names one
    #[arg(long, value_name = "NAME", num_args = 1.., help_heading = "Model")]
    pub lora_modules: Vec<String>,
    #[arg(long, value_name = "HOW", value_parser = ["random", "round-robin"], default_value = "random", help_heading = "Model")]
    pub lora_assignment: String,
    /// A hub id or a folder [default: the model]
    #[arg(long, help_heading = "Model")]
    pub tokenizer: Option<String>,
    /// Accepted; tokenizer.json is read, or else the server counts
    #[arg(long, value_name = "MODE", help_heading = "Model")]
    pub tokenizer_mode: Option<String>,
    /// Load no tokenizer here
    #[arg(long, help_heading = "Model")]
    pub skip_tokenizer_init: bool,
    /// Accepted; no code of the model's is ever run
    #[arg(long, help_heading = "Model")]
    pub trust_remote_code: bool,
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=MOST_PROMPTS), help_heading = "Load")]
    pub num_prompts: u32,
    /// Requests a second
    #[arg(long, value_name = "RATE", default_value = "inf", value_parser = above_zero, help_heading = "Load")]
    pub request_rate: f64,
    /// The shape of the Gamma gaps: 1 is Poisson, less is burstier, inf is constant
    #[arg(long, value_name = "SHAPE", default_value = "1", value_parser = above_zero, help_heading = "Load")]
    pub burstiness: f64,
    /// The most requests in flight
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = "Load")]
    pub max_concurrency: Option<u32>,
    /// Requests before the measured ones
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(0..=MOST_PROMPTS), help_heading = "Load")]
    pub num_warmups: u32,
    /// For lengths and arrival times; prompts are new each time
    #[arg(long, default_value_t = 0, help_heading = "Load")]
    pub seed: u64,
    /// Call /start_profile before the load and /stop_profile after it
    #[arg(long, help_heading = "Load")]
    pub profile: bool,
    #[arg(long, value_enum, default_value = "random", help_heading = "Prompts")]
    pub dataset_name: DatasetName,
    #[arg(long, value_name = "FILE", help_heading = "Prompts")]
    pub dataset_path: Option<PathBuf>,
    /// Send no row of the dataset twice, even if that makes fewer prompts
    #[arg(long, help_heading = "Prompts")]
    pub no_oversample: bool,
    /// Send a dataset's rows in the file's order
    #[arg(long, help_heading = "Prompts")]
    pub disable_shuffle: bool,
    /// A dataset's text goes to a completions route as it stands
    #[arg(long, help_heading = "Prompts")]
    pub skip_chat_template: bool,
    /// Overrides --random-input-len
    #[arg(long, value_name = "N", value_parser = tokens(), help_heading = "Prompts")]
    pub input_len: Option<u32>,
    /// Overrides the output length of any dataset
    #[arg(long, value_name = "N", value_parser = tokens(), help_heading = "Prompts")]
    pub output_len: Option<u32>,
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = tokens(), help_heading = "Prompts")]
    pub random_input_len: u32,
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = tokens(), help_heading = "Prompts")]
    pub random_output_len: u32,
    /// Lengths are drawn from L(1-R) to L(1+R). One for each is written {"input": 0.3, "output": 0.5}
    #[arg(long, value_name = "R", default_value = "0", value_parser = range_ratios, help_heading = "Prompts")]
    pub random_range_ratio: RangeRatios,
    /// A shared prefix, added to the input length
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(0..=LONGEST), help_heading = "Prompts")]
    pub random_prefix_len: u32,
    /// Texts in each request to embed or rerank; --num-prompts counts the texts
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=4096), help_heading = "Prompts")]
    pub random_batch_size: u32,
    /// Images in each request of random-mm
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = "Images")]
    pub random_mm_base_items_per_request: u8,
    /// Their number is drawn from N(1-R) to N(1+R)
    #[arg(long, value_name = "R", default_value = "0", value_parser = within(0.0, 1.0), help_heading = "Images")]
    pub random_mm_num_mm_items_range_ratio: f64,
    /// The most of them, as in {"image": 3}
    #[arg(long, value_name = "JSON", value_parser = object, help_heading = "Images")]
    pub random_mm_limit_mm_per_prompt: Option<Map<String, Value>>,
    /// Heights, widths and 1, each with its share
    #[arg(
        long,
        value_name = "MAP",
        default_value = "{(256, 256, 1): 0.5, (720, 1280, 1): 0.5}",
        help_heading = "Images"
    )]
    pub random_mm_bucket_config: String,
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = tokens(), help_heading = "Prompts")]
    pub prefix_repetition_prefix_len: u32,
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = tokens(), help_heading = "Prompts")]
    pub prefix_repetition_suffix_len: u32,
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=10_000), help_heading = "Prompts")]
    pub prefix_repetition_num_prefixes: u32,
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = tokens(), help_heading = "Prompts")]
    pub prefix_repetition_output_len: u32,
    /// In place of the length of each recorded answer
    #[arg(long, value_name = "N", value_parser = tokens(), help_heading = "Prompts")]
    pub sharegpt_output_len: Option<u32>,
    /// -1 takes each row's own [default: 256 for rows of text, a trace's own otherwise]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(-1..=LONGEST), help_heading = "Prompts")]
    pub custom_output_len: Option<i32>,
    /// Always on for random prompts
    #[arg(long, help_heading = "Sampling")]
    pub ignore_eos: bool,
    #[arg(long, help_heading = "Sampling")]
    pub temperature: Option<f64>,
    #[arg(long, help_heading = "Sampling")]
    pub top_p: Option<f64>,
    #[arg(long, help_heading = "Sampling")]
    pub top_k: Option<i64>,
    #[arg(long, help_heading = "Sampling")]
    pub min_p: Option<f64>,
    #[arg(long, help_heading = "Sampling")]
    pub frequency_penalty: Option<f64>,
    #[arg(long, help_heading = "Sampling")]
    pub presence_penalty: Option<f64>,
    #[arg(long, help_heading = "Sampling")]
    pub repetition_penalty: Option<f64>,
    #[arg(long, help_heading = "Sampling")]
    pub logprobs: Option<u32>,
    #[arg(long, value_name = "JSON", value_parser = object, help_heading = "Sampling")]
    pub chat_template_kwargs: Option<Map<String, Value>>,
    /// More fields for every request
    #[arg(long, value_name = "JSON", value_parser = object, help_heading = "Sampling")]
    pub extra_body: Option<Map<String, Value>>,
    /// Those that the summary shows; the JSON has all
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "ttft,tpot,itl", value_parser = metric, action = clap::ArgAction::Set, help_heading = "Output")]
    pub percentile_metrics: Vec<Metric>,
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "99", value_parser = within(0.0, 100.0), action = clap::ArgAction::Set, help_heading = "Output")]
    pub metric_percentiles: Vec<f64>,
    /// Limits that a good request meets, such as ttft:1000 tpot:100
    #[arg(long, value_name = "METRIC:MS", num_args = 1.., value_parser = goodput, help_heading = "Output")]
    pub goodput: Vec<(Metric, f64)>,
    /// Write the result as a JSON file
    #[arg(long, help_heading = "Output")]
    pub save_result: bool,
    /// Add each request's times, text and error to it
    #[arg(long, help_heading = "Output")]
    pub save_detailed: bool,
    /// Add the result to the file as one more line
    #[arg(long, help_heading = "Output")]
    pub append_result: bool,
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    pub result_dir: Option<PathBuf>,
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    pub result_filename: Option<PathBuf>,
    /// Begins the file's name, and is stored in it
    #[arg(long, help_heading = "Output")]
    pub label: Option<String>,
    /// Stored in the result
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., help_heading = "Output")]
    pub metadata: Vec<String>,
    /// Show no progress bar
    #[arg(long, help_heading = "Output")]
    pub disable_tqdm: bool,
}

fn is_bench(mut words: impl Iterator<Item = OsString>) -> bool {
    words
        .by_ref()
        .skip(1)
        .find(|word| word != "--json")
        .is_some_and(|word| word == "bench")
}

/// The whole command line, with `_` in the names of bench's flags made `-`, and without a `serve` after `bench`.
pub fn respell(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut words: Vec<OsString> = words.collect();
    if !is_bench(words.iter().cloned()) {
        return words;
    } else if words.get(2).is_some_and(|word| word == "serve") {
        words.remove(2);
    }
    let respelled = |word: &OsString| {
        let flag = word.to_str().filter(|word| word.starts_with("--"))?;
        let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
        Some((name.replace('_', "-") + value).into())
    };
    words
        .into_iter()
        .map(|word| respelled(&word).unwrap_or(word))
        .collect()
}

/// Says why a flag or value of `vllm bench serve` may be unknown here.
pub fn explain(mut error: clap::Error) -> clap::Error {
    if is_bench(std::env::args_os())
        && matches!(
            error.kind(),
            ErrorKind::UnknownArgument | ErrorKind::InvalidValue
        )
    {
        let tip = "bench measures text, images, embeddings and reranking; video, audio, ramp-up and hub datasets are not supported";
        error.insert(
            ContextKind::Suggested,
            ContextValue::StyledStrs(vec![tip.into()]),
        );
    }
    error
}
