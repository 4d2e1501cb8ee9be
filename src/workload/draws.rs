//! A workload as an endless, seeded sequence of requests.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, Gamma};
use rustc_hash::FxHashSet;

use super::budget::TokenBudget;
use super::dataset::{Dataset, Row};
use super::spec::{Api, Arrivals, WorkloadSpec};
use crate::domain::{Load, Purpose, Shape, Traffic, TrialPlan, mix};

/// Requests that stand for the long run.
const LONG_RUN: usize = 100_000;

#[derive(Clone, Debug)]
enum Source {
    Synthetic(TokenBudget),
    Rows(Arc<Dataset>),
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub spec: WorkloadSpec,
    source: Source,
}

/// One request, before it is given words.
#[derive(Clone, Copy, Debug)]
pub struct Drawn {
    pub shape: Shape,
    /// Its arrival time at one request a second.
    pub unit_time: f64,
    /// The leading tokens that come from its group's prefix.
    pub prefix: u32,

    pub row: Option<usize>,
    /// How many times the dataset has been gone through. Each pass gets other words, so that reuse is not a cache hit.
    pub pass: u32,
}

impl Workload {
    pub fn synthetic(spec: WorkloadSpec, context: Option<u32>) -> Result<Workload> {
        let source = Source::Synthetic(TokenBudget::new(&spec, context)?);
        Ok(Workload { spec, source })
    }

    /// The dataset must have been fitted to the context.
    pub fn from_dataset(spec: WorkloadSpec, dataset: Dataset) -> Result<Workload> {
        if let Some(fault) = &dataset.time_fault
            && spec.arrivals == Arrivals::Trace
        {
            anyhow::bail!("`arrivals: trace` cannot replay this dataset: {fault}");
        }
        let timed = dataset
            .rows
            .first()
            .zip(dataset.rows.last())
            .is_some_and(|(first, last)| last.at_s > first.at_s);
        ensure!(
            timed || spec.arrivals != Arrivals::Trace,
            "`arrivals: trace` needs a dataset whose rows have different times; name \
             the time column under `columns`, or use `arrivals: poisson`"
        );
        let has_own_prefixes = dataset
            .rows
            .iter()
            .any(|row| !row.blocks.is_empty() || row.text.is_some());
        ensure!(
            !has_own_prefixes || spec.prefix.of(1000) == 0,
            "this dataset has its own shared prefixes; remove cache-hit-pct"
        );
        Ok(Workload {
            spec,
            source: Source::Rows(Arc::new(dataset)),
        })
    }

    pub fn budget(&self) -> Option<&TokenBudget> {
        if let Source::Synthetic(budget) = &self.source {
            Some(budget)
        } else {
            None
        }
    }

    pub fn dataset(&self) -> Option<&Dataset> {
        if let Source::Rows(dataset) = &self.source {
            Some(dataset)
        } else {
            None
        }
    }

    pub fn api(&self) -> Api {
        self.spec
            .api
            .unwrap_or(if self.dataset().is_some_and(Dataset::is_chat_log) {
                Api::Chat
            } else {
                Api::Completions
            })
    }

    /// Whether its prompts are the dataset's own text.
    pub fn has_text(&self) -> bool {
        self.dataset()
            .is_some_and(|dataset| dataset.rows.iter().any(|row| row.text.is_some()))
    }

    /// The longest prompt, and the most tokens that any request needs of the context.
    pub fn longest(&self) -> (u32, u32) {
        match &self.source {
            Source::Synthetic(budget) => (budget.input.1, budget.longest()),
            Source::Rows(dataset) => dataset.rows.iter().fold((0, 0), |most, row| {
                (most.0.max(row.input), most.1.max(row.input + row.output))
            }),
        }
    }

    /// Why it does not fit a context.
    pub fn misfit(&self, context: u32) -> Option<String> {
        let needed = self.longest().1;
        match self.budget() {
            Some(budget) => budget.misfit(context),
            None => (needed > context).then(|| {
                format!(
                    "the dataset has requests of {needed} tokens, more than the context \
                     of {context}; set max-model-len so that they are left out"
                )
            }),
        }
    }

