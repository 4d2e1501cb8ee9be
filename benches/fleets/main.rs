//! Sizing against whole fleets. All figures are simulated; `router` needs `SERVETUNE_TEST_ROUTER`.
//!
//! `SEEDS` (10), `FIRST_SEED` (0) and `CASE` change the run, and `VERBOSE=1` prints every fleet. Seeds below 7,000 are for
//! development. It exits 1 if a target is missed.

mod drawn;
mod routed;
#[path = "../support/mod.rs"]
mod simulated;
#[path = "../../tests/suite/support/mod.rs"]
mod support;

fn main() {
    simulated::run_parts(&[("drawn", drawn::drawn), ("router", routed::router)]);
}
