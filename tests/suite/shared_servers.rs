//! Many candidates on one start: through the binary, and on the virtual clock.

use nix::sys::signal::Signal;
use servetune::domain::{Ending, SharingFailure, Status};
use servetune::report::Report;

use crate::simulated::cases::{CASES, Case, server_s, starts, winner};
use crate::simulated::gpu::{LLAMA_8B, Model};
use crate::support::{SERVE, Scratch, number};

const SHARED_GRID: &str = "--set search.reuse-server=true --set 'sweep.max-num-seqs=[1, 2, 8]'";
const REFUSAL: &str = "servers cannot be shared";

/// A server that notes each start's arguments.
fn noting(before: &str) -> Scratch {
    Scratch::wrapped(&format!(
        "echo \"$* PYTHONPATH=$PYTHONPATH\" >> starts\n{before}\n{SERVE}"
    ))
}

fn noted(scratch: &Scratch) -> Vec<String> {
    scratch.read("starts").lines().map(str::to_owned).collect()
}

#[test]
fn variants_share_the_largest_start_and_only_the_finalist_gets_its_own() {
    let scratch = noting("").set("PYTHONPATH", "/mine");
    scratch
        .run(&format!("plan sweep.yaml {SHARED_GRID}"))
        .exits(0)
        .says("they need 1 start");
    scratch
        .sweep(SHARED_GRID)
        .exits(0)
        .says("sharing the server of")
        .omits(REFUSAL);
    let [shared, own] = &noted(&scratch)[..] else {
        panic!("{:?}", noted(&scratch))
    };
    assert!(
        shared.contains("--max-num-seqs 8 --scheduler-cls") && shared.ends_with(":/mine"),
        "{shared}"
    );
    assert!(
        !own.contains("scheduler") && own.ends_with("PYTHONPATH=/mine"),
        "{own}"
    );
    assert_eq!(
        scratch.column("out", "measured_on"),
        ["own_start", "shared_start", "shared_start"]
    );
    let rows = scratch.table("out/results.csv");
    assert!(
        number(&rows[2], "max_rate") < 0.4 * number(&rows[0], "recommended_rate"),
        "{rows:?}"
    );
    assert!(scratch.read("out/best.yaml").contains("max-num-seqs: 8"));
    assert_eq!(scratch.files_holding("out", "def scheduler"), "");
    scratch.assert_clean();

    scratch
        .run("report out --slo p90-e2el=500ms --out looser")
        .exits(0);
    assert_eq!(
        scratch.column("looser", "measured_on"),
        scratch.column("out", "measured_on")
    );
}

#[test]
fn a_server_that_does_not_take_the_limits_gives_no_row_and_costs_one_start() {
    for (before, reason) in [
        ("set -- \"$@\" --sim-plugin ignore", "did not acknowledge"),
        ("set -- \"$@\" --sim-plugin keep", "and acknowledged 8"),
        ("set -- \"$@\" --sim-plugin pretend", "requests at once"),
        ("unset PYTHONPATH", "No module named"),
    ] {
        let scratch = noting(before);
        // Long answers, so that they are sure to be seen running together.
        let ended = scratch
            .sweep(&format!("{SHARED_GRID} --set workload.output-len=12"))
            .exits(0)
            .says(reason);
        assert_eq!(ended.stderr.matches(REFUSAL).count(), 1, "{}", ended.stderr);
        assert_eq!(scratch.column("out", "measured_on"), ["own_start"; 3]);
        assert_eq!(scratch.column("out", "status"), ["ok"; 3]);
        assert_eq!(scratch.read("starts").matches("scheduler-cls").count(), 1);
        scratch.assert_clean();
    }
}

#[test]
fn a_known_obstacle_costs_no_start() {
    let scratch = noting("");
    scratch
        .sweep("--set search.strategy=guided --set server.args.scheduler-cls=mine.Scheduler")
        .exits(0)
        .says(&format!(
            "{REFUSAL}, so each candidate gets its own: scheduler-cls is set"
        ));
    assert!(!scratch.read("starts").contains("servetune_limits"));

    let plan = |options: &str| {
        scratch.run(&format!("plan sweep.yaml {SHARED_GRID} --set 'server.command=docker run {options} vllm/vllm-openai'")).exits(0)
    };
    let here = scratch
        .path("")
        .canonicalize()
        .unwrap()
        .display()
        .to_string();
    plan(&format!("{{env}} -v {here}:/elsewhere")).says("mount the run folder");
    plan(&format!("-v {here}:{here}")).says("add {env} before the image");
    plan(&format!("{{env}} -v {here}:{here}")).omits(REFUSAL);
}

