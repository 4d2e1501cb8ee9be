//! A model on several GPUs, with an answer to every flag that `auto` may set. It shares no formula with the product's
//! roofline, and has traits that no data sheet shows.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use servetune::domain::Batch;
use servetune::domain::{Candidate, Cause, EngineLimits, Fault, FaultKind, digest, mix};
use servetune::engine::Knob;
use servetune::sim::Hardware;

#[derive(Clone, Copy, Debug)]
pub struct Llm {
    /// Layers, hidden size, MLP width, heads, KV heads and vocabulary.
    pub shape: [u32; 6],
    /// How many there are, and how many a token goes to.
    pub experts: Option<(u32, u32)>,
    /// Billions of parameters: in all, and those that one token passes through.
    pub size: (f64, f64),
    /// The share of them that is in experts.
    pub in_experts: f64,
    pub build: Build,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Build {
    Plain,
    /// As DeepSeek-V3: in FP8, with latent attention and a layer that drafts.
    Latent,
    /// As Qwen3-Next: three layers in four keep a state in place of a cache, and heads are twice as wide.
    Hybrid,
}

#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub name: &'static str,
    pub memory_gb: f64,
    /// Achieved, in GB/s and TFLOPS.
    pub bandwidth: f64,
    pub compute: f64,
    pub link: f64,
    pub default_limits: (u64, u64),
}

/// What differs between stacks of the same model and GPU. Times are milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    pub link_efficiency: f64,
    pub reduce_ms: f64,
    /// Launching one layer's kernels outside a graph.
    pub launch_ms: f64,
    /// The time that is left of a multiplication in FP8, of reading an FP8 cache, and of parallel experts.
    pub fp8_compute: f64,
    pub fp8_reading: f64,
    pub expert_parallel: f64,
    pub acceptance: f64,
    /// The API server's time for a streamed token.
    pub front_end_ms: f64,
    /// If given, it draws errors of the sizes that the roofline has on real GPUs: one for the machine, and one for each layout.
    pub errors: Option<u64>,
}

/// Their deviations, as logarithms.
const ERRORS: (f64, f64) = (0.08, 0.06);
/// A hybrid's state for one request.
const STATE_GB: f64 = 0.04;

impl Traits {
    pub fn draw(rng: &mut ChaCha8Rng) -> Traits {
        Traits {
            link_efficiency: rng.random_range(0.6..1.3),
            reduce_ms: rng.random_range(0.005..0.02),
            launch_ms: rng.random_range(0.2..0.7),
            fp8_compute: rng.random_range(0.55..0.9),
            fp8_reading: rng.random_range(0.52..0.85),
            expert_parallel: rng.random_range(0.75..1.15),
            acceptance: rng.random_range(0.15..0.6),
            front_end_ms: rng.random_range(0.05..0.11),
            errors: None,
        }
    }
}

/// What the flags of a start have made of it.
#[derive(Default)]
struct Started {
    dense_ms: f64,
    experts_ms: f64,
    fixed_ms: f64,
    token_ms: f64,
    link_ms: f64,
    context_ms: f64,
    pair_ms: f64,
    front_end_ms: f64,
    largest_graph: u32,
    drafts: u32,
    /// The chance of the first draft, and the factor on it for each later one.
    acceptance: (f64, f64),
    ranks: u32,
    load_ms: f64,
    speed: f64,
}

pub struct Machine {
    llm: Llm,
    card: Card,
    traits: Traits,
    context: u64,
    /// The deviation of one start's speed from the next.
    pub start_noise: f64,
    started: Started,
    rng: ChaCha8Rng,
}

impl Machine {
    pub fn new(llm: Llm, card: Card, traits: Traits, context: u64, seed: u64) -> Machine {
        let (started, rng) = (Started::default(), ChaCha8Rng::seed_from_u64(seed));
        Machine {
            llm,
            card,
            traits,
            context,
            start_noise: 0.005,
            started,
            rng,
        }
    }

    fn noise(&mut self, deviation: f64) -> f64 {
        (deviation * self.rng.sample::<f64, _>(StandardNormal)).exp()
    }
}

