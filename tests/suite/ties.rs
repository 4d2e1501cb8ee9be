//! Which of several equal candidates wins.

use servetune::conclude::unproven_leaders;
use servetune::report::Report;

use crate::simulated::cases::{CASES, Case, winner};
use crate::support::{QUICK, Scratch};

#[test]
fn the_baseline_comes_first_then_lossless_then_the_fewest_changes_then_the_largest_cap() {
    let scratch = Scratch::with(&QUICK.replace("{max-num-seqs: [1, 4]}",
        "[{kv-cache-dtype: fp8}, {max-num-seqs: 512, block-size: 32}, {max-num-seqs: [8, 256]}]\nbaseline: true"));
    let ended = scratch
        .sweep("--set 'search.rates=[50]' --set slo.p90-e2el=5s")
        .exits(0);
    ended.says("already within 3% of the best found");
    assert_eq!(
        scratch.column("out", "candidate"),
        [
            "baseline",
            "seqs-256",
            "seqs-8",
            "seqs-512_block-size-32",
            "kv-cache-dtype-fp8"
        ]
    );
    assert_eq!(
        scratch.column("out", "lossy"),
        ["false", "false", "false", "false", "true"]
    );
    assert_eq!(scratch.table("out/changes.csv").len(), 1);
}

#[test]
fn a_cap_that_never_binds_does_not_win_on_noise() {
    for seed in 0..4 {
        let (run, _dir) = CASES[0].run(
            seed,
            &[
                "sweep={max-num-seqs: [256, 512], max-num-batched-tokens: 2048}",
                "search.strategy=grid",
            ],
        );
        let index = winner(&run).unwrap().0;
        assert_eq!(
            run.sweep().candidates[index].number("max-num-seqs"),
            Some(512)
        );
        assert!(run.states[index].confirmed(0).is_some());

        // As the baseline the other would lead, but with no start left to confirm it, it is passed over.
        let (mut changed, other) = (run.clone(), 1 - index);
        assert!(unproven_leaders(&run, 0).is_empty());
        changed.header.sweep.candidates[other].baseline = true;
        let tie = changed.states[other].workloads.get_mut(&0).unwrap();
        (tie.finding, tie.confirmed) = (run.states[index].finding(0).cloned(), None);
        assert_eq!(unproven_leaders(&changed, 0), [other]);
    }
}

#[test]
fn a_looser_budget_keeps_the_confirmed_winner() {
    for seed in 0..4 {
        let (run, dir) = CASES[0].run(seed, &["search.strategy=guided"]);
        let scratch = Scratch::new();
        let report = format!(
            "report {} --slo error-rate=0.2% --out looser",
            dir.path().display()
        );
        scratch.run(&report).exits(0);
        let rows = scratch.table("looser/results.csv");
        assert_eq!(
            rows[0]["candidate"],
            run.sweep().candidates[winner(&run).unwrap().0].id
        );
        assert!(scratch.path("looser/best.yaml").exists());
    }
}

#[test]
fn a_lower_rate_that_leads_says_by_which_rule() {
    let scratch =
        Scratch::with(&QUICK.replace("{max-num-seqs: [1, 4]}", "{seed: [1]}\nbaseline: true"));
    scratch
        .sweep("--set 'search.rates=[50]' --set slo.p90-e2el=5s")
        .exits(0);
    let journal = "out/candidates/seed-1/journal.jsonl";
    scratch.write(
        journal,
        scratch
            .read(journal)
            .replace(r#""estimate":{"rate":50.0"#, r#""estimate":{"rate":51.0"#),
    );
    scratch
        .run("report out")
        .exits(0)
        .says("The winner comes before seed-1 because it is the baseline");
}

#[test]
fn the_best_lossless_candidate_is_confirmed_and_has_a_command() {
    let (run, dir) = Case {
        seqs: "128",
        tokens: "2048",
        ..CASES[0]
    }
    .run(1, &["sweep.kv-cache-dtype=[auto, fp8]"]);
    let result = &Report::of(&run).json()["workloads"][0];
    assert!(
        run.sweep().candidates[winner(&run).unwrap().0].is_lossy(),
        "{dir:?}"
    );
    assert!(result["best_lossless_rate"].is_number(), "{result}");
    assert!(
        result["best_lossless_command"]
            .as_str()
            .unwrap()
            .contains("--kv-cache-dtype auto")
    );
}
