//! A workload as an endless, seeded sequence of callers.

use std::ops::Range;

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, Gamma};
use rustc_hash::FxHashMap;

use super::budget::TokenBudget;
use super::caller::Drawn;
use super::dataset::{Dataset, Row};
use super::fitted::Workload;
use super::length::{Length, pick};
use super::spec::Arrivals;
use crate::domain::{FleetShare, Traffic, mix};

/// Requests that stand for the long run.
const LONG_RUN: usize = 100_000;

impl Workload {
    /// The turns of each caller that reaches the server. With `pinned` = n, the first gaps are scaled so that the nth
    /// request's caller comes at n. `fleet` comes with the time that another replica takes to answer.
    pub fn draws(
        &self,
        seed: u64,
        pinned: usize,
        fleet: Option<(FleetShare, f64)>,
    ) -> impl Iterator<Item = Vec<Drawn>> + Send + use<> {
        let callers = |follow_sharing| {
            let workload = self.clone();
            Draws::new(self, seed, follow_sharing)
                .zip(0..)
                .filter_map(move |(turns, number)| match fleet {
                    Some((own, latency_s)) => {
                        workload.routed(turns, own, mix(seed, number), latency_s)
                    }
                    None => Some(turns),
                })
        };
        let raw = callers(false).flatten().filter(|drawn| !drawn.is_elsewhere);
        let raw_span = raw.take(pinned).last().map_or(0.0, |drawn| drawn.unit_time);
        let scale = if raw_span > 0.0 {
            pinned as f64 / raw_span
        } else {
            1.0
        };
        callers(true).map(move |mut turns| {
            for Drawn {
                unit_time: time, ..
            } in &mut turns
            {
                *time = time.min(raw_span) * scale + (*time - raw_span).max(0.0);
            }
            turns
        })
    }

    /// A caller's turns up to the last that reaches the server, if any does.
    fn routed(
        &self,
        mut turns: Vec<Drawn>,
        own: FleetShare,
        caller: u64,
        latency_s: f64,
    ) -> Option<Vec<Drawn>> {
        let visits: Vec<_> = own
            .visits(caller, turns.iter().map(|drawn| drawn.shape), latency_s)
            .collect();
        turns.truncate(visits.last()?.0 + 1);
        for drawn in &mut turns {
            drawn.is_elsewhere = true;
        }
        for (turn, shape) in visits {
            let drawn = &mut turns[turn];
            drawn.elsewhere_s = (shape.pause_s - drawn.shape.pause_s).max(0.0);
            (drawn.shape, drawn.is_elsewhere) = (shape, false);
        }
        for drawn in &mut turns {
            drawn.unit_time *= own.share;
            drawn.shape.group = self.class_of(drawn).group_in(own, drawn.shape.group);
        }
        Some(turns)
    }

    /// A request for trying a server.
    pub fn sample(&self) -> Drawn {
        Draws::new(self, 0, false)
            .flatten()
            .next()
            .unwrap_or_default()
    }

    /// The same for every seed, so that forecasts can be compared from night to night.
    pub fn long_run(&self) -> Traffic {
        let (shapes, unit_times) = self
            .draws(0x7717, LONG_RUN, None)
            .flatten()
            .take(LONG_RUN)
            .map(|drawn| (drawn.shape, drawn.unit_time))
            .unzip();
        let mut traffic = Traffic { shapes, unit_times };
        if self.spec.arrivals != Arrivals::Trace {
            traffic.even_out();
        }
        traffic
    }
}

struct Draws {
    classes: Vec<ClassDraws>,
    /// How often each class's callers come, at one request a second.
    frequencies: Vec<f64>,
    choices: ChaCha8Rng,
    gaps: ChaCha8Rng,
    gamma: Option<Gamma<f64>>,
    time: f64,
    count: u32,
}