#[test]
fn without_the_plugin_the_compile_cache_stays_warm() {
    let scratch = noting("unset PYTHONPATH");
    scratch
        .sweep("--set search.reuse-server=true --set 'sweep.max-num-seqs=[1, 2, 3, 8, 16]' --set server.args.compilation-config.mode=3")
        .exits(0);
    let starts = noted(&scratch);
    let warm: Vec<&String> = starts
        .iter()
        .filter(|line| line.contains("--max-num-active-seqs"))
        .collect();
    assert!(
        warm.len() == 4 && warm.iter().all(|line| line.contains("--max-num-seqs 16")),
        "{starts:?}"
    );
    assert!(
        !starts.last().unwrap().contains("active")
            && !scratch.read("out/best.yaml").contains("active")
    );
}

#[test]
fn a_launch_that_runs_out_of_memory_is_split() {
    let scratch = noting(
        "case \"$*\" in *'tokens 4096'*) echo 'torch.OutOfMemoryError: CUDA out of memory'; exit 1;; esac",
    );
    scratch
        .sweep("--set search.reuse-server=true --set 'sweep.max-num-batched-tokens=[256, 4096]'")
        .exits(0)
        .says("the shared server is too large");
    assert_eq!(
        scratch.column("out", "status"),
        ["ok", "ok", "failed", "failed"]
    );
    assert_eq!(
        scratch.column("out", "measured_on")[..2],
        ["own_start", "shared_start"]
    );
}

#[test]
fn a_finalist_finds_its_own_memory_utilisation_and_keeps_its_screening() {
    let scratch = noting("");
    scratch
        .sweep(&format!("{SHARED_GRID} --set 'sweep.max-num-seqs=[2, 16]' --set server.args.gpu-memory-utilization=auto --set server.args.sim-oom-above=0.97"))
        .exits(0)
        .says("--gpu-memory-utilization 0.97");
    assert_eq!(
        scratch.column("out", "measured_on"),
        ["own_start", "shared_start"]
    );
    assert_eq!(scratch.events("out", "seqs-2", "corrected").len(), 1);
}

#[test]
fn a_screened_leader_is_not_deployed_and_resume_goes_on_from_the_trials() {
    let scratch = noting("");
    let mut run = scratch.start(&format!("run sweep.yaml --out out {SHARED_GRID}"));
    run.wait_for("sharing the server of");
    run.end_with(Signal::SIGKILL);
    scratch.assert_clean_soon();
    scratch
        .run("report out")
        .says("measured only on a shared server")
        .omits("vllm serve m");
    assert!(!scratch.path("out/best.yaml").exists());
    scratch.run("compare out out").says("No verdict");
    let before = scratch.table("out/trials.csv");
    scratch
        .run("resume out")
        .exits(0)
        .says("vllm serve m --max-num-seqs 8");
    assert_eq!(scratch.column("out", "status"), ["ok"; 3]);
    assert_eq!(noted(&scratch).len(), 3);
    let now = scratch.table("out/trials.csv");
    assert!(before.iter().all(|trial| {
        now.iter()
            .any(|kept| kept["duration_s"] == trial["duration_s"])
    }));
}

/// With the launch's graphs both caps are the same server. On its dedicated server the smaller one loses them.
const FLATTERING: Case = Case {
    name: "flattering",
    model: Model {
        eager_ms: 12.0,
        ..LLAMA_8B
    },
    workload: "input-len: 200, output-len: 10",
    slo: "p95-e2el: 150ms",
    seqs: "32, 48, 256",
    tokens: "256, 512",
};

#[test]
fn an_overrated_cap_does_not_win_even_where_the_model_cannot_see_it() {
    for transparent in [true, false] {
        let case = Case {
            model: Model {
                transparent,
                ..FLATTERING.model
            },
            ..FLATTERING
        };
        for seed in 0..3 {
            let (run, _dir) = case.run(seed, &["search.reuse-server=true"]);
            let best = winner(&run).unwrap().0;
            assert_eq!(
                run.sweep().candidates[best].number("max-num-seqs"),
                Some(256)
            );
            assert!(
                run.states[best].found_on(0).is_none() && run.states[best].confirmed(0).is_some()
            );
            assert!(!transparent || starts(&run) == 2);
        }
    }
}

#[test]
fn most_of_what_the_launchs_graphs_gave_is_taken_off_and_the_rest_is_admitted() {
    let case = Case {
        seqs: "32, 256",
        tokens: "512, 2048",
        workload: "input-len: 100-900, output-len: 10",
        slo: "p95-e2el: 400ms",
        ..FLATTERING
    };
    let runs = [0, 1, 2].map(|seed| case.run(seed, &["search.reuse-server=true"]).0);
    let sweep = runs[0].sweep();
    for (index, candidate) in sweep.candidates.iter().enumerate() {
        let truth = case.true_capacity(candidate, &sweep.workloads[0].slo, 20_000);
        let mut estimates = (runs.each_ref()).map(|run| run.states[index].ranked(0).unwrap());
        estimates.sort_by(|a, b| a.rate.total_cmp(&b.rate));
        let is_overrated = candidate.number("max-num-seqs") == Some(32);
        // On the launch, the small budget carries 2.4 times its own rate.
        let allowed = if is_overrated { 0.9..1.6 } else { 0.9..1.1 };
        assert!(
            allowed.contains(&(estimates[1].rate / truth)),
            "{}: {estimates:?} against {truth}",
            candidate.id
        );
        let unbounded = estimates.iter().filter(|it| it.low.is_none()).count();
        assert_eq!(
            unbounded > 1,
            is_overrated,
            "{}: {estimates:?}",
            candidate.id
        );
    }
}

