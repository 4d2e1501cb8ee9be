//! `doctor`, with the simulator's parser and stand-ins for the rest.

use crate::support::stand_in::{Reply, StandIn};
use crate::support::{QUICK, SERVE, Scratch};

#[test]
fn a_sound_sweep_passes_and_a_bad_flag_names_its_candidate() {
    let scratch = Scratch::with(QUICK);
    let report = scratch
        .run("doctor sweep.yaml --json")
        .exits(0)
        .says("the parser accepts 2 candidates")
        .json();
    assert_eq!(report["ok"], true);
    scratch
        .run("doctor sweep.yaml --set 'sweep=[{max-num-seqs: 4}, {label: odd, max-num-sesq: 8}]'")
        .exits(1)
        .says("odd_max-num-sesq-8: this vLLM has no flag")
        .says("did you mean `max-num-seqs`?");
    scratch.assert_clean();

    let deaf = Scratch::wrapped("exec $SERVETUNE sim serve m --port 0");
    deaf.run("doctor sweep.yaml")
        .says("does not pass on its arguments");
    deaf.assert_clean();
}

#[test]
fn a_missing_program_engine_or_secret_comes_with_its_cure() {
    let scratch = Scratch::with(QUICK).set("PATH", "/nowhere");
    scratch
        .run("doctor")
        .exits(1)
        .says("`vllm` is not on PATH; install vLLM");
    scratch
        .run("doctor sweep.yaml --set 'server.env={MY_TOKEN: $UNSET_ONE}'")
        .exits(1)
        .says("MY_TOKEN is not set");

    let scratch = Scratch::with(&QUICK.replace(
        "simulate: h100-8b",
        "command: ./docker run --name mine image",
    ));
    scratch.script(
        "docker",
        "echo 'Cannot connect to the Docker daemon' >&2; exit 1",
    );
    scratch
        .run("doctor sweep.yaml")
        .exits(1)
        .says("Cannot connect to the Docker daemon; start the engine")
        .says("stop-command")
        .says("--network host");
}

#[test]
fn a_model_must_be_readable_and_fit_the_gpus_the_disk_and_the_context() {
    let scratch = Scratch::wrapped(SERVE).set("HF_HOME", "cache");
    scratch
        .run("doctor sweep.yaml")
        .exits(1)
        .says("check the model's name");
    let snapshot = "cache/hub/models--m/snapshots/main";
    scratch.write(
        &format!("{snapshot}/config.json"),
        r#"{"max_position_embeddings": 2048}"#,
    );
    scratch.run("doctor sweep.yaml").exits(0);
    scratch.write(
        &format!("{snapshot}/model.safetensors.index.json"),
        r#"{"metadata": {"total_size": 900000000000000000}}"#,
    );
    scratch
        .run(
            "doctor sweep.yaml --set server.hardware.gpu=H100 --set server.args.max-model-len=4096",
        )
        .exits(1)
        .says("free some, or set HF_HOME")
        .says("do not fit 1 GPU of 80 GiB")
        .says("max-model-len 4096 is more than the model's 2048");
}

#[test]
fn a_server_that_refuses_the_key_or_shows_a_login_page_is_a_problem() {
    let scratch = Scratch::new().set("MYKEY", "wrong");
    let (_server, url) = scratch.simulator("--api-key right");
    let login = StandIn::new(|_| {
        Some(Reply {
            status: 200,
            pieces: vec![(0, "<html>Sign in</html>".to_owned())],
            hang_up: false,
        })
    });
    for (url, problem) in [(&url, "401"), (&login.url, "PROBLEM")] {
        scratch.write("sweep.yaml", format!("model: m\nserver: {{url: '{url}', api-key-env: MYKEY}}\nworkload: {{input-len: 10, output-len: 2}}"));
        scratch.run("doctor sweep.yaml").exits(1).says(problem);
    }
}

#[test]
fn the_version_is_found_when_quality_repeats_the_models_name() {
    let scratch = Scratch::with(&QUICK.replace("simulate: h100-8b", "command: ./vllm serve"));
    scratch.script(
        "vllm",
        &format!("[ \"$1\" = --version ] && echo 0.11.2 && exit\nshift\n{SERVE}"),
    );
    scratch
        .run("doctor sweep.yaml --set quality.command=true --set baseline=true")
        .says("vLLM 0.11.2");
}