impl Draws {
    fn new(workload: &Workload, seed: u64, follow_sharing: bool) -> Draws {
        let seeds = (0..).map(|class| {
            if class == 0 {
                seed
            } else {
                mix(seed, 3 + class)
            }
        });
        let classes: Vec<ClassDraws> = workload
            .classes()
            .iter()
            .zip(seeds)
            .map(|(class, seed)| ClassDraws::new(class, seed, follow_sharing))
            .collect();
        let shares = workload
            .spec
            .mix
            .iter()
            .map(|class| class.share)
            .chain([1.0]);
        Draws {
            frequencies: classes
                .iter()
                .zip(shares)
                .map(|(class, share)| share / class.mean_turns())
                .collect(),
            classes,
            choices: ChaCha8Rng::seed_from_u64(mix(seed, 3)),
            gaps: ChaCha8Rng::seed_from_u64(mix(seed, 2)),
            gamma: match workload.spec.arrivals {
                Arrivals::Gamma(shape) => Gamma::new(shape, 1.0 / shape).ok(),
                Arrivals::Constant | Arrivals::Trace => None,
            },
            time: 0.0,
            count: 0,
        }
    }
}

impl Iterator for Draws {
    type Item = Vec<Drawn>;

    fn next(&mut self) -> Option<Vec<Drawn>> {
        let class =
            &mut self.classes[pick(self.frequencies.iter().copied(), self.choices.random())];
        let (mut turns, recorded_gap) = class.next(self.choices.random());
        let gap = self.gamma.map_or(1.0, |gamma| gamma.sample(&mut self.gaps));
        self.time += recorded_gap.unwrap_or(gap) / self.frequencies.iter().sum::<f64>();
        self.count += 1;
        for drawn in &mut turns {
            drawn.unit_time = self.time;
            drawn.shape.conversation = if class.converses { self.count } else { 0 };
        }
        Some(turns)
    }
}

struct ClassDraws {
    workload: Workload,
    converses: bool,
    lengths: ChaCha8Rng,
    /// The first row of each of a dataset's callers, in the order of this pass.
    openers: Vec<u32>,
    /// Where to begin, if their order in the file means something.
    first: Option<usize>,
    count: usize,
    /// Prefix blocks met in this pass, each with the caller that had it first, if sharing is being followed.
    seen: Option<FxHashMap<u64, u32>>,
}

fn draw(length: &Length, rng: &mut ChaCha8Rng) -> Option<u32> {
    let (low, high) = length.range(|| rng.random())?;
    Some(rng.random_range(low..=high))
}

/// `previous` with more input, and another answer.
fn next_turn(previous: Drawn, (input, output): (u32, u32), pause_s: f32) -> Drawn {
    let mut next = previous;
    let with_answer = previous.shape.input + previous.shape.output;
    // An answer that comes back shorter, as without its reasoning, is not the one in the cache.
    next.shape.history = if input >= with_answer {
        with_answer
    } else {
        input.min(previous.shape.input)
    };
    (next.shape.input, next.shape.output, next.shape.pause_s) = (input, output, pause_s);
    next
}

impl ClassDraws {
    fn new(workload: &Workload, seed: u64, follow_sharing: bool) -> ClassDraws {
        let mut lengths = ChaCha8Rng::seed_from_u64(mix(seed, 1));
        let openers = workload.dataset().map(Dataset::openers).unwrap_or_default();
        let is_ordered = workload.spec.arrivals == Arrivals::Trace
            || workload.dataset().is_some_and(Dataset::has_bare_blocks);
        ClassDraws {
            workload: workload.clone(),
            converses: workload.has_conversations(),
            first: if workload.spec.in_order {
                Some(0)
            } else {
                is_ordered.then(|| lengths.random_range(0..openers.len().max(1)))
            },
            openers,
            lengths,
            count: 0,
            seen: follow_sharing.then(FxHashMap::default),
        }
    }

    fn mean_turns(&self) -> f64 {
        match self.workload.dataset() {
            Some(dataset) => dataset.rows.len() as f64 / self.openers.len() as f64,
            None => self
                .workload
                .spec
                .conversations
                .as_ref()
                .and_then(|it| it.turns.as_ref()?.0.mean())
                .unwrap_or(1.0),
        }
    }

    /// A caller's turns, and under a replay the gap before it, where the mean gap is 1. `luck` chooses its adapter.
    fn next(&mut self, luck: f64) -> (Vec<Drawn>, Option<f64>) {
        let spec = &self.workload.spec;
        let adapter = if spec.round_robin {
            self.count % spec.adapters.len().max(1)
        } else {
            pick(spec.adapters.iter().map(|(_, share)| *share), luck)
        };
        let drawn = match self.workload.budget() {
            Some(budget) => (self.synthetic(*budget, adapter), None),
            None => self.recorded(adapter),
        };
        self.count += 1;
        drawn
    }

