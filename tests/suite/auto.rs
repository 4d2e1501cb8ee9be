//! `sweep: auto`: its decisions on the virtual clock, and whole runs through the binary.

use nix::sys::signal::Signal;
use servetune::domain::{Candidate, Ending};
use servetune::report::Report;
use servetune::store::Run;

use crate::simulated::cases::{server_s, winner};
use crate::simulated::deployments::DEPLOYMENTS;
use crate::support::{LLAMA_8B, LLAMA_70B, SERVE, Scratch, number};

fn started(run: &Run) -> impl Iterator<Item = &Candidate> {
    let all = run.sweep().candidates.iter().zip(&run.states);
    all.filter(|(_, state)| state.starts > 0)
        .map(|(candidate, _)| candidate)
}

#[track_caller]
fn confirmed(run: &Run) -> &Candidate {
    let index = winner(run).unwrap().0;
    assert!(run.states[index].confirmed(0).is_some() && run.states[index].found_on(0).is_none());
    &run.sweep().candidates[index]
}

#[test]
fn a_poor_command_is_mended_step_by_step_on_several_slots() {
    let (run, _dir) = DEPLOYMENTS[6].draw(0).run(&[]);
    let best = confirmed(&run);
    assert!(best.gpus() == 1 && !best.is_eager() && best.number("max-num-seqs") > Some(32));
    assert!(
        started(&run).all(|candidate| !candidate.is_lossy() && !candidate.features().speculates)
    );
    assert!(run.starts() <= 10 && run.wall_s < 0.9 * server_s(&run));

    let summary = Report::of(&run);
    let (ranking, steps) = (&summary.rankings[0], &summary.rankings[0].steps);
    assert_eq!(
        (&*steps[0].candidate, &steps[steps.len() - 1].candidate),
        ("baseline", &best.id)
    );
    assert!(steps[1..].iter().all(|step| !step.why.is_empty()));
    assert!(
        best.swept
            .keys()
            .all(|flag| steps.iter().any(|step| step.change.contains(flag)))
    );
    let product: f64 = steps
        .iter()
        .map(|step| 1.0 + step.gain_pct.unwrap() / 100.0)
        .product();
    assert!(
        (product / (1.0 + ranking.winner().unwrap().gain_over_baseline.unwrap() / 100.0) - 1.0)
            .abs()
            < 1e-9
    );
}

#[test]
fn a_change_that_gave_nothing_is_left_out() {
    let (run, _dir) = DEPLOYMENTS[0].draw(0).run(&[]);
    assert!(
        started(&run).any(|candidate| candidate.flags.contains_key("max-cudagraph-capture-size"))
    );
    assert_eq!(
        Vec::from_iter(confirmed(&run).flags.keys()),
        ["max-num-batched-tokens"]
    );
}

#[test]
fn a_cap_that_binds_is_lifted_all_the_way_on_one_start() {
    for seed in [4, 74] {
        let (run, _dir) = DEPLOYMENTS[2].draw(seed).run(&[
            "workload={input-len: 200, output-len: 8}",
            "slo={p90-e2el: 800ms}",
            "baseline=-tp 4 --max-num-seqs 2",
            "server.hardware.count=4",
            "auto.max-starts=3",
            "search.max-trial-time=10s",
            "search.tolerance=20%",
        ]);
        assert!(started(&run).any(|candidate| candidate.variant().seqs == Some(1024)));
        assert!(confirmed(&run).variant().seqs > Some(16));
    }
}

const BRIEF: [&str; 3] = [
    "auto.max-starts=3",
    "search.tolerance=25%",
    "search.max-trial-time=40s",
];

#[test]
fn ranks_for_attention_and_parallel_experts_come_in_one_start() {
    let sets = [
        &BRIEF[1..],
        &[
            "auto.max-starts=4",
            "workload.output-len=60",
            "slo={p90-ttft: 5s, p90-tpot: 150ms}",
            "server.args.max-num-batched-tokens=2048",
        ],
    ]
    .concat();
    let (run, _dir) = DEPLOYMENTS[10].draw(0).run(&sets);
    let best = confirmed(&run);
    assert!(
        best.ranks() > 1 && best.switch("enable-expert-parallel") == Some(true),
        "{}",
        best.id
    );
    assert!(
        Report::of(&run).rankings[0]
            .winner()
            .unwrap()
            .gain_over_baseline
            > Some(20.0)
    );
}

