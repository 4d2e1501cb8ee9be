//! Which of several equal candidates wins.

use crate::simulated::cases::{CASES, winner};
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
    }
}
