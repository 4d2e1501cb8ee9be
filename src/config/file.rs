//! The keys of a sweep file. serde reads it into these, and schemars makes its schema of them and of their comments.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::values::*;
use crate::domain::{EngineName, Routing};
use crate::rate::Strategy;
use crate::workload::{Api, Columns, Prompts};

pub const MOST_GROUPS: u32 = 10_000;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct File {
    /// Names the run's folder. Default: the file's stem.
    pub name: Option<String>,
    /// A hub id or a folder.
    pub model: Option<String>,
    /// How the server is started or reached.
    pub server: Option<At<Server>>,
    /// Several engines, releases or images by name. Each is laid over `server`, and gets its own best flags.
    pub servers: Option<At<IndexMap<String, At<Server>>>>,
    /// `auto` lets servetune choose. Or lists of values by flag, `model`, `env.NAME`, `label` or `server`; or a list of such maps.
    pub sweep: Option<Any>,
    /// What `sweep: auto` may change and spend.
    pub auto: Option<At<Auto>>,
    /// Your own evaluation, for candidates that may change the model's answers.
    pub quality: Option<At<Quality>>,
    /// Adds a candidate to state the gain against: true for no swept flag, or today's flags.
    pub baseline: Option<Any>,
    /// The container image that runs today, for the deploy files.
    pub baseline_image: Option<String>,
    /// The replicas that run today. Without capacity.target-rate, the deploy files carry as much as they do.
    pub baseline_replicas: Option<Count<1, 100_000>>,
    /// The file that holds today's server, for which deploy/baseline.patch is written.
    pub baseline_file: Option<String>,
    /// The traffic.
    pub workload: Option<At<Workload>>,
    /// Several workloads by name, which share each server start.
    pub workloads: Option<At<IndexMap<String, At<Workload>>>>,
    /// Limits such as `p99-e2el: 500ms`, and `error-rate`. Omit it to maximise throughput.
    pub slo: Option<Map>,
    /// How rates and candidates are searched.
    pub search: Option<At<Search>>,
    /// Turns the winner's rate into replicas, GPUs and cost.
    pub capacity: Option<Capacity>,
    /// Starts the winner once more and saves a profiler trace.
    pub profile: Option<bool>,
    /// Runs each candidate as a Slurm job.
    pub slurm: Option<Switched<Slurm>>,
    /// Runs each server start as a Kubernetes Job.
    pub kubernetes: Option<Switched<Kubernetes>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Server {
    /// Default: the one that the command starts, or else vllm.
    pub engine: Option<EngineName>,
    /// Under `kubernetes`, in place of the template's.
    pub image: Option<String>,
    /// Default: vllm serve, or sglang serve. May hold {port}, {gpus}, {id} and {env}.
    pub command: Option<Words>,
    /// Ends what a signal cannot reach, such as a container.
    pub stop_command: Option<Words>,
    /// A file for the engine's `--config` to start from.
    pub config: Option<String>,
    /// Flags for every candidate.
    pub args: Option<Any>,
    /// Variables for every candidate.
    pub env: Option<Map>,
    /// The GPUs to use. Default: every visible one.
    pub gpus: Option<Devices>,
    /// The GPUs, where NVML cannot tell them. Default: what it reports.
    pub hardware: Option<At<Hardware>>,
    /// Whether to use GPUs that hold someone else's process. Default: false.
    pub share_gpus: Option<bool>,
    /// The most servers to run at once.
    pub parallel: Option<Count<1, 1024>>,
    /// How long to wait for GPUs that someone else is using. Default: 10m.
    pub wait_for_gpus: Option<Wait>,
    /// Default: 20m.
    pub startup_timeout: Option<Duration>,
    /// In place of a command: a profile of the bundled simulator, or `auto` to derive one from the model and `hardware`.
    pub simulate: Option<Text>,
    /// A running server, in place of a command.
    pub url: Option<Text>,
    /// With url: the replicas behind that router, which are reset and read one by one.
    pub backends: Option<Words>,
    /// The variable that holds the API key.
    pub api_key_env: Option<Text>,
    /// Sent with every request. Values may hold ${VARIABLE}.
    pub headers: Option<Map>,
    /// A PEM file of certificates to trust.
    pub ca_cert: Option<String>,
    /// Whether a running server's prefix cache may be reset. Default: false.
    pub reset_cache: Option<bool>,
    /// With url, for sizing. Default: what the server reports, or else 1.
    pub gpus_per_replica: Option<Count<1, 4096>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Auto {
    /// Changes that alter the answers: kv-fp8, weights-fp8. Default: none.
    pub allow: Option<Allowances>,
    /// A draft model with which to speculate, such as an EAGLE head.
    pub draft_model: Option<String>,
    /// Other checkpoints that may replace `model`. They change the answers.
    pub checkpoints: Option<Words>,
    /// The host's memory that one replica may use for offloaded KV cache, such as 200GiB. Default: none.
    pub cpu_cache: Option<Bytes>,
    /// The most server starts, the winner's included. Default: 10.
    pub max_starts: Option<Count<1, 200>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Quality {
    /// Its last line of output is a score; higher is better. May hold {url} and {model}.
    pub command: Option<Words>,
    /// A candidate that scores this share below the baseline cannot win. Default: 1%.
    pub max_drop: Option<QualityDrop>,
    /// For one evaluation. Default: 2h.
    pub timeout: Option<Duration>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Hardware {
    /// Its model, such as H100.
    pub gpu: Option<String>,
    /// How many one machine has. Default: 1.
    pub count: Option<Count<1, 72>>,
    /// Of each, such as 96GiB. Needed for a model that servetune does not know.
    pub memory: Option<Bytes>,
    /// Such as 3.35TB/s. Default: the data sheet's.
    pub memory_bandwidth: Option<Bandwidth>,
    /// Dense, in 16 bits. Default: the data sheet's.
    pub tflops: Option<Positive>,
    /// To another GPU, in one direction. Default: the data sheet's, or PCIe 4.
    pub link_bandwidth: Option<Bandwidth>,
    /// Whether it computes in FP8. Default: as the data sheet says, or false.
    pub fp8: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Workload {
    /// The whole prompt in tokens: a number, a range such as 100-2000, shares such as {100-500: 70%, 8000: 30%}, or max.
    pub input_len: Option<PromptLength>,
    /// A number, a range or shares. It overrides a dataset's.
    pub output_len: Option<Tokens>,
    /// The share of each prompt that is a shared prefix. Default: 0.
    pub cache_hit_pct: Option<Percent>,
    /// How many different prefixes there are. Default: 1.
    pub prefix_groups: Option<Count<1, MOST_GROUPS>>,
    /// A traffic file or a folder of them, in place of input-len.
    pub dataset: Option<String>,
    /// The dataset's column names, where they are unusual.
    pub columns: Option<Columns>,
    /// Default: completions, or chat for a chat log, conversations and images.
    pub api: Option<Api>,
    /// Default: poisson.
    pub arrivals: Option<Arrivals>,
    /// The shape of Gamma gaps: 1 is Poisson, less is burstier.
    pub burstiness: Option<Burstiness>,
    /// Default: true. False lets the model stop by itself.
    pub ignore_eos: Option<bool>,
    /// Default: the server's.
    pub temperature: Option<Temperature>,
    /// More fields for every request.
    pub extra_body: Option<Body>,
    /// What made-up prompts consist of. Default: text.
    pub prompts: Option<Prompts>,
    /// A hub id or a folder. Default: the model's.
    pub tokenizer: Option<String>,
    /// Its own budget.
    pub slo: Option<Map>,
    /// Each turn follows an answer, and carries the history. With a dataset, all its turns are sent.
    pub conversations: Option<Switched<Conversations>>,
    /// Generated images in each request, all different.
    pub images: Option<At<Images>>,
    /// LoRA names: a list for equal shares, or a map of shares.
    pub adapters: Option<Adapters>,
    /// The texts in one request to embed or rerank. Default: 1.
    pub documents: Option<Count<1, 4096>>,
    /// In place of the other keys: classes by name that arrive together, each with a `share`.
    pub mix: Option<At<IndexMap<String, At<Workload>>>>,
    /// In a mix: this class's part of the requests. Default: equal parts.
    pub share: Option<Amount>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Conversations {
    /// Requests in a conversation: a number, a range or shares.
    pub turns: Option<Turns>,
    /// New input tokens in each later turn.
    pub turn_len: Option<Tokens>,
    /// The mean pause after an answer. Default: as recorded, or 5s.
    pub think_time: Option<Pause>,
    /// Recorded pauses are cut to this. Default: they are not cut.
    pub max_pause: Option<Pause>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Images {
    /// In each request: a number or a range. Default: 1.
    pub count: Option<ImageCount>,
    /// Width and height, such as 1024x768, or shares of sizes.
    pub size: Option<ImageSizes>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Search {
    /// auto, or the rates to measure, such as [0.5, 1, inf].
    pub rates: Option<Any>,
    /// auto, or numbers of users, in place of rates.
    pub concurrency: Option<Any>,
    /// The half-width that a contender's interval should reach. Default: 5%.
    pub tolerance: Option<Tolerance>,
    /// grid measures every candidate, guided only those that may win.
    pub strategy: Option<Strategy>,
    /// Measures candidates that differ only in batching limits on one shared server. Default: on for guided.
    pub reuse_server: Option<bool>,
    /// An earlier run's folder to begin from.
    pub warm_start: Option<String>,
    /// Whether the winner is confirmed alone or with a loaded replica in every slot.
    pub confirm: Option<Confirm>,
    /// Default: 10m. The confirmation may take twice this.
    pub max_trial_time: Option<Duration>,
    /// No token for this long ends a trial. Default: 2m.
    pub stall_timeout: Option<Duration>,
    /// For one invocation, confirmation and shutdown included.
    pub time_limit: Option<Duration>,
    /// Default: 0.
    pub seed: Option<Seed>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Capacity {
    /// The traffic to carry, in requests a second.
    pub target_rate: Option<Positive>,
    /// random, as behind a Kubernetes Service, or sticky, as behind a cache-aware router. Default: random.
    pub routing: Option<Routing>,
    /// Spare capacity on top of the target. Default: 0%.
    pub headroom: Option<Headroom>,
    /// In US dollars, or with another currency, as in 2.50 EUR. Or one for each GPU, as in {H100: 2.50, L40S: 0.90}.
    pub gpu_hour_cost: Option<Price>,
    /// The peak rate over target-rate. Default: 1.
    pub peak_factor: Option<Factor>,
    /// Replicas beyond those that the peak needs. Default: 0.
    pub spare_replicas: Option<Count<0, 100_000>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Slurm {
    /// For sbatch.
    pub partition: Option<String>,
    /// For sbatch.
    pub account: Option<String>,
    /// Each job's limit: 2h, or Slurm's 02:00:00.
    pub time: Option<SlurmTime>,
    /// The most jobs at once. Default: 8.
    pub max_jobs: Option<Count<1, 10_000>>,
    /// More arguments for sbatch.
    pub sbatch_args: Option<Words>,
    /// Shell lines that each job runs first, such as `module load cuda`.
    pub setup: Option<Words>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Kubernetes {
    /// Default: kubectl's current one.
    pub context: Option<String>,
    /// Default: the context's.
    pub namespace: Option<String>,
    /// A workload or Pod whose template gives the image, volumes, secrets and placement. Default: baseline-file.
    pub pod_from: Option<String>,
    /// Default: the template's.
    pub image: Option<String>,
    /// The most Jobs at once. Default: 4.
    pub max_jobs: Option<Count<1, 256>>,
    /// For the Jobs and their pods, which get none of the labels by which a Service could select them.
    pub labels: Option<Map>,
    /// How long a Job goes on without word from servetune. Default: 5m.
    pub lease: Option<Duration>,
    /// A build of this release of servetune that the image can run. Default: the running one.
    pub binary: Option<String>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Arrivals {
    #[serde(alias = "gamma")]
    Poisson,
    Constant,
    Trace,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Confirm {
    Quiet,
    FullNode,
}
