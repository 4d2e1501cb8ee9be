//! What a server's usual steps cost, for telling two nights apart.

use super::Observed;
use super::engine::{Keep, Timing};
use super::step::{Step, coefficients};
use crate::domain::{EngineLimits, Fit, Metric, Shape, StepCost, Traffic};
use crate::stats::sample::{batches, bisect, mean, quantile};

pub struct Pace {
    /// Of the uncached part of a mean prompt, with nothing beside it.
    pub prefill_s: f64,

    /// One step of that prompt, beside the decoding sequences.
    pub mixed_s: f64,
    /// Whether answers have steps that only decode, and what one takes.
    pub decodes: bool,
    pub decode_s: f64,
    pub front_end_s: f64,
}

impl Pace {
    /// On a busy server, after half a step's wait.
    pub fn first_token_s(&self) -> f64 {
        self.front_end_s + self.decode_s / 2.0 + self.prefill_s
    }

    /// `sequences` decode together.
    pub fn of(cost: &StepCost, limits: EngineLimits, traffic: &Traffic, sequences: f64) -> Pace {
        let usual = |tokens: fn(&Shape) -> u32| {
            mean(traffic.shapes.iter().map(|shape| f64::from(tokens(shape)))).unwrap_or(1.0)
        };
        let (input, output) = (usual(|shape| shape.input), usual(|shape| shape.output));
        let new = (input - usual(|shape| shape.shared.max(shape.history))).max(1.0);
        let prefill_steps = (new / f64::from(limits.max_tokens)).ceil();
        let idle = Step {
            prefill_tokens: 0.0,
            attention_pairs: 0.0,
            imbalance: 1.0,
            decodes: 0.0,
            context_tokens: 0.0,
            largest_graph: f64::from(limits.ranks.max(1)) * limits.largest_graph() as f64,
        };
        let chunk = new / prefill_steps;
        let prefill = Step {
            prefill_tokens: chunk,
            attention_pairs: chunk * (input - new / 2.0),
            ..idle
        };
        let decode = Step {
            decodes: sequences,
            context_tokens: sequences * (input + output / 2.0),
            ..idle
        };
        Pace {
            prefill_s: prefill_steps * prefill.seconds(cost),
            mixed_s: Step {
                prefill_tokens: chunk,
                attention_pairs: prefill.attention_pairs,
                ..decode
            }
            .seconds(cost),
            decodes: output > 1.0,
            decode_s: decode.seconds(cost),
            front_end_s: cost.front_end,
        }
    }
}

/// The logarithm of a factor, within about 4 either way and to 0.3%, at which `is_too_slow` turns true.
fn slowness(is_too_slow: impl Fn(f64) -> bool) -> f64 {
    bisect(1.4, 9, is_too_slow)
}

impl Observed {
    /// The same trial several times, each comparing another consecutive part of its requests.
    pub fn parts(&self, count: usize) -> impl Iterator<Item = Observed> {
        let compared: Vec<usize> = self.compared().map(|(id, _)| id).collect();
        let part = |ids: &[usize]| {
            let mut part = self.clone();
            part.timings.fill(None);
            ids.iter()
                .for_each(|id| part.timings[*id] = self.timings[*id]);
            part
        };
        let parts: Vec<Observed> = batches(&compared, count.min(compared.len()))
            .map(part)
            .collect();
        parts.into_iter()
    }

    /// `fit` with its prefill and its decode each scaled until the replay has this trial's TTFT and TPOT. Free
    /// coefficients trade off against each other from fit to fit, and two factors on one form cannot. Beside it is the
    /// logarithm of the one factor for both that gives the trial's E2EL.
    pub fn matching_pace(&self, fit: &Fit) -> (Fit, f64) {
        let scaled = |prefill: f64, decode: f64| {
            let mut fit = super::slowed(fit, 0.0);
            for (coefficient, slowness) in coefficients(&mut fit.cost)
                .into_iter()
                .zip([[decode; 4], [prefill; 4]].concat())
            {
                *coefficient *= slowness.exp();
            }
            fit
        };
        // A short prompt's TTFT says little of prefill.
        let new_tokens = |id: usize| {
            f64::from(
                self.requests[id]
                    .input
                    .saturating_sub(self.requests[id].cached + self.requests[id].history),
            )
        };
        let usual_tokens = mean(self.compared().map(|(id, _)| new_tokens(id)))
            .unwrap_or(0.0)
            .floor();
        let statistic = |metric: Metric, share: f64, timing: &dyn Fn(usize, Timing) -> Timing| {
            let values = self
                .compared()
                .filter(|(id, _)| metric != Metric::Ttft || new_tokens(*id) >= usual_tokens)
                .filter_map(|(id, seen)| {
                    let timing = timing(id, seen);
                    metric.of(timing.ttft, timing.e2el, self.requests[id].output)
                });
            quantile(&mut values.collect::<Vec<_>>(), share)
        };
        let is_above = |fit: Fit, metric: Metric, share: f64| {
            let replay = self.replay_compared(&fit, Keep::Nothing);
            statistic(metric, share, &|id, _| replay.timings[id])
                > statistic(metric, share, &|_, seen| seen)
        };
        // The quicker quarter has hardly queued, so its TTFT is mostly its own prefill.
        let prefill_for =
            |decode: f64| slowness(|prefill| is_above(scaled(prefill, decode), Metric::Ttft, 0.25));
        let decode = match statistic(Metric::Tpot, 0.5, &|_, seen| seen) {
            Some(_) => {
                slowness(|decode| is_above(scaled(prefill_for(decode), decode), Metric::Tpot, 0.5))
            }
            None => 0.0,
        };
        let cost = scaled(prefill_for(decode), decode).cost;
        (
            Fit {
                cost,
                ..fit.clone()
            },
            slowness(|both| is_above(scaled(both, both), Metric::E2el, 0.5)),
        )
    }
}
