//! Deployments with different bottlenecks, for `sweep: auto`. A seed draws each one's traits, lengths and arrivals.

use std::path::Path;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;
use servetune::config::{self, Sweep};
use servetune::domain::{digest, mix};
use servetune::run::simulated::simulate_run;
use servetune::store::Run;
use tempfile::TempDir;

use super::machine::{Build, Card, Llm, Machine, Traits};

const fn dense(shape: [u32; 6], size: f64) -> Llm {
    Llm {
        shape,
        experts: None,
        size: (size, 0.93 * size),
        in_experts: 0.0,
        build: Build::Plain,
    }
}

const SMALL: Llm = dense([28, 2048, 6144, 16, 8, 128_256], 1.9);
const MEDIUM: Llm = dense([32, 4096, 14_336, 32, 8, 128_256], 8.0);
const FOURTEEN: Llm = dense([40, 5120, 17_408, 40, 8, 151_936], 14.8);
const THIRTY_TWO: Llm = dense([64, 5120, 25_600, 64, 8, 151_936], 32.8);
const LARGE: Llm = dense([80, 8192, 28_672, 64, 8, 128_256], 70.6);
const SPARSE: Llm = Llm {
    shape: [48, 2048, 768, 32, 4, 151_936],
    experts: Some((128, 8)),
    size: (30.5, 3.0),
    in_experts: 0.93,
    build: Build::Plain,
};
const WIDE: Llm = Llm {
    shape: [94, 4096, 1536, 64, 4, 151_936],
    size: (235.0, 21.5),
    in_experts: 0.966,
    ..SPARSE
};
const LATENT: Llm = Llm {
    shape: [61, 7168, 2048, 128, 1, 129_280],
    experts: Some((256, 8)),
    size: (671.0, 36.5),
    in_experts: 0.975,
    build: Build::Latent,
};
const HYBRID: Llm = Llm {
    shape: [48, 2048, 512, 16, 2, 151_936],
    experts: Some((512, 10)),
    size: (79.7, 3.5),
    in_experts: 0.97,
    build: Build::Hybrid,
};

const H100: Card = Card {
    name: "H100",
    memory_gb: 85.0,
    bandwidth: 2800.0,
    compute: 620.0,
    link: 280.0,
    default_limits: (1024, 8192),
};
const H200: Card = Card {
    name: "H200",
    memory_gb: 150.0,
    bandwidth: 3900.0,
    ..H100
};
const L40S: Card = Card {
    name: "L40S",
    memory_gb: 47.6,
    bandwidth: 720.0,
    compute: 200.0,
    link: 18.0,
    default_limits: (256, 2048),
};
const L4: Card = Card {
    name: "L4",
    memory_gb: 23.6,
    bandwidth: 260.0,
    compute: 60.0,
    link: 18.0,
    default_limits: (256, 2048),
};

#[derive(Clone, Copy, Debug)]
pub struct Deployment {
    pub name: &'static str,
    pub llm: Llm,
    pub card: Card,
    pub gpus: u32,
    pub context: u64,
    /// The shortest and longest prompt, and the answer.
    lengths: [f64; 3],
    pub has_text: bool,
    slo: &'static str,
    baseline: &'static str,
    pub allow: &'static str,
    conversations: &'static str,
    pub cpu_cache_gib: Option<u32>,
}

const USUAL: Deployment = Deployment {
    name: "",
    llm: MEDIUM,
    card: H100,
    gpus: 1,
    context: 8192,
    lengths: [1800.0, 1800.0, 20.0],
    has_text: false,
    slo: "",
    baseline: "true",
    allow: "",
    conversations: "false",
    cpu_cache_gib: None,
};