    /// The output length for a request that is not measured. The server refuses less than the body's `min_tokens`.
    pub fn short_output(&self, wanted: u32) -> u32 {
        let least = self
            .spec
            .extra_body
            .get("min_tokens")
            .and_then(serde_json::Value::as_u64)
            .unwrap_or(0);
        wanted.max(least.min(u32::MAX.into()) as u32)
    }

    /// The requests of a trial. A warm-up's are kept short: it is the prompts and the batch sizes that warm a server.
    pub fn trial_draws(&self, plan: &TrialPlan) -> impl Iterator<Item = Drawn> + Send + use<> {
        let ramp = plan
            .load
            .rate()
            .map_or(0, |rate| (rate * plan.ramp_s) as usize);
        let brief = plan.purpose == Purpose::WarmUp && matches!(plan.load, Load::Users(_));
        let longest = if brief {
            self.short_output(8)
        } else {
            u32::MAX
        };
        let draws = self.draws(
            plan.seed,
            plan.send_exactly
                .unwrap_or(plan.min_requests.saturating_add(ramp)),
        );
        draws
            .take(plan.send_exactly.unwrap_or(usize::MAX))
            .map(move |mut drawn| {
                drawn.shape.output = drawn.shape.output.min(longest);
                drawn
            })
    }

    /// One request for each group, which puts its prefix in the cache. Groups that a cache of `kv_tokens` would lose
    /// again before the trial are left out.
    pub fn primers(&self, kv_tokens: Option<u64>) -> Vec<Drawn> {
        let longest = self.longest().0;
        let prefix = self.spec.prefix.of(longest);
        let shape = Shape {
            input: longest,
            output: self.short_output(1),
            shared: 0,
            group: 0,
        };
        let groups = if prefix == 0 {
            0
        } else {
            self.spec.prefix_groups
        };
        let kept = kv_tokens.map_or(groups, |tokens| {
            (tokens / u64::from(longest.max(1))).min(groups.into()) as u32
        });
        (groups - kept..groups)
            .map(|group| Drawn {
                shape: Shape { group, ..shape },
                unit_time: 0.0,
                prefix,
                row: None,
                pass: 0,
            })
            .collect()
    }

    /// With `pinned` = n, the first n gaps are scaled so that the nth request leaves at exactly n.
    pub fn draws(&self, seed: u64, pinned: usize) -> impl Iterator<Item = Drawn> + Send + use<> {
        let raw_span = Draws::new(self, seed, false)
            .take(pinned)
            .last()
            .map_or(0.0, |drawn| drawn.unit_time);
        let scale = if raw_span > 0.0 {
            pinned as f64 / raw_span
        } else {
            1.0
        };
        Draws::new(self, seed, true).map(move |drawn| {
            let time = drawn.unit_time;
            Drawn {
                unit_time: time.min(raw_span) * scale + (time - raw_span).max(0.0),
                ..drawn
            }
        })
    }

    /// The same for every seed, so that forecasts can be compared from night to night.
    pub fn long_run(&self) -> Traffic {
        let (shapes, unit_times) = self
            .draws(0x7717, LONG_RUN)
            .take(LONG_RUN)
            .map(|drawn| (drawn.shape, drawn.unit_time))
            .unzip();
        let mut traffic = Traffic { shapes, unit_times };
        if self.spec.arrivals != Arrivals::Trace {
            // Quick forecasts use only the beginning, whose rate must not be off by chance.
            let (mut raw_start, mut start) = (0.0, 0.0);
            for times in traffic.unit_times.chunks_mut(LONG_RUN / 25) {
                let (raw_end, span) = (times[times.len() - 1], times.len() as f64);
                times.iter_mut().for_each(|time| {
                    *time = start + span * (*time - raw_start) / (raw_end - raw_start)
                });
                (raw_start, start) = (raw_end, start + span);
            }
        }
        traffic
    }
}

