//! Kills servetune or a server at random moments, and resumes. `CHAOS_ROUNDS` and `THREADS` make it longer.

use std::collections::HashSet;
use std::time::Duration;

use nix::sys::signal::Signal;
use servetune::domain::mix;

use crate::simulated::{in_parallel, setting};
use crate::support::{QUICK, Scratch, signal};

const IDS: [&str; 3] = ["seqs-1", "seqs-2", "seqs-8"];

fn round(seed: u64) {
    let scratch = Scratch::with(
        &QUICK
            .replace("[1, 4]", "[1, 2, 8]")
            .replace("h100-8b", "h100-8b, gpus: [0, 1]")
            .replace("output-len: 4", "output-len: 12"),
    );
    let trials = || IDS.map(|id| scratch.events("out", id, "trial"));
    let (mut kept, mut announced) = (trials(), 0);
    for attempt in 0..4 {
        let mut run = scratch.start(if attempt == 0 {
            "run sweep.yaml --out out"
        } else {
            "resume out --retry-failed"
        });
        run.wait_for("3 candidates");
        let dice = mix(seed, attempt);
        let ended = if attempt < 3 {
            std::thread::sleep(Duration::from_millis(dice % 3000));
            if (dice >> 20).is_multiple_of(2) {
                scratch
                    .process("sim serve")
                    .into_iter()
                    .for_each(|server| signal(server, Signal::SIGKILL));
                std::thread::sleep(Duration::from_millis((dice >> 40) % 1500));
            }
            run.end_with(if (dice >> 30).is_multiple_of(3) {
                Signal::SIGTERM
            } else {
                Signal::SIGKILL
            })
        } else {
            run.wait().exits(0)
        };
        scratch.assert_clean_soon();
        announced += ended
            .stderr
            .lines()
            .filter(|line| line.contains(" request in ") || line.contains(" requests in "))
            .count();
        let now = trials();
        assert!(
            now.iter()
                .zip(&kept)
                .all(|(now, kept)| now.starts_with(kept)),
            "seed {seed} lost a trial"
        );
        kept = now;
    }
    assert!(
        kept.concat().len() >= announced
            && scratch.table("out/trials.csv").len() == kept.concat().len(),
        "seed {seed} lost a trial"
    );
    for trials in kept {
        let sound = trials
            .iter()
            .map(|entry| &entry["trial"])
            .filter(|trial| trial["client_limited"] == false);
        let seeds: Vec<String> = sound
            .map(|trial| trial["plan"]["seed"].to_string())
            .collect();
        assert_eq!(
            seeds.len(),
            seeds.iter().collect::<HashSet<_>>().len(),
            "seed {seed} repeated a trial"
        );
    }
    assert_eq!(
        scratch.column("out", "candidate")[0],
        "seqs-8",
        "seed {seed}:\n{}",
        scratch.read("out/report.md")
    );
}

#[test]
fn no_trial_is_lost_or_repeated_no_process_survives_and_the_best_still_wins() {
    in_parallel(setting("CHAOS_ROUNDS", 4), |seed| round(seed as u64));
}
