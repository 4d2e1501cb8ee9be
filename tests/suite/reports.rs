//! `report`, `compare` and `history`, on runs made on the virtual clock.

use servetune::domain::mix;
use servetune::run::simulated::simulate_run;

use crate::simulated::gpu::{Gpu, LLAMA_8B, Model};
use crate::support::{QUICK, Scratch, number};

pub const SWEEP: &str = "model: m\nserver: {simulate: h100-8b}\nsweep: {max-num-seqs: [2, 4, 8]}\nworkload: \
     {input-len: 200, output-len: 10}\nslo: {p95-e2el: 300ms}\n";

pub const WORKLOADS: &str = "model: m\nserver: {simulate: h100-8b}\nbaseline: {max-num-seqs: 4, max-num-batched-tokens: 64}\n\
    sweep: [{max-num-seqs: 64, max-num-batched-tokens: [64, 256]}, {max-num-seqs: 2, max-num-batched-tokens: 8192}]\n\
    workloads:\n  chat: {input-len: 20, output-len: 20, slo: {p95-e2el: 1s}}\n  long/docs: {input-len: 4000, output-len: 2}";

/// Neither can meet the budget. The first in order is not the closest.
pub const HOPELESS: &str = "model: m\nserver: {simulate: h100-8b}\nsweep: {max-num-batched-tokens: [256, 4096]}\n\
    workload: {input-len: 3000, output-len: 4}\nslo: {p90-e2el: 60ms}\nsearch: {max-trial-time: 2s, tolerance: 30%}";

/// Leaves a run in `dir`, on a machine that takes `slowdown` times as long.
pub fn night(scratch: &Scratch, dir: &str, yaml: &str, seed: u64, slowdown: f64) {
    let sweep = servetune::config::parse(
        yaml,
        "test",
        "nightly",
        &scratch.path(""),
        &[format!("search.seed={seed}")],
    )
    .unwrap();
    simulate_run(sweep, &scratch.path(dir), &[], |server| {
        Gpu::new(
            Model {
                slowdown,
                ..LLAMA_8B
            },
            mix(seed, server),
        )
    })
    .unwrap();
}

#[test]
fn the_gate_passes_noise_and_catches_drops() {
    let scratch = Scratch::new();
    for (dir, seed, slowdown) in [
        ("runs/a", 1, 1.0),
        ("runs/same", 2, 1.0),
        ("runs/slow", 3, 1.2),
        ("runs/hopeless", 4, 10.0),
    ] {
        night(
            &scratch,
            dir,
            &SWEEP.replace("h100-8b", &format!("h100-8b, args: {{seed: {}}}", seed / 3)),
            seed,
            slowdown,
        );
    }
    scratch
        .run("compare runs/a runs/same")
        .exits(0)
        .says("No regression")
        .says("The set-up is the same");
    scratch
        .run("compare runs/a runs/slow")
        .exits(4)
        .says("REGRESSION: the old winner seqs-8 changed by -")
        .says("--seed: 0 -> 1");
    scratch
        .run("compare runs/a runs/slow --threshold 40%")
        .exits(0);
    scratch.run("compare runs/slow runs/a").exits(0);
    scratch
        .run("compare runs/a runs/hopeless")
        .exits(4)
        .says("no longer meets the budget");
    night(
        &scratch,
        "other",
        &SWEEP.replace("200", "300").replace("300ms", "1s"),
        1,
        1.0,
    );
    scratch
        .run("compare runs/a other")
        .exits(2)
        .says("input-len was 200 and is now 300")
        .says("the budget was p95-e2el <= 300 ms");

    std::os::unix::fs::symlink("a", scratch.path("runs/latest")).unwrap();
    scratch.write("runs/broken/run.jsonl", "");
    scratch.run("history runs").exits(0).says("left out");
    let history = scratch.table("runs/history.csv");
    assert_eq!(
        history
            .iter()
            .map(|row| row["winner"].as_str())
            .collect::<Vec<_>>(),
        ["seqs-8", "seqs-8", "seqs-8", ""]
    );
    assert!(scratch.read("runs/history.svg").contains("SIMULATED"));
}

