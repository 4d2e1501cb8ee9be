//! The estimator's properties, and whole searches on machines and traffic that mislead a short trial.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use servetune::conclude::gate::compare;
use servetune::domain::{
    Background, Flaw, Load, Purpose, Slo, Status, TrialPlan, TrialRun, Verdict,
};
use servetune::estimate::{Calibration, Evidence, Outcome};
use servetune::performance::Precision;
use servetune::report::Report;
use servetune::sim::Hardware;
use servetune::stats::summarize;
use servetune::store::Run;

use crate::simulated::cases::{CASES, Case, winner};
use crate::simulated::gpu::{Gpu, LLAMA_8B, Model, Spell};
use crate::support::Scratch;

const CASE: Case = Case {
    name: "estimator",
    model: Model {
        stall_every_s: 1e9,
        ..LLAMA_8B
    },
    workload: "input-len: 400, output-len: 30",
    slo: "p95-e2el: 700ms",
    seqs: "32",
    tokens: "1024",
};

fn budget(factor: f64) -> Slo {
    let mut slo = CASE.sweep(&[]).workloads.remove(0).slo;
    slo.limits[0].max_ms *= factor;
    slo
}

/// Three trials of a machine that is `slowdown` times as slow, at rates that much lower.
fn trials(seed: u64, slowdown: f64) -> Vec<TrialRun> {
    let case = Case {
        model: Model {
            slowdown,
            ..CASE.model
        },
        ..CASE
    };
    let run = |(rate, place): (f64, u64)| {
        let (load, seed) = (Load::Rate(rate / slowdown), seed + place);
        let measurement = case.load(&case.sweep(&[]).candidates[0], load, 300, seed);
        let mut trial = summarize(
            1,
            TrialPlan::counted(0, Purpose::Calibrate, load, seed, 300),
            &measurement,
            &budget(slowdown),
        );
        trial.ended_at = 20.0 * slowdown * place as f64;
        TrialRun { trial, measurement }
    };
    [35.0, 50.0, 45.0].into_iter().zip(1..).map(run).collect()
}

fn capacity<'a>(runs: impl IntoIterator<Item = &'a TrialRun>, slo: &Slo) -> f64 {
    let limits = Gpu::new(CASE.model, 0)
        .start(&CASE.sweep(&[]).candidates[0])
        .unwrap()
        .1;
    let evidence = Evidence {
        slo,
        traffic: &CASE.workload().long_run(),
        runs: &runs.into_iter().collect::<Vec<_>>(),
        limits: Some(limits),
        prior: None,
        elsewhere: &Background::default(),
    };
    Calibration::of(evidence)
        .unwrap()
        .capacity(Precision::Coarse)
        .rate
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn scaling_all_times_scales_the_answer(seed in 0..1000u64, factor in 0.2..20.0f64) {
        let scaled = factor * capacity(&trials(seed, factor), &budget(factor));
        let ratio = scaled / capacity(&trials(seed, 1.0), &budget(1.0));
// The memory of drift is a fixed time, so the trials weigh a little differently.
        prop_assert!((ratio - 1.0).abs() < 0.02, "{ratio}");
    }

    #[test]
    fn the_order_of_trials_does_not_matter(seed in 0..1000u64, order in Just([0, 1, 2]).prop_shuffle()) {
        let runs = trials(seed, 1.0);
        prop_assert_eq!(capacity(order.map(|place| &runs[place]), &budget(1.0)), capacity(runs.iter().rev(), &budget(1.0)));
    }

    #[test]
    fn a_looser_budget_never_lowers_the_rate(seed in 0..1000u64, tight in 0.2..1.5f64, looser in 1.01..3.0f64) {
        let runs = trials(seed, 1.0);
        prop_assert!(capacity(&runs, &budget(tight * looser)) >= capacity(&runs, &budget(tight)));
    }
}

fn truth(case: &Case, candidate: usize) -> f64 {
    let sweep = case.sweep(&[]);
    case.true_capacity(
        &sweep.candidates[candidate],
        &sweep.workloads[0].slo,
        30_000,
    )
}

fn assert_near(run: &Run, actual: f64, allowed: f64) {
    let (index, estimate) = winner(run).unwrap();
    let recommended = run.states[index].confirmed(0).unwrap();
    // The truth is found from a sample of requests too, and is good to about 1%.
    assert!(
        (estimate.rate / actual - 1.0).abs() < allowed
            && (0.75..=1.01).contains(&(recommended / actual)),
        "{estimate:?}, {recommended} against {actual}"
    );
}

