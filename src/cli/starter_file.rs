//! A first sweep file for a model, its GPUs and today's command.

use crate::config::yaml_text::{self as yaml, section};
use crate::config::{Hardware, PodTemplate, Today};
use crate::domain::{Candidate, text};
use crate::engine::DEFAULT;
use crate::engine::Knob;
use crate::engine::Knob::MaxSeqs;
use crate::engine::Pooling;
use crate::model::ModelConfig;
use crate::model::{Memory, Room};
use crate::policy::auto::layouts;
use crate::space::Auto;

/// vLLM's share before 0.35, so that a context which fits here fits on any release.
const CAUTIOUS_MEMORY: f64 = 0.9;

pub struct Starter {
    pub model: String,
    pub config: ModelConfig,
    pub hardware: Option<Hardware>,
    /// Whether the user named the GPUs, and which of this machine's to use if not all.
    pub is_told: bool,
    pub chosen_gpus: Option<Vec<String>>,
    pub today: Option<Today>,
    /// Today's, if the sweep is to run beside it.
    pub pod: Option<PodTemplate>,
}

impl Starter {
    fn remarks(&self) -> Vec<String> {
        let Some(today) = &self.today else {
            return Vec::new();
        };
        // A pod has them anyway.
        let left_out = (self.pod.is_none() && !today.other_variables.is_empty()).then(|| {
            format!(
                "these variables are left out, as secrets or as no settings of the engine; add any that it needs to `server.env`: {}",
                text::excerpt(&today.other_variables.join(", "), 600)
            )
        });
        today.remarks.iter().cloned().chain(left_out).collect()
    }

    fn kubernetes(&self) -> String {
        let Some(pod) = &self.pod else {
            return String::new();
        };
        let namespace = match &pod.namespace {
            Some(name) => format!("namespace: {}", yaml::text(name)),
            None => "# namespace: ml # else that of kubectl's context".to_owned(),
        };
        format!(
            "\nkubernetes: # each server starts as a Job with the pod of baseline-file; remove this to measure on this machine\n  \
             {namespace}\n  max-jobs: 4\n"
        )
    }

    /// A shorter context if the model's own fits no layout, and what the user must know of the fit.
    fn fit(&self) -> (Option<u64>, Option<String>) {
        let (Some(hardware), Ok(model), None) =
            (&self.hardware, &self.config.architecture, &self.today)
        else {
            return (None, None);
        };
        let auto = Auto {
            gpus: hardware.count,
            device: Some(hardware.device()),
            model: Some(model.clone()),
            ..Auto::default()
        };
        let all = layouts(&auto, &Candidate::default());
        let memory = |candidate: &Candidate| auto.memory(candidate);
        if all
            .iter()
            .filter_map(memory)
            .any(|memory| memory.room == Room::Enough)
        {
            return (None, None);
        }
        let longest = |share: Option<f64>| {
            let each = all
                .iter()
                .filter_map(|candidate| memory(&candidate.with_memory(share)));
            each.map(|memory: Memory| memory.longest_context / 1024 * 1024)
                .max()
                .filter(|tokens| *tokens > 0)
        };
        let fits_in_fp8 = |candidate: &Candidate| {
            let mut narrow = candidate.clone();
            narrow.set(Knob::Quantization, "fp8");
            memory(&narrow).is_some_and(|memory| memory.longest_context > 0)
        };
        let gpus = text::count(hardware.count, &hardware.gpu);
        match longest(Some(CAUTIOUS_MEMORY)).or(longest(None)) {
            Some(tokens) => (
                Some(tokens),
                Some(format!(
                    "the model's context of {} tokens does not fit {gpus}, so it is cut to {tokens}; longer requests will be refused",
                    model.context.unwrap_or(0)
                )),
            ),
            None => (
                None,
                Some(format!(
                    "weights of {} do not fit {gpus}; use more GPUs, GPUs with more memory or a smaller checkpoint{}",
                    text::bytes(model.stored_bytes() as u64),
                    if all.iter().any(fits_in_fp8) {
                        ", or add weights-fp8 to auto.allow"
                    } else {
                        ""
                    }
                )),
            ),
        }
    }

    fn server_lines(&self, context: Option<u64>, caution: Option<&String>) -> Vec<String> {
        let engine = self
            .today
            .iter()
            .map(|it| it.engine)
            .find(|it| !it.is_default());
        let mut lines = Vec::from_iter(engine.map(|it| format!("engine: {}", it.key())));
        if let Some(hardware) = self.hardware.as_ref().filter(|_| self.is_told) {
            lines.push(format!(
                "hardware: {{gpu: {}, count: {}}}",
                yaml::text(&hardware.gpu),
                hardware.count
            ));
        }
        lines.extend(
            self.chosen_gpus
                .iter()
                .map(|ids| format!("gpus: {}", yaml::list(ids.iter().map(|id| yaml::word(id))))),
        );
        if let Some((tokens, caution)) = context.zip(caution) {
            lines.push(format!(
                "args: # these stay as they are\n  {}: {tokens} # {}",
                Knob::MaxLen,
                text::excerpt(caution, 300)
            ));
        }
        if let Some(variable) = DEFAULT.contract().cpu_cache_variable
            && self.hardware.is_none()
            && self.today.is_none()
        {
            lines.push(format!("env: {{{variable}: 4}} # GiB; unasked, vLLM on a CPU wants 92% of the memory to be free"));
        }
        lines
    }

