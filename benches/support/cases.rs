//! The benchmark's workloads, and their true capacities.

use std::path::Path;

use servetune::config::{self, Sweep};
use servetune::domain::{
    Candidate, Load, Measurement, Metric, Purpose, Record, Slo, Statistic, TrialPlan, mix,
};
use servetune::run::simulated::simulate_run;
use servetune::sim::{Hardware, VirtualEngine};
use servetune::stats::sample::{batches, mean, quantile};
use servetune::store::Run;
use servetune::workload::Workload;
use tempfile::TempDir;

use super::gpu::{Gpu, LLAMA_8B, LLAMA_70B, Model, SLOW};
use super::is_chosen;
use servetune::run::Relation;
use servetune::run::prepare;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub name: &'static str,
    pub model: Model,
    pub workload: &'static str,
    pub slo: &'static str,
    pub seqs: &'static str,
    pub tokens: &'static str,
}

const USUAL: &str = "512, 1024, 2048, 4096";

const fn case(
    name: &'static str,
    model: Model,
    workload: &'static str,
    slo: &'static str,
    seqs: &'static str,
    tokens: &'static str,
) -> Case {
    Case {
        name,
        model,
        workload,
        slo,
        seqs,
        tokens,
    }
}

/// The places in `CASES` of those in which prefill, decode and the KV cache set the rate.
pub const BOUND_BY: [(&str, usize); 3] = [("prefill", 0), ("decode", 2), ("kv_cache", 6)];

/// The first `TIMED` are those that `auto_tune.sh` can express, and on which time is compared.
pub const TIMED: usize = 6;
pub const CASES: [Case; 9] = [
    case(
        "8B 1800/20",
        LLAMA_8B,
        "input-len: 1800, output-len: 20",
        "p99-e2el: 500ms",
        "128, 256",
        USUAL,
    ),
    case(
        "8B 1800/20 60%",
        Model {
            knee: 1.3,
            eager_ms: 0.5,
            ..LLAMA_8B
        },
        "input-len: 1800, output-len: 20, cache-hit-pct: 60",
        "p99-e2el: 500ms",
        "128, 256",
        USUAL,
    ),
    case(
        "8B 512/256",
        LLAMA_8B,
        "input-len: 512, output-len: 256",
        "p99-e2el: 5s",
        "64, 128, 256",
        USUAL,
    ),
    case(
        "8B 128/32",
        LLAMA_8B,
        "input-len: 128, output-len: 32",
        "p99-e2el: 600ms",
        "16, 32, 64, 128",
        "256, 1024, 4096",
    ),
    case(
        "70B 4000/400 25%",
        LLAMA_70B,
        "input-len: 4000, output-len: 400, cache-hit-pct: 25",
        "p99-e2el: 20s",
        "32, 64, 128",
        "1024, 2048, 4096, 8192",
    ),
    case(
        "slow 1500/200 50%",
        SLOW,
        "input-len: 1500, output-len: 200, cache-hit-pct: 50",
        "p99-e2el: 14s",
        "10",
        USUAL,
    ),
    case(
        "KV-limited",
        Model {
            kv_tokens: 48_000,
            ..LLAMA_8B
        },
        "input-len: 2000, output-len: 300",
        "p99-e2el: 8s",
        "16, 32, 128",
        "512, 2048, 8192",
    ),
    case(
        "mixed, speculative",
        Model {
            acceptance: 0.6,
            ..LLAMA_8B
        },
        "input-len: 100-3000, output-len: 20-400",
        "p95-e2el: 4s",
        "32, 64, 128",
        "512, 2048, 8192",
    ),
    case(
        "TTFT + TPOT",
        LLAMA_8B,
        "input-len: 3000, output-len: 100",
        "p95-ttft: 1500ms, p99-tpot: 17ms",
        "32, 128",
        "256, 512, 2048, 8192",
    ),
];

impl Case {
    /// `sets` are as for `--set`.
    pub fn sweep(&self, sets: &[&str]) -> Sweep {
        let Case {
            workload,
            slo,
            seqs,
            tokens,
            ..
        } = self;
        let engine = self.model.engine.key();
        let yaml = format!(
            "model: m\nserver: {{simulate: h100-8b, engine: {engine}}}\nworkload: {{{workload}}}\nslo: {{{slo}}}\n\
             sweep: {{max-num-seqs: [{seqs}], max-num-batched-tokens: [{tokens}]}}"
        );
        config::parse(
            &yaml,
            self.name,
            "case",
            Path::new("/"),
            &sets.iter().map(|set| (*set).to_owned()).collect::<Vec<_>>(),
        )
        .unwrap()
    }

    /// With 15% lost in one of the parts of `BOUND_BY`.
    pub fn weakened(self, part: &str) -> Case {
        let model = match part {
            "prefill" => Model {
                part_slowdowns: (1.15, 1.0),
                ..self.model
            },
            "prefill_and_decode" => Model {
                part_slowdowns: (1.15, 1.15),
                ..self.model
            },
            "decode" => Model {
                part_slowdowns: (1.0, 1.15),
                ..self.model
            },
            _ => Model {
                kv_tokens: self.model.kv_tokens * 85 / 100,
                ..self.model
            },
        };
        Case { model, ..self }
    }

    /// The folder is deleted when the second value is dropped.
    pub fn run(&self, seed: u64, sets: &[&str]) -> (Run, TempDir) {
        self.simulate_run(seed, sets, &[])
    }

    /// As `run --extend`.
    pub fn run_extending(&self, seed: u64, sets: &[&str], earlier: &Path) -> (Run, TempDir) {
        self.simulate_run(seed, sets, &[(earlier, Relation::Evidence)])
    }