#[test]
fn a_launch_that_crowds_out_the_kv_cache_is_split() {
    let cramped = Case {
        seqs: "32, 128",
        tokens: "512, 8192",
        ..CASES[6]
    };
    let (run, _dir) = cramped.run(0, &["search.strategy=guided"]);
    let mut sharing_failures = run.states.iter().flat_map(|state| &state.sharing_failures);
    assert!(
        sharing_failures.any(|(launch, setback)| (launch.tokens, *setback)
            == (Some(8192), SharingFailure::Oversized))
    );
    let best = &run.sweep().candidates[winner(&run).unwrap().0];
    assert_eq!(best.number("max-num-batched-tokens"), Some(512));
}

#[test]
fn a_cap_that_no_trial_came_near_is_not_measured() {
    let (run, _dir) = CASES[0].run(0, &["search.strategy=guided"]);
    let rows = Report::of(&run).rows();
    let modelled = rows
        .iter()
        .find(|row| row["candidate"] == "seqs-128_tokens-512")
        .unwrap();
    assert_eq!(modelled["status"], Status::Skipped.name());
    assert!(
        modelled["note"]
            .as_str()
            .unwrap()
            .contains("came near this cap")
    );
    assert_eq!(starts(&run), 2);
}

#[test]
fn a_grid_fills_its_slots_and_the_baseline_is_never_screened() {
    let sets = [
        "search.reuse-server=true",
        "baseline={max-num-seqs: 32, max-num-batched-tokens: 256}",
    ];
    let slow = Case {
        model: Model {
            slowdown: 10.0,
            start_s: 10.0,
            ..FLATTERING.model
        },
        slo: "p95-e2el: 3s",
        ..FLATTERING
    };
    let (serial, _dir) = slow.run(0, &sets);
    let (parallel, _dir) = slow.run(0, &[sets[0], sets[1], "server.gpus=[0, 1, 2]"]);
    assert!(parallel.wall_s < 0.8 * server_s(&parallel));
    assert_eq!((starts(&serial), starts(&parallel)), (3, 5));
    for run in [serial, parallel] {
        assert!(run.states.iter().all(|state| state.ranked(0).is_some()));
        let baseline = run
            .sweep()
            .candidates
            .iter()
            .position(|it| it.baseline)
            .unwrap();
        assert!(run.states[baseline].screening(0).is_none());
    }
}

#[test]
fn a_time_limit_leaves_room_for_the_finalist() {
    let wide = Case {
        seqs: "16, 32, 64, 128, 256",
        tokens: "256, 512, 1024, 2048",
        ..FLATTERING
    };
    let (run, _dir) = wide.run(0, &["search.reuse-server=true", "search.time-limit=4m"]);
    let best = &run.states[winner(&run).unwrap().0];
    assert!(run.wall_s <= 240.0 && best.confirmed(0).is_some() && best.found_on(0).is_none());
    assert!(run.states.iter().any(|state| state.starts == 0));
}

#[test]
fn with_several_workloads_every_deployed_candidate_has_had_its_own_start() {
    let workloads = "workloads={short: {input-len: 100, output-len: 30, slo: {p90-tpot: 12ms}}, long: {input-len: 3000, output-len: 2, slo: {p90-e2el: 1s}}}";
    let case = Case {
        seqs: "64",
        tokens: "128, 512, 8192",
        ..FLATTERING
    };
    for limit in ["search.time-limit=null", "search.time-limit=6m"] {
        let (run, _dir) = case.run(
            0,
            &[
                "search.reuse-server=true",
                "workload=null",
                "slo=null",
                workloads,
                limit,
            ],
        );
        let summary = Report::of(&run);
        assert!(
            summary
                .rankings
                .iter()
                .all(|ranking| ranking.winner().is_some())
        );
        assert!(summary.command().is_some() || run.ending == Some(Ending::TimeLimit));
        let statuses = run
            .states
            .iter()
            .flat_map(|state| state.workloads.values())
            .filter(|it| it.screening.is_some());
        assert!(
            statuses
                .flat_map(|it| &it.finding)
                .all(|finding| finding.status != Status::Unfinished)
        );
    }
}
