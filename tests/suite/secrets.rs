//! Secrets in unusual places.

use serde_json::json;

use crate::support::Scratch;
use crate::support::stand_in::{Reply, StandIn};

#[test]
fn no_secret_is_in_a_message_or_a_file() {
    for file in ["env-names", "extra-body", "url-variable"] {
        let scratch = Scratch::case("secrets").set("URL", "grpc://user:made-up-4444@127.0.0.1:9");
        scratch
            .run(&format!("plan {file}.yaml"))
            .exits(0)
            .omits("made-up");
        scratch
            .run(&format!("doctor {file}.yaml --json"))
            .omits("made-up");
        scratch
            .run(&format!("run {file}.yaml --out out"))
            .exits(0)
            .omits("made-up");
        assert_eq!(scratch.files_holding("out", "made-up"), "", "{file}");
    }
}

#[test]
fn a_key_in_the_body_is_sent_and_a_long_echo_of_it_is_masked_before_it_is_cut() {
    let key = "made-up-".repeat(100);
    let server = StandIn::new(|request| {
        let message = format!("no such key: {}", request.body["api_key"]);
        request
            .generates()
            .then(|| Reply::json(401, json!({"error": {"message": message}})))
    });
    let scratch = Scratch::with(&server.sweep(&format!(
        "input-len: 20, output-len: 3, extra-body: {{api_key: {key}}}"
    )));
    scratch.sweep("").exits(1).says("[secret]").omits("made-up");
    assert_eq!(server.generations()[0].body["api_key"], key);
    assert_eq!(scratch.files_holding("out", "made-up"), "");
}

#[test]
fn secrets_are_found_inside_other_text() {
    let scratch = Scratch::with(
        r#"
model: m
server:
  command: [sh, -c, 'export HF_TOKEN=made-up-1; echo ok', -eMY_KEY=made-up-2, 'A=1,MY_PASS=made-up-3', 'x://u:made-up-4@h', '{"password":"made-up-5"}']
  args: --api-key ${NOT_SET:-made-up-6}
  env: {HEADERS: Authorization=Bearer made-up-7, HFTOKEN: made-up-8, GRAD_PASS: 2}
workload: {input-len: 9, output-len: 9, extra-body: {routes: [{api_key: made-up-9}], base: 'https://u:made-up-0@h'}}"#,
    );
    scratch
        .run("plan sweep.yaml")
        .exits(0)
        .omits("made-up")
        .says("export HF_TOKEN=${HF_TOKEN}; echo ok")
        .says("GRAD_PASS=2");
    scratch.sweep("").exits(1).says("ok");
    assert_eq!(scratch.files_holding("out", "made-up"), "");
}
