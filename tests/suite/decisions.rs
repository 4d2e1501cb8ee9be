//! The search that ships, on the virtual clock.

use servetune::conclude::ranking;
use servetune::domain::{
    Bottleneck, Ending, Load, Measurement, Outcome, Purpose, Record, Slo, Status, TrialPlan,
    TrialRun, Verdict,
};
use servetune::report::Report;
use servetune::stats::summarize;
use servetune::store::Run;

use crate::simulated::cases::{CASES, Case, server_s, winner};
use crate::simulated::gpu::{LLAMA_8B, Model};

const SMALL: Case = Case {
    name: "small",
    model: LLAMA_8B,
    workload: "input-len: 200, output-len: 10",
    slo: "p95-e2el: 300ms",
    seqs: "8",
    tokens: "512",
};

fn truth(case: &Case, run: &Run, index: usize) -> f64 {
    case.true_capacity(
        &run.sweep().candidates[index],
        &run.sweep().workloads[0].slo,
        20_000,
    )
}

fn started(run: &Run) -> usize {
    run.states.iter().filter(|state| state.starts > 0).count()
}

#[test]
fn capacities_of_any_size_are_found_in_about_as_many_trials() {
    let slow = Case {
        model: Model {
            slowdown: 200.0,
            ..LLAMA_8B
        },
        slo: "p95-e2el: 60s",
        ..SMALL
    };
    let fast = Case {
        model: Model {
            slowdown: 0.04,
            stall_every_s: 1e9,
            ..LLAMA_8B
        },
        slo: "p95-e2el: 12ms",
        ..SMALL
    };
    for (case, size) in [(slow, 0.2..0.8), (fast, 1500.0..3000.0)] {
        let (run, _dir) = case.run(1, &[]);
        let (rate, actual) = (winner(&run).unwrap().1.rate, truth(&case, &run, 0));
        assert!(
            size.contains(&rate) && (rate / actual - 1.0).abs() < 0.06,
            "{rate} against {actual}"
        );
        let state = &run.states[0];
        assert!(
            state.trials.len() <= 7 && state.confirmed(0).unwrap() <= actual,
            "{:?}",
            state
                .trials
                .iter()
                .map(|trial| (trial.plan.load, trial.judgement.judged))
                .collect::<Vec<_>>()
        );
    }
}

#[test]
fn hidden_limits_give_an_interval_that_holds() {
    let hidden = Case {
        model: Model {
            transparent: false,
            ..LLAMA_8B
        },
        ..SMALL
    };
    let runs: Vec<_> = (0..10).map(|seed| hidden.run(seed, &[])).collect();
    let actual = truth(&hidden, &runs[0].0, 0);
    let estimates = || runs.iter().map(|(run, _)| winner(run).unwrap().1);

    assert!(
        estimates()
            .filter(|estimate| (estimate.low.unwrap()..estimate.high.unwrap()).contains(&actual))
            .count()
            >= 8
    );
}

#[test]
fn an_overload_is_stopped_early_and_listed_rates_have_no_interval() {
    let (run, _dir) = SMALL.run(0, &["search.rates=[20, 40, 180]"]);
    let overload = run.states[0]
        .trials
        .iter()
        .find(|trial| trial.plan.load == Load::Rate(180.0))
        .unwrap();
    assert!(
        overload.judgement.verdict == Verdict::Fail
            && overload.cancelled > 0
            && overload.duration_s < 3.0,
        "{overload:?}"
    );
    let estimate = winner(&run).unwrap().1;
    assert_eq!(
        (estimate.rate, estimate.low, estimate.high),
        (40.0, None, None)
    );
}

fn steady(plan: TrialPlan, requests: usize, e2el_s: f32, slo: &Slo) -> TrialRun {
    let gap_s = plan.load.rate().map_or(1.0, f64::recip);
    let record = |index| Record {
        scheduled_s: index as f64 * gap_s,
        e2el_s,
        ttft_s: 0.01,
        input_tokens: 200,
        output_tokens: 10,
        outcome: Outcome::Ok,
        ..Record::default()
    };
    let measurement = Measurement {
        records: (0..requests).map(record).collect(),
        completed: requests,
        elapsed_s: requests as f64 * gap_s + 1.0,
        ..Measurement::default()
    };
    TrialRun {
        trial: summarize(1, plan, &measurement, slo),
        measurement,
    }
}