impl Hardware for Machine {
    fn start(&mut self, candidate: &Candidate) -> Result<(f64, EngineLimits), Fault> {
        let (llm, card, traits) = (self.llm, self.card, self.traits);
        let [layers, hidden, mlp, heads, kv_heads, vocabulary] = llm.shape.map(f64::from);
        let number = |flag, otherwise: u64| candidate.number(flag).unwrap_or(otherwise);
        let is_fp8 = |flag| {
            candidate.word(flag).is_some_and(|it| it.starts_with("fp8"))
                || (flag == Knob::Quantization && llm.build == Build::Latent)
        };
        let either = |holds: bool, yes: f64| if holds { yes } else { 1.0 };
        let (gpus, ranks) = (f64::from(candidate.gpus()), candidate.ranks());
        let (tensor, shards) = (
            gpus / ranks as f64,
            number(Knob::DecodeContextParallel, 1) as f64,
        );
        let tokens = number(Knob::MaxTokens, card.default_limits.1);
        let seqs = number(Knob::MaxSeqs, card.default_limits.0.min(tokens));
        let drafts = candidate.drafts().unwrap_or(0);
        let usual_graph = (2 * seqs * u64::from(1 + drafts)).min(512);
        let graph = candidate.asked_graph().unwrap_or(usual_graph).min(tokens)
            * u64::from(!candidate.is_eager());

        let all_gb = 2.0
            * llm.size.0
            * either(
                is_fp8(Knob::Quantization),
                if llm.build == Build::Latent {
                    0.5
                } else {
                    0.53
                },
            );
        let (dense_gb, experts_gb) = (
            (1.0 - llm.in_experts) * all_gb / tensor,
            llm.in_experts * all_gb / gpus,
        );
        let weights_gb = dense_gb + experts_gb;
        let head_gb = match llm.build {
            Build::Plain => 512e-9,
            Build::Latent => 1152e-9,
            Build::Hybrid => 256e-9,
        };
        let token_gb =
            layers * (kv_heads / tensor).max(1.0) * head_gb * either(is_fp8(Knob::KvType), 0.5)
                / shards;
        let state_gb = f64::from(llm.build == Build::Hybrid) * STATE_GB / tensor;
        let buffers_gb = 1e-9
            * (8.0 * seqs as f64 * vocabulary + 4.0 * tokens as f64 * (mlp / gpus + hidden))
            + graph as f64 / 700.0;
        let allowed_gb = card.memory_gb * candidate.setting(Knob::Memory).as_f64().unwrap_or(1.0);
        let cache_gb = allowed_gb - weights_gb - buffers_gb - either(gpus > 1.0, 2.0);
        // Each request's state takes as much as some thousands of its tokens.
        let kv_tokens = (cache_gb / (token_gb + state_gb / 4000.0)) as u64;
        if weights_gb > card.memory_gb {
            return Err(
                Fault::new(FaultKind::Refused, "the weights do not fit").because(Cause::Weights)
            );
        } else if kv_tokens < self.context || tokens < seqs {
            return Err(Fault::new(FaultKind::Refused, "the KV cache is too small"));
        } else if shards > (tensor / kv_heads).max(1.0) {
            return Err(Fault::new(
                FaultKind::Refused,
                "no KV head has so many copies",
            ));
        } else if seqs as f64 * state_gb > cache_gb {
            let most = Cause::MostSequences((cache_gb / state_gb) as u64);
            return Err(Fault::new(FaultKind::Refused, "there are too few states").because(most));
        }

        let setup = [
            Knob::TensorParallel,
            Knob::DataParallel,
            Knob::DecodeContextParallel,
        ]
        .map(|flag| number(flag, 1));
        let setup = format!(
            "{setup:?} {} {}",
            gpus > 1.0 && candidate.has(Knob::ExpertParallel),
            is_fp8(Knob::Quantization)
        );
        let [reading, computing] = [0, 1].map(|part| {
            let normal =
                |seed| ChaCha8Rng::seed_from_u64(mix(seed, part)).sample::<f64, _>(StandardNormal);
            traits.errors.map_or(1.0, |seed| {
                (ERRORS.0 * normal(seed) + ERRORS.1 * normal(mix(seed, digest(setup.as_bytes()))))
                    .exp()
            })
        });
        let has_drafter = drafts > 0 && !candidate.features().drafts_from_prompt;
        let parallel = either(
            candidate.switch(Knob::ExpertParallel) == Some(true) && gpus > 1.0,
            traits.expert_parallel,
        );
        // Narrow slices of a matrix multiply less well.
        let compute =
            card.compute * gpus.powf(0.93) / either(llm.experts.is_some(), 1.8 * parallel);
        self.started = Started {
            dense_ms: 1e3 * dense_gb / card.bandwidth * reading,
            experts_ms: 1e3 * experts_gb / card.bandwidth * parallel * reading,
            fixed_ms: layers
                * (0.035
                    + 2.0
                        * traits.reduce_ms
                        * gpus.log2().sqrt()
                        * either(card.link < 100.0, 3.0)
                        * either(ranks > 1, 1.6)
                        * either(shards > 1.0, 1.8))
                + 0.7 * f64::from(drafts * u32::from(has_drafter)),
            token_ms: computing * 2.0 * llm.size.1 / compute
                * either(is_fp8(Knob::Quantization), traits.fp8_compute)
                * either(candidate.is_eager(), 1.08),
            link_ms: either(ranks > 1, 0.45 + 0.1 * tensor)
                * 8e-6
                * layers
                * hidden
                * (1.0 - 1.0 / gpus)
                / (card.link * traits.link_efficiency),
            context_ms: 1e3 * token_gb / card.bandwidth
                * either(is_fp8(Knob::KvType), 2.0 * traits.fp8_reading)
                * (1.0 + 0.1 * f64::from(drafts)),
            pair_ms: 6e-7 * layers * heads / gpus / card.compute,
            front_end_ms: traits.front_end_ms
                * (0.4 + 0.6 / number(Knob::StreamInterval, 1) as f64)
                / number(Knob::ApiServers, ranks) as f64,
            largest_graph: graph as u32,
            drafts,
            acceptance: if has_drafter {
                (0.55 + 0.6 * traits.acceptance, 0.85)
            } else {
                (traits.acceptance, 1.0)
            },
            ranks: ranks as u32,
            load_ms: 1e3 * token_gb / 20.0,
            speed: self.noise(self.start_noise),
        };
        let limits = EngineLimits {
            by_priority: false,
            scheduling: candidate.scheduling(),
            max_seqs: (seqs * ranks) as u32,
            max_tokens: (tokens * ranks) as u32,
            kv_tokens: Some(kv_tokens * ranks),
            offloaded_tokens: ranks
                * (1.074 * candidate.setting(Knob::KvOffload).as_f64().unwrap_or(0.0)
                    / token_gb
                    / tensor) as u64,
            ranks: ranks as u32,
            block_size: 64,
            drafts,
            unusual_graph: (graph > usual_graph).then_some(graph as u32),
            long_prefill: candidate
                .number(Knob::LongPrefill)
                .map(|tokens| tokens as u32),
        };
        Ok((90.0 + llm.size.0, limits))
    }

