//! What is handed back is what was measured, as protected as today's server, and evidence counts only for the same server.

use nix::sys::signal::Signal;

use crate::support::{ONE, QUICK, SERVE, Scratch, wait_until};

/// One listed rate, which is all that these tests need.
const BRIEFLY: &str =
    "--set 'search.rates=[20]' --set search.max-trial-time=1s --set slo.p95-e2el=5s";

fn command(scratch: &Scratch, run: &str) -> String {
    scratch.json(&format!("{run}/result.json"))["best"]["command"]
        .as_str()
        .unwrap()
        .to_owned()
}

/// What a `vllm` gets when the command is pasted after `before`: its key, and then its arguments.
fn pasted(scratch: &Scratch, before: &str, command: &str) -> crate::support::Ended {
    let script =
        format!("vllm() {{ printf '%s\\n' \"$VLLM_API_KEY\" \"$@\"; }}\n{before}\n{command}");
    scratch.launch("bash", &["-c", &script]).wait()
}

#[test]
fn key_tls_and_address_come_back_and_nothing_starts_without_the_key() {
    let scratch = Scratch::case("runs");
    let today = "NCCL_P2P_DISABLE=1 vllm serve m8 --max-num-seqs 32 --api-key made-up --ssl-keyfile /k.pem --ssl-certfile /c.pem --host 127.0.0.1";
    scratch.write(
        "sweep.yaml",
        scratch
            .run(&format!("init --gpu H100 --baseline '{today}'"))
            .exits(0)
            .omits("made-up")
            .stdout,
    );
    scratch.sweep(&format!("--set server.simulate=h100-8b --set workload.output-len=4 --set auto.max-starts=1 --set slo=null {BRIEFLY}")).exits(0);
    let command = command(&scratch, "out");
    assert!(
        command.contains("NCCL_P2P_DISABLE=1 vllm serve"),
        "{command}"
    );
    pasted(&scratch, "", &command)
        .says("VLLM_API_KEY")
        .omits("--max-num-seqs");
    pasted(&scratch, "VLLM_API_KEY=theirs", &command)
        .exits(0)
        .says("theirs\nserve")
        .says("--ssl-keyfile\n/k.pem\n--ssl-certfile\n/c.pem\n--host\n127.0.0.1");
    let manifest = scratch.read("out/deploy/kubernetes.yaml");
    for part in [
        "key: \"VLLM_API_KEY\"",
        "/etc/vllm-tls/ssl-keyfile",
        "scheme: HTTPS",
        "kind: NetworkPolicy",
    ] {
        assert!(manifest.contains(part), "no {part} in {manifest}");
    }
    assert!(
        scratch
            .read("out/deploy/compose.yaml")
            .contains("${VLLM_API_KEY:?}")
    );
    assert!(
        scratch
            .read("out/best.yaml")
            .contains("ssl-keyfile: /k.pem")
    );
}

