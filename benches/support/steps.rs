//! Step times from tables that others measured on GPUs.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use servetune::domain::Batch;

use super::median;

#[derive(Deserialize)]
struct Step {
    prefill_tokens: f64,
    prefill_context_tokens: f64,
    decode_seqs: f64,
    context_tokens: f64,
    step_ms: f64,
}

impl Step {
    fn tokens(&self) -> f64 {
        self.prefill_tokens + self.decode_seqs
    }

    /// Tokens of context read, and pairs attended to.
    fn attention(&self) -> [f64; 2] {
        [
            self.context_tokens,
            self.prefill_tokens * (self.prefill_context_tokens + self.prefill_tokens / 2.0),
        ]
    }
}

/// A table has only some shapes. Between them, attention is taken as linear, and the rest of a step follows the
/// table's own curve over its tokens, with all its bends and cliffs.
#[derive(Debug)]
pub struct StepTable {
    pub most_decodes: u32,
    /// Tokens and milliseconds, for steps without a prefill and with one.
    curves: [Vec<(f64, f64)>; 2],
    attention_ms: [f64; 2],
}

impl StepTable {
    pub fn read(path: &Path) -> StepTable {
        let steps: Vec<Step> = csv::Reader::from_path(path)
            .unwrap()
            .into_deserialize()
            .map(Result::unwrap)
            .collect();
        let mut table = StepTable {
            most_decodes: steps
                .iter()
                .map(|step| step.decode_seqs as u32)
                .max()
                .unwrap(),
            curves: Default::default(),
            attention_ms: [0.0; 2],
        };
        // Backfitting by medians, so that a stall in the table does not bend it.
        for _ in 0..30 {
            table.curves = [false, true].map(|prefills| table.curve(&steps, prefills));
            for axis in 0..2 {
                let large = median(steps.iter().map(|step| step.attention()[axis]));
                let misfits = steps
                    .iter()
                    .filter(|step| step.attention()[axis] > large)
                    .map(|step| {
                        let modelled =
                            table.ms(step.prefill_tokens > 0.0, step.tokens(), step.attention());
                        (step.step_ms - modelled) / step.attention()[axis]
                    });
                table.attention_ms[axis] = (table.attention_ms[axis] + median(misfits)).max(0.0);
            }
        }
        table
    }

    fn curve(&self, steps: &[Step], prefills: bool) -> Vec<(f64, f64)> {
        let mut bins: BTreeMap<i32, Vec<&Step>> = BTreeMap::new();
        for step in steps
            .iter()
            .filter(|step| (step.prefill_tokens > 0.0) == prefills)
        {
            bins.entry((2.0 * step.tokens().log2()).ceil() as i32)
                .or_default()
                .push(step);
        }
        let point = |bin: &Vec<&Step>| {
            (
                median(bin.iter().map(|step| step.tokens())),
                median(
                    bin.iter()
                        .map(|step| step.step_ms - self.attending_ms(step.attention())),
                ),
            )
        };
        bins.values().map(point).collect()
    }

    fn attending_ms(&self, [context, pairs]: [f64; 2]) -> f64 {
        self.attention_ms[0] * context + self.attention_ms[1] * pairs
    }

    fn ms(&self, prefills: bool, tokens: f64, attention: [f64; 2]) -> f64 {
        let curve = &self.curves[usize::from(prefills)];
        let above = curve.partition_point(|point| point.0 < tokens);
        let rest = match (curve.get(above.wrapping_sub(1)), curve.get(above)) {
            (Some(low), Some(high)) => {
                low.1 + (high.1 - low.1) * (tokens - low.0) / (high.0 - low.0)
            }
            (Some(last), None) => last.1 * tokens / last.0,
            (None, _) => curve[0].1,
        };
        rest + self.attending_ms(attention)
    }

    pub fn step_ms(&self, batch: &Batch) -> f64 {
        let tokens = f64::from(batch.prefill_tokens + batch.decodes);
        self.ms(
            batch.prefill_tokens > 0,
            tokens,
            [batch.context_tokens as f64, batch.attention_pairs as f64],
        )
    }
}
