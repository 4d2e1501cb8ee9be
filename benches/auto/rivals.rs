//! Random search and Optuna's TPE over the same candidates. Each spends a start on one, and is told its true rate.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::truth::Truth;

pub const STARTS: [usize; 2] = [10, 30];

/// As a share of `best`.
fn share(truth: &Truth, choices: &[usize], range: (f64, f64), best: f64) -> f64 {
    truth.rate(&truth.candidate(choices), range, 0.02) / best
}

/// The best share after each number of `STARTS`. Candidates that cannot start cost it nothing.
pub fn random(truth: &Truth, best: f64, seed: u64) -> [f64; 2] {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let drawn = std::iter::repeat_with(|| {
        truth
            .axes
            .iter()
            .map(|(_, values)| rng.random_range(0..values.len()))
            .collect::<Vec<_>>()
    });
    let mut found = 0.0f64;
    let so_far: Vec<f64> = drawn
        .filter(|choices| truth.starts(&truth.candidate(choices)))
        .take(STARTS[1])
        .map(|choices| {
            if truth.carries(&truth.candidate(&choices), found.max(0.05) * best) {
                found = found.max(share(
                    truth,
                    &choices,
                    (found.max(0.05) * best, 1.05 * best),
                    best,
                ));
            }
            found
        })
        .collect();
    STARTS.map(|starts| so_far[starts - 1])
}

/// The same. `python` has Optuna.
pub fn tpe(truth: &Truth, best: f64, seed: u64, python: &str) -> [f64; 2] {
    let axis = |(_, values): &(&str, Vec<Value>)| json!({"size": values.len(), "ordered": values.len() > 2});
    let axes: Value = truth.axes.iter().map(axis).collect();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/auto/tpe.py");
    let mut child = Command::new(python)
        .args([script, &axes.to_string(), &seed.to_string()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut answers, asked) = (
        child.stdin.take().unwrap(),
        BufReader::new(child.stdout.take().unwrap()),
    );
    let mut shares = Vec::new();
    for line in asked.lines() {
        let choices: Vec<usize> = serde_json::from_str(&line.unwrap()).unwrap();
        let starts = truth.starts(&truth.candidate(&choices));
        let found = if starts {
            share(truth, &choices, (0.1 * best, 1.05 * best), best)
        } else {
            0.0
        };
        shares.extend(starts.then_some(found));
        if shares.len() == STARTS[1] {
            break;
        }
        writeln!(answers, "{found}").unwrap();
    }
    drop(answers);
    assert!(child.wait().unwrap().success());
    STARTS.map(|starts| shares[..starts].iter().copied().fold(0.0, f64::max))
}
