//! `auto-tune`, `import` and `init`.

use regex::Regex;

use crate::support::{Scratch, vllm};

const QUICKLY: &str = "--set search.max-trial-time=1s --set search.tolerance=20%";

/// The simulator stands on PATH as `vllm`, and `gcloud` notes its arguments.
fn machine() -> Scratch {
    let scratch = Scratch::new();
    scratch.script(
        "bin/vllm",
        "echo \"$@\" >> started; exec $SERVETUNE sim \"$@\"",
    );
    scratch.script("bin/gcloud", "echo \"$@\" >> uploads");
    let path = format!(
        "{}:{}",
        scratch.path("bin").display(),
        std::env::var("PATH").unwrap()
    );
    scratch
        .set("PATH", path)
        .set("MODEL", "m")
        .set("INPUT_LEN", 1000)
        .set("OUTPUT_LEN", 4)
        .set("NUM_SEQS_LIST", 8)
}

/// Checks `result.txt` line by line, and returns the run's folder.
pub fn check_result(scratch: &Scratch, stdout: &str, patterns: &[&str]) -> std::path::PathBuf {
    let path = stdout
        .lines()
        .next()
        .unwrap()
        .strip_prefix("RESULT_FILE=")
        .unwrap();
    assert!(
        Regex::new(r"/auto-benchmark/\d{4}(_\d\d){4}/result.txt$")
            .unwrap()
            .is_match(path),
        "{path}"
    );
    let (text, folder) = (
        scratch.read(path),
        std::path::Path::new(path).parent().unwrap(),
    );
    assert_eq!(text.lines().count(), patterns.len(), "{text}");
    for (line, pattern) in text.lines().zip(patterns) {
        let pattern = pattern
            .replace('N', r"\d+(\.\d+)?")
            .replace("DIR", &regex::escape(&folder.display().to_string()));
        assert!(
            Regex::new(&format!("^{pattern}$")).unwrap().is_match(line),
            "`{line}` is not `{pattern}`"
        );
    }
    folder.to_owned()
}

#[test]
fn auto_tune_keeps_the_scripts_interface() {
    let scratch = machine()
        .set("NUM_BATCHED_TOKENS_LIST", "16 2048")
        .set("MAX_LATENCY_ALLOWED_MS", 300)
        .set("BASE", "base");
    let ended = scratch.run(&format!("auto-tune {QUICKLY}")).exits(0);
    let lines = [
        "hash:0.35.0.simulated",
        "max_num_seqs: 8, max_num_batched_tokens: 16 does not meet latency requirement 300",
        "max_num_seqs: 8, max_num_batched_tokens: 2048, request_rate: N, e2el: N, \
         throughput: N, goodput: N",
        "best_max_num_seqs: 8, best_num_batched_tokens: 2048, best_throughput: N, \
         profile saved in: DIR/profile",
    ];
    let folder = check_result(&scratch, &ended.stdout, &lines);
    assert!(
        folder.starts_with(scratch.path("base").canonicalize().unwrap())
            && folder.join("profile/simulated.pt.trace.json").exists()
    );
    assert!(scratch.read("started").starts_with(
        "serve m --tensor-parallel-size 1 --max-model-len 4096 --enable-prefix-caching \
         --load-format dummy --gpu-memory-utilization 0.98 "
    ));
    machine()
        .set("TP", "two")
        .run("auto-tune")
        .exits(2)
        .says("TP: expected a whole number");
}