fn notes(run: &Run) -> String {
    run.states
        .iter()
        .filter_map(|state| Some(state.finding(0)?.notes.join("; ")))
        .collect()
}

fn with(model: Model) -> Case {
    Case { model, ..CASE }
}

#[test]
fn a_slow_spell_is_outvoted_and_reported() {
    let spell = Spell {
        server: 0,
        from_s: 14.0,
        length_s: 10.0,
        slowdown: 5.0,
    };
    let case = Case {
        seqs: "8, 32",
        ..with(Model {
            spell: Some(spell),
            ..CASE.model
        })
    };
    for shared in [true, false] {
        let (run, _dir) = case.run(
            0,
            &[
                "search.strategy=guided",
                &format!("search.reuse-server={shared}"),
            ],
        );
        assert_eq!(winner(&run).unwrap().0, 1);
        assert_near(&run, truth(&case, 1), 0.05);
        assert!(
            shared || notes(&run).contains("disturbed trial"),
            "{}",
            notes(&run)
        );
    }
}

#[test]
fn a_lasting_change_is_reported_with_both_rates() {
    let slowed = Model {
        slowdown: 1.3,
        ..CASE.model
    };
    let truths = [slowed, CASE.model].map(|model| truth(&with(model), 0));
    let mut reported = 0;
    for from_s in [25.0, 35.0, 42.0] {
        let spell = Some(Spell {
            server: 0,
            from_s,
            length_s: f64::MAX,
            slowdown: 1.3,
        });
        let (run, _dir) = with(Model {
            spell,
            ..CASE.model
        })
        .run(0, &[]);
        // A second server is well again.
        let is_restarted = run.starts() > 1;
        assert_near(&run, truths[usize::from(is_restarted)], 0.05);
        let is_reported = notes(&run).contains("speed changed during the run");
        assert!(is_reported || is_restarted, "{}", notes(&run));
        reported += usize::from(is_reported);
    }
    assert!(reported > 0);
}

#[test]
fn the_forecast_uses_the_lengths_that_came() {
    let case = Case {
        workload: "input-len: 400, output-len: 500, ignore-eos: false",
        ..with(Model {
            stops_at: Some((20.0, 0.4)),
            ..CASE.model
        })
    };
    assert_near(&case.run(0, &[]).0, truth(&case, 0), 0.05);
}

#[test]
fn a_server_that_turns_requests_away_carries_the_rate_at_which_errors_begin() {
    let case = with(Model {
        most_open: 20,
        ..CASE.model
    });
    let (run, _dir) = case.run(0, &[]);
    assert_near(&run, truth(&case, 0), 0.08);
    assert!(
        notes(&run).contains("error-rate is reached first"),
        "{}",
        notes(&run)
    );
}

#[test]
fn shorter_answers_under_load_do_not_pass() {
    let case = with(Model {
        hurries_at: 12,
        ..CASE.model
    });
    let (listed, _dir) = case.run(0, &["search.rates=[5, 60]"]);
    let busy = listed.states[0]
        .trials
        .iter()
        .rfind(|trial| trial.plan.load == Load::Rate(60.0))
        .unwrap();
    assert_eq!(
        (busy.judgement.flaw, busy.judgement.verdict),
        (Some(Flaw::Shortened), Verdict::Fail)
    );
    assert_eq!(winner(&listed).unwrap().1.rate, 5.0);
    assert_near(
        &case.run(0, &[]).0,
        truth(
            &with(Model {
                most_open: 12,
                ..CASE.model
            }),
            0,
        ),
        0.15,
    );
}

/// One answer in `one_in` has `long` tokens, and the rest 20.
fn mixed(scratch: &Scratch, one_in: usize, long: u32, slo: &'static str) -> Case {
    scratch.write(
        "mix.csv",
        format!(
            "input_tokens,output_tokens\n100,{long}\n{}",
            "100,20\n".repeat(one_in - 1)
        ),
    );
    Case {
        workload: format!("dataset: {}", scratch.path("mix.csv").display()).leak(),
        slo,
        seqs: "256",
        ..CASE
    }
}

#[test]
fn a_budget_that_the_longest_answers_cannot_meet_is_missed() {
    let scratch = Scratch::new();
    let case = mixed(&scratch, 20, 6000, "p99-e2el: 30s");
    for sets in [&["search.rates=[40]"][..], &[]] {
        assert_eq!(
            case.run(0, sets).0.states[0].finding(0).unwrap().status,
            Status::OverBudget
        );
    }
}

