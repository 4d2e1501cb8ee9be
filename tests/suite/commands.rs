//! vLLM commands as people paste them.

use serde_json::Value;

use crate::support::{ONE, QUICK, SERVE, Scratch};

/// The last candidate's GPUs, and its words between the model and what servetune adds.
fn planned(scratch: &Scratch, arguments: &str) -> (u64, String) {
    let plan = scratch
        .run(&format!("plan --json {arguments}"))
        .exits(0)
        .json();
    let candidate: &Value = plan["candidates"].as_array().unwrap().last().unwrap();
    let words = shlex::split(candidate["command"].as_str().unwrap()).unwrap();
    let own = words
        .iter()
        .skip_while(|word| !["demo", "m"].contains(&word.as_str()))
        .skip(1);
    let own: Vec<&str> = own
        .map(String::as_str)
        .take_while(|word| *word != "--served-model-name")
        .collect();
    (candidate["gpus"].as_u64().unwrap(), own.join(" "))
}

#[test]
fn gpus_are_counted_wherever_the_flag_stands() {
    let scratch = Scratch::case("gpu-count");
    for file in ["abbreviation", "baseline-config", "in-command"] {
        assert_eq!(planned(&scratch, &format!("{file}.yaml")).0, 4, "{file}");
    }
    scratch
        .run("plan in-command.yaml --set 'server.command=docker run image -tp 4'")
        .exits(2)
        .says("move --tensor-parallel-size to `server.args`");
}