#[test]
fn the_nightly_recipe_works_on_the_first_night_and_catches_a_drop_later() {
    let bin = std::path::Path::new(crate::support::BINARY)
        .parent()
        .unwrap()
        .display()
        .to_string();
    let scratch = Scratch::new().set("PATH", format!("{bin}:{}", std::env::var("PATH").unwrap()));
    let recipe = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/nightly/nightly.sh");
    let sweep = QUICK
        .replace("[1, 4]", "4")
        .replace("20%", "20%, warm-start: results/nightly/latest");
    scratch.write("nightly.yaml", &sweep);
    scratch
        .launch("bash", &[recipe])
        .wait()
        .exits(0)
        .says("starting cold");
    let reference = scratch
        .path("results/nightly/reference")
        .canonicalize()
        .unwrap();
    scratch.write(
        "nightly.yaml",
        sweep.replace("h100-8b", "h100-8b, args: {sim-speed: 0.25}"),
    );
    scratch
        .launch("bash", &[recipe])
        .wait()
        .exits(4)
        .says("REGRESSION")
        .omits("starting cold");
    assert_eq!(
        scratch
            .path("results/nightly/reference")
            .canonicalize()
            .unwrap(),
        reference
    );
    assert_eq!(scratch.table("results/nightly/history.csv").len(), 2);
    let _held = std::fs::File::open(scratch.path("results/nightly/.lock"))
        .inspect(|lock| lock.lock().unwrap())
        .unwrap();
    scratch
        .launch("bash", &[recipe])
        .wait()
        .exits(75)
        .says("still running");
}

#[test]
fn a_what_if_agrees_with_a_fresh_run_and_leaves_the_original() {
    let scratch = Scratch::new();
    night(&scratch, "loose", SWEEP, 1, 1.0);
    night(&scratch, "tight", &SWEEP.replace("300ms", "100ms"), 2, 1.0);
    scratch.run("report loose").exits(0);
    let original = scratch.read("loose/results.csv");
    scratch
        .run("report loose --slo p95-e2el=100ms")
        .exits(2)
        .says("--out");
    scratch
        .run("report loose --slo p95-e2el=100ms --out what-if")
        .exits(0)
        .says("extrapolation")
        .says("not confirmed");
    scratch.run("report tight").exits(0);
    let [what_if, tight, loose] = ["what-if", "tight", "loose"].map(|run| {
        let best = &scratch.table(&format!("{run}/results.csv"))[0];
        ["max_rate_low", "max_rate", "max_rate_high"].map(|column| number(best, column))
    });
    assert!(
        what_if[0] < tight[2] && tight[0] < what_if[2] && what_if[1] < 0.8 * loose[1],
        "{what_if:?} {tight:?}"
    );
    assert_eq!(scratch.read("loose/results.csv"), original);
    scratch
        .run("report loose --slo p95-e2el=10ms --out never")
        .exits(3);
    scratch.run("resume what-if").exits(2).says("what-if");
}

#[test]
fn workloads_share_starts_and_one_setting_is_confirmed_for_all() {
    let scratch = Scratch::new();
    night(&scratch, "run", WORKLOADS, 0, 1.0);
    let result = scratch.run("report run --json").exits(0).json();
    assert_eq!(
        (
            &result["workloads"][1]["winner"],
            &result["best"]["candidate"]
        ),
        (&"seqs-2_tokens-8192".into(), &"seqs-64_tokens-256".into())
    );
    let gain = |end: &str| {
        result["workloads"][0]["gain_over_baseline"][end]
            .as_f64()
            .unwrap()
    };
    assert!(1.0 < gain("low") && gain("low") < gain("share") && gain("share") < gain("high"));
    assert_eq!(
        (
            scratch.table("run/results.csv").len(),
            scratch.events("run", "baseline", "starting").len()
        ),
        (8, 1)
    );
    assert!(
        scratch.read("run/best.yaml").contains("tokens: 256")
            && scratch
                .read("run/best-long-docs+2.yaml")
                .contains("tokens: 8192")
    );
    scratch
        .run("report run")
        .says("Least bad across all workloads: seqs-64_tokens-256")
        .omits("none for");
    scratch
        .run("report run --set capacity.target-rate=5000")
        .exits(0);
    let replicas = scratch.read("run/deploy/kubernetes.yaml");
    let replicas = replicas
        .split_once("replicas: ")
        .unwrap()
        .1
        .split_once(' ')
        .unwrap()
        .0;
    let markdown = scratch.read("run/report.md");
    let opening = markdown.lines().nth(2).unwrap();
    assert!(
        opening.contains("seqs-64_tokens-256")
            && opening.contains(&format!("run {replicas} replicas")),
        "{opening}"
    );
}