#[test]
fn an_open_request_s_first_token_counts() {
    let scratch = Scratch::new();
    let case = mixed(&scratch, 10, 2000, "p95-ttft: 500ms");
    for time in ["search.max-trial-time=10m", "search.max-trial-time=8s"] {
        assert_eq!(
            case.run(0, &["search.rates=[20]", time]).0.states[0].confirmed(0),
            Some(20.0),
            "{time}"
        );
    }
}

#[test]
fn a_confirmation_of_a_few_requests_recommends_nothing() {
    let slow = Case {
        slo: "p99-e2el: 70s",
        ..with(Model {
            slowdown: 100.0,
            ..CASE.model
        })
    };
    let runs =
        [12, 13, 14, 15].map(|minutes| slow.run(0, &[&format!("search.time-limit={minutes}m")]));
    for (run, _) in &runs {
        let has_a_p99 = run.states[0].trials.last().unwrap().judgement.judged >= 100;
        assert!(run.states[0].confirmed(0).is_none() || has_a_p99);
    }
    assert!(
        runs.iter()
            .any(|(run, _)| notes(run).contains("raise time-limit"))
    );
}

#[test]
fn the_gate_finds_a_slower_night_behind_a_gateway_and_admits_what_it_cannot_tell() {
    let night = |slowdown| {
        with(Model {
            slowdown,
            transparent: false,
            ..CASE.model
        })
    };
    let (old, dir) = night(1.0).run(0, &[]);
    let outcome = |new: &Run, threshold| {
        compare(&Report::of(&old), &Report::of(new), threshold)
            .unwrap()
            .outcome
    };
    assert_eq!(
        outcome(&night(1.2).run_against(1, &[], dir.path()).0, 0.05),
        Outcome::Regression
    );
    assert_eq!(
        outcome(&night(1.0).run_against(2, &[], dir.path()).0, 0.05),
        Outcome::NoRegression
    );
    assert_eq!(outcome(&old, 0.001), Outcome::Inconclusive);
}

#[test]
fn the_recommendation_outlasts_spells_that_no_trial_met() {
    let case = Case {
        seqs: "128",
        tokens: "2048",
        slo: "p99-e2el: 400ms",
        workload: "input-len: 200, output-len: 10",
        ..CASES[0]
    };
    let (run, _records) = case.run(1, &[]);
    let model = Model {
        half_speed: Some((1.0, 220.0)),
        ..case.model
    };
    let (troubled, sweep) = (Case { model, ..case }, run.sweep());
    let carries = troubled.carries(&sweep.candidates[0], &sweep.workloads[0].slo);
    let (recommended, estimate) = (run.states[0].confirmed(0).unwrap(), winner(&run).unwrap().1);
    assert!(carries(recommended, 120_000) && !carries(estimate.rate, 120_000));
    assert!(recommended <= estimate.through_spells.unwrap());
    assert!(estimate.through_spells < estimate.low);
}

#[test]
fn a_closed_loop_that_time_cut_short_does_not_lower_the_rate() {
    let case = Case {
        seqs: "256",
        tokens: "2048",
        slo: "",
        workload: "input-len: 1000, output-len: 250",
        ..CASES[0]
    };
    let [cut, whole] = ["5s", "10m"].map(|limit| {
        let sets = [
            "search.concurrency=[1, 16, 64, 128]",
            &format!("search.max-trial-time={limit}"),
        ];
        winner(&case.run(1, &sets).0).unwrap().1.rate
    });
    assert!((cut / whole - 1.0).abs() < 0.15, "{cut} for {whole}");
}

#[test]
fn a_cap_that_is_never_reached_is_not_named_though_it_sets_the_graphs() {
    let model = Model {
        eager_ms: 12.0,
        ..LLAMA_8B
    };
    let case = Case {
        model,
        seqs: "64",
        tokens: "2048",
        slo: "p95-e2el: 130ms",
        workload: "input-len: 200, output-len: 8",
        ..CASES[0]
    };
    let (run, _records) = case.run(1, &[]);
    let trials = run.states[0].trials.iter();
    assert!(
        trials
            .filter_map(|trial| trial.counts.peak_running)
            .all(|running| running < 64.0)
    );
    assert_eq!(
        winner(&run).unwrap().1.limited_by,
        Some(servetune::domain::Bottleneck::Compute)
    );
}
