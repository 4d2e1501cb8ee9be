//! A replica as it lives in its fleet: routing, bursts, the winner by GPUs, and a router's backends.

use std::fmt::Write;

use serde_json::Value;
use servetune::conclude::{Summary, standings};
use servetune::domain::{Fleet, FleetShare, Load, Purpose, Routing, Shape, TrialPlan, uniform};
use servetune::store::Run;

use crate::simulated::cases::{CASES, Case};
use crate::simulated::fleet::{self, calls};
use crate::support::router::routed;
use crate::support::{ONE, QUICK, Scratch, number};

const CHAT: Case = Case {
    workload: "input-len: 2000, output-len: 20, conversations: {turns: 8, turn-len: 100, think-time: 2s}",
    slo: "p95-ttft: 500ms",
    seqs: "128",
    tokens: "2048",
    ..CASES[0]
};

fn sizing(scratch: &Scratch, run: &Run, sets: &str) -> Value {
    let line = format!("report {} --json {sets}", run.folder.path.display());
    scratch.run(&line).exits(0).json()["workloads"][0]["sizing"].take()
}

#[test]
fn conversations_are_sized_for_the_hits_that_a_service_leaves_them() {
    let (scratch, target) = (Scratch::new(), 160.0);
    let (run, _dir) = CHAT.run(0, &["capacity.target-rate=160"]);
    let sized = sizing(&scratch, &run, "");
    let [advised, sticky] =
        ["replicas", "replicas_if_sticky"].map(|key| sized[key].as_u64().unwrap() as usize);
    let calls = calls(&CHAT.workload(), target, 70.0);
    let serve = |replicas, routing| {
        let fleet = fleet::Fleet {
            model: CHAT.model,
            replicas,
            routing,
            spread: 16,
        };
        let served = fleet.serve(&run.sweep().candidates[0], &calls, 30.0);
        (
            served.meets(&run.sweep().workloads[0].slo, |at_s| at_s > 30.0),
            served.hit_pct,
        )
    };
    let ((is_enough, hits), summary) = (serve(advised, Routing::Random), Summary::of(&run));
    let measured = summary.rankings[0].rows[0].metric("cache_hit_pct").unwrap();
    assert!(
        is_enough && (measured - hits).abs() < 5.0,
        "{advised}: {measured} against {hits}"
    );
    assert!(
        !serve(sticky, Routing::Random).0 && serve(sticky, Routing::Sticky).0,
        "{sized}"
    );
    let words = format!("{advised} replicas, or {sticky} behind a cache-aware router");
    assert!(
        scratch
            .read(run.folder.path.join("report.md"))
            .contains(&words)
    );

    // A run without a target has not seen the fleet, so its model has to.
    let (alone, _dir) = CHAT.run(0, &[]);
    let late = sizing(&scratch, &alone, "--set capacity.target-rate=160");
    assert!(
        late["is_predicted"] == true
            && late["replicas"].as_u64().unwrap().abs_diff(advised as u64) <= 2,
        "{late}"
    );
    scratch
        .run(&format!("report {}", alone.folder.path.display()))
        .says("one replica that sees all of its traffic");
}

#[test]
fn a_turn_finds_what_the_last_visit_left_after_all_the_time_since() {
    let turn = |place: u32| Shape {
        history: 100 * place,
        pause_s: 2.0,
        ..Shape::default()
    };
    let own = FleetShare {
        routing: Routing::Random,
        share: 0.3,
    };
    let mut visits = 0;
    for caller in 0..500 {
        let mut last = None;
        for (place, shape) in own.visits(caller, (0..10).map(turn), 1.0) {
            let wanted = last.map_or((0, 0.0), |last: usize| {
                (100 * (last as u32 + 1), 3.0 * (place - last) as f32 - 1.0)
            });
            assert_eq!((shape.history, shape.pause_s), wanted);
            (last, visits) = (Some(place), visits + 1);
        }
    }
    assert!((1400..1600).contains(&visits), "{visits}");
}

