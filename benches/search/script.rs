//! The method of vLLM's `auto_tune.sh`, on the same servers.

use servetune::domain::{Load, Metric, Statistic, mix};

use crate::support::cases::{Case, statistic};

const CLIENT_LAUNCH_S: f64 = 10.0;
const SLEEP_BEFORE_RUN_S: f64 = 5.0;
const SLEEP_AFTER_STOP_S: f64 = 10.0;

pub struct Outcome {
    /// The winning candidate and the rate stated for it.
    pub winner: Option<(usize, f64)>,
    pub server_s: f64,
}

/// Leaves out the script's search for a memory utilisation and its profiler run, which would only add to its time.
pub fn run(case: &Case, seed: u64) -> Outcome {
    let sweep = case.sweep(&[]);
    let budget_s = sweep.workloads[0].slo.limits[0].max_s();
    let (mut server_s, mut best) = (0.0, None::<(f64, usize, f64)>);
    for (index, candidate) in sweep.candidates.iter().enumerate() {
        server_s += case.model.start_s + SLEEP_AFTER_STOP_S;
        let mut measure = |rate: f64, requests: usize, pause_s: f64| {
            let measurement = case.load(candidate, Load::Rate(rate), requests, mix(seed, 0));
            server_s += pause_s + CLIENT_LAUNCH_S + measurement.elapsed_s;
            (
                statistic(
                    &measurement.records,
                    Metric::E2el,
                    Statistic::Percentile(99.0),
                ) <= budget_s,
                requests as f64 / measurement.elapsed_s,
            )
        };
        let (passed, flat_out) = measure(f64::INFINITY, 1000, 0.0);
        let mut rates = (1..=flat_out as u64 + 1).rev().map(|rate| rate as f64);
        let found = if passed {
            Some((flat_out, flat_out))
        } else {
            rates.find_map(|rate| {
                Some(measure(rate, 100, SLEEP_BEFORE_RUN_S))
                    .filter(|run| run.0)
                    .map(|run| (run.1, rate))
            })
        };
        if let Some((throughput, rate)) =
            found.filter(|(throughput, _)| best.is_none_or(|best| *throughput > best.0))
        {
            best = Some((throughput, index, rate));
        }
    }
    Outcome {
        winner: best.map(|(_, index, rate)| (index, rate)),
        server_s,
    }
}