    fn baseline(&self) -> String {
        let Some(today) = &self.today else {
            return format!(
                "# baseline: --{MaxSeqs} 64 # today's flags, to state the gain against; else vLLM's defaults\n"
            );
        };
        let flags = today
            .flags
            .iter()
            .map(|(name, value)| format!("{}: {}", yaml::text(name), yaml::value(value)));
        let variables = today.env.iter().map(|(name, value)| {
            format!(
                "{}: {}",
                yaml::text(&format!("env.{name}")),
                yaml::text(value)
            )
        });
        let lines: Vec<String> = flags.chain(variables).collect();
        let remarks = self
            .remarks()
            .into_iter()
            .map(|remark| format!("# Check: {}.\n", text::excerpt(&remark, 800)));
        let flags = if lines.is_empty() {
            "baseline: {}\n".to_owned()
        } else {
            section("baseline", &lines)
        };
        let image = today
            .image
            .iter()
            .map(|image| format!("baseline-image: {}\n", yaml::text(image)));
        let replicas = today
            .replicas
            .filter(|count| *count > 0)
            .map(|count| format!("baseline-replicas: {count}\n"));
        remarks
            .chain([flags])
            .chain(today.file.iter().map(|file| {
                format!(
                    "baseline-file: {} # deploy/baseline.patch is written for it\n",
                    yaml::text(file)
                )
            }))
            .chain(image)
            .chain(replicas)
            .collect()
    }

    /// The lines of `workload` and of `slo`, for requests that this model answers.
    fn traffic(&self, context: u64) -> [String; 2] {
        let (input, output) = ((context / 2).clamp(1, 1024), (context / 4).clamp(1, 128));
        let (ttft, tpot) = if self.hardware.is_some() || self.pod.is_some() {
            ("1s", "50ms")
        } else {
            ("10s", "500ms")
        };
        let by_flags = self
            .today
            .as_ref()
            .and_then(|today| today.candidate().features().pooling);
        match self
            .config
            .pooling
            .filter(|by_model| *by_model == Pooling::Scores)
            .or(by_flags)
            .or(self.config.pooling)
        {
            Some(Pooling::Embeddings) => [
                format!("api: embeddings\n  input-len: {input}"),
                format!("p95-e2el: {ttft}"),
            ],
            Some(Pooling::Scores) => [
                format!("api: rerank\n  input-len: {input}\n  documents: 10"),
                format!("p95-e2el: {ttft}"),
            ],
            None => [
                format!(
                    "input-len: {input}\n  output-len: {output}\n  cache-hit-pct: 0 # the share of each prompt that is a common prefix"
                ),
                format!("p95-ttft: {ttft}\n  p95-tpot: {tpot}"),
            ],
        }
    }

    /// The file, and what to warn of.
    pub fn write(&self) -> (String, Vec<String>) {
        let (cut, caution) = self.fit();
        let given = self
            .today
            .as_ref()
            .and_then(|today| today.flags.get(Knob::MaxLen.key())?.as_u64());
        let context = given
            .or(cut)
            .or(self.config.context.map(u64::from))
            .unwrap_or(2048);
        let [workload, slo] = self.traffic(context);
        let gpus = match &self.hardware {
            Some(hardware) => text::excerpt(&format!("{} x {}", hardware.count, hardware.gpu), 80),
            None if self.pod.is_some() => {
                "the cluster's GPUs; with `init --gpu H100 --gpus 8`, other layouts are tried too"
                    .to_owned()
            }
            None => "a machine without NVIDIA GPUs; `init --gpu H100 --gpus 8` plans for another"
                .to_owned(),
        };
        let file = format!(
            "\
# For {gpus}.
# Edit the traffic and the budget, check with `servetune plan FILE`, and measure with `servetune run FILE`.
model: {model}
{server}
workload: # the answer holds for this traffic only; `dataset: FILE` replays yours
  {workload}

slo: # all must hold; remove the section to maximise throughput
  {slo}

{baseline}
sweep: auto # servetune chooses the layout and the flags
auto:
  allow: [] # kv-fp8 and weights-fp8 often carry more, and may change the model's answers
  # draft-model: org/eagle3-draft # to speculate with
  # cpu-cache: 200GiB # the host's memory for conversations that outgrow the GPUs' cache
  max-starts: 10
{kubernetes}",
            model = yaml::text(&self.model),
            server = section("server", &self.server_lines(cut, caution.as_ref())),
            baseline = self.baseline(),
            kubernetes = self.kubernetes(),
        );
        (file, caution.into_iter().chain(self.remarks()).collect())
    }
}
