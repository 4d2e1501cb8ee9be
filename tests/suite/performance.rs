//! The performance model against the engines' schedulers step by step, and against real GPUs.

use servetune::domain::Batch;
use servetune::domain::{
    Candidate, EngineLimits, Fault, Fit, Load, Measurement, Outcome, Purpose, Record, Scheduling,
    Slo, StepCost, Traffic, TrialPlan, TrialRun,
};
use servetune::performance::{self, Observed, PrefixCache};
use servetune::sim::{Hardware, VirtualEngine};
use servetune::stats::sample::quantile;

use crate::simulated::cases::{CASES, Case};
use crate::support::{Scratch, number};
use servetune::stats::summarize;

/// The largest relative error of the predicted median and 99th percentile.
fn error(mut predicted: Vec<f32>, mut seen: Vec<f32>) -> f64 {
    let errors = [0.5, 0.99].map(|share| {
        quantile(&mut predicted, share).unwrap() / quantile(&mut seen, share).unwrap() - 1.0
    });
    println!(
        "p50 {:+.1}%, p99 {:+.1}%",
        100.0 * errors[0],
        100.0 * errors[1]
    );
    errors[0].abs().max(errors[1].abs())
}

fn observe(measurement: &Measurement, judged: usize, limits: EngineLimits) -> Observed {
    let plan = TrialPlan::counted(0, Purpose::Decide, Load::Rate(1.0), 0, judged);
    let run = TrialRun {
        trial: summarize(1, plan, measurement, &Slo::default()),
        measurement: measurement.clone(),
    };
    Observed::new(
        &run,
        0..judged,
        PrefixCache::primed(&Traffic::default(), limits),
    )
}

/// With so many data-parallel ranks, which share half of a prompt's work.
struct Linear(u32);

impl Hardware for Linear {
    fn start(&mut self, _: &Candidate) -> Result<(f64, EngineLimits), Fault> {
        unreachable!("the engine is run directly")
    }

    fn step_s(&mut self, batch: &Batch) -> f64 {
        let imbalance = f64::from(self.0) / f64::from(batch.prefills.max(1));
        6e-3 + 1e-5 * f64::from(batch.prefill_tokens) * (1.0 + imbalance)
            + 3e-5 * f64::from(batch.decodes)
            + 5e-8 * batch.context_tokens as f64
    }
}

#[test]
fn the_quick_engine_agrees_with_the_scheduler_whichever_limit_binds() {
    let cost = StepCost {
        decode_step: 6e-3,
        prefill_step: 6e-3,
        per_prefill_token: 2e-5,
        per_decode: 3e-5,
        per_context_token: 5e-8,
        per_attention_pair: 0.0,
        front_end: 0.0,
        early_shares: [1.0; 2],
        decode_tokens: 0.0,
        ungraphed: 0.0,
        per_decode_log: 0.0,
    };
    let workload = Case {
        workload: "input-len: 200-1500, output-len: 10-120, cache-hit-pct: 30",
        ..CASES[0]
    }
    .workload();
    let limits = |max_seqs, max_tokens| EngineLimits {
        max_seqs,
        max_tokens,
        kv_tokens: Some(400_000),
        block_size: 16,
        ..EngineLimits::default()
    };
    let small_cache = EngineLimits {
        kv_tokens: Some(12_000),
        ..limits(256, 2048)
    };
    let as_sglang = |prefills_alone, share, limits| EngineLimits {
        scheduling: Scheduling {
            prefills_alone,
            reserved_share: Some(share),
        },
        ..limits
    };
    for (limits, rate) in [
        (limits(256, 8192), 30.0),
        (limits(8, 8192), 12.0),
        (limits(64, 128), 16.0),
        (
            EngineLimits {
                drafts: 7,
                ..limits(64, 256)
            },
            14.0,
        ),
        (small_cache, 16.0),
        (
            EngineLimits {
                long_prefill: Some(32),
                ..limits(256, 2048)
            },
            16.0,
        ),
        (
            EngineLimits {
                ranks: 4,
                ..limits(64, 256)
            },
            8.0,
        ),
        (as_sglang(true, 1.0, limits(256, 2048)), 24.0),
        (as_sglang(true, 1.0, limits(8, 512)), 10.0),
        (as_sglang(false, 1.0, limits(64, 256)), 16.0),
        (as_sglang(true, 1.0, small_cache), 14.0),
        (as_sglang(true, 0.1, small_cache), 14.0),
    ] {
        let plan = TrialPlan::counted(0, Purpose::Decide, Load::Rate(rate), 1, 2000);
        let measurement = VirtualEngine::run(
            &mut Linear(limits.ranks.max(1)),
            limits,
            &workload,
            &plan,
            &mut |_| false,
        )
        .0;
        let predicted = observe(&measurement, 2000, limits).predicted_e2el(&Fit::new(limits, cost));
        assert!(
            error(
                predicted,
                measurement
                    .records
                    .iter()
                    .map(|record| record.e2el_s)
                    .collect()
            ) < 0.05,
            "{limits:?}"
        );
    }
}

