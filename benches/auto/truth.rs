//! A deployment's possible candidates, and what each really carries. It uses none of the product's statistics.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use servetune::domain::{
    Candidate, Flags, Limit, Load, Measurement, Metric, Purpose, Slo, Statistic, TrialPlan, mix,
};
use servetune::run::prepare;
use servetune::sim::{Hardware, VirtualEngine};
use servetune::workload::Workload;

use super::support::cases::{growth_s, statistic};
use super::support::deployments::Drawn;
use super::support::machine::Build;
use super::support::{kept, setting};
use servetune::engine::Knob;

/// Every candidate faces the same ones, so their luck cancels. At high rates a run also lasts 40 s, so that settling
/// into a slower mode is not taken for a growing queue.
fn requests(rate: f64) -> usize {
    (40.0 * rate).max(5000.0) as usize
}

pub struct Truth<'a> {
    drawn: &'a Drawn,
    workload: Workload,
    slo: Slo,
    base: Candidate,
    /// Each flag with its values. The candidates are their product.
    pub axes: Vec<(&'static str, Vec<Value>)>,
}

fn axes(drawn: &Drawn, base: &Candidate, slo: &Slo) -> Vec<(&'static str, Vec<Value>)> {
    let it = &drawn.deployment;
    let numbers = |values: &[u32]| values.iter().map(|value| json!(value)).collect::<Vec<_>>();
    let optional = |possible: bool, value: Value| {
        [Value::Null]
            .into_iter()
            .chain(possible.then_some(value))
            .collect()
    };
    let (method, drafts): (&str, &[u32]) = match it.llm.build {
        _ if !it.has_text => ("", &[]),
        Build::Latent => ("mtp", &[1, 2, 3, 4]),
        _ => ("ngram", &[2, 3, 5]),
    };
    let sizes = |most: u32| numbers(&[1, 2, 4, 8][..=most.max(1).ilog2() as usize]);
    vec![
        // The ranks of a dense model are only replicas.
        (
            Knob::DataParallel.key(),
            sizes(it.llm.experts.map_or(1, |_| it.gpus)),
        ),
        (
            Knob::DecodeContextParallel.key(),
            sizes(it.gpus / it.llm.shape[4]),
        ),
        (
            Knob::KvOffload.key(),
            optional(it.cpu_cache_gib.is_some(), json!(it.cpu_cache_gib)),
        ),
        (Knob::TensorParallel.key(), sizes(it.gpus)),
        (
            Knob::Quantization.key(),
            optional(it.allow.contains("weights"), json!("fp8")),
        ),
        (
            Knob::KvType.key(),
            optional(it.allow.contains("kv"), json!("fp8")),
        ),
        (
            Knob::Speculation.key(),
            [Value::Null]
                .into_iter()
                .chain(
                    drafts
                        .iter()
                        .map(|count| json!({"method": method, "num_speculative_tokens": count})),
                )
                .collect(),
        ),
        (
            Knob::ExpertParallel.key(),
            optional(it.llm.experts.is_some(), json!(true)),
        ),
        (
            Knob::LargestGraph.key(),
            vec![Value::Null, json!(1024), json!(2048)],
        ),
        (
            Knob::MaxSeqs.key(),
            numbers(&[4, 6, 8, 12, 16, 32, 64, 128, 256, 512, 1024]),
        ),
        (
            Knob::MaxTokens.key(),
            numbers(&[
                128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 8192, 16_384,
            ]),
        ),
        (
            Knob::LongPrefill.key(),
            vec![
                Value::Null,
                json!(256),
                json!(512),
                json!(1024),
                json!(2048),
            ],
        ),
        // From here on the last value is never worse than another.
        (Knob::ApiServers.key(), numbers(&[1, 2, 4, 8])),
        (
            Knob::StreamInterval.key(),
            optional(!slo.bounds(Metric::Itl), json!(4)),
        ),
        (
            "enforce-eager",
            base.is_eager()
                .then_some(json!(true))
                .into_iter()
                .chain([Value::Null])
                .collect(),
        ),
        (
            Knob::Memory.key(),
            base.flags
                .get(Knob::Memory.key())
                .map_or(vec![Value::Null], |given| {
                    vec![given.clone(), json!(0.95), Value::Null]
                }),
        ),
    ]
}