#[test]
fn a_p99_of_71_requests_is_marked_as_under_sampled() {
    let (slo, plan) = (
        CASES[0].sweep(&[]).workloads.remove(0).slo,
        TrialPlan::counted(0, Purpose::Decide, Load::Rate(1.0), 0, 71),
    );
    assert_eq!(
        steady(plan, 71, 0.1, &slo).trial.note.as_deref(),
        Some("under-sampled: 71 requests")
    );
    assert_eq!(steady(plan, 500, 0.1, &slo).trial.note, None);
}

#[test]
fn ranks_are_per_gpu() {
    let (run, _dir) = SMALL.run(0, &["sweep.tensor-parallel-size=[8, 1]"]);
    let rate = |index: usize| run.states[index].finding(0).unwrap().ranked().unwrap().rate;
    assert!(rate(0) > 3.0 * rate(1));
    assert_eq!(ranking(&run.sweep().candidates, &run.states, 0), [1, 0]);
}

#[test]
fn the_binding_limit_is_named() {
    let cramped = Case {
        model: Model {
            kv_tokens: 1800,
            ..LLAMA_8B
        },
        seqs: "64",
        ..SMALL
    };
    let chunked = Case {
        tokens: "32",
        seqs: "32",
        ..SMALL
    };
    for (case, cause) in [
        (SMALL, Bottleneck::MaxNumSeqs),
        (cramped, Bottleneck::KvCache),
        (chunked, Bottleneck::MaxNumBatchedTokens),
    ] {
        assert_eq!(
            winner(&case.run(0, &[]).0).unwrap().1.limited_by,
            Some(cause)
        );
    }
}

#[test]
fn guided_starts_few_tries_unknown_flags_and_a_warm_start_saves_more() {
    let wide = Case {
        seqs: "1, 2, 4, 8, 16, 32",
        tokens: "64, 128, 256",
        ..SMALL
    };
    let sets = ["search.strategy=guided", "sweep.kv-cache-dtype=[null, fp8]"];
    let (cold, dir) = wide.run(0, &sets);
    let best = &cold.sweep().candidates[winner(&cold).unwrap().0];
    assert!(
        started(&cold) <= 12
            && best.flags["kv-cache-dtype"] == "fp8"
            && best.number("max-num-seqs") >= Some(16),
        "{}: {}",
        started(&cold),
        best.id
    );
    let summary = Report::of(&cold);
    assert!(
        summary
            .warnings()
            .iter()
            .any(|warning| warning.contains("accuracy was not measured"))
    );
    let skipped: Vec<_> = summary
        .rows()
        .into_iter()
        .filter(|row| row["status"] == "skipped")
        .collect();
    assert!(
        skipped.len() >= 24
            && skipped.iter().all(|row| row["basis"] == "predicted"
                && row["rank"].is_null()
                && row["max_rate"].is_number())
    );
    let (warm, _dir) = wide.run(
        1,
        &[
            sets[0],
            sets[1],
            &format!("search.warm-start={}", dir.path().display()),
        ],
    );
    assert!(
        server_s(&warm) < server_s(&cold)
            && !warm.states[winner(&cold).unwrap().0].trials.is_empty()
    );
    assert!(warm.states.iter().any(|state| {
        state
            .finding(0)
            .is_some_and(|finding| finding.status == Status::Pruned)
    }));
}

#[test]
fn the_time_limit_is_kept_and_leaves_a_confirmed_winner() {
    let (run, _dir) = Case {
        seqs: "1, 2, 4, 8, 16, 32",
        tokens: "64, 128, 256",
        ..SMALL
    }
    .run(0, &["search.time-limit=8m"]);
    assert!(
        run.ending == Some(Ending::TimeLimit) && (300.0..=480.0).contains(&run.wall_s),
        "{}",
        run.wall_s
    );
    let best = winner(&run).unwrap().0;
    assert!(
        run.states[best].confirmed(0).is_some()
            && run.sweep().candidates[best].number("max-num-seqs") >= Some(16)
    );
}

#[test]
fn concurrency_is_searched() {
    let (run, _dir) = SMALL.run(0, &["search.concurrency=auto"]);
    let users = winner(&run).unwrap().1.users.unwrap();
    let p95 = |users: u32| {
        let measurement = SMALL.load(&run.sweep().candidates[0], Load::Users(users), 4000, 7);
        crate::simulated::cases::statistic(
            &measurement.records,
            servetune::domain::Metric::E2el,
            servetune::domain::Statistic::Percentile(95.0),
        )
    };
    assert!(p95(users) <= 0.3 && p95(users + users / 4) > 0.3, "{users}");
}
