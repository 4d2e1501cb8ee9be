//! `init --baseline`: today's deployment is read as its shell or its orchestrator would read it, or refused with the cause.

use serde_json::{Value, json};

use crate::support::{Ended, Scratch};

fn sweep(ended: Ended) -> Value {
    serde_saphyr::from_str(&ended.exits(0).stdout).unwrap()
}

fn case(name: &str, arguments: &str) -> Ended {
    Scratch::case(&format!("baseline/{name}")).run(&format!("init {arguments}"))
}

/// `files` are names and contents, of which the first is the baseline.
fn written(files: &[(&str, &str)]) -> Ended {
    let scratch = Scratch::new();
    files
        .iter()
        .for_each(|(name, text)| scratch.write(name, text));
    scratch.run(&format!("init --baseline {}", files[0].0))
}

fn script(text: &str) -> Ended {
    written(&[("start.sh", text)])
}

fn usual() -> Value {
    json!({"tensor-parallel-size": 2, "max-num-seqs": 48})
}

fn usual_and(more: Value) -> Value {
    let mut flags = usual();
    flags
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    flags
}

#[test]
fn reported_files_give_their_servers_flags() {
    for (name, arguments, flags) in [
        ("command-in-variable", "--baseline start.sh", usual()),
        ("image-in-variable", "--baseline start.sh", usual()),
        ("guard-line", "acme/chat-8b --baseline start.sh", usual()),
        ("two-servers", "acme/chat-8b --baseline start.sh", usual()),
        (
            "sidecar-first",
            "acme/chat-8b --baseline deployment.yaml",
            usual(),
        ),
        ("kserve", "--baseline service.yaml", usual()),
        (
            "dockerfile",
            "--baseline Dockerfile",
            usual_and(json!({"env.VLLM_USE_DEEP_GEMM": "0"})),
        ),
        (
            "flags-in-array",
            "--baseline start.sh",
            usual_and(json!({"kv-cache-dtype": "fp8"})),
        ),
        (
            "flags-in-variable",
            "--baseline start.sh",
            usual_and(json!({"enforce-eager": true, "max-model-len": 8192})),
        ),
        (
            "variable-in-model",
            "--baseline start.sh",
            json!({"served-model-name": "chat-8b", "max-num-seqs": 48}),
        ),
        (
            "variables-lost",
            "--baseline start.sh",
            json!({"tensor-parallel-size": 2, "env.NCCL_P2P_DISABLE": "1", "env.OMP_NUM_THREADS": "4",
            "env.PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "env.VLLM_USE_DEEP_GEMM": "0"}),
        ),
    ] {
        let sweep = sweep(case(name, arguments));
        assert_eq!(
            (&sweep["model"], &sweep["baseline"]),
            (&json!("acme/chat-8b"), &flags),
            "{name}"
        );
    }
    let composed = sweep(case("compose-dotenv", "--baseline compose.yaml"));
    assert_eq!(composed["model"], "acme/chat-70b");
    assert_eq!(
        composed["baseline"],
        json!({"tensor-parallel-size": 4, "max-num-seqs": 96})
    );
    assert_eq!(composed["baseline-image"], "vllm/vllm-openai:v0.19.0");
    let embedding = sweep(case("embedding-model", "--baseline start.sh"));
    assert_eq!(
        embedding["workload"],
        json!({"api": "embeddings", "input-len": 256})
    );
    assert_eq!(embedding["slo"], json!({"p95-e2el": "10s"}));
}

#[test]
fn reported_files_that_cannot_be_known_are_refused_with_line_and_cause() {
    for (name, file, cause) in [
        (
            "command-substitution",
            "start.sh",
            "line 3: only a shell could compute `$(cat names.txt | head -1)`; write the value of --served-model-name out",
        ),
        ("helm-values", "values.yaml", "`helm template`"),
        (
            "sh-c-as-model",
            "pod.yaml",
            "line 9: the container runs `/srv/launch.sh`, so the command is in a script inside the image",
        ),
        ("yaml-error-line", "deployment.yaml", "line 20"),
        (
            "two-servers",
            "start.sh",
            "acme/embed-small (start.sh, line 2), acme/chat-8b (start.sh, line 3)",
        ),
        ("growing", "start.sh", "line 6: a value grows beyond"),
    ] {
        case(name, &format!("--baseline {file}"))
            .exits(2)
            .says(cause)
            .says("/proc/PID/cmdline");
    }
}

#[test]
fn branches_loops_functions_and_other_files_are_followed() {
    for text in [
        "serve() { local tp=$1; shift; vllm serve org/m -tp \"$tp\" \"$@\"; }\ntp=9\nserve 2 --max-num-seqs 48",
        "SIZE=big\ncase $SIZE in small) TP=1;; b*) TP=2;; *) TP=8;; esac\nvllm serve org/m -tp $TP --max-num-seqs $((TP * 24))",
        "A=(-tp 2)\nEAGER=${EAGER:-no}\nif [ \"$EAGER\" = yes ]; then A+=(--enforce-eager); elif [[ $EAGER == n* ]]; then A+=(--max-num-seqs 48); fi\nvllm serve org/m \"${A[@]}\"",
        "command -v vllm || exit 1\necho vllm serve other/m\nwhile true; do python3 -m vllm.entrypoints.openai.api_server --model org/m -tp 2 --max-num-seqs 48 2>&1 | tee log; sleep 5; done",
        "source /opt/venv/bin/activate\ncd \"$(dirname \"$0\")\"\n. ./settings\nCMD=\"vllm serve $M -tp 2\"\neval \"$CMD --max-num-seqs $SEQS\"",
        "for f in '-tp 2' '--max-num-seqs 48'; do F=\"${F:-} $f\"; done\nsudo -E bash -ec \"exec vllm serve org/m $F\"",
        "./inner.sh --tp 2",
        "vllm serve org/m --config c.yaml -tp 2",
    ] {
        let sweep = sweep(written(&[
            ("start.sh", text),
            ("settings", "M=org/m\nSEQS=48"),
            (
                "inner.sh",
                "#!/bin/bash\nwhile [ $# -gt 0 ]; do case $1 in --tp) TP=$2; shift 2;; *) shift;; esac; done\nvllm serve org/m -tp $TP --max-num-seqs 48",
            ),
            ("c.yaml", "max_num_seqs: 48\ntensor-parallel-size: 8"),
        ]));
        assert_eq!(
            (&sweep["model"], &sweep["baseline"]),
            (&json!("org/m"), &usual()),
            "{text}"
        );
    }
}

#[test]
fn what_only_running_could_tell_is_refused() {
    for (text, cause) in [
        (
            "A=''\nif nvidia-smi | grep -q T4; then A=--enforce-eager; fi\nvllm serve m $A",
            "line 2: A is set under a condition",
        ),
        (
            "if [ -f big ]; then vllm serve m -tp 8; else vllm serve m; fi",
            "served in several ways",
        ),
        (
            "vllm serve m -tp 2 $EXTRA_FLAGS",
            "nothing here sets EXTRA_FLAGS",
        ),
        (
            "vllm serve m ${KEY_OF_OURS:+--api-key $KEY_OF_OURS}",
            "whether KEY_OF_OURS is set",
        ),
        ("vllm serve m \"$@\"", "how the script is called"),
        (
            "source /etc/nowhere/vllm.env\nvllm serve m",
            "line 1: `/etc/nowhere/vllm.env` may set any variable",
        ),
        (
            "export OMP_NUM_THREADS=$(nproc)\nvllm serve m",
            "write the value of OMP_NUM_THREADS out",
        ),
        (
            "vllm serve m \\\n  -tp 2\n  --enforce-eager",
            "line 3: this line begins with a flag",
        ),
        ("f() { f; }\nf", "without end"),
        (&"if true; then ".repeat(10_000), "nested more than"),
        (&"$(".repeat(10_000), "nested more than"),
    ] {
        script(text).exits(2).says(cause);
    }
}

#[test]
fn keys_become_references_and_other_variables_are_named() {
    let ended = script(
        "export HF_TOKEN=made-up-1 DB_PWD=made-up-2 VLLM_LICENCE=made-up-3\n\
        docker run -d -p 127.0.0.1:80:8000 -e HF_TOKEN -e DB_PWD -e VLLM_LICENCE ours/serving:7 --model org/m --host 0.0.0.0 \
        --api-key $(cat key) made-up-4 --ssl-keyfile /k.pem",
    );
    let sweep = sweep(
        ended
            .omits("made-up")
            .says("HF_TOKEN, DB_PWD, VLLM_LICENCE"),
    );
    assert_eq!(
        sweep["baseline"],
        json!({"host": "127.0.0.1", "ssl-keyfile": "/k.pem", "api-key": ["${VLLM_API_KEY}", "${VLLM_API_KEY_2}"]})
    );
    assert_eq!(sweep["baseline-image"], "ours/serving:7");
}

#[test]
fn a_manifest_gives_its_config_maps_replicas_and_gpu() {
    let manifest = "kind: Deployment\nspec:\n  replicas: 3\n  template:\n    spec:\n      nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}\n      \
        volumes: [{name: v, configMap: {name: files}}]\n      containers:\n      - image: ours/serving:7\n        command: [bash, /app/run.sh]\n        \
        envFrom: [{configMapRef: {name: knobs}}]\n        env: [{name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: s, key: k}}}]\n        \
        volumeMounts: [{name: v, mountPath: /app}]\n---\nkind: ConfigMap\nmetadata: {name: files}\ndata: {run.sh: 'vllm serve org/m -tp $TP --max-num-seqs 48'}\n";
    let knobs =
        "---\nkind: ConfigMap\nmetadata: {name: knobs}\ndata: {TP: '2', NCCL_P2P_DISABLE: '1'}\n";
    let sweep = sweep(written(&[("all.yaml", &format!("{manifest}{knobs}"))]));
    assert_eq!(
        sweep["baseline"],
        usual_and(json!({"api-key": "${VLLM_API_KEY}", "env.NCCL_P2P_DISABLE": "1"}))
    );
    assert_eq!(sweep["baseline-replicas"], 3);
    assert_eq!(
        sweep["server"]["hardware"],
        json!({"gpu": "NVIDIA-H100-80GB-HBM3", "count": 2})
    );
    written(&[("all.yaml", manifest)])
        .exits(2)
        .says("the ConfigMap knobs is not in this file");
}

#[test]
fn units_processes_and_built_images_are_read() {
    let flags = usual_and(json!({"env.OMP_NUM_THREADS": "4"}));
    for files in [
        &[(
            "vllm.service",
            "[Service]\nEnvironment=\"F=--max-num-seqs 48\" OMP_NUM_THREADS=4\nExecStart=/opt/bin/vllm serve org/m \\\n  -tp 2 $F\n",
        )][..],
        &[
            (
                "cmdline",
                "python3\0/opt/bin/vllm\0serve\0org/m\0-tp\x002\0--max-num-seqs\x0048\0",
            ),
            ("environ", "OMP_NUM_THREADS=4\0"),
        ],
        &[
            (
                "compose.yml",
                "services:\n  llm:\n    build: .\n    env_file: llm.env\n    command: $EXTRA\n",
            ),
            (".env", "EXTRA = --max-num-seqs 48 # for now\r\n"),
            ("llm.env", "OMP_NUM_THREADS=4"),
            (
                "Dockerfile",
                "ARG TAG=1\nFROM python:$TAG\nENV TP 2\nWORKDIR /app\nCOPY run.sh .\nENTRYPOINT [\"./run.sh\"]\n",
            ),
            ("run.sh", "#!/bin/sh\nexec vllm serve org/m -tp $TP \"$@\""),
        ],
    ] {
        assert_eq!(sweep(written(files))["baseline"], flags, "{}", files[0].0);
    }
}

#[test]
fn drop_ins_count_and_a_config_that_the_script_writes_is_not_read_stale() {
    let unit = "[Service]\nExecStart=vllm serve acme/chat --max-num-seqs 8";
    let edited = "[Service]\nExecStart=\nExecStart=vllm serve acme/chat -tp 2 --max-num-seqs 48";
    let files = [
        ("vllm.service", unit),
        ("vllm.service.d/override.conf", edited),
    ];
    assert_eq!(sweep(written(&files))["baseline"], usual());
    let writing =
        "cat > c.yaml <<EOF\nmax-num-seqs: 500\nEOF\nvllm serve acme/chat --config c.yaml";
    written(&[("start.sh", writing), ("c.yaml", "max-num-seqs: 64")])
        .exits(2)
        .says("the script writes");
}

#[test]
fn a_built_image_is_not_its_base_and_each_service_is_a_replica() {
    let dockerfile = "FROM nvidia/cuda:12.4.1-base\nRUN pip install vllm\nCMD vllm serve acme/chat";
    assert!(sweep(written(&[("Dockerfile", dockerfile)]))["baseline-image"].is_null());
    let service = "{image: vllm/vllm-openai, command: --model acme/chat}";
    let compose = format!("services:\n  a: {service}\n  b: {service}");
    assert_eq!(
        sweep(written(&[("compose.yaml", &compose)]))["baseline-replicas"],
        2
    );
    script(
        "apptainer exec --env NCCL_P2P_DISABLE=1,VLLM_API_KEY=made-up v.sif vllm serve acme/chat",
    )
    .exits(0)
    .says("${VLLM_API_KEY}")
    .says("NCCL_P2P_DISABLE")
    .omits("made-up");
}

#[test]
fn every_candidate_is_as_protected_as_the_baseline() {
    Scratch::with(crate::support::QUICK)
        .run("plan sweep.yaml --set 'baseline=--middleware auth.check --max-num-seqs 2'")
        .exits(0)
        .says("--max-num-seqs 4 --middleware auth.check");
}
