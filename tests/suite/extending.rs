//! `run --extend`: what is carried over, and what is measured again.

use nix::sys::signal::Signal;
use servetune::store::Run;

use crate::simulated::cases::{CASES, Case, server_s, winner};
use crate::simulated::gpu::Model;
use crate::support::{ONE, QUICK, Scratch};

const GRID: Case = Case {
    seqs: "8, 16",
    tokens: "1024",
    ..CASES[3]
};

fn best(run: &Run) -> (&str, Option<f64>) {
    let index = winner(run).unwrap().0;
    (
        &run.sweep().candidates[index].id,
        run.states[index].confirmed(0),
    )
}

#[test]
fn a_losing_value_costs_one_start_and_a_winning_one_a_check_of_the_machine() {
    let (old, dir) = GRID.run(1, &[]);
    let losing = Case {
        seqs: "4, 8, 16",
        ..GRID
    }
    .run_extending(2, &[], dir.path())
    .0;
    assert_eq!((losing.starts(), best(&losing)), (1, best(&old)));

    let wider = Case {
        seqs: "8, 16, 64",
        ..GRID
    };
    let ((winning, _kept), fresh) = (wider.run_extending(2, &[], dir.path()), wider.run(3, &[]).0);
    assert!(winning.starts() <= 3 && best(&winning).1.is_some() && winning.warnings.is_empty());
    assert_eq!(
        winning
            .states
            .iter()
            .map(|state| state.carried_from.is_some())
            .collect::<Vec<_>>(),
        [true, false, false]
    );
    let (own, whole) = (winner(&winning).unwrap().1, winner(&fresh).unwrap().1);
    assert!(
        best(&winning).0 == best(&fresh).0 && (whole.low..whole.high).contains(&Some(own.rate)),
        "{own:?} {whole:?}"
    );
    assert_eq!(
        wider.run_extending(4, &[], &winning.folder.path).0.starts(),
        0
    );
}

#[test]
fn a_value_that_only_a_faster_machine_makes_the_best_does_not_win() {
    let (_, dir) = GRID.run(1, &[]);
    let faster = Case {
        seqs: "8, 12, 16",
        model: Model {
            slowdown: 0.6,
            ..GRID.model
        },
        ..GRID
    };
    let run = faster.run_extending(2, &[], dir.path()).0;
    assert!(best(&run).0.starts_with("seqs-16") && best(&run).1.is_some());
    assert!(
        run.warnings[0].contains("the machine's speed")
            && run.states.iter().all(|state| state.carried_from.is_none())
    );
}

#[test]
fn another_budget_is_confirmed_in_half_the_time() {
    let case = Case {
        seqs: "16, 32, 64",
        ..GRID
    };
    let (_, dir) = case.run(1, &[]);
    for budget in ["slo.p99-e2el=450ms", "slo.p99-e2el=900ms"] {
        let (extended, fresh) = (
            case.run_extending(2, &[budget], dir.path()).0,
            case.run(3, &[budget]).0,
        );
        assert!(best(&extended).1.is_some());
        let ratio = winner(&extended).unwrap().1.rate / winner(&fresh).unwrap().1.rate;
        assert!(
            (ratio - 1.0).abs() < 0.1 && server_s(&extended) < 0.5 * server_s(&fresh),
            "{budget}: {ratio}, {}",
            server_s(&extended)
        );
    }
}

#[test]
fn auto_goes_on_from_what_it_chose_before() {
    let drawn = crate::simulated::deployments::DEPLOYMENTS[0].draw(1);
    let ((old, dir), scratch) = (drawn.run(&[]), Scratch::new());
    let earlier = &[(dir.path(), servetune::run::Relation::Evidence)];
    let run = servetune::run::simulated::simulate_run(
        drawn.sweep(&[]),
        &scratch.path("new"),
        earlier,
        |server| drawn.machine(server),
    )
    .unwrap();
    assert!(
        run.starts() < old.starts() - 1 && best(&run) == best(&old),
        "{} starts",
        run.starts()
    );
}