/// The axes are those of the set-up, then these of the limits, and then those whose best value is known beforehand.
const LIMITS: std::ops::Range<usize> = 8..12;
/// Set-ups are first compared on these places of the graphs, the cap and the tokens in a step.
const COARSE: [&[usize]; 3] = [&[0, 1, 2], &[2, 5, 7, 10], &[2, 4, 6, 8, 11]];
/// Those that come this near the best then get every limit.
const CONTENDING: f64 = 0.93;

impl<'a> Truth<'a> {
    pub fn of(drawn: &'a Drawn) -> Truth<'a> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        let mut prepared = runtime.block_on(prepare(drawn.sweep(&[]), false)).unwrap();
        let (base, slo) = (
            prepared.sweep.candidates.remove(0),
            prepared.sweep.workloads.remove(0).slo,
        );
        Truth {
            drawn,
            workload: prepared.workloads.remove(0).unwrap(),
            axes: axes(drawn, &base, &slo),
            slo,
            base,
        }
    }

    /// `choices` has an index for each axis.
    pub fn candidate(&self, choices: &[usize]) -> Candidate {
        let mut candidate = self.base.clone();
        candidate.flags.extend(
            self.axes
                .iter()
                .zip(choices)
                .map(|((flag, values), choice)| ((*flag).to_owned(), values[*choice].clone())),
        );
        candidate.flags.retain(|_, value| !value.is_null());
        candidate
    }

    /// Every combination of these places on the first axes, with the last value of each axis after them.
    fn product(&self, places: &[Vec<usize>]) -> Vec<Vec<usize>> {
        let mut all = vec![Vec::new()];
        for (axis, (_, values)) in self.axes.iter().enumerate() {
            let own = places.get(axis).cloned().unwrap_or(vec![values.len() - 1]);
            all = all
                .iter()
                .flat_map(|before| own.iter().map(|place| [&before[..], &[*place]].concat()))
                .collect();
        }
        all
    }

    fn every(&self, axes: std::ops::Range<usize>) -> Vec<Vec<usize>> {
        self.axes[axes]
            .iter()
            .map(|(_, values)| (0..values.len()).collect())
            .collect()
    }

    pub fn starts(&self, candidate: &Candidate) -> bool {
        candidate.gpus() <= self.drawn.deployment.gpus
            && self.drawn.machine(0).start(candidate).is_ok()
    }

    /// Those that can start.
    pub fn count(&self) -> usize {
        let all = self.product(&self.every(0..LIMITS.end));
        let others: usize = self.axes[LIMITS.end..]
            .iter()
            .map(|(_, values)| values.len())
            .product();
        others
            * all
                .iter()
                .filter(|it| self.starts(&self.candidate(it)))
                .count()
    }

    /// Whether so many requests have broken a limit, or are waiting, that the rest cannot mend it.
    fn is_lost(&self, so_far: &Measurement, requests: usize) -> bool {
        let is_broken = |limit: &Limit| {
            let Statistic::Percentile(percent) = limit.statistic else {
                return false;
            };
            let answered = so_far.records.iter().filter(|record| record.is_ok());
            let late = answered.filter(|record| {
                record
                    .value(limit.metric)
                    .is_some_and(|value| f64::from(value) > limit.max_s())
            });
            late.count() as f64 > (1.0 - percent / 100.0) * requests as f64
        };
        self.slo.limits.iter().any(is_broken)
    }

    pub fn carries(&self, candidate: &Candidate, rate_per_gpu: f64) -> bool {
        self.carries_at_least(candidate, rate_per_gpu, 0)
    }

    /// The luck of a short run cancels between candidates, but not against a rate that the product has stated.
    pub fn carries_for_long(&self, candidate: &Candidate, rate_per_gpu: f64) -> bool {
        self.carries_at_least(candidate, rate_per_gpu, 100_000)
    }