pub const DEPLOYMENTS: [Deployment; 14] = [
    Deployment {
        name: "Prefills queue: 8B",
        slo: "p99-e2el: 500ms",
        ..USUAL
    },
    Deployment {
        name: "ITL: 8B",
        lengths: [500.0, 4000.0, 60.0],
        slo: "p99-itl: 35ms, p95-ttft: 1500ms",
        ..USUAL
    },
    Deployment {
        name: "Layout: 70B on 8",
        llm: LARGE,
        gpus: 8,
        context: 16_384,
        lengths: [500.0, 2500.0, 150.0],
        slo: "p95-ttft: 2s, p95-tpot: 70ms",
        ..USUAL
    },
    Deployment {
        name: "KV cache: 32B on 4",
        llm: THIRTY_TWO,
        gpus: 4,
        context: 16_384,
        lengths: [3000.0, 6000.0, 250.0],
        slo: "p95-ttft: 4s, p95-tpot: 80ms",
        allow: "kv-fp8",
        ..USUAL
    },
    Deployment {
        name: "API server: 2B",
        llm: SMALL,
        lengths: [50.0, 200.0, 80.0],
        slo: "p95-ttft: 300ms, p95-tpot: 20ms",
        ..USUAL
    },
    Deployment {
        name: "Reading weights: 70B on 8",
        llm: LARGE,
        gpus: 8,
        lengths: [200.0, 600.0, 100.0],
        has_text: true,
        slo: "p90-tpot: 18ms, p90-ttft: 1s",
        allow: "weights-fp8",
        ..USUAL
    },
    Deployment {
        name: "A poor command: 8B on 4",
        gpus: 4,
        lengths: [300.0, 1500.0, 100.0],
        slo: "p95-ttft: 1s, p95-tpot: 50ms",
        baseline: "-tp 2 --max-num-seqs 32 --enforce-eager --gpu-memory-utilization 0.7",
        ..USUAL
    },
    Deployment {
        name: "Graphs: 30B of experts on 4",
        llm: SPARSE,
        gpus: 4,
        lengths: [500.0, 1200.0, 40.0],
        slo: "p95-ttft: 250ms, p95-tpot: 25ms",
        ..USUAL
    },
    Deployment {
        name: "PCIe: 14B on 4 L40S",
        llm: FOURTEEN,
        card: L40S,
        gpus: 4,
        lengths: [800.0, 2400.0, 100.0],
        slo: "p95-ttft: 3s, p95-tpot: 120ms",
        baseline: "-tp 4",
        allow: "kv-fp8, weights-fp8",
        ..USUAL
    },
    Deployment {
        name: "Throughput: 8B on 2 L4",
        card: L4,
        gpus: 2,
        context: 4096,
        lengths: [200.0, 800.0, 150.0],
        allow: "kv-fp8",
        ..USUAL
    },
    Deployment {
        name: "Latent attention: 671B on 8 H200",
        llm: LATENT,
        card: H200,
        gpus: 8,
        lengths: [500.0, 2500.0, 250.0],
        has_text: true,
        slo: "p95-ttft: 5s, p95-tpot: 150ms",
        ..USUAL
    },
    Deployment {
        name: "Experts: 235B on 8 H200",
        llm: WIDE,
        card: H200,
        gpus: 8,
        context: 16_384,
        lengths: [2000.0, 6000.0, 200.0],
        slo: "p95-ttft: 4s, p95-tpot: 120ms",
        ..USUAL
    },
    Deployment {
        name: "A hybrid: 80B on 4",
        llm: HYBRID,
        gpus: 4,
        context: 16_384,
        lengths: [1000.0, 5000.0, 100.0],
        slo: "p95-ttft: 1s, p95-tpot: 40ms",
        allow: "weights-fp8",
        ..USUAL
    },
    Deployment {
        name: "Agents: 32B on 4",
        llm: THIRTY_TWO,
        gpus: 4,
        context: 32_768,
        lengths: [4000.0, 10_000.0, 60.0],
        slo: "p95-ttft: 3s, p95-tpot: 80ms",
        conversations: "{turns: 6-14, turn-len: 100-500, think-time: 20s}",
        cpu_cache_gib: Some(600),
        ..USUAL
    },
];

/// One deployment as a seed has drawn it, with its files.
pub struct Drawn {
    pub deployment: Deployment,
    traits: Traits,
    seed: u64,
    yaml: String,
    dir: TempDir,
}

