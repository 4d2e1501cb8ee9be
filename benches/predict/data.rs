//! Public measurements on real GPUs, each with what the product predicts for it.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;
use servetune::config::Hardware;
use servetune::domain::{
    Batch, Candidate, EngineName, Limit, Metric, Roofline, Shape, Slo, Statistic, Traffic, uniform,
};
use servetune::engine::Knob;
use servetune::model::{Architecture, Constants, Device, Speed};
use servetune::performance::{Forecast, Precision, Served};
use servetune::predict::Prediction;

/// The source of the saturated runs did not record it. Their KV caches filled as they would with about this.
const CHAT_PROMPT: f64 = 400.0;

pub type Row = HashMap<String, String>;

#[derive(Clone)]
pub enum Kind {
    /// A benchmark of ten requests for each user, with its mean TTFT and TPOT in seconds.
    Closed {
        is_vllm: bool,
        users: usize,
        lengths: (u32, u32),
        ttft: f64,
        tpot: f64,
    },
    /// At a full batch, with its median ITL and its time for each token of a sequence.
    Saturated { cap: usize, itl: f64, tpot: f64 },
    /// One timed step, or the sum of its kernels.
    Step {
        batch: Batch,
        seconds: f64,
        is_kernels: bool,
    },
}

#[derive(Clone)]
pub struct Case {
    /// Without its quantisation, so that leaving it out leaves out all of its checkpoints.
    pub family: String,
    pub checkpoint: String,
    pub device: Device,
    pub model: Arc<Architecture>,
    pub candidate: Candidate,
    pub traffic: Arc<Traffic>,
    pub kind: Kind,
}

pub fn folder() -> PathBuf {
    std::env::var("SERVETUNE_TEST_DATA")
        .expect("SERVETUNE_TEST_DATA names the public data")
        .into()
}

pub fn rows(file: &str) -> Vec<Row> {
    csv::Reader::from_path(folder().join(file))
        .unwrap()
        .deserialize()
        .map(Result::unwrap)
        .collect()
}

pub fn number(row: &Row, column: &str) -> f64 {
    row.get(column).map_or(0.0, |it| it.parse().unwrap())
}

fn architecture(name: &str) -> Arc<Architecture> {
    let read = |path: &Path| serde_json::from_slice::<Value>(&std::fs::read(path).ok()?).ok();
    let own = folder().join("gpu-runs/models").join(name);
    // Fine-tunes have the shape of their base.
    let base = name
        .replace("-Instruct-2507", "")
        .replace("Qwen3.6", "Qwen3.5");
    let is_base = |path: &PathBuf| {
        ["", "-Instruct"].iter().any(|it| {
            path.to_string_lossy()
                .ends_with(&format!("--{base}{it}.json"))
        })
    };
    let listed = || {
        std::fs::read_dir(folder().join("configs"))
            .unwrap()
            .map(|it| it.unwrap().path())
            .find(is_base)
    };
    let mut config = read(&own.join("config.json"))
        .or_else(|| read(&listed()?))
        .expect(name);
    if let Some(beside) =
        read(&own.join("hf_quant_config.json")).filter(|_| config["quantization_config"].is_null())
    {
        config["quantization_config"] = beside["quantization"].clone();
    }
    Arc::new(Architecture::read(&config, None).expect(name))
}

pub fn traffic(count: usize, lengths: impl Fn(usize) -> (f64, f64)) -> Arc<Traffic> {
    let shape = |index| Shape {
        input: lengths(index).0.max(1.0) as u32,
        output: lengths(index).1.max(2.0) as u32,
        ..Shape::default()
    };
    Arc::new(Traffic {
        shapes: (0..count).map(shape).collect(),
        unit_times: (1..=count).map(|it| it as f64).collect(),
    })
}