#[test]
fn pasted_flags_arrive_as_from_a_shell() {
    const NGRAM: &str = r#"--speculative-config {"method":"ngram","num_speculative_tokens":3}"#;
    let scratch = Scratch::case("pasted-args").set("TP", 2);
    for (file, gpus, words) in [
        (
            "folded",
            1,
            "--max-model-len 4096 --max-num-seqs 64 --enable-prefix-caching --seed 1",
        ),
        (
            "folded-comment",
            2,
            "--max-model-len 4096 --tensor-parallel-size 2",
        ),
        (
            "folded-tight",
            2,
            "--max-model-len 4096 --tensor-parallel-size 2",
        ),
        (
            "inline-template",
            1,
            "--chat-template {% for m in messages %}{{ m.content }}{% endfor %}",
        ),
        ("json-in-list", 1, NGRAM),
        ("json-list-in-list", 1, r#"--allowed-origins ["*"]"#),
        (
            "short-flags",
            2,
            &format!(
                "{NGRAM} --attention-config.backend FLASH_ATTN --data-parallel-size 2 --data-parallel-size-local 2"
            ),
        ),
        (
            "repeated",
            1,
            "--middleware auth.check --middleware audit.log --compilation-config.custom_ops+ +rms_norm,+silu_and_mul",
        ),
        ("config-values", 1, ""),
        ("variable", 2, "--tensor-parallel-size 2"),
        ("variable-default", 2, "--tensor-parallel-size 2"),
    ] {
        assert_eq!(
            planned(&scratch, &format!("{file}.yaml")),
            (gpus, words.to_owned()),
            "{file}"
        );
    }
    let unset = Scratch::case("pasted-args").set("TP", "");
    assert_eq!(planned(&unset, "variable-default.yaml").0, 2);
    unset
        .run("plan variable.yaml")
        .exits(2)
        .says("TP is not set");
}

#[test]
fn whole_commands_comments_and_opposites_are_understood() {
    for (server, words) in [
        (
            "args: [vllm, serve, m, --seed, '1', --chat-template=a b]",
            "--seed 1 --chat-template a b",
        ),
        (
            "args: >\n    --seed 1 \\\n    # --enforce-eager \\\n    --dtype half",
            "--seed 1 --dtype half",
        ),
        (
            "command: vllm serve m --seed 1 --dtype half --port {port}\n  args: {seed: 2}",
            "--seed 2 --dtype half",
        ),
        (
            "args: >\n    --chat-template 'a #\n    b' # why\n    --device cpu",
            "--chat-template a # b --device cpu",
        ),
        (
            "args: python3 -m vllm.entrypoints.openai.api_server --model m -tp 2",
            "--tensor-parallel-size 2",
        ),
        (
            "args: --enable-prefix-caching --disable-prefix-caching",
            "--no-enable-prefix-caching",
        ),
    ] {
        let scratch = Scratch::with(&format!(
            "model: m\nworkload: {{input-len: 9, output-len: 9}}\nserver:\n  {server}\n"
        ));
        assert_eq!(planned(&scratch, "sweep.yaml").1, words);
    }
    let sets =
        "--set server.args.disable-prefix-caching=true --set 'sweep={enable-prefix-caching: true}'";
    assert_eq!(
        planned(&Scratch::with(QUICK), &format!("sweep.yaml {sets}")).1,
        "--enable-prefix-caching --sim-profile h100-8b"
    );
}

#[test]
fn best_yaml_reads_back_as_the_command_that_was_measured() {
    let scratch = Scratch::with(QUICK);
    let args =
        "--middleware a.b --middleware c.d -cc.cudagraph_capture_sizes [1,2] --no-enforce-eager";
    let given = format!("{ONE} --set 'server.args={args}'");
    scratch.sweep(&given).exits(0);
    assert_eq!(
        planned(
            &scratch,
            &format!("sweep.yaml {ONE} --set server.config=out/best.yaml")
        ),
        planned(&scratch, &format!("sweep.yaml {given}"))
    );
}

#[test]
fn a_mistyped_flag_shows_before_the_first_start_and_costs_none() {
    let scratch = Scratch::wrapped(SERVE);
    let sweep =
        "--set 'sweep=[{max-num-seqs: 4}, {enforce-eagre: true}]' --set 'search.rates=[20]'";
    let ended = scratch.sweep(sweep).exits(0);
    let (before, _) = ended.stderr.split_once("starting").unwrap();
    assert!(
        before.contains("no flag `enforce-eagre`; did you mean `enforce-eager`?"),
        "{before}"
    );
    assert_eq!(scratch.column("out", "status"), ["ok", "invalid"]);
    scratch
        .run("run sweep.yaml --out all --set server.args.enforce-eagre=true")
        .exits(2)
        .says("no candidate is valid");
}

#[test]
fn a_swept_variable_must_reach_the_container() {
    let scratch = Scratch::with(
        &QUICK
            .replace("simulate: h100-8b", "command: docker run image")
            .replace("max-num-seqs: [1, 4]", "env.VLLM_X: [a, b]"),
    );
    scratch
        .run("plan sweep.yaml")
        .exits(2)
        .says("VLLM_X does not reach the container; add {env}");
    scratch
        .run("plan sweep.yaml --set 'server.command=docker run -e VLLM_X image'")
        .exits(0);
    scratch
        .run("plan sweep.yaml --set 'server.command=docker run {env} image'")
        .exits(0)
        .says("-e VLLM_SERVER_DEV_MODE")
        .says("-e VLLM_X image");
    scratch
        .run("plan sweep.yaml --set sweep=null --set server.env.VLLM_X=1")
        .exits(2)
        .says("does not reach the container");
}

#[test]
fn a_container_is_removed_without_a_stop_command() {
    let scratch = Scratch::with(&QUICK.replace("simulate: h100-8b", "command: ./docker run image"));
    scratch.script(
        "docker",
        "echo \"$1 $2 $3\" >> calls; [ $1 = run ] && shift 3 && exec $SERVETUNE sim serve \"$@\"",
    );
    scratch.sweep(crate::support::ONE).exits(0);
    let calls = scratch.read("calls");
    let name = calls
        .split(['=', ' '])
        .find(|word| word.starts_with("servetune-"))
        .unwrap();
    assert!(calls.contains(&format!("rm --force {name}")), "{calls}");
}

#[test]
fn declared_hardware_plans_another_machine_and_names_what_nvml_cannot_see() {
    let scratch = Scratch::wrapped(&format!("echo $CUDA_VISIBLE_DEVICES >> given\n{SERVE}"));
    let sweep = "--set 'sweep={tensor-parallel-size: [2, 16]}'";
    scratch
        .run(&format!(
            "plan sweep.yaml {sweep} --set 'server.hardware={{gpu: H100, count: 8}}'"
        ))
        .exits(0)
        .says("it needs 16 GPUs")
        .says("4 servers at a time");
    scratch
        .run("plan sweep.yaml --set 'server.hardware={gpu: Z1}'")
        .exits(2)
        .says("memory: 96GiB");
    scratch
        .sweep(
            "--set 'search.rates=[20]' --set 'server.hardware={gpu: Z1, count: 2, memory: 96 GiB}'",
        )
        .exits(0);
    assert_eq!(scratch.column("out", "gpu_model"), ["Z1", "Z1"]);
    assert!(scratch.read("given").contains("1\n"));
}

#[test]
fn what_only_a_shell_would_understand_is_refused() {
    let scratch = Scratch::with(QUICK);
    for (args, cause) in [
        ("--enforce-eager > vllm.log", "`>` is for a shell"),
        ("[sh, -c, vllm serve m]", "`-c` is for a shell"),
        ("A=1 vllm serve m", "variables go in `server.env`"),
        ("--dtype half float", "takes one value"),
    ] {
        scratch
            .run(&format!("plan sweep.yaml --set 'server.args={args}'"))
            .exits(2)
            .says(cause);
    }
}
