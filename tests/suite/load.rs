//! The load generator keeps its schedule, and hides no queue.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::stand_in::{Reply, StandIn};
use crate::support::{BINARY, Scratch, signal, wait_until};

#[test]
fn the_last_request_leaves_on_schedule() {
    let server = StandIn::new(|_| None);
    let result = Scratch::new()
        .run(
            &server.bench("--num-prompts 2000 --request-rate 200 --burstiness inf --save-detailed"),
        )
        .exits(0)
        .json();
    // The median of the last few, so that one hiccup of the host does not decide.
    let mut lateness: Vec<f64> = (1901..=2000)
        .map(|number| result["start_times"][number - 1].as_f64().unwrap() - number as f64 / 200.0)
        .collect();
    lateness.sort_by(f64::total_cmp);
    assert!(lateness[0] > -1e-3 && lateness[50] < 0.1, "{lateness:?}");
}

/// Holds every reply after the probe's last, which is its first of full length, until `streams` requests are open.
fn gate(streams: usize) -> StandIn {
    let open = AtomicUsize::new(0);
    StandIn::new(move |request| {
        if request.wanted() > 1 && open.fetch_add(1, Ordering::Relaxed) > 0 {
            wait_until("all streams to open", || {
                open.load(Ordering::Relaxed) > streams
            });
        }
        None
    })
}

#[test]
fn the_open_file_limit_is_raised_and_no_pool_limits_the_streams() {
    servetune::load::raise_file_limit(600).unwrap();
    let (server, scratch) = (gate(500), Scratch::new());
    let under = |limit: &str| {
        scratch
            .launch(
                "bash",
                &[
                    "-c",
                    &format!(
                        "ulimit {limit} 256; exec '{BINARY}' {}",
                        server.bench("--num-prompts 500")
                    ),
                ],
            )
            .wait()
    };
    under("-n").exits(2).says("the hard limit is 256");
    assert!(server.requests().is_empty());
    assert_eq!(under("-Sn").exits(0).json()["completed"], 500);
}

#[test]
fn closed_idle_connections_fail_no_request() {
    let server = StandIn::new(|request| {
        Some(Reply {
            hang_up: true,
            ..Reply::usual(request)
        })
    });
    assert_eq!(
        Scratch::new()
            .run(&server.bench("--num-prompts 200 --max-concurrency 4"))
            .exits(0)
            .json()["completed"],
        200
    );
}

#[test]
fn time_under_a_cap_counts_from_the_schedule() {
    let server = StandIn::new(|request| request.generates().then(|| Reply::counted(20, 3, 500)));
    let result = Scratch::new()
        .run(&server.bench(
            "--num-prompts 8 --request-rate 10 --burstiness inf --max-concurrency \
                 1 --metric-percentiles 100",
        ))
        .exits(0)
        .json();
    let (from_schedule, from_send) = (
        result["p100_e2el_from_schedule_ms"].as_f64().unwrap(),
        result["median_e2el_ms"].as_f64().unwrap(),
    );
    assert!(
        (3300.0..4500.0).contains(&from_schedule) && (500.0..1000.0).contains(&from_send),
        "{result}"
    );
}

#[test]
fn a_trial_in_which_the_client_paused_is_flagged_and_repeated() {
    let server = StandIn::new(|_| None);
    let scratch = Scratch::with(&server.sweep("input-len: 20, output-len: 2"));
    let mut run = scratch.start(
        "run sweep.yaml --out out --set 'search={rates: [30], max-trial-time: 3s}' \
             --set slo.p90-e2el=1s",
    );
    run.wait_for("one request at a time");
    let before = server.generations().len();
    wait_until("the trial", || server.generations().len() > before + 5);
    signal(run.pid(), Signal::SIGSTOP);
    std::thread::sleep(Duration::from_millis(500));
    signal(run.pid(), Signal::SIGCONT);
    run.wait().exits(0);
    let trials = scratch.events("out", "default", "trial");
    assert_eq!(
        (
            &trials[1]["trial"]["client_limited"],
            &trials[1]["trial"]["plan"]
        ),
        (&true.into(), &trials[2]["trial"]["plan"])
    );
}