#[test]
fn the_command_after_a_miss_finds_a_winner() {
    let scratch = Scratch::with(&HOPELESS.replace("p90", "p97.5"));
    let missed = scratch.sweep("--json").exits(3).json();
    let closest = &missed["workloads"][0]["closest"];
    assert_eq!(closest["candidate"], "tokens-4096");
    let (_, arguments) = closest["command"]
        .as_str()
        .unwrap()
        .split_once(' ')
        .unwrap();
    assert_eq!(
        scratch.run(arguments).exits(0).json()["best"]["candidate"],
        "tokens-4096"
    );
}

#[test]
fn users_text_stays_text() {
    let scratch = Scratch::with(&QUICK.replace("simulate: h100-8b", "command: ./serve"));
    scratch.script(
        "serve",
        "[ $3 = 4 ] && exec $SERVETUNE sim serve \"$@\"; printf '=ValueError: \
         <script>alert(\"log\")</script>\\e[2J\\n'; exit 1",
    );
    let sets = r#"--set 'name=<script>"name"</script>' --set 'sweep.label="=1+<script>"' --set 'model="it'"'"'s $(m)"'"#;
    scratch
        .sweep(sets)
        .exits(0)
        .says(r#"vllm serve "it's "'$(m)' --max-num-seqs 4"#)
        .omits("\u{1b}");
    assert_eq!(scratch.column("out", "label"), ["'=1+<script>"; 2]);
    let page = scratch.read("out/report.html");
    assert!(
        page.matches("<script>").count() == 1
            && page.contains("&lt;script&gt;alert(&quot;log&quot;)")
    );
    for name in [
        "charts/latency.svg",
        "charts/heatmap.svg",
        "charts/ranking.svg",
        "report.md",
    ] {
        let text = scratch.read(format!("out/{name}"));
        assert!(
            !text.contains("<script") && text.contains("&lt;script"),
            "{name}"
        );
    }
    assert!(
        scratch
            .read("out/metrics.prom")
            .contains(r#"sweep="<script>\"name\"</script>""#)
    );
}

#[test]
fn the_chart_of_listed_rates_reaches_the_highest_and_has_a_line_for_each_candidate() {
    let scratch = Scratch::new();
    let yaml = "model: m\nserver: {simulate: h100-8b}\nsweep: {max-num-seqs: [4, 8, 16, 32]}\n\
        workload: {input-len: 1800, output-len: 20}\nslo: {p90-e2el: 500ms}\nsearch: {rates: [5, 15, 30, 45]}";
    night(&scratch, "run", yaml, 0, 1.0);
    scratch.run("report run").exits(0);
    let trials = scratch.table("run/trials.csv");
    let loaded = trials
        .iter()
        .filter(|it| !it["request_rate"].is_empty() && !it["p90_e2el_ms"].is_empty());
    let page = scratch.read("run/report.html");
    let chart = page.split("<figure").nth(1).unwrap();
    assert_eq!(chart.matches(r#"class="trial""#).count(), loaded.count());
    assert_eq!(chart.matches(r#"class="line""#).count(), 4);
    assert!(!chart.contains(r#"display="none""#));
}
