//! A candidate before any measurement: the performance model, with its steps timed by the roofline.

use serde::Serialize;

use super::capacity::capacity;
use super::transfer::drafted;
use crate::domain::{Batch, EngineLimits, Fit, StepCost, Timed, Traffic};
use crate::engine::Knob;
use crate::model::{Memory, Room, Speed, acceptance_length};
use crate::performance::{Forecast, Precision, kept_over_ranks, slowed};
use crate::rate::Demand;
use crate::stats::sample::mean;

/// A figure with its 90% interval.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Interval {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

pub struct Prediction {
    pub fit: Fit,
    /// The data-parallel ranks of a dense model have nothing to do with each other, so `fit` is that of one of them.
    pub copies: f64,
    /// The half-width of the 90% interval of its steps' time, as a logarithm.
    pub error: f64,
}

impl Prediction {
    /// The error says why it cannot serve this traffic, or cannot be sized.
    pub fn of(speed: Speed, traffic: &Traffic) -> Result<Prediction, String> {
        let (model, device, mut own) = (speed.model, speed.device, speed.candidate.clone());
        let copies = if model.has_experts() { 1 } else { own.ranks() };
        if copies > 1 {
            own.set(Knob::DataParallel, 1);
        }
        let memory = Memory::of(model, device, &own)?;
        match memory.room {
            Room::Enough => {}
            Room::Doubtful => {
                return Err(format!(
                    "its weights leave too little of each {} for one request",
                    device.name
                ));
            }
            Room::Lacking(reason) => return Err(reason),
        }
        let shapes = || traffic.shapes.iter().take(Precision::Rough as usize);
        let input = mean(shapes().map(|it| it.input.into())).unwrap_or(1.0);
        let output = mean(shapes().map(|it| it.output.into())).unwrap_or(1.0);
        let roofline = Speed {
            candidate: &own,
            ..speed
        }
        .roofline();
        let (seqs, tokens) = own.limits_or(device.default_limits(&own));
        let kv_tokens = memory.tokens_of(model, &own, input + output / 2.0);
        let limits = EngineLimits {
            max_seqs: own.over_ranks(Some(seqs)).unwrap_or(u32::MAX),
            max_tokens: own.over_ranks(Some(tokens)).unwrap_or(u32::MAX),
            // Under a window, a long request takes less room for each token than a usual one.
            kv_tokens: Some(kv_tokens.max(memory.longest_context)),
            offloaded_tokens: model.offloaded_tokens(&own),
            ranks: own.ranks() as u32,
            long_prefill: own.long_prefill(),
            block_size: 16,
            scheduling: own.scheduling(),
            drafts: roofline.drafts as u32,
            ..EngineLimits::default()
        };
        let cost = StepCost {
            decode_step: roofline.step_s(&Batch {
                decodes: 1,
                ..Batch::default()
            }),
            per_context_token: roofline.full.per_context_token_s / roofline.ranks,
            front_end: speed.front_end_s(input),
            ..StepCost::default()
        };
        let mut fit = Fit {
            timed: Timed::ByRoofline(Box::new(roofline), 1.0),
            pipelined: own.switch(Knob::AsyncScheduling) != Some(false),
            ..Fit::new(limits, cost)
        };
        let all_ranks = EngineLimits {
            ranks: speed.candidate.ranks() as u32,
            kv_tokens: limits.kv_tokens.map(|it| it * copies),
            ..limits
        };
        fit.ratios.cache_hits =
            f64::from(own.caches_prefixes()) * kept_over_ranks(traffic, all_ranks);
        fit.background.answers = drafted(&[], acceptance_length(&own, None));
        Ok(Prediction {
            fit,
            copies: copies as f64,
            error: speed.error(),
        })
    }

    /// The replica's, if its steps take e^`slowness` times as long as predicted.
    pub(super) fn capacity_if(&self, demand: &Demand, slowness: f64, near: Option<f64>) -> f64 {
        let demand = &demand.beginning(Precision::Rough as usize);
        let slower = slowed(&self.fit, slowness);
        let fit = Fit {
            cost: slower.cost,
            timed: slower.timed,
            ..self.fit.clone()
        };
        let near = near.unwrap_or_else(|| {
            0.8 * Forecast::new(&demand.slo, &demand.traffic, &fit, Precision::Rough).ceiling(&fit)
        });
        self.copies * capacity(demand, &fit, Precision::Rough, (near, 0.0))
    }

    pub fn rate(&self, demand: &Demand) -> f64 {
        self.capacity_if(demand, 0.0, None)
    }

    /// Around `rate`. Under a tight budget a little speed is a lot of rate, so this can be much wider than `error`.
    pub fn interval(&self, demand: &Demand, rate: f64) -> Interval {
        let [low, high] = [self.error, -self.error].map(|slowness| {
            let near = (rate > 0.0).then(|| rate / self.copies / slowness.exp());
            self.capacity_if(demand, slowness, near)
        });
        Interval {
            value: rate,
            low: low.min(rate),
            high: high.max(rate),
        }
    }
}