#[test]
fn a_batch_is_rewritten_with_each_result_and_uploaded() {
    let scratch = machine()
        .set("SYSTEM", "GPU")
        .set("SERVETUNE_SIM_VERSION", "0.10.0");
    scratch.write(
        "runs.json",
        "\u{feff}[{\"num_batched_tokens_list\": [512], \"Input-Len\": \
         \"200\"},\r\n\t{\"input_len\": 5000},]",
    );
    scratch
        .run(&format!("auto-tune runs.json gs://bucket/ {QUICKLY}"))
        .exits(1)
        .says("more than the context of 4096");
    let runs = scratch.json("runs.json");
    let id = runs[0]["run_id"].as_str().unwrap();
    assert!(
        runs[0]["status"] == "SUCCESS"
            && runs[1]["status"] == "FAILURE"
            && runs[0]["Input-Len"] == "200"
    );
    assert_eq!(
        runs[0]["results"],
        scratch.read(format!("auto-benchmark/{id}/result.txt"))
    );
    assert!(
        runs[0]["results"]
            .as_str()
            .unwrap()
            .contains("request_rate: inf")
    );
    assert!(
        runs[0]["gcs_results"] == format!("gs://bucket/{id}")
            && scratch
                .read("uploads")
                .ends_with(&format!("/{id} gs://bucket/{id}\n"))
    );
    // This release takes the profiler's folder from a variable.
    assert!(
        scratch
            .path(format!(
                "auto-benchmark/{id}/profile/simulated.pt.trace.json"
            ))
            .exists()
    );
    assert!(
        !scratch.read("started").contains("profiler-config")
            && !scratch.read("started").contains("utilization")
    );
}

#[test]
fn a_failed_trace_does_not_fail_the_run() {
    let scratch = machine()
        .set("SYSTEM", "GPU")
        .set("NUM_BATCHED_TOKENS_LIST", 512);
    scratch.script(
        "bin/vllm",
        "[[ $* = *profiler* ]] && exit 2; exec $SERVETUNE sim \"$@\"",
    );
    scratch
        .run(&format!("auto-tune {QUICKLY}"))
        .exits(0)
        .says("no profiler trace was saved");
}

fn import(content: &str) -> crate::support::Ended {
    let scratch = Scratch::new();
    scratch.write("input", content);
    let ended = scratch.run("import input");
    assert!(!scratch.path("ran").exists());
    ended
}