#[test]
fn conversations_that_outgrow_the_cache_are_offloaded_or_that_is_advised() {
    let sets = [
        &BRIEF[..],
        &["server.args={tp: 2, max-num-batched-tokens: 1024}"],
    ]
    .concat();
    let (run, _dir) = DEPLOYMENTS[13].draw(0).run(&sets);
    assert_eq!(confirmed(&run).number("kv-offloading-size"), Some(600));
    assert!(
        Report::of(&run).rankings[0]
            .winner()
            .unwrap()
            .gain_over_baseline
            > Some(50.0)
    );

    let (run, _dir) = DEPLOYMENTS[13]
        .draw(0)
        .run(&[&sets[..], &["auto={max-starts: 1}"]].concat());
    let report = Report::of(&run);
    let advice = report.rankings[0]
        .not_tried()
        .iter()
        .find(|it| it.how.contains("auto.cpu-cache"))
        .unwrap();
    assert!(advice.gain_pct_high > 30.0 && advice.gain_pct_low < advice.gain_pct_high);
    let said = servetune::report::terminal(&report);
    assert!(
        said.contains("Not tried: a KV cache in the host's memory could add")
            && !said.contains("already within"),
        "{said}"
    );
}

#[test]
fn a_draft_model_and_another_checkpoint_are_tried_when_named() {
    let drawn = DEPLOYMENTS[5].draw(0);
    let scratch = Scratch::new();
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(drawn.sweep(&[]).model + "/config.json").unwrap())
            .unwrap();
    config["quantization_config"] = serde_json::json!({"quant_method": "fp8"});
    scratch.write("fp8/config.json", config.to_string());
    let narrow = scratch.path("fp8").display().to_string();
    let auto = format!("auto={{max-starts: 6, draft-model: org/eagle3, checkpoints: [{narrow}]}}");
    let (run, _dir) = drawn.run(&[
        &auto,
        BRIEF[1],
        "baseline=-tp 8",
        "slo={p90-tpot: 22ms}",
        "server.args.max-num-batched-tokens=512",
    ]);
    assert!(started(&run).any(
        |it| it.setting("speculative-config")["model"] == "org/eagle3" && it.drafts() > Some(1)
    ));
    assert!(
        started(&run)
            .any(|it| it.model == narrow && it.is_lossy() && it.id.contains("checkpoint-1"))
    );
}

#[test]
fn a_good_command_stays() {
    let (run, _dir) = DEPLOYMENTS[0]
        .draw(0)
        .run(&["baseline=--max-num-batched-tokens 512"]);
    assert!(confirmed(&run).baseline);
}

#[test]
fn flags_of_the_server_stay_as_they_are() {
    let (run, _dir) = DEPLOYMENTS[2]
        .draw(0)
        .run(&["server.args={tp: 4, max-num-batched-tokens: 4096}"]);
    assert!(started(&run).count() > 1);
    assert!(started(&run).all(|it| it.gpus() == 4 && it.variant().tokens == Some(4096)));
}

#[test]
fn any_number_of_starts_ends_in_a_confirmed_winner() {
    for (starts, shares) in [
        (1, true),
        (2, true),
        (3, true),
        (4, true),
        (6, true),
        (5, false),
    ] {
        let sets = [
            format!("auto.max-starts={starts}"),
            format!("search.reuse-server={shares}"),
        ];
        let (run, _dir) = DEPLOYMENTS[6].draw(1).run(&[&sets[0], &sets[1]]);
        assert!(
            run.starts() <= starts && confirmed(&run).baseline == (starts < 3),
            "{starts}"
        );
        assert!(
            starts > 3 || run.warnings.iter().any(|text| text.contains("max-starts")),
            "{starts}"
        );
    }
}

#[test]
fn the_time_limit_leaves_a_confirmed_winner() {
    let (run, _dir) = DEPLOYMENTS[6]
        .draw(0)
        .run(&["search.time-limit=13m", "server.parallel=1"]);
    assert_eq!(run.ending, Some(Ending::TimeLimit));
    assert!(run.wall_s <= 780.0 && !confirmed(&run).baseline);
}

#[test]
fn a_baseline_that_is_too_slow_or_too_large_is_only_the_beginning() {
    let (run, _dir) = DEPLOYMENTS[5].draw(1).run(&[]);
    assert!(run.states[0].ranked(0).is_none() && confirmed(&run).is_lossy());
    assert!(Report::of(&run).rankings[0].best_lossless().is_some());

    let (run, _dir) = DEPLOYMENTS[2]
        .draw(0)
        .run(&["baseline=--max-num-seqs 128", "auto.max-starts=4"]);
    assert!(run.sweep().candidates[0].invalid.is_some() && confirmed(&run).gpus() > 1);
}

#[test]
fn each_workload_gets_a_confirmed_winner() {
    let workloads = "workloads={short: {input-len: 300, output-len: 10}, long: {input-len: 1800, output-len: 20}}";
    let (run, _dir) = DEPLOYMENTS[0].draw(0).run(&["workload=null", workloads]);
    let summary = Report::of(&run);
    assert!(
        summary
            .rankings
            .iter()
            .all(|ranking| ranking.winner().unwrap().recommended.is_some())
    );
    assert!(run.starts() <= 10 && summary.command().is_some());
}