pub fn case(checkpoint: &str, gpu: &str, flags: &[(Knob, Value)], kind: Kind) -> Case {
    let checkpoint = checkpoint.rsplit('/').next().unwrap();
    let mut candidate = Candidate::default();
    for (knob, value) in flags {
        candidate.set(knob, value.clone());
    }
    candidate.set(Knob::MaxLen, 10_240);
    let suffixes = ["-FP8", "-NVFP4", "-Instruct", "-2507"];
    Case {
        family: suffixes
            .iter()
            .fold(checkpoint.to_owned(), |name, it| name.replace(it, "")),
        checkpoint: checkpoint.to_owned(),
        device: Hardware::named(gpu, 1).unwrap().device(),
        model: architecture(checkpoint),
        candidate,
        traffic: Arc::default(),
        kind,
    }
}

/// The source lists some runs several times. Each stands here once.
fn closed_loops() -> Vec<Case> {
    let (mut seen, mut all) = (BTreeSet::new(), rows("gpu-runs/closed_loop.csv"));
    all.retain(|row| {
        seen.insert(["model", "gpu", "tp", "users", "ttft_ms", "tpot_ms"].map(|it| row[it].clone()))
    });
    let one = |row: &Row| {
        let [users, input, output] = ["users", "input_len", "output_len"].map(|it| number(row, it));
        let kind = Kind::Closed {
            is_vllm: row["engine"] == "vllm",
            users: users as usize,
            lengths: (input as u32, output as u32),
            ttft: number(row, "ttft_ms") / 1e3,
            tpot: number(row, "tpot_ms") / 1e3,
        };
        let flags = [
            (Knob::TensorParallel, (number(row, "tp") as u64).into()),
            (Knob::ExpertParallel, (row["expert_parallel"] == "1").into()),
            (
                Knob::Memory,
                if row["engine"] == "vllm" { 0.92 } else { 0.98 }.into(),
            ),
        ];
        // Their benchmark draws lengths from 0.8 to 1 times the nominal ones. A closed loop varies the answers by itself.
        let traffic = traffic((10 * users as usize).max(1000), |index| {
            ((0.8 + 0.2 * uniform(1, index)) * input, 0.9 * output)
        });
        Case {
            traffic,
            ..case(&row["model"], &row["gpu"], &flags, kind)
        }
    };
    all.iter().map(one).collect()
}

/// SGLang's runs, under its own scheduler.
pub fn sglang() -> Vec<Case> {
    let mut own = closed_loops();
    own.retain(|it| matches!(it.kind, Kind::Closed { is_vllm: false, .. }));
    for case in &mut own {
        case.candidate.engine = EngineName::Sglang;
    }
    own
}

fn saturated() -> Vec<Case> {
    let one = |row: &Row| {
        let [tensor, ranks, cap] = ["tp", "ep", "max_num_seqs"].map(|it| number(row, it) as u64);
        let kind = Kind::Saturated {
            cap: cap as usize,
            itl: number(row, "median_itl_ms") / 1e3,
            tpot: number(row, "mean_batch") / number(row, "output_tokens_per_s"),
        };
        let flags = [
            (Knob::TensorParallel, tensor.into()),
            (Knob::DataParallel, ranks.into()),
            (Knob::ExpertParallel, (ranks > 1).into()),
            (Knob::MaxSeqs, (cap / ranks).into()),
            (Knob::Memory, 0.95.into()),
        ];
        let output = number(row, "mean_output_len");
        let lengths = |index| {
            (
                -CHAT_PROMPT * (1.0 - uniform(1, index)).ln(),
                2.0 * output * uniform(2, index),
            )
        };
        Case {
            traffic: traffic((6 * cap as usize).max(600), lengths),
            ..case(&row["model"], &row["gpu"], &flags, kind)
        }
    };
    rows("gpu-runs/max_num_seqs.csv").iter().map(one).collect()
}