#[test]
fn the_script_an_env_file_and_a_batch_import_alike() {
    let script = "#!/bin/bash\nTAG=$(touch ran)\nBASE=${BASE:-\"$SCRIPT_DIR/../..\"}\nMODEL=${MODEL:-\"org/m\"} # mine\nexport SYSTEM='GPU'; TP=2\n#TP=8\n\
                  NUM_SEQS_LIST=${NUM_SEQS_LIST:-\"64 128\"}\nDOWNLOAD_DIR=\nMAX_LATENCY_ALLOWED_MS=500\nrun() {\n    TP=4\n}\ntouch ran\n";
    let sweep = import(script).exits(0).stdout;
    import(&format!("{script}run"))
        .exits(0)
        .says("tensor-parallel-size: 4");
    import(&format!("{script}[ -f big ] && run"))
        .exits(2)
        .says("line 14: TP is set under a condition");
    assert_eq!(
        import(
            "\u{feff}MODEL=org/m\r\nsystem = gpu\r\nTP= 2\r\nNUM_SEQS_LIST=64 \
             128\r\nMAX_LATENCY_ALLOWED_MS=\"500\"\r\n"
        )
        .stdout,
        sweep
    );
    assert_eq!(import(r#"[{"model": "org/m", "system": "GPU", "tp": 2, "num_seqs_list": "64 128", "max_latency_allowed_ms": 500}]"#).stdout, sweep);
    let plan = Scratch::with(&sweep).run("plan sweep.yaml").exits(0);
    plan.says("8 candidates")
        .says("4000 in")
        .says("p99-e2el <= 500 ms")
        .says("vllm serve org/m --tensor-parallel-size 2");
    import("MODEL=$(touch ran)\n")
        .exits(2)
        .says("line 1: only a shell could compute `$(touch ran)`");
    import(r#"[{"tp": 1, "imput_len": 5}]"#)
        .exits(2)
        .says("did you mean `input_len`?");
    Scratch::with(
        &import(r#"[{"input_len": 10}, {"input_len": 20, "max_latency_allowed_ms": 90}]"#).stdout,
    )
    .run("plan sweep.yaml")
    .exits(0)
    .says("Workload entry-2");
}

#[test]
fn continued_lines_units_devices_and_finished_batches_are_imported() {
    let script = "export CUDA_VISIBLE_DEVICES=2,3\nNUM_SEQS_LIST=\"64 \\\n \
         96\"\nNUM_BATCHED_TOKENS_LIST=(\n512 # small\n768\n)\nMAX_LATENCY_ALLOWED_MS=1.5 \
         s\n";
    import(script)
        .exits(0)
        .says("[64, 96]")
        .says("[512, 768]")
        .says("1500ms")
        .says(r#"gpus: "2,3""#);
    import(r#"[{"model": "m", "max_model_len": 4096, "status": "SUCCESS", "run_id": "x"}]"#)
        .exits(0)
        .says("input-len: 4000");
}

#[test]
fn serve_params_become_explicit_candidates() {
    for (params, id) in [
        (
            r#"[{"max_num_seqs": 8, "enable_prefix_caching": false}, {"cudagraph_capture_sizes": [1, 2]}]"#,
            "seqs-8",
        ),
        (
            r#"{"small": {"max_num_seqs": 8, "enable_prefix_caching": false}, "graphs": {"cudagraph_capture_sizes": [1, 2]}}"#,
            "small",
        ),
    ] {
        let plan = Scratch::with(&import(params).exits(0).stdout)
            .run("plan sweep.yaml")
            .exits(0);
        plan.says("2 candidates")
            .says(id)
            .says("--max-num-seqs 8 --no-enable-prefix-caching")
            .says("--cudagraph-capture-sizes 1 2");
    }
}

#[test]
#[ignore = "needs real vLLM, and pandas and seaborn beside it"]
fn long_real_auto_tune_saves_a_trace_and_vllm_plots_the_run() {
    let variables = [
        ("SYSTEM", "GPU"),
        ("INPUT_LEN", "256"),
        ("OUTPUT_LEN", "8"),
        ("MAX_MODEL_LEN", "1024"),
        ("NUM_SEQS_LIST", "16"),
        ("NUM_BATCHED_TOKENS_LIST", "512"),
    ];
    let scratch = variables
        .into_iter()
        .fold(vllm::scratch(), |scratch, (name, value)| {
            scratch.set(name, value)
        });
    let scratch = scratch
        .set("MODEL", vllm::model())
        .set("MAX_LATENCY_ALLOWED_MS", 1500);
    let flags = [
        "dtype=float32",
        "enforce-eager=true",
        "kv-cache-memory-bytes=256M",
        "distributed-executor-backend=uni",
    ]
    .map(|flag| format!("--set server.args.{flag}"));
    let ended = scratch
        .run(&format!(
            "auto-tune --set search.max-trial-time=8s {}",
            flags.join(" ")
        ))
        .exits(0);
    let lines = [
        r"hash:0\..+",
        "max_num_seqs: 16, max_num_batched_tokens: 512, request_rate: N, e2el: N, \
         throughput: N, goodput: N",
        "best_max_num_seqs: 16, best_num_batched_tokens: 512, best_throughput: N, \
         profile saved in: DIR/profile",
    ];
    let folder = check_result(&scratch, &ended.stdout, &lines)
        .display()
        .to_string();
    scratch
        .launch("ls", &[format!("{folder}/profile")])
        .wait()
        .says(".pt.trace.json");
    scratch
        .launch(
            &vllm::program(),
            &[
                "bench",
                "sweep",
                "plot",
                &folder,
                "--curve-by",
                "max_num_seqs",
            ],
        )
        .wait()
        .exits(0);
    assert!(scratch.path(format!("{folder}/FIGURE.png")).exists());
}