const CAPPED: &str = "\
model: m
server: {simulate: auto, args: {sim-speed: 3}}
baseline: --max-num-seqs 1 --max-model-len 4096
sweep: auto
auto: {max-starts: 4}
workload: {input-len: 600, output-len: 8}
slo: {p90-e2el: 200ms}
search: {max-trial-time: 2s, tolerance: 20%}
";

#[test]
fn a_killed_run_resumes_and_the_next_night_measures_its_winner() {
    let scratch = Scratch::with(CAPPED);
    scratch.write("m/config.json", LLAMA_8B);
    let mut running = scratch.start("run sweep.yaml --out old");
    running.wait_for("sharing the server of");
    running.end_with(Signal::SIGKILL);
    scratch.assert_clean_soon();
    let ended = scratch.run("resume old").exits(0);
    ended
        .says("Change: max-num-seqs from 1 to")
        .says("requests queue at the cap of 1")
        .omits("baseline: starting");
    let (best, changes) = (
        &scratch.table("old/results.csv")[0],
        scratch.table("old/changes.csv"),
    );
    assert!(
        number(best, "gain_over_baseline_pct") > 50.0 && number(best, "recommended_rate") > 0.0
    );
    assert_eq!(changes[changes.len() - 1]["candidate"], best["candidate"]);
    assert!(
        scratch
            .read("old/best.yaml")
            .contains("max-model-len: 4096")
    );
    scratch
        .run("report old --slo p90-e2el=300ms --out what-if")
        .exits(0);

    let verdict = format!("No regression: the old winner {}", best["candidate"]);
    scratch
        .sweep("--compare-to old --threshold 60%")
        .exits(0)
        .says(&verdict);
    scratch.assert_clean();
}

#[test]
fn an_old_release_is_offered_only_its_own_flags() {
    let offered = |version: &str| {
        let scratch =
            Scratch::with(&CAPPED.replace("--max-num-seqs 1", "--max-num-batched-tokens 2048"))
                .set("SERVETUNE_SIM_VERSION", version);
        scratch.write("m/config.json", LLAMA_8B);
        scratch.sweep("--set 'server.args={max-num-seqs: 64, max-num-batched-tokens: 2048, api-server-count: 1, stream-interval: 1}' --set workload.input-len=1500 --set slo.p90-e2el=1s").exits(0);
        scratch.read("out/results.csv").contains("graphs-2048")
    };
    assert!(offered("0.35.0") && !offered("0.10.2"));
}

#[test]
fn a_model_that_cannot_be_sized_climbs_to_a_layout_that_starts() {
    let scratch = Scratch::wrapped(&format!(
        "case \"$*\" in *--tensor-parallel-size*) {SERVE};; esac\necho 'Failed to load model - not enough GPU memory'; exit 1"
    ));
    let sets =
        "--set sweep=auto --set auto.max-starts=3 --set 'server.hardware={gpu: H100, count: 8}'";
    scratch.sweep(sets).exits(0).says("m cannot be sized");
    assert_eq!(scratch.column("out", "candidate"), ["tp-2", "baseline"]);
}

#[test]
fn the_simulator_derives_memory_and_refuses_what_does_not_fit() {
    let scratch = Scratch::new();
    scratch.write("m/config.json", LLAMA_70B);
    let serve = |flags: &str| scratch.run(&format!("sim serve m --sim-profile auto {flags}"));
    serve("").exits(1).says("not enough GPU memory");
    serve("-tp 2")
        .exits(1)
        .says("To serve at least one request");
    serve("-tp 3").exits(1).says("divisible");
    scratch
        .start("sim serve m --sim-profile auto --sim-gpu H200 -tp 2 --port 0")
        .wait_for("KV cache size: 45");
}

#[test]
fn a_mistake_in_the_new_keys_names_its_cure() {
    let scratch = Scratch::with(CAPPED);
    scratch
        .run("plan sweep.yaml")
        .exits(2)
        .says("needs the model's config.json");
    scratch.write("m/config.json", LLAMA_8B);
    for (set, cure) in [
        ("sweep=automatic", "expected `auto`"),
        ("'sweep={max-num-seqs: 4}'", "applies only to `sweep: auto`"),
        ("auto.allow=fp8", "kv-fp8"),
        ("auto.max-starts=0", "max-starts"),
        ("quality.max-drop=1%", "`command` is missing"),
    ] {
        scratch
            .run(&format!("plan sweep.yaml --set {set}"))
            .exits(2)
            .says(cure);
    }
    scratch
        .run("plan sweep.yaml --set sweep=AUTO --set 'auto.allow=KV_FP8, weights-fp8'")
        .exits(0)
        .says("kv-cache-dtype")
        .says("quantization");
}