fn steps(file: &str) -> Vec<Case> {
    let parts: Vec<&str> = file.trim_end_matches(".csv").split('_').collect();
    let gpu = parts[2].replace("RTXPRO", "RTX PRO ");
    let tensor: u64 = parts.get(4).map_or(1, |it| it[2..].parse().unwrap());
    let step = |row: &Row| {
        let [prefilled, earlier] =
            ["prefill_tokens", "prefill_context_tokens"].map(|it| number(row, it));
        let prefills = number(row, "prefill_seqs").max(1.0);
        let batch = Batch {
            prefill_tokens: prefilled as u32,
            prefills: prefills as u32,
            loaded_tokens: 0,
            decodes: number(row, "decode_seqs") as u32,
            context_tokens: number(row, "context_tokens") as u64,
            attention_pairs: (prefilled * (earlier + prefilled / 2.0) / prefills) as u64,
        };
        Kind::Step {
            batch,
            seconds: number(row, "step_ms") / 1e3,
            is_kernels: parts[1] == "layers",
        }
    };
    // Those tables read the context several times more slowly in a step that also prefills, as no whole server does.
    let is_telling = |row: &&Row| {
        parts[1] != "layers"
            || number(row, "prefill_tokens") == 0.0
            || number(row, "context_tokens") <= 4096.0
    };
    let all = rows(file);
    let first = case(
        parts[3],
        &gpu,
        &[(Knob::TensorParallel, tensor.into())],
        step(&all[0]),
    );
    all.iter()
        .filter(is_telling)
        .map(|row| Case {
            kind: step(row),
            ..first.clone()
        })
        .collect()
}

pub fn all() -> Vec<Case> {
    let names = |dir: &'static str| {
        let entries = std::fs::read_dir(folder().join(dir)).unwrap();
        entries.map(move |it| format!("{dir}{}", it.unwrap().file_name().display()))
    };
    let tables: BTreeSet<String> = names("")
        .chain(names("more/"))
        .filter(|it| it.contains("steps_"))
        .collect();
    closed_loops()
        .into_iter()
        .chain(saturated())
        .chain(tables.iter().flat_map(|it| steps(it)))
        .collect()
}

impl Case {
    pub fn speed<'a>(&'a self, constants: &'a Constants) -> Speed<'a> {
        Speed {
            model: &self.model,
            device: &self.device,
            candidate: &self.candidate,
            constants,
        }
    }

    pub fn prediction(&self, constants: &Constants) -> Prediction {
        Prediction::of(self.speed(constants), &self.traffic).expect(&self.checkpoint)
    }

    pub fn served(
        &self,
        constants: &Constants,
        users: usize,
        count: usize,
        with_itl: bool,
    ) -> Served {
        let limit = Limit {
            statistic: Statistic::Mean,
            metric: Metric::Itl,
            max_ms: 1e9,
            class: None,
        };
        let slo = Slo {
            limits: Vec::from_iter(with_itl.then_some(limit)),
            ..Slo::default()
        };
        let fit = self.prediction(constants).fit;
        Forecast::new(&slo, &self.traffic, &fit, Precision::Fine).with_users(&fit, users, count)
    }

    /// The logarithms of predicted over measured: of the time for a token, and of TTFT.
    pub fn errors(&self, constants: &Constants) -> [f64; 2] {
        let ratios = match self.kind {
            Kind::Closed {
                is_vllm,
                users,
                lengths,
                ttft,
                tpot,
            } => {
                let it = self.served(constants, users, 10 * users, false);
                let (own, output) = (it.mean_tpot.unwrap(), 0.9 * f64::from(lengths.1));
                // In many of SGLang's runs the users stayed in step, which moves time from TPOT to TTFT and leaves their sum.
                match is_vllm {
                    true => [own / tpot, it.mean_ttft / ttft],
                    false => [(it.mean_ttft + output * own) / (ttft + output * tpot), 1.0],
                }
            }
            Kind::Saturated { cap, tpot, .. } => [
                self.served(constants, cap, (6 * cap).max(200), false)
                    .median_tpot
                    .unwrap()
                    / tpot,
                1.0,
            ],
            Kind::Step {
                batch,
                seconds,
                is_kernels: false,
            } => [
                self.speed(constants).roofline().step_s(&batch) / seconds,
                1.0,
            ],
            Kind::Step { batch, seconds, .. } => {
                let bare = Constants {
                    step_s: 0.0,
                    sample_s: 0.0,
                    streaming_s: 0.0,
                    routing_spread: 1.0,
                    ..*constants
                };
                let roofline = Roofline {
                    piecewise_s: 0.0,
                    eager_s: 0.0,
                    ..self.speed(&bare).roofline()
                };
                [roofline.step_s(&batch) / seconds, 1.0]
            }
        };
        ratios.map(f64::ln)
    }
}