#[test]
fn a_sticky_router_gives_a_replica_its_part_of_the_prefixes_in_trials_and_forecasts_alike() {
    let workload = Case {
        workload: "input-len: 100, output-len: 4, cache-hit-pct: 50, prefix-groups: 40",
        ..CHAT
    }
    .workload();
    let fleet = Fleet {
        routing: Routing::Sticky,
        rate: 78.0,
        is_replayed: false,
    };
    let plan = TrialPlan {
        fleet: fleet.share_at(10.0),
        ..TrialPlan::counted(0, Purpose::Decide, Load::Rate(10.0), 1, 500)
    };
    let (schedule, traffic) = (
        workload.schedule(&plan, None),
        fleet.traffic_at(&workload.long_run(), 10.0, 1.0).unwrap(),
    );
    let most = [
        schedule.callers.map(|it| it.drawn().shape.group).max(),
        traffic.shapes.iter().map(|it| it.group).max(),
    ];
    assert_eq!((schedule.primers.len(), most), (6, [Some(5); 2]));
}

#[test]
fn with_a_target_the_set_up_that_needs_the_fewest_gpus_wins() {
    let case = Case {
        seqs: "128, 256",
        tokens: "2048",
        ..CASES[0]
    };
    let (mut run, _dir) = case.run(0, &["capacity.target-rate=29"]);
    // The first carries more on each GPU, but only in replicas of four.
    run.header.sweep.candidates[0].set("tensor-parallel-size", 4);
    for (state, rate) in run.states.iter_mut().zip([44.0, 10.0]) {
        let own = state.workloads.get_mut(&0).unwrap();
        (
            own.finding
                .as_mut()
                .unwrap()
                .estimate
                .as_mut()
                .unwrap()
                .rate,
            own.confirmed,
        ) = (rate, Some(rate));
    }
    let gpus = |run: &Run| {
        Summary::of(run).rankings[0]
            .rows
            .iter()
            .map(|row| row.fleet_gpus.unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!((standings(&run, 0), gpus(&run)), (vec![1, 0], vec![3, 4]));

    // Once the run has ended, only a confirmed saving counts.
    run.states[1].workloads.get_mut(&0).unwrap().confirmed = None;
    assert_eq!(standings(&run, 0), [0, 1]);
    assert!(
        Summary::of(&run).rankings[0]
            .advice
            .concat()
            .contains("only 3 GPUs")
    );
    run.ending = None;
    assert_eq!(standings(&run, 0), [1, 0]);
    run.header.sweep.capacity.as_mut().unwrap().target_rate = Some(40.0);
    assert_eq!(standings(&run, 0), [0, 1]);
}

#[test]
fn guided_confirms_a_smaller_replica_that_carries_less_on_each_gpu() {
    // On this simulator the tensor-parallel size changes the count of GPUs and nothing else.
    let case = Case {
        seqs: "1",
        tokens: "2048",
        ..CASES[0]
    };
    let sweep = "sweep=[{max-num-seqs: [1]}, {max-num-seqs: [128], tensor-parallel-size: [2]}]";
    let winner = |sets: &[&str]| {
        let (run, _dir) = case.run(0, &[&[sweep, "search.strategy=guided"], sets].concat());
        let first = standings(&run, 0)[0];
        (
            run.sweep().candidates[first].gpus(),
            run.states[first].confirmed(0).is_some(),
        )
    };
    assert_eq!(
        [winner(&[]), winner(&["capacity.target-rate=0.5"])],
        [(2, true), (1, true)]
    );
}

/// An hour at about 8 requests a second times `factor`, with its times as `rounded` leaves them.
fn log(factor: impl Fn(f64) -> f64, rounded: impl Fn(f64) -> f64) -> String {
    let (mut rows, mut at_s) = ("timestamp,input_tokens,output_tokens\n".to_owned(), 0.0);
    for row in 0.. {
        at_s -= (1.0 - uniform(5, row)).ln() / (8.0 * factor(at_s));
        if at_s > 3600.0 {
            break;
        }
        writeln!(rows, "{:.3},50,2", rounded(at_s)).unwrap();
    }
    rows
}

#[test]
fn a_burst_raises_the_count_and_a_slow_swing_or_a_rounded_time_does_not() {
    let scratch = Scratch::with(QUICK);
    let sized = |rows: String, out: &str| {
        scratch.write("log.csv", rows);
        let sets = "--set 'workload={dataset: log.csv}' --set capacity.target-rate=480";
        let ended = scratch
            .run(&format!("run sweep.yaml --out {out} {ONE} {sets}"))
            .exits(0);
        (
            scratch.json(&format!("{out}/result.json"))["workloads"][0]["sizing"].take(),
            ended,
        )
    };
    let burst = |at_s: f64| {
        if (1200.0..1240.0).contains(&at_s) {
            3.0
        } else {
            1.0
        }
    };
    let (sizing, ended) = sized(log(burst, |at_s| at_s), "burst");
    ended.says("busiest 40 s, 20 min after its first request");
    assert!(
        (26..=32).contains(&sizing["replicas"].as_u64().unwrap()),
        "{sizing}"
    );
    let swing = |at_s: f64| if at_s > 1500.0 { 3.0 } else { 1.0 };
    let (sizing, _) = sized(log(swing, |at_s| at_s), "swing");
    assert!(
        sizing["replicas"] == 10 && sizing["burst"].is_null(),
        "{sizing}"
    );
    let (sizing, _) = sized(log(|_| 1.0, |at_s| (at_s / 60.0).floor() * 60.0), "minutes");
    assert!(
        sizing["replicas"] == 10 && sizing["burst"].is_null(),
        "{sizing}"
    );
}

#[test]
fn every_backend_is_read_and_one_that_gets_nothing_shows() {
    let scratch = Scratch::with(QUICK).set("VLLM_SERVER_DEV_MODE", 1);
    let [(_first, url), (_idle, other)] = ["", ""].map(|flags| scratch.simulator(flags));
    let server = |backends: String| {
        format!(
            "{ONE} --set 'server={{url: \"{url}\", backends: \"{backends}\", startup-timeout: 1s}}'"
        )
    };
    let ended = scratch
        .sweep(&format!(
            "{} --set capacity.target-rate=100",
            server(format!("{url}, {other}"))
        ))
        .exits(0);
    ended
        .says("50 req/s for the fleet of 2 replicas")
        .says("took 2.0 times an even share")
        .says("4 replicas on 4 GPUs");
    assert_eq!(
        scratch.json("out/result.json")["workloads"][0]["backends"]["replicas"][1]["requests"],
        0.0
    );
    scratch
        .run(&format!(
            "plan sweep.yaml {}",
            server(format!("{url} {url}/"))
        ))
        .exits(2)
        .says("is listed twice");
    let (_silent, silent) = scratch.simulator("--disable-log-stats");
    scratch
        .run(&format!(
            "run sweep.yaml --out none {}",
            server(format!("{url} {silent}"))
        ))
        .says("gives no metrics");
}

#[test]
#[ignore = "needs vllm-router"]
fn a_real_routers_replicas_are_each_reset_and_read_and_its_retries_count_as_errors() {
    let scratch = Scratch::with(QUICK).set("VLLM_SERVER_DEV_MODE", 1);
    let run = |flags: &[&str], out: &str| {
        let fleet = routed(
            &scratch,
            flags,
            "--policy round_robin --disable-circuit-breaker --health-failure-threshold 1000",
        );
        let sets = "--set search.max-trial-time=4s --set workload.input-len=512 --set workload.cache-hit-pct=50 --set workload.prefix-groups=20";
        scratch.run(&format!(
            "run sweep.yaml --out {out} {ONE} {sets} --set \"server={}\"",
            fleet.server.replace('"', "'")
        ))
    };
    run(&[""; 4], "out").exits(0).omits("could not be reset");
    let fleet = scratch.json("out/result.json")["workloads"][0]["backends"].take();
    assert!(
        fleet["busiest_over_mean"].as_f64() < Some(1.1)
            && fleet["replicas"].as_array().unwrap().len() == 4,
        "{fleet}"
    );
    // A prefix that only one replica had been given would miss on the three others.
    assert!(
        (number(&scratch.table("out/results.csv")[0], "cache_hit_pct") - 50.0).abs() < 1.0,
        "{fleet}"
    );

    run(&["", "", "--sim-refuse-every 3"], "erring")
        .exits(3)
        .says("the router hid errors of http");
    assert!(
        scratch
            .read("erring/trials.csv")
            .contains("the router retried")
    );
}