struct Draws {
    workload: Workload,
    lengths: ChaCha8Rng,
    gaps: ChaCha8Rng,
    gamma: Option<Gamma<f64>>,
    time: f64,
    /// The rows in the order of this pass, where their order in the file means nothing.
    shuffled: Option<Vec<u32>>,
    first_row: usize,
    count: usize,
    /// Prefix blocks met in this pass, if sharing is being followed.
    seen: Option<FxHashSet<u64>>,
}

impl Draws {
    fn new(workload: &Workload, seed: u64, follow_sharing: bool) -> Draws {
        let mut lengths = ChaCha8Rng::seed_from_u64(mix(seed, 1));
        let rows = workload.dataset().map_or(&[][..], |dataset| &dataset.rows);
        let ordered = workload.spec.arrivals == Arrivals::Trace
            || rows
                .iter()
                .any(|row| !row.blocks.is_empty() && row.text.is_none());
        let gamma = if let Arrivals::Gamma(shape) = workload.spec.arrivals {
            Gamma::new(shape, 1.0 / shape).ok()
        } else {
            None
        };
        Draws {
            workload: workload.clone(),
            first_row: if ordered {
                lengths.random_range(0..rows.len().max(1))
            } else {
                0
            },
            shuffled: (!ordered).then(|| (0..rows.len() as u32).collect()),
            lengths,
            gaps: ChaCha8Rng::seed_from_u64(mix(seed, 2)),
            gamma,
            time: 0.0,
            count: 0,
            seen: follow_sharing.then(FxHashSet::default),
        }
    }

    fn next_row(&mut self, rows: &[Row]) -> (usize, u32) {
        let place = self.count % rows.len();
        if place == 0 {
            self.shuffled
                .iter_mut()
                .for_each(|order| order.shuffle(&mut self.lengths));
            self.seen.iter_mut().for_each(FxHashSet::clear);
        }
        let index = self
            .shuffled
            .as_ref()
            .map_or((self.first_row + place) % rows.len(), |order| {
                order[place] as usize
            });
        let row = &rows[index];
        let hits = self.seen.as_mut().map_or(0, |seen| {
            let hits = row
                .blocks
                .iter()
                .take_while(|block| seen.contains(block))
                .count();
            seen.extend(&row.blocks[hits..]);
            hits
        });
        (
            index,
            ((hits as f32 * row.block_tokens) as u32).min(row.input),
        )
    }
}

impl Iterator for Draws {
    type Item = Drawn;

    fn next(&mut self) -> Option<Drawn> {
        let mut gap = self.gamma.map_or(1.0, |gamma| gamma.sample(&mut self.gaps));
        let (input, output, shared, row, pass) = match self.workload.source.clone() {
            Source::Synthetic(TokenBudget { input, output, .. }) => (
                self.lengths.random_range(input.0..=input.1),
                self.lengths.random_range(output.0..=output.1),
                0,
                None,
                0,
            ),
            Source::Rows(dataset) => {
                let rows = &dataset.rows;
                let (index, shared) = self.next_row(rows);
                if self.workload.spec.arrivals == Arrivals::Trace && index > 0 {
                    let mean_gap =
                        (rows[rows.len() - 1].at_s - rows[0].at_s) / (rows.len() - 1) as f64;
                    gap = (rows[index].at_s - rows[index - 1].at_s) / mean_gap;
                }
                (
                    rows[index].input,
                    rows[index].output,
                    shared,
                    Some(index),
                    (self.count / rows.len()) as u32,
                )
            }
        };
        self.time += gap;
        self.count += 1;
        let prefix = self.workload.spec.prefix.of(input);
        let group = self
            .lengths
            .random_range(0..self.workload.spec.prefix_groups);
        Some(Drawn {
            shape: Shape {
                input,
                output,
                shared: shared.max(prefix),
                group,
            },
            unit_time: self.time,
            prefix,
            row,
            pass,
        })
    }
}
