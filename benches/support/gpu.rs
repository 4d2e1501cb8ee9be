//! A GPU whose step time has a form that the performance model does not share: a roofline knee, padding, a CUDA-graph cliff that
//! depends on both swept flags, noise and rare stalls.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use servetune::domain::Batch;
use servetune::domain::{Candidate, EngineLimits, EngineName, Fault, uniform};
use servetune::sim::Hardware;

use super::steps::StepTable;
use servetune::engine::Knob;

/// A stretch in which one of a run's servers is slow. Times count the seconds for which it has been busy.
#[derive(Clone, Copy, Debug)]
pub struct Spell {
    pub server: u64,
    pub from_s: f64,
    pub length_s: f64,
    pub slowdown: f64,
}

/// Times are milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub start_s: f64,
    /// Reading the weights, which a step cannot beat however small it is.
    pub weights_ms: f64,
    pub per_token_ms: f64,
    /// How sharply the step turns from reading weights to computing: 1 is their sum, and infinity their maximum.
    pub knee: f64,
    pub per_context_token_ms: f64,
    pub per_attention_pair_ms: f64,
    pub per_sampled_ms: f64,
    /// Launching kernels one by one, for a batch larger than the largest graph.
    pub eager_ms: f64,
    pub kv_tokens: u64,
    /// The chance that each of three drafted tokens is accepted; 0 without speculation.
    pub acceptance: f64,
    /// Scales every step: 1.1 is a machine 10% slower.
    pub slowdown: f64,
    /// The deviation of a step's time, and of one start's speed from the next.
    pub step_noise: f64,
    /// The same for the part of a step that prefills, and for the part that decodes.
    pub part_slowdowns: (f64, f64),
    pub start_noise: f64,
    pub stall_every_s: f64,
    pub transparent: bool,
    pub by_priority: bool,
    /// The one whose scheduler runs on it.
    pub engine: EngineName,
    /// The deviation of its speed, which wanders with a memory of `drift_s`.
    pub drift: f64,
    pub drift_s: f64,
    pub spell: Option<Spell>,
    /// It runs at half speed for so many seconds in every so many.
    pub half_speed: Option<(f64, f64)>,
    /// The share of a mixture's experts that one token reads. 1 for a dense model.
    pub active_experts: f64,
    /// The host prepares a step while the one before it runs, and takes this long for each sequence.
    pub host_ms_per_sequence: f64,
    /// A batch beyond the graphs is padded to a multiple of this.
    pub tile: u32,
    /// The median and the log-deviation of the length at which the model stops by itself.
    pub stops_at: Option<(f64, f64)>,
    /// With this many requests open, it answers 429.
    pub most_open: usize,
    /// With this many requests open, it cuts new answers to a quarter.
    pub hurries_at: usize,
    /// Measured step times, in place of the formula.
    pub table: Option<&'static StepTable>,
}

pub const LLAMA_8B: Model = Model {
    start_s: 60.0,
    weights_ms: 6.6,
    per_token_ms: 0.0215,
    knee: 3.0,
    per_context_token_ms: 4.5e-5,
    per_attention_pair_ms: 6e-7,
    per_sampled_ms: 0.015,
    eager_ms: 3.0,
    kv_tokens: 467_000,
    acceptance: 0.0,
    slowdown: 1.0,
    step_noise: 0.04,
    part_slowdowns: (1.0, 1.0),
    start_noise: 0.003,
    stall_every_s: 120.0,
    transparent: true,
    by_priority: false,
    engine: EngineName::Vllm,
    drift: 0.0,
    drift_s: 60.0,
    spell: None,
    half_speed: None,
    active_experts: 1.0,
    host_ms_per_sequence: 0.0,
    tile: 128,
    stops_at: None,
    most_open: usize::MAX,
    hurries_at: usize::MAX,
    table: None,
};

pub const LLAMA_70B: Model = Model {
    start_s: 150.0,
    weights_ms: 11.0,
    per_token_ms: 0.045,
    per_context_token_ms: 2.8e-5,
    per_sampled_ms: 0.03,
    eager_ms: 25.0,
    kv_tokens: 660_000,
    ..LLAMA_8B
};

/// A large model on a small GPU.
pub const SLOW: Model = Model {
    start_s: 150.0,
    weights_ms: 38.0,
    per_token_ms: 0.42,
    per_context_token_ms: 3e-4,
    per_attention_pair_ms: 1e-5,
    per_sampled_ms: 0.1,
    eager_ms: 120.0,
    kv_tokens: 40_000,
    ..LLAMA_8B
};

const DRAFTS: u32 = 3;

pub struct Gpu {
    model: Model,
    largest_graph: u32,
    speed: f64,
    rng: ChaCha8Rng,
    busy_s: f64,
    /// How far it was into its period of `half_speed` when it started.
    phase: f64,
    /// The drift's present factor, and when it was last moved.
    wander: (f64, f64),
}

impl Gpu {
    pub fn new(model: Model, seed: u64) -> Gpu {
        Gpu {
            model,
            largest_graph: 0,
            speed: 1.0,
            busy_s: 0.0,
            phase: uniform(seed, 0),
            wander: (1.0, f64::NEG_INFINITY),
            rng: ChaCha8Rng::seed_from_u64(seed),
        }
    }