fn write_config(llm: Llm, context: u64, dir: &Path) {
    let [layers, hidden, mlp, heads, kv_heads, vocabulary] = llm.shape;
    let mut config = json!({
        "model_type": if llm.experts.is_some() { "qwen3_moe" } else { "llama" },
        "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "head_dim": 128, "vocab_size": vocabulary, "max_position_embeddings": context,
        "num_experts": llm.experts.map(|(all, _)| all), "num_experts_per_tok": llm.experts.map(|(_, active)| active),
    });
    let more = match llm.build {
        Build::Plain => json!({}),
        Build::Latent => json!({
            "model_type": "deepseek_v3", "moe_intermediate_size": mlp, "intermediate_size": 18_432, "first_k_dense_replace": 3,
            "n_shared_experts": 1, "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
            "v_head_dim": 128, "num_nextn_predict_layers": 1, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        }),
        Build::Hybrid => json!({
            "model_type": "qwen3_next", "head_dim": 256, "shared_expert_intermediate_size": mlp, "linear_num_key_heads": 16,
            "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        }),
    };
    config
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    std::fs::create_dir(dir.join("model")).unwrap();
    std::fs::write(dir.join("model/config.json"), config.to_string()).unwrap();
}

impl Deployment {
    pub fn draw(&self, seed: u64) -> Drawn {
        let mut rng = ChaCha8Rng::seed_from_u64(
            self.name
                .bytes()
                .fold(seed, |hash, byte| mix(hash, byte.into())),
        );
        let (traits, dir) = (Traits::draw(&mut rng), TempDir::new().unwrap());
        let stretch = rng.random_range(0.8..1.25);
        let [shortest, longest, answer] = self.lengths.map(|length| (stretch * length) as usize);
        write_config(self.llm, self.context, dir.path());
        let workload = if self.has_text {
            let row = |number: usize| {
                format!(
                    "{}\n",
                    json!({"prompt": format!("{number:03} ") + &"text".repeat(rng.random_range(shortest..=longest))})
                )
            };
            std::fs::write(
                dir.path().join("text.jsonl"),
                (0..300).map(row).collect::<String>(),
            )
            .unwrap();
            "dataset: text.jsonl, ignore-eos: false".to_owned()
        } else {
            format!(
                "input-len: {shortest}-{longest}, conversations: {}",
                self.conversations
            )
        };
        let Deployment {
            card,
            gpus,
            slo,
            baseline,
            allow,
            ..
        } = self;
        let cache = self
            .cpu_cache_gib
            .map_or(String::new(), |gib| format!(", cpu-cache: {gib}GiB"));
        let yaml = format!(
            "model: model\nserver: {{simulate: auto, hardware: {{gpu: {}, count: {gpus}}}}}\nsweep: auto\n\
             baseline: {baseline}\nauto: {{allow: [{allow}]{cache}}}\nworkload: {{{workload}, output-len: {answer}}}\n\
             slo: {{{slo}}}\nsearch: {{seed: {seed}}}",
            card.name
        );
        Drawn {
            deployment: *self,
            traits,
            seed,
            yaml,
            dir,
        }
    }
}

impl Drawn {
    /// On a machine that is also as far from any formula as real ones are.
    pub fn with_errors(mut self) -> Drawn {
        self.traits.errors = Some(mix(self.seed, digest(self.deployment.name.as_bytes())));
        self
    }

    pub fn sweep(&self, sets: &[&str]) -> Sweep {
        let sets: Vec<String> = sets.iter().map(|set| (*set).to_owned()).collect();
        config::parse(
            &self.yaml,
            self.deployment.name,
            "auto",
            self.dir.path(),
            &sets,
        )
        .unwrap()
    }

    pub fn machine(&self, server: u64) -> Machine {
        let Deployment {
            llm, card, context, ..
        } = self.deployment;
        Machine::new(llm, card, self.traits, context, mix(self.seed, server))
    }

    /// The folder is deleted when the second value is dropped.
    pub fn run(&self, sets: &[&str]) -> (Run, TempDir) {
        let out = TempDir::new().unwrap();
        (
            simulate_run(self.sweep(sets), out.path(), &[], |server| {
                self.machine(server)
            })
            .unwrap(),
            out,
        )
    }

    /// Equal for equal questions.
    pub fn key(&self) -> String {
        format!("{:?} {:?} {}", self.deployment, self.traits, self.yaml)
    }
}
