//! Shared by the benchmarks and the tests on the virtual clock. Each of them uses only a part.
#![allow(dead_code)]

pub mod cases;
pub mod deployments;
pub mod fleet;
pub mod gpu;
pub mod machine;
pub mod steps;

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Maps `0..count` on every core.
pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (next, done) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let threads = setting(
        "THREADS",
        std::thread::available_parallelism().map_or(1, usize::from),
    );
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                for index in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
                    .take_while(|index| *index < count)
                {
                    let result = work(index);
                    done.lock().unwrap().push((index, result));
                }
            });
        }
    });
    let mut done = done.into_inner().unwrap();
    done.sort_by_key(|(index, _)| *index);
    done.into_iter().map(|(_, result)| result).collect()
}

/// A number from the environment, for shorter or longer runs.
pub fn setting(name: &str, default: usize) -> usize {
    std::env::var(name)
        .ok()
        .and_then(|value| value.parse().ok())
        .unwrap_or(default)
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    servetune::stats::sample::median(values).unwrap_or(f64::NAN)
}

/// The percentage of outcomes that are true.
pub fn percent(outcomes: impl IntoIterator<Item = bool>) -> f64 {
    100.0 * servetune::stats::sample::mean(outcomes.into_iter().map(f64::from)).unwrap_or(f64::NAN)
}

/// Whether `cargo bench` is running this, and not `cargo test --all-targets`.
pub fn is_benchmarking() -> bool {
    std::env::args().any(|argument| argument == "--bench")
}

/// Whether `CASE` is unset or names this index.
pub fn is_chosen(index: usize) -> bool {
    setting("CASE", index) == index
}

/// Keeps a slow answer on disk, for as long as the scheduler and `sources` stay the same.
pub fn kept(sources: &[&str], work: impl FnOnce() -> f64) -> f64 {
    let texts = [
        include_str!("../../src/performance/scheduler.rs"),
        include_str!("../../src/performance/rank.rs"),
    ]
    .into_iter()
    .chain(sources.iter().copied());
    let key = texts
        .flat_map(str::bytes)
        .filter(u8::is_ascii_alphanumeric)
        .fold(0, |hash, byte| servetune::domain::mix(hash, byte.into()));
    let path = format!("{}/truth-{key:016x}", env!("CARGO_TARGET_TMPDIR"));
    std::fs::read_to_string(&path)
        .ok()
        .and_then(|text| text.parse().ok())
        .unwrap_or_else(|| {
            let answer = work();
            std::fs::write(&path, answer.to_string()).unwrap();
            answer
        })
}

static MISSED: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Notes a target that was not `met`, so that the benchmark fails once it has printed all its figures.
pub fn expect(met: bool, target: impl ToString) {
    if !met {
        MISSED.lock().unwrap().push(target.to_string());
    }
}

/// Runs the parts that the command line names, or all of them.
pub fn run_parts(parts: &[(&str, fn())]) {
    let named: Vec<String> = std::env::args()
        .skip(1)
        .filter(|argument| !argument.starts_with('-'))
        .collect();
    for (name, part) in parts.iter().filter(|(name, _)| {
        is_benchmarking() && (named.is_empty() || named.iter().any(|it| it == name))
    }) {
        println!("\n{name}\n");
        part();
    }
    let missed = MISSED.lock().unwrap();
    if !missed.is_empty() {
        println!("\nMissed:\n  {}", missed.join("\n  "));
        std::process::exit(1);
    }
}
