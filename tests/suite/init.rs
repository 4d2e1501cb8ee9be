//! `init`: from a model, GPUs and today's command to a sweep file.

use serde_json::Value;

use crate::support::{LLAMA_8B, LLAMA_70B, Scratch};

fn planned(scratch: &Scratch, arguments: &str) -> Value {
    scratch.write(
        "sweep.yaml",
        scratch.run(&format!("init {arguments}")).exits(0).stdout,
    );
    scratch.run("plan sweep.yaml --json").exits(0).json()
}

fn command(plan: &Value) -> &str {
    plan["candidates"][0]["command"].as_str().unwrap()
}

#[test]
fn the_context_is_kept_and_the_baseline_gets_the_smallest_layout_that_holds_it() {
    let scratch = Scratch::new();
    scratch.write("m/config.json", LLAMA_70B);
    let plan = planned(&scratch, "m --gpu h100 --gpus 8");
    assert!(
        command(&plan).contains("--tensor-parallel-size 4")
            && !command(&plan).contains("max-model-len")
    );
    let layouts = plan["auto"]["layouts"].as_array().unwrap();
    assert_eq!(
        layouts
            .iter()
            .map(|it| it["expected"]["fits"] == true)
            .collect::<Vec<_>>(),
        [false, false, true, true]
    );
    scratch
        .run("plan sweep.yaml")
        .exits(0)
        .says("max-cudagraph-capture-size")
        .omits("kv-cache-dtype")
        .omits("speculative-config");
    assert!(
        command(&planned(&scratch, "m --gpu L40S --gpus 6"))
            .contains("--tensor-parallel-size 2 --pipeline-parallel-size 3")
    );

    scratch.write("tiny/config.json", r#"{"max_position_embeddings": 512}"#);
    planned(&scratch, "tiny");
    scratch
        .run("plan sweep.yaml")
        .exits(0)
        .says("+ 128 out = 384");
}

#[test]
fn a_context_or_weights_that_cannot_fit_are_named() {
    let scratch = Scratch::new();
    scratch.write("m/config.json", LLAMA_8B);
    scratch
        .run("init m --gpu L4")
        .exits(0)
        .says("context of 131072 tokens does not fit 1 L4");
    let plan = planned(&scratch, "m --gpu L4");
    assert!(
        command(&plan).contains("--max-model-len")
            && plan["candidates"][0]["expected"]["doubtful"] == false
    );
    scratch
        .run("init m --gpu T4")
        .exits(0)
        .says("do not fit 1 T4");
    scratch
        .run("init no/such-model")
        .exits(0)
        .says("what fits is not known");
    scratch.run("init m --gpu Z9").exits(2).says("Z9 96GB");
    scratch.run("init m --gpus 72").exits(2).says("add --gpu");
    scratch
        .run("init m --baseline no-such-file.sh")
        .exits(2)
        .says("found neither a file nor");
}

#[test]
fn todays_command_is_read_wherever_it_stands() {
    let scratch = Scratch::new();
    let flags = "-tp 2 --max-num-seqs=64";
    let baseline = |text: &str| serde_saphyr::from_str::<Value>(text).unwrap()["baseline"].clone();
    let files = [
        ("serve.sh", format!("#!/bin/bash\r\n# vllm serve old/model\r\nset -e\r\nexport VLLM_X=1\r\nnohup vllm serve org/m \\\r\n  {flags} > log 2>&1 &\r\n")),
        ("vars.sh", "M=org/m\nTP=2\nVLLM_X=1 vllm serve \"$M\" -tp ${TP} --max-num-seqs 64".to_owned()),
("docker.sh", format!("docker run --name vllm --gpus all -v /srv/vllm:/root -e VLLM_X=1 vllm/vllm-openai:latest --model org/m {flags}")),
        ("compose.YML", format!("services:\n  db: {{image: postgres}}\n  llm:\n    image: vllm/vllm-openai\n    environment: [VLLM_X=1]\n    command: --model org/m {flags}")),
        ("shell.yaml", format!("kind: Pod\nspec:\n  containers:\n  - image: ours\n    env: [{{name: VLLM_X, value: '1'}}]\n    command: [/bin/sh, -c]\n    args: ['vllm serve org/m {flags}']")),
        ("refs.yaml", "kind: Pod\nspec:\n  containers:\n  - image: vllm/vllm-openai\n    env: [{name: VLLM_X, value: '1'}, {name: M, value: org/m}, {name: TP, value: '2'}]\n    args: [--model=$(M), -tp, $(TP), --max-num-seqs=64]".to_owned()),
        ("list.yaml", "kind: Service\n---\nkind: Pod\nspec:\n  containers:\n  - image: vllm/vllm-openai\n    env: [{name: VLLM_X, value: '1'}, {name: HF_TOKEN, value: hush-hush}]\n    args: [org/m, --tensor-parallel-size, '2', --max-num-seqs 64]".to_owned()),
    ];
    let typed = scratch
        .run(&format!(
            "init --baseline 'VLLM_X=1 vllm serve org/m {flags}'"
        ))
        .exits(0)
        .omits("hush")
        .stdout;
    for (name, text) in files {
        scratch.write(name, text);
        assert_eq!(
            baseline(
                &scratch
                    .run(&format!("init --baseline {name}"))
                    .exits(0)
                    .omits("hush")
                    .stdout
            ),
            baseline(&typed),
            "{name}"
        );
    }
    let plan = planned(&scratch, "--baseline serve.sh");
    assert!(command(&plan).starts_with(
        "VLLM_X=1 vllm serve org/m --tensor-parallel-size 2 --max-num-seqs 64 --served"
    ));
    scratch.write(
        "config.yaml",
        "max_num_seqs: 64\ncompilation-config: {mode: 3}",
    );
    assert!(
        command(&planned(&scratch, "org/m --baseline config.yaml"))
            .contains(r#"--max-num-seqs 64 --compilation-config '{"mode":3}'"#)
    );
    assert!(
        command(&planned(&scratch, "org/m --baseline '--enforce-eager'"))
            .contains("--enforce-eager")
    );
}

#[test]
fn auto_may_switch_on_the_cache_that_todays_command_lacks() {
    let scratch = Scratch::new();
    scratch.write(
        "sweep.yaml",
        scratch
            .run("init org/m --baseline=--no-enable-prefix-caching")
            .exits(0)
            .stdout,
    );
    let plan = "plan sweep.yaml --set workload.cache-hit-pct=50";
    scratch.run(plan).exits(0).says("switched back on");
    scratch
        .run(&format!(
            "{plan} --set server.args.enable-prefix-caching=false"
        ))
        .exits(2)
        .says("prefix caching is off");
}