    /// The factor by which drift and the spell stretch a step that begins now.
    fn stretch(&mut self) -> f64 {
        let since_s = self.busy_s - self.wander.1;
        if self.model.drift > 0.0 && since_s > 0.25 {
            let kept = (-since_s / self.model.drift_s).exp();
            let fresh = self.noise(self.model.drift * (1.0 - kept * kept).sqrt());
            self.wander = (self.wander.0.powf(kept) * fresh, self.busy_s);
        }
        if let Some((length_s, every_s)) = self.model.half_speed
            && (self.busy_s + self.phase * every_s) % every_s < length_s
        {
            return 2.0 * self.wander.0;
        }
        match self.model.spell {
            Some(spell) if (0.0..spell.length_s).contains(&(self.busy_s - spell.from_s)) => {
                spell.slowdown * self.wander.0
            }
            _ => self.wander.0,
        }
    }

    fn formula_ms(&self, batch: &Batch) -> f64 {
        let model = &self.model;
        let tokens = batch.prefill_tokens
            + batch.decodes
                * if model.acceptance > 0.0 {
                    1 + DRAFTS
                } else {
                    1
                };
        let graphed = tokens <= self.largest_graph;
        let padded = match tokens {
            _ if !graphed => tokens.next_multiple_of(model.tile),
            0..=4 => tokens.next_power_of_two(),
            5..=256 => tokens.next_multiple_of(8),
            _ => tokens.next_multiple_of(16),
        };
        let read = 1.0 - (1.0 - model.active_experts).powi(padded as i32);
        let roofline = ((read * model.weights_ms).powf(model.knee)
            + (model.per_token_ms * f64::from(padded)).powf(model.knee))
        .powf(1.0 / model.knee);
        let attention = model.per_context_token_ms * batch.context_tokens as f64
            + model.per_attention_pair_ms * batch.attention_pairs as f64;
        let sequences = f64::from(batch.decodes);
        let device = roofline
            + attention
            + model.per_sampled_ms * sequences
            + if graphed { 0.0 } else { model.eager_ms };
        device.max(model.host_ms_per_sequence * (20.0 + sequences))
    }

    fn noise(&mut self, deviation: f64) -> f64 {
        (deviation * self.rng.sample::<f64, _>(StandardNormal)).exp()
    }
}

impl Hardware for Gpu {
    fn start(&mut self, candidate: &Candidate) -> Result<(f64, EngineLimits), Fault> {
        let limit = |flag, default| candidate.number(flag).unwrap_or(default) as u32;
        let (max_seqs, max_tokens) = (limit(Knob::MaxSeqs, 256), limit(Knob::MaxTokens, 2048));
        let drafts = if self.model.acceptance > 0.0 {
            DRAFTS
        } else {
            0
        };
        self.largest_graph = (2 * max_seqs * (1 + drafts)).min(512).min(max_tokens);
        // A flag that the performance model knows nothing about.
        let tuned = if candidate
            .flags
            .get("kv-cache-dtype")
            .is_some_and(|dtype| dtype == "fp8")
        {
            0.9
        } else {
            1.0
        };
        self.speed = tuned * self.model.slowdown * self.noise(self.model.start_noise)
            / f64::from(candidate.gpus()).powf(0.7);
        // Buffers for larger limits come out of the KV cache.
        let kv_tokens = self.model.kv_tokens
            - (self.model.kv_tokens / 4).min(u64::from(max_tokens + 4 * max_seqs));
        Ok((
            self.model.start_s,
            EngineLimits {
                max_seqs,
                max_tokens,
                kv_tokens: Some(kv_tokens),
                block_size: 64,
                by_priority: self.model.by_priority,
                scheduling: match self.model.stops_at {
                    Some(_) => candidate.scheduling().with_open_answers(),
                    None => candidate.scheduling(),
                },
                ..EngineLimits::default()
            },
        ))
    }

    fn step_s(&mut self, batch: &Batch) -> f64 {
        let model = self.model;
        let ms = model
            .table
            .map_or_else(|| self.formula_ms(batch), |table| table.step_ms(batch));
        let prefilling = f64::from(batch.prefill_tokens)
            / f64::from(batch.prefill_tokens + batch.decodes).max(1.0);
        let ms = ms
            * (prefilling * model.part_slowdowns.0 + (1.0 - prefilling) * model.part_slowdowns.1);
        let seconds = ms / 1e3 * self.speed * self.noise(model.step_noise) * self.stretch();
        self.busy_s += seconds;
        seconds
            + if self.rng.random::<f64>() < seconds / model.stall_every_s {
                self.rng.random_range(0.05..0.15)
            } else {
                0.0
            }
    }

    fn accepted_tokens(&mut self) -> u32 {
        let chance = self.model.acceptance;
        1 + if chance > 0.0 {
            (0..DRAFTS)
                .take_while(|_| self.rng.random::<f64>() < chance)
                .count() as u32
        } else {
            0
        }
    }

    fn answer(&mut self, asked: u32, open: usize) -> Option<u32> {
        let tokens = match self.model.stops_at {
            Some((median, deviation)) => asked.min((median * self.noise(deviation)) as u32),
            None if open >= self.model.hurries_at => asked / 4,
            None => asked,
        };
        (open < self.model.most_open).then_some(tokens.max(1))
    }

    fn is_transparent(&self) -> bool {
        self.model.transparent
    }
}