/// The trial is from paced vLLM: Llama 70B on 4 GPUs with a cap of 2, and 200 tokens in and 8 out.
#[test]
fn under_async_scheduling_a_seat_comes_free_a_step_late() {
    let fixture = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fixtures/paced-cap-2.csv"
    );
    let record = |row| Record {
        scheduled_s: number(row, "scheduled_s"),
        ttft_s: number(row, "ttft_s") as f32,
        e2el_s: number(row, "e2el_s") as f32,
        input_tokens: 200,
        output_tokens: 8,
        chunks: 8,
        outcome: Outcome::Ok,
        ..Record::default()
    };
    let records: Vec<Record> = Scratch::new().table(fixture).iter().map(record).collect();
    let seen: Vec<f32> = records.iter().map(|record| record.e2el_s).collect();
    let limits = EngineLimits {
        max_seqs: 2,
        max_tokens: 8192,
        block_size: 16,
        ..EngineLimits::default()
    };
    // The step times of its roofline, so nothing is fitted that could make up for a wrong order of steps.
    let cost = StepCost {
        decode_step: 16.9e-3,
        prefill_step: 16.9e-3,
        per_prefill_token: 65e-6,
        per_decode: 74e-6,
        per_context_token: 28e-9,
        per_attention_pair: 1e-9,
        front_end: 3e-3,
        early_shares: [1.0; 2],
        decode_tokens: 0.0,
        ungraphed: 1.6e-3,
        per_decode_log: 0.0,
    };
    let fit = Fit {
        pipelined: true,
        ..Fit::new(limits, cost)
    };
    let measurement = Measurement {
        records,
        completed: seen.len(),
        ..Measurement::default()
    };
    let mut observed = observe(&measurement, seen.len(), limits);
    assert!(error(observed.predicted_e2el(&fit), seen) < 0.05);

    let guess = performance::first_guess(&observed, limits).unwrap();
    let fitted = performance::fit(&guess, &mut [&mut observed]);
    assert!(
        fitted.pipelined && fitted.cost.decode_tokens < 5.0,
        "{fitted:?}"
    );
}

#[test]
#[ignore = "needs LLMServingSim's per-request times in the folder that SERVETUNE_TEST_DATA names"]
fn public_data_fitted_on_100_requests_it_predicts_the_rest() {
    let rows = Scratch::new().table(&format!(
        "{}/llmservingsim_per_request.csv",
        std::env::var("SERVETUNE_TEST_DATA").unwrap()
    ));
    let mut worst = 0.0f64;
    for run in rows.chunk_by(|a, b| a["run"] == b["run"]) {
        let record = |row| {
            let since_arrival = |column| (number(row, column) - number(row, "queued_s")) as f32;
            let (input_tokens, output_tokens) = (
                number(row, "input_tokens") as u32,
                number(row, "output_tokens") as u32,
            );
            let (ttft_s, e2el_s) = (
                since_arrival("first_token_s"),
                since_arrival("last_token_s"),
            );
            Record {
                scheduled_s: number(row, "queued_s"),
                ttft_s,
                e2el_s,
                input_tokens,
                output_tokens,
                chunks: output_tokens,
                outcome: Outcome::Ok,
                ..Record::default()
            }
        };
        let mut records: Vec<Record> = run.iter().map(record).collect();
        records.sort_by(|a, b| a.scheduled_s.total_cmp(&b.scheduled_s));
        let seen = records[100..].iter().map(|record| record.e2el_s).collect();
        // The later requests load the server while the first ones run, but their latencies are hidden from the fit.
        records[100..].iter_mut().for_each(|record| {
            (record.outcome, record.ttft_s, record.e2el_s) = (Outcome::Open, 0.0, 0.0)
        });
        let limit = |column| number(&run[0], column) as u32;
        let limits = EngineLimits {
            max_seqs: limit("max_num_seqs"),
            max_tokens: limit("max_num_batched_tokens"),
            kv_tokens: run[0]["kv_tokens"].parse().ok(),
            block_size: 16,
            ..EngineLimits::default()
        };
        let mut observed = observe(
            &Measurement {
                records,
                completed: 100,
                ..Measurement::default()
            },
            100,
            limits,
        );
        let fit = performance::fit(
            &performance::first_guess(&observed, limits).unwrap(),
            &mut [&mut observed],
        );
        print!("{}: ", run[0]["run"]);
        worst = worst.max(error(observed.predicted_e2el(&fit).split_off(100), seen));
    }
    assert!(rows.len() == 900 && worst < 0.05);
}

/// The prompt tokens that were found, when each of these prompts of ten blocks comes after the one before has ended.
fn hits_in_turn(limits: EngineLimits, prompts: impl Iterator<Item = u64>) -> u64 {
    let mut scheduler = servetune::performance::scheduler::Scheduler::new(limits, true);
    for prompt in prompts {
        scheduler.add(
            (),
            (161, 1),
            (0..10).map(|block| 100 * prompt + block).collect(),
            0,
        );
        while !scheduler.is_idle() {
            scheduler.schedule();
            scheduler.complete(|| 1, |_, _| ());
        }
    }
    scheduler.counters().cache_hits
}

#[test]
fn each_rank_has_its_own_cache_and_the_host_keeps_what_the_gpu_has_lost() {
    let one = EngineLimits {
        max_seqs: 8,
        max_tokens: 2048,
        kv_tokens: Some(1600),
        block_size: 16,
        ..EngineLimits::default()
    };
    assert_eq!(hits_in_turn(one, [1; 4].into_iter()), 3 * 160);
    assert_eq!(
        hits_in_turn(EngineLimits { ranks: 2, ..one }, [1; 4].into_iter()),
        2 * 160
    );
    for (offloaded_tokens, hits) in [(0, 0), (2400, 0), (3200, 20 * 160)] {
        assert_eq!(
            hits_in_turn(
                EngineLimits {
                    offloaded_tokens,
                    ..one
                },
                (0..20).chain(0..20)
            ),
            hits
        );
    }
}