    /// As `run --compare-to` with the default threshold.
    pub fn run_against(&self, seed: u64, sets: &[&str], reference: &Path) -> (Run, TempDir) {
        let warm = format!("search.warm-start={}", reference.display());
        self.simulate_run(
            seed,
            &[sets, &[&warm]].concat(),
            &[(reference, Relation::Reference(0.05))],
        )
    }

    fn simulate_run(
        &self,
        seed: u64,
        sets: &[&str],
        earlier: &[(&Path, Relation)],
    ) -> (Run, TempDir) {
        let (dir, seeded) = (TempDir::new().unwrap(), format!("search.seed={seed}"));
        let sweep = self.sweep(&[&[seeded.as_str()], sets].concat());
        (
            simulate_run(sweep, dir.path(), earlier, |server| {
                let spell = self.model.spell.filter(|spell| spell.server == server);
                Gpu::new(
                    Model {
                        spell,
                        ..self.model
                    },
                    mix(seed, server),
                )
            })
            .unwrap(),
            dir,
        )
    }

    pub fn workload(&self) -> Workload {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        let prepared = runtime.block_on(prepare(self.sweep(&[]), false));
        prepared.unwrap().workloads.remove(0).unwrap()
    }

    /// Sends exactly `requests` requests to a fresh server of the usual speed.
    pub fn load(
        &self,
        candidate: &Candidate,
        load: Load,
        requests: usize,
        seed: u64,
    ) -> Measurement {
        self.send(&self.workload(), candidate, load, requests, seed)
    }

    fn send(
        &self,
        workload: &Workload,
        candidate: &Candidate,
        load: Load,
        requests: usize,
        seed: u64,
    ) -> Measurement {
        let mut gpu = Gpu::new(
            Model {
                start_noise: 0.0,
                spell: None,
                ..self.model
            },
            seed,
        );
        let limits = gpu.start(candidate).unwrap().1;
        let plan = TrialPlan::counted(0, Purpose::Decide, load, seed, requests);
        // A queue this long will never clear, and running on would only take time.
        let hopeless =
            |so_far: &Measurement| load.rate() < Some(f64::INFINITY) && so_far.in_flight() > 3000;
        VirtualEngine::run(&mut gpu, limits, workload, &plan, &mut |so_far| {
            hopeless(so_far)
        })
        .0
    }

    /// Whether `requests` requests at a rate meet the budget and leave no backlog. It uses none of the product's
    /// statistics.
    pub fn carries<'a>(
        &'a self,
        candidate: &'a Candidate,
        slo: &'a Slo,
    ) -> impl Fn(f64, usize) -> bool + 'a {
        let workload = self.workload();
        move |rate, requests| {
            let measurement = self.send(&workload, candidate, Load::Rate(rate), requests, 99);
            let keeps_up = measurement.completed as f64 >= (1.0 - slo.error_rate) * requests as f64
                && growth_s(&measurement) < 0.01 * 0.8 * requests as f64 / rate;
            keeps_up
                && slo.limits.iter().all(|limit| {
                    let covered = measurement
                        .records
                        .iter()
                        .filter(|record| limit.covers(record.class));
                    statistic(covered, limit.metric, limit.statistic) <= limit.max_s()
                })
        }
    }

    /// The highest rate that it `carries`, to 0.3%.
    pub fn true_capacity(&self, candidate: &Candidate, slo: &Slo, requests: usize) -> f64 {
        let carries = self.carries(candidate, slo);
        let bisect = |(mut low, mut high): (f64, f64), requests: usize, steps: usize| {
            for _ in 0..steps {
                let middle = (low * high).sqrt();
                *(if carries(middle, requests) {
                    &mut low
                } else {
                    &mut high
                }) = middle;
            }
            (low * high).sqrt()
        };
        let mut rate = bisect((0.01, 10_000.0), 5_000, 8);
        // A short run only says where to look, so an answer at the edge of the range is looked for again.
        while rate > 0.02 {
            let centre = rate;
            rate = bisect((centre / 1.1, centre * 1.1), requests, 5);
            if (rate / centre).ln().abs() < 0.09 {
                return rate;
            }
        }
        0.0
    }
}

/// How much longer requests take in the last tenth of a run than in the second.
pub fn growth_s(measurement: &Measurement) -> f64 {
    let tenths: Vec<f64> = batches(&measurement.records, 10)
        .filter_map(|tenth| mean(tenth.iter().map(|record| f64::from(record.e2el_s))))
        .collect();
    tenths[9] - tenths[1]
}

pub fn statistic<'a>(
    records: impl IntoIterator<Item = &'a Record>,
    metric: Metric,
    statistic: Statistic,
) -> f64 {
    let mut values: Vec<f32> = records
        .into_iter()
        .filter_map(|record| record.value(metric))
        .collect();
    match statistic {
        Statistic::Mean => mean(values.into_iter().map(f64::from)),
        Statistic::Percentile(percent) => quantile(&mut values, percent / 100.0),
    }
    .unwrap_or(f64::INFINITY)
}

/// Seconds for which the run held servers, starts included.
pub fn server_s(run: &Run) -> f64 {
    run.states.iter().map(|state| state.server_s).sum()
}

pub fn starts(run: &Run) -> usize {
    run.starts()
}

/// The index of rank 1 and its estimate.
pub fn winner(run: &Run) -> Option<(usize, &servetune::domain::Estimate)> {
    let index = *servetune::conclude::ranking(&run.sweep().candidates, &run.states, 0).first()?;
    Some((index, run.states[index].finding(0)?.ranked()?))
}

/// Every case with its index, or only the one whose index is in `CASE`.
pub fn chosen_cases() -> Vec<(usize, &'static Case)> {
    CASES
        .iter()
        .enumerate()
        .filter(|(index, _)| is_chosen(*index))
        .collect()
}