fn with_format_1() -> Scratch {
    let scratch = Scratch::with(&QUICK.replace("[1, 4]", "[1, 2, 4]"));
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");
    scratch
        .launch("cp", &["-r", fixture, "old"])
        .wait()
        .exits(0);
    scratch
}

#[test]
fn it_builds_on_format_1_survives_a_kill_and_leaves_the_old_folder_alone() {
    let scratch = with_format_1();
    let version = &scratch.events("old", "seqs-4", "ready")[0]["info"]["version"];
    let scratch = scratch.set("SERVETUNE_SIM_VERSION", version.as_str().unwrap());
    let mut run = scratch.start("run sweep.yaml --out new --extend old");
    run.wait_for("seqs-2: ready");
    let live = scratch.run("status new --json").exits(0).json();
    assert_eq!(
        (&live["state"], &live["total"], &live["best"]["candidate"]),
        (&"running".into(), &3.into(), &"seqs-4".into())
    );
    run.end_with(Signal::SIGKILL);
    scratch.assert_clean_soon();
    scratch.run("status new").exits(0).says("Dead");
    scratch.run("resume new").exits(0).omits("seqs-1: starting");
    let folders = scratch.column("new", "measured_in");
    assert!(folders[1] == "new" && folders[2] == "old", "{folders:?}");
    scratch
        .run("status new")
        .exits(0)
        .says("Ended")
        .says("3 of 3 candidates done");
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");
    scratch
        .launch("diff", &["-r", fixture, "old"])
        .wait()
        .exits(0);
}

#[test]
fn what_differs_is_said_and_measured() {
    for (set, difference) in [
        (
            "--set workload.input-len=120",
            "input-len was 100 and is now 120",
        ),
        ("", "and is now vLLM 9.9"),
    ] {
        let scratch = with_format_1().set("SERVETUNE_SIM_VERSION", "9.9");
        scratch
            .sweep(&format!("--extend old {set}"))
            .exits(0)
            .says(difference);
        assert_eq!(scratch.column("out", "measured_in"), ["out"; 3]);
    }
    with_format_1()
        .sweep("--extend nowhere")
        .exits(2)
        .says("--extend");
}

#[test]
fn a_stricter_search_is_confirmed_anew() {
    let (_, dir) = GRID.run(1, &[]);
    for set in ["search.confirm=full-node", "search.tolerance=2%"] {
        let run = GRID.run_extending(2, &[set], dir.path()).0;
        assert!(run.starts() > 0 && best(&run).1.is_some(), "{set}");
    }
}

#[test]
fn a_displacement_that_there_was_no_time_to_check_is_said() {
    let (_, dir) = GRID.run(1, &[]);
    let wider = Case {
        seqs: "8, 16, 64",
        ..GRID
    };
    let run = wider
        .run_extending(2, &["search.time-limit=200s"], dir.path())
        .0;
    assert!(
        run.warnings.concat().contains("may owe its place"),
        "{:?}",
        run.warnings
    );
    assert_eq!(run.ending, Some(servetune::domain::Ending::TimeLimit));
}

#[test]
fn a_start_that_timed_out_is_tried_again() {
    let scratch = Scratch::with(QUICK);
    let slow = format!("{ONE} --set server.args.sim-start-time=3");
    scratch
        .run(&format!(
            "run sweep.yaml --out old {slow} --set server.startup-timeout=1s"
        ))
        .exits(1);
    scratch.sweep(&format!("--extend old {slow}")).exits(0);
}

#[test]
fn a_url_with_other_limits_is_another_server() {
    let scratch = Scratch::with(QUICK).set("VLLM_SERVER_DEV_MODE", 1);
    let (server, url) = scratch.simulator("--max-num-seqs 2");
    let by_url = format!("--set 'server={{url: \"{url}\"}}' --set sweep=null");
    scratch
        .run(&format!("run sweep.yaml --out old {by_url}"))
        .exits(0);
    server.end_with(Signal::SIGTERM);
    let port = url.rsplit(':').next().unwrap();
    let _server = scratch.simulator(&format!("--max-num-seqs 4 --port {port}"));
    scratch
        .sweep(&format!("--extend old {by_url} --set slo.p90-e2el=300ms"))
        .exits(0)
        .says("its cap on sequences was 2 and is now 4");
}
