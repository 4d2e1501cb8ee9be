//! `deploy/baseline.patch`: the user's own file becomes the winner, and nothing else in it changes.

use serde_json::{Value, json};

use crate::support::{ONE, Scratch};

/// A line that the patch may touch has one of these.
const ABOUT: [&str; 12] = [
    "vllm serve",
    "seqs",
    "value: \"0\"",
    "- \"1\"",
    "enforce-eager",
    "deep_gemm",
    "gpu",
    "count:",
    "replicas",
    "env",
    "max-model-len",
    "utc",
];

fn measured() -> Scratch {
    let scratch = Scratch::case("patch");
    scratch.sweep("--set search.reuse-server=false").exits(0);
    scratch
}

fn git(scratch: &Scratch, line: &str) -> String {
    scratch
        .launch("git", &shlex::split(line).unwrap())
        .wait()
        .exits(0)
        .stdout
}

fn read_back(scratch: &Scratch, file: &str) -> Value {
    let written = scratch
        .run(&format!("init org/m --baseline {file}"))
        .exits(0)
        .stdout;
    serde_saphyr::from_str(&written).unwrap()
}

#[test]
fn each_way_of_writing_a_deployment_becomes_the_winner() {
    let scratch = measured();
    git(&scratch, "init -q");
    git(&scratch, "add . :!out :!.[0-9]*");
    // With what each cannot say: the GPUs, the replicas, or a variable.
    let files = [
        ("pairs.yaml", ""),
        ("joined.yaml", ""),
        ("flow.yaml", ""),
        ("shell.yaml", ""),
        ("config-map.yaml", ""),
        ("as.json", ""),
        ("compose-folded.yaml", ""),
        ("dotenv/compose.yaml", "GPUs replicas"),
        ("script.sh", "GPUs replicas"),
        ("line.sh", "GPUs replicas"),
        ("array.sh", "GPUs replicas"),
        ("chat.service", "GPUs replicas"),
        ("Dockerfile", "GPUs replicas"),
        ("with-config.sh", "GPUs replicas"),
        ("serve.yaml", "VLLM_MOE_DP_CHUNK_SIZE=512 GPUs replicas"),
    ];
    for (file, by_hand) in files {
        scratch
            .run(&format!("report out --set baseline-file={file}"))
            .exits(0);
        let patch = scratch.read("out/deploy/baseline.patch");
        println!("{patch}");
        let left = patch.lines().filter_map(|line| {
            line.strip_prefix("# This patch is not complete.")?
                .rsplit(' ')
                .next()
        });
        assert_eq!(
            left.map(|word| word.trim_end_matches('.'))
                .collect::<Vec<_>>()
                .join(" "),
            by_hand,
            "{patch}"
        );
        assert!(!patch.contains("made-up"), "{patch}");
        let signed = |sign| {
            patch.lines().filter_map(move |line: &str| {
                line.strip_prefix(sign)
                    .filter(|rest| !rest.starts_with("-- a/"))
            })
        };
        for line in signed('-') {
            assert!(
                ABOUT.iter().any(|word| line.to_lowercase().contains(word)),
                "{line} in {patch}"
            );
            let comment = line.split_once(" # ").map(|(_, comment)| comment);
            assert!(
                comment.is_none_or(|it| signed('+').any(|new| new.ends_with(it))),
                "{patch}"
            );
        }

        git(
            &scratch,
            "apply --whitespace=nowarn out/deploy/baseline.patch",
        );
        let mut sweep = read_back(&scratch, file);
        let mut wanted = json!({
            "max-num-seqs": 64, "max-model-len": 4096, "tensor-parallel-size": 2, "enable-prefix-caching": false,
            "compilation-config": {"mode": 3, "cudagraph_mode": "FULL"}, "env.VLLM_MOE_DP_CHUNK_SIZE": "512",
        });
        sweep["baseline"].as_object_mut().unwrap().remove("port");
        wanted
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !(key.starts_with("env.") && by_hand.contains("VLLM")));
        assert_eq!(sweep["baseline"], wanted, "{patch}");
        assert_eq!(
            sweep["baseline-replicas"] == 3,
            by_hand.is_empty(),
            "{patch}"
        );
        if file == "pairs.yaml" {
            assert_eq!(scratch.read(file).matches(" value: ").count(), 1, "{patch}");
            assert_eq!(
                scratch.read(file).matches("nvidia.com/gpu: 2").count(),
                2,
                "{patch}"
            );
            assert!(scratch.read("out/deploy/baseline.txt").contains("preStop"));
        } else if file == "as.json" {
            scratch.json(file);
        }
        git(&scratch, "checkout -q .");
    }
}

#[test]
fn a_change_beside_a_secret_or_in_an_outside_variable_is_said_and_not_made() {
    let scratch = measured().set("SEQS", 1);
    let line = "vllm serve org/m --api-key made-up-key --enforce-eager \\\n --max-model-len 4096 \\\n --port 1 \\\n --max-num-seqs $SEQS\n";
    scratch.write("keyed.sh", format!("#!/bin/sh\n{line}"));
    scratch
        .run("report out --set baseline-file=keyed.sh")
        .exits(0);
    let note = scratch.read("out/deploy/baseline.txt");
    let by_hand = note.split_once("by hand").unwrap().1;
    assert!(
        by_hand.contains("remove --enforce-eager")
            && by_hand.contains("give --max-num-seqs 64, by setting SEQS"),
        "{note}"
    );
    assert_eq!(scratch.files_holding("out", "made-up-key"), "");
}

#[test]
fn init_names_the_file_and_a_file_that_runs_the_winner_gets_no_patch() {
    let scratch = Scratch::case("patch");
    scratch.write(
        "sweep.yaml",
        scratch.run("init --baseline serve.yaml").exits(0).stdout,
    );
    let quick = "--set server.simulate=h100-8b --set workload.input-len=50 --set workload.output-len=2 --set auto=null --set baseline.max-num-seqs=8";
    scratch.write(
        "serve.yaml",
        scratch.read("serve.yaml").replace(": 1 ", ": 8 "),
    );
    let same = "--set server.args.max-num-seqs=8 --set server.args.enforce-eager=true --set server.args.max-model-len=4096";
    scratch
        .sweep(&format!(
            "{ONE} {quick} {same} --set search.max-trial-time=1s"
        ))
        .exits(0);
    assert!(
        scratch
            .read("out/deploy/baseline.txt")
            .contains("serve.yaml already runs")
    );
    assert!(!scratch.path("out/deploy/baseline.patch").exists());
}