    fn carries_at_least(&self, candidate: &Candidate, rate_per_gpu: f64, fewest: usize) -> bool {
        let (mut machine, rate) = (
            self.drawn.machine(0),
            rate_per_gpu * f64::from(candidate.gpus()),
        );
        machine.start_noise = 0.0;
        let (Ok((_, limits)), true) = (machine.start(candidate), self.starts(candidate)) else {
            return false;
        };
        // Conversations take minutes to fill a cache.
        let requests = requests(rate).max(fewest)
            * if self.workload.has_conversations() {
                2
            } else {
                1
            };
        let plan = TrialPlan::counted(0, Purpose::Decide, Load::Rate(rate), 99, requests);
        let (mut looked_at, most_open) = (0, limits.max_seqs as usize + requests / 10);
        let mut give_up = |so_far: &Measurement| {
            let is_due = so_far.completed >= looked_at + requests / 100;
            looked_at = if is_due { so_far.completed } else { looked_at };
            so_far.in_flight() > most_open || (is_due && self.is_lost(so_far, requests))
        };
        let (run, _) =
            VirtualEngine::run(&mut machine, limits, &self.workload, &plan, &mut give_up);
        run.completed == requests
            && growth_s(&run) < 0.02 * 0.8 * requests as f64 / rate
            && self.slo.limits.iter().all(|limit| {
                let value = match (limit.metric, limit.statistic) {
                    (Metric::Itl, Statistic::Percentile(percent)) => {
                        run.gaps.quantile(percent / 100.0).unwrap_or(0.0)
                    }
                    _ => statistic(&run.records, limit.metric, limit.statistic),
                };
                value <= limit.max_s()
            })
    }

    /// The highest rate per GPU that it carries within this range, to `precision`. 0 if it is below the range.
    pub fn rate(
        &self,
        candidate: &Candidate,
        (least, mut high): (f64, f64),
        precision: f64,
    ) -> f64 {
        let mut low = least;
        while high > (1.0 + precision) * low {
            let middle = (low * high).sqrt();
            *(if self.carries(candidate, middle) {
                &mut low
            } else {
                &mut high
            }) = middle;
        }
        if low == least { 0.0 } else { low }
    }

    /// Whether it starts, and is not just another candidate under a second name.
    fn is_worth_trying(&self, choices: &[usize]) -> bool {
        let candidate = self.candidate(choices);
        let own = candidate.variant();
        let is_repeat = own.long_prefill >= own.tokens.min(Some(self.workload.longest().0.into()))
            || candidate
                .asked_graph()
                .is_some_and(|graph| Some(graph / 2) >= own.tokens)
            || (candidate.has(Knob::ExpertParallel) && candidate.gpus() == 1);
        !is_repeat && self.starts(&candidate)
    }

    /// The best rate per GPU of all. A candidate is tried at 1% above the best so far, in a scattered order.
    pub fn best(&self) -> f64 {
        let sources = [
            include_str!("../support/machine.rs"),
            include_str!("truth.rs"),
            &self.drawn.key(),
        ];
        kept(&sources, || {
            let coarse = COARSE.map(<[usize]>::to_vec).into_iter().chain([vec![0]]);
            let mut all = self.product(
                &self
                    .every(0..LIMITS.start)
                    .into_iter()
                    .chain(coarse)
                    .collect::<Vec<_>>(),
            );
            all.retain(|it| self.is_worth_trying(it));
            all.sort_by_key(|it| it.iter().fold(0, |hash, place| mix(hash, *place as u64)));
            let (mut best, mut holder) = (1e-3, Flags::new());
            let mut challenge = |candidate: Candidate, best: &mut f64| {
                if self.carries(&candidate, 1.01 * *best) {
                    let most = if *best < 0.01 { 2000.0 } else { 4.0 * *best };
                    *best = self
                        .rate(&candidate, (*best, most), 0.005)
                        .max(1.01 * *best);
                    holder = candidate.flags;
                }
            };
            // By set-up, the best rate that it has come near.
            let mut reached = BTreeMap::<&[usize], f64>::new();
            for choices in &all {
                let (setup, candidate) = (&choices[..LIMITS.start], self.candidate(choices));
                if reached.get(setup) == Some(&best) || self.carries(&candidate, CONTENDING * best)
                {
                    challenge(candidate, &mut best);
                    reached.insert(setup, best);
                }
            }
            reached.retain(|_, near| *near > 0.97 * best);
            for setup in reached.keys() {
                let places: Vec<Vec<usize>> = setup
                    .iter()
                    .map(|place| vec![*place])
                    .chain(self.every(LIMITS))
                    .collect();
                for choices in self
                    .product(&places)
                    .iter()
                    .filter(|it| self.is_worth_trying(it))
                {
                    challenge(self.candidate(choices), &mut best);
                }
            }
            if setting("VERBOSE", 0) > 0 {
                eprintln!("the best carries {best:.3}: {}", json!(holder));
            }
            best
        })
    }
}
