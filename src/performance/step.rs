//! The time of a step, and how it follows each coefficient.

use nalgebra::SVector;

use crate::domain::{Batch, Fit, StepCost, Timed};

pub const COEFFICIENTS: usize = 12;
/// The first coefficients are times, and the rest are shares.
pub const TIMES: usize = 9;
pub const FRONT_END: usize = 8;
/// Tokens in a step. Chosen: on current GPUs compute overtakes reading the weights at a few hundred.
const BENDS: [f64; 2] = [128.0, 384.0];

/// The share of a token's products that its own rank computes; all ranks share the experts. It is 0.4 to 0.7 in today's models.
const OUTSIDE_EXPERTS: f64 = 0.5;

/// Seconds gained for each unit of a coefficient's logarithm. Those of the `TIMES` add up to the whole.
pub type Work = SVector<f64, COEFFICIENTS>;

/// In the order of `Work`.
pub fn coefficients(cost: &mut StepCost) -> [&mut f64; COEFFICIENTS] {
    let [first, second] = &mut cost.early_shares;
    [
        &mut cost.decode_step,
        &mut cost.per_decode_log,
        &mut cost.per_decode,
        &mut cost.per_context_token,
        &mut cost.prefill_step,
        &mut cost.per_prefill_token,
        &mut cost.per_attention_pair,
        &mut cost.ungraphed,
        &mut cost.front_end,
        &mut cost.decode_tokens,
        first,
        second,
    ]
}

/// What one step has to do.
#[derive(Clone, Copy)]
pub struct Step {
    pub prefill_tokens: f64,
    pub attention_pairs: f64,
    /// The busiest data-parallel rank's prefill over the mean of all. A prompt stays on one rank, and the others wait for it.
    pub imbalance: f64,
    pub decodes: f64,
    pub context_tokens: f64,
    /// Of all ranks together.
    pub largest_graph: f64,
}

impl Step {
    #[inline]
    pub fn work(&self, cost: &StepCost) -> Work {
        let mut work = Work::zeros();
        (work[2], work[3]) = (
            cost.per_decode * self.decodes,
            cost.per_context_token * self.context_tokens,
        );
        if self.prefill_tokens == 0.0 {
            (work[0], work[1]) = (
                cost.decode_step,
                cost.per_decode_log * self.decodes.max(1.0).ln(),
            );
            return work;
        }
        let prefill = self.prefill_tokens * (1.0 + OUTSIDE_EXPERTS * (self.imbalance - 1.0));
        let tokens = prefill + cost.decode_tokens * self.decodes;
        let [first, second] = BENDS.map(|bend| tokens.min(bend));
        let early = [
            cost.early_shares[0] * first,
            cost.early_shares[1] * (second - first),
        ]
        .map(|tokens| cost.per_prefill_token * tokens);
        work[4] = cost.prefill_step;
        work[5] = early[0] + early[1] + cost.per_prefill_token * (tokens - second);
        work[6] = cost.per_attention_pair * self.attention_pairs * self.imbalance;
        // No step is quicker than one that only decodes.
        work[0] = (cost.decode_step - work[4] - work[5] - work[6]).max(0.0);
        if self.prefill_tokens * self.imbalance + self.decodes > self.largest_graph {
            work[7] = cost.ungraphed;
        }
        (work[9], work[10], work[11]) = (work[5] * (1.0 - prefill / tokens), early[0], early[1]);
        work
    }

    #[inline]
    pub fn seconds(&self, cost: &StepCost) -> f64 {
        self.work(cost).iter().take(TIMES).sum()
    }

    /// Also where the server has not been measured. The prefilled tokens are `prefills` times those of the largest chunk.
    #[inline]
    pub fn seconds_on(&self, fit: &Fit, prefills: usize) -> f64 {
        let batch = || Batch {
            prefill_tokens: self.prefill_tokens as u32,
            prefills: prefills as u32,
            loaded_tokens: 0,
            decodes: self.decodes as u32,
            context_tokens: self.context_tokens as u64,
            attention_pairs: self.attention_pairs as u64,
        };
        match &fit.timed {
            Timed::ByTrials => self.seconds(&fit.cost),
            Timed::ByAnother(both) => {
                self.seconds(&fit.cost) * both[1].step_s(&batch()) / both[0].step_s(&batch())
            }
            Timed::ByRoofline(roofline, factor) => factor * roofline.step_s(&batch()),
        }
    }
}

/// The same server with every time multiplied by e^`slowness`.
pub fn slowed(fit: &Fit, slowness: f64) -> Fit {
    let mut cost = fit.cost;
    for coefficient in coefficients(&mut cost).into_iter().take(TIMES) {
        *coefficient *= slowness.exp();
    }
    let mut timed = fit.timed.clone();
    if let Timed::ByRoofline(_, factor) = &mut timed {
        *factor *= slowness.exp();
    }
    Fit {
        timed,
        pipelined: fit.pipelined,
        ..Fit::new(fit.limits, cost)
    }
}