    fn synthetic(&mut self, budget: TokenBudget, adapter: usize) -> Vec<Drawn> {
        let (spec, rng) = (&self.workload.spec, &mut self.lengths);
        let output = |rng: &mut ChaCha8Rng| {
            spec.output
                .as_ref()
                .and_then(|length| draw(length, rng))
                .unwrap_or(0)
        };
        let input = spec.input.as_ref().and_then(|length| draw(length, rng));
        let input = input.unwrap_or_else(|| rng.random_range(budget.input.0..=budget.input.1));
        let lengths = (input, output(rng));
        let mut turns =
            vec![
                self.workload
                    .request(lengths, rng.random_range(0..spec.prefix_groups), adapter),
            ];
        if let Some(conversations) = &spec.conversations
            && let Some((count, added)) = &conversations.turns
        {
            for turn in 1..draw(count, rng).unwrap_or(1) as usize {
                let previous = turns[turn - 1];
                let input =
                    previous.shape.input + previous.shape.output + draw(added, rng).unwrap_or(1);
                turns.push(next_turn(
                    previous,
                    (input, output(rng)),
                    conversations.pause_s(rng.random()),
                ));
            }
        }
        turns
    }

    fn recorded(&mut self, adapter: usize) -> (Vec<Drawn>, Option<f64>) {
        let (spec, callers) = (&self.workload.spec, self.openers.len());
        let rows = self
            .workload
            .dataset()
            .map_or(&[][..], |dataset| &dataset.rows);
        if self.count.is_multiple_of(callers) {
            if self.first.is_none() {
                self.openers.shuffle(&mut self.lengths);
            }
            self.seen.iter_mut().for_each(FxHashMap::clear);
        }
        let opener = self.openers[(self.first.unwrap_or(0) + self.count) % callers];
        let group = self.lengths.random_range(0..spec.prefix_groups);
        let mut turns: Vec<Drawn> = Vec::new();
        for index in turns_from(rows, opener as usize) {
            let row = &rows[index];
            let mut drawn = match turns.last() {
                Some(previous) => next_turn(
                    *previous,
                    (row.input, row.output),
                    row.pause_s.unwrap_or(0.0),
                ),
                None => self
                    .workload
                    .request((row.input, row.output), group, adapter)
                    .sharing(row.cached),
            };
            if let Some(seen) = self.seen.as_mut().filter(|_| !row.blocks.is_empty()) {
                let (shared, known) = known_tokens(seen, row, opener, adapter);
                drawn.shape.shared = shared.max(drawn.prefix);
                drawn.shape.history = if turns.is_empty() { 0 } else { known };
            }
            turns.push(Drawn {
                row: Some(index),
                pass: (self.count / callers) as u64,
                ..drawn
            });
        }
        let gap = (spec.arrivals == Arrivals::Trace && opener > 0).then(|| {
            let mean_gap = (rows[rows.len() - 1].at_s - rows[0].at_s) / (callers - 1) as f64;
            (rows[opener as usize].at_s - rows[opener as usize - 1].at_s) / mean_gap
        });
        (turns, gap)
    }
}

fn turns_from(rows: &[Row], opener: usize) -> Range<usize> {
    let later = rows[opener..]
        .windows(2)
        .take_while(|pair| pair[1].follows(&pair[0]));
    opener..opener + 1 + later.count()
}

/// A row's leading tokens that other callers have had, and those that anyone has.
fn known_tokens(
    seen: &mut FxHashMap<u64, u32>,
    row: &Row,
    caller: u32,
    adapter: usize,
) -> (u32, u32) {
    let keys = || row.blocks.iter().map(|block| mix(*block, adapter as u64));
    let owners = || keys().map_while(|key| seen.get(&key));
    let (shared, known) = (
        owners().take_while(|owner| **owner != caller).count(),
        owners().count(),
    );
    for key in keys().skip(known) {
        seen.entry(key).or_insert(caller);
    }
    let tokens = |blocks: usize| ((blocks as f32 * row.block_tokens) as u32).min(row.input);
    (tokens(shared), tokens(known))
}