    fn step_s(&mut self, batch: &Batch) -> f64 {
        let (it, layers) = (&self.started, f64::from(self.llm.shape[0]));
        let tokens = batch.prefill_tokens + batch.decodes * (1 + it.drafts);
        // All ranks wait for the busiest.
        let prefilling = batch.prefills.clamp(1, it.ranks);
        let own =
            batch.prefill_tokens / prefilling + batch.decodes.div_ceil(it.ranks) * (1 + it.drafts);
        let is_graphed = own <= it.largest_graph;
        let outside_experts =
            ((1.0 - self.llm.in_experts) * self.llm.size.0 / self.llm.size.1).min(1.0);
        let idle = outside_experts * f64::from((own * it.ranks).saturating_sub(tokens));
        let padded = f64::from(tokens.next_multiple_of(if is_graphed { 8 } else { 64 }));
        let touched = self.llm.experts.map_or(0.0, |(all, active)| {
            1.0 - (-0.6 * padded * f64::from(active) / f64::from(all)).exp()
        });
        let (reading, computing) = (
            it.dense_ms + touched * it.experts_ms,
            it.token_ms * (padded + idle),
        );
        let attention = it.context_ms * batch.context_tokens as f64 / f64::from(it.ranks)
            + it.pair_ms * batch.attention_pairs as f64 * f64::from(it.ranks)
                / f64::from(prefilling);
        let mut ms = it.fixed_ms
            + reading.hypot(computing)
            + it.link_ms * padded
            + attention
            + 0.006 * f64::from(batch.decodes.div_ceil(it.ranks) * (1 + it.drafts));
        if !is_graphed {
            ms = (ms + 0.1 * layers * self.traits.launch_ms).max(layers * self.traits.launch_ms);
        }
        ms = ms
            .max(it.front_end_ms * f64::from(batch.decodes))
            .max(it.load_ms * f64::from(batch.loaded_tokens))
            * it.speed;
        ms / 1e3 * self.noise(0.04)
    }

    fn accepted_tokens(&mut self) -> u32 {
        let (chance, decay) = self.started.acceptance;
        1 + (0..self.started.drafts)
            .take_while(|place| self.rng.random::<f64>() < chance * decay.powi(*place as i32))
            .count() as u32
    }
}