#[test]
fn pasted_text_stays_text_and_any_character_gives_valid_yaml() {
    let scratch = Scratch::case("runs");
    scratch.run(&format!(r#"run pasted-default-runs/sweep.yaml --out out --set 'server.args.response-role="a\x7fb"' {BRIEFLY}"#)).exits(0);
    pasted(&scratch, "", &command(&scratch, "out"))
        .exits(0)
        .says("--chat-template\na$(touch PWN)b\n");
    assert!(!scratch.path("PWN").exists());
    for file in ["best.yaml", "deploy/kubernetes.yaml", "deploy/compose.yaml"] {
        let text = scratch.read(format!("out/{file}"));
        assert!(
            !text.contains('\x7f') && text.to_lowercase().contains("7fb"),
            "{text}"
        );
    }
}

#[test]
fn only_values_that_are_known_to_be_harmless_are_stored_and_resume_finds_the_rest() {
    let scratch = Scratch::case("runs");
    let file = "secrets-by-other-names/sweep.yaml";
    scratch
        .run(&format!(
            "run {file} --out out --set server.env.NCCL_ALGO=Ring {BRIEFLY}"
        ))
        .exits(0)
        .omits("CANARY");
    assert_eq!(scratch.files_holding("out", "CANARY"), "");
    let variables = scratch.read("out/best.env");
    assert!(
        variables.contains("DB_PWD=\"${DB_PWD:?}\"") && variables.contains("NCCL_ALGO=Ring"),
        "{variables}"
    );
    scratch.run("resume out").exits(0).omits("CANARY");
    std::fs::remove_file(scratch.path(file)).unwrap();
    scratch.run("resume out").exits(2).says("export it");
}

#[test]
fn inherited_variables_are_handed_back_and_compared() {
    let scratch = Scratch::case("runs");
    let run = format!("run inherited-variables/sweep.yaml {BRIEFLY}");
    let with = |variables: &str, line: &str| {
        scratch
            .launch("bash", &["-c", &format!("{variables} servetune {line}")])
            .wait()
    };
    with(
        "VLLM_ATTENTION_BACKEND=FLASHINFER VLLM_FAKE_SPEED=2 VLLM_LICENCE=made-up-text",
        &format!("{run} --out a"),
    )
    .exits(0);
    assert!(command(&scratch, "a").contains(
        "VLLM_ATTENTION_BACKEND=FLASHINFER VLLM_FAKE_SPEED=2 VLLM_LICENCE=\"${VLLM_LICENCE:?}\""
    ));
    assert!(
        scratch
            .read("a/deploy/kubernetes.yaml")
            .contains("FLASHINFER")
    );
    assert_eq!(scratch.files_holding("a", "made-up"), "");
    with("", &format!("{run} --out b --compare-to a")).says("VLLM_FAKE_SPEED: 2 -> unset");
    with("", "resume a")
        .exits(2)
        .says("the variable VLLM_FAKE_SPEED was set, and now is not");
}

#[test]
fn another_value_or_another_model_in_the_folder_carries_nothing_over() {
    let scratch = Scratch::case("runs");
    let run = format!("run variable-changed-extend/sweep.yaml {BRIEFLY}");
    let with = |speed: &str, line: &str| {
        scratch
            .launch("bash", &["-c", &format!("SPEED={speed} servetune {line}")])
            .wait()
    };
    with("4", &format!("{run} --out a")).exits(0);
    with("4", &format!("{run} --out b --extend a"))
        .exits(0)
        .says("nothing was missing");
    with("2", &format!("{run} --out c --extend a"))
        .exits(0)
        .says("all is measured: ${SPEED} has another value");
    with("2", "resume a")
        .exits(2)
        .says("${SPEED} has another value");
    scratch.write(
        "m8/config.json",
        scratch.read("m8/config.json").replace("32", "64"),
    );
    with("4", &format!("{run} --out d --extend a"))
        .exits(0)
        .says("m8 have changed");
    with("4", "resume a").exits(2).says("m8 have changed");
}

#[test]
fn interrupted_starts_leave_auto_all_of_its_own() {
    let scratch = Scratch::wrapped(&format!(
        "echo >>starts; [ $(wc -l <starts) -gt 4 ] || exec sleep 600\n{SERVE}"
    ));
    let starts = || {
        std::fs::read_to_string(scratch.path("starts"))
            .unwrap_or_default()
            .lines()
            .count()
    };
    let first = "run sweep.yaml --out out --set sweep=auto --set auto.max-starts=4 --set 'baseline=--max-num-seqs 1'";
    for (place, how) in [
        Signal::SIGINT,
        Signal::SIGKILL,
        Signal::SIGTERM,
        Signal::SIGINT,
    ]
    .into_iter()
    .enumerate()
    {
        let running = scratch.start(if place == 0 { first } else { "resume out" });
        wait_until("a start", || starts() > place);
        running.end_with(how);
        scratch.assert_clean_soon();
    }
    scratch.run("resume out").exits(0);
    assert_ne!(scratch.column("out", "candidate")[0], "baseline");
}

#[test]
fn a_folder_that_a_full_disk_left_without_a_run_can_be_used_again() {
    let scratch = Scratch::with(QUICK);
    scratch.write("out/run.jsonl", "{\"at\":1");
    scratch.sweep(ONE).exits(0);
    scratch.sweep(ONE).exits(2).says("already holds a run");
}

#[test]
fn the_scaling_rule_keeps_its_metrics() {
    let scratch = Scratch::case("runs");
    scratch
        .run(&format!(
            "run autoscaler-without-metrics/sweep.yaml --out out {BRIEFLY}"
        ))
        .exits(0);
    assert!(scratch.path("out/deploy/autoscaler.yaml").exists());
    assert_eq!(scratch.files_holding("out/deploy", "log-stats"), "");
}

#[test]
fn a_log_hears_of_a_long_trial_and_not_of_each_short_one() {
    let scratch = Scratch::with(QUICK);
    let lines = scratch.sweep("").exits(0).stderr.lines().count();
    assert!(lines < 20, "{lines}");
    let mut run = scratch.start("run sweep.yaml --out long --set sweep=null --set 'search={rates: [1], max-trial-time: 5m}'");
    run.wait_for("1 req/s for ");
    run.end_with(Signal::SIGINT);
}
