//! The gate when the old winner is gone, why a night is slower, and sizing again.

use servetune::conclude::gate::compare;
use servetune::estimate::Outcome;
use servetune::report::Report;

use crate::reports::{SWEEP, night};
use crate::simulated::cases::{BOUND_BY, CASES, Case, winner};
use crate::simulated::gpu::Model;
use crate::support::{ONE, QUICK, Scratch, number};

#[test]
fn an_old_winner_that_is_no_longer_listed_is_measured_and_cannot_win() {
    let scratch = Scratch::with(QUICK);
    scratch.run("run sweep.yaml --out old").exits(0);
    let slower = "--set sweep.max-num-seqs=[2] --set server.args.sim-speed=0.5 --compare-to old";
    scratch
        .sweep(slower)
        .exits(4)
        .says("REGRESSION: the old winner seqs-4")
        .says("Cause: ");
    assert_eq!(scratch.column("out", "rank"), ["1", ""]);
    assert!(scratch.read("out/best.yaml").contains("max-num-seqs: 2"));
    let comparison = &scratch.json("out/result.json")["comparison"];
    assert!(
        comparison["outcome"] == "regression"
            && comparison["causes"][0]["change_pct"].as_f64() > Some(20.0),
        "{comparison}"
    );
    assert!(
        scratch
            .read("out/metrics.prom")
            .contains(r#"outcome="regression"} 1"#)
    );
    for name in ["report.md", "report.html"] {
        assert!(
            scratch.read(format!("out/{name}")).contains("Cause: "),
            "{name}"
        );
    }
}

#[test]
fn without_the_old_winner_the_rest_is_judged() {
    let scratch = Scratch::new();
    night(&scratch, "old", SWEEP, 1, 1.0);
    for (dir, values, slowdown) in [
        ("common", "[2, 16]", 1.3),
        ("apart", "[16]", 2.0),
        ("wider", "[2, 16]", 1.0),
    ] {
        night(
            &scratch,
            dir,
            &SWEEP.replace("[2, 4, 8]", values),
            2,
            slowdown,
        );
    }
    scratch
        .run("compare old common")
        .exits(4)
        .says("1 candidate in common")
        .says("is not in the new sweep");
    scratch
        .run("compare old apart")
        .exits(4)
        .says("the best rate");
    scratch
        .run("compare old wider --threshold 10%")
        .exits(0)
        .says("No regression");
    // Killed before its end, it may lack its best.
    let journal = scratch.read("apart/run.jsonl");
    scratch.write(
        "apart/run.jsonl",
        journal.split_inclusive('\n').next().unwrap(),
    );
    scratch
        .run("compare old apart --fail-inconclusive")
        .exits(4)
        .says("nothing else to judge by");
}

#[test]
fn the_part_that_became_slower_is_named() {
    for (part, index) in BOUND_BY {
        let (case, scratch) = (
            Case {
                seqs: "128",
                tokens: "2048",
                ..CASES[index]
            },
            Scratch::new(),
        );
        let ((_, old), (_, new)) = (case.run(1, &[]), case.weakened(part).run(2, &[]));
        let comparison = scratch
            .run(&format!(
                "compare {} {} --json",
                old.path().display(),
                new.path().display()
            ))
            .json();
        let cause = &comparison["causes"][0];
        assert!(
            cause["part"] == part
                && (10.0..20.0).contains(&cause["change_pct"].as_f64().unwrap().abs()),
            "{comparison:#}"
        );
        assert!(comparison["at_equal_load"]["default"]["tpot_ms"][1].is_number());
    }
}

#[test]
fn history_finds_the_night_of_a_step_and_what_changed() {
    let scratch = Scratch::new();
    for number in 0..6 {
        let (seed, slowdown) = if number < 4 { (0, 1.0) } else { (1, 1.2) };
        let yaml = SWEEP
            .replace("[2, 4, 8]", "8")
            .replace("h100-8b", &format!("h100-8b, args: {{seed: {seed}}}"));
        night(&scratch, &format!("runs/{number}"), &yaml, number, slowdown);
    }
    std::os::unix::fs::symlink("1", scratch.path("runs/reference")).unwrap();
    scratch
        .run("history runs")
        .exits(0)
        .says("(1); the slope is -")
        .says("(4). What changed: --seed: 0 -> 1; ");
    let nights = scratch.table("runs/history.csv");
    assert!(nights[1]["change_pct"] == "0" && number(&nights[4], "step_pct") < -12.0);
    assert_eq!(
        nights
            .iter()
            .filter(|night| !night["step_pct"].is_empty())
            .count(),
        1
    );
}

#[test]
fn a_finished_run_is_sized_and_priced_again() {
    let scratch = Scratch::new();
    night(
        &scratch,
        "run",
        &format!("{SWEEP}capacity: {{target-rate: 100, headroom: 10%, gpu-hour-cost: 2 EUR}}"),
        1,
        1.0,
    );
    let sets = "--set capacity.peak-factor=3 --set capacity.spare-replicas=2 --set capacity.gpu-hour-cost=4";
    let result = scratch
        .run(&format!("report run --json {sets}"))
        .exits(0)
        .json();
    let workload = &result["workloads"][0];
    let replicas = (330.0 / workload["recommended_rate"].as_f64().unwrap()).ceil() + 2.0;
    assert_eq!(
        (
            workload["sizing"]["cost_per_hour"].as_f64(),
            &workload["sizing"]["currency"]
        ),
        (Some(4.0 * replicas), &"EUR".into())
    );
    assert!(
        scratch
            .read("run/deploy/kubernetes.yaml")
            .contains(&format!("replicas: {replicas} "))
    );
    scratch
        .run("report run --set workload.input-len=5")
        .exits(2)
        .says("--extend");
    scratch
        .run("report run --set capacity.peak-factor=0.5")
        .exits(2)
        .says("from 1 to");
}

#[test]
fn a_server_by_url_has_the_gpus_and_the_limits_that_it_reports() {
    let scratch = Scratch::with(
        "model: m\nworkload: {input-len: 20, output-len: 2}\nsearch: {max-trial-time: 1s}\ncapacity: {gpu-hour-cost: 2}",
    );
    for (out, flags, dev_mode) in [
        ("eight", "-tp 4 --max-num-seqs 8", 1),
        ("more", "-tp 4 --max-num-seqs 64", 1),
        ("silent", "-tp 4", 0),
    ] {
        let port = crate::support::free_port();
        let line = format!(
            "VLLM_SERVER_DEV_MODE={dev_mode} exec '{}' sim serve m --port {port} {flags}",
            crate::support::BINARY
        );
        let _server = scratch.launch("bash", &["-c", &line]);
        let ended = scratch
            .run(&format!(
                "run sweep.yaml --out {out} --set server.url=127.0.0.1:{port} {ONE}"
            ))
            .exits(0);
        assert_eq!(
            ended.stdout.contains("assuming one GPU"),
            dev_mode == 0,
            "{ended:?}"
        );
    }
    assert_eq!(
        [
            scratch.column("more", "gpus"),
            scratch.column("silent", "gpus")
        ],
        [["4"], ["1"]]
    );
    scratch
        .run("compare eight more")
        .exits(0)
        .says("reported sequences: 8 -> 64");
    scratch
        .run("compare silent more")
        .exits(0)
        .omits("REGRESSION");
    scratch
        .run("report silent --set server.gpus-per-replica=4")
        .exits(0)
        .says("$8.00 an hour")
        .omits("assuming");
}

#[test]
fn plan_and_run_catch_slips() {
    let scratch = Scratch::with(QUICK);
    scratch
        .run("plan sweep.yaml --set slo.p95-e2el=0.4")
        .exits(0)
        .says("if you mean seconds, write 0.4s");
    scratch
        .run("plan sweep.yaml --set slo.p95-e2el=400 --set slo.p99-tpot=20")
        .exits(0)
        .omits("if you mean");
    scratch
        .run("plan sweep.yaml --set server.gpus=[0] --set server.args.tensor-parallel-size=2")
        .exits(2)
        .says("no candidate is valid");
}

#[test]
fn listed_rates_hide_no_slowdown_and_raise_no_false_alarm() {
    let case = Case {
        seqs: "128",
        tokens: "2048",
        ..CASES[2]
    };
    let listed = ["search.rates=[3, 9, 18, 36]"];
    let (old, _records) = case.run(1, &listed);
    for slowdown in [1.0, 1.15] {
        let model = Model {
            slowdown,
            ..case.model
        };
        let (new, _records) = Case { model, ..case }.run(2, &listed);
        let rates = [&old, &new].map(|run| winner(run).unwrap().1.rate);
        assert_eq!(rates, [18.0; 2]);
        let comparison = compare(&Report::of(&old), &Report::of(&new), 0.05).unwrap();
        assert_eq!(
            comparison.outcome == Outcome::Regression,
            slowdown > 1.0,
            "{comparison}"
        );
    }
}

#[test]
fn steps_that_are_all_slower_are_one_cause_whose_interval_holds_the_truth() {
    let case = Case {
        seqs: "128",
        tokens: "2048",
        ..CASES[0]
    };
    let ((old, _old), (new, _new)) = (
        case.run(1, &[]),
        case.weakened("prefill_and_decode").run(2, &[]),
    );
    let comparison = compare(&Report::of(&old), &Report::of(&new), 0.05).unwrap();
    let [cause] = &comparison.causes[..] else {
        panic!("{comparison}");
    };
    assert_eq!(cause.part, "prefill_and_decode");
    assert!(
        (cause.change_pct_low..cause.change_pct_high).contains(&15.0),
        "{comparison}"
    );
}

#[test]
fn the_nightly_script_never_runs_without_its_gate_once_it_had_one() {
    // As under cron, with servetune where `cargo install` puts it.
    let scratch = Scratch::with(QUICK);
    scratch.script(".cargo/bin/servetune", "exec $SERVETUNE \"$@\"");
    let home = scratch.path("").display().to_string();
    let scratch = scratch.set("HOME", home).set("PATH", "/usr/bin:/bin");
    scratch.write("nightly.yaml", QUICK.replace("[1, 4]", "4"));
    let night = || {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/nightly/nightly.sh");
        scratch.launch("bash", &[script]).wait()
    };
    night().exits(0);
    let reference = scratch.path("results/nightly/reference").canonicalize();
    for cleaned in [reference.unwrap(), scratch.path("results")] {
        std::fs::remove_dir_all(cleaned).unwrap();
        night().exits(2).says("--compare-to").omits("starting");
    }
}

#[test]
fn an_old_winner_that_is_no_longer_listed_keeps_its_own_lossiness() {
    let scratch = Scratch::with(QUICK);
    let old = format!("run sweep.yaml --out old {ONE} --set 'sweep={{kv-cache-dtype: [fp8]}}'");
    scratch.run(&old).exits(0);
    scratch.sweep(&format!("{ONE} --compare-to old"));
    assert_eq!(scratch.column("out", "lossy"), ["false", "true"]);
}
