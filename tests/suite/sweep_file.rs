//! `plan`, and everything that can be wrong with a sweep file.

use crate::support::{QUICK, Scratch};

fn plan(yaml: &str) -> String {
    Scratch::with(yaml).run("plan sweep.yaml").exits(0).stdout
}

const BASE: &str = "model: m\nworkload: {input-len: 100, output-len: 10}\n";

#[test]
fn any_kind_of_value_can_be_swept_and_duplicates_merge() {
    let sweep = "server: {args: '--kv-cache-dtype fp8 --max-num-seqs 8'}\nsweep:\n  - kv-cache-dtype: [null, fp8]\n    enable-prefix-caching: false\n  \
                 - {no_enable_prefix_caching: true}\n  - {label: tuned, model: other, env.VLLM_X: 1, compilation-config: [{level: 3}]}\n  - max-num-batched-tokens: 4\n";
    let plan = Scratch::with(&format!("{BASE}{sweep}"))
        .run("plan sweep.yaml --json")
        .exits(0)
        .json();
    let candidates = plan["candidates"].as_array().unwrap();
    let command = |index: usize| {
        candidates[index]["command"]
            .as_str()
            .unwrap()
            .split(" --served-model-name")
            .next()
            .unwrap()
    };
    assert_eq!(candidates.len(), 4);
    assert_eq!(
        command(0),
        "vllm serve m --max-num-seqs 8 --no-enable-prefix-caching"
    );
    assert_eq!(
        command(1),
        "vllm serve m --kv-cache-dtype fp8 --max-num-seqs 8 --no-enable-prefix-caching"
    );
    assert_eq!(
        command(2),
        r#"VLLM_X=1 vllm serve other --kv-cache-dtype fp8 --max-num-seqs 8 --compilation-config '{"level":3}'"#
    );
    assert_eq!(
        candidates[3]["invalid"],
        "max-num-batched-tokens 4 is less than max-num-seqs 8"
    );
}

#[test]
fn sweep_wins_over_args_and_args_over_config_and_set_over_all() {
    let scratch = Scratch::with(&format!(
        "{BASE}server: {{config: serve.yaml, args: {{seed: 2, block-size: \
         2}}}}\nsweep: {{block-size: 3}}"
    ));
    scratch.write(
        "serve.yaml",
        "dtype: half\nseed: 1\nblock_size: 1\nport: 80\n",
    );
    scratch
        .run("plan sweep.yaml")
        .exits(0)
        .says("--dtype half --seed 2 --block-size 3 ");
    scratch
        .run("plan sweep.yaml --set 'sweep.block_size=[5]' --set slo.p99.9-ttft=1s")
        .exits(0)
        .says("--block-size 5")
        .says("p99.9-ttft <= 1 s");
}

#[test]
fn files_as_people_type_them_plan_like_clean_ones() {
    let clean = "model: m\nserver:\n  args:\n    max-model-len: 8192\n    compilation-config: {level: 3}\nsweep:\n  max-num-seqs: [128, 256]\n  \
                 max-num-batched-tokens: [8000]\nworkload:\n  input-len: 1000\n  output-len: 10\n  cache-hit-pct: 50\nslo:\n  p99-e2el: 1500\n";
    let expected = plan(clean);
    let changes = [
        ("\n", "\r\n"),
        ("model: m", "\u{feff}---\nmodel: m"),
        ("-", "_"),
        (" max-", " --max-"),
        ("[128, 256]", "\"128 256\""),
        ("[8000]", "8k"),
        ("8192", "8K"),
        ("pct: 50", "pct: 50%"),
        ("1500", "1.5 s"),
        ("1500", "1500.0000000000002ms"),
        ("{level: 3}", "'{\"level\": 3}'"),
        (
            "workload:\n  input-len: 1000",
            "x-in: &in {input-len: 1000}\nWorkload:\n  <<: *in",
        ),
    ];
    for (from, to) in changes {
        assert_eq!(plan(&clean.replace(from, to)), expected, "{to}");
    }
}

#[test]
fn bad_input_is_named_before_anything_starts() {
    let cases = [
        (
            "slo: {p99-e2el: 400ms}\nserch: {}",
            "line 4: serch: unknown key; did you mean `search`?",
        ),
        (
            "search: {tolerance: [1]}",
            "line 3: search.tolerance: expected a single value",
        ),
        ("sweep: {max-num-seqs: []}", "the list is empty"),
        (
            "sweep: {max-num-seqs: many}",
            "expected a whole number above zero, found `many`",
        ),
        ("slo: {p99-latency: 1s}", "A limit is"),
        (
            "server: {command: no-such-vllm serve}",
            "`no-such-vllm` is not on PATH",
        ),
        (
            "server: {simulate: h100-8b, args: {max-model-len: 105}}",
            "input-len 95, or output-len 5, or max-model-len 110 would fit",
        ),
        (
            "server: {simulate: h100-8b, url: 'http://127.0.0.1:1'}",
            "cannot be combined",
        ),
        (
            "server: {simulate: h100-8b, gpus: [0]}\nsweep: {tensor-parallel-size: 2}",
            "it needs 2 GPUs",
        ),
        ("sweep: [", "not valid YAML"),
    ];
    for (more, message) in cases {
        let scratch = Scratch::with(&format!("{BASE}{more}\n"));
        scratch.sweep("").exits(2).says(message);
        assert!(!scratch.path("out").exists(), "{more}");
    }
    Scratch::new()
        .sweep("")
        .exits(2)
        .says("cannot read sweep.yaml");
}

