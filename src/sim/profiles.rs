//! Step times of real GPUs.

use anyhow::{Result, anyhow};

use super::derived::Derived;
use crate::config::DERIVED;
use crate::domain::Batch;

#[derive(Clone, Debug)]
pub struct Profile {
    pub name: &'static str,
    /// Milliseconds: for each step, prefilled token, decoding sequence and token of context read.
    pub step_ms: [f64; 4],
    /// At a memory utilisation of 0.9, on `gpus` GPUs.
    pub kv_tokens: u64,
    pub kv_bytes_per_token: u64,
    pub gpus: u32,
    pub context: u32,
    /// In place of `step_ms`.
    pub(super) derived: Option<Derived>,
}

/// Fitted to the mean TPOT of public measurements: Llama-3.1-8B on an H100 (llm-inferno/model-trainer), and
/// Llama-3.1-70B in FP8 on four (ai-dynamo/aiconfigurator).
const PROFILES: [Profile; 2] = [
    Profile {
        name: "h100-8b",
        step_ms: [6.6, 0.0215, 0.025, 4.5e-5],
        kv_tokens: 467_000,
        kv_bytes_per_token: 131_072,
        gpus: 1,
        context: 131_072,
        derived: None,
    },
    Profile {
        name: "h100x4-70b",
        step_ms: [11.0, 0.045, 0.055, 2.8e-5],
        kv_tokens: 660_000,
        kv_bytes_per_token: 81_920,
        gpus: 4,
        context: 131_072,
        derived: None,
    },
];

impl Profile {
    pub fn named(name: &str) -> Result<Profile> {
        let name = if ["h100-70b", "4xh100-70b"].contains(&name) {
            PROFILES[1].name
        } else {
            name
        };
        let known = || PROFILES.map(|profile| profile.name).join(" and ");
        PROFILES
            .into_iter()
            .find(|profile| profile.name == name)
            .ok_or_else(|| anyhow!("the simulator has no profile `{name}`; it has {}, and `{DERIVED}` for your own model", known()))
    }

    pub(super) fn derived(derived: Derived, context: u32) -> Profile {
        Profile {
            name: DERIVED,
            context,
            derived: Some(derived),
            ..PROFILES[0].clone()
        }
    }

    /// The tokens that a decoding sequence gains in a step. `draw` gives numbers from 0 to 1.
    pub(super) fn accepted_tokens(&self, mut draw: impl FnMut() -> f64) -> u32 {
        let chances = self.derived.iter().flat_map(|derived| &derived.acceptance);
        1 + chances.take_while(|chance| draw() < **chance).count() as u32
    }

    pub fn step_s(&self, batch: &Batch) -> f64 {
        if let Some(derived) = &self.derived {
            return derived.step_s(batch);
        }
        let work = [
            1.0,
            batch.prefill_tokens.into(),
            batch.decodes.into(),
            batch.context_tokens as f64,
        ];
        self.step_ms
            .iter()
            .zip(work)
            .map(|(ms, amount)| ms * amount)
            .sum::<f64>()
            / 1e3
    }
}