#[test]
fn a_folder_in_use_is_left_alone() {
    let scratch = Scratch::with(QUICK);
    scratch.write("out/results.csv", "mine");
    scratch
        .sweep("")
        .exits(2)
        .says("must be a new or empty folder");
    assert_eq!(scratch.read("out/results.csv"), "mine");
}

#[test]
fn input_beyond_the_limits_is_refused() {
    let values = format!("{:?}", (1..=101).collect::<Vec<_>>());
    let bomb: String = (1..10)
        .map(|level| {
            format!(
                "x-{level}: &a{level} [{}]\n",
                vec![format!("*a{}", level - 1); 9].join(", ")
            )
        })
        .collect();
    let cases = [
        (
            format!("sweep: {{seed: {values}, block-size: {values}}}"),
            "limit of 10000 candidates",
        ),
        (format!("# {}", "x".repeat(1 << 20)), "limit of 1 MiB"),
        (
            format!("x-deep: {}{}", "[".repeat(100), "]".repeat(100)),
            "not valid YAML",
        ),
        (format!("x-0: &a0 a\n{bomb}"), "not valid YAML"),
    ];
    for (more, message) in cases {
        Scratch::with(&format!("{BASE}{more}"))
            .run("plan sweep.yaml")
            .exits(2)
            .says(message);
    }
}

#[test]
fn misleading_set_ups_are_refused_or_warned_of() {
    let scratch = Scratch::with(BASE);
    scratch
        .run(
            "plan sweep.yaml --set workload.cache-hit-pct=50 --set \
             server.args=--no-enable-prefix-caching",
        )
        .exits(2)
        .says("prefix caching is off");
    scratch
        .run("plan sweep.yaml --set 'server.args.speculative-config={method: ngram}'")
        .exits(0)
        .says("at another rate than in production");
    scratch
        .run("plan sweep.yaml --set server.args.stream-interval=4 --set slo.p99-itl=50ms")
        .exits(0)
        .says("budget TPOT instead");
}

#[test]
fn every_shipped_sweep_plans_and_the_shipped_schema_is_current() {
    let (scratch, root) = (
        Scratch::new(),
        std::path::Path::new(env!("CARGO_MANIFEST_DIR")),
    );
    let files = ["configs", "examples", "examples/cpu", "examples/nightly"]
        .map(|dir| std::fs::read_dir(root.join(dir)).unwrap());
    let sweeps: Vec<_> = files
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|it| it == "yaml"))
        .collect();
    assert!(sweeps.len() >= 9);
    for sweep in sweeps {
        scratch
            .run(&format!("plan '{}'", sweep.display()))
            .exits(0)
            .says("Estimated duration");
    }
    assert_eq!(
        scratch.run("schema").exits(0).stdout,
        scratch.read(root.join("docs/sweep.schema.json"))
    );
    scratch
        .run("completions zsh")
        .exits(0)
        .says("--retry-failed");
}

#[test]
fn auto_refuses_a_grid_and_any_spelling_of_speculation_is_known() {
    let scratch = Scratch::with(crate::support::QUICK);
    scratch
        .run("plan sweep.yaml --set sweep=auto --set search.strategy=grid")
        .exits(2)
        .says("has no grid");
    scratch
        .run("plan sweep.yaml --set server.args.spec-method=ngram")
        .says("speculative decoding accepts drafts");
}

#[test]
fn the_schema_takes_switches_for_sections_and_only_real_keys_with_underscores() {
    let schema = servetune::config::json_schema();
    let sections = &schema["definitions"];
    for section in [
        &schema["properties"]["slurm"],
        &sections["Workload"]["properties"]["conversations"],
    ] {
        assert!(
            section["anyOf"].to_string().contains("boolean"),
            "{section}"
        );
    }
    let patterns = sections["Search"]["patternProperties"].as_object().unwrap();
    let type_of = |key: &str| {
        let matches = |pattern: &&String| regex::Regex::new(pattern).unwrap().is_match(key);
        patterns
            .keys()
            .find(matches)
            .map(|it| &patterns[it]["type"][0])
    };
    assert_eq!(type_of("reuse_server").unwrap(), "boolean");
    assert_eq!(type_of("reuse_sever"), None);
}

#[test]
fn the_json_plan_keeps_its_key_for_the_request_length() {
    let plan = Scratch::with(crate::support::QUICK)
        .run("plan sweep.yaml --json")
        .exits(0)
        .json();
    assert!(
        plan["workloads"]["default"]["token_budget"].is_string(),
        "{plan}"
    );
}
